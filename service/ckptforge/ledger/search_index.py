"""Keeps the search's tables in step with the jobs.

A job is behind while its `indexed_as` is not its status. Each search catches up first, so it never sees an old answer,
and nothing that submits or runs a job waits for the index or has to know of it.
"""

import threading
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Text, bindparam, case, cast, delete, func, select, update

from ckptforge.ledger import terms
from ckptforge.ledger.bitmaps import Changes, number_of
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.records import abridged, run_of, step_of
from ckptforge.ledger.tables import IS_BEHIND, JobRow, jobs, spans

_LOCK = 0x636B7075
_JOBS_AT_ONCE = 1000
_SPAN = 128
_LARGE_RESULT = 8192  # characters; a smaller one is abridged as it is shown
_NO_STEP = 2**63 - 1  # sorts last
_INDEXED = select(
    *jobs.c["serial", "id", "owner", "batch", "status", "indexed_as", "step_order", "created_at"],
    *jobs.c["request", "recipe", "error"],
)
_RESULT_SIZE = func.length(cast(jobs.c.result, Text)).label("result_size")
_BEHIND = _INDEXED.add_columns(_RESULT_SIZE).where(IS_BEHIND).order_by(jobs.c.serial)
_ANY_BEHIND = select(jobs.c.serial).where(IS_BEHIND).order_by(jobs.c.serial).limit(1)


class SearchIndex:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._catching_up = threading.Lock()

    def catch_up(self) -> None:
        with self._database.reading() as transaction:
            if transaction.execute(_ANY_BEHIND).first() is None:
                return
        with self._catching_up:
            while self._index_some():
                pass

    def _index_some(self) -> bool:
        """Whether there may be more. Most of the work comes before the write, so that jobs go on meanwhile."""
        with self._database.reading() as transaction:
            rows = transaction.execute(_BEHIND.limit(_JOBS_AT_ONCE)).all()
        if not rows:
            return False
        changes, columns = _changes(rows), list(map(self._columns, rows))
        with self._database.writing() as transaction:
            transaction.take_turn(_LOCK)
            now = select(jobs.c.id, jobs.c.indexed_as).where(jobs.c.serial.in_([row.serial for row in rows]))
            if dict(transaction.execute(now).all()) != {row.id: row.indexed_as for row in rows}:
                return True  # another process has indexed or pruned some of them
            changes.store(transaction)
            _widen_spans(transaction, rows)
            transaction.execute(update(jobs).where(jobs.c.serial == bindparam("job")), columns)
        return len(rows) == _JOBS_AT_ONCE

    def _columns(self, row: JobRow) -> dict[str, Any]:
        run, step = run_of(row), step_of(row)
        return {
            "job": row.serial,
            "indexed_as": row.status,
            "run_number": None if run is None else number_of(run),
            "step_order": _NO_STEP if step is None else step,
            "abridged_result": self._abridged(row) if (row.result_size or 0) > _LARGE_RESULT else None,
        }

    def _abridged(self, row: JobRow) -> dict[str, Any] | None:
        with self._database.reading() as transaction:
            result = transaction.execute(select(jobs.c.result).where(jobs.c.serial == row.serial)).scalar()
        return short if result and (short := abridged(result)) is not result else None


def forget(transaction: Transaction, serials: Sequence[int]) -> None:
    """Before these jobs are deleted."""
    transaction.take_turn(_LOCK)
    changes = Changes()
    for row in transaction.execute(_INDEXED.where(jobs.c.serial.in_(serials))):
        changes.remove(
            row.serial, {*terms.of_request(row), *terms.of_state(row), terms.named("status", row.indexed_as)}
        )
    changes.store(transaction)
    oldest = select(func.min(jobs.c.serial)).scalar_subquery()
    transaction.execute(delete(spans).where(spans.c.last < oldest))


def _changes(rows: Sequence[JobRow]) -> Changes:
    changes = Changes()
    for row in rows:
        if row.indexed_as:
            changes.remove(row.serial, [terms.named("status", row.indexed_as)])
        else:
            changes.add(row.serial, terms.of_request(row))
        changes.add(row.serial, terms.of_state(row))
    return changes


def _widen_spans(transaction: Transaction, rows: Sequence[JobRow]) -> None:
    times: dict[int, list[float]] = {}
    for row in rows:
        times.setdefault(row.serial - row.serial % _SPAN, []).append(row.created_at)
    adding = transaction.upsert(spans)
    new, old = adding.excluded, spans.c
    widened = {
        "earliest": case((new.earliest < old.earliest, new.earliest), else_=old.earliest),
        "latest": case((new.latest > old.latest, new.latest), else_=old.latest),
    }
    transaction.execute(
        adding.on_conflict_do_update(index_elements=["first"], set_=widened),
        [{"first": at, "last": at + _SPAN - 1, "earliest": min(ts), "latest": max(ts)} for at, ts in times.items()],
    )
