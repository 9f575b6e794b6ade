"""The ledger decides: a job is what its row says, whatever any message or process believes."""

from uuid import uuid4

from sqlalchemy import delete, exists, func, insert, select

from ckptforge.ledger.batches import Batches, prune_batches
from ckptforge.ledger.database import Database
from ckptforge.ledger.deliveries import Deliveries
from ckptforge.ledger.helpers import Helpers
from ckptforge.ledger.leases import Leases
from ckptforge.ledger.requests import Requests
from ckptforge.ledger.search import Search
from ckptforge.ledger.search_index import forget
from ckptforge.ledger.tables import jobs, outbox, secrets, totals, workers
from ckptforge.ledger.workers import LiveWorkers
from ckptforge.settings import Settings

_PRUNED_AT_ONCE = 500
_DAY = 86_400


class Ledger:
    def __init__(self, settings: Settings) -> None:
        self.database = database = Database(settings.database)
        self.requests = Requests(database, settings.max_queued)
        self.batches = Batches(database, self.requests)
        self.search = Search(database)
        self.leases = Leases(database, settings.lease_seconds, settings.max_attempts, settings.retry_seconds)
        self.helpers = Helpers(database, settings.lease_seconds)
        self.workers = LiveWorkers(database, settings.lease_seconds)
        self.deliveries = Deliveries(database)
        self._retention_seconds = settings.retention_days * _DAY

    def prune(self) -> bool:
        """Forget old jobs, but never their outputs. True when there may be more."""
        with self.database.writing() as transaction:
            transaction.execute(delete(workers).where(workers.c.expires_at < transaction.now))
            old = jobs.c.finished_at < transaction.now - self._retention_seconds
            chosen = select(jobs.c.serial).where(old, ~exists().where(outbox.c.job == jobs.c.serial))
            serials = transaction.execute(chosen.limit(_PRUNED_AT_ONCE)).scalars().all()
            if serials:
                forget(transaction, serials)
                transaction.execute(delete(jobs).where(jobs.c.serial.in_(serials)))
                prune_batches(transaction)
        return len(serials) == _PRUNED_AT_ONCE

    def require_writable(self) -> None:
        """A full disk and a read-only replica both still answer reads."""
        with self.database.writing() as transaction:
            transaction.execute(insert(totals).values(name="probe", label=uuid4().hex, value=0))
            transaction.execute(delete(totals).where(totals.c.name == "probe"))

    def secret(self, name: str) -> bytes:
        """Made with the tables, so that every copy of the API has the same one."""
        with self.database.reading() as transaction:
            return bytes.fromhex(transaction.execute(select(secrets.c.value).where(secrets.c.name == name)).scalar())

    def totals(self) -> dict[tuple[str, str], float]:
        with self.database.reading() as transaction:
            found = {(name, label): value for name, label, value in transaction.execute(select(totals))}
            running = transaction.execute(select(func.count()).where(jobs.c.status == "running")).scalar()
        return {**found, ("jobs", "running"): running}
