"""`ckptforge discard`."""

from typing import Annotated

import typer

from ckptforge.cli.terminal import reporting_errors, say


def discard(
    output: Annotated[str, typer.Argument(help="Where a conversion was writing: a path or s3://.")],
    force: Annotated[bool, typer.Option("--force", help="Also stop a job, or a writer on another machine.")] = False,
) -> None:
    """Remove what an unfinished conversion left, instead of resuming it.

    Its hidden files go, and its uploads are aborted. A finished output in the same place stays.
    """
    from ckptforge.publication import recovery
    from ckptforge.publication.target import Target
    from ckptforge.storage import Storage, locations

    with reporting_errors(as_json=False):
        target = Target(locations.normalize(output), Storage())
        found = recovery.discard(target, force=force)
    say(f"{'Cleared up after an unfinished conversion' if found else 'Nothing unfinished is'} in {target.uri}.")
