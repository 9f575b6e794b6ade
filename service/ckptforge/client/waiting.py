"""Asking again until a job or a batch has ended."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from ckptforge.client.connection import Connection
from ckptforge.schemas.jobs import Batch, Job

T = TypeVar("T", bound=Job | Batch)
_OUTAGE_SECONDS = 300  # a wait outlasts a restart of the service
_QUIET_POLL_SECONDS = 20
_LATE_REPLY_SECONDS = 1  # by which a reply may overrun the wait


def wait_for_end(
    known: T,
    connection: Connection,
    path: str,
    fetch: Callable[..., T],
    timeout: float | None,
    on_progress: Callable[[T], object] | None,
) -> T:
    """As it is once it has ended, or the time has run out."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    if on_progress:
        on_progress(known)
    while not known.finished:
        asked_at = time.monotonic()
        left = max(0.0, deadline - asked_at)
        held = int(min(left, 1 if on_progress else _QUIET_POLL_SECONDS))
        known = fetch(
            connection,
            "GET",
            path,
            headers={"Prefer": f"wait={held}"},
            timeout=held + min(connection.timeout, left + _LATE_REPLY_SECONDS),
            patience=min(left, max(_OUTAGE_SECONDS, connection.retry_seconds)),
        )
        if on_progress:
            on_progress(known)
        if not left:
            break
        if not known.finished:  # a proxy may drop the header that holds the reply back
            time.sleep(max(0.0, min(asked_at + 0.25, deadline) - time.monotonic()))
    return known
