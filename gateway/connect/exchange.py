"""Does for one window what a Streamable HTTP client does: keeps its MCP session, its streams and its headers."""

import asyncio
import contextlib
from collections.abc import Callable

from gateway.auth.authentication import Denied
from gateway.config.config import HttpServer
from gateway.config.document import BadConfig
from gateway.config.rules import Effect
from gateway.connect.entries import TOKEN_VARIABLE, RunningEntry
from gateway.connect.link import LinkClient, OnMessage
from gateway.connect.places import Place, Places
from gateway.db.database import LedgerUnavailable
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.handle import handle
from gateway.pipeline.request import HungUp, Request
from gateway.protocol import headers as http
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import PROTOCOL_VERSION_META_KEY
from gateway.protocol.jsonvalue import Json, as_object
from gateway.protocol.messages import NO_MESSAGE, Message, Rejected
from gateway.upstreams.upstream import Upstream

_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 30.0
_WRITES_POLL_SECONDS = 0.1


class Exchange:
    def __init__(
        self, gateway: Gateway, places: Places, name: str, entry: RunningEntry, print_line: Callable[[bytes], None]
    ) -> None:
        """Raises BadConfig."""
        self.name = name
        self.session: str | None = None
        """As the client would have been given it over HTTP."""
        self.version: str | None = None
        self.place: Place = places.place_of(entry)
        self._gateway = gateway
        self._places = places
        self._entry = entry
        self._print_line = print_line
        self._upstream: Upstream | None = None
        self._sessions: set[bytes] = set()
        """Each that this window has had, as the ledger names them."""

    def use_roots(self, roots: Json) -> None:
        """Raises BadConfig."""
        self.place = self._places.place_of(self._entry, roots)

    async def send(
        self, client: LinkClient, message: Message = NO_MESSAGE, method: str = "POST", last_event: str | None = None
    ) -> None:
        """Takes one request through the pipeline. Its answer goes to `client`."""
        self._gateway.clients.add(client)
        try:
            request = await self._request(message, method, last_event)
            self._sessions.add(request.session)
            await handle(self._gateway, request, client)
            await self._commit_delivery(request)
        except HungUp:
            return
        except Rejected as rejection:
            client.rejected = True
            await client.send_message(jsonvalue.encode(rejection.response), rejection.status)
        finally:
            self._gateway.clients.discard(client)

    def may_write(self, message: Message) -> bool:
        if message.method != messages.TOOLS_CALL or self._upstream is None:
            return False
        rule = self._upstream.config.policy.rule_for(message.params["name"])
        return any(case.effect is not Effect.READ for case in rule.variants)

    async def _commit_delivery(self, request: Request) -> None:
        """A gateway that was killed before it noted that a write's answer was heard would hold the next write up."""
        if self.may_write(request.message):
            with contextlib.suppress(LedgerUnavailable):
                await self._gateway.ledger.flush()

    async def listen(self, on_message: OnMessage) -> None:
        """Keeps the GET stream open, for as long as the server has one for this session."""
        last_event, pause = None, _PAUSE_SECONDS
        while True:
            await self.send(client := LinkClient(on_message), method="GET", last_event=last_event)
            if not client.streaming and client.status < 500 and client.status not in (409, 429):
                return
            last_event = client.last_event or last_event
            pause = (client.retry_seconds or _PAUSE_SECONDS) if client.streaming else 2 * pause
            await asyncio.sleep(pause := min(pause, _LONGEST_PAUSE_SECONDS))

    async def end_session(self) -> None:
        if self.session:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PAUSE_SECONDS * 5):
                    await self.send(LinkClient(), method="DELETE")
        self.session = self.version = None

    async def close(self) -> None:
        """Ends the window's server, once the window's writes have ended."""
        await self.end_session()
        writes = self._gateway.writes_in_flight
        while any(feed.operation.session in self._sessions for feed in writes.values()):
            await asyncio.sleep(_WRITES_POLL_SECONDS)
        if self._upstream and (transport := self._upstream.windows.by_window.pop(self.name, None)):
            await transport.aclose()

    async def _request(self, message: Message, method: str, last_event: str | None) -> Request:
        """Raises Rejected."""
        gateway, token = self._gateway, self._entry.environment.get(TOKEN_VARIABLE, "").strip()
        try:
            agent = await gateway.authenticator.agent({"authorization": f"Bearer {token}"} if token else {})
        except Denied as denial:
            cause = f"the configuration has agents, so {TOKEN_VARIABLE} must hold the token of one"
            raise Rejected(denial.status, messages.NOT_ALLOWED, cause, message.id) from None
        upstream = self._current_upstream(message)
        if not agent.grant.has_upstream(upstream.name):
            raise Rejected(
                403, messages.NOT_ALLOWED, f"{agent.name} may not use the upstream {upstream.name}", message.id
            )
        seal = gateway.authenticator.seal(agent.name, upstream.name)
        headers = _HEADERS | self.place.headers | {http.WINDOW: self.name}
        if last_event:
            headers[http.LAST_EVENT] = last_event
        if message.modern:
            headers[http.VERSION] = str(message.meta[PROTOCOL_VERSION_META_KEY])
        elif message.method != "initialize":
            headers |= {http.VERSION: self.version} if self.version else {}
            if self.session:
                if (session := seal.open(http.SESSION, self.session)) is None:
                    raise Rejected(404, messages.NOT_ALLOWED, "there is no such MCP session", message.id)
                headers[http.SESSION] = session
        request = Request.of(agent, upstream, seal, message, headers, method=method)
        if not (message.modern and message.method and isinstance(self.place.server, HttpServer)):
            return request
        headers |= await http.routing_headers(message.method, message.params)
        if message.method == messages.TOOLS_CALL:
            tool, arguments = message.params["name"], as_object(message.params.get("arguments"))
            headers |= await gateway.param_headers.headers(request.upstream_session, tool, arguments)
        return Request.of(agent, upstream, seal, message, headers, method=method)

    def _current_upstream(self, message: Message) -> Upstream:
        """An edit of the configuration may have replaced it, and the window's server with it. Raises Rejected."""
        upstream = self._gateway.upstreams.get(self._entry.upstream)
        if upstream is None:
            cause = f"the configuration no longer has the upstream {self._entry.upstream}"
            raise Rejected(400, messages.NO_SUCH_UPSTREAM, cause, message.id)
        if upstream is not self._upstream:
            if self._upstream:
                try:
                    self.use_roots(self.place.roots)
                except BadConfig as error:
                    raise Rejected(400, messages.NO_SUCH_UPSTREAM, str(error), message.id) from None
            self._upstream = upstream
            upstream.windows.by_window[self.name] = self.place.transport(upstream, self._print_line)
        self._places.remember(upstream, self.place)
        return upstream
