"""Gets a write's verdict from the ledger, doing in between whatever the ledger needs done first."""

import asyncio
import dataclasses

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.call import Call, RunContext
from gateway.core.decide import Action
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.loops.rules import Loop
from gateway.features.probes import actions as probe_actions
from gateway.features.probes.rules import Preflight
from gateway.ledger import finish
from gateway.ledger.delivery import Waiter
from gateway.pipeline import claim as pipeline_claim
from gateway.pipeline import metadata
from gateway.pipeline.checks import ClaimRequest
from gateway.pipeline.claim import ClaimResult
from gateway.pipeline.exchange import Exchange

_WAITS = (Action.WAIT, Action.CHECK_LATER)
_PROBE_PAUSE = 0.5
_WAIT_PAUSES = (0.002, 0.005, 0.01, 0.02, 0.05, *[0.1] * 10, *[0.25] * 48)
"""Longer in all than a lease, after which a dead replica's callers count as gone."""


class Claimed(Struct, frozen=True, gc=False):
    verdict: ClaimResult
    waiter: Waiter
    term: int
    """Of the lease under which it was made."""
    sight: Preflight | None


async def claim(
    exchange: Exchange,
    call: Call,
    run_context: RunContext,
    *,
    hindrance: Refusal | None = None,
    loop: Loop | None = None,
    deadline: float | None = None,
    only: str | None = None,
) -> Claimed:
    """Raises LedgerUnavailable."""
    gateway, trace, pauses = exchange.gateway, exchange.trace, iter(_WAIT_PAUSES)
    trace_id, span_id = (trace.id, trace.span.id) if trace else (None, None)
    ceiling = None if call.intent.undoes else exchange.upstream.config.ceiling_for(exchange.agent)
    reason, arrived, sight, checked_at, looked = metadata.reason_of(exchange), None, None, None, None
    while True:
        term = await gateway.replica.term()
        busy = gateway.busy(exchange.principal, exchange.upstream.name)
        obstacle = Refusal(Cause.OVERLOADED, detail=busy) if busy else hindrance
        request = ClaimRequest(
            call,
            run_context,
            exchange.new_waiter(),
            trace_id,
            span_id,
            arrived=arrived,
            hindrance=obstacle,
            observing=exchange.observing,
            loop=loop,
            ceiling=ceiling,
            reason=reason,
            sight=sight,
            checked_at=checked_at,
            only=only,
        )
        verdict = await _commit(exchange, request)
        decision, arrived = verdict.decision, verdict.arrived
        if decision.action is Action.LOOK:
            looked, run_context, loop = _merged(looked, verdict), replace(run_context, counted=True), None
            intent, rule = verdict.call.intent, verdict.call.rule
            sight = dataclasses.replace(
                await probe_actions.preflight(gateway, intent, rule, verdict.start, exchange.line), of=intent
            )
        elif decision.action is Action.CHECK and decision.operation:
            await probe_actions.verify_briefly(gateway, decision.operation, exchange.line)
            sight, checked_at = None, verdict.at
        elif decision.action in _WAITS and (pause := next(pauses, None)) and _patient(exchange, deadline):
            sight = None
            if decision.action is Action.CHECK_LATER:
                checked_at, pause = None, _PROBE_PAUSE
            await asyncio.sleep(pause)
        else:
            return Claimed(_merged(looked, verdict), request.waiter, term, sight)


def _merged(earlier: ClaimResult | None, verdict: ClaimResult) -> ClaimResult:
    """A call is counted, and warned, the first time that it is decided."""
    if earlier is None:
        return verdict
    return replace(verdict, free=verdict.free or earlier.free, warning=verdict.warning or earlier.warning)


def _patient(exchange: Exchange, deadline: float | None) -> bool:
    return not exchange.caller.gone and (deadline is None or asyncio.get_running_loop().time() <= deadline)


async def _commit(exchange: Exchange, request: ClaimRequest) -> ClaimResult:
    ledger, locks, waiter = exchange.gateway.ledger, request.locks, request.waiter
    try:
        return await ledger.write(lambda tx: pipeline_claim.claim(tx, request), locks, brief=True)
    except LedgerUnavailable as error:
        if error.in_doubt:
            ledger.write_later(lambda tx: finish.withdraw(tx, waiter, locks), locks, retry=True)
        raise
