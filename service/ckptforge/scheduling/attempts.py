"""Holding a lease while an attempt runs, and ending the attempt with a whole output or none."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.ledger.leases import COMMIT_PHASES, Ending, Lease, Leases
from ckptforge.publication.marker import Fence
from ckptforge.publication.recovery import published, recover
from ckptforge.publication.target import Target
from ckptforge.scheduling.heartbeat import BEAT_SECONDS, Heartbeat
from ckptforge.schemas.manifest import Manifest
from ckptforge.settings import Settings
from ckptforge.storage import copies

log = logging.getLogger(__name__)
_DOUBT_SECONDS = 3600  # how long a store is waited for, to learn whether an output was published
_LONGEST_PAUSE = 15


def _target(lease: Lease, settings: Settings) -> Target:
    return Target(lease.recipe["output"]["uri"], settings.storage(lease.key))


def recover_output(
    lease: Lease, settings: Settings, *, sparing: bool = False, in_doubt: bool = False
) -> Manifest | None:
    if lease.dry_run:
        return None
    return recover(_target(lease, settings), Fence(lease.job_id, lease.claim), sparing=sparing, in_doubt=in_doubt)


def remove_spent_copy(lease: Lease, settings: Settings) -> str | None:
    """Raises what is worth another try. Otherwise gives the warning for a copy that has to stay."""
    try:
        if lease.spent_copy:
            copies.require_copy(lease.spent_copy)
            settings.storage(lease.key).writable_store(lease.spent_copy).delete_tree(lease.spent_copy)
    except ConversionError as error:
        if error.retryable:
            raise
        return f"copy_stays: The temporary copy is no longer needed, and is yours to remove. {error}"
    return None


class Attempt(Heartbeat):
    def __init__(self, leases: Leases, lease: Lease, settings: Settings, stopping: threading.Event) -> None:
        super().__init__(leases.renew, lease, settings.lease_seconds)
        self._leases, self._settings, self._stopping = leases, settings, stopping
        self._may_have_published = lease.was_committing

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
                    self._free(ended, output_is_clean=not (final.unclean or final.spared))
                return
            except LedgerUnavailable:
                if self._stopping.wait(BEAT_SECONDS):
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
        was_cut_off = ending.error is None or ending.error.retryable or ending.error.code == "timed_out"
        in_doubt = self._may_have_published and was_cut_off
        try:
            sparing = self._leases.will_resume(lease, ending)
        except LedgerUnavailable:
            sparing = True  # what is spared in vain is removed once the job has ended
        try:
            manifest = recover_output(lease, self._settings, sparing=sparing, in_doubt=in_doubt)
        except Exception as error:  # of any kind, or the reaper would meet it too, and the job would never end
            is_coded = isinstance(error, ConversionError)
            log.warning("Could not clean up: %s", error, exc_info=not is_coded, extra={"job_id": lease.job_id})
            unclean = isinstance(error, ConversionError) and error.retryable
            if self._may_have_published:
                with suppress(Exception):  # a store that refuses to delete may still be read
                    manifest = published(_target(lease, self._settings), lease.job_id)
        found = Ending(manifest.model_dump(mode="json")) if manifest else ending
        return replace(found, unclean=unclean, spared=sparing)
