"""Rows of jobs as the API shows them: why each one waits, and as much of its result as a list wants."""

from collections.abc import Sequence
from typing import Any, Literal

from sqlalchemy import ColumnElement, func, select

from ckptforge.ledger.database import Transaction
from ckptforge.ledger.records import abridged, as_job
from ckptforge.ledger.tables import JobRow, jobs
from ckptforge.ledger.workers import live_kinds, writers_by_output
from ckptforge.schemas.jobs import Job

Results = Literal["whole", "abridged", "none"]
_WITHOUT_RESULT = [column for column in jobs.c if column.name not in ("result", "abridged_result")]


def listed_columns(results: Results) -> list[ColumnElement[Any]]:
    if results == "abridged":
        return [*_WITHOUT_RESULT, func.coalesce(jobs.c.abridged_result, jobs.c.result).label("result")]
    return [*_WITHOUT_RESULT, jobs.c.result] if results == "whole" else [*_WITHOUT_RESULT]


def show(transaction: Transaction, row: JobRow) -> Job:
    return show_listed(transaction, [row], "whole")[0]


def show_listed(transaction: Transaction, rows: Sequence[JobRow], results: Results) -> list[Job]:
    reasons = _waiting_reasons(transaction, [row for row in rows if row.status == "queued"])

    def result_of(row: JobRow) -> dict[str, Any] | None:
        if results == "none" or row.result is None:
            return None
        return abridged(row.result) if results == "abridged" else dict(row.result)

    return [as_job(row, result_of(row), reasons.get(row.serial)) for row in rows]


def _waiting_reasons(transaction: Transaction, rows: Sequence[JobRow]) -> dict[int, str | None]:
    if not rows:
        return {}
    kinds, writers = live_kinds(transaction), writers_by_output(transaction)

    def reason(row: JobRow) -> str | None:
        if row.device == "auto" and not kinds:
            return "No worker is running. Start one with `ckptforge worker`."
        if row.device != "auto" and row.device not in kinds:
            return f"No live worker takes {row.device} jobs. Start one with `ckptforge worker --device {row.device}`."
        if row.output and (writer := writers.get(row.output, row.id)) != row.id:
            owner = transaction.execute(select(jobs.c.owner).where(jobs.c.id == writer)).scalar()
            return f"{f'Job {writer}' if row.owner in ('', owner) else 'Another job'} is writing the same output."
        return f"Attempt {row.attempt} failed; waiting before the next." if row.due_at > transaction.now else None

    return {row.serial: reason(row) for row in rows}
