"""The background thread that sees a holding folder's checkpoints through, so that training never waits for one."""

import atexit
import os
import threading
import time
from importlib import import_module
from pathlib import Path

from ckptforge.client import Client
from ckptforge.hooks.delivery import Delivery
from ckptforge.hooks.faults import log, logged
from ckptforge.hooks.holding import Hold, holds_in, in_the_way
from ckptforge.storage import Storage
from ckptforge.storage.copies import HELD

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0
_submitters: dict[tuple[int, Path], "Submitter"] = {}


def submitter_for(holding: Path, client: Client, rank: int) -> "Submitter":
    """This process's one submitter for a folder. It starts with what earlier runs left there."""
    key = os.getpid(), holding
    if key not in _submitters:
        submitter = _submitters[key] = Submitter(holding)
        for hold in holds_in(holding):
            if hold.ticket.rank == rank:
                submitter.add(client, hold)
        # Thread pools, which uploads need, refuse work before `atexit` runs. They too register here, and last is first.
        import_module("concurrent.futures.thread")
        getattr(threading, "_register_atexit", atexit.register)(submitter.at_exit)
    return _submitters[key]


def flush_folder(run_folder: Path, client: Client, seconds: float) -> list[Delivery]:
    """See through what every rank of an ended run left."""
    holding = run_folder if run_folder.name == HELD else run_folder / HELD
    submitter = Submitter(holding)
    deliveries = [submitter.add(client, hold) for hold in holds_in(holding)]
    for folder in sorted(set(holding.glob("*/")) - {delivery.hold.folder for delivery in deliveries}):
        if folder.exists():
            log.warning("ckptforge: %s stays: it has no ticket, as when a run dies while it saves.", folder)
    submitter.drain(seconds, results=True)
    return deliveries


class Submitter:
    def __init__(self, holding: Path) -> None:
        self.holding = holding
        self.exit_seconds = 0.0  # how long an exit with no `drain` before it waits for submissions
        self._deliveries: list[Delivery] = []
        self._storage = Storage()
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._running = False
        self._hurry_until = 0.0
        self._is_leaving = False
        self._pid = os.getpid()

    def add(self, client: Client, hold: Hold) -> Delivery:
        with self._lock:
            known = {each.hold.folder: each for each in self._deliveries if not each.ended}.get(hold.folder)
            delivery = known or Delivery(client, hold, self._storage)
            if not known:
                self._deliveries.append(delivery)
        self._start()
        return delivery

    def _start(self) -> None:
        with self._lock:
            if not self._running:
                threading.Thread(target=self._run, name="ckptforge-hook", daemon=True).start()
                self._running = True
        self._wake.set()

    def make_room(self, rank: int, save_bytes: int, most: int | None) -> None:
        failed = {each.hold.folder: each for each in list(self._deliveries) if each.state == "failed"}
        for hold, reason in in_the_way(self.holding, rank, save_bytes, most, failed):
            log.error("ckptforge: step %s is given up, since %s.", hold.ticket.step, reason)
            hold.remove()
            if hold.ticket.stage and hold.folder in failed:  # the thread removes its staged copy
                failed[hold.folder].state = "unsent"
                self._start()

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            with self._lock:
                self._deliveries = [each for each in self._deliveries if each.state != "done"]
                pending = [each for each in self._deliveries if not each.ended]
                if not pending:
                    self._running = False
                    return
                self._wake.clear()
            for delivery in pending:
                state = delivery.state
                with logged(f"step {delivery.ticket.step} is held up"):
                    self._advance(delivery)
                if delivery.state != state:  # another's turn may have come
                    self._wake.set()
            hurried = self._wake.wait(pause) or time.monotonic() < self._hurry_until
            pause = _SHORTEST_PAUSE if hurried else min(1.5 * pause, _LONGEST_PAUSE)

    def _advance(self, delivery: Delivery) -> None:
        """Of a run's saves for one output, the newest goes first. The others wait, in case that one fails.

        A process that is leaving queues them all in that order, and the service refuses those that come too late.
        """
        if delivery.ended:
            return
        rivals = [each for each in list(self._deliveries) if delivery.shares_output_with(each)]
        newer = [each for each in rivals if each.saved_at > delivery.saved_at]
        is_next = not any(each.state == "unsent" for each in newer)
        is_free = self._is_leaving or not any(each.state == "submitted" for each in rivals)
        overtaken = [each for each in rivals if each not in newer]
        delivery.advance(may_submit=is_next and is_free, overtaken=overtaken)

    def drain(self, seconds: float, *, results: bool) -> None:
        """Wait until every checkpoint is submitted, or with `results` converted, and say what is left."""
        awaited = ("unsent", "submitted") if results else ("unsent",)
        self.exit_seconds, self._hurry_until = 0, time.monotonic() + seconds
        self._is_leaving = not results
        self._wake.set()
        while self._steps(*awaited) and time.monotonic() < self._hurry_until:
            time.sleep(0.02)
        self._hurry_until, self._is_leaving = 0, False
        command = f"`ckptforge jobs flush {self.holding.parent}`"
        if unsent := self._steps("unsent"):
            log.error("ckptforge: not submitted after %g s: step %s. Send them with %s.", seconds, unsent, command)
        if submitted := self._steps("submitted"):
            log.warning("ckptforge: still being converted: step %s. %s waits for the result.", submitted, command)

    def _steps(self, *states: str) -> str:
        return ", ".join(str(each.ticket.step) for each in list(self._deliveries) if each.state in states)

    def at_exit(self) -> None:
        if self.exit_seconds and os.getpid() == self._pid:  # a forked data loader runs this too, with no thread
            self.drain(self.exit_seconds, results=False)
