"""The route that says what enforcing would have stopped."""

from dataclasses import asdict

from gateway.features.modes import store as mode_store
from gateway.operator.api.routing import ApiRequest, Route
from gateway.protocol.jsonvalue import JsonObject
from gateway.times import format_time


async def list_observations(asked: ApiRequest) -> JsonObject:
    """What enforcing would have stopped in observe mode, by tool and cause, the most frequent first."""
    await asked.gateway.ledger.flush()
    found = await asked.gateway.ledger.read(mode_store.summary)
    return {"items": [asdict(item) | {"last_at": format_time(item.last_at)} for item in found], "next": None}


ROUTES = [Route("GET", "/v1/observations", list_observations)]
