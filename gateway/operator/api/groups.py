"""The routes that settle, stop and resume a group of runs together."""

from gateway.ledger import stops
from gateway.operator.api.routing import ApiRequest, Noted, Problem, Route
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import settling
from gateway.telemetry import logs

_GROUP = "/v1/groups/{group:path}"


async def _sheet(asked: ApiRequest, *, afresh: bool) -> JsonObject:
    group = asked.path("group")
    whose = asked.whose | ({"name": asked.query["run"]} if "run" in asked.query else {})
    await asked.gateway.call_recorder.flush()
    sheet = await settling.group_sheet(asked.gateway, group, whose, asked.principal, afresh=afresh)
    if not sheet["runs"]:
        raise Problem(404, f"no run is in the group {group}")
    return sheet


async def show_group_settlement(asked: ApiRequest) -> JsonObject:
    """The group's sheet, from what is on record."""
    return await _sheet(asked, afresh=False)


async def settle_group(asked: ApiRequest) -> JsonObject:
    """The group's sheet, once its runs' probes have been asked afresh."""
    return await _sheet(asked, afresh=True)


async def _switch(asked: ApiRequest, *, stopped: bool) -> JsonObject:
    body, group, actor = await asked.body(Noted), asked.path("group"), asked.principal.name
    await asked.gateway.run_cache.change(lambda tx: stops.switch_group(tx, group, actor, body.note, stopped=stopped))
    logs.info("group_switched", group=group, stopped=stopped, operator=actor)
    return {"group": group, "stopped": stopped}


async def stop_group(asked: ApiRequest) -> JsonObject:
    """Refuses the calls of every run in the group, those that begin later too."""
    return await _switch(asked, stopped=True)


async def resume_group(asked: ApiRequest) -> JsonObject:
    """Lifts the group's stop. A run's own stop stays."""
    return await _switch(asked, stopped=False)


ROUTES = [
    Route("GET", f"{_GROUP}/settlement", show_group_settlement, for_agents=True, query=("principal",)),
    Route("POST", f"{_GROUP}/settlement", settle_group, for_agents=True, query=("principal",)),
    Route("POST", f"{_GROUP}/stop", stop_group, body=Noted),
    Route("POST", f"{_GROUP}/resume", resume_group, body=Noted),
]
