"""Kinds of error, confirmed repeats, inherited keys, and clients' MCP sessions."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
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
