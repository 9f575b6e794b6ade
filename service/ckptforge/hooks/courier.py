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
from ckptforge.hooks.holding import FOLDER_NAME, Hold, holds_in
from ckptforge.storage import Storage

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0
_couriers: dict[tuple[int, Path], "Courier"] = {}


def courier_for(holding: Path, client: Client, rank: int) -> "Courier":
    """This process's one courier for a folder. It starts with what earlier runs left there."""
    key = os.getpid(), holding
    if key not in _couriers:
        courier = _couriers[key] = Courier(holding)
        for hold in holds_in(holding):
            if hold.ticket.rank == rank:
                courier.add(client, hold, left_over=True)
        # Thread pools, which uploads need, refuse work before `atexit` runs. They too register here, and last is first.
        import_module("concurrent.futures.thread")
        getattr(threading, "_register_atexit", atexit.register)(courier.at_exit)
    return _couriers[key]


def flush_folder(run_folder: Path, client: Client, seconds: float) -> list[Delivery]:
    """See through what every rank of an ended run left."""
    holding = run_folder if run_folder.name == FOLDER_NAME else run_folder / FOLDER_NAME
    courier = Courier(holding)
    deliveries = [courier.add(client, hold, left_over=True) for hold in holds_in(holding)]
    courier.drain(seconds, results=True)
    return deliveries


class Courier:
    def __init__(self, holding: Path) -> None:
        self.holding = holding
        self.exit_seconds = 0.0  # how long an exit with no `drain` before it waits for submissions
        self._deliveries: list[Delivery] = []
        self._left_over: set[Delivery] = set()
        self._storage = Storage()
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._running = False
        self._hurry_until = 0.0
        self._pid = os.getpid()

    def add(self, client: Client, hold: Hold, *, left_over: bool = False) -> Delivery:
        with self._lock:
            known = next((each for each in self._deliveries if each.hold.folder == hold.folder), None)
            delivery = known or Delivery(client, hold, self._storage)
            if not known:
                self._deliveries.append(delivery)
            if left_over:
                self._left_over.add(delivery)
            if not self._running:
                threading.Thread(target=self._run, name="ckptforge-hook", daemon=True).start()
                self._running = True
        self._wake.set()
        return delivery

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            with self._lock:
                pending = self._deliveries = [each for each in self._deliveries if not each.ended]
                if not pending:
                    self._running = False
                    return
                self._wake.clear()
            for place, delivery in enumerate(list(pending)):
                with logged(f"step {delivery.ticket.step} is held up"):
                    self._advance(delivery, pending[:place], pending[place + 1 :])
            hurried = self._wake.wait(pause) or time.monotonic() < self._hurry_until
            pause = _SHORTEST_PAUSE if hurried else min(1.5 * pause, _LONGEST_PAUSE)

    def _advance(self, delivery: Delivery, earlier: list[Delivery], later: list[Delivery]) -> None:
        """Saves with one output go one at a time and in order, so that the newest is the one that stays."""

        def clashes(others: list[Delivery]) -> bool:
            return bool(delivery.output) and any(each.output == delivery.output and not each.ended for each in others)

        # One that has been tried, here or by an earlier run, may be a job already.
        untried = delivery.state == "unsent" and delivery.error is None and delivery not in self._left_over
        if untried and clashes(earlier) and clashes(later):
            delivery.supersede()
        else:
            delivery.advance(may_submit=not clashes(earlier))

    def drain(self, seconds: float, *, results: bool) -> None:
        """Wait until every checkpoint is submitted, or with `results` converted, and say what is left."""
        awaited = ("unsent", "submitted") if results else ("unsent",)
        self.exit_seconds, self._hurry_until = 0, time.monotonic() + seconds
        self._wake.set()
        while self._steps(*awaited) and time.monotonic() < self._hurry_until:
            time.sleep(0.02)
        self._hurry_until = 0
        command = f"`ckptforge jobs flush {self.holding.parent}`"
        if unsent := self._steps("unsent"):
            log.error("ckptforge: not submitted after %g s: step %s. Send them with %s.", seconds, unsent, command)
        if submitted := self._steps("submitted"):
            log.warning("ckptforge: still being converted: step %s. Later, %s frees the files.", submitted, command)

    def _steps(self, *states: str) -> str:
        return ", ".join(str(each.ticket.step) for each in list(self._deliveries) if each.state in states)

    def at_exit(self) -> None:
        if self.exit_seconds and os.getpid() == self._pid:  # a forked data loader runs this too, with no thread
            self.drain(self.exit_seconds, results=False)
