"""The checks that a call must pass, in order. The first that objects decides.

A check reads the ledger and never writes to it. It is a function of a CheckContext, and lives with its feature.
"""

from collections.abc import Callable
from typing import NamedTuple

from gateway.core.decide import Action, Decision
from gateway.core.identity import not_allowed
from gateway.core.refusals import Refusal
from gateway.features.approvals import checks as approvals
from gateway.features.budgets import checks as budgets
from gateway.features.elicitation import checks as elicitation
from gateway.features.loops import rules as loops
from gateway.features.plans import checks as plans
from gateway.features.probes import checks as probes
from gateway.features.undo import checks as undo
from gateway.ledger import runs
from gateway.ledger.check_context import CallKind, CheckContext

READ, NEW, RESEND, LEG, UNDO, UNDO_RESEND, DUPLICATE = CallKind


class Check(NamedTuple):
    objection: Callable[[CheckContext], Refusal | Decision | None]
    kinds: set[CallKind]
    """The kinds of call that it is for."""
    applies: Callable[[CheckContext], object] | None = None
    """Spares a call that has nothing to do with the feature."""


def _not_stopped(call: CheckContext) -> Refusal | None:
    reads = call.kind is READ
    stop = (
        runs.stop_on_reads(call.tx, call.run) if reads else runs.stop_on_writes(call.tx, call.run, call.intent.upstream)
    )
    return stop.refusal if stop else None


def _not_held_back(call: CheckContext) -> Decision | None:
    return call.held_back


def _allowed(call: CheckContext) -> Refusal | None:
    return not_allowed(call.rule, call.intent)


def _reads_first(call: CheckContext) -> object:
    return call.rule.before or call.rule.expect or call.rule.verify or call.rule.learn or call.run.plan


# An undo goes on in a run that is stopped, or has spent its budget.
CHECKS = (
    Check(_not_stopped, {READ, NEW, RESEND, LEG}),
    Check(undo.still_ordered, {UNDO, UNDO_RESEND}),
    Check(undo.effect_is_staying, {DUPLICATE}),
    Check(budgets.within_budget, {READ, NEW, RESEND}, lambda call: call.has_limits),
    Check(_not_held_back, {NEW, RESEND, UNDO, UNDO_RESEND}),
    Check(_allowed, {NEW, RESEND, UNDO, UNDO_RESEND}),
    Check(plans.fits_a_step, {NEW}, lambda call: call.run.plan),
    Check(plans.tool_allowed, {RESEND, LEG}, lambda call: call.run.plan),
    Check(plans.not_certified, {NEW}, lambda call: call.run.fenced),
    Check(budgets.within_sums, {NEW, UNDO}, lambda call: call.rule.sums),
    Check(probes.state_is_right, {NEW, UNDO}, _reads_first),
    Check(approvals.approved, {NEW, UNDO}, lambda call: call.rule.approval or call.ceiling),
    Check(approvals.approval_still_valid, {RESEND, LEG}),
    Check(elicitation.not_declined, {NEW, RESEND}, lambda call: call.intent.declined),
)


def run_checks(call: CheckContext) -> Decision:
    """The table's decision, unless a check objects, or the call would carry a loop past its limit."""
    decision = call.decision
    for objection, kinds, applies in CHECKS:
        if call.kind in kinds and (applies is None or applies(call)) and (found := objection(call)):
            decision = Decision(Action.REFUSE, refusal=found) if isinstance(found, Refusal) else found
            break
    if call.loop and not call.free and loops.continues_loop(call.loop, decision):
        return Decision(Action.REFUSE, refusal=loops.loop_refusal(call.loop))
    return decision
