"""Knows which questions each client can put to its user. An older revision says so only once, in `initialize`."""

from msgspec.structs import replace

from gateway.bounded import BoundedDict
from gateway.pipeline.request import Request
from gateway.protocol.constants import CLIENT_CAPABILITIES_META_KEY
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import JsonObject, as_object

_MOST_CLIENTS = 10_000


class ClientCapabilities:
    def __init__(self) -> None:
        self._declared = BoundedDict[tuple[bytes, str], JsonObject](_MOST_CLIENTS)

    def of(self, request: Request) -> JsonObject:
        """Empty for a client that began its MCP session elsewhere, or before a restart."""
        if request.message.modern:
            return as_object(request.message.meta.get(CLIENT_CAPABILITIES_META_KEY))
        return self._declared.get(_client_of(request), {})

    def note(self, initialize: Request, session: str | None) -> None:
        in_session = replace(initialize, headers=initialize.headers | {SESSION: session}) if session else initialize
        elicitation = as_object(initialize.message.params.get("capabilities")).get("elicitation")
        self._declared.pop(client := _client_of(in_session), None)
        if isinstance(elicitation, dict):
            self._declared.put(client, {"elicitation": {mode: {} for mode in ("form", "url") if mode in elicitation}})


def _client_of(request: Request) -> tuple[bytes, str]:
    """Where the server keeps no MCP sessions, only the User-Agent tells a principal's clients apart."""
    return request.session, request.headers.get("user-agent", "")[:200]
