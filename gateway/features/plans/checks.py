"""Holds a write against its run's plan, and against the run's certificate once it has one."""

from gateway.core.decide import Decision, refuse
from gateway.core.operation import State
from gateway.core.refusals import Cause, Refusal
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Condition
from gateway.features.plans.store import Placement
from gateway.ledger import operations
from gateway.ledger.check_context import CheckContext


def fits_a_step(call: CheckContext) -> Refusal | None:
    return placement(call).refusal


def tool_allowed(call: CheckContext) -> Refusal | None:
    plan = plan_store.of_run(call.tx, call.run)
    return plan_store.BARRED if plan and plan.forbids(call.intent.upstream, call.intent.tool) else None


def not_certified(call: CheckContext) -> Decision | None:
    """A certificate says which of the run's writes must not be resumed."""
    earlier = operations.fenced(call.tx, call.run.id, call.content, placement(call).step)
    return refuse(Cause.RELEASED if earlier.state is State.RELEASED else Cause.FENCED, earlier) if earlier else None


def placement(call: CheckContext) -> Placement:
    return plan_store.placement(call.tx, call.run, plan_store.of_run(call.tx, call.run), call)


def start_conditions(call: CheckContext) -> tuple[Condition, ...]:
    """What must hold first, if this would be its run's first write."""
    plan = plan_store.of_run(call.tx, call.run)
    return plan.start if plan and not (call.run.spent.writes or call.intent.undoes) else ()
