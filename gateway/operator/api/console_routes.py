"""The routes by which a command leads a person to the console: what waits there, and a link that signs in."""

from gateway.ledger import inbox
from gateway.links import Links
from gateway.operator.api.models.gateways import ConsoleLink, InboxCounts
from gateway.operator.api.routing import ApiRequest, Route
from gateway.protocol.jsonvalue import JsonObject


async def count_waiting(request: ApiRequest) -> JsonObject:
    """How many items of each kind wait for a person in the console's inbox. Counting stops at 100."""
    return {kind.value: count for kind, count in (await request.gateway.ledger.read(inbox.counts)).items()}


async def make_console_link(request: ApiRequest) -> JsonObject:
    """A `path` that signs a browser in to the console as the caller. It works once, within two minutes."""
    from gateway.operator.console import sessions

    token = request.http.headers["authorization"].partition(" ")[2].strip()
    return {"path": Links().to("sign-in", ticket=sessions.ticket_for(request.gateway, token))}


ROUTES = [
    Route("GET", "/v1/inbox", count_waiting, gives=InboxCounts),
    Route("POST", "/v1/console/link", make_console_link, gives=ConsoleLink),
]
