"""Model calls, the spans that report them, and what they cost."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Table, Text

from gateway.db.tables.base import metadata, partial_index
from gateway.features.costs.settings import COUNTS


def _counts(*more: str) -> list[Column[Any]]:
    return [Column(name, BigInteger, nullable=False) for name in (*COUNTS, *more)]


def _sums() -> list[Column[Any]]:
    return [
        *_counts("unpriced", "reports"),
        Column("cost", Text, nullable=False),
        Column("saved", Text, nullable=False),
    ]


usages = Table(
    "usages",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("id", Text, primary_key=True),
    Column("at", BigInteger, nullable=False),
    Column("model", Text),
    Column("provider", Text),
    *_counts(),
    # Both are null while the model has no price.
    Column("cost", Text),
    Column("saved", Text),
    partial_index("usages_unpriced", "run", "model", "provider", where="cost IS NULL"),
    sqlite_with_rowid=False,
)

# The sums of `usages`. In this table and the next, a model that was not named is the empty string.
run_costs = Table(
    "run_costs",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("model", Text, primary_key=True),
    *_sums(),
    sqlite_with_rowid=False,
)

# A sum is spread over as many shares as transactions have ever added to it at once, so that none waits for another.
principal_costs = Table(
    "principal_costs",
    metadata,
    Column("principal", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("share", Text, primary_key=True),
    *_sums(),
    sqlite_with_rowid=False,
)

# The runs whose calls have carried each of the callers' traces.
run_traces = Table(
    "run_traces",
    metadata,
    Column("trace", Text, primary_key=True),
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("expires_at", BigInteger, nullable=False),
    Index("run_traces_by_expiry", "expires_at"),
    sqlite_with_rowid=False,
)

# Recent spans with usage. The costs feature explains the columns, at UsageSpan and Kept.
spans = Table(
    "spans",
    metadata,
    Column("principal", Text, primary_key=True),
    Column("trace", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("ancestors", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("started", BigInteger, nullable=False),
    Column("ended", BigInteger, nullable=False),
    Column("named", Text),
    Column("conversation", Text),
    Column("provider", Text),
    Column("model", Text),
    *_counts(),
    Column("run", Text, ForeignKey("runs.id")),
    Column("waiting", Boolean, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Index("spans_by_expiry", "expires_at"),
    partial_index("spans_waiting", "principal", where="waiting"),
    sqlite_with_rowid=False,
)
