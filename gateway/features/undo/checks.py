"""Keeps an undo from being sent once it is called off, and a run from relying on a write that is being undone."""

from gateway.core.operation import State
from gateway.core.refusals import Cause, Refusal
from gateway.features.undo import store as undo_store
from gateway.ledger import operations, runs
from gateway.ledger.check_context import CheckContext


def still_ordered(call: CheckContext) -> Refusal | None:
    """A stop of the run does not hold an undo, but a stop of all writes does."""
    order = undo_store.get(call.tx, call.intent.undoes or "")
    if order is None or order.status is not undo_store.UndoStatus.TO_SEND:
        return Refusal(Cause.STOPPED, detail="This compensation has been called off.")
    stop = runs.stop_on_writes(call.tx, None, call.intent.upstream)
    return stop.refusal if stop else None


def effect_is_staying(call: CheckContext) -> Refusal | None:
    done, run = call.decision.operation, call.run.id
    if done is None or done.state is not State.SUCCEEDED or done.run == run:
        return None
    going = undo_store.is_being_reversed(call.tx, done) and not operations.is_in_run(call.tx, run, done)
    return Refusal(Cause.BEING_UNDONE) if going else None
