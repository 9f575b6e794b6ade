"""Which workers are alive, and what waits for them."""

from dataclasses import asdict, dataclass

from sqlalchemy import ColumnElement, and_, delete, exists, func, select

from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.tables import jobs, workers
from ckptforge.schemas.jobs import Workers

_other = jobs.alias()
OUTPUT_IS_BUSY = exists().where(_other.c.status == "running", _other.c.output == jobs.c.output)


@dataclass(frozen=True)
class Identity:
    id: str
    host: str
    device: str
    device_name: str

    @property
    def takes(self) -> tuple[str, str]:
        return "auto", _kind(self.device)


def _kind(device: str) -> str:
    return device.partition(":")[0]


def live_kinds(transaction: Transaction) -> set[str]:
    devices = transaction.execute(select(workers.c.device).where(workers.c.expires_at > transaction.now))
    return set(map(_kind, devices.scalars()))


def can_start(now: float) -> ColumnElement[bool]:
    return and_(jobs.c.status == "queued", jobs.c.due_at <= now, ~OUTPUT_IS_BUSY)


class LiveWorkers:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database, self._lease_seconds = database, lease_seconds

    def check_in(self, worker: Identity) -> None:
        with self._database.writing() as transaction:
            times = {"seen_at": transaction.now, "expires_at": transaction.now + self._lease_seconds}
            adding = transaction.upsert(workers).values(**asdict(worker), started_at=transaction.now, **times)
            transaction.execute(adding.on_conflict_do_update(index_elements=["id"], set_=times))

    def check_out(self, worker: Identity) -> None:
        with self._database.writing() as transaction:
            transaction.execute(delete(workers).where(workers.c.id == worker.id))

    def show(self) -> Workers:
        with self._database.reading() as transaction:
            running = dict(
                transaction.execute(select(jobs.c.worker, jobs.c.id).where(jobs.c.status == "running")).all()
            )
            shown = select(*(column for column in workers.c if column.name != "expires_at"))
            live = transaction.execute(
                shown.where(workers.c.expires_at > transaction.now).order_by(workers.c.started_at)
            )
            data = [{**row, "job_id": running.get(row["id"])} for row in live.mappings()]
            counts = select(jobs.c.device, func.count()).where(jobs.c.status == "queued").group_by(jobs.c.device)
            queued = {"auto": 0, "cpu": 0, "cuda": 0, **dict(transaction.execute(counts).all())}
            return Workers.model_validate({"data": data, "queued": queued})

    def unanswered(self) -> list[str]:
        """The devices asked for by jobs that could start now on a worker that is idle."""
        with self._database.reading() as transaction:
            devices = transaction.execute(select(jobs.c.device).where(can_start(transaction.now)).distinct())
            waiting = set(devices.scalars())
        idle = {_kind(worker.device) for worker in self.show().data if not worker.job_id} if waiting else ()
        return sorted(waiting & {"auto", *idle}) if idle else []
