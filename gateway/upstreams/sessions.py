"""The gateway's own MCP sessions with upstreams: for probes, for undos, and for listing tools."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from gateway import __version__
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    LATEST_HANDSHAKE_VERSION,
    LATEST_MODERN_VERSION,
    PROTOCOL_VERSION_META_KEY,
)
from gateway.protocol.headers import SESSION, VERSION, Pairs, routing_headers
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import Received
from gateway.times import new_id
from gateway.upstreams.transport import MaybeSent, UpstreamFailure
from gateway.upstreams.upstream import Upstream

_CLIENT = {"name": "onceward", "version": __version__}
_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_MAX_SESSIONS = 64
_LONGEST_CAUSE = 1000
_PING_OR_CLOSE_SECONDS = 2
_OPEN_SECONDS = 30


class NoHandshake(MaybeSent):
    """The server answered, and would not begin a legacy session."""


@dataclass(frozen=True, slots=True)
class UpstreamSession:
    """All that a request needs in order to be understood: a legacy session, or the modern envelope."""

    upstream: Upstream
    principal: str
    headers: dict[str, str]
    envelope: JsonObject | None = None

    async def request(self, method: str, params: JsonObject) -> tuple[dict[str, str], JsonObject]:
        headers = dict(self.headers)
        if self.envelope is not None:
            headers |= await routing_headers(method, params)
            params = {**params, "_meta": self.envelope}
        return headers, {"jsonrpc": "2.0", "id": new_id("onceward"), "method": method, "params": params}

    async def ask(self, method: str, params: JsonObject, headers: dict[str, str] | None = None) -> Received:
        """Raises NotSent or MaybeSent."""
        own, request = await self.request(method, params)
        return await self.upstream.ask(self.principal, own | (headers or {}), request)

    def reaches(self, upstream: Upstream, headers: Mapping[str, str]) -> bool:
        """Whether this session leads to the same server and account as a write with these headers."""
        return self.upstream is upstream and _account(upstream, self.headers) == _account(upstream, headers)

    async def hang_up(self) -> None:
        if SESSION in self.headers:
            with contextlib.suppress(UpstreamFailure, TimeoutError):
                async with (
                    asyncio.timeout(_PING_OR_CLOSE_SECONDS),
                    self.upstream.send(self.principal, "DELETE", self.headers) as reply,
                ):
                    await reply.drain()


def _account(upstream: Upstream, headers: Mapping[str, str]) -> Pairs:
    return tuple(upstream.config.caller_headers.of(headers).for_probes.items())


async def modern(upstream: Upstream, principal: str, account: Pairs = ()) -> UpstreamSession:
    envelope = {
        PROTOCOL_VERSION_META_KEY: LATEST_MODERN_VERSION,
        CLIENT_CAPABILITIES_META_KEY: {},
        CLIENT_INFO_META_KEY: _CLIENT,
    }
    return UpstreamSession(upstream, principal, dict(account) | _HEADERS | {VERSION: LATEST_MODERN_VERSION}, envelope)


async def legacy(upstream: Upstream, principal: str, account: Pairs = ()) -> UpstreamSession:
    """Opens a session with the `initialize` handshake. Raises NotSent or MaybeSent."""
    offer = {"protocolVersion": LATEST_HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": _CLIENT}
    headers, hello = await UpstreamSession(upstream, principal, dict(account) | _HEADERS).request("initialize", offer)
    async with upstream.send(principal, "POST", headers, jsonvalue.encode(hello)) as reply:
        answer = await reply.answer_to(hello["id"])
    if answer is None or messages.failed(answer.body):
        # Where the server is `onceward connect`, its refusal names the cause. Another server's words may hold a secret.
        if answer and (said := str(as_object(answer.body.get("error")).get("message"))).startswith("[onceward:"):
            raise NoHandshake(said[:_LONGEST_CAUSE])
        refused = answer is not None or reply.status in (400, 404)
        raise (NoHandshake if refused else MaybeSent)(f"it did not accept initialize (HTTP {reply.status})")
    version = as_object(answer.body["result"]).get("protocolVersion")
    headers[VERSION] = version if isinstance(version, str) and version.isprintable() else LATEST_HANDSHAKE_VERSION
    if session := dict(reply.headers).get(SESSION.encode()):
        headers[SESSION] = session.decode("latin-1")
    ready = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    async with upstream.send(principal, "POST", headers, jsonvalue.encode(ready)) as reply:
        await reply.drain()
    return UpstreamSession(upstream, principal, headers)


class UpstreamSessions:
    """Keeps one session open for each upstream, principal and account, since each costs a stdio server a process."""

    def __init__(self) -> None:
        self._open: dict[tuple[Upstream, str, Pairs], UpstreamSession] = {}
        self._opening: dict[str, asyncio.Lock] = {}

    async def to(self, upstream: Upstream, principal: str, headers: Mapping[str, str]) -> UpstreamSession:
        """The open session, or a new one, for the account that a write's `headers` name. Raises UpstreamFailure."""
        account = _account(upstream, headers)
        async with self._opening.setdefault(upstream.name, asyncio.Lock()):
            session = self._open.pop((upstream, principal, account), None)
            try:
                session = session or await legacy(upstream, principal, account)
            except NoHandshake:
                session = await modern(upstream, principal, account)
            self._open[upstream, principal, account] = session
            if len(self._open) > _MAX_SESSIONS:
                await self._open.pop(next(iter(self._open))).hang_up()
            return session

    async def tried(self, upstream: Upstream, principal: str, headers: Mapping[str, str]) -> UpstreamSession:
        """Pings a kept session before giving it out, so that a write is not spent on finding that it has gone.

        Raises UpstreamFailure or TimeoutError.
        """
        if (
            session := self._open.get((upstream, principal, _account(upstream, headers)))
        ) and SESSION in session.headers:
            try:
                async with asyncio.timeout(_PING_OR_CLOSE_SECONDS):
                    alive = not messages.failed((await session.ask("ping", {})).body)
            except (UpstreamFailure, TimeoutError):
                alive = False
            if not alive:
                self.forget(session)
        async with asyncio.timeout(_OPEN_SECONDS):
            return await self.to(upstream, principal, headers)

    def forget(self, session: UpstreamSession) -> None:
        self._open = {key: other for key, other in self._open.items() if other is not session}

    async def close(self, upstreams: list[Upstream]) -> None:
        closing = [self._open.pop(key) for key in list(self._open) if key[0] in upstreams]
        await asyncio.gather(*(session.hang_up() for session in closing))
