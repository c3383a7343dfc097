"""What probes and people have said of operations, and the compensations that people have ordered."""

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, LargeBinary, Table, Text

from gateway.db.tables.base import metadata, partial_index, serial

# gateway.features.probes.store.ProbeRecord explains the columns.
looks = Table(
    "looks",
    metadata,
    serial(),
    Column("operation", Text, ForeignKey("operations.id"), nullable=False),
    Column("probe", Text, nullable=False),
    Column("answer", Text, nullable=False),
    Column("detail", Text),
    Column("rule", Text, nullable=False),
    Column("at", BigInteger, nullable=False),
    Column("last_at", BigInteger, nullable=False),
    Column("times", Integer, nullable=False),
    Index("looks_by_operation", "operation", "id"),
)

# gateway.features.approvals.store.ApprovalRequest explains the columns.
approvals = Table(
    "approvals",
    metadata,
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    Column("round", Integer, primary_key=True),
    Column("status", Text, nullable=False),
    Column("asked_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Column("digest", Text, nullable=False),
    Column("binding", LargeBinary, nullable=False),
    Column("terms", Text, nullable=False),
    Column("decided_by", Text),
    Column("decided_at", BigInteger),
    Column("shown_at", BigInteger),
    Column("note", Text),
    Column("formality", Boolean),
    Column("sealed_by", Text),
    Column("evidence", LargeBinary),
    partial_index("approvals_waiting", "operation", where="status = 'waiting'"),
)

# When each reader was first given a request's evidence.
showings = Table(
    "showings",
    metadata,
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    Column("round", Integer, primary_key=True),
    Column("reader", Text, primary_key=True),
    Column("at", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

# gateway.features.undo.store.Order explains the columns.
undos = Table(
    "undos",
    metadata,
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    Column("run", Text, ForeignKey("runs.id"), nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("ordered_by", Text, nullable=False),
    Column("ordered_at", BigInteger, nullable=False),
    Column("deadline", BigInteger, nullable=False),
    Column("alarm_at", BigInteger),
    Column("detail", Text),
    Column("closed_by", Text),
    Index("undos_by_run", "run", "status", "position", "operation"),
    partial_index("undos_to_alarm", "alarm_at", where="alarm_at IS NOT NULL"),
    partial_index("undos_open", "deadline", "operation", where="status <> 'done'"),
)

# The runs that have undos to send, and when to try next.
compensations = Table(
    "compensations",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("due_at", BigInteger, nullable=False),
    Column("tries", Integer, nullable=False),
    sqlite_with_rowid=False,
)

# An operator's word on what kind of failure something was.
failure_classes = Table(
    "failure_classes",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("failure", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("actor", Text, nullable=False),
    sqlite_with_rowid=False,
)
