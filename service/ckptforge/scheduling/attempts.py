"""Holding a lease while an attempt runs, and ending the attempt with a whole output or none."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Self

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.ledger.leases import COMMIT_PHASES, Ending, Lease, Leases, Standing
from ckptforge.publication.marker import Fence
from ckptforge.publication.recovery import published, recover
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.progress import Progress
from ckptforge.settings import Settings
from ckptforge.storage import copies

log = logging.getLogger(__name__)
_BEAT_SECONDS = 0.5  # also how fresh progress is, and how soon a cancel is seen
_DOUBT_SECONDS = 3600  # how long a store is waited for, to learn whether an output was published
_LONGEST_PAUSE = 15


def _target(lease: Lease, settings: Settings) -> Target:
    return Target(lease.recipe["output"]["uri"], settings.storage())


def recover_output(lease: Lease, settings: Settings) -> Manifest | None:
    if lease.dry_run:
        return None
    return recover(_target(lease, settings), Fence(lease.job_id, lease.claim))


def remove_spent_copy(lease: Lease, settings: Settings) -> str | None:
    """Raises what is worth another try. Otherwise gives the warning for a copy that has to stay."""
    try:
        if lease.spent_copy:
            copies.require_copy(lease.spent_copy)
            settings.storage().writable_store(lease.spent_copy).delete_tree(lease.spent_copy)
    except ConversionError as error:
        if error.retryable:
            raise
        return f"copy_stays: The temporary copy is no longer needed, and is yours to remove. {error}"
    return None


class Attempt:
    """Renews its lease in the background for as long as its `with` block lasts."""

    def __init__(self, leases: Leases, lease: Lease, settings: Settings, stopping: threading.Event) -> None:
        self._leases, self._lease, self._settings, self._stopping = leases, lease, settings, stopping
        self._over = threading.Event()
        self._renewing = threading.Lock()
        self._may_have_published = lease.was_committing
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

    def may_publish(self) -> bool:
        allowed = self.renew() and self.standing == "held"
        if allowed and self.progress and self.progress.phase in COMMIT_PHASES:
            self._may_have_published = True
        return allowed

    def conclude(self, ending: Ending) -> None:
        """Record the ending. If this process stops first, the lease runs out and the reaper comes to the same one."""
        final = ending if ending.result is not None else self._once_known(ending)
        while final:
            try:
                if ended := self._leases.release(self._lease, final):
                    self._free(ended, output_is_clean=not final.unclean)
                return
            except LedgerUnavailable:
                if self._stopping.wait(_BEAT_SECONDS):
                    return

    def _free(self, ended: Lease, *, output_is_clean: bool) -> None:
        with suppress(ConversionError):  # housekeeping tries again
            warning = remove_spent_copy(ended, self._settings)
            if output_is_clean:
                self._leases.mark_clean(ended, warning)

    def _once_known(self, ending: Ending) -> Ending | None:
        """The output has the last word. A job that may have published does not end while its store is silent."""
        deadline, pause = time.monotonic() + _DOUBT_SECONDS, 0.1
        while True:
            found = self._after_recovery(ending)
            in_doubt = self._may_have_published and found.unclean and found.result is None
            if not in_doubt or time.monotonic() > deadline:
                return found
            if self.standing == "lost" or self._stopping.wait(pause):
                return None
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _after_recovery(self, ending: Ending) -> Ending:
        lease, manifest, unclean = self._lease, None, False
        try:
            manifest = recover_output(lease, self._settings)
        except Exception as error:  # of any kind, or the reaper would meet it too, and the job would never end
            is_coded = isinstance(error, ConversionError)
            log.warning("Could not clean up: %s", error, exc_info=not is_coded, extra={"job_id": lease.job_id})
            unclean = isinstance(error, ConversionError) and error.retryable
            if self._may_have_published:
                with suppress(Exception):  # a store that refuses to delete may still be read
                    manifest = published(_target(lease, self._settings), lease.job_id)
        return replace(Ending(manifest.model_dump(mode="json")) if manifest else ending, unclean=unclean)
