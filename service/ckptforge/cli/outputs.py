"""`ckptforge outputs`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ckptforge.cli import remote
from ckptforge.cli.jobs import JobId
from ckptforge.cli.terminal import FAILED, JsonFlag, note, progress_bar, reporting_errors, say, say_json
from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import format_size

app = typer.Typer(no_args_is_help=True)
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@app.callback()
def _about() -> None:
    """Look for, delete and share what the service's jobs wrote.

    \b
    ckptforge outputs status JOB
    ckptforge outputs prune --run exp7 --keep-last 3
    ckptforge outputs share JOB --expires-in 7d
    """


@app.command()
def status(job_id: JobId, url: remote.Url = None, as_json: JsonFlag = False) -> None:
    """Say whether a job's output is still there. The exit status is 1 unless it is, whole."""
    with remote.connected(url, as_json) as client:
        found = client.job(job_id).output_status()
    if as_json:
        say_json(found.model_dump(mode="json"))
    else:
        say(f"{found.state}: {found.detail}")
        successor = found.replaced_by
        if successor and successor.job_id:
            say(f"Job     {successor.job_id}")
        if successor and successor.run:
            say(f"Run     {successor.run}, step {successor.step}")
    raise typer.Exit(0 if found.state == "present" else FAILED)


@app.command()
def delete(job_id: JobId, url: remote.Url = None, as_json: JsonFlag = False) -> None:
    """Delete the files that a job wrote, if they are still its own. This cannot be undone."""
    with remote.connected(url, as_json) as client:
        found = client.job(job_id).delete_output()
    if as_json:
        say_json(found.model_dump(mode="json"))
    else:
        say(found.detail)


@app.command()
def prune(
    keep_last: Annotated[int, Option(min=1, metavar="N", help="How many steps stay.", show_default=False)],
    run: Annotated[str | None, Option(metavar="NAME", help="The jobs' label `run`, or a hook's run.")] = None,
    batch: Annotated[str | None, Option(metavar="ID", help="A batch, in place of a run.")] = None,
    owner: Annotated[str | None, Option(metavar="NAME", help="Whose run, if you see several of that name.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be deleted.")] = False,
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """Keep the outputs of a run's last steps, and delete the earlier ones. The exit status is 1 if one is skipped.

    \b
    ckptforge outputs prune --run exp7 --keep-last 3 --dry-run
    """
    with remote.connected(url, as_json) as client:
        result = client.prune(run, keep_last=keep_last, batch=batch, owner=owner, dry_run=dry_run)
    if as_json:
        say_json(result.model_dump(mode="json"))
    else:
        deleted = "would delete" if dry_run else "deleted"
        for verdict, outputs in (("kept", result.kept), (deleted, result.deleted), ("skipped", result.skipped)):
            for output in outputs:
                say(f"{verdict:<14}{output.job_id}  {format_size(output.bytes):>9}  {output.uri}")
                if output.error:
                    say(f"  {output.error.code}: {output.error.message}")
    raise typer.Exit(FAILED if result.skipped else 0)


@app.command()
def share(
    job_id: JobId,
    expires_in: Annotated[str, Option(metavar="TIME", help="As 30m, 12h or 7d; 30d at most.")] = "1d",
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a link from which anyone who has it can download the whole model."""
    with remote.connected(url, as_json) as client:
        link = client.job(job_id).share(_seconds(expires_in))
    if as_json:
        say_json(link.model_dump(mode="json"))
        return
    say(link.url)
    note(f"Good until {link.expires_at.astimezone():%Y-%m-%d %H:%M %Z}. Open it in a browser, or run one of:")
    note("  curl -f LINK | tar x\n  ckptforge outputs download LINK")


def _seconds(time: str) -> int:
    from ckptforge.schemas.outputs import ShareRequest

    if found := re.fullmatch("([0-9]{1,9}) ?([smhd])", time.strip()):
        with suppress(ValueError):
            return ShareRequest(expires_in=int(found[1]) * _SECONDS_BY_UNIT[found[2]]).expires_in
    message = f"--expires-in takes a time such as 30m, 12h or 7d, of 30d at most, not {time!r}."
    raise ConversionError("invalid_setting", message)


@app.command()
def download(
    link: Annotated[str, Argument(help="From `ckptforge outputs share`.", show_default=False)],
    folder: Annotated[Path | None, Argument(help="A new or empty folder. Default: the model's name.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download a model that was shared with you, and verify its checksums. Run it again to resume."""
    from ckptforge.client import download_shared

    with reporting_errors(as_json), progress_bar() as show_progress:
        paths = download_shared(link, folder, on_progress=show_progress)
    if as_json:
        say_json({"files": [str(path.absolute()) for path in paths]})
    else:
        say("\n".join(map(str, paths)))
