"""Records how an attempt ended, who is waiting for that outcome, and whether anyone has heard it."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, delete, func, or_, select, update

from gateway.config.config import Topic
from gateway.config.rules import Effect
from gateway.core.operation import UNSENT, Operation, State, Verification
from gateway.core.outcome import Ending, Outcome, Releaser
from gateway.core.refusals import owners_in_words
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import SERVER, waiters
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.operations import payloads as payloads_table
from gateway.db.tables.runs import runs as runs_table
from gateway.ledger import duplicates, operations, outbox, runs, stops
from gateway.ledger.operations import Payload
from gateway.protocol.headers import CallerHeaders, Use

RELEASE_LOOKS_BACK = 1000
"""How many of a tool's latest operations `released_by` is tried on."""

_UNDECIDED = (State.SENT, State.UNKNOWN)
_NEXT_TOOL = Statement(select(func.min(operations_table.c.tool)).where(operations_table.c.tool > bindparam("after")))
_ARGUMENTS, _RESULT = payloads_table.alias("arguments"), payloads_table.alias("result")
_RELEASABLE = Statement(
    select(*operations.COLUMNS, runs_table.c.name, runs_table.c.named)
    .add_columns(_ARGUMENTS.c.sealed_by, _ARGUMENTS.c.data, _RESULT.c.sealed_by, _RESULT.c.data)
    .select_from(operations_table.join(runs_table))
    .join(
        _ARGUMENTS, (_ARGUMENTS.c.operation == operations_table.c.id) & (_ARGUMENTS.c.kind == Payload.ARGUMENTS.value)
    )
    .outerjoin(_RESULT, (_RESULT.c.operation == operations_table.c.id) & (_RESULT.c.kind == Payload.RESULT.value))
    .where(
        operations_table.c.tool == bindparam("tool"),
        operations_table.c.principal == bindparam("principal"),
        bindparam("server") == SERVER,
        or_(operations_table.c.state == State.SUCCEEDED.value, operations_table.c.state == State.ERRORED.value),
        operations_table.c.sent_at <= bindparam("before"),
    )
    .order_by(operations_table.c.id.desc())
    .limit(RELEASE_LOOKS_BACK)
)
_BY_ATTEMPT = Statement(
    select(*operations.COLUMNS).where(
        or_(*(operations_table.c.state == state.value for state in _UNDECIDED)),
        operations_table.c.attempt == bindparam("attempt"),
    )
)
_UNKNOWN_TRIES = Statement(
    select(*operations.COLUMNS).where(
        operations_table.c.tool == bindparam("tool"),
        operations_table.c.state == State.UNKNOWN.value,
        operations_table.c.content == bindparam("content"),
        operations_table.c.effect == Effect.IDEMPOTENT.value,
    )
)
_UNMOVED = Statement(
    select(operations_table.c.revision).where(
        operations_table.c.id == bindparam("id"), operations_table.c.revision == 0, ~operations_table.c.erased
    )
)
_FORGET_WAITER = Statement(delete(waiters).where(waiters.c.id == bindparam("id")))


class Waiter(Struct, frozen=True, gc=False):
    """One request from one client. If the request is sent, this id also names that attempt."""

    id: str
    replica: str
    session: bytes
    request: str


def finish(
    tx: Transaction, sent: Operation, outcome: Outcome, releaser: Releaser | None = None, *, key_is_kept: bool = False
) -> Operation:
    """Records the outcome. `sent` is the operation as its claim left it. A second call changes nothing.

    `key_is_kept`: the policy says that the server applies each forwarded key once.
    """
    current = sent if _is_unchanged(tx, sent) else operations.get(tx, sent.id)
    if current is None:
        # The ledger has been set back since the claim. The sender is still told how the attempt ended.
        return replace(sent, state=outcome.state_of(sent), detail=outcome.detail)
    if current.erased:
        # The segments of a large answer are stored ahead, and may have crossed the erasure.
        operations.drop_payloads(tx, current)
    state = outcome.state_of(current)
    if current.attempt != sent.attempt or current.owner is None:
        return _record_late_answer(tx, current, sent, outcome, key_is_kept=key_is_kept)
    repeated = state is current.state and (state is State.UNKNOWN or current.task == outcome.task)
    if current.state not in _UNDECIDED or repeated:
        return current
    finished = _record_outcome(tx, current, state, outcome)
    if releaser:
        _release_earlier(tx, finished, releaser)
    return finished


def _is_unchanged(tx: Transaction, sent: Operation) -> bool:
    """Locks the operation, and says whether `sent` can stand for the current row, which saves reading that.

    With no probe and no move, only `waiting`, `invited` and `maybe_heard` can differ, and the sender never reads them.
    """
    tx.lock([sent.content])
    return not (sent.revision or sent.probed) and tx.likely_exists(_UNMOVED, sent.content, id=sent.id)


def _record_late_answer(
    tx: Transaction, current: Operation, sent: Operation, outcome: Outcome, *, key_is_kept: bool
) -> Operation:
    """Notes an answer that came after an operator, a probe or a later attempt had decided. That decision stands."""
    if outcome.ending is not Ending.LOST:
        operations.add_event(tx, current, "late_answer", note=f"an earlier attempt ended as {outcome.state_of(sent)}")
    if outcome.ending is not Ending.SUCCEEDED:
        return current
    if (
        current.state is State.SUCCEEDED
        and outcome.answer
        and not (current.has_result or current.pruned or current.erased)
    ):
        # The sender is about to be given this result.
        operations.put_payload(tx, current, Payload.RESULT, outcome.answer.raw)
        return operations.amend(tx, current, has_result=True)
    if current.state is not State.NOT_APPLIED or current.checked is not Verification.UNCHECKED:
        return current
    if key_is_kept and duplicates.passed_on_its_key(tx, current):
        # The server makes one effect of the two, and the later operation stands for it.
        return current
    if outcome.answer and not (current.pruned or current.erased):
        # Only for the person who must now judge it. No retry is given it, since `has_result` stays false.
        operations.put_payload(tx, current, Payload.RESULT, outcome.answer.raw)
    return record_late_effect(tx, current, "the server reported success after it was settled as not_applied")


def record_late_effect(tx: Transaction, freed: Operation, why: str) -> Operation:
    """For a locked operation that was settled as not_applied, and has taken effect after all."""
    late = operations.amend(tx, freed, checked=Verification.CONTRADICTED, accepted_by=None, looks=0)
    operations.hold_for_unknown(tx, late)
    contradict(tx, late, why)
    return duplicates.report_if_doubled(tx, late)


def settle_earlier_tries(tx: Transaction, done: Operation, headers: CallerHeaders) -> None:
    """An idempotent write that has succeeded has set the state that its unanswered tries asked for."""
    for earlier in map(operations.from_row, tx.rows(_UNKNOWN_TRIES, tool=done.tool, content=done.content)):
        if earlier.sent_at <= done.sent_at and not headers.differing(earlier.headers, Use.ACCOUNT, Use.UNKNOWN):
            changes = {"owner": None, "heard": True, "has_result": False, "due_at": None, "gate": False}
            note = f"the same write has since succeeded, as {done.id}"
            operations.move(tx, earlier, State.SUCCEEDED, "settled", actor=RETRY, note=note, **changes)


def _record_outcome(tx: Transaction, current: Operation, state: State, outcome: Outcome) -> Operation:
    changes: dict[str, object] = {"detail": outcome.detail}
    if outcome.error and (outcome.ending is Ending.ERRORED or state is State.NOT_APPLIED):
        changes["error"] = outcome.error
    if outcome.ending is Ending.NO_EFFECT:
        if state is not State.NOT_APPLIED:
            changes["detail"] = "no answer came" if state is State.UNKNOWN else None
    elif outcome.answer and outcome.ending is Ending.BECAME_TASK:
        operations.put_payload(tx, current, Payload.HANDLE, outcome.answer.raw)
        changes["task"] = outcome.task
    elif outcome.answer:
        store = operations.add_payload if current.revision == 0 and not current.erased else operations.put_payload
        store(tx, current, Payload.RESULT, outcome.answer.raw)
        # Whoever holds a task's handle can fetch its result unseen, so only `once` treats that as missed.
        heard = current.task is not None and current.heard and current.effect is not Effect.ONCE
        changes |= {"has_result": not current.erased, "expects": outcome.expects, "heard": heard}
    event = "became_task" if outcome.ending is Ending.BECAME_TASK else state
    return operations.move(tx, current, state, event, actor=None, note=outcome.detail, **changes)


def _release_earlier(tx: Transaction, undo: Operation, releaser: Releaser) -> None:
    for tool in filter(releaser.may_release, _tool_names(tx)):
        for row in tx.rows(_RELEASABLE, tool=tool, principal=undo.principal, server=undo.server, before=undo.sent_at):
            earlier, (run, named) = operations.from_row(row), row[-6:-4]
            arguments = operations.decode_payload(tx.keys, earlier, Payload.ARGUMENTS, *row[-4:-2])
            if earlier.id == undo.id or arguments is None:
                continue
            result = (
                operations.decode_payload(tx.keys, earlier, Payload.RESULT, row[-2], row[-1], tx)
                if earlier.has_result
                else None
            )
            if releaser.releases(earlier, run if named else None, arguments, result):
                tx.lock([earlier.content])
                release_by(tx, operations.reread(tx, earlier), undo)


def release_by(tx: Transaction, earlier: Operation, undo: Operation) -> None:
    if earlier.state in (State.SUCCEEDED, State.ERRORED):
        operations.move(tx, earlier, State.RELEASED, "released", actor=undo.principal, detail=f"by {undo.id}")


def _tool_names(tx: Transaction) -> list[str]:
    """Lists the tools in the ledger, by skipping along the index, so that a rule's pattern can be tried on each."""
    tools = [""]
    while tool := tx.rows(_NEXT_TOOL, after=tools[-1])[0][0]:
        tools.append(tool)
    return tools[1:]


def withdraw(tx: Transaction, waiter: Waiter, locks: Iterable[bytes]) -> None:
    """Takes back a claim that may have been committed though its caller was told that nothing was sent."""
    # Taking the claim's locks waits for its transaction, in case the database is still committing it.
    tx.lock(locks)
    tx.run(_FORGET_WAITER, id=waiter.id)
    for row in tx.rows(_BY_ATTEMPT, attempt=waiter.id):
        finish(tx, operations.from_row(row), Outcome(Ending.NO_EFFECT, "the ledger did not confirm its claim"))


PROBE = "probe"
"""The actor in events that a probe causes."""
RETRY = "retry"


def contradict(tx: Transaction, operation: Operation, why: str) -> None:
    """Stops the writes of every run that relies on the operation."""
    operations.add_event(tx, operation, "contradicted", actor=PROBE, note=why)
    outbox.about_operation(tx, Topic.CONTRADICTED, operation, cause=why)
    for run in operations.runs_of(tx, operation):
        halt_for(tx, operation, run, why)


def halt_for(tx: Transaction, operation: Operation, run: str, why: str) -> None:
    command = f"resolve {operation.id} --outcome applied" if operation.landed_late else f"accept {operation.id}"
    advice = f"An operator must look, and run `onceward ops {command}` or resume the run."
    note = f"For {operation.tool} ({operation.id}), {why}. {advice} {owners_in_words(operation.owners_by_role)}"
    stops.halt(tx, run, runs.CONTRADICTION + operation.id, None, note.strip())
    runs.add_event(tx, run, "contradicted", subject=operation.id, note=why)


def lift_halts(tx: Transaction, operation: Operation) -> None:
    for run in operations.runs_of(tx, operation) if operation.checked is Verification.CONTRADICTED else ():
        stops.lift(tx, run, runs.CONTRADICTION + operation.id)


_ADD = inserting(waiters)
_REMOVE = Statement(
    delete(waiters).where(waiters.c.operation == bindparam("operation"), waiters.c.id == bindparam("id"))
)
_IN_SESSION = delete(waiters).where(waiters.c.session == bindparam("session")).returning(waiters.c.operation)
_END_SESSION = Statement(_IN_SESSION)
_CANCEL = Statement(_IN_SESSION.where(waiters.c.request == bindparam("request")))
_ONE = update(operations_table).where(operations_table.c.id == bindparam("id"))
_HEARD = Statement(
    _ONE.where(operations_table.c.revision == bindparam("told")).values(
        heard=True, open_content=bindparam("open_content"), open_shape=bindparam("open_shape")
    )
)
_MARK_CANCELLED = Statement(
    _ONE.values(cancelled=True, open_content=bindparam("open_content"), open_shape=bindparam("open_shape"))
)
_OPEN_FOR_REQUEST = Statement(
    select(*operations.COLUMNS).where(
        operations_table.c.open_content > b"",
        operations_table.c.session == bindparam("session"),
        operations_table.c.request == bindparam("request"),
    )
)
_INVITE = Statement(_ONE.values(invited=operations_table.c.invited + 1))
_ACCEPT = Statement(_ONE.where(operations_table.c.invited > 0).values(invited=operations_table.c.invited - 1))
_SENT_IN_SESSION = Statement(
    select(operations_table.c.request).where(
        operations_table.c.state == State.SENT.value, operations_table.c.session == bindparam("session")
    )
)


def add_waiter(tx: Transaction, operation: Operation, waiter: Waiter) -> None:
    tx.queue(_ADD, operation.content, msgspec.structs.asdict(waiter) | {"operation": operation.id})


def remove_waiter(tx: Transaction, operation: Operation, waiter: Waiter, *, invited: bool = False) -> bool:
    """A client went without the outcome. `invited`: it was told to call again. False if it had cancelled."""
    waited = tx.run(_REMOVE, operation=operation.id, id=waiter.id) > 0
    if waited and invited:
        invite(tx, operation)
    if waited:
        note_missed(tx, operation.id)
    return waited


def note_missed(tx: Transaction, operation_id: str) -> None:
    """Raises the holds of an operation whose last waiter has gone without the outcome."""
    operation = operations.reread(tx, operations.require(tx, operation_id))
    if operation.missed and operation.state in (State.SENT, State.SUCCEEDED, State.ERRORED):
        operations.hold_for_missed(tx, operation)


def invite(tx: Transaction, operation: Operation) -> None:
    tx.run(_INVITE, id=operation.id)


def delivered(tx: Transaction, told: Operation, waiter: Waiter) -> None:
    """Records that the client was given the outcome, unless it had cancelled and so was not listening."""
    if tx.likely_changes(_REMOVE, told.content, operation=told.id, id=waiter.id):
        # A sender that waited for its first answer to the end has caused no hold.
        heard(tx, told, may_hold=told.revision > 1 or told.attempt != waiter.id)


def heard(tx: Transaction, told: Operation, *, may_hold: bool = True) -> None:
    current = tx.likely_changes(
        _HEARD,
        told.content,
        id=told.id,
        told=told.revision,
        **operations.open_columns(msgspec.structs.replace(told, heard=True)),
    )
    if current and may_hold and told.state in (State.SUCCEEDED, State.ERRORED) and not told.in_doubt:
        operations.lift_holds(tx, told)


def accept_invitation(tx: Transaction, operation: Operation) -> bool:
    return operation.invited > 0 and tx.run(_ACCEPT, id=operation.id) > 0


def cancel(tx: Transaction, session: bytes, request: str) -> bool:
    """The caller gave up on a request. True if that request is a write in flight."""
    for (operation,) in tx.rows(_CANCEL, session=session, request=request):
        note_missed(tx, operation)
    return request in requests_in_flight(tx, session)


def cancel_for_user(tx: Transaction, session: bytes, request: str) -> list[Operation]:
    """Marks as cancelled what the request was for, and gives those operations.

    Not a write that must never happen twice, since stopping it halfway would leave it unknown, nor one that another
    caller is waiting for.
    """
    joined = [operations.require(tx, operation) for (operation,) in tx.rows(_CANCEL, session=session, request=request)]
    sent = [operations.from_row(row) for row in tx.rows(_OPEN_FOR_REQUEST, session=session, request=request)]
    cancelled = []
    for found in {it.id: it for it in joined + sent}.values():
        operation = operations.reread(tx, found)
        if operation.never_twice or operation.has_business_key or operation.waiting:
            note_missed(tx, operation.id)
        elif operation.state not in UNSENT:
            cancelled.append(msgspec.structs.replace(operation, cancelled=True))
            tx.run(_MARK_CANCELLED, id=operation.id, **operations.open_columns(cancelled[-1]))
    return cancelled


def end_session(tx: Transaction, session: bytes) -> bool:
    """The caller ended its MCP session. True if writes are in flight in it."""
    for (operation,) in tx.rows(_END_SESSION, session=session):
        note_missed(tx, operation)
    return bool(requests_in_flight(tx, session))


def requests_in_flight(tx: Transaction, session: bytes) -> list[str]:
    return [request for (request,) in tx.rows(_SENT_IN_SESSION, session=session)]
