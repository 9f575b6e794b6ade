"""What workers ask of the ledger. Each write names its claim, so a stale holder changes nothing."""

import random
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, and_, exc, select

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.records import JobRow, add_event, add_to_totals, change, end, find
from ckptforge.ledger.tables import jobs
from ckptforge.ledger.workers import OUTPUT_IS_BUSY, Identity, can_start
from ckptforge.schemas.messages import format_size
from ckptforge.schemas.progress import Progress

Standing = Literal["held", "canceled", "lost"]
COMMIT_PHASES = ("verifying", "publishing")
_LONGEST_BACKOFF = 600
_CLEAN_AGAIN_SECONDS = 30


@dataclass(frozen=True)
class Lease:
    job_id: str
    claim: int
    recipe: dict[str, Any]
    dry_run: bool
    timeout_seconds: float
    was_committing: bool  # of the holder that it was taken from
    spent_copy: str | None = None  # the temporary copy of a job that has ended, and will not need it again


@dataclass(frozen=True)
class Ending:
    """How an attempt ended. With neither result nor error, it was stopped through no fault of its own."""

    result: dict[str, Any] | None = None
    error: ConversionError | None = None
    unclean: bool = False  # the store could not be reached to remove what the attempt left


class Leases:
    def __init__(self, database: Database, lease_seconds: float, max_attempts: int, retry_seconds: float) -> None:
        self._database, self._lease_seconds = database, lease_seconds
        self._max_attempts, self._retry_seconds = max_attempts, retry_seconds

    def claim(self, worker: Identity) -> Lease | None:
        """The oldest job that this worker can start."""
        try:
            with self._database.writing() as transaction:
                row = _first(transaction, and_(can_start(transaction.now), jobs.c.device.in_(worker.takes)))
                if row is None:
                    return None
                fresh = {"status": "running", "phase": "starting", "bytes_done": 0, "attempt": row.attempt + 1}
                change(transaction, row, **fresh, worker=worker.id, started_at=row.started_at or transaction.now)
                add_event(transaction, row, "started", f"Attempt {row.attempt + 1}, on {worker.id} ({worker.device}).")
                return self._take(transaction, row)
        except exc.IntegrityError:  # another worker has just started a job with the same output
            return self.claim(worker)

    def take_over_expired(self) -> Lease | None:
        """A running job whose holder has gone silent. From here on, that holder's writes are refused."""
        with self._database.reading() as transaction:
            expired = and_(jobs.c.status == "running", jobs.c.due_at < transaction.now)
            if transaction.execute(select(jobs.c.id).where(expired).limit(1)).first() is None:
                return None
        with self._database.writing() as transaction:
            row = _first(transaction, expired)
            return None if row is None else self._take(transaction, row)

    def _take(self, transaction: Transaction, row: JobRow) -> Lease:
        change(transaction, row, claim=row.claim + 1, due_at=transaction.now + self._lease_seconds)
        return _lease(row, row.claim + 1)

    def renew(self, lease: Lease, progress: Progress | None = None) -> Standing:
        with self._database.writing() as transaction:
            row = _held(transaction, lease)
            if row is None:
                return "lost"
            reported = progress._asdict() if progress else {}
            change(transaction, row, due_at=transaction.now + self._lease_seconds, **reported)
            if progress and progress.phase != row.phase:
                size = f" {format_size(progress.bytes_total)}" if progress.phase == "writing" else ""
                add_event(transaction, row, "phase", f"{progress.phase.capitalize()}{size}.")
            return "canceled" if row.cancel_requested else "held"

    def release(self, lease: Lease, ending: Ending) -> Lease | None:
        """End the job, or queue it again. Safe to repeat. Gives a lease to clean up with, if a copy is now spent."""
        with self._database.writing() as transaction:
            row, error = _held(transaction, lease), ending.error
            if row is None:
                return None
            change(transaction, row, clean_at=transaction.now if ending.unclean else None)
            if ending.result is not None:
                done = "Planned." if lease.dry_run else f"Wrote {lease.recipe['output']['uri']}."
                end(transaction, row, "succeeded", done, result=ending.result)
            elif row.cancel_requested:
                end(transaction, row, "canceled", "Canceled.")
            elif error is None:
                _requeue(transaction, row, 0, attempt=row.attempt - 1)
                add_event(transaction, row, "handed_back", f"{row.worker} is stopping. This attempt does not count.")
            elif error.retryable and row.attempt < self._max_attempts:
                delay = min(_LONGEST_BACKOFF, self._retry_seconds * 2 ** (row.attempt - 1)) * random.uniform(0.75, 1.25)
                _requeue(transaction, row, delay)
                add_event(transaction, row, "retrying", f"{error.code}: {error} Trying again in {delay:.0f} s.")
                add_to_totals(transaction, {("retries", error.code): 1})
            else:
                end(transaction, row, "failed", f"{error.code}: {error}", error=error)
            ended = _lease(find(transaction, lease.job_id), lease.claim)
            if not ended.spent_copy:
                return None
            # The caller goes first: it is sure to see the copy's disk, and the API may not.
            change(transaction, row, clean_at=transaction.now + _CLEAN_AGAIN_SECONDS)
            return ended

    def next_unclean(self) -> Lease | None:
        """A finished job whose leftovers are still in the store. It comes up again until `mark_clean`."""
        with self._database.reading() as transaction:
            due = and_(jobs.c.clean_at <= transaction.now, jobs.c.finished_at.is_not(None), ~OUTPUT_IS_BUSY)
            row = transaction.execute(select(jobs).where(due).limit(1)).first()
        if row is None:
            return None
        with self._database.writing() as transaction:
            change(transaction, row, clean_at=transaction.now + _CLEAN_AGAIN_SECONDS)
        return _lease(row, row.claim)

    def mark_clean(self, lease: Lease, warning: str | None = None) -> None:
        with self._database.writing() as transaction:
            row = find(transaction, lease.job_id, lock=True)
            change(transaction, row, clean_at=None)
            if warning:
                add_event(transaction, row, "warning", warning)


def _first(transaction: Transaction, condition: ColumnElement[bool]) -> JobRow:
    query = select(jobs).where(condition).order_by(jobs.c.serial).limit(1)
    return transaction.execute(query.with_for_update(skip_locked=True, of=jobs)).first()


def _held(transaction: Transaction, lease: Lease) -> JobRow:
    mine = and_(jobs.c.id == lease.job_id, jobs.c.claim == lease.claim, jobs.c.status == "running")
    return transaction.execute(select(jobs).where(mine).with_for_update()).first()


def _lease(row: JobRow, claim: int) -> Lease:
    dry_run = row.request.get("dry_run", False)
    is_spent = row.status == "succeeded" or (row.error or {}).get("code") == "superseded"
    spent_copy = row.request.get("temporary_copy") if is_spent else None
    return Lease(row.id, claim, row.recipe, dry_run, row.timeout_seconds, row.phase in COMMIT_PHASES, spent_copy)


def _requeue(transaction: Transaction, row: JobRow, delay: float, **values: object) -> None:
    waiting = {"status": "queued", "phase": None, "worker": None, "bytes_done": 0, "due_at": transaction.now + delay}
    # A new claim number, so that a repeated release by the last holder finds nothing of its own.
    change(transaction, row, **waiting, claim=row.claim + 1, **values)
