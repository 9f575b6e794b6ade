"""Idle workers that write shards of a job which another holds. Each does so in a *shift*, under a lease of its own."""

from collections.abc import Collection
from dataclasses import replace
from uuid import uuid4

from sqlalchemy import ColumnElement, select, update

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.leases import Lease, Standing, lease_on
from ckptforge.ledger.records import add_event, change, find
from ckptforge.ledger.spreads import MOST_STRIKES, wants_help, welcomes
from ckptforge.ledger.tables import helpers, jobs, spreads, workers
from ckptforge.ledger.workers import Identity, can_start, devices_taken
from ckptforge.schemas.progress import Progress

_KEPT_WAITING_SECONDS = 10  # after which a new job is worth the shards that a helper has begun
_ENDED = {"shift": "", "due_at": 0}


class Helpers:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database, self._lease_seconds = database, lease_seconds

    def claim(self, worker: Identity) -> Lease | None:
        """A shift on the oldest job that has shards left for this worker."""
        with self._database.writing() as transaction:
            fits = wants_help(transaction.now), welcomes(worker.id), jobs.c.device.in_(worker.takes)
            query = select(jobs).join(spreads).where(*fits).order_by(jobs.c.serial).limit(1)
            if (row := transaction.execute(query.with_for_update(of=jobs)).first()) is None:
                return None
            shift = uuid4().hex
            fresh = {"shift": shift, "due_at": transaction.now + self._lease_seconds, "bytes_done": 0}
            adding = transaction.upsert(helpers).values(job=row.serial, worker=worker.id, strikes=0, **fresh)
            transaction.execute(adding.on_conflict_do_update(index_elements=["job", "worker"], set_=fresh))
            add_event(transaction, row, "joined", f"{worker.id} ({worker.device}) helps.")
            return replace(lease_on(row, row.claim), shift=shift)

    def renew(self, lease: Lease, progress: Progress | None = None) -> Standing:
        """A shift outlasts the job's holder, whose successor takes over its shards. It ends for a job that waits."""
        with self._database.writing() as transaction:
            row = find(transaction, lease.job_id, lock=True)
            helping = select(workers).join(helpers, helpers.c.worker == workers.c.id).where(_of(lease))
            worker = transaction.execute(helping).first()
            if worker and is_called_away(transaction, devices_taken(worker.device), _KEPT_WAITING_SECONDS):
                transaction.execute(update(helpers).where(_of(lease)).values(_ENDED))
                add_event(transaction, row, "left", f"{worker.id} leaves its shards to others, for a job that waits.")
                return "lost"
            written = progress.bytes_done if progress and progress.phase == "writing" else 0
            values = {"due_at": transaction.now + self._lease_seconds, "bytes_done": written}
            if not transaction.execute(update(helpers).where(_of(lease)).values(values)).rowcount:
                return "lost"
            return "canceled" if row.cancel_requested else "held"

    def leave(self, lease: Lease, error: ConversionError | None) -> None:
        """No helper's error fails the job. If the fault is the job's own, its coordinator meets it too."""
        with self._database.writing() as transaction:
            row = find(transaction, lease.job_id, lock=True)
            strikes = 0 if error is None else 1 if error.retryable else MOST_STRIKES
            ended = update(helpers).where(_of(lease)).values(**_ENDED, strikes=helpers.c.strikes + strikes)
            worker = transaction.execute(ended.returning(helpers.c.worker)).scalar()
            if worker and error and not row.cancel_requested:
                add_event(transaction, row, "left", f"{worker} leaves its shards to others. {error.code}: {error}")


def is_called_away(transaction: Transaction, devices: Collection[str], seconds: float) -> bool:
    """By a job that has been free to start for so long. Its wait begins anew, so that it calls only one helper."""
    passed_over = select(jobs.c.serial).where(can_start(transaction.now - seconds), jobs.c.device.in_(devices))
    if row := transaction.execute(passed_over.limit(1).with_for_update(skip_locked=True, of=jobs)).first():
        change(transaction, row, due_at=transaction.now)
    return row is not None


def _of(lease: Lease) -> ColumnElement[bool]:
    return helpers.c.shift == lease.shift
