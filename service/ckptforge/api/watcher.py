"""One look at the ledger for all clients that wait for a job to end."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from ckptforge.errors import ConversionError
from ckptforge.ledger.requests import Requests
from ckptforge.schemas.jobs import Job

log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.025
_AFTER_FAULT_SECONDS = 1


class Watcher:
    """Its thread lives only while somebody waits. Until some job ends, a look is one small query."""

    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._lock = threading.Lock()
        self._waiting: dict[str, set[Future[Job]]] = {}
        self._unchecked: set[str] = set()
        self._is_watching = False
        self._ended_count: float | None = None

    async def ended(self, job_id: str) -> Job:
        answer: Future[Job] = Future()
        with self._lock:
            self._waiting.setdefault(job_id, set()).add(answer)
            self._unchecked.add(job_id)
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, name="watcher", daemon=True).start()
        try:
            return await asyncio.wrap_future(answer)
        finally:
            with self._lock:
                others = self._waiting.get(job_id, set())
                others.discard(answer)
                if not others:
                    self._waiting.pop(job_id, None)

    def _watch(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._is_watching = False
                    return
            try:
                self._look()
                time.sleep(_LOOK_SECONDS)
            except Exception as error:
                if not isinstance(error, ConversionError):
                    log.exception("Could not look for jobs that have ended.")
                self._ended_count = None
                time.sleep(_AFTER_FAULT_SECONDS)

    def _look(self) -> None:
        count = self._requests.count_ended()
        with self._lock:
            job_ids = list(self._unchecked if count == self._ended_count else self._waiting)
            self._unchecked.clear()
        self._ended_count = count
        for job_id in self._requests.ended_among(job_ids):
            job = self._requests.get(job_id)
            with self._lock:
                answers = self._waiting.pop(job_id, set())
            for answer in answers:
                with suppress(InvalidStateError):  # its client has just left
                    answer.set_result(job)
