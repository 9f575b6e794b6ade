"""Keeping a lease, and reporting progress under it."""

import threading
from collections.abc import Callable
from typing import Self

from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.ledger.leases import Lease, Standing
from ckptforge.schemas.progress import Progress

BEAT_SECONDS = 0.5  # also how fresh progress is, and how soon a cancel is seen


class Heartbeat:
    """Renews a lease in the background for as long as its `with` block lasts."""

    def __init__(self, renew: Callable[[Lease, Progress | None], Standing], lease: Lease, lease_seconds: float) -> None:
        self._renew, self._lease, self._seconds = renew, lease, min(BEAT_SECONDS, lease_seconds / 4)
        self._over = threading.Event()
        self._renewing = threading.Lock()
        self.progress: Progress | None = None
        self.standing: Standing = "held"

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, name="lease", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def _beat(self) -> None:
        while not self._over.wait(self._seconds):
            self.renew()

    def renew(self) -> bool:
        """Whether the ledger answered. While it does not, the work goes on, but nothing is published."""
        try:
            with self._renewing:
                self.standing = self._renew(self._lease, self.progress)
        except LedgerUnavailable:
            return False
        return True

    def may_publish(self) -> bool:
        return False
