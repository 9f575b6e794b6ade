"""Celery's worker, with what its settings cannot change: how it reconnects, and how it stops."""

import logging
import signal
from typing import Any

from celery import bootsteps, signals
from celery.apps.worker import Worker
from celery.worker import state
from celery.worker.consumer import Consumer

from ckptforge.scheduling.broker import POLL_SECONDS
from ckptforge_workers.runner.stops import stop_signals

log = logging.getLogger(__name__)
_RECONNECT_SECONDS = 1


class SteadyConsumer(Consumer):
    def ensure_connected(self, conn: Any) -> Any:
        """Celery's own pauses grow to 30 s, which a job would wait out after the broker is back."""
        complained = False

        def complain(error: Exception, _: float) -> None:
            nonlocal complained
            if not complained:
                log.warning("The broker cannot be reached (%s). This worker waits for it.", type(error).__name__)
            complained = True

        pauses = {"interval_start": _RECONNECT_SECONDS, "interval_step": 0, "interval_max": _RECONNECT_SECONDS}
        return conn.ensure_connection(complain, **pauses, callback=state.maybe_shutdown)


class QuietWorker(Worker):
    def install_platform_tweaks(self, worker: Any) -> None:
        """Celery's handlers print to stdout, and on a second Ctrl-C they leave without handing the job back."""
        for number in (*stop_signals(), signal.SIGQUIT):
            signal.signal(number, self._ask_to_stop)

    def _ask_to_stop(self, *_: object) -> None:
        signals.worker_shutting_down.send(sender=self)
        state.should_stop = 0  # type: ignore[assignment]  # it is the exit status


class WakeOften(bootsteps.StartStopStep):
    """Celery's event loop otherwise sleeps for up to a second before it notices that the worker is free again."""

    def start(self, parent: Any) -> None:
        self._timer = parent.hub and parent.hub.call_repeatedly(POLL_SECONDS, lambda: None)

    def stop(self, parent: Any) -> None:
        if timer := getattr(self, "_timer", None):
            timer.cancel()
