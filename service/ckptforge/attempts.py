"""Holding a lease while an attempt runs, and ending the attempt with a whole output or none."""

import logging
import threading
from dataclasses import replace
from typing import Self

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.ledger.leases import Ending, Lease, Leases, Standing
from ckptforge.manifest import Manifest
from ckptforge.progress import Progress
from ckptforge.publication.marker import Authority, recover
from ckptforge.publication.target import Target
from ckptforge.settings import Settings

log = logging.getLogger(__name__)
_BEAT_SECONDS = 0.5  # also how fresh progress is, and how soon a cancel is seen


def recover_output(lease: Lease, settings: Settings) -> Manifest | None:
    if lease.dry_run:
        return None
    return recover(Target(lease.recipe["output"]["uri"], settings.storage()), Authority(lease.job_id, lease.claim))


class Attempt:
    """Renews its lease in the background for as long as its `with` block lasts."""

    def __init__(self, leases: Leases, lease: Lease, settings: Settings, stopping: threading.Event) -> None:
        self._leases, self._lease, self._settings, self._stopping = leases, lease, settings, stopping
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
        while not self._over.wait(min(_BEAT_SECONDS, self._settings.lease_seconds / 4)):
            self.renew()

    def renew(self) -> bool:
        """Whether the ledger answered. While it does not, the work goes on, but nothing is published."""
        try:
            with self._renewing:
                self.standing = self._leases.renew(self._lease, self.progress)
        except LedgerUnavailable:
            return False
        return True

    def conclude(self, ending: Ending) -> None:
        """Record the ending. Short of a result, the output has the last word: it may have been published already."""
        if ending.result is None:
            ending = self._after_recovery(ending)
        while True:
            try:
                return self._leases.release(self._lease, ending)
            except LedgerUnavailable:
                if self._stopping.wait(_BEAT_SECONDS):
                    return None  # the lease runs out, and the reaper comes to the same conclusion

    def _after_recovery(self, ending: Ending) -> Ending:
        try:
            manifest = recover_output(self._lease, self._settings)
        except ConversionError as error:
            log.warning("Could not clean up: %s", error, extra={"job_id": self._lease.job_id})
            return replace(ending, unclean=error.retryable)
        except Exception:  # or the reaper would meet the same fault, and the job would never end
            log.exception("Could not clean up.", extra={"job_id": self._lease.job_id})
            return ending
        return Ending(manifest.model_dump(mode="json")) if manifest else ending
