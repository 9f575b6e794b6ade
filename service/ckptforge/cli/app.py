"""The `ckptforge` command. Commands import what they need when they run, so that --help is quick."""

import gc
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from ckptforge.cli import batches, discard, jobs, outputs, submit, verify
from ckptforge.cli.installation import workers_part
from ckptforge.cli.terminal import reporting_errors
from ckptforge.errors import ConversionError
from ckptforge.version import __version__

WORKERS_COMMANDS = ("convert", "diff", "inspect", "keys", "serve", "worker")


def make_app(workers_commands: Iterable[Callable[..., None]] = ()) -> typer.Typer:
    app = typer.Typer(
        name="ckptforge",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        callback=_options,
    )
    for command in workers_commands:
        app.command()(command)
    app.command()(verify.verify)
    app.command()(discard.discard)
    app.command()(submit.submit)
    app.add_typer(jobs.app, name="jobs")
    app.add_typer(outputs.app, name="outputs")
    app.add_typer(batches.app, name="batches")
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ckptforge {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convert and migrate model checkpoints of any size in fixed memory.

    Results go to stdout and progress to stderr. Exit status: 0 done, 1 refused or failed, 2 bad usage or recipe,
    3 a passing fault that is worth another try, 130 interrupted.
    """


def _light_app(why: ConversionError) -> typer.Typer:
    def refuse(context: typer.Context) -> None:
        with reporting_errors("--json" in context.args):
            raise why

    app = make_app()
    anything = {"allow_extra_args": True, "ignore_unknown_options": True}
    for name in WORKERS_COMMANDS:
        app.command(name, help="Not installed here.", context_settings=anything, add_help_option=False)(refuse)
    return app


def main() -> None:
    """The script of both distributions, since whichever is installed last writes it."""
    # torch makes a million objects as it loads. Searching them for garbage, then and at exit, takes most of a second.
    gc.set_threshold(100_000)
    try:
        app = workers_part("app", "This command").app
    except ConversionError as error:
        app = _light_app(error)
    try:
        app()
    finally:
        gc.freeze()
