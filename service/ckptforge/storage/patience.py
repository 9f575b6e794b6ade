"""Asking a store again until it answers. Each request has a deadline of its own, so none uses up another's tries."""

import logging
import random
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from ckptforge.errors import ConversionError

log = logging.getLogger(__name__)
T = TypeVar("T")
SECONDS = 120.0
SHORT_SECONDS = 3.0
_LONGEST_PAUSE = 4.0
_LONGEST_TOLD_WAIT = 900.0  # in all, for one request
_QUIET_SECONDS = 3.0
_WARN_EVERY_SECONDS = 30.0


class PassingFault(ConversionError):
    """The same request may work in a moment, or after `wait` seconds if the store says so."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__("storage_error", message)
        self.wait = wait


class Patience:
    """Shared by the threads of one job. It is `short` where somebody is waiting, or will ask again anyway."""

    def __init__(self, *, short: bool = False) -> None:
        self._short = short
        self._ended = threading.Event()
        self._next_warning = 0.0
        self.faults = 0  # grows with each request that fails in passing

    def end(self) -> None:
        """The job has failed or was stopped, so nothing is worth a long wait any more."""
        self._short = True
        self._ended.set()

    @property
    def is_short(self) -> bool:
        return self._short

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def retry(self, request: Callable[[], T], most_tries: int | None = None) -> T:
        first_fault = None
        told = 0.0
        for tries in count(1):
            try:
                return request()
            except PassingFault as fault:
                self.faults += 1
                first_fault = first_fault or time.monotonic()
                failing_for = time.monotonic() - first_fault
                told += fault.wait
                if tries == most_tries or self._is_spent(failing_for, told):
                    raise ConversionError(fault.code, fault.message) from fault.__cause__
                if failing_for + fault.wait > _QUIET_SECONDS:
                    self._warn(fault)
                self._pause(fault.wait + min(_LONGEST_PAUSE, 0.05 * 2 ** min(tries, 10)) * random.uniform(0.5, 1))
        raise AssertionError

    def _is_spent(self, failing_for: float, told: float) -> bool:
        if self._short:
            return max(failing_for, told) >= SHORT_SECONDS
        return told > _LONGEST_TOLD_WAIT or failing_for >= SECONDS + told

    def _pause(self, seconds: float) -> None:
        if self._short:
            time.sleep(min(seconds, SHORT_SECONDS / 4))
        else:
            self._ended.wait(seconds)

    def _warn(self, fault: PassingFault) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARN_EVERY_SECONDS
            plan = f"Waiting {fault.wait:.0f} s, as asked." if fault.wait else f"Trying for up to {SECONDS:.0f} s."
            log.warning("%s %s", fault.message, plan)
