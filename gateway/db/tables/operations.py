"""Operations, and what finds them again."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    false,
    func,
)

from gateway.db.tables.base import metadata, partial_index, serial

# gateway.core.operation.Operation explains the columns.
operations = Table(
    "operations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("principal", Text, nullable=False),
    Column("upstream", Text, nullable=False),
    Column("tool", Text, nullable=False),
    Column("effect", Text, nullable=False),
    Column("run", Text, ForeignKey("runs.id"), nullable=False),
    Column("key", Text),
    Column("step", Text),
    Column("content", LargeBinary, nullable=False),
    Column("identity", LargeBinary, nullable=False),
    Column("shape", Text, nullable=False),
    Column("on_unknown", Text, nullable=False),
    Column("window", BigInteger),
    Column("trace_id", Text),
    Column("span_id", Text),
    Column("created_at", BigInteger, nullable=False),
    Column("rule", Text, nullable=False),
    Column("owners", Text),
    Column("undoes", Text),
    Column("forwarded", Text),
    Column("first_sent_at", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("changed_at", BigInteger, nullable=False),
    Column("detail", Text),
    Column("owner", Text),
    Column("attempt", Text, nullable=False),
    Column("sent_at", BigInteger, nullable=False),
    Column("fallback", Text, nullable=False),
    Column("session", LargeBinary, nullable=False),
    Column("request", Text, nullable=False),
    Column("expects", LargeBinary),
    Column("task", LargeBinary),
    Column("probed", Boolean, nullable=False),
    Column("gate", Boolean, nullable=False),
    Column("checked", Text, nullable=False),
    Column("accepted_by", Text),
    Column("due_at", BigInteger),
    Column("looks", Integer, nullable=False),
    Column("has_result", Boolean, nullable=False),
    Column("pruned", Boolean, nullable=False),
    Column("heard", Boolean, nullable=False),
    Column("maybe_heard", Boolean, nullable=False),
    Column("invited", Integer, nullable=False),
    # The content again, for as long as the operation is open, so that its index stays small.
    Column("open_content", LargeBinary),
    # Likewise its tool and shape, for as long as a change of the policy must not free it.
    Column("open_shape", LargeBinary),
    # Null in an operation of format 0001, whose server's id is its upstream's name.
    Column("server", Text),
    Column("headers", Text),
    Column("cancelled", Boolean, nullable=False, server_default=false()),
    Column("error", Text),
    Column("repeats", Text),
    Column("inherited_key", Text),
    Column("inherited_since", BigInteger),
    Column("subjects", LargeBinary),
    Column("erased", Boolean, nullable=False, server_default=false()),
    CheckConstraint("state <> 'sent' OR owner IS NOT NULL", name="sent_has_an_owner"),
    Index("operations_by_state", "state", "id"),
    Index("operations_by_tool", "tool", "id"),
    Index("operations_by_tool_and_state", "tool", "state", "id"),
    Index("operations_by_principal", "principal", "id"),
    partial_index("operations_open", "open_content", "id", where="open_content IS NOT NULL"),
    partial_index("operations_by_open_shape", "open_shape", where="open_shape IS NOT NULL"),
    partial_index("operations_by_key", "key", "id", where="key IS NOT NULL"),
    partial_index("operations_by_step", "step", "id", where="step IS NOT NULL"),
    partial_index("operations_to_prune", "created_at", where="NOT pruned"),
    partial_index("operations_by_task", "task", where="task IS NOT NULL"),
    partial_index("operations_due", "due_at", where="due_at IS NOT NULL"),
    partial_index("operations_gating", "run", where="gate"),
    partial_index("operations_by_undoes", "undoes", "id", where="undoes IS NOT NULL"),
    partial_index("operations_contradicted", "id", where="checked = 'contradicted' AND accepted_by IS NULL"),
)

SERVER = func.coalesce(operations.c.server, operations.c.upstream)

# The primary key is what lets an identity name only one operation.
identities = Table(
    "identities",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("operation", Text, ForeignKey("operations.id"), nullable=False),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("window", BigInteger),
    Column("bound_at", BigInteger, nullable=False),
    partial_index("identities_with_a_window", "operation", where='"window" IS NOT NULL'),
    sqlite_with_rowid=False,
)

# The runs that an operation belongs to: the one that sent it, and any that joined or replayed it.
memberships = Table(
    "memberships",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    # The step that it is in this run: the plan's, or with no plan the caller's.
    Column("step", Text),
    # Its content, once a certificate has said that this run must not send it again.
    Column("fence", LargeBinary),
    Index("memberships_by_operation", "operation"),
    partial_index("memberships_by_step", "run", "step", where="step IS NOT NULL"),
    partial_index("memberships_fenced", "run", "fence", where="fence IS NOT NULL"),
    sqlite_with_rowid=False,
)

# What an operation in doubt holds back: its content, a tool in a run, or a whole run.
holds = Table(
    "holds",
    metadata,
    Column("scope", LargeBinary, primary_key=True),
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    Index("holds_by_operation", "operation"),
    sqlite_with_rowid=False,
)

# Callers that are waiting for an outcome. An operation with none, whose outcome nobody heard, is missed.
waiters = Table(
    "waiters",
    metadata,
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    Column("id", Text, primary_key=True),
    Column("replica", Text, nullable=False),
    Column("session", LargeBinary, nullable=False),
    Column("request", Text, nullable=False),
    # The ledger format of the replica. Every send adds a waiter, so a constraint here stops older replicas' sends.
    Column("format", Integer, nullable=False, default=3),
    sqlite_with_rowid=False,
)

# Arguments, results, task handles and what probes saw. Pruning drops them, and leaves a small tombstone.
payloads = Table(
    "payloads",
    metadata,
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    Column("kind", Text, primary_key=True),
    # Names the key that `data` is encrypted with, if it is.
    Column("sealed_by", Text),
    Column("data", LargeBinary, nullable=False),
)

events = Table(
    "events",
    metadata,
    serial(),
    Column("operation", Text, ForeignKey("operations.id"), nullable=False),
    Column("at", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("actor", Text),
    Column("run", Text),
    Column("note", Text),
    Index("events_by_operation", "operation"),
)

heirs = Table(
    "heirs",
    metadata,
    Column("operation", Text, ForeignKey("operations.id"), primary_key=True),
    Column("digest", LargeBinary, primary_key=True),
    Column("heir", Text, ForeignKey("operations.id"), primary_key=True),
)
