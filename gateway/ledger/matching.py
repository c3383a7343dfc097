"""Finds the earlier operations that a call may be repeating, and binds the call's identities to its operation."""

import operator
from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import and_, bindparam, exists, not_, or_, select, text, union_all, update

from gateway.config.rules import Effect, OnRepeat
from gateway.core import shapes
from gateway.core.decide import MISSED_ANSWER_WAITS, Action, Decision, History, Match, by_table, guard, match
from gateway.core.identity import Call, Identity, IdentityKind, may_be_callers, step
from gateway.core.operation import Operation, State
from gateway.db.sql import Raced, Row, Statement, Transaction, inserting
from gateway.db.tables.operations import SERVER, identities, memberships
from gateway.db.tables.operations import holds as holds_table
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.runs import runs
from gateway.ledger import identity_transfer, operations
from gateway.ledger.operations import Payload
from gateway.protocol.headers import Use

_WITH_RUN = select(*operations.COLUMNS, runs.c.name, runs.c.named).select_from(operations_table.join(runs))
# The two stretches of the index on either side of this call's own shape. Usually both are empty.
_OF_OTHER_SHAPES = Statement(
    union_all(
        _WITH_RUN.where(
            operations_table.c.open_shape > bindparam("first"),
            operations_table.c.open_shape < bindparam("own"),
        ),
        _WITH_RUN.where(
            operations_table.c.open_shape > bindparam("own"),
            operations_table.c.open_shape < bindparam("last"),
        ),
    )
)
_NEXT_UNRESOLVED = Statement(
    select(SERVER, operations_table.c.tool, operations_table.c.open_shape)
    .where(operations_table.c.open_shape > bindparam("after"))
    .order_by(operations_table.c.open_shape)
    .limit(1)
)


def _other_shapes(call: Call) -> dict[str, bytes]:
    own = operations.shape_key(call.intent.server_id, call.intent.tool, call.rule.shape)
    return {"first": own[: operations.TOOL_PART], "own": own, "last": _past_its_tool(own)}


def _past_its_tool(shape_key: bytes) -> bytes:
    return shape_key[: operations.TOOL_PART] + b"\xff" * len(shape_key)


def under_other_rules(tx: Transaction, call: Call) -> list[Match]:
    intent, found = call.intent, []
    tx.keep_apart((intent.server_id, intent.tool), call.rule.shape)
    for row in tx.unlikely_rows(_OF_OTHER_SHAPES, call.content, **_other_shapes(call)):
        earlier, (run, named) = operations.from_row(row), row[-2:]
        if intent.headers.differing(earlier.headers, Use.ACCOUNT):
            continue
        if shapes.may_meet(intent, call.rule, earlier) and (
            met := _identity_across_rules(tx, call, earlier, run if named else None)
        ):
            found.append(Match(met, operations.reread(tx, earlier)))
    return found


def _identity_across_rules(tx: Transaction, call: Call, earlier: Operation, run: str | None) -> Identity | None:
    intent, arguments = call.intent, operations.get_payload(tx, earlier, Payload.ARGUMENTS)
    if earlier.erased:
        # Only its digests are left to compare.
        content, key = shapes.under_its_rule(intent, earlier)
        bound = tx.row(_BOUND, digest=key, run=earlier.run) if key else None
        keyed, same = bound is not None and _ID(bound) == earlier.id, content == earlier.content
    elif arguments is None or not shapes.rule_changed(call.named, earlier, arguments, run):
        return None
    else:
        keyed = shapes.same_business_key(intent, call.rule, earlier, arguments, run)
        same = shapes.same_content(intent, call.rule, earlier, arguments)
    if not same:
        # No fingerprint is empty, so this is a conflict.
        return Identity(IdentityKind.BUSINESS, b"", b"", MISSED_ANSWER_WAITS) if keyed else None
    same_key = intent.key is not None and intent.key == earlier.key
    same_step = intent.step is not None and (intent.key, intent.identity_run, intent.step) == (
        earlier.key,
        run,
        earlier.step,
    )
    guarded = earlier.effect is Effect.ONCE and (call.inferred or earlier.state is State.UNKNOWN)
    if keyed or same_key or same_step or guarded:
        return Identity(IdentityKind.CARRIED, b"", b"", MISSED_ANSWER_WAITS)
    return None


def _repeats_under_other_ignore(tx: Transaction, call: Call, earlier: Operation) -> bool:
    """Whether a call whose fingerprint differs from its key's is the same call, and only `ignore` has changed."""
    arguments = operations.get_payload(tx, earlier, Payload.ARGUMENTS) if earlier.shape != call.rule.shape else None
    return arguments is not None and shapes.same_content(call.intent, call.rule, earlier, arguments)


def unresolved_tools(tx: Transaction) -> set[tuple[str, str]]:
    """The server's id and the tool of each unresolved operation that must outlive its rule."""
    tools, after = set(), b""
    while row := tx.row(_NEXT_UNRESOLVED, after=after):
        tools.add((row[0], row[1]))
        after = _past_its_tool(row[2])
    return tools


# Any one match stops a call, and the newest are the last to lapse.
_ENOUGH = 64
_ID = operator.itemgetter(0)

_IN_RUN = exists().where(memberships.c.run == bindparam("run"), memberships.c.operation == operations_table.c.id)
_BOUND = Statement(
    select(*operations.COLUMNS, identities.c.fingerprint, identities.c.window, identities.c.bound_at, _IN_RUN)
    .select_from(identities.join(operations_table))
    .where(identities.c.digest == bindparam("digest"))
)
_IDENTICAL = (
    select(*operations.COLUMNS, _IN_RUN)
    .where(operations_table.c.open_content == bindparam("content"))
    .order_by(operations_table.c.id.desc())
    .limit(_ENOUGH)
)
_HELD, _DENIED, _SENT = (operations_table.c.state == state.value for state in (State.HELD, State.DENIED, State.SENT))
_SAME_IDENTITY = operations_table.c.identity == bindparam("identity")
# An approval is for the call, from whichever run it comes. A denial is for that operation.
_OPEN = {
    # From any run of the principal: a restarted agent has a new run.
    Effect.ONCE: Statement(_IDENTICAL.where(or_(not_(_DENIED), _SAME_IDENTITY))),
    Effect.IDEMPOTENT: Statement(_IDENTICAL.where(or_(_HELD, and_(_SAME_IDENTITY, or_(_SENT, _DENIED))))),
    Effect.REPEATABLE: Statement(
        _IDENTICAL.where(
            or_(
                _HELD,
                and_(
                    _SAME_IDENTITY,
                    not_(operations_table.c.heard),
                    or_(not_(_SENT), not_(operations.WAITING)),
                ),
            )
        )
    ),
}
_ASKING = Statement(
    _IDENTICAL.where(
        operations_table.c.state == State.AWAITING_INPUT.value,
        operations_table.c.expects == bindparam("answers"),
    )
)
_HELD_BY = select(*operations.COLUMNS).select_from(holds_table.join(operations_table))
_HOLDING = Statement(
    union_all(*(_HELD_BY.where(holds_table.c.scope == bindparam(name)) for name in operations.HOLD_SCOPES))
)
_GATING = Statement(
    select(*operations.COLUMNS)
    .where(text("gate"), operations_table.c.run == bindparam("run"))
    # Appending nothing keeps the planner off the index on state.
    .where(or_(*(operations_table.c.state + "" == state.value for state in (State.SENT, State.SUCCEEDED))))
    .limit(1)
)
_LATER_IN_RUN = Statement(
    select(memberships.c.operation)
    .where(memberships.c.run == bindparam("run"), memberships.c.operation > bindparam("operation"))
    .limit(1)
)
_BIND = inserting(identities)
_REBIND = Statement(
    update(identities)
    .where(identities.c.digest == bindparam("digest"), identities.c.operation == bindparam("earlier"))
    .values({name: bindparam(name) for name in ("operation", "fingerprint", "window", "bound_at")})
)


def identities_of(call: Call) -> list[Identity]:
    """In the order in which they decide: what a transport's retry meets comes first."""
    each = (call.by_call_id, *call.exclusive_identities, call.by_token, call.leg.identity if call.leg else None)
    return [identity for identity in each if identity]


def find(tx: Transaction, call: Call, run: str, arrived: int | None) -> tuple[Call, History, Decision]:
    """What the table says of the call, or else of the first of its aliases that meets an earlier operation."""
    history = look_up(tx, call, run, arrived)
    matched = match(call, history)
    for alias in () if matched.subject else call.aliases:
        found = _claimable(alias, look_up(tx, alias, run, arrived))
        decision = match(alias, found)
        # An operation in doubt holds its content under any key.
        in_doubt = (it for it in holding(tx, alias, run) if it.content == alias.content)
        held = guard(alias, (it for it in in_doubt if may_be_callers(alias.intent, it)), tx.now)
        if decision.subject or (matched.sends and (held or not decision.sends)):
            return alias, found, decision
    return call, history, matched


def _claimable(alias: Call, history: History) -> History:
    def ours(matches: Sequence[Match]) -> list[Match]:
        return [found for found in matches if may_be_callers(alias.intent, found.operation)]

    asking = [operation for operation in history.asking if may_be_callers(alias.intent, operation)]
    bound = ours(history.bound)
    foreign = frozenset(found.identity.digest for found in history.bound if found not in bound)
    return replace(
        history, bound=bound, open=ours(history.open), carried=ours(history.carried), asking=asking, foreign=foreign
    )


def look_up(tx: Transaction, call: Call, run: str, arrived: int | None) -> History:
    bound = []
    for identity in identities_of(call):
        row = _bound_to(tx, identity, run)
        if row and identity is call.business and (content := operations.from_row(row).content) != call.content:
            # The call may join an operation of other content, whose lock it does not hold yet.
            tx.lock([content])
            row = tx.row(_BOUND, digest=identity.digest, run=run)
        if row:
            fingerprint, window, bound_at, in_run = row[-4:]
            operation = operations.from_row(row)
            if fingerprint != identity.fingerprint and _repeats_under_other_ignore(tx, call, operation):
                fingerprint, operation = identity.fingerprint, operations.reread(tx, operation)
            as_bound = Identity(identity.kind, identity.digest, fingerprint, window)
            may_be_stale = call.rule.on_repeat is OnRepeat.CONFIRM and not operation.heard
            overtaken = may_be_stale and tx.row(_LATER_IN_RUN, run=run, operation=operation.id) is not None
            bound.append(Match(as_bound, operation, bound_at, bool(in_run), overtaken))
    identical = []
    if call.inferred:
        rows = tx.unlikely_rows(
            _OPEN[call.rule.effect], call.content, content=call.content, identity=call.primary.digest, run=run
        )
        identical = [Match(call.primary, operations.from_row(row), in_run=bool(row[-1])) for row in reversed(rows)]
    asking = tx.rows(_ASKING, content=call.content, answers=call.leg.answers, run=run) if call.leg else []
    return History(
        tx.now,
        arrived or tx.now,
        bound,
        identical,
        [operations.from_row(row) for row in asking],
        [*_step_twin(tx, call, run), *under_other_rules(tx, call)],
    )


def _bound_to(tx: Transaction, identity: Identity, run: str) -> Row | None:
    rows = tx.unlikely_rows(_BOUND, identity.digest, digest=identity.digest, run=run)
    return rows[0] if rows else None


def _step_twin(tx: Transaction, call: Call, run: str) -> list[Match]:
    """The same call in the same step, from before `many_per_step` or the effect was edited."""
    if call.primary.kind is not IdentityKind.STEP:
        return []
    twin = step(call.intent, call.content, alone=not call.rule.alone_in_step)
    row = _bound_to(tx, twin, run)
    return [Match(twin, operations.from_row(row), in_run=bool(row[-1]))] if row and row[-4] == call.content else []


def gating(tx: Transaction, run: str) -> Operation | None:
    """A write of this run whose real change has yet to be compared with its planned one."""
    row = tx.row(_GATING, run=run)
    return operations.from_row(row) if row else None


def holding(tx: Transaction, call: Call, run: str) -> list[Operation]:
    """The operations whose holds cover this call, the oldest first."""
    rows = tx.unlikely_rows(_HOLDING, holds_table, **operations.hold_scopes_covering(call, run))
    return [operations.from_row(row) for row in sorted(rows, key=_ID)]


def bind(tx: Transaction, call: Call, history: History, operation: Operation, wanted: list[Identity]) -> None:
    """Points each identity at the operation, unless it still protects another."""
    taken = {found.identity.digest: found for found in history.bound}
    for identity in wanted:
        values = {"digest": identity.digest, "fingerprint": identity.fingerprint, "window": identity.window}
        found = taken.get(identity.digest)
        if identity.digest in history.foreign:
            continue
        if found is None:
            tx.queue(_BIND, identity.digest, values | {"operation": operation.id, "bound_at": tx.now})
        elif _rebinds(call, found, history, operation):
            rebound = tx.run(_REBIND, **values, operation=operation.id, bound_at=tx.now, earlier=found.operation.id)
            if not rebound:
                raise Raced
        elif identity.kind is IdentityKind.INFERRED and found.operation.id != operation.id:
            # The caller now relies on this operation, even if the other turns out to have had no effect.
            identity_transfer.add(tx, found.operation, operation, [identity])


def _rebinds(call: Call, found: Match, history: History, operation: Operation) -> bool:
    if found.operation.id == operation.id:
        # A missed answer can be collected after its window. The window begins again for whoever hears it first.
        return found.identity.window is not None and not operation.heard
    # Servers reuse a requestState across operations. It names the latest to have been sent with it.
    reused = call.leg is not None and call.leg.identity is not None and found.identity.kind is call.leg.identity.kind
    return reused or by_table(call, found, history).action is Action.SEND
