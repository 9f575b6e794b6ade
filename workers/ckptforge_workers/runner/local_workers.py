"""The workers that `serve` starts, keeps running and takes with it."""

import logging
import subprocess
import sys
import threading
import time
from typing import Self

log = logging.getLogger(__name__)
_COMMAND = [sys.executable, "-P", "-m", "ckptforge_workers", "worker", "--until-stdin-closes"]
_LONGEST_PAUSE = 60
_STOP_SECONDS = 20


class LocalWorkers:
    def __init__(self, size: int) -> None:
        self._stopping = threading.Event()
        self._keepers = [threading.Thread(target=self._keep_one, name="local-worker") for _ in range(size)]

    def __enter__(self) -> Self:
        for keeper in self._keepers:
            keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for keeper in self._keepers:
            keeper.join()

    def _keep_one(self) -> None:
        pause = 1
        while not self._stopping.is_set():
            started = time.monotonic()
            # In its own session, so that Ctrl-C reaches it once, as an orderly stop from here.
            with subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, start_new_session=True) as worker:
                while worker.poll() is None and not self._stopping.wait(0.2):
                    pass
                worker.terminate()
                try:
                    worker.wait(_STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    worker.kill()
            pause = 1 if time.monotonic() - started > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            if not self._stopping.wait(pause):
                log.warning("A worker ended with status %d. Starting another.", worker.returncode)
