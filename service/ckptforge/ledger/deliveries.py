"""The outbox of webhooks. A row is added with a job's final state, and removed once it needs no more tries."""

from dataclasses import dataclass

from sqlalchemy import delete, exists, select, update

from ckptforge.ledger.database import Database
from ckptforge.ledger.records import add_event, add_to_totals, as_job, find
from ckptforge.ledger.tables import jobs, outbox
from ckptforge.schemas.jobs import Job

_ANY_WAITING = select(exists().select_from(outbox))


@dataclass(frozen=True)
class Delivery:
    job: Job
    url: str
    tries: int  # this one included


class Deliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def take_due(self, most: int, hold_seconds: float) -> list[Delivery]:
        """Each is kept from other senders for a while, and comes up again if this one dies."""
        if not self._database.finds(_ANY_WAITING):
            return []
        with self._database.reading() as transaction:
            due = select(outbox).where(outbox.c.due_at <= transaction.now).order_by(outbox.c.due_at).limit(most)
            if transaction.execute(due).first() is None:
                return []
        taken = []
        with self._database.writing() as transaction:
            for entry in transaction.execute(due.with_for_update(skip_locked=True)).all():
                held = {"tries": entry.tries + 1, "due_at": transaction.now + hold_seconds}
                transaction.execute(update(outbox).where(outbox.c.job == entry.job).values(held))
                row = transaction.execute(select(jobs).where(jobs.c.serial == entry.job)).one()
                taken.append(Delivery(as_job(row, row.result), row.request["webhook_url"], entry.tries + 1))
        return taken

    def record(self, delivery: Delivery, outcome: str, message: str, again_in: float | None) -> None:
        with self._database.writing() as transaction:
            row = find(transaction, delivery.job.id, lock=True)
            if again_in is None:
                transaction.execute(delete(outbox).where(outbox.c.job == row.serial))
            else:
                later = {"due_at": transaction.now + again_in}
                transaction.execute(update(outbox).where(outbox.c.job == row.serial).values(later))
            add_event(transaction, row, f"webhook_{outcome}", message)
            add_to_totals(transaction, {("webhooks", outcome): 1})
