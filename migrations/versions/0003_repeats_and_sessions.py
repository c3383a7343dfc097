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
