"""What an operator can decide about an operation."""

from gateway.config.checks import UndoKind
from gateway.core.identity import digest
from gateway.core.operation import MOVES, Operation, State, Verification
from gateway.db.database import WrongState
from gateway.db.sql import Transaction
from gateway.features.undo import store as undo_store
from gateway.features.undo.store import UndoStatus
from gateway.ledger import finish, holds, operations

_RESOLVABLE = (State.UNKNOWN, State.ERRORED, State.AWAITING_INPUT)
_ACCEPTABLE = (State.SUCCEEDED, State.NOT_APPLIED, State.DENIED, State.RELEASED)


def revision_of(operation: Operation) -> str:
    """Changes with each state, attempt and check. An operation that is sent again keeps its id."""
    return digest(operation.revision, operation.checked.value, operation.landed_late)[:6].hex()


def require_revision(tx: Transaction, operation: Operation, seen: str) -> None:
    """Locks the operation, so that it stays as it was seen until the decision is made. Raises WrongState."""
    current = operations.reread(tx, operation)
    if revision_of(current) != seen:
        raise WrongState(
            f"{current.id} has changed since you looked at it, and is now {current.state}: look again before you decide"
        )


def resolve(tx: Transaction, operation: Operation, *, applied: bool, actor: str, note: str | None) -> Operation:
    """Raises WrongState."""
    current = operations.reread(tx, operation)
    state = State.SUCCEEDED if applied else State.NOT_APPLIED
    if current.landed_late and not applied:
        finish.lift_halts(tx, current)
        holds.lift(tx, current)
        operations.add_event(tx, current, "resolved", actor=actor, note=note)
        return operations.amend(tx, current, accepted_by=actor)
    if current.state is state and current.owner is None:
        return current
    refuted = current.state is State.SUCCEEDED and current.checked is Verification.CONTRADICTED and not applied
    if current.state not in _RESOLVABLE and not (refuted or current.landed_late):
        raise WrongState(_why_not(current, f"only one that is {', '.join(_RESOLVABLE)} can be resolved"))
    finish.lift_halts(tx, current)
    # Whatever answer is stored is an error or a question, and is not the result of the effect.
    changes = {"owner": None, "has_result": False, "due_at": None, "gate": False}
    accepted_by = actor if applied or refuted else None
    return operations.move(tx, current, state, "resolved", actor=actor, note=note, accepted_by=accepted_by, **changes)


def release(tx: Transaction, operation: Operation, *, actor: str, note: str | None) -> Operation:
    """Raises WrongState."""
    current = operations.reread(tx, operation)
    if current.state is State.RELEASED:
        return current
    if State.RELEASED not in MOVES[current.state]:
        raise WrongState(_why_not(current, "only one that succeeded or errored can be released"))
    finish.lift_halts(tx, current)
    if (order := undo_store.get(tx, current.id)) and order.status is not UndoStatus.DONE:
        undo_store.close(tx, order, actor)
    return operations.move(tx, current, State.RELEASED, "released", actor=actor, note=note, accepted_by=actor)


def accept(tx: Transaction, operation: Operation, *, actor: str, note: str | None, by_hand: bool = False) -> Operation:
    """Answers for a write that no probe has confirmed, or for what its compensation leaves. Raises WrongState."""
    current = operations.reread(tx, operation)
    order = undo_store.get(tx, current.id)
    if order and order.status is not UndoStatus.DONE:
        if order.status is UndoStatus.TO_SEND and not by_hand:
            raise WrongState(
                f"the act that compensates {current.id} has not been done: {order.detail or 'it is under way'} "
                "(if you have done it yourself, say by_hand, or --by-hand)"
            )
        undo_store.close(tx, order, actor)
        if order.kind is UndoKind.REVERSE and current.state is State.SUCCEEDED:
            current = operations.move(tx, current, State.RELEASED, "released", actor=actor, detail="undone by hand")
    elif current.landed_late:
        raise WrongState(f"the server reported success for {current.id} after it was settled: resolve it instead")
    elif current.accepted_by:
        return current
    elif current.state not in _ACCEPTABLE:
        raise WrongState(_why_not(current, f"only one that is {', '.join(_ACCEPTABLE)} can be accepted"))
    finish.lift_halts(tx, current)
    operations.add_event(tx, current, "accepted", actor=actor, note=note)
    return operations.amend(tx, current, accepted_by=actor, gate=False, due_at=None)


def _why_not(operation: Operation, rule: str) -> str:
    advice = {
        State.HELD: " Approve or deny it.",
        State.SENT: " Wait for its answer.",
        State.UNKNOWN: " Resolve it instead.",
        State.ERRORED: " Resolve it instead.",
        State.SUCCEEDED: " To let the same call be sent again, release it.",
    }
    return f"{operation.id} is in state {operation.state}, and {rule}.{advice.get(operation.state, '')}"
