"""What the rows of a job that is shared out say about it as a whole."""

from collections import Counter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, delete, func, select, update

from ckptforge.ledger.database import Transaction
from ckptforge.ledger.tables import JobRow, helpers, jobs, shards, spreads

MOST_STRIKES = 3


class Tally(NamedTuple):
    bytes_done: int
    workers: list[str]


def coordinator(claim: int) -> str:
    """As the `writer` of a shard, where a helper has its shift."""
    return f"claim-{claim}"


def spread_of(transaction: Transaction, row: JobRow) -> Any:
    return transaction.execute(
        select(spreads.c.most_stored, spreads.c.forgiven).where(spreads.c.job == row.serial)
    ).first()


def live_shifts(transaction: Transaction, row: JobRow) -> dict[str, int]:
    """With the bytes that each has written."""
    query = select(helpers.c.shift, helpers.c.bytes_done).where(helpers.c.job == row.serial)
    return dict(transaction.execute(query.where(helpers.c.due_at > transaction.now)).all())


def tally(transaction: Transaction, row: JobRow, by_coordinator: int = 0) -> Tally | None:
    """What is stored, and what live writers have written beyond that. None for a job that is not shared out."""
    keys = shards.c.state, shards.c.writer, shards.c.worker
    query = select(*keys, func.sum(shards.c.size).label("size")).where(shards.c.job == row.serial).group_by(*keys)
    if not (groups := transaction.execute(query).all()):
        return None
    stored = Counter({group.writer: int(group.size) for group in groups if group.state == "stored"})
    written = Counter({**live_shifts(transaction, row), coordinator(row.claim): by_coordinator})
    return Tally(sum((stored | written).values()), sorted({group.worker for group in groups if group.worker}))


def stored_bytes(transaction: Transaction, row: JobRow) -> int:
    query = select(func.sum(shards.c.size)).where(shards.c.job == row.serial, shards.c.state == "stored")
    return int(transaction.execute(query).scalar() or 0)


def wants_help(now: float) -> ColumnElement[bool]:
    """Of a job that is joined with its spread: more shards wait than helpers are getting ready for."""
    on_offer = shards.c.job == jobs.c.serial, shards.c.slot.is_not(None), shards.c.state == "queued"
    at_work = select(shards.c.name).where(shards.c.job == helpers.c.job, shards.c.writer == helpers.c.shift).exists()
    coming = helpers.c.job == jobs.c.serial, helpers.c.due_at > now, ~at_work
    waiting, ready = (select(func.count()).where(*these).scalar_subquery() for these in (on_offer, coming))
    return and_(jobs.c.status == "running", ~jobs.c.cancel_requested, waiting > ready)


def welcomes(worker: str) -> ColumnElement[bool]:
    struck_out = helpers.c.job == jobs.c.serial, helpers.c.worker == worker, helpers.c.strikes >= MOST_STRIKES
    return ~select(helpers.c.job).where(*struck_out).exists()


def close_spread(transaction: Transaction, row: JobRow, *, is_published: bool) -> None:
    """Only a published job keeps the record of who wrote what."""
    if not transaction.execute(delete(spreads).where(spreads.c.job == row.serial)).rowcount:
        return
    transaction.execute(delete(helpers).where(helpers.c.job == row.serial))
    spent = update(shards).values(state="spent", slot=None, writer=None, receipt=None)
    transaction.execute((spent if is_published else delete(shards)).where(shards.c.job == row.serial))
