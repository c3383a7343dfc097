"""Runs: what they did, what they spent, and what stops them."""

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, LargeBinary, Table, Text, UniqueConstraint

from gateway.db.tables.base import metadata, partial_index, serial

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("principal", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("named", Boolean, nullable=False),
    # Set on the unnamed run that a principal's calls are going to, and cleared when that run ends.
    Column("lane", Text),
    Column("group_name", Text),
    Column("started_at", BigInteger, nullable=False),
    Column("seen_at", BigInteger, nullable=False),
    Column("turns", BigInteger, nullable=False),
    Column("calls", BigInteger, nullable=False),
    Column("writes", BigInteger, nullable=False),
    Column("traffic", BigInteger, nullable=False),
    Column("reports", BigInteger, nullable=False),
    Column("reported_tokens", BigInteger, nullable=False),
    Column("unpriced", BigInteger, nullable=False),
    Column("cost", Text, nullable=False),
    # The limits that an operator has set for this run alone, as JSON.
    Column("raised", Text),
    Column("plan", Text),
    Column("gated", Boolean, nullable=False),
    Column("fenced", Boolean, nullable=False),
    Column("shadow", Boolean, nullable=False),
    partial_index("runs_by_group", "group_name", "id", where="group_name IS NOT NULL"),
    Index("runs_by_principal", "principal", "id"),
    UniqueConstraint("name", "principal", name="runs_by_name"),
    UniqueConstraint("principal", "lane", name="runs_by_lane"),
)

# The lane of each MCP session. gateway.features.windows.rules.Session explains the columns.
mcp_sessions = Table(
    "mcp_sessions",
    metadata,
    Column("id", LargeBinary, primary_key=True),
    Column("principal", Text, nullable=False),
    Column("program", Text, nullable=False),
    Column("server", Text, nullable=False),
    Column("listed", Boolean, nullable=False),
    Column("lane", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("changed_at", BigInteger, nullable=False),
    Index("mcp_sessions_by_time", "principal", "changed_at"),
)

# `ended` is what the probes of the plan's end conditions last found, as JSON.
plans = Table(
    "plans",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("by_operator", Boolean, nullable=False),
    Column("sealed_by", Text),
    Column("data", LargeBinary, nullable=False),
    Column("ended", Text),
    # Null in a plan of an earlier format.
    Column("declared_at", BigInteger),
    # gateway.features.erasure.plan_store.Pruned has the values. Null is none.
    Column("pruned", Text),
    partial_index("plans_to_prune", "run", where="pruned IS NULL OR pruned <> 'all'"),
)

# Things that a run counts once: its turns, the legs that its reads were asked for, and its warnings.
run_marks = Table(
    "run_marks",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("mark", Text, primary_key=True),
    sqlite_with_rowid=False,
)


# gateway.ledger.runs.CallRecord explains the columns.
calls = Table(
    "calls",
    metadata,
    serial(),
    Column("run", Text, ForeignKey("runs.id"), nullable=False),
    Column("at", BigInteger, nullable=False),
    Column("upstream", Text, nullable=False),
    Column("tool", Text, nullable=False),
    Column("content", LargeBinary, nullable=False),
    Column("result", LargeBinary),
    Column("kind", Text),
    Column("decision", Text, nullable=False),
    Column("reason", Text),
    Column("cause", Text),
    Column("failed", Boolean, nullable=False),
    Column("effect", Text),
    Column("rule", Text),
    Column("operation", Text),
    Column("step", Text),
    Column("trace_id", Text),
    Column("loop", Text),
    Column("sealed_by", Text),
    Column("captured", LargeBinary),
    Index("calls_by_run", "run", "id"),
)

# What operators and the gateway did to a run. With no run, to the switch that stops writes.
run_events = Table(
    "run_events",
    metadata,
    serial(),
    Column("run", Text, ForeignKey("runs.id")),
    Column("at", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    Column("actor", Text),
    Column("subject", Text),
    Column("note", Text),
    Index("run_events_by_run", "run", "id"),
    partial_index("run_events_exhausted", "at", "run", where="kind = 'exhausted'"),
)

# gateway.ledger.runs.Stop explains the columns.
stops = Table(
    "stops",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("cause", Text, primary_key=True),
    Column("at", BigInteger, nullable=False),
    Column("actor", Text),
    Column("note", Text),
    Index("stops_by_cause", "cause", "at", "scope"),
    sqlite_with_rowid=False,
)

# Totals over a period, in slices that each drop out at `expires_at`. A row with a `refund` gives an amount back.
meters = Table(
    "meters",
    metadata,
    Column("scope", LargeBinary, primary_key=True),
    Column("expires_at", BigInteger, primary_key=True),
    Column("refund", Text, primary_key=True),
    Column("amount", Text, nullable=False),
    Index("meters_by_expiry", "expires_at"),
    sqlite_with_rowid=False,
)

# What an operation added to each meter, so that it can be given back.
charges = Table(
    "charges",
    metadata,
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    Column("scope", LargeBinary, primary_key=True),
    Column("expires_at", BigInteger, nullable=False),
    Column("amount", Text, nullable=False),
    sqlite_with_rowid=False,
)
