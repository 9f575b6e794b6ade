"""Watches one job's process: passes its progress on, and ends it on a cancel, a deadline or a lost lease."""

import signal
import threading
import time

from ckptforge.errors import ConversionError
from ckptforge.ledger.leases import Ending
from ckptforge.scheduling.attempts import Attempt
from ckptforge.schemas.progress import Progress
from ckptforge_workers.runner.children import Child
from ckptforge_workers.runner.protocol import MAY_PUBLISH, Assignment

_LOOK_SECONDS = 0.1


def supervise(assignment: Assignment, attempt: Attempt, stopping: threading.Event) -> Ending:
    try:
        with Child("run_job", assignment) as child:
            try:
                return _watch(child, assignment.lease.timeout_seconds, attempt, stopping)
            except (EOFError, OSError):
                fault = _describe_death(child.exit_code())
    except (EOFError, OSError) as error:
        fault = f"The job's process could not be started ({type(error).__name__})."
    return Ending() if stopping.is_set() else Ending(error=ConversionError("worker_lost", fault))


def _watch(child: Child, timeout_seconds: float, attempt: Attempt, stopping: threading.Event) -> Ending:
    deadline = time.monotonic() + timeout_seconds
    asked_to_publish = False
    while attempt.standing == "held" and not stopping.is_set():
        if time.monotonic() > deadline:
            overrun = f"The job ran for more than {timeout_seconds:g} s. Raise its `timeout_seconds`."
            return Ending(error=ConversionError("timed_out", overrun))
        message = child.pipe.recv() if child.pipe.poll(_LOOK_SECONDS) else None
        if isinstance(message, Ending):
            return message
        if isinstance(message, Progress):
            attempt.progress = message
        asked_to_publish |= message == MAY_PUBLISH
        if asked_to_publish and attempt.may_publish():
            asked_to_publish = False
            child.pipe.send(True)
    return Ending()


def _describe_death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "The job's process was killed, perhaps for lack of memory. A dry run shows the peak to expect."
    how = f"signal {-exit_code}" if exit_code and exit_code < 0 else f"status {exit_code}"
    return f"The job's process ended without a result, with {how}. See the worker's log."
