"""Runs probes: before a write, and after one to settle, confirm or contradict it."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from gateway.config.conditions import CannotEvaluate
from gateway.config.rules import Rule
from gateway.core.identity import Intent
from gateway.core.operation import PROBED, Operation, State, Verification
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.features.plans.settings import Condition
from gateway.features.probes import comparison_actions, observation_store
from gateway.features.probes import store as probe_store
from gateway.features.probes.observation_store import Reading
from gateway.features.probes.read_actions import ask, is_stdio, read
from gateway.features.probes.rules import (
    Finding,
    Preflight,
    ProbeAnswer,
    ProbeResult,
    before_can_tell,
    change_between,
    judge_expect,
    judge_verify,
    preflight_of,
    unmet,
)
from gateway.features.undo import store as undo_store
from gateway.features.undo.settings import UndoKind
from gateway.ledger import details, operations
from gateway.ledger.details import OperationDetails
from gateway.pipeline.gateway import Gateway
from gateway.protocol.headers import SESSION, CallerHeaders
from gateway.telemetry import logs
from gateway.times import SECOND
from gateway.upstreams.sessions import UpstreamSession


async def evaluate_condition(
    gateway: Gateway,
    principal: str,
    run: str | None,
    headers: CallerHeaders,
    condition: Condition,
    callers_session: UpstreamSession | None = None,
) -> tuple[bool | None, str]:
    """Whether one of a plan's conditions holds, or None if that cannot be told, and the same in words."""
    if condition.is_removed:
        return None, "its values have been erased or pruned"
    upstream = condition.upstream or next(iter(gateway.upstreams))
    intent = Intent(principal, upstream, condition.tool, condition.args, run, headers=headers)
    reading = await read(gateway, intent, callers_session)
    try:
        holds = None if reading.failure else condition.compiled.holds(intent.variables | {"state": reading.state})
    except CannotEvaluate as error:
        return None, str(error)
    return holds, reading.failure or f"`{condition.require}` is {str(holds).lower()} for what {condition.tool} gives"


async def preflight(
    gateway: Gateway, intent: Intent, rule: Rule, start: Sequence[Condition], callers_session: UpstreamSession
) -> Preflight:
    for condition in start:
        holds, words = await evaluate_condition(
            gateway, intent.principal, intent.run, intent.headers, condition, callers_session
        )
        if not holds:
            return unmet(f"a start condition of the run's plan is not met: {words}")
    # This may wait for earlier writes to show, so `before` reads after it.
    baselines = await comparison_actions.read_baselines(gateway, intent, rule, callers_session)
    reading = await ask(gateway, intent, rule.before, intent.variables, callers_session) if rule.before else None
    return replace(preflight_of(intent, rule, reading), baselines=baselines)


_CALLERS_WAIT_SECONDS = 3


async def verify(gateway: Gateway, operation_id: str, callers_session: UpstreamSession | None = None) -> Operation:
    """Asks an operation's probes once, and returns the operation afterwards. Raises LedgerUnavailable."""
    stored = await gateway.ledger.read_inline(lambda tx: details.details_of(tx, operation_id))
    probed, rule = stored.operation, stored.rule_in(gateway.config)
    if (intent := _write_of(gateway, stored, callers_session)) is None:
        # Only a gateway that serves its server can ask.
        return probed
    finding, callers_session = (
        Finding(stored.read_at, rule.digest),
        gateway.probe_sessions.get(probed.id, callers_session),
    )
    compared: Reading | None = None
    if probed.state in PROBED and rule.verify and rule.verify.compare:
        finding, compared = await comparison_actions.find(
            gateway, stored, intent, rule.verify, finding, callers_session
        )
    if probed.state in PROBED:
        finding = await _find(gateway, stored, intent, rule, finding, callers_session)
        finding = replace(finding, lag=finding.lag + stored.overcount)
    if probed.state not in PROBED or not (finding.verify or finding.expect or probed.due_at):
        return probed
    undo_action = stored.undo_action_in(gateway.config, finding.seen) if rule.undo else None

    def record(tx: Transaction) -> Operation:
        if compared:
            observation_store.record(tx, probed, compared)
        checked = probe_store.record(tx, probed, finding)
        if compared and checked.state is State.NOT_APPLIED and checked.revision == probed.revision + 1:
            # It may land yet, and its retry would then make two.
            checked = operations.amend(tx, checked, due_at=tx.now + SECOND, looks=2)
        if (
            undo_action
            and checked.state is State.SUCCEEDED
            and finding.verify
            and finding.verify.answer is ProbeAnswer.APPLIED
        ):
            undo_store.store_action(tx, checked, undo_action)
        return checked

    checked = await gateway.ledger.write(record, [probed.content], brief=True)
    # An HTTP server has many ways of saying that the caller's session has ended.
    failed = finding.verify and finding.seen is None and callers_session and not is_stdio(callers_session)
    if checked.due_at is None or failed:
        gateway.probe_sessions.pop(checked.id, None)
    if checked.checked is Verification.CONTRADICTED and probed.checked is Verification.UNCHECKED:
        logs.warning("contradicted", operation=checked.id, tool=checked.tool)
    elif checked.state is not probed.state and checked.owner is None:
        logs.info("settled", operation=checked.id, tool=checked.tool, state=checked.state)
    return checked


def _write_of(gateway: Gateway, stored: OperationDetails, callers_session: UpstreamSession | None) -> Intent | None:
    """The write's intent. An operation of ledger format 0001 kept no headers, so its retry's are used."""
    if callers_session and stored.operation.headers is None:
        stored = replace(stored, headers=callers_session.headers)
    return stored.intent_in(gateway.config)


def remember_session(gateway: Gateway, operation: Operation, rule: Rule, session: UpstreamSession) -> None:
    """Another session may show another state. A stdio server's often does, and a comparison would see a change."""
    if SESSION in session.headers and (rule.comparisons or is_stdio(session)):
        gateway.probe_sessions.put(operation.id, session)


async def verify_briefly(gateway: Gateway, operation: Operation, callers_session: UpstreamSession) -> Operation:
    """`verify` for a client that is waiting. A slow probe goes on in the background."""

    async def quietly() -> Operation:
        with contextlib.suppress(LedgerUnavailable):
            return await verify(gateway, operation.id, callers_session)
        return operation

    done, _ = await asyncio.wait([gateway.spawn(quietly())], timeout=_CALLERS_WAIT_SECONDS)
    return next((task.result() for task in done if not task.cancelled() and not task.exception()), operation)


async def _find(
    gateway: Gateway,
    stored: OperationDetails,
    intent: Intent,
    rule: Rule,
    finding: Finding,
    callers_session: UpstreamSession | None,
) -> Finding:
    operation, variables, reading = stored.operation, stored.variables, None
    if (verify := rule.verify) and not verify.compare:
        reading = await ask(gateway, intent, verify, variables, callers_session)
        result = judge_verify(
            verify, variables, reading, doubt_before=bool(stored.before) and before_can_tell(rule, operation)
        )
        seen = None if reading.failure else {"state": reading.state}
        finding = replace(finding, verify=result, seen=seen, lag=verify.absent_after or finding.lag)
    elif operation.undoes and not verify:
        finding = replace(finding, verify=await _is_gone(gateway, operation.undoes, callers_session))
    if stored.planned and rule.expect:
        same = (
            rule.before
            and verify
            and (rule.before.tool, rule.before.args, rule.before.upstream)
            == (verify.tool, verify.args, verify.upstream)
        )
        after, probe = reading if same or rule.before is None else None, rule.before or verify
        if after is None and probe:
            after = await ask(gateway, intent, probe, variables, callers_session)
        if after:
            finding = replace(finding, expect=judge_expect(stored.planned, stored.before, after))
        if after and not after.failure:
            change = {"change": change_between(stored.before["state"], after.state)} if stored.before else {}
            # The change is what the write did. What others do to the state later is drift.
            if stored.seen and operation.checked is not Verification.UNCHECKED:
                change = {"change": stored.seen.get("change", {})}
            finding = replace(finding, seen=(finding.seen or {"state": after.state}) | change)
    return finding


async def _is_gone(gateway: Gateway, undone: str, callers_session: UpstreamSession | None) -> ProbeResult | None:
    """An undo with no probe of its own is confirmed by the absence of what it undid. Nothing refutes it."""
    stored, order = await gateway.ledger.read_inline(
        lambda tx: (details.details_of(tx, undone), undo_store.get(tx, undone))
    )
    verify, intent = stored.rule_in(gateway.config).verify, stored.intent_in(gateway.config)
    if not (intent and verify and verify.applied and verify.absent and order and order.kind is UndoKind.REVERSE):
        return None
    reading = await ask(gateway, intent, verify, stored.variables, callers_session)
    result = judge_verify(verify, stored.variables, reading, doubt_before=False)
    # An effect that was never seen may only be slow to show.
    if result.answer is ProbeAnswer.ABSENT and stored.operation.checked is Verification.CONFIRMED:
        return ProbeResult(ProbeAnswer.APPLIED, f"the effect of {undone} is gone")
    return ProbeResult(ProbeAnswer.CANNOT_TELL, result.detail or f"the effect of {undone} has not been seen to go")
