"""The ledger's tables. Times are seconds since 1970 on the database's clock, so that machines need not agree."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
)

schema = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")
_RUNNING = text("status = 'running'")
_UNCLEAN = text("clean_at IS NOT NULL")


def _job_key() -> Column[int]:
    return Column("job", _Serial, ForeignKey("jobs.serial", ondelete="CASCADE"), primary_key=True)


jobs = Table(
    "jobs",
    schema,
    Column("serial", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("idempotency_key", Text, unique=True),  # hashed together with its caller
    Column("retry_of", Text),
    Column("status", Text, nullable=False),
    Column("phase", Text),
    Column("device", Text, nullable=False),
    Column("output", Text),  # a hash of where it writes, as a location may be too long for an index
    Column("timeout_seconds", Double, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("claim", Integer, nullable=False),  # the lease's number, which every write of its holder must name
    Column("worker", Text),
    Column("due_at", Double, nullable=False),  # queued: when it may start; running: when its lease ends
    Column("clean_at", Double),  # when to try again to remove what a finished job left in the store
    Column("cancel_requested", Boolean, nullable=False),
    Column("bytes_done", BigInteger, nullable=False),
    Column("bytes_total", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("request", JSON, nullable=False),
    Column("recipe", JSON, nullable=False),
    Column("error", JSON(none_as_null=True)),
    Column("result", JSON(none_as_null=True)),
    Index("jobs_by_status", "status", "serial"),
    Index("jobs_by_end", "finished_at"),
    Index("one_writer_for_each_output", "output", unique=True, sqlite_where=_RUNNING, postgresql_where=_RUNNING),
    Index("jobs_to_clean", "clean_at", sqlite_where=_UNCLEAN, postgresql_where=_UNCLEAN),
)

labels = Table(
    "labels",
    schema,
    _job_key(),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Index("labels_by_value", "key", "value", "job"),
)

events = Table(
    "events",
    schema,
    _job_key(),
    Column("number", Integer, primary_key=True),
    Column("time", Double, nullable=False),
    Column("type", Text, nullable=False),
    Column("message", Text, nullable=False),
)

outbox = Table(
    "outbox",
    schema,
    _job_key(),
    Column("tries", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("outbox_by_time", "due_at"),
)

workers = Table(
    "workers",
    schema,
    Column("id", Text, primary_key=True),
    Column("host", Text, nullable=False),
    Column("device", Text, nullable=False),
    Column("device_name", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
)

# Running sums for the metrics, which must not fall when old jobs are pruned.
totals = Table(
    "totals",
    schema,
    Column("name", Text, primary_key=True),
    Column("label", Text, primary_key=True),
    Column("value", Double, nullable=False),
)
