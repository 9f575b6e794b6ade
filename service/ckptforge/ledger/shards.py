"""Handing out a large job's shards. Each call is safe to repeat, since its answer can be lost.

A shard's *slot* is the upload that its bytes go into. No slot is handed out twice: when its writer is lost, the
coordinator opens another.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import ColumnElement, and_, delete, func, insert, select, update

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.helpers import is_called_away
from ckptforge.ledger.leases import Lease
from ckptforge.ledger.records import add_event, find
from ckptforge.ledger.spreads import live_shifts
from ckptforge.ledger.tables import JobRow, helpers, shards, spreads, workers
from ckptforge.ledger.workers import Identity
from ckptforge.schemas.messages import format_size

Json = dict[str, Any]
_LIGHT = shards.c.name, shards.c.size, shards.c.state, shards.c.writer
_UNOPENED: Json = {"state": "queued", "slot": None, "writer": None, "worker": None, "receipt": None}
_PASSED_OVER_SECONDS = 2  # for which a new job waits for an idle worker, before a helper leaves for it


class Shards:
    """As one writer sees them: the holder of the job's lease, who coordinates, or a helper."""

    def __init__(self, database: Database, lease: Lease, worker: Identity) -> None:
        self._database, self._lease, self._worker = database, lease, worker

    def blueprint(self) -> Json | None:
        with self._database.reading() as transaction:
            query = select(spreads.c.blueprint).where(spreads.c.job == find(transaction, self._lease.job_id).serial)
            found: Json | None = transaction.execute(query).scalar()
            return found

    def post(self, digest: str, blueprint: Json, sizes: Mapping[str, int], slots: Mapping[str, Json]) -> None:
        """Begin an attempt. Shards of the same digest stay as they are, if they are under way in one of `slots`."""
        with self._database.writing() as transaction:
            row = self._job(transaction)
            if transaction.execute(select(spreads.c.digest).where(spreads.c.job == row.serial)).scalar() != digest:
                _start_over(transaction, row, digest, blueprint, sizes)
            known = transaction.execute(select(*_LIGHT, shards.c.slot).where(shards.c.job == row.serial)).all()
            kept = [shard for shard in known if shard.state != "queued" and shard.slot == slots.get(shard.name)]
            others = shards.c.name.not_in([shard.name for shard in kept])
            transaction.execute(update(shards).where(shards.c.job == row.serial, others).values(_UNOPENED))
            if stored := [shard.size for shard in kept if shard.state == "stored"]:
                message = f"{len(stored):,} of {len(sizes):,} shards ({format_size(sum(stored))}) are stored already."
                add_event(transaction, row, "resumed", message)

    def missing(self) -> dict[str, bool]:
        """The shards that are not stored, and whether each needs a new slot."""
        with self._database.reading() as transaction:
            row = self._job(transaction, lock=False)
            query = select(*_LIGHT, shards.c.slot.is_(None).label("is_unopened"))
            left = transaction.execute(query.where(shards.c.job == row.serial, shards.c.state != "stored")).all()
            alive = {None, self._lease.writer, *live_shifts(transaction, row)}
        return {shard.name: shard.is_unopened or shard.writer not in alive for shard in left}

    def offer(self, slots: Mapping[str, Json]) -> None:
        with self._database.writing() as transaction:
            row = self._job(transaction)
            query = select(*_LIGHT, shards.c.slot, shards.c.worker).where(_named(row, slots))
            for shard in transaction.execute(query).all():
                if shard.slot == slots[shard.name]:
                    continue
                values = _UNOPENED | {"slot": slots[shard.name]}
                transaction.execute(update(shards).where(_named(row, [shard.name])).values(values))
                if shard.worker:
                    add_event(transaction, row, "reassigned", f"{shard.name} from {shard.worker} is written again.")

    def writers(self) -> int:
        """How many workers could be writing."""
        with self._database.reading() as transaction:
            return max(
                1, transaction.execute(select(func.count()).where(workers.c.expires_at > transaction.now)).scalar()
            )

    def take(self, most: int) -> dict[str, Json]:
        """The slots of the first shards that wait. The caller has none in hand."""
        with self._database.writing() as transaction:
            row, writer = self._job(transaction), self._lease.writer
            slotted = select(shards.c.name, shards.c.slot).where(shards.c.job == row.serial, shards.c.slot.is_not(None))
            unheard_of = slotted.where(shards.c.state == "running", shards.c.writer == writer)
            if taken := dict(transaction.execute(unheard_of).all()):
                return taken
            if self._lease.shift and is_called_away(transaction, self._worker.takes, _PASSED_OVER_SECONDS):
                return {}
            waiting = slotted.where(shards.c.state == "queued").order_by(shards.c.name).limit(most)
            if taken := dict(transaction.execute(waiting).all()):
                running = {"state": "running", "writer": writer, "worker": self._worker.id}
                transaction.execute(update(shards).where(_named(row, taken)).values(running))
            return taken

    def hand_in(self, receipts: Mapping[str, Json]) -> None:
        """A shard that has been given to another in the meantime stays theirs."""
        with self._database.writing() as transaction:
            row = self._job(transaction)
            for name, receipt in receipts.items():
                mine = update(shards).where(_named(row, [name]), shards.c.writer == self._lease.writer)
                transaction.execute(mine.values(state="stored", receipt=receipt))

    def receipts(self) -> dict[str, Json]:
        with self._database.reading() as transaction:
            stored = shards.c.job == self._job(transaction, lock=False).serial, shards.c.state == "stored"
            return dict(transaction.execute(select(shards.c.name, shards.c.receipt).where(*stored)).all())

    def _job(self, transaction: Transaction, *, lock: bool = True) -> JobRow:
        """Its row's lock puts all changes to its shards in one order."""
        lease = self._lease
        row = find(transaction, lease.job_id, lock=lock)
        if not (lease.shift in live_shifts(transaction, row) if lease.shift else lease.holds(row)):
            raise ConversionError("worker_lost", "This worker's lease on the job has ended.")
        return row


def _named(row: JobRow, names: Iterable[str]) -> ColumnElement[bool]:
    return and_(shards.c.job == row.serial, shards.c.name.in_(list(names)))


def _start_over(transaction: Transaction, row: JobRow, digest: str, blueprint: Json, sizes: Mapping[str, int]) -> None:
    plan = {"digest": digest, "blueprint": blueprint}
    adding = transaction.upsert(spreads).values(job=row.serial, most_stored=0, forgiven=0, **plan)
    transaction.execute(adding.on_conflict_do_update(index_elements=["job"], set_=plan))
    for table in (shards, helpers):
        transaction.execute(delete(table).where(table.c.job == row.serial))
    rows = [{"job": row.serial, "name": name, "size": size, "state": "queued"} for name, size in sizes.items()]
    transaction.execute(insert(shards), rows)
