"""The claim: one transaction that decides a write and records it, before anything is sent."""

import asyncio
import dataclasses
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.config.rules import Effect, Rule
from gateway.core.decide import Action, Decision, History, guard, refuse, resend_objection
from gateway.core.identity import Call, Intent, RunContext, content_of, with_intent
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import CONFLICTS, Cause, Refusal
from gateway.db import clock
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.features.approvals import checks as approval_checks
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.settings import Tier
from gateway.features.budgets import rules as budget_rules
from gateway.features.budgets import store as budget_store
from gateway.features.costs import span_store
from gateway.features.erasure import rules as erasure_rules
from gateway.features.loops.rules import Loop
from gateway.features.modes import rules as mode_rules
from gateway.features.modes import store as mode_store
from gateway.features.plans import checks as plan_checks
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Condition
from gateway.features.probes import actions as probe_actions
from gateway.features.probes import store as probe_store
from gateway.features.probes import verdict_actions
from gateway.features.probes.result_rules import is_owed_a_success
from gateway.features.probes.rules import NO_PREFLIGHT, Preflight
from gateway.ledger import forwarded_keys, identity_transfer, matching, operations, outcomes, runs
from gateway.ledger.check_context import CallKind, CheckContext
from gateway.ledger.operations import Payload
from gateway.ledger.outcomes import Waiter
from gateway.ledger.runs import Run, Spent
from gateway.pipeline.checks import run_checks
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request, deadline_in
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.times import new_id

_PAUSES = (0.002, 0.005, 0.01, 0.02, 0.05, *[0.1] * 10, *[0.25] * 48)
"""Longer in all than a lease, after which a dead replica's clients count as gone."""
_PROBE_PAUSE = 0.5
_KINDS = {Action.SEND: CallKind.NEW, Action.RESEND: CallKind.RESEND, Action.CONTINUE: CallKind.LEG}
_UNDO_KINDS = {Action.SEND: CallKind.UNDO, Action.RESEND: CallKind.UNDO_RESEND}
_UNCOUNTED = (Cause.STOPPED.reason, Cause.BUDGET.reason)
_FOR_ANOTHER_CALL = (Cause.HELD_BACK, Cause.HELD_BACK_CHECKING, Cause.HELD_BACK_KEYED, Cause.TURNED_OUT_APPLIED)
_EVENTS = {Action.JOIN: "joined", Action.REPLAY: "replayed", Action.REFUSE: "refused"}


class ClaimRequest(Struct, frozen=True, gc=False):
    call: Call
    run_context: RunContext
    waiter: Waiter
    term: int = 0
    """The term of the replica's lease when the claim is made."""
    trace_id: str | None = None
    span_id: str | None = None
    hindrance: Refusal | None = None
    """Why the call cannot be sent now. It can still be joined or replayed."""
    loop: Loop | None = None
    ceiling: Tier | None = None
    reason: str | None = None
    only: str | None = None
    """The id of the held operation to send. If the call matches any other, it is refused."""
    arrived: int | None = None
    """When the call was first decided, if this is not the first time."""
    preflight: Preflight = NO_PREFLIGHT
    probed_at: int | None = None
    """When a probe was asked about the operation that stood in its way."""

    def __iter__(self) -> Iterator[bytes]:
        """The names of the locks that its transaction takes. Only PostgreSQL asks for them."""
        yield from _locks_of(self.call)
        yield from runs.locks_of(self.run_context)


class Claim(Struct, frozen=True, gc=False):
    """How a write was decided, with all that its answer needs from the ledger."""

    decision: Decision
    request: ClaimRequest
    call: Call
    """The call as decided: shadowed if its run is, and with the first send's arguments for a resend or a held call."""
    run: str
    at: int
    awaited: Operation | None = None
    """The operation that the client now waits for. The client must leave it, or have it delivered."""
    result: JsonObject | None = None
    arguments: JsonObject | None = None
    """The earlier operation's, where a refusal speaks of them."""
    seen: JsonObject | None = None
    """What a probe saw, where that is all there is to give."""
    start: tuple[Condition, ...] = ()
    """The conditions of the run's plan that a preflight must test."""
    would: str | None = None
    """In observe mode, what enforcing would have done."""
    warning: str | None = None
    free: bool = False
    """It is a further leg, or a retry that the gateway invited."""

    @property
    def waiter(self) -> Waiter:
        return self.request.waiter

    @property
    def sends(self) -> bool:
        return self.decision.sends


def claim(tx: Transaction, request: ClaimRequest) -> Claim:
    tx.lock(request)
    run = runs.enter(tx, request.run_context)

    # Find the earlier operations, and decide by the table.
    call, history, decision = _find_and_decide(tx, request, run)
    if call.intent.undoes and (met := decision.operation) and met.undoes != call.intent.undoes:
        # The undo has met someone else's call, which must not become part of this run.
        return Claim(Decision(Action.REPLAY, met), request, call, run.name, tx.now)
    held_back = _guards(tx, call, run, decision)
    if needed := _needed_first(tx, request, run, held_back or decision):
        return Claim(needed, request, call, run.name, tx.now)

    # Check.
    context = _check_context(tx, request, call, run, decision, held_back)
    checked = run_checks(context)

    # Apply the mode.
    decision, would = checked, None
    if request.hindrance and (checked.is_on_its_way or request.run_context.observing):
        decision = Decision(Action.REFUSE, refusal=request.hindrance)
    elif request.run_context.observing or call.intent.shadow:
        decision, would = mode_store.apply(context, checked)

    # Record.
    start = plan_checks.start_conditions(context) if decision.action is Action.PREFLIGHT else ()
    run, warning = _count(context, decision)
    claimed = _record(request, replace(context, run=run), call, history, decision)
    if would and checked.operation and claimed.awaited and checked.operation.id != claimed.awaited.id:
        identity_transfer.add(tx, checked.operation, claimed.awaited, call.exclusive_identities)
    return replace(claimed, start=start, would=would, warning=warning, free=context.free)


def claim_read(
    tx: Transaction, intent: Intent, rule: Rule, run_context: RunContext, leg: bytes | None = None
) -> tuple[str, Refusal | None, str | None]:
    """Checks and counts a read whose run has a budget. Gives the run's name, any refusal, and any warning.

    A further leg is free only if `budget_store.expect_leg` announced it.
    """
    run = span_store.count_new_usage(tx, runs.enter(tx, run_context), run_context)
    free = leg is not None and budget_store.take_leg(tx, run, leg)
    cost = runs.cost_of(tx, run, run_context, free=free)
    context = CheckContext(tx, CallKind.READ, intent, rule, run, run_context, cost, not free, Decision(Action.SEND))
    decision = run_checks(context)
    return run.name, decision.refusal, _count(replace(context, has_limits=True), decision)[1]


def _locks_of(call: Call) -> Iterator[bytes]:
    yield call.content
    yield from (identity.digest for identity in matching.identities_of(call))
    if call.rule.ignore:
        # A replica whose policy ignores other fields must still meet this call.
        yield content_of(call.intent, Rule())
    if call.rule.sums:
        yield from budget_rules.shared_totals(call.intent, call.rule)
    for alias in call.aliases:
        yield from _locks_of(alias)


def _find_and_decide(tx: Transaction, request: ClaimRequest, run: Run) -> tuple[Call, History, Decision]:
    call = mode_rules.in_shadow(request.call) if run.shadow else request.call
    if isinstance(call, Refusal):
        return request.call, History(tx.now, tx.now), Decision(Action.REFUSE, refusal=call)
    tx.lock(() if call is request.call else _locks_of(call))
    found, history, decision = matching.find(tx, call, run.id, request.arrived)
    if request.probed_at is not None:
        if probed := probe_store.apply_probe_answer(tx, found, decision, request.probed_at):
            decision = probed
        else:
            found, history, decision = matching.find(tx, call, run.id, request.arrived)
    if decision.sends and decision.operation:
        found, decision = _as_first_made(tx, found, decision, decision.operation)
    return found, history, decision


def _as_first_made(tx: Transaction, call: Call, decision: Decision, earlier: Operation) -> tuple[Call, Decision]:
    """What goes out is what was approved, or first sent. A retry may differ in the fields that are ignored."""
    arguments = operations.get_payload(tx, earlier, Payload.ARGUMENTS)
    if arguments is None:
        return call, refuse(Cause.DENIED, detail=f" again: the arguments of {earlier.id} cannot be read")
    same = jsonvalue.same(arguments, call.intent.arguments)
    first = call if same else with_intent(call, replace(call.intent, arguments=arguments))
    if isinstance(first, Refusal):
        return call, Decision(Action.REFUSE, refusal=first)
    # A forwarded key must not outlast `within`, even if what looked like a step of the clock was a pause.
    latest = tx.now + clock.undercount_since(tx, earlier.key_sent_at)
    if objection := resend_objection(first, decision, latest):
        return call, objection
    return replace(call, intent=first.intent, rule=first.rule), decision


def _guards(tx: Transaction, call: Call, run: Run, decision: Decision) -> Decision | None:
    """A resend under a forwarded key cannot repeat another operation, and two such would hold each other for good."""
    earlier = decision.operation
    keyless_resend = decision.action is Action.RESEND and earlier is not None and earlier.effect is Effect.IDEMPOTENT
    guarded = decision.action is Action.SEND or keyless_resend
    return guard(call, matching.holding(tx, call, run.id), tx.now) if guarded else None


def _needed_first(tx: Transaction, request: ClaimRequest, run: Run, decision: Decision) -> Decision | None:
    """A pause or a probe that must come before the call can be decided. Nothing is counted or recorded for it."""
    observing, call = request.run_context.observing, request.call
    is_the_held_one = decision.action is Action.SEND and decision.operation and decision.operation.id == request.only
    if request.only and not is_the_held_one:
        return refuse(Cause.DENIED, detail=", because another operation has taken its place")
    if decision.action in (Action.WAIT, Action.PROBE_LATER):
        # Waiting for another call's answer is of no use to a call that would not be refused for it, or not be sent.
        pointless = decision.action is Action.WAIT and decision.refusal and (observing or request.hindrance)
        return None if pointless else decision
    if observing:
        return None
    if decision.subject and request.probed_at is None and (doubt := probe_store.worth_probing(call, decision)):
        return Decision(Action.PROBE, doubt)
    gated = decision.action is Action.SEND and run.gated and not call.intent.undoes
    earlier = matching.gating(tx, run.id) if gated else None
    return Decision(Action.WAIT, refusal=Refusal(Cause.CHECK_PENDING, earlier)) if earlier else None


def _check_context(
    tx: Transaction, request: ClaimRequest, call: Call, run: Run, decision: Decision, held_back: Decision | None
) -> CheckContext:
    """Counts the call's reported usage, uses up an invited retry, and returns what the checks are given."""
    run_context, action = request.run_context, decision.action
    run = span_store.count_new_usage(tx, run, run_context)
    retries = decision.operation if action is not Action.RESEND and not run_context.counted else None
    free = action is Action.CONTINUE or (retries is not None and outcomes.accept_invitation(tx, retries))
    return CheckContext(
        tx,
        (_UNDO_KINDS if call.intent.undoes else _KINDS).get(action, CallKind.DUPLICATE),
        call.intent,
        call.rule,
        run,
        run_context,
        runs.cost_of(tx, run, run_context, free=free, writes=int(action is Action.SEND)),
        run.has_limits(run_context.allowance),
        decision,
        call.content,
        held_back,
        free,
        request.preflight,
        request.ceiling,
        request.loop,
    )


def _count(context: CheckContext, decision: Decision) -> tuple[Run, str | None]:
    """Adds the call to its run's account, unless a stop or a budget refused it. Gives the run, and any warning."""
    tx, run_context, refusal = context.tx, context.run_context, decision.refusal
    if refusal and refusal.cause.reason in _UNCOUNTED:
        if refusal.limit and not run_context.observing:
            budget_store.record_exhausted(tx, context.run, refusal.limit)
        return runs.spend(tx, context.run, run_context, Spent()), None
    if refusal and context.kind is CallKind.READ:
        return runs.spend(tx, context.run, run_context, Spent()), None
    writes = int(decision.action is Action.SEND and context.kind is not CallKind.READ)
    run = runs.spend(tx, context.run, run_context, replace(context.cost, writes=writes))
    return run, budget_store.take_warning(tx, run, run_context.allowance) if context.has_limits else None


def _record(request: ClaimRequest, context: CheckContext, call: Call, history: History, decision: Decision) -> Claim:
    tx, run, action, earlier = context.tx, context.run, decision.action, decision.operation
    if action is Action.PREFLIGHT or not (decision.is_on_its_way or decision.subject):
        return Claim(decision, request, call, run.name, tx.now)
    step = plan_checks.placement(context).step if run.plan else call.intent.step
    if action is Action.HOLD:
        operation, decision = _record_held(request, context, call, earlier)
    elif action is Action.SHADOW:
        operation = _create(request, context, call, State.SHADOWED, approval_checks.why_needed(context, "would need"))
        _charge(context, operation)
        decision = Decision(Action.REPLAY, operation)
    elif decision.sends:
        operation = _record_sent(request, context, call, decision)
        decision = replace(decision, operation=operation)
    else:
        return _record_duplicate(request, context, call, history, decision, step)
    matching.bind(tx, call, history, operation, matching.identities_of(call))
    operations.add_to_run(tx, operation, run.id, step, new=earlier is None or action is Action.SHADOW)
    return Claim(decision, request, call, run.name, tx.now, operation if decision.sends else None)


def _record_sent(request: ClaimRequest, context: CheckContext, call: Call, decision: Decision) -> Operation:
    """Puts the operation in `sent`, owned by this replica."""
    tx, earlier = context.tx, decision.operation
    if earlier is None:
        operation = _create(request, context, call, State.SENT)
    elif earlier.state is State.HELD:
        approval_store.close(tx, earlier, approval_store.ApprovalStatus.USED)
        changes = _attempt(tx, request.waiter, State.NOT_APPLIED) | _terms(context, call, State.SENT)
        operation = operations.move(tx, earlier, State.SENT, "sent", actor=earlier.principal, **changes)
    else:
        event = "continued" if decision.action is Action.CONTINUE else "sent_again"
        changes = _attempt(tx, request.waiter, earlier.state)
        operation = operations.move(tx, earlier, State.SENT, event, actor=earlier.principal, task=None, **changes)
    if decision.action is Action.SEND:
        _charge(context, operation)
        if operation.forwarded and call.rule.forward_key:
            forwarded_keys.hold(tx, call, operation, call.rule.forward_key)
    outcomes.add_waiter(tx, operation, request.waiter)
    return operation


def _record_held(
    request: ClaimRequest, context: CheckContext, call: Call, earlier: Operation | None
) -> tuple[Operation, Decision]:
    held = earlier or _create(request, context, call, State.HELD, approval_checks.why_needed(context, "needs"))
    news = _request_approval(context, held, request.reason)
    if request.only is None:
        outcomes.invite(context.tx, held)
    return held, refuse(Cause.APPROVAL_REQUIRED, held, news)


def _request_approval(context: CheckContext, held: Operation, reason: str | None) -> str:
    """Asks a person to approve a held write. Says why an earlier request no longer counts, if so."""
    need, plan = approval_checks.need_for(context), plan_store.of_run(context.tx, context.run)
    assert need is not None
    evidence = need.evidence(run=context.run.name, goal=plan.goal if plan else None, reason=reason)
    return approval_store.ask(context.tx, held, need, evidence | {"owners": held.owners_by_role})


def _record_duplicate(
    request: ClaimRequest, context: CheckContext, call: Call, history: History, decision: Decision, step: str | None
) -> Claim:
    """Records a call that is not sent on the operation that stopped it, and fetches what its answer needs."""
    tx, run, own, subject = context.tx, context.run, decision.operation, decision.subject
    # The gateway's own tries at an undo are no duplicates, and no caller waits for them.
    if subject is None or call.intent.undoes:
        return Claim(decision, request, call, run.name, tx.now)
    if own:
        collects = [call.by_call_id] if call.by_call_id and not (decision.refusal or own.heard) else []
        matching.bind(tx, call, history, own, call.exclusive_identities + collects)
        joins = operations.add_to_run(tx, own, run.id, step)
        if joins and own.checked is Verification.CONTRADICTED and own.state is State.SUCCEEDED and not own.accepted_by:
            outcomes.halt_for(tx, own, run.id, "a probe has contradicted the server's answer")
    cause = decision.refusal.cause if decision.refusal else None
    another = cause in _FOR_ANOTHER_CALL and subject.content != call.content
    note = (f"{cause.reason}, for another call" if another else cause.reason) if cause else None
    event = _EVENTS.get(decision.action, "refused")
    if decision.refusal and is_owed_a_success(call, decision.refusal, repeat=decision.repeat):
        event, note = _EVENTS[Action.REPLAY], None
    operations.add_event(tx, subject, event, actor=call.intent.principal, run=run.id, note=note)

    awaited = subject if decision.tells_outcome and (subject.state is State.SENT or not subject.heard) else None
    if awaited:
        outcomes.add_waiter(tx, awaited, request.waiter)
    missed = cause is Cause.TURNED_OUT_APPLIED
    quotes_result = (
        decision.action is Action.REPLAY or cause in (Cause.ALREADY_APPLIED, Cause.REPEAT_UNCONFIRMED) or missed
    )
    result = operations.get_payload(tx, subject, Payload.RESULT) if quotes_result and subject.has_result else None
    compares = cause in CONFLICTS or missed or cause is Cause.REPEAT_UNCONFIRMED
    arguments = operations.get_payload(tx, subject, Payload.ARGUMENTS) if compares else None
    seen = operations.get_payload(tx, subject, Payload.SEEN) if cause is Cause.SEEN_APPLIED else None
    return Claim(decision, request, call, run.name, tx.now, awaited, result, arguments, seen)


def _charge(context: CheckContext, operation: Operation) -> None:
    """Takes a new write's share of the budgets and caps, and keeps what its preflight saw."""
    if context.has_limits or context.rule.sums or context.intent.shadow:
        budget_store.charge(
            context.tx, context.run, context.run_context.allowance, operation.id, context.intent, context.rule
        )
    if context.preflight is not NO_PREFLIGHT:
        probe_store.keep_preflight(context.tx, context.run, operation, context.preflight)


def _attempt(tx: Transaction, waiter: Waiter, fallback: State) -> dict[str, Any]:
    sender = {"owner": waiter.replica, "attempt": waiter.id, "session": waiter.session, "request": waiter.request}
    return sender | {"sent_at": tx.now, "fallback": fallback}


def _terms(context: CheckContext, call: Call, state: State) -> dict[str, Any]:
    """What an operation keeps of the rule and the run under which it is first sent."""
    rule, plan = context.rule, plan_store.of_run(context.tx, context.run) if context.run.plan else None
    owners = (plan.owners_by_role if plan else {}) | dict(rule.owners)
    key = None if context.run_context.observing else rule.forward_key
    inherited = forwarded_keys.inherited(context.tx, call, key) if key and state is State.SENT else None
    return {
        "run": context.run.id,
        "rule": rule.digest,
        "owners": msgspec.json.encode(owners).decode() if owners else None,
        "on_unknown": rule.on_unknown,
        "forwarded": key.slot if key else None,
        "inherited_key": inherited[0] if inherited else None,
        "inherited_since": inherited[1] if inherited else None,
        "first_sent_at": context.tx.now,
        "probed": bool(rule.verify or rule.expect or context.intent.undoes),
        "gate": bool(context.preflight.planned) and state is State.SENT,
    }


def _create(
    request: ClaimRequest, context: CheckContext, call: Call, state: State, detail: str | None = None
) -> Operation:
    tx, intent = context.tx, call.intent
    operation = Operation(
        id=new_id("op", tx.now),
        principal=intent.principal,
        upstream=intent.upstream,
        server=intent.server_id,
        headers=intent.headers.digests,
        tool=intent.tool,
        effect=call.rule.effect,
        key=intent.key,
        step=intent.step,
        undoes=intent.undoes,
        repeats=intent.repeats,
        content=call.content,
        subjects=erasure_rules.tags_for(call.rule.subject, intent, call.content) if call.rule.subject else None,
        identity=call.primary.digest,
        shape=call.rule.shape,
        window=call.window,
        trace_id=request.trace_id,
        span_id=request.span_id,
        created_at=tx.now,
        state=state,
        revision=0,
        changed_at=tx.now,
        detail=detail,
        **_attempt(tx, request.waiter, State.NOT_APPLIED),
        **_terms(context, call, state),
    )
    operations.create(tx, operation)
    if intent.repeats:
        confirmer = intent.confirmed_by or f"{intent.principal} (by token)"
        operations.add_event(tx, operation, "repeat_confirmed", actor=confirmer, note=f"a repeat of {intent.repeats}")
    if intent.headers.values:
        operations.put_json_payload(tx, operation, Payload.HEADERS, intent.headers.for_probes)
    operations.add_payload(tx, operation, Payload.ARGUMENTS, jsonvalue.encode(intent.arguments))
    return operation


class Claimant:
    """Claims one write, as often as it takes. No transaction stays open across a probe or a pause."""

    def __init__(
        self,
        gateway: Gateway,
        request: Request,
        client: Client,
        call: Call,
        run_context: RunContext,
        hindrance: Refusal | None = None,
        loop: Loop | None = None,
        only: str | None = None,
    ) -> None:
        self.deadline = deadline_in(call.rule.answer_within)
        self._gateway, self._request, self._client = gateway, request, client
        self._pauses = iter(_PAUSES)
        self._counted: Claim | None = None
        trace = request.trace
        self._first = self._next = ClaimRequest(
            call,
            run_context,
            gateway.new_waiter(request),
            trace_id=trace.id if trace else None,
            span_id=trace.span.id if trace else None,
            hindrance=hindrance,
            loop=loop,
            ceiling=None if call.intent.undoes else request.upstream.config.ceiling_for(request.agent),
            reason=request.reason,
            only=only,
        )

    async def claim(self) -> Claim:
        """Raises LedgerUnavailable."""
        gateway, ledger = self._gateway, self._gateway.ledger
        request = replace(self._next, term=await gateway.replica.term())
        if busy := gateway.busy(self._request.principal, self._request.upstream.name):
            request = replace(request, hindrance=Refusal(Cause.OVERLOADED, detail=busy))
        try:
            preload = runs.preload, request.run_context
            claimed = await ledger.write(lambda tx: claim(tx, request), locks=request, brief=True, preload=preload)
        except LedgerUnavailable as error:
            if error.in_doubt:
                ledger.write_later(lambda tx: outcomes.withdraw(tx, request.waiter, request), request, retry=True)
            raise
        if first := self._counted:
            # A call is counted, and warned, the first time that it is checked.
            return replace(claimed, free=claimed.free or first.free, warning=claimed.warning or first.warning)
        return claimed

    async def obtain(self, claimed: Claim) -> bool:
        """Gets what the claim needs before it can be decided. False if it needs nothing, or can wait no longer."""
        action, changes = claimed.decision.action, dict[str, Any](preflight=NO_PREFLIGHT)
        if action is Action.PREFLIGHT:
            self._counted, intent = claimed, claimed.call.intent
            session = self._request.upstream_session
            seen = await probe_actions.preflight(self._gateway, intent, claimed.call.rule, claimed.start, session)
            counted = replace(self._next.run_context, counted=True)
            changes = {"preflight": dataclasses.replace(seen, of=intent), "run_context": counted, "loop": None}
        elif action is Action.PROBE and claimed.decision.operation:
            hold = verdict_actions.Hold(self._gateway, self._request, self._client, self.deadline)
            await hold.ask_about(claimed.decision.operation, claimed.call)
            changes["probed_at"] = claimed.at
        elif action is Action.PROBE_LATER and self._can_wait() and next(self._pauses, None):
            await asyncio.sleep(_PROBE_PAUSE)
            changes["probed_at"] = None
        elif action is Action.WAIT and self._can_wait() and (pause := next(self._pauses, None)):
            await asyncio.sleep(pause)
        else:
            return False
        waiter = self._gateway.new_waiter(self._request)
        self._next = replace(self._next, waiter=waiter, arrived=self._next.arrived or claimed.at, **changes)
        return True

    def start_again(self, call: Call | None = None) -> None:
        """For a call that has been counted, and is to be decided afresh. A person's decision gives `call`."""
        if call:
            self._first, self.deadline = (
                replace(self._first, call=call, loop=None),
                deadline_in(call.rule.answer_within),
            )
        counted, waiter = replace(self._first.run_context, counted=True), self._gateway.new_waiter(self._request)
        self._next = replace(self._first, run_context=counted, waiter=waiter)
        self._pauses, self._counted = iter(_PAUSES), None

    def _can_wait(self) -> bool:
        in_time = self.deadline is None or asyncio.get_running_loop().time() <= self.deadline
        return in_time and not self._client.gone
