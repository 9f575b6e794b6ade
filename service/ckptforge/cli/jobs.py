"""`ckptforge jobs`."""

from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer import Argument, Option

from ckptforge.cli import remote
from ckptforge.cli.terminal import JsonFlag, note, progress_bar, say, say_json
from ckptforge.errors import ConversionError
from ckptforge.schemas.progress import Status

app = typer.Typer(no_args_is_help=True)
JobId = Annotated[str, Argument(metavar="JOB", help="A job's id.", show_default=False)]
_Moment = Annotated[str | None, Option(metavar="DATE", help="Local time, unless it has a zone.")]
_CANCEL_SECONDS = 10
_Status = StrEnum("_Status", get_args(Status))  # type: ignore[misc]  # typer takes no list of literals


@app.callback()
def _about() -> None:
    """List, follow, cancel and download the service's jobs.

    The service is CKPTFORGE_URL, and its API key CKPTFORGE_API_KEY.

    \b
    ckptforge jobs list --status failed
    ckptforge jobs show JOB --wait
    ckptforge jobs download JOB models/exp7
    """


@app.command("list")
def list_jobs(
    words: Annotated[list[str] | None, Argument(help="To look for in locations, labels, steps and errors.")] = None,
    status: Annotated[list[_Status] | None, Option(help="May be repeated.")] = None,
    metadata: remote.Labels = None,
    owner: Annotated[str | None, Option(metavar="NAME", help="A key's name.")] = None,
    source: Annotated[str | None, Option(metavar="LOCATION", help="What it reads, or a folder above.")] = None,
    output: Annotated[str | None, Option(metavar="LOCATION", help="Where it writes, or a folder above.")] = None,
    created_after: _Moment = None,
    created_before: _Moment = None,
    batch: Annotated[str | None, Option(metavar="ID", help="A batch's jobs, in step order.")] = None,
    run: Annotated[str | None, Option(metavar="NAME", help="A run's jobs, in step order.")] = None,
    limit: Annotated[int, Option(min=0, metavar="N", help="How many at most; 0 for all.")] = 20,
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """List the jobs that pass every filter, newest first.

    \b
    ckptforge jobs list --status queued --status running
    ckptforge jobs list llama --owner alice --created-after 2026-03-01
    ckptforge jobs list --run exp7 --json
    """
    with remote.connected(url, as_json) as client:
        filters: dict[str, Any] = {
            "search": " ".join(words or ()),
            "status": [each.value for each in status or ()],
            "metadata": remote.parse_labels(metadata),
            "owner": owner,
            "source": source,
            "output": output,
            "created_after": created_after and _moment(created_after),
            "created_before": created_before and _moment(created_before),
            "batch": batch,
            "run": run,
            "order": "step" if batch or run else None,
        }
        jobs = list(client.jobs(**filters, limit=limit + 1 if limit else None, abridged=not as_json))
    shown = jobs[:limit] if limit else jobs
    if as_json:
        say_json({"data": [job.model_dump(mode="json") for job in shown], "has_more": len(jobs) > len(shown)})
        return
    if not jobs:
        note("No job matches." if any(filters.values()) else "No jobs yet. `ckptforge submit` makes one.")
        return
    say(f"{'JOB':<26}{'STATUS':<17}{'CREATED':<18}OUTPUT")
    for job in shown:
        created = f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"
        output = "(dry run)" if job.dry_run else job.recipe["output"]["uri"]
        say(f"{job.id:<26}{remote.describe_state(job):<17}{created:<18}{output}")
        for warning in job.result.warnings if job.result else ():
            say(f"  warning: {warning}")
    if len(jobs) > len(shown):
        note("There are more; raise --limit.")


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        message = f"{text!r} is not a date. Write it as 2026-03-01, or as '2026-03-01 09:30'."
        raise ConversionError("invalid_setting", message) from None


@app.command()
def show(
    job_id: JobId,
    wait: remote.Wait = False,
    wait_seconds: remote.WaitSeconds = None,
    events: Annotated[bool, Option("--events", help="Print the job's log instead.")] = False,
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a job: its state, and its result or error.

    \b
    ckptforge jobs show JOB --wait
    ckptforge jobs show JOB --events
    """
    with remote.connected(url, as_json) as client:
        job = client.job(job_id)
        if wait or wait_seconds is not None:
            job = remote.follow(job, wait_seconds)
        if not events:
            remote.show_job(job, as_json)
        elif as_json:
            say_json({"data": [event.model_dump(mode="json") for event in job.events()]})
        else:
            for event in job.events():
                say(f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}  {event.type:<18}{event.message}")


@app.command()
def cancel(job_id: JobId, url: remote.Url = None, as_json: JsonFlag = False) -> None:
    """Cancel a job. One that has ended stays as it is.

    \b
    ckptforge jobs cancel JOB
    """
    with remote.connected(url, as_json) as client:
        job = client.job(job_id).cancel()
        if not job.finished:
            with suppress(ConversionError):
                job.wait(_CANCEL_SECONDS)
            job = job.refresh()
    remote.show_job(job, as_json)


@app.command()
def retry(
    job_id: JobId,
    wait: remote.Wait = False,
    wait_seconds: remote.WaitSeconds = None,
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a new job from one that has ended, and print its id.

    \b
    ckptforge jobs retry JOB --wait
    """
    with remote.connected(url, as_json) as client:
        job = client.job(job_id).retry()
        if wait or wait_seconds is not None:
            note(f"Submitted {job.id}.")
            remote.show_job(remote.follow(job, wait_seconds), as_json)
        else:
            remote.show_new_job(job, as_json)


@app.command()
def download(
    job_id: JobId,
    folder: Annotated[Path | None, Argument(help="A new or empty folder. Default: one named after the job.")] = None,
    file: Annotated[list[str] | None, Option(metavar="NAME", help="Only this file. May be repeated.")] = None,
    wait: remote.Wait = False,
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """Download a job's output and verify its checksums. Run it again to resume.

    \b
    ckptforge jobs download JOB models/exp7
    ckptforge jobs download JOB . --file config.json
    """
    with remote.connected(url, as_json) as client:
        job = remote.follow(client.job(job_id), None) if wait else client.job(job_id)
        with progress_bar() as show_progress:
            paths = job.download(folder or job_id, file or None, on_progress=show_progress)
    if as_json:
        say_json({"files": [str(path.absolute()) for path in paths]})
    else:
        say("\n".join(map(str, paths)))


@app.command()
def flush(
    folder: Annotated[Path, Argument(exists=True, file_okay=False, help="Where training saved its checkpoints.")],
    wait_seconds: Annotated[float, Option(min=0, metavar="N", help="How long to wait for the jobs.")] = 3600,
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """Finish what a training hook left: submit its checkpoints, and free each one that is converted.

    \b
    ckptforge jobs flush runs/exp7
    """
    from ckptforge.hooks.submitter import flush_folder

    with remote.connected(url, as_json) as client:
        next(client.jobs(limit=1), None)  # a service that is down should show at once
        deliveries = flush_folder(folder.absolute(), client, wait_seconds)
        jobs = [delivery.job for delivery in deliveries if delivery.job]
        for job in () if as_json else jobs:
            say(f"{job.id}  {job.error.code if job.error else job.status}  {job.recipe['output']['uri']}")
        if error := next((delivery.error for delivery in deliveries if delivery.state == "failed"), None):
            raise error
        if not all(delivery.ended for delivery in deliveries):
            raise ConversionError("not_finished", f"Some jobs have not ended after {wait_seconds:g} s.", retryable=True)
    if as_json:
        say_json({"data": [job.model_dump(mode="json") for job in jobs]})
    elif not deliveries:
        note(f"No checkpoint is held in {folder.absolute()}.")
