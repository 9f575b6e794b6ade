"""Which job starts next. Keys take turns, so that one's backlog does not hold up another's job."""

from sqlalchemy import ColumnElement, func, select

from ckptforge.ledger.database import Transaction
from ckptforge.ledger.tables import JobRow, jobs


def next_in_turn(transaction: Transaction, can_start: ColumnElement[bool]) -> JobRow:
    """The oldest job of the first owner in line that has one, locked. None if no owner has."""
    for owner in _owners_in_line(transaction):
        oldest = select(jobs).where(can_start, jobs.c.owner == owner).order_by(jobs.c.serial).limit(1)
        if row := transaction.execute(oldest.with_for_update(skip_locked=True, of=jobs)).first():
            return row
    return None


def _owners_in_line(transaction: Transaction) -> list[str]:
    """By fewest running jobs, then by longest since one started, then by oldest waiting job."""
    waiting = select(jobs.c.owner, func.min(jobs.c.serial)).where(jobs.c.status == "queued").group_by(jobs.c.owner)
    oldest = dict(transaction.execute(waiting).all())
    if len(oldest) < 2:
        return list(oldest)
    busy = select(jobs.c.owner, func.count()).where(jobs.c.status == "running").group_by(jobs.c.owner)
    running = dict(transaction.execute(busy).all())

    def last_start(owner: str) -> float:
        return transaction.execute(select(func.max(jobs.c.started_at)).where(jobs.c.owner == owner)).scalar() or 0

    return sorted(oldest, key=lambda owner: (running.get(owner, 0), last_start(owner), oldest[owner]))
