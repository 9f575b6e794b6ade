"""What workers ask of the ledger. Each write names its claim, so a stale holder changes nothing."""

import random
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, and_, exc, select, update

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.progress import reported
from ckptforge.ledger.records import add_event, add_to_totals, change, end, find, key_of
from ckptforge.ledger.spreads import coordinator, spread_of, stored_bytes, tally
from ckptforge.ledger.tables import JobRow, jobs, spreads
from ckptforge.ledger.turns import next_in_turn
from ckptforge.ledger.workers import OUTPUT_IS_BUSY, Identity, can_start
from ckptforge.schemas.messages import format_size
from ckptforge.schemas.progress import Progress
from ckptforge.storage.roots import NamedKey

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
    key: NamedKey | None = None  # whose roots bind all that is done for the job
    shift: str | None = None  # of a helper, which writes shards of a job that another holds

    @property
    def writer(self) -> str:
        return self.shift or coordinator(self.claim)

    def holds(self, row: JobRow) -> bool:
        return bool(row.status == "running" and row.claim == self.claim)


@dataclass(frozen=True)
class Ending:
    """How an attempt ended. With neither result nor error, it was stopped through no fault of its own."""

    result: dict[str, Any] | None = None
    error: ConversionError | None = None
    unclean: bool = False  # the store could not be reached to remove what the attempt left
    spared: bool = False  # its shards were left in the store, for the next attempt


class Leases:
    def __init__(self, database: Database, lease_seconds: float, max_attempts: int, retry_seconds: float) -> None:
        self._database, self._lease_seconds = database, lease_seconds
        self._max_attempts, self._retry_seconds = max_attempts, retry_seconds

    def claim(self, worker: Identity) -> Lease | None:
        """The next job that this worker can start."""
        try:
            with self._database.writing() as transaction:
                row = next_in_turn(transaction, and_(can_start(transaction.now), jobs.c.device.in_(worker.takes)))
                if row is None:
                    return None
                now = transaction.now
                fresh = {"status": "running", "phase": "starting", "attempt": row.attempt + 1, "worker": worker.id}
                change(transaction, row, **fresh, started_at=row.started_at or now, heard_at=now)
                add_event(transaction, row, "started", f"Attempt {row.attempt + 1}, on {worker.id} ({worker.device}).")
                return self._take(transaction, row)
        except exc.IntegrityError:  # another worker has just started a job with the same output
            return self.claim(worker)

    def time(self) -> float:
        """Asked as a writer, so that it waits or fails when a renewal would."""
        with self._database.writing() as transaction:
            return transaction.now

    def take_over_expired(self, as_of: float | None = None) -> Lease | None:
        """A running job whose holder has gone silent. From here on, that holder's writes are refused."""
        with self._database.reading() as transaction:
            expired = and_(jobs.c.status == "running", jobs.c.due_at < (transaction.now if as_of is None else as_of))
            if transaction.execute(select(jobs.c.id).where(expired).limit(1)).first() is None:
                return None
        with self._database.writing() as transaction:
            row = _first(transaction, expired)
            return None if row is None else self._take(transaction, row)

    def _take(self, transaction: Transaction, row: JobRow) -> Lease:
        change(transaction, row, claim=row.claim + 1, due_at=transaction.now + self._lease_seconds)
        return lease_on(row, row.claim + 1)

    def renew(self, lease: Lease, progress: Progress | None = None) -> Standing:
        with self._database.writing() as transaction:
            row = _held(transaction, lease)
            if row is None:
                return "lost"
            times = {"due_at": transaction.now + self._lease_seconds, "heard_at": transaction.now}
            change(transaction, row, **times, **(reported(transaction, row, progress) if progress else {}))
            if progress and progress.phase != row.phase:
                size = f" {format_size(progress.bytes_total)}" if progress.phase == "writing" else ""
                add_event(transaction, row, "phase", f"{progress.phase.capitalize()}{size}.")
            return "canceled" if row.cancel_requested else "held"

    def will_resume(self, lease: Lease, ending: Ending) -> bool:
        """Whether the job is shared out and goes on after this ending, so that its shards are still wanted."""
        with self._database.reading() as transaction:
            row = find(transaction, lease.job_id)
            if spread_of(transaction, row) is None:
                return False
            if not lease.holds(row):
                return True
            return not row.cancel_requested and (
                ending.error is None or self._gets_retry(transaction, row, ending.error)
            )

    def _gets_retry(self, transaction: Transaction, row: JobRow, error: ConversionError) -> bool:
        return error.retryable and _counted_attempts(transaction, row) < self._max_attempts

    def release(self, lease: Lease, ending: Ending) -> Lease | None:
        """End the job, or queue it again. Safe to repeat. Gives a lease to clean up with, if a copy is now spent."""
        with self._database.writing() as transaction:
            row, error = _held(transaction, lease), ending.error
            if row is None:
                return None
            change(transaction, row, clean_at=transaction.now if ending.unclean or ending.spared else None)
            if ending.result is not None:
                if shared := tally(transaction, row):
                    change(transaction, row, workers=shared.workers)
                done = "Planned." if lease.dry_run else f"Wrote {lease.recipe['output']['uri']}."
                end(transaction, row, "succeeded", done, result=ending.result)
            elif row.cancel_requested:
                end(transaction, row, "canceled", "Canceled.")
            elif error is None:
                _requeue(transaction, row, 0, attempt=row.attempt - 1)
                add_event(transaction, row, "handed_back", f"{row.worker} is stopping. This attempt does not count.")
            elif self._gets_retry(transaction, row, error):
                counted = _counted_attempts(transaction, row)
                _record_headway(transaction, row, forgiven=row.attempt - counted)
                backoff = self._retry_seconds * 2 ** max(0, counted - 1)
                delay = min(_LONGEST_BACKOFF, backoff) * random.uniform(0.75, 1.25)
                _requeue(transaction, row, delay)
                add_event(transaction, row, "retrying", f"{error.code}: {error} Trying again in {delay:.0f} s.")
                add_to_totals(transaction, {("retries", error.code): 1})
            else:
                end(transaction, row, "failed", f"{error.code}: {error}", error=error)
            ended = lease_on(find(transaction, lease.job_id), lease.claim)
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
        return lease_on(row, row.claim)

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
    row = transaction.execute(select(jobs).where(jobs.c.id == lease.job_id).with_for_update()).first()
    return row if row and lease.holds(row) else None


def _counted_attempts(transaction: Transaction, row: JobRow) -> int:
    """One that has stored more than any before it does not count, or a job on spot machines might never finish."""
    spread = spread_of(transaction, row)
    return int(row.attempt - (spread.forgiven + (stored_bytes(transaction, row) > spread.most_stored) if spread else 0))


def _record_headway(transaction: Transaction, row: JobRow, forgiven: int) -> None:
    stored = stored_bytes(transaction, row)
    higher = update(spreads).where(spreads.c.job == row.serial, spreads.c.most_stored < stored)
    transaction.execute(higher.values(most_stored=stored, forgiven=forgiven))


def lease_on(row: JobRow, claim: int) -> Lease:
    dry_run = row.request.get("dry_run", False)
    is_spent = row.status == "succeeded" or (row.error or {}).get("code") == "superseded"
    spent_copy = row.request.get("temporary_copy") if is_spent else None
    was_committing = row.phase in COMMIT_PHASES
    return Lease(row.id, claim, row.recipe, dry_run, row.timeout_seconds, was_committing, spent_copy, key_of(row))


def _requeue(transaction: Transaction, row: JobRow, delay: float, **values: object) -> None:
    waiting = {"status": "queued", "phase": None, "worker": None, "due_at": transaction.now + delay}
    # A new claim number, so that a repeated release by the last holder finds nothing of its own.
    change(transaction, row, **waiting, bytes_done=stored_bytes(transaction, row), claim=row.claim + 1, **values)
