"""Chores that the API and every worker all do, so that they go on whichever of them is alive."""

import logging
import math
import threading
import time
from collections.abc import Callable

from ckptforge.errors import ConversionError
from ckptforge.ledger import Ledger
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.ledger.leases import Ending, Lease
from ckptforge.scheduling.attempts import Attempt, recover_output, remove_spent_copy
from ckptforge.scheduling.broker import Broker
from ckptforge.settings import Settings

log = logging.getLogger(__name__)
_PATIENT_SECONDS = 5
_REAP_SECONDS = 1


def repeat(chore: Callable[[], object], seconds: float, stopping: threading.Event) -> None:
    """In a thread of its own, so that one slow chore delays no other."""

    def loop() -> None:
        last_complaint = ""
        while not stopping.wait(seconds):
            try:
                chore()
                last_complaint = ""
            except ConversionError as error:
                if error.message != last_complaint:
                    log.warning("%s", error)
                last_complaint = error.message
            except Exception:
                log.exception("A background chore failed, and will be tried again.")

    threading.Thread(target=loop, name="chore", daemon=True).start()


class Housekeeping:
    def __init__(self, settings: Settings, ledger: Ledger, broker: Broker, stopping: threading.Event) -> None:
        self._settings, self._ledger, self._broker, self._stopping = settings, ledger, broker, stopping
        self._unanswered, self._last_notified = 0, 0.0
        self._reap_from, self._next_look_by = 0.0, math.inf  # on the ledger's clock, which a suspend does not stop

    def start(self) -> None:
        repeat(self._notify_again, 0.5, self._stopping)
        repeat(self.reap, _REAP_SECONDS, self._stopping)
        repeat(self.clean_leftovers, 2, self._stopping)
        repeat(self._prune, 60, self._stopping)

    def _notify_again(self) -> None:
        """Only for a worker that is idle, so a backlog does not multiply its messages."""
        devices = self._ledger.workers.unanswered()
        if not devices:
            self._unanswered = 0
        elif self._unanswered < 20 or time.monotonic() > self._last_notified + _PATIENT_SECONDS:
            self._unanswered, self._last_notified = self._unanswered + 1, time.monotonic()
            for device in devices:
                self._broker.notify(device)

    def reap(self) -> None:
        """Nobody could renew a lease while the ledger was down or all stood still, so then the holders go first."""
        leases, lease_seconds = self._ledger.leases, self._settings.lease_seconds
        try:
            now = leases.time()
            if now > self._next_look_by:
                self._reap_from = now + lease_seconds
            self._next_look_by = now + _REAP_SECONDS + lease_seconds / 2
            while now >= self._reap_from and (lease := leases.take_over_expired(now)):
                threading.Thread(target=self._conclude_lost, args=[lease], name="reap", daemon=True).start()
        except LedgerUnavailable:
            if self._next_look_by:
                log.warning("No job is taken from its worker until %g s after the ledger is back.", lease_seconds)
            self._next_look_by = 0
            raise

    def _conclude_lost(self, lease: Lease) -> None:
        message = f"The job's worker was not heard from for {self._settings.lease_seconds:g} s. See that worker's log."
        with Attempt(self._ledger.leases, lease, self._settings, self._stopping) as attempt:
            attempt.conclude(Ending(error=ConversionError("worker_lost", message)))

    def clean_leftovers(self) -> None:
        while lease := self._ledger.leases.next_unclean():
            try:
                recover_output(lease, self._settings)
            except ConversionError as error:
                if error.retryable:
                    raise
            self._ledger.leases.mark_clean(lease, remove_spent_copy(lease, self._settings))

    def _prune(self) -> None:
        while self._ledger.prune() and not self._stopping.wait(0.1):
            pass
        self._broker.prune()
