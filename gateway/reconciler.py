"""Attends to what no caller is waiting for: open checks, approvals, and compensations. Any replica may."""

import asyncio
import contextlib
from functools import partial

from gateway.ledger import approvals, dossiers, records, runs, undos, wakeups
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.dossiers import Dossier
from gateway.ledger.sql import Transaction
from gateway.operations.findings import backoff
from gateway.operations.refusals import Refusal
from gateway.operations.states import State
from gateway.policy.checks import Then
from gateway.proxy import checking, errands
from gateway.proxy.gateway import Gateway
from gateway.runs import undoing
from gateway.telemetry import logs

POLL_SECONDS = 0.25
_AT_ONCE = 32


async def keep_reconciling(gateway: Gateway) -> None:
    while True:
        more = False
        with logs.surviving("reconciling_failed"), contextlib.suppress(LedgerUnavailable):
            more = not gateway.stopping and await _start_what_is_due(gateway)
        await asyncio.sleep(POLL_SECONDS / 10 if more else POLL_SECONDS)


async def _start_what_is_due(gateway: Gateway) -> bool:
    """True if there may be more."""
    room = max(_AT_ONCE - len(gateway.chores), 1)
    servers = tuple(upstream.id for upstream in gateway.config.upstreams.values())
    operations, compensating, overdue = await gateway.ledger.glance(
        lambda tx: (wakeups.due_operations(tx, servers, room), wakeups.due_runs(tx, room), undos.any_to_alarm(tx))
    )
    if overdue:
        await gateway.ledger.write(undos.alarm)
    if len(gateway.chores) >= _AT_ONCE:
        return False
    for operation, lock in operations:
        gateway.once(operation, partial(_attend, gateway, operation, lock))
    for run in compensating:
        gateway.once(run, partial(undoing.advance, gateway, run))
    return len(operations) == room


async def _attend(gateway: Gateway, operation_id: str, lock: bytes) -> None:
    def take(tx: Transaction) -> Dossier | None:
        return dossiers.of(tx, operation_id) if wakeups.take_operation(tx, operation_id) else None

    dossier = await gateway.ledger.write(take, [lock])
    if dossier and dossier.operation.state is State.HELD:
        await _attend_to_held(gateway, dossier)
    elif dossier and gateway.config.upstream_for(dossier.operation.server) is None:
        await gateway.ledger.write(lambda tx: records.amend(tx, records.reread(tx, dossier.operation), due_at=None))
    elif dossier:
        await checking.check(gateway, operation_id)


async def _attend_to_held(gateway: Gateway, dossier: Dossier) -> None:
    held, intent, delay = dossier.operation, dossier.intent_in(gateway.config), None
    request, run = await gateway.ledger.glance(lambda tx: (approvals.latest(tx, held), runs.get(tx, held.run)))
    agent = gateway.config.agent_named(held.principal)
    may = (
        agent
        and intent
        and agent.grant.has_upstream(intent.upstream)
        and agent.grant.has_tool(intent.upstream, held.tool)
    )
    live = request is not None and request.status is approvals.Status.APPROVED and dossier.read_at < request.expires_at
    to_send = request and live and request.terms.then is Then.SEND and dossier.whole and not held.undoes
    if agent and intent and may and to_send:
        outcome, delay = await errands.send(gateway, agent, run, intent, only=held.id), backoff(held.looks)
        if isinstance(outcome, Refusal):
            logs.warning("approved_not_sent", operation=held.id, tool=held.tool, reason=outcome.cause.reason)
    await gateway.ledger.write(lambda tx: approvals.come_back(tx, held, delay), [held.content])
