"""`ckptforge verify`."""

from dataclasses import asdict
from typing import Annotated

import typer

from ckptforge.cli.terminal import FAILED, JsonFlag, progress_bar, reporting_errors, say, say_json
from ckptforge.schemas.messages import format_size


def verify(
    output: Annotated[str, typer.Argument(help="A folder or one file that ckptforge wrote: a path, s3:// or hf://.")],
    as_json: JsonFlag = False,
) -> None:
    """Check a finished output against its manifest.

    Every file is read and hashed. The exit status is 1 if one is missing, changed or not listed. A README
    or picture that was added later is no fault.
    """
    from ckptforge.publication.audit import audit

    with reporting_errors(as_json), progress_bar() as show:
        found = audit(output, show)
    if as_json:
        say_json({"intact": found.intact, **asdict(found)})
    else:
        for name in found.missing:
            say(f"missing   {name}")
        for name, change in found.changed.items():
            say(f"changed   {name} {change}")
        for name in found.unlisted:
            say(f"unlisted  {name}")
        for name in found.documents:
            say(f"document  {name}")
        verdict = "matches" if found.intact else "does not match"
        listed = f"{found.files:,} file{'s' * (found.files != 1)}, {format_size(found.bytes)}"
        say(f"{found.uri} {verdict} its manifest ({listed}).")
    raise typer.Exit(0 if found.intact else FAILED)
