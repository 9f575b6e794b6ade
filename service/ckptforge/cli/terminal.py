"""How commands speak: results on stdout, all else on stderr, and errors as one line or as JSON."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from ckptforge.errors import ConversionError
from ckptforge.schemas.progress import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]
FAILED, BAD_USAGE, TRY_AGAIN, INTERRUPTED = 1, 2, 3, 130


def printable(text: str) -> str:
    """Names come from files, and must not be able to drive the terminal."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    typer.echo(printable(text))


def note(text: str) -> None:
    typer.echo(printable(text), err=True)


def at_most(lines: list[str], most: int) -> list[str]:
    return lines[:most] + [f"and {len(lines) - most:,} more; --json has all"] * (len(lines) > most)


def say_json(document: Any) -> None:
    typer.echo(json.dumps(document, indent=2))


@contextmanager
def reporting_errors(as_json: bool, status: int | None = None) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        if as_json:
            say_json({"error": {"code": error.code, "message": error.message}})
        else:
            note(f"error ({error.code}): {error.message}")
        by_code = BAD_USAGE if error.code in ("invalid_recipe", "invalid_setting") else FAILED
        raise typer.Exit(status or (TRY_AGAIN if error.retryable else by_code)) from None
    except KeyboardInterrupt:
        note("Interrupted.")
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def progress_bar() -> Iterator[Callable[[Progress], None]]:
    """Drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress as rich
    from rich.console import Console

    screen = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn(), rich.TimeRemainingColumn()
    label = rich.TextColumn("{task.description:<10}", markup=False)
    with rich.Progress(label, *columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda now: bar.update(
            task, description=now.phase, completed=now.bytes_done, total=now.bytes_total or None
        )
