"""The one transaction that matches a write, admits it, and claims it for sending."""

from msgspec import Struct
from msgspec.structs import replace

from gateway.budgets.limits import Spent
from gateway.budgets.visits import Visit
from gateway.ledger import (
    checks,
    compensations,
    heirs,
    intake,
    matching,
    members,
    payloads,
    records,
    reverts,
    runs,
    spending,
    steady_clock,
    stops,
    usages,
    waiters,
)
from gateway.ledger.admission import Claim, Entrant, admit, locks_of
from gateway.ledger.payloads import Payload
from gateway.ledger.runs import Run
from gateway.ledger.sql import Transaction
from gateway.operations.calls import Call, recast
from gateway.operations.decision import Action, Decision, Known, guard, refuse, unprotected
from gateway.operations.refusals import CONFLICTS, ORDERED, Cause, Refusal
from gateway.operations.states import Check, Operation, State
from gateway.policy.plans import Condition
from gateway.policy.rules import Effect
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject

_HALTS = (Cause.STOPPED.reason, Cause.BUDGET.reason)
_FOR_ANOTHER = (Cause.HELD_BACK, Cause.HELD_BACK_CHECKING, Cause.TURNED_OUT_APPLIED)
_EVENTS = {Action.JOIN: "joined", Action.REPLAY: "replayed", Action.REFUSE: "refused"}


class Verdict(Struct, frozen=True, gc=False):
    decision: Decision
    run: str
    arrived: int
    call: Call
    """As it was decided: in shadow if its run is, and with the arguments of the operation that it is."""
    awaited: Operation | None = None
    """The operation that the caller is now a waiter of. The caller must `leave` it, or report it `delivered`."""
    result: JsonObject | None = None
    arguments: JsonObject | None = None
    """The earlier operation's, where a refusal speaks of them."""
    seen: JsonObject | None = None
    """What a probe saw, where that is all there is to give."""
    start: tuple[Condition, ...] = ()
    would: str | None = None
    """What enforcing would have done, in place of sending."""
    warning: str | None = None
    free: bool = False
    """It is a further leg, or a retry that the gateway invited."""
    at: int = 0
    """When a pause was decided."""


def claim(tx: Transaction, request: Claim) -> Verdict:
    tx.lock(request.locks)
    visit, run = request.visit, runs.enter(tx, request.visit)
    call, known, matched = _match(tx, request, run)
    held = None if known.unheld else _guards(tx, call, run, matched)
    if pause := _pause(tx, request, run, held or matched):
        return Verdict(pause, run.name, known.arrived, call, at=tx.now)

    run = run if visit.counted else usages.catch_up(tx, run, visit)
    free = _is_free(tx, matched, visit)
    cost = spending.cost_of(tx, run, visit, free=free, writes=int(matched.action is Action.SEND))
    entrant = Entrant(tx, request, call, run, matched, held, cost, free)
    admitted = admit(entrant)
    decision, would = _in_effect(entrant, admitted)
    halted = decision.refusal is not None and decision.refusal.cause.reason in _HALTS
    spent = Spent() if halted else replace(cost, writes=int(decision.action is Action.SEND and not call.intent.shadow))
    start = entrant.start
    entrant.run = spending.spend(tx, run, visit, spent)

    verdict = _carry_out(entrant, known, decision)
    if would and admitted.operation and verdict.awaited and admitted.operation.id != verdict.awaited.id:
        heirs.add(tx, admitted.operation, verdict.awaited, call.bindable)
    warning = None if halted else spending.warning(tx, entrant.run, visit.allowance)
    plain = not (warning or free or would or start)
    return verdict if plain else replace(verdict, warning=warning, free=free, would=would, start=start)


def _in_effect(it: Entrant, admitted: Decision) -> tuple[Decision, str | None]:
    """What is really done, and what enforcing would have done where that is overlooked."""
    request = it.request
    on_its_way = admitted.sends or admitted.action in (Action.LOOK, Action.HOLD, Action.WAIT)
    if request.hindrance and (on_its_way or request.observing):
        return Decision(Action.REFUSE, refusal=request.hindrance), None
    if not _is_overlooked(it, admitted):
        return admitted, None
    held = it.matched.operation if it.matched.action is Action.SEND else None
    return Decision(Action.SEND, held), _overlook(it.tx, admitted)


def _match(tx: Transaction, request: Claim, run: Run) -> tuple[Call, Known, Decision]:
    call: Call | Refusal = request.call
    if run.shadow and not (request.call.intent.shadow or request.call.intent.undoes):
        call = recast(request.call, replace(request.call.intent, shadow=True))
    if isinstance(call, Refusal):
        return request.call, Known(tx.now, tx.now), Decision(Action.REFUSE, refusal=call)
    tx.lock(locks_of(call) if call.intent.shadow else ())
    call, known, matched = _find(tx, request, call, run)
    done = matched.operation if matched.operation and matched.operation.state is State.SUCCEEDED else None
    # A run must not come to rely on an effect that is about to go.
    if done and done.run != run.id and compensations.is_being_reversed(tx, done) and not members.has(tx, run.id, done):
        return call, known, refuse(Cause.BEING_UNDONE)
    if not (matched.sends and matched.operation):
        return call, known, matched
    if matched.action is Action.RESEND:
        # A forwarded key must not outlast `within`, even if what looked like a step of the clock was a pause.
        latest = tx.now + steady_clock.uncounted_since(tx, matched.operation.first_sent_at)
        if objection := unprotected(call, matched, latest):
            return call, known, objection
    # What goes out is what was approved, or first sent. A retry may differ in the fields that are ignored.
    arguments = payloads.get(tx, matched.operation, Payload.ARGUMENTS)
    if arguments is None:
        return (
            call,
            known,
            refuse(Cause.DENIED, detail=f" again: the arguments of {matched.operation.id} cannot be read"),
        )
    if jsonvalue.same(arguments, call.intent.arguments):
        return call, known, matched
    original = recast(call, replace(call.intent, arguments=arguments))
    if isinstance(original, Refusal):
        return call, known, Decision(Action.REFUSE, refusal=original)
    if objection := unprotected(original, matched, tx.now):
        return call, known, objection
    return replace(call, intent=original.intent, rule=original.rule, addends=original.addends), known, matched


def _find(tx: Transaction, request: Claim, call: Call, run: Run) -> tuple[Call, Known, Decision]:
    found, known, matched = matching.find(tx, call, run.id, request.arrived)
    if request.checked_at is None:
        return found, known, matched
    probed = reverts.after_probe(tx, found, matched, request.checked_at)
    return (found, known, probed) if probed else matching.find(tx, call, run.id, request.arrived)


def _guards(tx: Transaction, call: Call, run: Run, matched: Decision) -> Decision | None:
    """Under its forwarded key, an operation cannot repeat another. Two in doubt would hold each other for good."""
    earlier = matched.operation
    harmless = matched.action is Action.RESEND and earlier is not None and earlier.effect is Effect.IDEMPOTENT
    return guard(call, matching.holding(tx, call, run.id)) if matched.action is Action.SEND or harmless else None


def _pause(tx: Transaction, request: Claim, run: Run, decision: Decision) -> Decision | None:
    """What must happen before the call can be decided. Nothing has been changed yet."""
    if request.only and not (
        decision.action is Action.SEND and decision.operation and decision.operation.id == request.only
    ):
        return refuse(Cause.DENIED, detail=", because another operation has taken its place")
    if decision.action is Action.WAIT and decision.refusal and (request.observing or request.hindrance):
        return None
    if decision.action in (Action.WAIT, Action.CHECK_LATER):
        return decision
    doubt = decision.refusal.operation if decision.refusal else None
    if request.observing:
        return None
    if not (doubt and doubt.state is State.UNKNOWN and _can_be_asked(doubt, request.call)):
        doubt = reverts.repeated(request.call, decision)
    if doubt and request.checked_at is None:
        return Decision(Action.CHECK, doubt)
    waits = decision.action is Action.SEND and run.gated and not request.call.intent.undoes
    earlier = matching.gating(tx, run.id) if waits else None
    return Decision(Action.WAIT, refusal=Refusal(Cause.CHECK_PENDING, earlier)) if earlier else None


def _can_be_asked(doubt: Operation, call: Call) -> bool:
    """Its rule may have gained a probe since it was sent."""
    return doubt.probed or (call.rule.verify is not None and doubt.tool == call.intent.tool)


def _is_overlooked(it: Entrant, decision: Decision) -> bool:
    if not it.request.observing or decision.sends or decision.action is Action.LOOK or it.run.shadow:
        return False
    stop = stops.over_write(it.tx, it.run, it.call.intent.upstream)
    return stop is None or stop.refusal.cause not in ORDERED


def _overlook(tx: Transaction, decision: Decision) -> str:
    """Notes what the call would have got. It would have heard that outcome, so the next one is judged as if it had."""
    if earlier := decision.operation or (decision.refusal.operation if decision.refusal else None):
        tx.lock([earlier.content])
        records.add_event(tx, earlier, "observed", note=decision.in_a_word)
        if _tells_outcome(decision):
            waiters.heard(tx, earlier)
    return decision.in_a_word


def _tells_outcome(decision: Decision) -> bool:
    if decision.operation:
        return decision.operation.state not in (State.HELD, State.SHADOWED)
    return decision.refusal is not None and decision.refusal.cause is Cause.TURNED_OUT_APPLIED


def _is_free(tx: Transaction, decision: Decision, visit: Visit) -> bool:
    """A further leg is no new call, and nor is a retry that the gateway asked for."""
    if decision.action is Action.CONTINUE:
        return True
    if decision.operation is None or decision.action is Action.RESEND or visit.counted:
        return False
    return waiters.accept_invitation(tx, decision.operation)


def _carry_out(it: Entrant, known: Known, decision: Decision) -> Verdict:
    awaited = None
    if decision.action is Action.HOLD and (need := it.need):
        decision = Decision(Action.REFUSE, refusal=intake.hold(it, known, need, decision.operation))
    elif decision.sends and it.call.intent.shadow:
        decision = Decision(Action.REPLAY, intake.shadow(it, known))
    elif decision.sends:
        awaited = intake.send(it, known, decision)
        decision = replace(decision, operation=awaited)
    elif decision.action is not Action.LOOK:
        return _absorb(it, known, decision)
    return Verdict(decision, it.run.name, known.arrived, it.call, awaited)


def _absorb(it: Entrant, known: Known, decision: Decision) -> Verdict:
    """Records a call that is not sent on the operation that stopped it, and fetches what its answer needs."""
    tx, call, run, own, refusal = it.tx, it.call, it.run, decision.operation, decision.refusal
    subject = own or (refusal.operation if refusal else None)
    if subject is None:
        return Verdict(decision, run.name, known.arrived, call)
    if own:
        matching.bind(tx, call, known, own, call.bindable)
        joins = members.enrol(tx, own, run.id, it.placement.step)
        if joins and own.checked is Check.CONTRADICTED and own.state is State.SUCCEEDED and not own.accepted_by:
            checks.halt_for(tx, own, run.id, "a probe has contradicted the server's answer")
    cause = refusal.cause if refusal else None
    another = cause in _FOR_ANOTHER and subject.content != call.content
    note = (f"{cause.reason}, for another call" if another else cause.reason) if cause else None
    records.add_event(tx, subject, _EVENTS[decision.action], actor=call.intent.principal, run=run.id, note=note)

    awaited = subject if _tells_outcome(decision) and (subject.state is State.SENT or not subject.heard) else None
    if awaited:
        waiters.add(tx, awaited, it.request.waiter)
    quotes_result = decision.action is Action.REPLAY or cause in (Cause.ALREADY_APPLIED, Cause.TURNED_OUT_APPLIED)
    result = payloads.get(tx, subject, Payload.RESULT) if quotes_result and subject.has_result else None
    quotes_arguments = cause in CONFLICTS or cause is Cause.TURNED_OUT_APPLIED
    arguments = payloads.get(tx, subject, Payload.ARGUMENTS) if quotes_arguments else None
    seen = payloads.get(tx, subject, Payload.SEEN) if cause is Cause.SEEN_APPLIED else None
    return Verdict(decision, run.name, known.arrived, call, awaited, result, arguments, seen)
