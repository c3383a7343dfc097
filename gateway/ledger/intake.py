"""Enters an admitted write in the ledger: as sent, as held for approval, or as shadowed."""

from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.ledger import approvals, checks, matching, members, payloads, records, runs, spending, waiters
from gateway.ledger.admission import Entrant
from gateway.ledger.payloads import Payload
from gateway.names import new_id
from gateway.operations.decision import Action, Decision, Known
from gateway.operations.evidence import Need
from gateway.operations.findings import Answer, Look
from gateway.operations.refusals import Cause, Refusal
from gateway.operations.states import Operation, State
from gateway.protocol import jsonvalue


def send(it: Entrant, known: Known, decision: Decision) -> Operation:
    """Puts the operation in `sent`, owned by this replica."""
    tx, call, earlier = it.tx, it.call, decision.operation
    if earlier is None:
        operation = _create(it, State.SENT)
    elif earlier.state is State.HELD:
        approvals.close(tx, earlier, approvals.Status.USED)
        changes = _attempt(it, State.NOT_APPLIED) | _terms(it, State.SENT)
        operation = records.move(tx, earlier, State.SENT, "sent", actor=earlier.principal, **changes)
    else:
        event = "continued" if decision.action is Action.CONTINUE else "sent_again"
        changes = _attempt(it, earlier.state)
        operation = records.move(tx, earlier, State.SENT, event, actor=earlier.principal, task=None, **changes)
    if decision.action is Action.SEND:
        _begin(it, operation)
    matching.bind(tx, call, known, operation, matching.identities_of(call))
    members.enrol(tx, operation, it.run.id, it.placement.step, new=earlier is None)
    waiters.add(tx, operation, it.request.waiter)
    return operation


def hold(it: Entrant, known: Known, need: Need, earlier: Operation | None) -> Refusal:
    tx, call = it.tx, it.call
    held = earlier or _create(it, State.HELD, detail=f"it needs approval, because {need.why}")
    matching.bind(tx, call, known, held, call.bindable)
    members.enrol(tx, held, it.run.id, it.placement.step, new=earlier is None)
    evidence = need.evidence(run=it.run.name, goal=it.plan.goal if it.plan else None, reason=it.request.reason)
    news = approvals.ask(tx, held, need, evidence | {"owners": held.owners_by_role})
    if it.request.only is None:
        waiters.invite(tx, held)
    return Refusal(Cause.APPROVAL_REQUIRED, held, news)


def shadow(it: Entrant, known: Known) -> Operation:
    need = it.need
    operation = _create(it, State.SHADOWED, detail=f"it would need approval, because {need.why}" if need else None)
    _begin(it, operation)
    matching.bind(it.tx, it.call, known, operation, it.call.bindable)
    members.enrol(it.tx, operation, it.run.id, it.placement.step, new=True)
    return operation


def _begin(it: Entrant, operation: Operation) -> None:
    tx, call, sight = it.tx, it.call, it.sight
    addends = () if isinstance(call.addends, Refusal) else call.addends
    allowance = None if call.intent.shadow else it.request.visit.allowance
    spending.charge(tx, it.run, allowance, operation.id, addends)
    if sight.before:
        payloads.put_json(tx, operation, Payload.BEFORE, sight.before)
        checks.add_look(tx, operation, "before", Look(Answer.READ), operation.rule)
    if sight.planned:
        payloads.put_json(tx, operation, Payload.PLANNED, sight.planned)
    if operation.gate and not it.run.gated:
        runs.save_flags(tx, replace(it.run, gated=True))


def _attempt(it: Entrant, fallback: State) -> dict[str, Any]:
    waiter = it.request.waiter
    return {
        "owner": waiter.replica,
        "attempt": waiter.id,
        "sent_at": it.tx.now,
        "fallback": fallback,
        "session": waiter.session,
        "request": waiter.request,
    }


def _terms(it: Entrant, state: State) -> dict[str, Any]:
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


def _create(it: Entrant, state: State, detail: str | None = None) -> Operation:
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
    records.create(it.tx, operation)
    if intent.headers.values:
        payloads.put_json(it.tx, operation, Payload.HEADERS, intent.headers.for_probes)
    payloads.add(it.tx, operation, Payload.ARGUMENTS, jsonvalue.encode(intent.arguments))
    return operation
