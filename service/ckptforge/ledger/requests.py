"""What users ask of the ledger: to add, show and cancel jobs."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import exc, func, insert, select

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.records import add_event, change, end, find, key_of, no_such_job, storable
from ckptforge.ledger.showing import show
from ckptforge.ledger.spreads import spread_of
from ckptforge.ledger.tables import JobRow, events, jobs, shards, totals
from ckptforge.recipe import Recipe
from ckptforge.recipe.request import JobRequest
from ckptforge.schemas.jobs import UNFINISHED, Event, Job, Page, Shard
from ckptforge.storage import locations
from ckptforge.storage.roots import NamedKey

_IDS_AT_ONCE = 1000
_INSERT = insert(jobs).returning(jobs)
_ENDED = select(func.sum(totals.c.value)).where(totals.c.name == "jobs")


@dataclass(frozen=True)
class NewJob:
    id: str
    request: JobRequest  # as it was sent, which is what a retry starts from
    recipe: Recipe
    timeout_seconds: float
    idempotency_key: str | None = None
    retry_of: str | None = None
    key: NamedKey | None = None
    step: int = 0  # in a batch

    @property
    def owner(self) -> str:
        return self.key.name if self.key else ""


class Requests:
    def __init__(self, database: Database, max_queued: int) -> None:
        self._database, self._max_queued = database, max_queued

    def submit(self, new: NewJob) -> tuple[Job, bool]:
        """The job, and whether it is new: a repeated idempotency key gives the one that it made before."""
        try:
            return self._submit(new)
        except exc.IntegrityError:  # the same key, in another request at the same moment
            return self._submit(new)

    def _submit(self, new: NewJob) -> tuple[Job, bool]:
        with self._database.writing() as transaction:
            if earlier := _with_key(transaction, new.idempotency_key):
                if not _is_repeated(earlier, new.request, new.retry_of):
                    raise key_reused(f"job {earlier.id}")
                return show(transaction, earlier), False
            return show(transaction, self.add(transaction, [new])[0]), True

    def made_by(self, idempotency_key: str, request: JobRequest, retry_of: str | None) -> Job | None:
        with self._database.reading() as transaction:
            earlier = _with_key(transaction, idempotency_key)
            return show(transaction, earlier) if earlier and _is_repeated(earlier, request, retry_of) else None

    def add(self, transaction: Transaction, new_jobs: Sequence[NewJob], batch: str | None = None) -> list[JobRow]:
        """Of one owner. Each has a queue of its own to fill."""
        waiting = select(func.count()).where(jobs.c.status == "queued", jobs.c.owner == new_jobs[0].owner)
        if (count := transaction.execute(waiting).scalar()) + len(new_jobs) > self._max_queued:
            message = f"{count:,} of your jobs are waiting, and {self._max_queued:,} may. Try again later."
            raise ConversionError("queue_full", message, True)
        rows = []
        for new in new_jobs:
            row = transaction.execute(_INSERT, [{**_columns(new, transaction.now), "batch": batch}]).one()
            add_event(transaction, row, "queued", f"A retry of {new.retry_of}." if new.retry_of else "Accepted.")
            rows.append(row)
        return rows

    def get(self, job_id: str) -> Job:
        with self._database.reading() as transaction:
            return show(transaction, find(transaction, job_id))

    def request_of(self, job_id: str) -> dict[str, Any]:
        with self._database.reading() as transaction:
            return dict(find(transaction, job_id).request)

    def owner_of(self, job_id: str) -> str | None:
        with self._database.reading() as transaction:
            owner = transaction.execute(select(jobs.c.owner).where(jobs.c.id == storable(job_id))).scalar()
        if owner is None:
            raise no_such_job(job_id)
        return owner or None

    def key_of(self, job_id: str) -> NamedKey | None:
        with self._database.reading() as transaction:
            return key_of(find(transaction, job_id))

    def count_ended(self) -> float:
        """Ever. It rises in the transaction that ends a job."""
        with self._database.reading() as transaction:
            return float(transaction.execute(_ENDED).scalar() or 0)

    def ended_among(self, job_ids: Sequence[str]) -> list[str]:
        ended = []
        for start in range(0, len(job_ids), _IDS_AT_ONCE):
            with self._database.reading() as transaction:
                query = select(jobs.c.id, jobs.c.status).where(jobs.c.id.in_(job_ids[start : start + _IDS_AT_ONCE]))
                ended += [job_id for job_id, status in transaction.execute(query) if status not in UNFINISHED]
        return ended

    def events(self, job_id: str, after: int, limit: int) -> Page[Event]:
        with self._database.reading() as transaction:
            query = select(events.c.number, events.c.time, events.c.type, events.c.message)
            query = query.where(events.c.job == find(transaction, job_id).serial, events.c.number > after)
            rows = transaction.execute(query.order_by(events.c.number).limit(limit + 1)).mappings().all()
        return Page[Event](data=[Event.model_validate(dict(row)) for row in rows[:limit]], has_more=len(rows) > limit)

    def shards(self, job_id: str) -> Page[Shard]:
        with self._database.reading() as transaction:
            query = select(*(shards.c[name] for name in Shard.model_fields)).order_by(shards.c.name)
            rows = transaction.execute(query.where(shards.c.job == find(transaction, job_id).serial)).mappings().all()
        return Page[Shard](data=[Shard.model_validate(dict(row)) for row in rows], has_more=False)

    def note(self, job_id: str, kind: str, message: str) -> None:
        """Log what was done with a job's output."""
        with self._database.writing() as transaction:
            add_event(transaction, find(transaction, job_id, lock=True), kind, message)

    def cancel(self, job_id: str) -> Job:
        """A queued job ends at once. A running one is flagged, and its worker ends it."""
        with self._database.writing() as transaction:
            row = find(transaction, job_id, lock=True)
            if row.status == "queued" and row.clean_at is None:
                change(transaction, row, cancel_requested=True)
                end(transaction, row, "canceled", "Canceled while it waited.")
            elif row.status == "queued":  # an earlier attempt may have published, and that must be found out first
                output = row.output if spread_of(transaction, row) else None  # any other job has given up its place
                change(transaction, row, cancel_requested=True, status="running", output=output, due_at=0, worker=None)
                add_event(transaction, row, "cancel_requested", "Canceling.")
            elif row.status == "running" and not row.cancel_requested:
                change(transaction, row, cancel_requested=True)
                add_event(transaction, row, "cancel_requested", "Canceling.")
            return show(transaction, find(transaction, job_id))


def _with_key(transaction: Transaction, key: str | None) -> JobRow | None:
    return transaction.execute(select(jobs).where(jobs.c.idempotency_key == key)).first() if key else None


def _is_repeated(earlier: JobRow, request: JobRequest, retry_of: str | None) -> bool:
    return (JobRequest.model_validate(earlier.request), earlier.retry_of) == (request, retry_of)


def key_reused(made: str) -> ConversionError:
    message = f"This Idempotency-Key made {made} from another request. Use a new key."
    return ConversionError("idempotency_key_reused", message)


def _columns(new: NewJob, now: float) -> dict[str, Any]:
    writes = None if new.request.dry_run else new.recipe.output.uri
    return {
        "id": new.id,
        "idempotency_key": new.idempotency_key,
        "retry_of": new.retry_of,
        "status": "queued",
        "device": new.request.device,
        "output": writes and hashlib.sha256(locations.real(writes).encode(errors="surrogateescape")).hexdigest(),
        "timeout_seconds": new.timeout_seconds,
        "attempt": 0,
        "claim": 0,
        "due_at": now,
        "cancel_requested": False,
        "bytes_done": 0,
        "bytes_total": 0,
        "created_at": now,
        "owner": new.owner,
        "named_key": new.key and asdict(new.key),
        "step_order": new.step,
        "request": new.request.model_dump(mode="json", exclude_unset=True),
        "recipe": new.recipe.model_dump(mode="json"),
    }
