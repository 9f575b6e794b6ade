"""Watches one job's process: passes its progress on, and ends it on a cancel, a deadline or a lost lease."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ckptforge.errors import ConversionError
from ckptforge.ledger.leases import Ending, Lease
from ckptforge.scheduling.heartbeat import Heartbeat
from ckptforge.schemas.progress import Progress
from ckptforge_workers.runner.children import Child
from ckptforge_workers.runner.protocol import MAY_PUBLISH, Assignment

_LOOK_SECONDS = 0.1
_STUCK_SECONDS = 300  # as on a dead mount. The whole job waits for the shards that a helper has in hand


@contextmanager
def supervised(assignment: Assignment, heartbeat: Heartbeat, stopping: threading.Event) -> Iterator[Ending]:
    """A success need not wait for its process to be gone. Any other ending does, since a clean-up follows it."""
    with ExitStack() as process:
        ending = _run(process, assignment, heartbeat, stopping)
        if ending.result is None:
            process.close()
        yield ending


def _run(process: ExitStack, assignment: Assignment, heartbeat: Heartbeat, stopping: threading.Event) -> Ending:
    try:
        child = process.enter_context(Child("run_job", assignment))
        try:
            return _watch(child, assignment.lease, heartbeat, stopping)
        except (EOFError, OSError):
            fault = _describe_death(child.exit_code())
    except (EOFError, OSError) as error:
        fault = f"The job's process could not be started ({type(error).__name__})."
    return Ending() if stopping.is_set() else Ending(error=ConversionError("worker_lost", fault))


def _watch(child: Child, lease: Lease, heartbeat: Heartbeat, stopping: threading.Event) -> Ending:
    started = heard = time.monotonic()
    asked_to_publish = False
    while heartbeat.standing == "held" and not stopping.is_set():
        if time.monotonic() > started + lease.timeout_seconds:
            overrun = f"The job ran for more than {lease.timeout_seconds:g} s. Raise its `timeout_seconds`."
            return Ending(error=ConversionError("timed_out", f"{overrun} A retry starts from the beginning."))
        message = child.pipe.recv() if child.pipe.poll(_LOOK_SECONDS) else None
        if message is not None:
            heard = time.monotonic()
        elif lease.shift and time.monotonic() > heard + _STUCK_SECONDS:
            return Ending(error=ConversionError("worker_lost", f"It has got no further for {_STUCK_SECONDS:g} s."))
        if isinstance(message, Ending):
            return message
        if isinstance(message, Progress):
            heartbeat.progress = message
        asked_to_publish |= message == MAY_PUBLISH
        if asked_to_publish and heartbeat.may_publish():
            asked_to_publish = False
            child.pipe.send(True)
    return Ending()


def _describe_death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "The job's process was killed, perhaps for lack of memory. A dry run shows the peak to expect."
    how = f"signal {-exit_code}" if exit_code and exit_code < 0 else f"status {exit_code}"
    return f"The job's process ended without a result, with {how}. See the worker's log."
