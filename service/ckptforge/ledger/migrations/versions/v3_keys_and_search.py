"""Named keys, batches and the search's index, which fills itself from the jobs."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    for column in (
        sa.Column("owner", sa.Text(), nullable=False, server_default=""),
        sa.Column("named_key", sa.JSON(none_as_null=True)),
        sa.Column("batch", sa.Text()),
        sa.Column("indexed_as", sa.Text(), nullable=False, server_default=""),
        sa.Column("run_number", sa.BigInteger()),
        sa.Column("step_order", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("abridged_result", sa.JSON(none_as_null=True)),
    ):
        op.add_column("jobs", column)
    op.drop_index("jobs_by_status", "jobs")
    op.create_index("jobs_by_status", "jobs", ["status", "owner", "serial"])
    op.create_index("jobs_by_start", "jobs", ["owner", "started_at"])
    for name, columns, condition in (
        ("jobs_by_batch", ["batch", "step_order", "serial"], "batch IS NOT NULL"),
        ("jobs_by_run", ["run_number", "step_order", "serial"], "run_number IS NOT NULL"),
        ("jobs_to_index", ["serial"], "indexed_as <> status"),
    ):
        op.create_index(name, "jobs", columns, sqlite_where=sa.text(condition), postgresql_where=sa.text(condition))
    op.drop_table("labels")  # each job's request holds them
    op.create_table(
        "batches",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("idempotency_key", sa.Text(), unique=True),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
    )
    op.create_table(
        "bitmaps",
        sa.Column("term", sa.BigInteger(), primary_key=True),
        sa.Column("block", sa.BigInteger(), primary_key=True),
        sa.Column("bits", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "spans",
        sa.Column("first", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("last", sa.BigInteger(), nullable=False),
        sa.Column("earliest", sa.Double(), nullable=False),
        sa.Column("latest", sa.Double(), nullable=False),
    )
    stored = op.create_table(
        "secrets",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("value", sa.Text(), nullable=False),
    )
    op.bulk_insert(stored, [{"name": "links", "value": secrets.token_hex(32)}])
