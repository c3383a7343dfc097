"""A repeat of a write that has a probe: the stored answer is given only if the effect has not been seen to go."""

from gateway.ledger import checks, records
from gateway.ledger.sql import Transaction
from gateway.operations.calls import Call
from gateway.operations.decision import Action, Decision
from gateway.operations.findings import Answer
from gateway.operations.refusals import Cause, Refusal
from gateway.operations.states import Check, Operation, State
from gateway.times import SECOND

_WORTH_WAITING = 5 * SECOND


def repeated(call: Call, decision: Decision) -> Operation | None:
    """The successful write whose answer this caller has had already, if a probe can say whether it still stands."""
    earlier = decision.operation
    if not (call.rule.verify and decision.repeat and earlier and earlier.heard and earlier.state is State.SUCCEEDED):
        return None
    return earlier if earlier.tool == call.intent.tool and earlier.checked is not Check.CONTRADICTED else None


def after_probe(tx: Transaction, call: Call, decision: Decision, since: int) -> Decision | None:
    """What the call gets, given the probe's answer from `since` or later. None: it is a new write."""
    earlier, verify = repeated(call, decision), call.rule.verify
    look = checks.latest_verify(tx, earlier) if earlier else None
    if not (earlier and verify and look) or look.last_at < since:
        return decision
    seen_before = earlier.checked is Check.CONFIRMED
    # A key or step names one action for good, even if the state has since moved on.
    named = not call.inferred or call.business is not None or earlier.key is not None or earlier.step is not None
    if look.answer == Answer.ABSENT and seen_before and not named:
        # Until `absent_after` has passed, the probe may only have reached a copy that lags.
        remaining = earlier.changed_at + (verify.absent_after or 0) - since
        if remaining <= 0:
            records.move(tx, earlier, State.RELEASED, "released", actor=checks.PROBE, detail="its effect has gone")
            return None
        if remaining <= _WORTH_WAITING:
            return Decision(Action.CHECK_LATER, earlier, Refusal(Cause.EFFECT_NOT_SEEN, earlier))
    if look.answer == Answer.ABSENT:
        return Decision(Action.REFUSE, earlier, Refusal(Cause.EFFECT_GONE if named else Cause.EFFECT_NOT_SEEN, earlier))
    if look.answer == Answer.NEITHER and seen_before and call.inferred:
        return Decision(Action.REFUSE, earlier, Refusal(Cause.EFFECT_GONE, earlier))
    return decision
