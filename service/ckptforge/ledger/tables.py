"""The ledger's tables. Times are seconds since 1970 on the database's clock, so that machines need not agree."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

schema = MetaData()
JobRow = Any
_Serial = BigInteger().with_variant(Integer, "sqlite")
_RUNNING = text("status = 'running'")
_IN_BATCH = text("batch IS NOT NULL")
_IN_RUN = text("run_number IS NOT NULL")
IS_BEHIND = text("indexed_as <> status")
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
    Column("workers", JSON(none_as_null=True)),  # those that have written part of it
    Column("heard_at", Double),  # from its worker, last
    Column("bytes_per_second", Double),
    Column("share_read", Double),
    Column("owner", Text, nullable=False, server_default=""),  # empty for a key with no name
    Column("named_key", JSON(none_as_null=True)),  # with the roots that it had then, which workers keep to
    Column("batch", Text),
    # The search's index writes these four.
    Column("indexed_as", Text, nullable=False, server_default=""),
    Column("run_number", BigInteger),
    Column("step_order", BigInteger, nullable=False, server_default="0"),  # a batch's job has it from the start
    Column("abridged_result", JSON(none_as_null=True)),
    Index("jobs_by_status", "status", "owner", "serial"),
    Index("jobs_by_start", "owner", "started_at"),
    Index("jobs_by_batch", "batch", "step_order", "serial", sqlite_where=_IN_BATCH, postgresql_where=_IN_BATCH),
    Index("jobs_by_run", "run_number", "step_order", "serial", sqlite_where=_IN_RUN, postgresql_where=_IN_RUN),
    Index("jobs_to_index", "serial", sqlite_where=IS_BEHIND, postgresql_where=IS_BEHIND),
    Index("jobs_by_end", "finished_at"),
    Index("one_writer_for_each_output", "output", unique=True, sqlite_where=_RUNNING, postgresql_where=_RUNNING),
    Index("jobs_to_clean", "clean_at", sqlite_where=_UNCLEAN, postgresql_where=_UNCLEAN),
)

batches = Table(
    "batches",
    schema,
    Column("id", Text, primary_key=True),
    Column("idempotency_key", Text, unique=True),
    Column("owner", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("request", JSON, nullable=False),
)

bitmaps = Table(
    "bitmaps",
    schema,
    Column("term", BigInteger, primary_key=True),
    Column("block", BigInteger, primary_key=True),
    Column("bits", LargeBinary, nullable=False),
)

# When the jobs from one serial to another were created.
spans = Table(
    "spans",
    schema,
    Column("first", BigInteger, primary_key=True, autoincrement=False),
    Column("last", BigInteger, nullable=False),
    Column("earliest", Double, nullable=False),
    Column("latest", Double, nullable=False),
)

secrets = Table("secrets", schema, Column("name", Text, primary_key=True), Column("value", Text, nullable=False))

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

# A job that is shared out, until it ends.
spreads = Table(
    "spreads",
    schema,
    _job_key(),
    Column("digest", Text, nullable=False),
    Column("blueprint", JSON, nullable=False),
    Column("most_stored", BigInteger, nullable=False),  # bytes, at the end of any attempt
    Column("forgiven", Integer, nullable=False),  # failed attempts that raised that figure, and so do not count
)

shards = Table(
    "shards",
    schema,
    _job_key(),
    Column("name", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
    Column("slot", JSON(none_as_null=True)),
    Column("writer", Text),  # the coordinator's claim, or a helper's shift
    Column("worker", Text),
    Column("receipt", JSON(none_as_null=True)),
)

helpers = Table(
    "helpers",
    schema,
    _job_key(),
    Column("worker", Text, primary_key=True),
    Column("shift", Text, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("bytes_done", BigInteger, nullable=False),  # in this shift
    Column("strikes", Integer, nullable=False),  # for shifts that failed
)

# Running sums for the metrics, which must not fall when old jobs are pruned.
totals = Table(
    "totals",
    schema,
    Column("name", Text, primary_key=True),
    Column("label", Text, primary_key=True),
    Column("value", Double, nullable=False),
)
