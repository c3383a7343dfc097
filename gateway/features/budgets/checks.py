"""Refuses a call that would pass a budget of its run or its principal, or a cap on a total."""

from gateway.core.refusals import Cause, Refusal
from gateway.features.budgets import rules as budget_rules
from gateway.features.budgets import store as budget_store
from gateway.ledger import meters
from gateway.ledger.check_context import CheckContext


def within_budget(call: CheckContext) -> Refusal | None:
    run = budget_store.as_if_sent(call.tx, call.run) if call.intent.shadow else call.run
    found = budget_store.shortfall(call.tx, run, call.run_context.allowance, call.cost)
    return Refusal(Cause.BUDGET, detail=found[1], limit=found[0]) if found else None


def within_sums(call: CheckContext) -> Refusal | None:
    addends = budget_rules.addends(call.intent, call.rule)
    if isinstance(addends, Refusal):
        return addends
    for addend in addends:
        scope = addend.scope_in(call.run.id)
        call.tx.lock([scope])
        if refusal := addend.refusal(meters.total(call.tx, scope)):
            return refusal
    return None
