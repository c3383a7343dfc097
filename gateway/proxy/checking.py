"""Holds an operation that has been sent against the upstream's state."""

import asyncio
import contextlib
from dataclasses import replace

from gateway.ledger import checks, dossiers, undos
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.dossiers import Dossier
from gateway.ledger.sql import Transaction
from gateway.operations.findings import Answer, Finding, Look, before_can_tell, change_between, expect_look, verify_look
from gateway.operations.identity import Intent
from gateway.operations.states import PROBED, Check, Operation, State
from gateway.policy.checks import UndoKind
from gateway.policy.config import StdioServer
from gateway.policy.rules import Rule
from gateway.protocol.headers import SESSION
from gateway.proxy import probes
from gateway.proxy.gateway import Gateway
from gateway.telemetry import logs
from gateway.upstreams.lines import Line

_CALLERS_WAIT_SECONDS = 3
_MOST_REMEMBERED = 10_000


async def check(gateway: Gateway, operation_id: str, via: Line | None = None) -> Operation:
    """Asks its probes once, and gives the operation as that leaves it. Raises LedgerUnavailable."""
    dossier = await gateway.ledger.glance(lambda tx: dossiers.of(tx, operation_id))
    probed, rule = dossier.operation, dossier.rule_in(gateway.config)
    if (intent := _write_of(gateway, dossier, via)) is None:
        # Only a gateway that serves its server can ask.
        return probed
    finding, via = Finding(dossier.read_at, rule.digest), gateway.sent_on.get(probed.id, via)
    if probed.state in PROBED:
        finding = await _find(gateway, dossier, intent, rule, finding, via)
        finding = replace(finding, lag=finding.lag + dossier.unmeasured)
    if probed.state not in PROBED or not (finding.verify or finding.expect or probed.due_at):
        return probed
    remedy = dossier.remedy_in(gateway.config, finding.seen) if rule.undo else None

    def record(tx: Transaction) -> Operation:
        checked = checks.record(tx, probed, finding)
        if remedy and checked.state is State.SUCCEEDED and finding.verify and finding.verify.answer is Answer.APPLIED:
            undos.keep_remedy(tx, checked, remedy)
        return checked

    checked = await gateway.ledger.write(record, [probed.content], brief=True)
    if checked.due_at is None:
        gateway.sent_on.pop(checked.id, None)
    if checked.checked is Check.CONTRADICTED and probed.checked is Check.UNCHECKED:
        logs.warning("contradicted", operation=checked.id, tool=checked.tool)
    elif checked.state is not probed.state and checked.owner is None:
        logs.info("settled", operation=checked.id, tool=checked.tool, state=checked.state)
    return checked


def _write_of(gateway: Gateway, dossier: Dossier, via: Line | None) -> Intent | None:
    """An operation of ledger format 0001 kept no headers. Those of its retry are the best guess."""
    if via and dossier.operation.headers is None:
        dossier = replace(dossier, headers=via.headers)
    return dossier.intent_in(gateway.config)


def remember(gateway: Gateway, operation: Operation, line: Line) -> None:
    if SESSION in line.headers and isinstance(line.upstream.config.server, StdioServer):
        gateway.sent_on[operation.id] = line
        if len(gateway.sent_on) > _MOST_REMEMBERED:
            del gateway.sent_on[next(iter(gateway.sent_on))]


async def check_briefly(gateway: Gateway, operation: Operation, via: Line) -> Operation:
    """For a caller who is waiting. A slow probe goes on without it."""

    async def quietly() -> Operation:
        with contextlib.suppress(LedgerUnavailable):
            return await check(gateway, operation.id, via)
        return operation

    done, _ = await asyncio.wait([gateway.spawn(quietly())], timeout=_CALLERS_WAIT_SECONDS)
    return next((task.result() for task in done if not task.cancelled() and not task.exception()), operation)


async def _find(
    gateway: Gateway, dossier: Dossier, intent: Intent, rule: Rule, finding: Finding, via: Line | None
) -> Finding:
    operation, variables, reading = dossier.operation, dossier.variables, None
    if verify := rule.verify:
        reading = await probes.ask(gateway, intent, verify, variables, via)
        look = verify_look(
            verify, variables, reading, doubt_before=bool(dossier.before) and before_can_tell(rule, operation)
        )
        seen = None if reading.failure else {"state": reading.state}
        finding = replace(finding, verify=look, seen=seen, lag=verify.absent_after or finding.lag)
    elif operation.undoes:
        finding = replace(finding, verify=await _is_gone(gateway, operation.undoes, via))
    if dossier.planned and rule.expect:
        same = (
            rule.before
            and verify
            and (rule.before.tool, rule.before.args, rule.before.upstream)
            == (verify.tool, verify.args, verify.upstream)
        )
        after = (
            reading if same or rule.before is None else await probes.ask(gateway, intent, rule.before, variables, via)
        )
        if after:
            finding = replace(finding, expect=expect_look(dossier.planned, dossier.before, after))
        if after and not after.failure:
            change = {"change": change_between(dossier.before["state"], after.state)} if dossier.before else {}
            # The change is what the write did. What others do to the state later is drift.
            if dossier.seen and operation.checked is not Check.UNCHECKED:
                change = {"change": dossier.seen.get("change", {})}
            finding = replace(finding, seen=(finding.seen or {"state": after.state}) | change)
    return finding


async def _is_gone(gateway: Gateway, undone: str, via: Line | None) -> Look | None:
    """An undo with no probe of its own is confirmed by the absence of what it undid. Nothing refutes it."""
    dossier, order = await gateway.ledger.glance(lambda tx: (dossiers.of(tx, undone), undos.get(tx, undone)))
    verify, intent = dossier.rule_in(gateway.config).verify, dossier.intent_in(gateway.config)
    if not (intent and verify and verify.absent and order and order.kind is UndoKind.REVERSE):
        return None
    reading = await probes.ask(gateway, intent, verify, dossier.variables, via)
    look = verify_look(verify, dossier.variables, reading, doubt_before=False)
    # An effect that was never seen may only be slow to show.
    if look.answer is Answer.ABSENT and dossier.operation.checked is Check.CONFIRMED:
        return Look(Answer.APPLIED, f"the effect of {undone} is gone")
    return Look(Answer.CANNOT_TELL, look.detail or f"the effect of {undone} has not been seen to go")
