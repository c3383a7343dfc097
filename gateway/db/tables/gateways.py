"""What gateways keep for each other."""

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, Table, Text

from gateway.db.tables.base import metadata
from gateway.times import SECOND

LEASE = 8 * SECOND

replicas = Table(
    "replicas",
    metadata,
    Column("id", Text, primary_key=True),
    Column("lease_ends", BigInteger, nullable=False),
)

# Values that every replica must share.
settings = Table(
    "settings",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

# gateway.ledger.registration.UpstreamRecord explains the columns.
upstreams = Table(
    "upstreams",
    metadata,
    Column("source", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("address", Text),
    Column("credentials", Text, nullable=False),
    Column("position", Integer, nullable=False),
    Column("retention", BigInteger, nullable=False),
    Column("server", Text, nullable=False),
    Column("seen_at", BigInteger, nullable=False),
    Column("former", Text, nullable=False),
)

read_tasks = Table(
    "read_tasks",
    metadata,
    Column("task", LargeBinary, primary_key=True),
    Column("principal", Text, primary_key=True),
    Column("at", BigInteger, nullable=False),
    Index("read_tasks_by_age", "at"),
)

observations = Table(
    "observations",
    metadata,
    Column("upstream", Text, primary_key=True),
    Column("tool", Text, primary_key=True),
    Column("would", Text, primary_key=True),
    Column("count", BigInteger, nullable=False),
    Column("last_at", BigInteger, nullable=False),
    Column("last_run", Text),
)


# What webhooks are to say. A row with no `endpoint` is new, and becomes one row for each endpoint that wants it.
notices = Table(
    "notices",
    metadata,
    Column("id", Text, primary_key=True),
    Column("endpoint", Text, primary_key=True),
    Column("at", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    Column("facts", Text, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("due_at", BigInteger, nullable=False),
    Index("notices_due", "endpoint", "due_at"),
)

# The keys that sign certificates. Only the newest keeps its private half.
signing_keys = Table(
    "signing_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("public", LargeBinary, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("sealed_by", Text),
    Column("private", LargeBinary),
)
