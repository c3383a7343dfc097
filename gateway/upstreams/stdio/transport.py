"""Takes each HTTP request to the child that it belongs to."""

import asyncio
import sys
from collections.abc import Callable, Mapping

from mcp_types import INVALID_REQUEST, PROTOCOL_VERSION_META_KEY

from gateway import slices
from gateway.config.config import StdioServer, UpstreamConfig
from gateway.protocol import jsonvalue
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.scanning import Scan
from gateway.upstreams.stdio import responses
from gateway.upstreams.stdio.conversation import meta_of
from gateway.upstreams.stdio.pool import Pool
from gateway.upstreams.stdio.sensitive import SensitiveValues
from gateway.upstreams.stdio.session import Session
from gateway.upstreams.stdio.shared import Shared
from gateway.upstreams.transport import Response


class StdioTransport:
    def __init__(
        self,
        name: str,
        server: StdioServer,
        largest_answer: int,
        timeout: int,
        current: Callable[[], UpstreamConfig],
    ) -> None:
        """`current` gives the upstream's configuration, whose policy may be edited while its children run."""
        self._pool = Pool(name, server, largest_answer, timeout / 3000, SensitiveValues(current))
        self._sessions: dict[str, Session] = {}
        self._shared: dict[str, Shared] = {}
        self._starting_shared = asyncio.Lock()

    async def send(self, principal: str, method: str, headers: Mapping[str, str], body: bytes) -> Response:
        """Raises NotSent or MaybeSent."""
        if jsonvalue.needs_scan(body):
            body = jsonvalue.document(body, await slices.run(Scan(body, sys.maxsize).value()))
        message: JsonObject = jsonvalue.decode(body) if method == "POST" else {}
        is_request = "method" in message and message.get("id") is not None
        if is_request and message["method"] == "initialize":
            session = await self._pool.start(Session, principal, lambda ended: self._sessions.pop(ended.id))
            self._sessions[session.id] = session
            return await session.begin(message)
        if is_request and PROTOCOL_VERSION_META_KEY in meta_of(message):
            return await (await self._shared_by(principal)).post(message)
        if SESSION in headers:
            return await self._in_session(headers[SESSION], principal, method, message)
        if is_request:
            return responses.error(400, INVALID_REQUEST, "This request needs an Mcp-Session-Id: send initialize first")
        # Outside a session, an id in a notification could be that of any of the principal's callers.
        return responses.empty(202 if method == "POST" else 405)

    async def aclose(self) -> None:
        await self._pool.close()

    async def _in_session(self, name: str, principal: str, method: str, message: JsonObject) -> Response:
        session = self._sessions.get(name)
        if session is None or session.principal != principal or not session.open:
            return responses.error(404, INVALID_REQUEST, "Session not found: send initialize to start a new one")
        if method == "POST":
            return await session.post(message)
        if method == "GET":
            return session.listen()
        if method == "DELETE":
            session.close("its client ended the MCP session")
            return responses.empty(200)
        return responses.empty(405)

    async def _shared_by(self, principal: str) -> Shared:
        if shared := self._living(principal):
            return shared
        async with self._starting_shared:
            shared = self._living(principal) or await self._pool.start(Shared, principal, self._forget)
            self._shared[principal] = shared
            return shared

    def _living(self, principal: str) -> Shared | None:
        shared = self._shared.get(principal)
        return shared if shared and shared.child.alive else None

    def _forget(self, ended: Shared) -> None:
        if self._shared.get(ended.principal) is ended:
            del self._shared[ended.principal]
