"""What the commands that talk to the service have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ckptforge.cli.terminal import note, progress_bar, reporting_errors, say, say_json
from ckptforge.errors import ConversionError

if TYPE_CHECKING:
    from ckptforge.client import Client, Job

Url = Annotated[str | None, Option("--url", help="The service. Default: CKPTFORGE_URL, else http://127.0.0.1:8000.")]
Wait = Annotated[bool, Option("--wait", help="Follow the job to its end, and fail if it does.")]
WaitSeconds = Annotated[
    float | None, Option("--wait-seconds", min=0, metavar="N", help="As --wait, but leave with status 3 after N s.")
]
Labels = Annotated[list[str] | None, Option("--metadata", metavar="KEY=VALUE", help="A label. May be repeated.")]


@contextmanager
def connected(url: str | None, as_json: bool) -> Iterator["Client"]:
    from ckptforge.client import Client

    with reporting_errors(as_json), Client(url) as client:
        yield client


def parse_labels(given: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for label in given or ():
        key, equals, value = map(str.strip, label.partition("="))
        if not equals:
            raise ConversionError("invalid_setting", f"--metadata takes KEY=VALUE, not {label!r}.")
        if labels.setdefault(key, value) != value:
            raise ConversionError("invalid_setting", f"--metadata gives {key} twice, and a label has one value.")
    return labels


def follow(job: "Job", seconds: float | None) -> "Job":
    """Wait for a job to succeed, with progress on stderr."""
    from ckptforge.schemas.progress import Progress

    reasons: set[str | None] = {None}
    with progress_bar() as show:

        def report(now: "Job") -> None:
            if now.waiting_reason not in reasons:
                reasons.add(now.waiting_reason)
                note(f"{now.id} is queued. {now.waiting_reason}")
            show(Progress(now.phase or now.status, now.progress.bytes_done, now.progress.bytes_total))  # type: ignore[arg-type]

        try:
            return job.wait(seconds, on_progress=report)
        except KeyboardInterrupt:
            note(f"The job goes on. `ckptforge jobs cancel {job.id}` stops it.")
            raise


def show_new_job(job: "Job", as_json: bool) -> None:
    """Only the id, for a script to capture."""
    if as_json:
        show_job(job, as_json)
        return
    say(job.id)
    if job.waiting_reason:
        note(job.waiting_reason)


def show_job(job: "Job", as_json: bool) -> None:
    from ckptforge.cli.outcomes import show_outcome

    if as_json:
        say_json(job.model_dump(mode="json"))
        return
    say(f"Job     {job.id}: {describe_state(job)}")
    if job.owner:
        say(f"Owner   {job.owner}")
    if job.batch:
        say(f"Batch   {job.batch}, step {job.step}")
    if job.metadata:
        say(f"Labels  {', '.join(f'{key}={value}' for key, value in job.metadata.items())}")
    if job.result:
        show_outcome(job.result, job.recipe)
    else:
        say(f"Source  {job.recipe['source']['uri']}")
        say(f"Output  {job.recipe['output']['uri']}")
    if job.waiting_reason:
        say(f"Waiting {job.waiting_reason}")
    if job.error:
        say(f"Error   {job.error.code}: {job.error.message}")


def describe_state(job: "Job") -> str:
    if job.status != "running":
        return job.status
    done, total = job.progress.bytes_done, job.progress.bytes_total
    return "canceling" if job.cancel_requested else f"{job.phase or 'running'} {done / (total or 1):.0%}"
