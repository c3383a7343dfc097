"""The routes about the whole gateway: the write switch, accepting the ledger, and what observe mode found."""

from dataclasses import asdict

from gateway.config.fields import suggestion
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.features.modes import store as mode_store
from gateway.ledger import replicas, runs, stops
from gateway.operator import actions, resolutions
from gateway.operator.api.models.gateways import ObservedStopList, WriteStopList
from gateway.operator.api.routing import TIMES, ApiError, ApiRequest, NoteBody, Route
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs
from gateway.times import format_time


class SwitchBody(NoteBody, title="Switching"):
    upstream: str | None = None


async def list_switches(request: ApiRequest) -> JsonObject:
    """Where writes are stopped. An `upstream` of null is all of them. The `cause` says why."""
    within = request.time_range
    found = [stop for stop in await request.gateway.ledger.read(stops.switches) if stop.at in within]
    items = [
        {
            "upstream": stop.upstream,
            "cause": stop.cause,
            "at": format_time(stop.at),
            "by": stop.actor,
            "note": stop.note,
        }
        for stop in found
    ]
    return {"items": items, "next": None}


async def stop_writes(request: ApiRequest) -> JsonObject:
    """Refuses every new write to one upstream, or with none named to all."""
    return await _switch(request, stopped=True)


async def resume_writes(request: ApiRequest) -> JsonObject:
    """Takes back the stop on one upstream, or with none named the stop on all."""
    return await _switch(request, stopped=False)


async def _switch(request: ApiRequest, *, stopped: bool) -> JsonObject:
    body, actor, ledger = await request.body(SwitchBody), request.principal.name, request.gateway.ledger
    known = {*request.gateway.config.upstreams, *(stop.upstream for stop in await ledger.read(stops.switches))}
    if body.upstream is not None and body.upstream not in known:
        hint = suggestion(body.upstream, request.gateway.config.upstreams, "the upstreams are")
        raise ApiError(404, f"there is no upstream {body.upstream[:100]!r} ({hint})")
    causes = await ledger.read(lambda tx: resolutions.switch_causes(tx, body.upstream))
    resolutions.require_allowed(actions.STOP_WRITES if stopped else actions.RESUME_WRITES, causes)
    await ledger.write(lambda tx: stops.switch(tx, body.upstream, actor, body.note, stopped=stopped), first=True)
    logs.warning("writes_switched", stopped=stopped, upstream=body.upstream, operator=actor)
    return await list_switches(request)


async def accept_ledger(request: ApiRequest) -> JsonObject:
    """Lets writes go on with a ledger that was deleted, replaced, set back or restored.

    A retry of a write that the ledger has forgotten is then sent again.
    """
    body, actor = await request.body(NoteBody), request.principal.name

    def accept(tx: Transaction) -> int:
        tx.lock([replicas.LOCK])
        resolutions.require_allowed(actions.ACCEPT_LEDGER, resolutions.switch_causes(tx, None))
        since = next(stop.at for stop in stops.switches(tx) if stop.cause == runs.LEDGER_IN_DOUBT)
        replicas.accept_ledger(tx, actor, body.note)
        return since

    try:
        in_doubt_since = await request.gateway.ledger.write(accept, first=True)
    except LedgerUnavailable as error:
        if error.advice:
            raise ApiError(503, f"the ledger cannot be accepted yet. {error.advice}") from None
        raise
    logs.warning("ledger_accepted", operator=actor, in_doubt_since=format_time(in_doubt_since))
    return await list_switches(request)


async def list_observations(request: ApiRequest) -> JsonObject:
    """What enforcing would have stopped in observe mode, by tool and cause, the most frequent first."""
    await request.gateway.ledger.flush()
    within = request.time_range
    found = [item for item in await request.gateway.ledger.read(mode_store.summary) if item.last_at in within]
    return {"items": [asdict(item) | {"last_at": format_time(item.last_at)} for item in found], "next": None}


ROUTES = [
    Route("GET", "/v1/writes", list_switches, query=TIMES, gives=WriteStopList),
    Route.of(actions.STOP_WRITES, stop_writes, body=SwitchBody, gives=WriteStopList),
    Route.of(actions.RESUME_WRITES, resume_writes, body=SwitchBody, gives=WriteStopList),
    Route.of(actions.ACCEPT_LEDGER, accept_ledger, body=NoteBody, gives=WriteStopList),
    Route("GET", "/v1/observations", list_observations, query=TIMES, gives=ObservedStopList),
]
