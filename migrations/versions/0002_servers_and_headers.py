"""Servers that outlast an upstream's name, the caller's headers, and calls that their user cancelled."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        # Replicas take these in either order. If the second were taken late, the migration could lose a deadlock.
        op.execute("LOCK TABLE operations, waiters")
    op.add_column("operations", sa.Column("server", sa.Text()))
    op.add_column("operations", sa.Column("headers", sa.Text()))
    op.add_column("operations", sa.Column("cancelled", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table(
        "upstreams",
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("address", sa.Text()),
        sa.Column("credentials", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("retention", sa.BigInteger(), nullable=False),
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.BigInteger(), nullable=False),
        sa.Column("former", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("source", "name"),
    )
    op.execute(
        "INSERT INTO upstreams (source, name, credentials, position, retention, server, seen_at, former) "
        "SELECT DISTINCT '', upstream, '', 0, 0, upstream, 0, '[]' FROM operations"
    )
