"""The transactions that carry out an operator's decisions. Each first asks `actions.py` whether it is allowed."""

from typing import TypeVar

from sqlalchemy import bindparam, exists, select

from gateway.core.identity import digest
from gateway.core.operation import UNSENT, Operation, State
from gateway.db.database import WrongState
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.reviews import undos
from gateway.features.approvals import store as approval_store
from gateway.features.probes import finding_store
from gateway.features.undo import store as undo_store
from gateway.features.undo.store import UndoStatus
from gateway.ledger import operations, outcomes, runs, stops
from gateway.ledger.runs import Run
from gateway.operator import actions
from gateway.operator.actions import ApprovalFacts, OperationFacts, OperatorAction, RunFacts

_Facts = TypeVar("_Facts")

_ORDERS_WITH_AN_UNDO = Statement(
    select(undos.c.operation)
    .where(undos.c.run == bindparam("run"), undos.c.status == UndoStatus.TO_SEND.value)
    .where(exists().where(operations_table.c.undoes == undos.c.operation))
    .order_by(undos.c.position.desc(), undos.c.operation.desc())
)


class Forbidden(Exception):
    """This person may not take the action. The text says who may."""


def require_allowed(action: OperatorAction[_Facts], facts: _Facts) -> None:
    if why := action.why_not_now(facts):
        raise WrongState(why)


def _require_decidable(action: OperatorAction[OperationFacts], facts: OperationFacts) -> None:
    if why := action.why_not_now(facts):
        raise WrongState(f"{why.removesuffix('.')}. {actions.ways_on(facts)}")


def revision_of(operation: Operation) -> str:
    """Changes with each state, attempt and verification, while the operation's id stays the same."""
    return digest(operation.revision, operation.checked.value, operation.landed_late)[:6].hex()


def require_revision(tx: Transaction, operation: Operation, seen: str) -> None:
    """Locks the operation, so that it stays as the operator saw it until the decision is made. Raises WrongState."""
    current = operations.reread(tx, operation)
    if revision_of(current) != seen:
        raise WrongState(
            f"{current.id} has changed since you looked at it, and is now {current.state}: look again before you decide"
        )


def facts_of(tx: Transaction, operation: Operation, *, can_be_probed: bool = False) -> OperationFacts:
    order = undo_store.get(tx, operation.id)
    open_order = order if order and order.status is not UndoStatus.DONE else None
    undo, finding = undo_store.undo_operation_for(tx, operation.id), finding_store.of_operation(tx, operation)
    return OperationFacts(operation, open_order, undo, can_be_probed, finding.effect_is_there)


def resolve(tx: Transaction, operation: Operation, *, applied: bool, actor: str, note: str | None) -> Operation:
    """Records whether the operation took effect. Raises WrongState."""
    current = operations.reread(tx, operation)
    action, facts = actions.RESOLVE_APPLIED if applied else actions.RESOLVE_NOT_APPLIED, facts_of(tx, current)
    if action.is_needless(facts):
        return current
    _require_decidable(action, facts)
    outcomes.lift_halts(tx, current)
    if current.landed_late and not applied:
        operations.lift_holds(tx, current)
        operations.add_event(tx, current, "resolved", actor=actor, note=note)
        return operations.amend(tx, current, accepted_by=actor)
    state = State.SUCCEEDED if applied else State.NOT_APPLIED
    # Whatever answer is stored is an error or a question, and is not the result of the effect.
    changes = {"owner": None, "has_result": False, "due_at": None, "gate": False}
    accepted_by = actor if applied or current.state is State.SUCCEEDED else None
    return operations.move(tx, current, state, "resolved", actor=actor, note=note, accepted_by=accepted_by, **changes)


def release(tx: Transaction, operation: Operation, *, actor: str, note: str | None) -> Operation:
    """Lets the operation's content be sent again. Raises WrongState."""
    current = operations.reread(tx, operation)
    if actions.RELEASE.is_needless(facts := facts_of(tx, current)):
        return current
    _require_decidable(actions.RELEASE, facts)
    outcomes.lift_halts(tx, current)
    if facts.open_order:
        undo_store.close(tx, facts.open_order, actor)
    return operations.move(tx, current, State.RELEASED, "released", actor=actor, note=note, accepted_by=actor)


def accept(tx: Transaction, operation: Operation, *, actor: str, note: str | None, by_hand: bool = False) -> Operation:
    """Takes responsibility for an unconfirmed write, or for what its compensation leaves. Raises WrongState."""
    current = operations.reread(tx, operation)
    if actions.ACCEPT.is_needless(facts := facts_of(tx, current)):
        return current
    _require_decidable(actions.ACCEPT_BY_HAND if by_hand else actions.ACCEPT, facts)
    if facts.open_order:
        undo_store.close(tx, facts.open_order, actor)
    if actions.ACCEPT.frees_a_write(facts):
        current = operations.move(tx, current, State.RELEASED, "released", actor=actor, detail="undone by hand")
    outcomes.lift_halts(tx, current)
    operations.add_event(tx, current, "accepted", actor=actor, note=note)
    return operations.amend(tx, current, accepted_by=actor, gate=False, due_at=None)


def decide_approval(
    tx: Transaction, operation: Operation, actor: str, digest: str | None, note: str | None, *, approve: bool
) -> None:
    """Approves or denies a held operation. `digest` is that of the evidence seen. Raises WrongState or Forbidden."""
    held = operations.reread(tx, operation)
    if (request := approval_store.latest(tx, held)) is None:
        raise WrongState(f"{held.id} never needed an approval")
    action, facts = actions.APPROVE if approve else actions.DENY, ApprovalFacts(held, request, actor, tx.now)
    if why := action.why_forbidden(facts):
        raise Forbidden(why)
    if digest != request.digest and (approve or digest is not None):
        raise WrongState("this is not the digest of the present evidence (look at it again, since it may have changed)")
    if not action.is_needless(facts):
        require_allowed(action, facts)
        approval_store.record_decision(tx, held, request, actor, note, approve=approve)


def unsettled_undo(tx: Transaction, run: Run) -> Operation | None:
    """An undo that has gone out for the run, and is not yet known to have worked."""
    latest = (undo_store.undo_operation_for(tx, write) for (write,) in tx.rows(_ORDERS_WITH_AN_UNDO, run=run.id))
    return next((undo for undo in latest if undo and undo.state not in (State.NOT_APPLIED, *UNSENT)), None)


def facts_of_run(tx: Transaction, run: Run) -> RunFacts:
    return RunFacts({stop.cause for stop in runs.stops_of(tx, run) if stop.scope == run.id}, unsettled_undo(tx, run))


def resume_run(tx: Transaction, run: Run, actor: str, note: str | None) -> None:
    """Lifts the run's stops, and calls off the undos that have not gone out. Raises WrongState.

    A run with no stop of its own is left as it is, since its certificate lists each resume as a person's choice.
    """
    tx.lock([run.lock])
    unsent = (order.operation for order in undo_store.of_run(tx, run.id) if order.status is UndoStatus.TO_SEND)
    tx.lock([operations.require(tx, write).content for write in unsent])
    if actions.RESUME_RUN.is_needless(facts := facts_of_run(tx, run)):
        return
    require_allowed(actions.RESUME_RUN, facts)
    undo_store.call_off(tx, run, actor)
    stops.resume_run(tx, run, actor, note)


def switch_causes(tx: Transaction, upstream: str | None) -> set[str]:
    """The causes of the stops on one upstream's writes, or with None on all writes."""
    return {stop.cause for stop in stops.switches(tx) if stop.upstream == upstream}
