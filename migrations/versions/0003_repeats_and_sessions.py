"""Kinds of error, confirmed repeats, inherited keys, and clients' MCP sessions."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # A replica of the last release may still be running. It knows fewer identities, so it could double a write. It
    # gives this column no value, and so can send nothing more, but still records the outcomes of what it has sent.
    op.add_column("waiters", sa.Column("format", sa.Integer(), nullable=False, server_default="1"))
    with op.batch_alter_table("waiters", table_kwargs={"sqlite_with_rowid": False}) as waiters:
        waiters.alter_column("format", server_default=None)
    op.add_column("operations", sa.Column("error", sa.Text()))
    op.add_column("operations", sa.Column("repeats", sa.Text()))
    op.add_column("operations", sa.Column("inherited_key", sa.Text()))
    op.add_column("operations", sa.Column("inherited_since", sa.BigInteger()))
    op.add_column("operations", sa.Column("subjects", sa.LargeBinary()))
    op.add_column("operations", sa.Column("erased", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("plans", sa.Column("declared_at", sa.BigInteger()))
    op.add_column("plans", sa.Column("pruned", sa.Text()))
    unpruned = sa.text("pruned IS NULL OR pruned <> 'all'")
    op.create_index("plans_to_prune", "plans", ["run"], sqlite_where=unpruned, postgresql_where=unpruned)
    op.create_table(
        "mcp_sessions",
        sa.Column("id", sa.LargeBinary(), nullable=False),
        sa.Column("principal", sa.Text(), nullable=False),
        sa.Column("program", sa.Text(), nullable=False),
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("listed", sa.Boolean(), nullable=False),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("changed_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("mcp_sessions_by_time", "mcp_sessions", ["principal", "changed_at"])
