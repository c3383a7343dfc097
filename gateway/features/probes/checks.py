"""Lets a write go only once the upstream's state has been read, and is what the rule and the plan require."""

from gateway.core.decide import Action, Decision
from gateway.core.refusals import Refusal
from gateway.features.plans.checks import start_conditions
from gateway.ledger.check_context import CheckContext
from gateway.protocol import jsonvalue


def state_is_right(call: CheckContext) -> Decision | Refusal | None:
    preflight = call.preflight
    # Since the preflight, the call may have turned out to be a held one, with other arguments.
    unread = preflight.of is None or not jsonvalue.same(preflight.of.arguments, call.intent.arguments)
    compares = call.rule.comparisons and not call.intent.shadow
    if unread and (call.rule.before or call.rule.expect or compares or start_conditions(call)):
        return Decision(Action.PREFLIGHT, call.decision.operation)
    return preflight.refusal
