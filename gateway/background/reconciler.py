"""Starts the probes, approved calls and undos that are due with no caller waiting. Every replica runs it."""

import asyncio
import contextlib
from functools import partial

from gateway.core.operation import State
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.features.approvals import actions as approval_actions
from gateway.features.probes import actions as probe_actions
from gateway.features.probes import duplicate_actions
from gateway.features.undo import actions as undo_actions
from gateway.features.undo import store as undo_store
from gateway.ledger import details, operations, schedule
from gateway.ledger.details import OperationDetails
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import logs

POLL_SECONDS = 0.25
_AT_ONCE = 32


async def keep_reconciling(gateway: Gateway) -> None:
    while True:
        more = False
        with logs.log_and_continue("reconciling_failed"), contextlib.suppress(LedgerUnavailable):
            more = not gateway.stopping and await _start_what_is_due(gateway)
        await asyncio.sleep(POLL_SECONDS / 10 if more else POLL_SECONDS)


async def _start_what_is_due(gateway: Gateway) -> bool:
    """Starts as many jobs as there is room for. True if more may be due."""
    room = max(_AT_ONCE - len(gateway.jobs), 1)
    upstreams = gateway.config.upstreams.values()
    former_ids = [former.name for upstream in upstreams for former in upstream.former_ids]
    servers = (*(upstream.id for upstream in upstreams), *former_ids)
    operations, compensating, overdue = await gateway.ledger.read_inline(
        lambda tx: (
            schedule.due_operations(tx, servers, room),
            schedule.due_runs(tx, room),
            undo_store.any_overdue(tx),
        )
    )
    if overdue:
        await gateway.ledger.write(undo_store.report_overdue)
    if len(gateway.jobs) >= _AT_ONCE:
        return False
    for operation, lock in operations:
        gateway.spawn_once(operation, partial(_reconcile, gateway, operation, lock))
    for run in compensating:
        gateway.spawn_once(run, partial(undo_actions.advance, gateway, run))
    return len(operations) == room


async def _reconcile(gateway: Gateway, operation_id: str, lock: bytes) -> None:
    def take(tx: Transaction) -> OperationDetails | None:
        return details.details_of(tx, operation_id) if schedule.take_operation(tx, operation_id) else None

    stored = await gateway.ledger.write(take, [lock])
    if stored and stored.operation.state is State.HELD:
        await approval_actions.send_or_expire(gateway, stored)
    elif stored and gateway.config.upstream_for(stored.operation.server) is None:
        await gateway.ledger.write(
            lambda tx: operations.amend(tx, operations.reread(tx, stored.operation), due_at=None)
        )
    elif stored and stored.operation.state is State.NOT_APPLIED:
        await duplicate_actions.look_for_duplicate(gateway, stored)
    elif stored:
        await probe_actions.verify(gateway, operation_id)
