"""What every change to a job shares: locking its row, logging an event, ending it, and showing it."""

import json
import logging
import re
from functools import partial
from typing import Any

from sqlalchemy import func, insert, select, update

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import Transaction
from ckptforge.ledger.spreads import close_spread
from ckptforge.ledger.tables import JobRow, events, jobs, outbox, totals
from ckptforge.recipe.numbering import known_step
from ckptforge.recipe.runs import step_in
from ckptforge.schemas.jobs import Job
from ckptforge.schemas.progress import Status
from ckptforge.storage.roots import NamedKey

log = logging.getLogger("ckptforge.jobs")
SECONDS_BUCKETS = (1, 5, 15, 60, 300, 900, 3600, 14_400, float("inf"))
_MESSAGE_LENGTH = 8000
_LISTED_SOURCES = 12
_STEP = re.compile(r"([0-9]{1,18})(\.0)?")  # a logger keeps its steps as floats


def find(transaction: Transaction, job_id: str, *, lock: bool = False) -> JobRow:
    query = select(jobs).where(jobs.c.id == storable(job_id))
    row = transaction.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise no_such_job(job_id)
    return row


def no_such_job(job_id: str) -> ConversionError:
    why = "That is a batch's id." if job_id.startswith("batch_") else "Old jobs are pruned."
    return ConversionError("not_found", f"There is no job {storable(job_id)[:80]}. {why}")


def change(transaction: Transaction, row: JobRow, **values: object) -> None:
    transaction.execute(update(jobs).where(jobs.c.serial == row.serial).values(**values))


def storable(text: str) -> str:
    return text[:_MESSAGE_LENGTH].replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def add_event(transaction: Transaction, row: JobRow, kind: str, message: str) -> None:
    """The job's row must be locked, which keeps the numbers in order."""
    number = select(func.coalesce(func.max(events.c.number), 0) + 1).where(events.c.job == row.serial)
    values = {"job": row.serial, "time": transaction.now, "type": kind, "message": storable(message)}
    transaction.execute(insert(events).values(number=number.scalar_subquery(), **values))
    level = logging.WARNING if kind == "warning" else logging.INFO
    transaction.after_commit.append(partial(log.log, level, "%s: %s", kind, message, extra={"job_id": row.id}))


def end(
    transaction: Transaction,
    row: JobRow,
    status: Status,
    message: str,
    *,
    result: dict[str, Any] | None = None,
    error: ConversionError | None = None,
) -> None:
    """The final state, its event, its webhook and its share of the metrics, all or none."""
    failure = error and {"code": error.code, "message": storable(error.message), "retryable": error.retryable}
    change(transaction, row, status=status, phase=None, finished_at=transaction.now, result=result, error=failure)
    close_spread(transaction, row, is_published=status == "succeeded")
    for warning in (result or {}).get("warnings", ()):
        add_event(transaction, row, "warning", warning)
    add_event(transaction, row, status, message)
    if row.request.get("webhook_url"):
        transaction.execute(insert(outbox).values(job=row.serial, tries=0, due_at=transaction.now))
    amounts: dict[tuple[str, str], float] = {("jobs", status): 1}
    if error:
        amounts["failures", error.code] = 1
    if result and not row.request.get("dry_run"):
        stats, seconds = result["stats"], transaction.now - row.started_at
        change(transaction, row, bytes_done=stats["bytes_written"], bytes_total=stats["bytes_written"])
        amounts |= {("bytes", "read"): stats["bytes_read"], ("bytes", "written"): stats["bytes_written"]}
        bucket = next(bound for bound in SECONDS_BUCKETS if seconds <= bound)
        amounts |= {("seconds", "sum"): seconds, ("seconds", str(bucket)): 1}
    add_to_totals(transaction, amounts)


def add_to_totals(transaction: Transaction, amounts: dict[tuple[str, str], float]) -> None:
    # In one order everywhere, so that two transactions cannot wait for each other.
    rows = [{"name": name, "label": label, "value": amount} for (name, label), amount in sorted(amounts.items())]
    adding = transaction.upsert(totals)
    added = {"value": totals.c.value + adding.excluded.value}
    transaction.execute(adding.on_conflict_do_update(index_elements=["name", "label"], set_=added), rows)


def run_of(row: JobRow) -> str | None:
    run = row.request.get("metadata", {}).get("run", (row.recipe.get("training") or {}).get("run"))
    return None if run is None else label_text(run)


def step_of(row: JobRow) -> int | None:
    if row.batch:
        return int(row.step_order)
    step = str(row.request.get("metadata", {}).get("step", known_step(row.recipe))).strip()
    return int(number[1]) if (number := _STEP.fullmatch(step)) else step_in(step)


def label_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def key_of(row: JobRow) -> NamedKey | None:
    return NamedKey(**row.named_key) if row.named_key else None


def abridged(result: dict[str, Any]) -> dict[str, Any]:
    """For lists. Nearly all of a large result is its `sources`, a few for each rank."""
    if (omitted := len(result["sources"]) - _LISTED_SOURCES) <= 0:
        return result
    return {**result, "sources": result["sources"][:_LISTED_SOURCES], "sources_omitted": omitted}


def as_job(row: JobRow, result: dict[str, Any] | None, waiting_reason: str | None = None) -> Job:
    dry_run, is_running = row.request.get("dry_run", False), row.status == "running"
    has_written = (row.status == "succeeded" and not dry_run) or row.phase not in (None, "starting", "reading")
    pace = row.bytes_per_second if row.phase == "writing" else None
    share_read = row.share_read if row.phase == "reading" else None
    return Job.model_validate(
        {
            **{name: value for name, value in row._mapping.items() if name in Job.model_fields},
            "owner": row.owner or None,
            "run": run_of(row),
            "step": step_of(row),
            "result": result,
            "waiting_reason": waiting_reason,
            "progress": {"bytes_done": row.bytes_done, "bytes_total": row.bytes_total, "share_read": share_read},
            "seconds_left": round((row.bytes_total - row.bytes_done) / pace) if pace else None,
            "heard_at": row.heard_at if is_running else None,
            "workers": row.workers or ([row.worker] if has_written and row.worker else []),
            "dry_run": dry_run,
            "metadata": row.request.get("metadata", {}),
            "temporary_copy": row.request.get("temporary_copy"),
        }
    )
