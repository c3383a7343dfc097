"""Holds a write until a person has approved it."""

from gateway.core.decide import Action, Decision
from gateway.core.refusals import Cause, Refusal
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.rules import ApprovalNeed, need_of
from gateway.features.approvals.store import ApprovalStatus
from gateway.ledger.check_context import CallKind, CheckContext


def approved(call: CheckContext) -> Decision | None:
    need, held = need_for(call), call.decision.operation
    if need is None or call.intent.shadow:
        return None
    request = held and approval_store.latest(call.tx, held)
    if request and request.status is ApprovalStatus.APPROVED and request.stands_for(need, call.tx.now):
        return None
    return Decision(Action.HOLD, held)


def approval_still_valid(call: CheckContext) -> Refusal | None:
    """A resend or a further leg may be the send that makes the effect, so it needs an approval that has not expired."""
    earlier = call.decision.own
    request = approval_store.latest(call.tx, earlier)
    if request is None or request.status is not ApprovalStatus.USED or call.tx.now < request.expires_at:
        return None
    if call.kind is CallKind.RESEND:
        return Refusal(Cause.REPLY_LOST, earlier)
    return Refusal(Cause.DENIED, earlier, " to go on, because its approval has expired")


def why_needed(call: CheckContext, verb: str) -> str | None:
    need = need_for(call)
    return f"it {verb} approval, because {need.why}" if need else None


def need_for(call: CheckContext) -> ApprovalNeed | None:
    return need_of(call.intent, call.rule, call.preflight, call.ceiling)
