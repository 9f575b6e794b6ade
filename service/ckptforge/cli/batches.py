"""`ckptforge batches`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ckptforge.cli import remote
from ckptforge.cli.terminal import JsonFlag, note, say, say_json
from ckptforge.errors import ConversionError

if TYPE_CHECKING:
    from ckptforge.client import Batch

app = typer.Typer(no_args_is_help=True)
BatchId = Annotated[str, Argument(metavar="BATCH", help="A batch's id.", show_default=False)]


@app.callback()
def _about() -> None:
    """Follow and cancel batches, which `submit --checkpoint all` makes.

    \b
    ckptforge batches show BATCH --wait
    """


@app.command()
def show(
    batch_id: BatchId,
    wait: Annotated[bool, Option("--wait", help="Follow every job to its end, and fail if one does.")] = False,
    wait_seconds: remote.WaitSeconds = None,
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a batch's jobs, in step order.

    \b
    ckptforge batches show BATCH --wait
    """
    with remote.connected(url, as_json) as client:
        batch = client.batch(batch_id)
        _show(_follow(batch, wait_seconds, as_json) if wait or wait_seconds is not None else batch, as_json)


@app.command()
def cancel(batch_id: BatchId, url: remote.Url = None, as_json: JsonFlag = False) -> None:
    """Cancel the jobs of a batch that have not ended.

    \b
    ckptforge batches cancel BATCH
    """
    with remote.connected(url, as_json) as client:
        _show(client.batch(batch_id).cancel(), as_json)


def show_submitted(batch: "Batch", waits: bool, wait_seconds: float | None, as_json: bool) -> None:
    """Unless it waits, only the id, for a script to capture."""
    note(f"Submitted {batch.id}, for steps {batch.jobs[0].step} to {batch.jobs[-1].step}: {_counted(batch)}.")
    if waits or as_json:
        _show(_follow(batch, wait_seconds, as_json) if waits else batch, as_json)
    else:
        say(batch.id)


def _follow(batch: "Batch", seconds: float | None, as_json: bool) -> "Batch":
    seen, said = [batch], set[str]()

    def report(now: "Batch") -> None:
        seen[0] = now
        lines = (f"Step {job.step}: {job.status}." if job.finished else job.waiting_reason for job in now.jobs)
        for line in filter(None, lines):
            if line not in said:
                said.add(line)
                note(line)

    try:
        return batch.wait(seconds, on_progress=report)
    except KeyboardInterrupt:
        note(f"The jobs go on. `ckptforge batches cancel {batch.id}` stops them.")
        raise
    except ConversionError:
        if not as_json:
            _show(seen[0], as_json)
        raise


def _counted(batch: "Batch") -> str:
    return ", ".join(f"{count} {status}" for status, count in batch.counts.items() if count)


def _show(batch: "Batch", as_json: bool) -> None:
    if as_json:
        say_json(batch.model_dump(mode="json"))
        return
    say(f"Batch {batch.id}: {_counted(batch)}")
    say(f"{'STEP':<10}{'JOB':<26}{'STATUS':<17}OUTPUT")
    for job in batch.jobs:
        output = "(dry run)" if job.dry_run else job.recipe["output"]["uri"]
        say(f"{job.step!s:<10}{job.id:<26}{remote.describe_state(job):<17}{output}")
        if job.error:
            say(f"  error: {job.error.code}: {job.error.message}")
        for warning in job.result.warnings if job.result else ():
            say(f"  warning: {warning}")
