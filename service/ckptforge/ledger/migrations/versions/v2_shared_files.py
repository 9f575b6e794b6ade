"""Jobs that are shared out shard by shard, and the pace of a running job."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def _job_key() -> sa.Column[int]:
    serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    return sa.Column("job", serial, sa.ForeignKey("jobs.serial", ondelete="CASCADE"), primary_key=True)


def upgrade() -> None:
    op.add_column("jobs", sa.Column("workers", sa.JSON(none_as_null=True)))
    op.add_column("jobs", sa.Column("heard_at", sa.Double()))
    op.add_column("jobs", sa.Column("bytes_per_second", sa.Double()))
    op.add_column("jobs", sa.Column("share_read", sa.Double()))
    op.create_table(
        "spreads",
        _job_key(),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("blueprint", sa.JSON(), nullable=False),
        sa.Column("most_stored", sa.BigInteger(), nullable=False),
        sa.Column("forgiven", sa.Integer(), nullable=False),
    )
    op.create_table(
        "shards",
        _job_key(),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("slot", sa.JSON(none_as_null=True)),
        sa.Column("writer", sa.Text()),
        sa.Column("worker", sa.Text()),
        sa.Column("receipt", sa.JSON(none_as_null=True)),
    )
    op.create_table(
        "helpers",
        _job_key(),
        sa.Column("worker", sa.Text(), primary_key=True),
        sa.Column("shift", sa.Text(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("bytes_done", sa.BigInteger(), nullable=False),
        sa.Column("strikes", sa.Integer(), nullable=False),
    )
