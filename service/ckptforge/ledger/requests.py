"""What users ask of the ledger: to add, show, list and cancel jobs."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import exc, func, insert, select

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.records import JobRow, add_event, as_job, change, end, find, storable
from ckptforge.ledger.tables import events, jobs, labels
from ckptforge.ledger.workers import live_kinds
from ckptforge.recipe import Recipe
from ckptforge.recipe.request import JobRequest
from ckptforge.schemas.jobs import Event, Job, Page
from ckptforge.storage import locations


@dataclass(frozen=True)
class NewJob:
    id: str
    request: JobRequest  # as it was sent, which is what a retry starts from
    recipe: Recipe
    timeout_seconds: float
    idempotency_key: str | None = None
    retry_of: str | None = None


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
        request = new.request.model_dump(mode="json", exclude_unset=True)
        with self._database.writing() as transaction:
            same_key = select(jobs).where(jobs.c.idempotency_key == new.idempotency_key)
            if new.idempotency_key and (earlier := transaction.execute(same_key).first()):
                if JobRequest.model_validate(earlier.request) != new.request or earlier.retry_of != new.retry_of:
                    message = f"This Idempotency-Key made job {earlier.id} from another request. Use a new key."
                    raise ConversionError("idempotency_key_reused", message)
                return _show(transaction, [earlier])[0], False
            if transaction.execute(select(func.count()).where(jobs.c.status == "queued")).scalar() >= self._max_queued:
                raise ConversionError("queue_full", f"{self._max_queued:,} jobs are waiting. Try again later.", True)
            row = transaction.execute(
                insert(jobs).values(_columns(new, request, transaction.now)).returning(jobs)
            ).one()
            if metadata := new.request.metadata:
                rows = [{"job": row.serial, "key": key, "value": _as_text(value)} for key, value in metadata.items()]
                transaction.execute(insert(labels), rows)
            add_event(transaction, row, "queued", f"A retry of {new.retry_of}." if new.retry_of else "Accepted.")
            return _show(transaction, [row])[0], True

    def get(self, job_id: str) -> Job:
        with self._database.reading() as transaction:
            return _show(transaction, [find(transaction, job_id)])[0]

    def request_of(self, job_id: str) -> dict[str, Any]:
        with self._database.reading() as transaction:
            return dict(find(transaction, job_id).request)

    def page(
        self, statuses: Sequence[str], metadata: Mapping[str, str], after: str | None, limit: int, with_results: bool
    ) -> Page[Job]:
        query = select(*(column for column in jobs.c if with_results or column.name != "result"))
        order = jobs.c.serial
        if statuses:
            query = query.where(jobs.c.status.in_(statuses))
        for key, value in metadata.items():
            label = labels.alias()
            query = query.join(label, label.c.job == jobs.c.serial)
            query = query.where(label.c.key == storable(key), label.c.value == storable(value))
            order = label.c.job  # the same number, but from the index that finds the label
        with self._database.reading() as transaction:
            if after:
                query = query.where(order < find(transaction, after).serial)
            rows = transaction.execute(query.order_by(order.desc()).limit(limit + 1)).all()
            return Page[Job](data=_show(transaction, rows[:limit]), has_more=len(rows) > limit)

    def events(self, job_id: str, after: int, limit: int) -> Page[Event]:
        with self._database.reading() as transaction:
            query = select(events.c.number, events.c.time, events.c.type, events.c.message)
            query = query.where(events.c.job == find(transaction, job_id).serial, events.c.number > after)
            rows = transaction.execute(query.order_by(events.c.number).limit(limit + 1)).mappings().all()
        return Page[Event](data=[Event.model_validate(dict(row)) for row in rows[:limit]], has_more=len(rows) > limit)

    def cancel(self, job_id: str) -> Job:
        """A queued job ends at once. A running one is flagged, and its worker ends it."""
        with self._database.writing() as transaction:
            row = find(transaction, job_id, lock=True)
            if row.status == "queued" and row.clean_at is None:
                change(transaction, row, cancel_requested=True)
                end(transaction, row, "canceled", "Canceled while it waited.")
            elif row.status == "queued":  # an earlier attempt may have published, and that must be found out first
                change(transaction, row, cancel_requested=True, status="running", output=None, due_at=0, worker=None)
                add_event(transaction, row, "cancel_requested", "Canceling.")
            elif row.status == "running" and not row.cancel_requested:
                change(transaction, row, cancel_requested=True)
                add_event(transaction, row, "cancel_requested", "Canceling.")
            return _show(transaction, [find(transaction, job_id)])[0]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _columns(new: NewJob, request: dict[str, Any], now: float) -> dict[str, Any]:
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
        "request": request,
        "recipe": new.recipe.model_dump(mode="json"),
    }


def _show(transaction: Transaction, rows: Sequence[JobRow]) -> list[Job]:
    if all(row.status != "queued" for row in rows):
        return [as_job(row) for row in rows]
    kinds = live_kinds(transaction)
    writers = dict(transaction.execute(select(jobs.c.output, jobs.c.id).where(jobs.c.status == "running")).all())

    def waiting_reason(row: JobRow) -> str | None:
        if row.device == "auto" and not kinds:
            return "No worker is running. Start one with `ckptforge worker`."
        if row.device != "auto" and row.device not in kinds:
            return f"No live worker takes {row.device} jobs. Start one with `ckptforge worker --device {row.device}`."
        if row.output and row.output in writers:
            return f"Job {writers[row.output]} is writing the same output."
        return f"Attempt {row.attempt} failed; waiting before the next." if row.due_at > transaction.now else None

    return [as_job(row, waiting_reason(row) if row.status == "queued" else None) for row in rows]
