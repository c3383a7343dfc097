"""Records how an attempt ended."""

from collections.abc import Iterable

from msgspec.structs import replace
from sqlalchemy import bindparam, delete, func, or_, select

from gateway.config.config import Topic
from gateway.config.rules import Effect
from gateway.core.operation import Operation, State, Verification
from gateway.core.outcome import Ending, Outcome, Releaser
from gateway.core.refusals import owners_in_words
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import SERVER, operations, waiters
from gateway.db.tables.operations import payloads as payloads_table
from gateway.db.tables.runs import runs as runs_table
from gateway.ledger import holds, outbox, runs, stops
from gateway.ledger import operations as ledger_operations
from gateway.ledger.operations import Payload
from gateway.ledger.waiters import Waiter

RELEASE_LOOKS_BACK = 1000
"""How many of a tool's latest operations `released_by` is tried on."""

_UNDECIDED = (State.SENT, State.UNKNOWN)
_NEXT_TOOL = Statement(select(func.min(operations.c.tool)).where(operations.c.tool > bindparam("after")))
_ARGUMENTS, _RESULT = payloads_table.alias("arguments"), payloads_table.alias("result")
_RELEASABLE = Statement(
    select(*ledger_operations.COLUMNS, runs_table.c.name, runs_table.c.named)
    .add_columns(_ARGUMENTS.c.sealed_by, _ARGUMENTS.c.data, _RESULT.c.sealed_by, _RESULT.c.data)
    .select_from(operations.join(runs_table))
    .join(_ARGUMENTS, (_ARGUMENTS.c.operation == operations.c.id) & (_ARGUMENTS.c.kind == Payload.ARGUMENTS.value))
    .outerjoin(_RESULT, (_RESULT.c.operation == operations.c.id) & (_RESULT.c.kind == Payload.RESULT.value))
    .where(
        operations.c.tool == bindparam("tool"),
        operations.c.principal == bindparam("principal"),
        bindparam("server") == SERVER,
        or_(operations.c.state == State.SUCCEEDED.value, operations.c.state == State.ERRORED.value),
        operations.c.sent_at <= bindparam("before"),
    )
    .order_by(operations.c.id.desc())
    .limit(RELEASE_LOOKS_BACK)
)
_BY_ATTEMPT = Statement(
    select(*ledger_operations.COLUMNS).where(
        or_(*(operations.c.state == state.value for state in _UNDECIDED)), operations.c.attempt == bindparam("attempt")
    )
)
_UNMOVED = Statement(
    select(operations.c.revision).where(operations.c.id == bindparam("id"), operations.c.revision == 0)
)
_FORGET_WAITER = Statement(delete(waiters).where(waiters.c.id == bindparam("id")))


def finish(tx: Transaction, sent: Operation, outcome: Outcome, releaser: Releaser | None = None) -> Operation:
    """Records the outcome. `sent` is the operation as its claim left it. A second call changes nothing."""
    current = sent if _is_unchanged(tx, sent) else ledger_operations.get(tx, sent.id)
    if current is None:
        # The ledger has been set back since the claim. The sender is still told how the attempt ended.
        return replace(sent, state=outcome.state_of(sent), detail=outcome.detail)
    state = outcome.state_of(current)
    if current.attempt != sent.attempt or current.owner is None:
        return _record_late_answer(tx, current, sent, outcome)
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
    return not (sent.revision or sent.probed) and tx.row(_UNMOVED, id=sent.id) is not None


def _record_late_answer(tx: Transaction, current: Operation, sent: Operation, outcome: Outcome) -> Operation:
    """Notes an answer that came after an operator, a probe or a later attempt had decided. That decision stands."""
    if outcome.ending is not Ending.LOST:
        ledger_operations.add_event(
            tx, current, "late_answer", note=f"an earlier attempt ended as {outcome.state_of(sent)}"
        )
    if outcome.ending is not Ending.SUCCEEDED:
        return current
    if current.state is State.SUCCEEDED and outcome.answer and not (current.has_result or current.pruned):
        # The sender is about to be given this result.
        ledger_operations.put_payload(tx, current, Payload.RESULT, outcome.answer.raw)
        return ledger_operations.amend(tx, current, has_result=True)
    if current.state is State.NOT_APPLIED and current.checked is Verification.UNCHECKED:
        current = ledger_operations.amend(tx, current, checked=Verification.CONTRADICTED, accepted_by=None)
        holds.hold_for_unknown(tx, current)
        contradict(tx, current, "the server reported success after it was settled as not_applied")
    return current


def _record_outcome(tx: Transaction, current: Operation, state: State, outcome: Outcome) -> Operation:
    changes: dict[str, object] = {"detail": outcome.detail}
    if outcome.ending is Ending.NO_EFFECT:
        if state is not State.NOT_APPLIED:
            changes["detail"] = "no answer came" if state is State.UNKNOWN else None
    elif outcome.answer and outcome.ending is Ending.BECAME_TASK:
        ledger_operations.put_payload(tx, current, Payload.HANDLE, outcome.answer.raw)
        changes["task"] = outcome.task
    elif outcome.answer:
        store = ledger_operations.add_payload if current.revision == 0 else ledger_operations.put_payload
        store(tx, current, Payload.RESULT, outcome.answer.raw)
        # Whoever holds a task's handle can fetch its result unseen, so only `once` treats that as missed.
        heard = current.task is not None and current.heard and current.effect is not Effect.ONCE
        changes |= {"has_result": True, "expects": outcome.expects, "heard": heard}
    event = "became_task" if outcome.ending is Ending.BECAME_TASK else state
    return ledger_operations.move(tx, current, state, event, actor=None, note=outcome.detail, **changes)


def _release_earlier(tx: Transaction, undo: Operation, releaser: Releaser) -> None:
    for tool in filter(releaser.may_release, _tool_names(tx)):
        for row in tx.rows(_RELEASABLE, tool=tool, principal=undo.principal, server=undo.server, before=undo.sent_at):
            earlier, (run, named) = ledger_operations.from_row(row), row[-6:-4]
            arguments = ledger_operations.decode_payload(tx.keys, earlier, Payload.ARGUMENTS, *row[-4:-2])
            if earlier.id == undo.id or arguments is None:
                continue
            result = (
                ledger_operations.decode_payload(tx.keys, earlier, Payload.RESULT, row[-2], row[-1], tx)
                if earlier.has_result
                else None
            )
            if releaser.releases(earlier, run if named else None, arguments, result):
                tx.lock([earlier.content])
                release_by(tx, ledger_operations.reread(tx, earlier), undo)


def release_by(tx: Transaction, earlier: Operation, undo: Operation) -> None:
    if earlier.state in (State.SUCCEEDED, State.ERRORED):
        ledger_operations.move(tx, earlier, State.RELEASED, "released", actor=undo.principal, detail=f"by {undo.id}")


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
        finish(tx, ledger_operations.from_row(row), Outcome(Ending.NO_EFFECT, "the ledger did not confirm its claim"))


PROBE = "probe"
"""The actor in events that a probe causes."""


def contradict(tx: Transaction, operation: Operation, why: str) -> None:
    """Stops the writes of every run that relies on the operation."""
    ledger_operations.add_event(tx, operation, "contradicted", actor=PROBE, note=why)
    outbox.about_operation(tx, Topic.CONTRADICTED, operation, cause=why)
    for run in ledger_operations.runs_of(tx, operation):
        halt_for(tx, operation, run, why)


def halt_for(tx: Transaction, operation: Operation, run: str, why: str) -> None:
    advice = f"An operator must look, and run `onceward ops accept {operation.id}` or resume the run."
    note = f"For {operation.tool} ({operation.id}), {why}. {advice} {owners_in_words(operation.owners_by_role)}"
    stops.halt(tx, run, stops.CONTRADICTION + operation.id, None, note.strip())
    runs.add_event(tx, run, "contradicted", subject=operation.id, note=why)


def lift_halts(tx: Transaction, operation: Operation) -> None:
    for run in ledger_operations.runs_of(tx, operation) if operation.checked is Verification.CONTRADICTED else ():
        stops.lift(tx, run, stops.CONTRADICTION + operation.id)
