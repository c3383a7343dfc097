"""The routes of the switch that stops all writes, to one upstream or to every one."""

from gateway.config.fields import suggestion
from gateway.db.database import LedgerUnavailable
from gateway.ledger import continuity, stops
from gateway.operator.api.routing import ApiRequest, Noted, Problem, Route
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs
from gateway.times import format_time


class Switching(Noted):
    upstream: str | None = None


async def list_switches(asked: ApiRequest) -> JsonObject:
    """Where writes are stopped. An `upstream` of null is all of them. The `cause` says why."""
    found = await asked.gateway.ledger.read(stops.switches)
    items = [
        {"upstream": it.upstream, "cause": it.cause, "at": format_time(it.at), "by": it.actor, "note": it.note}
        for it in found
    ]
    return {"items": items, "next": None}


async def stop_writes(asked: ApiRequest) -> JsonObject:
    """Refuses every new write to one upstream, or with none named to all."""
    return await _switch(asked, stopped=True)


async def resume_writes(asked: ApiRequest) -> JsonObject:
    """Takes back the stop on one upstream, or with none named the stop on all."""
    return await _switch(asked, stopped=False)


async def _switch(asked: ApiRequest, *, stopped: bool) -> JsonObject:
    body, actor, ledger = await asked.body(Switching), asked.principal.name, asked.gateway.ledger
    known = {*asked.gateway.config.upstreams, *(stop.upstream for stop in await ledger.read(stops.switches))}
    if body.upstream is not None and body.upstream not in known:
        hint = suggestion(body.upstream, asked.gateway.config.upstreams, "the upstreams are")
        raise Problem(404, f"there is no upstream {body.upstream[:100]!r} ({hint})")
    if not stopped and body.upstream is None:
        causes = {stop.cause for stop in await ledger.read(stops.switches) if stop.upstream is None}
        if causes == {stops.LEDGER_IN_DOUBT}:
            raise Problem(409, f"writes are stopped because the ledger may have forgotten some. {stops.WAY_ON}")
    await ledger.write(lambda tx: stops.switch(tx, body.upstream, actor, body.note, stopped=stopped), first=True)
    logs.warning("writes_switched", stopped=stopped, upstream=body.upstream, operator=actor)
    return await list_switches(asked)


async def accept_ledger(asked: ApiRequest) -> JsonObject:
    """Lets writes go on with a ledger that was deleted, replaced, set back or restored.

    A retry of a write that the ledger has forgotten is then sent again.
    """
    body, actor = await asked.body(Noted), asked.principal.name
    try:
        doubt = await asked.gateway.ledger.write(lambda tx: continuity.accept(tx, actor, body.note), first=True)
    except LedgerUnavailable as error:
        if error.advice:
            raise Problem(503, f"the ledger cannot be accepted yet. {error.advice}") from None
        raise
    logs.warning("ledger_accepted", operator=actor, in_doubt_since=format_time(doubt.at))
    return await list_switches(asked)


ROUTES = [
    Route("GET", "/v1/writes", list_switches),
    Route("POST", "/v1/writes/stop", stop_writes, body=Switching),
    Route("POST", "/v1/writes/resume", resume_writes, body=Switching),
    Route("POST", "/v1/ledger/accept", accept_ledger, body=Noted),
]
