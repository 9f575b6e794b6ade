"""The `ckptforge` command. Commands import what they need when they run, so that --help is quick."""

import gc
from typing import Annotated

import typer

from ckptforge.cli import jobs, verify
from ckptforge.version import __version__
from ckptforge_workers.cli import convert, diff, inspect, serve, submit, worker

app = typer.Typer(
    name="ckptforge",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(convert.convert)
app.command()(diff.diff)
app.command()(verify.verify)
app.command()(inspect.inspect)
app.command()(submit.submit)
app.add_typer(jobs.app, name="jobs")
app.command()(serve.serve)
app.command()(worker.worker)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ckptforge {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convert and migrate model checkpoints of any size in fixed memory.

    Results go to stdout and progress to stderr. Exit status: 0 done, 1 refused or failed, 2 bad usage or recipe,
    3 a passing fault that is worth another try, 130 interrupted.
    """


def main() -> None:
    # torch makes a million objects as it loads. Searching them for garbage, then and at exit, takes most of a second.
    gc.set_threshold(100_000)
    try:
        app()
    finally:
        gc.freeze()
