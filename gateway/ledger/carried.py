"""Operations that were made under another rule than their tool has now."""

from sqlalchemy import bindparam, select, union_all

from gateway.ledger import payloads, records
from gateway.ledger.payloads import Payload
from gateway.ledger.sql import Seldom, Statement, Transaction
from gateway.ledger.tables.of_operations import SERVER, operations
from gateway.ledger.tables.of_runs import runs
from gateway.operations import shapes
from gateway.operations.calls import Call
from gateway.operations.decision import MISSED_ANSWER_WAITS, Match
from gateway.operations.identity import Identity, Kind
from gateway.operations.states import Operation, State
from gateway.policy.caller_headers import Use
from gateway.policy.rules import Effect

_OPEN = select(*records.COLUMNS, runs.c.name, runs.c.named).select_from(operations.join(runs))
# The two stretches of the index on either side of this call's own shape. Usually both are empty.
OF_OTHER_SHAPES = Seldom(
    union_all(
        _OPEN.where(operations.c.open_shape > bindparam("first"), operations.c.open_shape < bindparam("own")),
        _OPEN.where(operations.c.open_shape > bindparam("own"), operations.c.open_shape < bindparam("last")),
    )
)
_UNRESOLVED = Statement(select(SERVER, operations.c.tool).where(operations.c.open_shape > b"").distinct())


def stretches(call: Call) -> dict[str, bytes]:
    own = records.shape_key(call.intent.server_id, call.intent.tool, call.shape)
    first = own[: records.TOOL_PART]
    return {"first": first, "own": own, "last": first + b"\xff" * len(own)}


def matches(tx: Transaction, call: Call) -> list[Match]:
    intent, found = call.intent, []
    for row in tx.rows(OF_OTHER_SHAPES, **stretches(call)):
        earlier, (run, named) = records.from_row(row), row[-2:]
        if intent.headers.differing(earlier.headers, Use.ACCOUNT):
            continue
        if shapes.may_meet(intent, call.rule, earlier) and (met := _meets(tx, call, earlier, run if named else None)):
            found.append(Match(met, records.reread(tx, earlier)))
    return found


def _meets(tx: Transaction, call: Call, earlier: Operation, run: str | None) -> Identity | None:
    intent, arguments = call.intent, payloads.get(tx, earlier, Payload.ARGUMENTS)
    if arguments is None or not shapes.rule_changed(call.named, earlier, arguments, run):
        return None
    keyed = shapes.same_business_key(intent, call.rule, earlier, arguments, run)
    if not shapes.same_content(intent, call.rule, earlier, arguments):
        # No fingerprint is empty, so this is a conflict.
        return Identity(Kind.BUSINESS, b"", b"", MISSED_ANSWER_WAITS) if keyed else None
    same_key = intent.key is not None and intent.key == earlier.key
    same_step = intent.step is not None and (intent.key, intent.identity_run, intent.step) == (
        earlier.key,
        run,
        earlier.step,
    )
    guarded = earlier.effect is Effect.ONCE and (call.inferred or earlier.state is State.UNKNOWN)
    if keyed or same_key or same_step or guarded:
        return Identity(Kind.CARRIED, b"", b"", MISSED_ANSWER_WAITS)
    return None


def repeats(tx: Transaction, call: Call, earlier: Operation) -> bool:
    """Whether a call whose fingerprint differs from its key's is the same call, and only `ignore` has changed."""
    arguments = payloads.get(tx, earlier, Payload.ARGUMENTS) if earlier.shape != call.shape else None
    return arguments is not None and shapes.same_content(call.intent, call.rule, earlier, arguments)


def unresolved_tools(tx: Transaction) -> set[tuple[str, str]]:
    """Each with its server's id."""
    return {(server, tool) for server, tool in tx.rows(_UNRESOLVED)}
