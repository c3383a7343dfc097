"""Keeps a call from being sent as it comes back from a question that the person did not say yes to."""

from gateway.core.refusals import Cause, Refusal
from gateway.ledger.check_context import CheckContext


def not_declined(call: CheckContext) -> Refusal | None:
    """What stood in the call's way may have gone while the question was open, as when a window ends."""
    return Refusal(Cause.DECLINED) if call.intent.declined else None
