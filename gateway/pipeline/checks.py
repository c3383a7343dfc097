"""The checks that a write must pass once the decision table has had its say, each a small function, in order."""

from msgspec import Struct

from gateway.config.checks import Tier
from gateway.config.rules import Rule
from gateway.core.call import Call, RunContext, not_allowed
from gateway.core.decide import Action, Decision, refuse
from gateway.core.identity import content_of
from gateway.core.operation import State
from gateway.core.refusals import Cause, Refusal
from gateway.db.sql import Locks, Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.rules import ApprovalNeed, need_of
from gateway.features.budgets import store as budget_store
from gateway.features.budgets.settings import Spent
from gateway.features.loops.rules import Loop, carries_on, loop_refusal
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Condition, Plan
from gateway.features.plans.store import Placement
from gateway.features.probes.rules import Preflight
from gateway.features.undo import store as undo_store
from gateway.ledger import matching, operations, runs, stops
from gateway.ledger.delivery import Waiter
from gateway.ledger.runs import Run
from gateway.protocol import jsonvalue

_NO_SIGHT = Preflight()


class ClaimRequest(Struct, frozen=True, gc=False):
    call: Call
    run_context: RunContext
    waiter: Waiter
    trace_id: str | None = None
    span_id: str | None = None
    arrived: int | None = None
    """From the verdict that said to wait."""
    hindrance: Refusal | None = None
    """Why it cannot be sent now. It can still be joined or replayed."""
    observing: bool = False
    loop: Loop | None = None
    """One that this call would carry past its limit."""
    ceiling: Tier | None = None
    reason: str | None = None
    sight: Preflight | None = None
    """From the look that the last verdict asked for."""
    checked_at: int | None = None
    """When a probe was asked about what stood in its way."""
    only: str | None = None
    """The held operation that it must turn out to be. Otherwise nothing is done."""

    @property
    def locks(self) -> Locks:
        return Locks(lambda: (*locks_of(self.call), *runs.locks_of(self.run_context)))


def locks_of(call: Call) -> list[bytes]:
    digests = [identity.digest for identity in matching.identities_of(call)]
    if call.rule.ignore:
        # A replica whose policy ignores other fields must still meet this call.
        digests.append(content_of(call.intent, Rule()))
    if not isinstance(call.addends, Refusal):
        digests += [addend.scope for addend in call.addends if addend.cap.per]
    return [call.content, *digests, *(name for alias in call.aliases for name in locks_of(alias))]


class CheckContext(Struct):
    tx: Transaction
    request: ClaimRequest
    call: Call
    """The request's, or the same with the arguments of the operation that it is."""
    run: Run
    matched: Decision
    held: Decision | None
    """What the guards say."""
    cost: Spent
    free: bool
    _plan: Plan | None = None
    _placement: Placement | None = None

    @property
    def plan(self) -> Plan | None:
        if self.run.plan and self._plan is None:
            self._plan = plan_store.of_run(self.tx, self.run)
        return self._plan

    @property
    def placement(self) -> Placement:
        self._placement = self._placement or plan_store.placement(self.tx, self.run, self.plan, self.call)
        return self._placement

    @property
    def start(self) -> tuple[Condition, ...]:
        """What must hold first, if this would be its run's first write."""
        return self.plan.start if self.plan and not (self.run.spent.writes or self.call.intent.undoes) else ()

    @property
    def sight(self) -> Preflight:
        return self.request.sight or _NO_SIGHT

    @property
    def need(self) -> ApprovalNeed | None:
        return need_of(self.call, self.sight, self.request.ceiling)


def admit(entrant: CheckContext) -> Decision:
    """The first check that objects decides."""
    action = entrant.matched.action
    objection: Decision | Refusal = entrant.matched
    for check in (_UNDO_CHECKS if entrant.call.intent.undoes else _CHECKS).get(action, ()):
        if found := check(entrant):
            objection = found
            break
    decision = Decision(Action.REFUSE, refusal=objection) if isinstance(objection, Refusal) else objection
    loop = entrant.request.loop
    if loop and not entrant.free and _goes_round(loop, decision):
        return Decision(Action.REFUSE, refusal=loop_refusal(loop))
    return decision


def _stopped(it: CheckContext) -> Refusal | None:
    stop = stops.over_write(it.tx, it.run, it.call.intent.upstream)
    return stop.refusal if stop else None


def _called_off(it: CheckContext) -> Refusal | None:
    """An undo goes on in a run that is stopped, but not past the switch, nor once its order has gone."""
    order = undo_store.get(it.tx, it.call.intent.undoes or "")
    if order is None or order.status is not undo_store.UndoStatus.TO_SEND:
        return Refusal(Cause.STOPPED, detail="This compensation has been called off.")
    stop = stops.over_write(it.tx, None, it.call.intent.upstream)
    return stop.refusal if stop else None


def _over_budget(it: CheckContext) -> Refusal | None:
    run = budget_store.as_if_sent(it.tx, it.run) if it.call.intent.shadow else it.run
    return budget_store.over_budget(it.tx, run, it.request.run_context, it.cost)


def _held_back(it: CheckContext) -> Decision | None:
    return it.held


def _not_allowed(it: CheckContext) -> Refusal | None:
    return not_allowed(it.call.rule, it.call.intent)


def _off_plan(it: CheckContext) -> Refusal | None:
    return it.placement.refusal


def _fenced(it: CheckContext) -> Decision | None:
    earlier = operations.fenced(it.tx, it.run.id, it.call.content, it.placement.step) if it.run.fenced else None
    return refuse(Cause.RELEASED if earlier.state is State.RELEASED else Cause.FENCED, earlier) if earlier else None


def _over_sums(it: CheckContext) -> Refusal | None:
    addends = it.call.addends
    return (
        addends
        if isinstance(addends, Refusal)
        else budget_store.over_sums(it.tx, it.run, it.request.run_context, addends)
    )


def _wrong_state(it: CheckContext) -> Decision | Refusal | None:
    sight = it.sight
    # In the meantime, the call may have turned out to be a held one, with other arguments.
    unseen = sight.of is None or not jsonvalue.same(sight.of.arguments, it.call.intent.arguments)
    if unseen and (it.call.rule.before or it.call.rule.expect or it.start):
        return Decision(Action.LOOK, it.matched.operation)
    return sight.refusal


def _unapproved(it: CheckContext) -> Decision | None:
    need, held = it.need, it.matched.operation
    if need is None or it.call.intent.shadow:
        return None
    request = held and approval_store.latest(it.tx, held)
    approved = (
        request and request.status is approval_store.ApprovalStatus.APPROVED and request.stands_for(need, it.tx.now)
    )
    return None if approved else Decision(Action.HOLD, held)


def _barred(it: CheckContext) -> Refusal | None:
    return plan_store.BARRED if it.plan and it.plan.bars(it.call.intent.upstream, it.call.intent.tool) else None


def _approval_lapsed(it: CheckContext) -> Refusal | None:
    """It may be this send that makes the effect."""
    earlier = it.matched.operation
    request = approval_store.latest(it.tx, earlier) if earlier else None
    if request is None or request.status is not approval_store.ApprovalStatus.USED or it.tx.now < request.expires_at:
        return None
    if it.matched.action is Action.RESEND:
        return Refusal(Cause.REPLY_LOST, earlier)
    return Refusal(Cause.DENIED, earlier, " to go on, because its approval has expired")


_CHECKS = {
    Action.SEND: (
        _stopped,
        _over_budget,
        _held_back,
        _not_allowed,
        _off_plan,
        _fenced,
        _over_sums,
        _wrong_state,
        _unapproved,
    ),
    Action.RESEND: (_stopped, _over_budget, _held_back, _not_allowed, _barred, _approval_lapsed),
    Action.CONTINUE: (_stopped, _barred, _approval_lapsed),
}
# A run that has spent its budget must still be undone.
_UNDO_CHECKS = {
    Action.SEND: (_called_off, _held_back, _not_allowed, _over_sums, _wrong_state, _unapproved),
    Action.RESEND: (_called_off, _held_back, _not_allowed),
}


def _goes_round(loop: Loop, decision: Decision) -> bool:
    """A loop never withholds news: an outcome that was missed, or that what was refused can now be sent."""
    if decision.refusal:
        return carries_on(loop, decision.refusal) and (decision.operation is None or decision.operation.heard)
    if decision.action is Action.REPLAY:
        return decision.repeat and loop.identical and not loop.of_refusals
    return decision.action in (Action.SEND, Action.RESEND, Action.LOOK, Action.HOLD) and not loop.of_refusals
