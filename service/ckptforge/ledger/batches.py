"""Batches: the jobs that one request made, one for each checkpoint of a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from sqlalchemy import delete, exc, exists, insert, select

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.records import storable
from ckptforge.ledger.requests import NewJob, Requests, key_reused
from ckptforge.ledger.showing import Results, listed_columns, show_listed
from ckptforge.ledger.tables import batches, jobs
from ckptforge.recipe.request import JobRequest
from ckptforge.schemas.jobs import UNFINISHED, Batch
from ckptforge.schemas.progress import Status

BatchRow = Any


@dataclass(frozen=True)
class NewBatch:
    id: str
    request: JobRequest
    jobs: Sequence[NewJob]  # in step order
    idempotency_key: str | None = None


class Batches:
    def __init__(self, database: Database, requests: Requests) -> None:
        self._database, self._requests = database, requests

    def made_by(self, idempotency_key: str | None, request: JobRequest) -> str | None:
        """The id of the batch that this key made before."""
        if idempotency_key is None:
            return None
        with self._database.reading() as transaction:
            earlier = transaction.execute(select(batches).where(batches.c.idempotency_key == idempotency_key)).first()
        if earlier and JobRequest.model_validate(earlier.request) != request:
            raise key_reused(f"batch {earlier.id}")
        return earlier.id if earlier else None

    def submit(self, new: NewBatch) -> str:
        """All of its jobs or none. Gives another id if its idempotency key has made a batch meanwhile."""
        try:
            with self._database.writing() as transaction:
                values = {"id": new.id, "idempotency_key": new.idempotency_key, "owner": new.jobs[0].owner}
                request = new.request.model_dump(mode="json", exclude_unset=True)
                transaction.execute(insert(batches).values(**values, request=request, created_at=transaction.now))
                self._requests.add(transaction, new.jobs, batch=new.id)
                return new.id
        except exc.IntegrityError:
            if earlier := self.made_by(new.idempotency_key, new.request):
                return earlier
            raise

    def require(self, batch_id: str, seen_by: str | None) -> None:
        """Another owner's batch is answered as one that does not exist."""
        with self._database.reading() as transaction:
            if seen_by not in (None, _find(transaction, batch_id).owner):
                raise _no_such_batch(batch_id)

    def get(self, batch_id: str, results: Results = "abridged") -> Batch:
        with self._database.reading() as transaction:
            batch = _find(transaction, batch_id)
            query = select(*listed_columns(results)).where(jobs.c.batch == batch.id)
            rows = sorted(transaction.execute(query), key=lambda row: row.serial)
            shown = show_listed(transaction, rows, results)
        found = Counter(job.status for job in shown)
        counts = {status: found[status] for status in get_args(Status)}
        return Batch(id=batch.id, owner=batch.owner or None, created_at=batch.created_at, counts=counts, jobs=shown)

    def unfinished(self, batch_id: str) -> list[str]:
        """Ids: those that wait, in order, and then those that run."""
        with self._database.reading() as transaction:
            rows = transaction.execute(select(*jobs.c["status", "serial", "id"]).where(jobs.c.batch == batch_id))
            return [row.id for row in sorted(rows) if row.status in UNFINISHED]

    def cancel(self, batch_id: str) -> None:
        """Running jobs go last, or their workers would start the next ones."""
        for job_id in self.unfinished(batch_id):
            self._requests.cancel(job_id)


def prune_batches(transaction: Transaction) -> None:
    transaction.execute(delete(batches).where(~exists().where(jobs.c.batch == batches.c.id)))


def _find(transaction: Transaction, batch_id: str) -> BatchRow:
    row = transaction.execute(select(batches).where(batches.c.id == storable(batch_id))).first()
    if row is None:
        raise _no_such_batch(batch_id)
    return row


def _no_such_batch(batch_id: str) -> ConversionError:
    why = "That is a job's id." if batch_id.startswith("job_") else "Old ones are pruned."
    return ConversionError("not_found", f"There is no batch {storable(batch_id)[:80]}. {why}")
