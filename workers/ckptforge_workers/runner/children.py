"""Starting and ending processes from the warm fork server."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Self

import psutil

from ckptforge_workers.runner.stops import stop_signals

_JOB_MODULE = "ckptforge_workers.runner.job_process"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["ckptforge_workers.cli.app", __name__, _JOB_MODULE])


class Child:
    """Runs a function of the job module, which is handed a pipe. The process ends with the `with` block."""

    def __init__(self, function: str, *arguments: object) -> None:
        os.environ["PYTHONSAFEPATH"] = "1"  # jobs may write to the working directory, so nothing is imported from it
        # A process that is killed cannot remove its temporary files, which may be a whole model.
        self._scratch = tempfile.TemporaryDirectory(prefix="ckptforge-job-", ignore_cleanup_errors=True)
        self.pipe, childs_end = _context.Pipe()
        self._process = _context.Process(target=_main, args=(function, self._scratch.name, childs_end, *arguments))
        with childs_end:
            self._process.start()
        self._handle: psutil.Process | None = None
        with suppress(psutil.NoSuchProcess):
            self._handle = psutil.Process(self._process.pid)

    def exit_code(self) -> int | None:
        self._process.join(2)
        return self._process.exitcode

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Not through multiprocessing, which takes a child for dead when only the fork server is.
        if self._handle:
            with suppress(psutil.NoSuchProcess):
                self._handle.kill()
        self._process.join(10)
        self.pipe.close()
        self._scratch.cleanup()


def _main(function: str, scratch: str, pipe: Connection, *arguments: object) -> None:
    # A signal to the whole group is the worker's to act on: it hands the job back.
    for stop in stop_signals():
        signal.signal(stop, signal.SIG_IGN)
    tempfile.tempdir = scratch
    threading.Thread(target=_end_with_worker, args=[scratch], daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the worker has gone
        getattr(import_module(_JOB_MODULE), function)(pipe, *arguments)
    shutil.rmtree(scratch, ignore_errors=True)


def _end_with_worker(scratch: str) -> None:
    worker = multiprocessing.parent_process()
    assert worker
    worker.join()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)
