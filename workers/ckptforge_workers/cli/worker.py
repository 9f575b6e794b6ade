"""`ckptforge worker`."""

import os
import signal
import sys
import threading
from typing import Annotated

import typer

from ckptforge.cli.terminal import reporting_errors


def worker(
    device: Annotated[str, typer.Option(help="auto, cpu or cuda:N. auto is the first GPU, if there is one.")] = "auto",
    until_stdin_closes: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the service's jobs, one at a time.

    A GPU worker takes `cuda` and `auto` jobs; a CPU worker takes `cpu` and `auto` ones. On SIGTERM a running job is
    handed back without using up an attempt. Settings come from CKPTFORGE_* variables.

    \b
    ckptforge worker --device cuda:1
    """
    from ckptforge.logs import configure_logging
    from ckptforge.settings import Settings
    from ckptforge_workers.runner.worker import Worker

    if until_stdin_closes:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    os.environ.setdefault("C_FORCE_ROOT", "1")  # Celery's warning is about pickled messages, and these are JSON
    with reporting_errors(as_json=False):
        settings = Settings.from_environment()
        configure_logging(settings.log_format)
        Worker(settings, device).run()


def _stop_when_stdin_closes() -> None:
    """`serve` holds the other end, so its workers go with it even when it is killed."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
