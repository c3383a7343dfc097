"""The one transaction that matches a write, admits it, and claims it for sending."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.config.rules import Effect
from gateway.core.call import Call, RunContext, recast
from gateway.core.decide import Action, Decision, History, guard, refuse, unprotected
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import CONFLICTS, ORDERED, Cause, Refusal
from gateway.db import clock
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.rules import ApprovalNeed
from gateway.features.budgets import store as budget_store
from gateway.features.budgets.settings import Spent
from gateway.features.costs import span_store
from gateway.features.plans.settings import Condition
from gateway.features.probes import store as probe_store
from gateway.features.probes.rules import ProbeAnswer, ProbeResult
from gateway.features.undo import store as undo_store
from gateway.ledger import delivery, finish, identity_transfer, matching, operations, payloads, runs, stops
from gateway.ledger.payloads import Payload
from gateway.ledger.runs import Run
from gateway.names import new_id
from gateway.pipeline.checks import CheckContext, ClaimRequest, admit, locks_of
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject

_HALTS = (Cause.STOPPED.reason, Cause.BUDGET.reason)
_FOR_ANOTHER = (Cause.HELD_BACK, Cause.HELD_BACK_CHECKING, Cause.TURNED_OUT_APPLIED)
_EVENTS = {Action.JOIN: "joined", Action.REPLAY: "replayed", Action.REFUSE: "refused"}


class ClaimResult(Struct, frozen=True, gc=False):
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


def claim(tx: Transaction, request: ClaimRequest) -> ClaimResult:
    tx.lock(request.locks)
    run_context, run = request.run_context, runs.enter(tx, request.run_context)
    call, known, matched = _match(tx, request, run)
    held = None if known.unheld else _guards(tx, call, run, matched)
    if pause := _pause(tx, request, run, held or matched):
        return ClaimResult(pause, run.name, known.arrived, call, at=tx.now)

    run = run if run_context.counted else span_store.catch_up(tx, run, run_context)
    free = _is_free(tx, matched, run_context)
    cost = budget_store.cost_of(tx, run, run_context, free=free, writes=int(matched.action is Action.SEND))
    entrant = CheckContext(tx, request, call, run, matched, held, cost, free)
    admitted = admit(entrant)
    decision, would = _in_effect(entrant, admitted)
    halted = decision.refusal is not None and decision.refusal.cause.reason in _HALTS
    spent = Spent() if halted else replace(cost, writes=int(decision.action is Action.SEND and not call.intent.shadow))
    start = entrant.start
    entrant.run = budget_store.spend(tx, run, run_context, spent)

    verdict = _carry_out(entrant, known, decision)
    if would and admitted.operation and verdict.awaited and admitted.operation.id != verdict.awaited.id:
        identity_transfer.add(tx, admitted.operation, verdict.awaited, call.bindable)
    warning = None if halted else budget_store.warning(tx, entrant.run, run_context.allowance)
    plain = not (warning or free or would or start)
    return verdict if plain else replace(verdict, warning=warning, free=free, would=would, start=start)


def _in_effect(it: CheckContext, admitted: Decision) -> tuple[Decision, str | None]:
    """What is really done, and what enforcing would have done where that is overlooked."""
    request = it.request
    on_its_way = admitted.sends or admitted.action in (Action.LOOK, Action.HOLD, Action.WAIT)
    if request.hindrance and (on_its_way or request.observing):
        return Decision(Action.REFUSE, refusal=request.hindrance), None
    if not _is_overlooked(it, admitted):
        return admitted, None
    held = it.matched.operation if it.matched.action is Action.SEND else None
    return Decision(Action.SEND, held), _record_observed(it.tx, admitted)


def _match(tx: Transaction, request: ClaimRequest, run: Run) -> tuple[Call, History, Decision]:
    call: Call | Refusal = request.call
    if run.shadow and not (request.call.intent.shadow or request.call.intent.undoes):
        call = recast(request.call, replace(request.call.intent, shadow=True))
    if isinstance(call, Refusal):
        return request.call, History(tx.now, tx.now), Decision(Action.REFUSE, refusal=call)
    tx.lock(locks_of(call) if call.intent.shadow else ())
    call, known, matched = _find(tx, request, call, run)
    done = matched.operation if matched.operation and matched.operation.state is State.SUCCEEDED else None
    # A run must not come to rely on an effect that is about to go.
    if (
        done
        and done.run != run.id
        and undo_store.is_being_reversed(tx, done)
        and not operations.is_in_run(tx, run.id, done)
    ):
        return call, known, refuse(Cause.BEING_UNDONE)
    if not (matched.sends and matched.operation):
        return call, known, matched
    if matched.action is Action.RESEND:
        # A forwarded key must not outlast `within`, even if what looked like a step of the clock was a pause.
        latest = tx.now + clock.uncounted_since(tx, matched.operation.first_sent_at)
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


def _find(tx: Transaction, request: ClaimRequest, call: Call, run: Run) -> tuple[Call, History, Decision]:
    found, known, matched = matching.find(tx, call, run.id, request.arrived)
    if request.checked_at is None:
        return found, known, matched
    probed = probe_store.after_probe(tx, found, matched, request.checked_at)
    return (found, known, probed) if probed else matching.find(tx, call, run.id, request.arrived)


def _guards(tx: Transaction, call: Call, run: Run, matched: Decision) -> Decision | None:
    """Under its forwarded key, an operation cannot repeat another. Two in doubt would hold each other for good."""
    earlier = matched.operation
    harmless = matched.action is Action.RESEND and earlier is not None and earlier.effect is Effect.IDEMPOTENT
    return guard(call, matching.holding(tx, call, run.id)) if matched.action is Action.SEND or harmless else None


def _pause(tx: Transaction, request: ClaimRequest, run: Run, decision: Decision) -> Decision | None:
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
        doubt = probe_store.repeated(request.call, decision)
    if doubt and request.checked_at is None:
        return Decision(Action.CHECK, doubt)
    waits = decision.action is Action.SEND and run.gated and not request.call.intent.undoes
    earlier = matching.gating(tx, run.id) if waits else None
    return Decision(Action.WAIT, refusal=Refusal(Cause.CHECK_PENDING, earlier)) if earlier else None


def _can_be_asked(doubt: Operation, call: Call) -> bool:
    """Its rule may have gained a probe since it was sent."""
    return doubt.probed or (call.rule.verify is not None and doubt.tool == call.intent.tool)


def _is_overlooked(it: CheckContext, decision: Decision) -> bool:
    if not it.request.observing or decision.sends or decision.action is Action.LOOK or it.run.shadow:
        return False
    stop = stops.over_write(it.tx, it.run, it.call.intent.upstream)
    return stop is None or stop.refusal.cause not in ORDERED


def _record_observed(tx: Transaction, decision: Decision) -> str:
    """Notes what the call would have got. It would have heard that outcome, so the next one is judged as if it had."""
    if earlier := decision.operation or (decision.refusal.operation if decision.refusal else None):
        tx.lock([earlier.content])
        operations.add_event(tx, earlier, "observed", note=decision.in_a_word)
        if _tells_outcome(decision):
            delivery.heard(tx, earlier)
    return decision.in_a_word


def _tells_outcome(decision: Decision) -> bool:
    if decision.operation:
        return decision.operation.state not in (State.HELD, State.SHADOWED)
    return decision.refusal is not None and decision.refusal.cause is Cause.TURNED_OUT_APPLIED


def _is_free(tx: Transaction, decision: Decision, run_context: RunContext) -> bool:
    """A further leg is no new call, and nor is a retry that the gateway asked for."""
    if decision.action is Action.CONTINUE:
        return True
    if decision.operation is None or decision.action is Action.RESEND or run_context.counted:
        return False
    return delivery.accept_invitation(tx, decision.operation)


def _carry_out(it: CheckContext, known: History, decision: Decision) -> ClaimResult:
    awaited = None
    if decision.action is Action.HOLD and (need := it.need):
        decision = Decision(Action.REFUSE, refusal=hold(it, known, need, decision.operation))
    elif decision.sends and it.call.intent.shadow:
        decision = Decision(Action.REPLAY, shadow(it, known))
    elif decision.sends:
        awaited = send(it, known, decision)
        decision = replace(decision, operation=awaited)
    elif decision.action is not Action.LOOK:
        return _record_duplicate(it, known, decision)
    return ClaimResult(decision, it.run.name, known.arrived, it.call, awaited)


def _record_duplicate(it: CheckContext, known: History, decision: Decision) -> ClaimResult:
    """Records a call that is not sent on the operation that stopped it, and fetches what its answer needs."""
    tx, call, run, own, refusal = it.tx, it.call, it.run, decision.operation, decision.refusal
    subject = own or (refusal.operation if refusal else None)
    if subject is None:
        return ClaimResult(decision, run.name, known.arrived, call)
    if own:
        matching.bind(tx, call, known, own, call.bindable)
        joins = operations.enrol(tx, own, run.id, it.placement.step)
        if joins and own.checked is Verification.CONTRADICTED and own.state is State.SUCCEEDED and not own.accepted_by:
            finish.halt_for(tx, own, run.id, "a probe has contradicted the server's answer")
    cause = refusal.cause if refusal else None
    another = cause in _FOR_ANOTHER and subject.content != call.content
    note = (f"{cause.reason}, for another call" if another else cause.reason) if cause else None
    operations.add_event(tx, subject, _EVENTS[decision.action], actor=call.intent.principal, run=run.id, note=note)

    awaited = subject if _tells_outcome(decision) and (subject.state is State.SENT or not subject.heard) else None
    if awaited:
        delivery.add(tx, awaited, it.request.waiter)
    quotes_result = decision.action is Action.REPLAY or cause in (Cause.ALREADY_APPLIED, Cause.TURNED_OUT_APPLIED)
    result = payloads.get(tx, subject, Payload.RESULT) if quotes_result and subject.has_result else None
    quotes_arguments = cause in CONFLICTS or cause is Cause.TURNED_OUT_APPLIED
    arguments = payloads.get(tx, subject, Payload.ARGUMENTS) if quotes_arguments else None
    seen = payloads.get(tx, subject, Payload.SEEN) if cause is Cause.SEEN_APPLIED else None
    return ClaimResult(decision, run.name, known.arrived, call, awaited, result, arguments, seen)


def send(it: CheckContext, known: History, decision: Decision) -> Operation:
    """Puts the operation in `sent`, owned by this replica."""
    tx, call, earlier = it.tx, it.call, decision.operation
    if earlier is None:
        operation = _create(it, State.SENT)
    elif earlier.state is State.HELD:
        approval_store.close(tx, earlier, approval_store.ApprovalStatus.USED)
        changes = _attempt(it, State.NOT_APPLIED) | _terms(it, State.SENT)
        operation = operations.move(tx, earlier, State.SENT, "sent", actor=earlier.principal, **changes)
    else:
        event = "continued" if decision.action is Action.CONTINUE else "sent_again"
        changes = _attempt(it, earlier.state)
        operation = operations.move(tx, earlier, State.SENT, event, actor=earlier.principal, task=None, **changes)
    if decision.action is Action.SEND:
        _begin(it, operation)
    matching.bind(tx, call, known, operation, matching.identities_of(call))
    operations.enrol(tx, operation, it.run.id, it.placement.step, new=earlier is None)
    delivery.add(tx, operation, it.request.waiter)
    return operation


def hold(it: CheckContext, known: History, need: ApprovalNeed, earlier: Operation | None) -> Refusal:
    tx, call = it.tx, it.call
    held = earlier or _create(it, State.HELD, detail=f"it needs approval, because {need.why}")
    matching.bind(tx, call, known, held, call.bindable)
    operations.enrol(tx, held, it.run.id, it.placement.step, new=earlier is None)
    evidence = need.evidence(run=it.run.name, goal=it.plan.goal if it.plan else None, reason=it.request.reason)
    news = approval_store.ask(tx, held, need, evidence | {"owners": held.owners_by_role})
    if it.request.only is None:
        delivery.invite(tx, held)
    return Refusal(Cause.APPROVAL_REQUIRED, held, news)


def shadow(it: CheckContext, known: History) -> Operation:
    need = it.need
    operation = _create(it, State.SHADOWED, detail=f"it would need approval, because {need.why}" if need else None)
    _begin(it, operation)
    matching.bind(it.tx, it.call, known, operation, it.call.bindable)
    operations.enrol(it.tx, operation, it.run.id, it.placement.step, new=True)
    return operation


def _begin(it: CheckContext, operation: Operation) -> None:
    tx, call, sight = it.tx, it.call, it.sight
    addends = () if isinstance(call.addends, Refusal) else call.addends
    allowance = None if call.intent.shadow else it.request.run_context.allowance
    budget_store.charge(tx, it.run, allowance, operation.id, addends)
    if sight.before:
        payloads.put_json(tx, operation, Payload.BEFORE, sight.before)
        probe_store.add_result(tx, operation, "before", ProbeResult(ProbeAnswer.READ), operation.rule)
    if sight.planned:
        payloads.put_json(tx, operation, Payload.PLANNED, sight.planned)
    if operation.gate and not it.run.gated:
        runs.save_flags(tx, replace(it.run, gated=True))


def _attempt(it: CheckContext, fallback: State) -> dict[str, Any]:
    waiter = it.request.waiter
    return {
        "owner": waiter.replica,
        "attempt": waiter.id,
        "sent_at": it.tx.now,
        "fallback": fallback,
        "session": waiter.session,
        "request": waiter.request,
    }


def _terms(it: CheckContext, state: State) -> dict[str, Any]:
    """What an operation keeps of the rule and the run under which it is first sent."""
    rule, undoes = it.call.rule, it.call.intent.undoes
    owners = (it.plan.owners_by_role if it.plan else {}) | dict(rule.owners)
    return {
        "run": it.run.id,
        "rule": rule.digest,
        "owners": msgspec.json.encode(owners).decode() if owners else None,
        "on_unknown": rule.on_unknown,
        "forwarded": rule.forward_key.slot if rule.forward_key and not it.request.observing else None,
        "first_sent_at": it.tx.now,
        "probed": bool(rule.verify or rule.expect or undoes),
        "gate": bool(it.sight.planned) and state is State.SENT,
    }


def _create(it: CheckContext, state: State, detail: str | None = None) -> Operation:
    call, intent, now = it.call, it.call.intent, it.tx.now
    operation = Operation(
        id=new_id("op", now),
        principal=intent.principal,
        upstream=intent.upstream,
        server=intent.server_id,
        headers=intent.headers.digests,
        tool=intent.tool,
        effect=call.rule.effect,
        key=intent.key,
        step=intent.step,
        undoes=intent.undoes,
        content=call.content,
        identity=call.primary.digest,
        shape=call.shape,
        window=call.window,
        trace_id=it.request.trace_id,
        span_id=it.request.span_id,
        created_at=now,
        state=state,
        revision=0,
        changed_at=now,
        detail=detail,
        **_attempt(it, State.NOT_APPLIED),
        **_terms(it, state),
    )
    operations.create(it.tx, operation)
    if intent.headers.values:
        payloads.put_json(it.tx, operation, Payload.HEADERS, intent.headers.for_probes)
    payloads.add(it.tx, operation, Payload.ARGUMENTS, jsonvalue.encode(intent.arguments))
    return operation
