"""Which workers are alive, and what waits for them."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, and_, delete, exists, func, or_, select

from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.spreads import wants_help, welcomes
from ckptforge.ledger.tables import helpers, jobs, shards, spreads, workers
from ckptforge.schemas.jobs import Workers

_other = jobs.alias()
_SHARES_OUTPUT = _other.c.output == jobs.c.output, _other.c.serial != jobs.c.serial
# A job that is shared out keeps its place between attempts, since its stored shards wait there.
OUTPUT_IS_BUSY = or_(
    exists().where(_other.c.status == "running", *_SHARES_OUTPUT),
    exists().where(_other.c.serial.in_(select(spreads.c.job)), *_SHARES_OUTPUT),
)
_ANY_WORK = select(or_(exists().where(jobs.c.status == "queued"), exists().select_from(spreads)))


@dataclass(frozen=True)
class Identity:
    id: str
    host: str
    device: str
    device_name: str

    @property
    def takes(self) -> tuple[str, str]:
        return devices_taken(self.device)


def devices_taken(device: str) -> tuple[str, str]:
    """What the jobs that a worker on this device takes may ask for."""
    return "auto", _kind(device)


def _kind(device: str) -> str:
    return device.partition(":")[0]


def live_kinds(transaction: Transaction) -> set[str]:
    devices = transaction.execute(select(workers.c.device).where(workers.c.expires_at > transaction.now))
    return set(map(_kind, devices.scalars()))


def writers_by_output(transaction: Transaction) -> dict[str, str]:
    places = select(jobs.c.output, jobs.c.id)
    return dict(transaction.execute(places.where(jobs.c.status == "running").union(places.join(spreads))).all())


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

    def show(self, seen_by: str | None = None) -> Workers:
        """To one owner, of another's job only that it keeps a worker busy."""
        with self._database.reading() as transaction:
            running, files = _jobs_by_worker(transaction), _files_by_worker(transaction)
            shown = select(*(column for column in workers.c if column.name != "expires_at"))
            live = transaction.execute(
                shown.where(workers.c.expires_at > transaction.now).order_by(workers.c.started_at)
            )
            data: list[dict[str, Any]] = [
                {**row, "job_id": None, "busy": row["id"] in running} for row in live.mappings()
            ]
            owners = dict(transaction.execute(select(*jobs.c["id", "owner"]).where(jobs.c.status == "running")).all())
            for worker in data:
                if worker["busy"] and seen_by in (None, owners.get(running[worker["id"]], "")):
                    worker |= {"job_id": running[worker["id"]], "files": files[worker["id"]]}
            counts = select(jobs.c.device, func.count()).where(jobs.c.status == "queued").group_by(jobs.c.device)
            counts = counts if seen_by is None else counts.where(jobs.c.owner == seen_by)
            queued = {"auto": 0, "cpu": 0, "cuda": 0, **dict(transaction.execute(counts).all())}
            return Workers.model_validate({"data": data, "queued": queued})

    def unanswered(self) -> list[str]:
        """The devices asked for by jobs that a worker which is idle could start now, or help with."""
        if not self._database.finds(_ANY_WORK):
            return []
        with self._database.reading() as transaction:
            to_start = select(jobs.c.device).where(can_start(transaction.now)).distinct()
            to_help = select(jobs.c.device).join(spreads).where(wants_help(transaction.now))
            waiting, shared = set(transaction.execute(to_start).scalars()), transaction.execute(to_help).first()
            if not (waiting or shared):
                return []
            live = select(workers.c.id, workers.c.device).where(workers.c.expires_at > transaction.now)
            busy, wanted = _jobs_by_worker(transaction), set()
            for worker in transaction.execute(live).all():
                if worker.id not in busy:
                    helped = transaction.execute(to_help.where(welcomes(worker.id))).scalars() if shared else ()
                    wanted |= {*waiting, *helped} & {*devices_taken(worker.device)}
            return sorted(wanted)


def _jobs_by_worker(transaction: Transaction) -> dict[str, str]:
    holding = select(jobs.c.worker, jobs.c.id).where(jobs.c.status == "running")
    helping = select(helpers.c.worker, jobs.c.id).join(jobs).where(helpers.c.due_at > transaction.now)
    return dict(transaction.execute(holding.union_all(helping)).all())


def _files_by_worker(transaction: Transaction) -> defaultdict[str, list[str]]:
    running = shards.c.job.in_(select(spreads.c.job)), shards.c.state == "running"
    files = defaultdict(list)
    for worker, name in transaction.execute(select(shards.c.worker, shards.c.name).where(*running).order_by("name")):
        files[worker].append(name)
    return files
