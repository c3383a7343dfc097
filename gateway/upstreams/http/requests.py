"""Sends a message along its caller's route to a server: where that has moved, and the caller's cookies and token.

A redirect or a token that is turned away calls for the same request again, which a write must not have. So where either
may happen, a request that changes nothing goes ahead of the write, and meets them in its place.
"""

import asyncio
import base64
import contextlib
import re
import secrets
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

from aiohttp import CookieJar
from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from gateway.bounded import BoundedDict
from gateway.config.config import HttpServer
from gateway.core.outcome import is_rejection
from gateway.db.keyring import Keyring
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import CLIENT_CAPABILITIES_META_KEY, PROTOCOL_VERSION_META_KEY
from gateway.protocol.headers import SESSION, VERSION, is_outage
from gateway.protocol.jsonvalue import JsonObject
from gateway.times import new_id
from gateway.upstreams.http.connections import Connections, HttpResponse
from gateway.upstreams.oauth.store import SignInStore, account_id, has_own_token
from gateway.upstreams.transport import SIGN_IN_RENEWED, MaybeSent, NotSent, SignInRequired, decoded

if TYPE_CHECKING:
    from gateway.upstreams.oauth.client_credentials import Tokens
    from gateway.upstreams.oauth.sign_in import SignIn

AccountIn = Callable[[Mapping[str, str]], dict[str, str]]
"""Gives those of a request's headers that may pick the account."""

_MOST_ROUTES = 4096
_COOKIES_FOLLOW = "~onceward~"
_MOST_CARRIED_BYTES = 2048


class ServerRoute(Struct):
    url: URL
    confirmed: bool = False
    """The server has answered a POST at this URL, and not with a redirect."""
    jar: CookieJar | None = None

    def add_cookies(self, set_cookies: list[str]) -> None:
        if self.jar is None:
            # `unsafe` allows a host that is an IP address.
            self.jar = CookieJar(unsafe=True, quote_cookie=False)
        self.jar.update_cookies_from_headers(set_cookies, self.url)

    def cookies(self) -> list[str]:
        """As `name=value`."""
        cookies = self.jar.filter_cookies(self.url) if self.jar else {}
        pairs = (f"{name}={cookie.coded_value}" for name, cookie in cookies.items())
        return [pair for pair in pairs if pair.isprintable()]


def within_origin(url: URL, location: str) -> URL | None:
    """Where a location on the server's own origin points. None for any other, which must not get its credentials."""
    with contextlib.suppress(ValueError):
        target = url.join(URL(location, encoded=location.isascii() and " " not in location)).with_fragment(None)
        same_host = (target.host or "").lower() == url.host and target.user is None and target.password is None
        if not (same_host and location.isprintable() and target.scheme in ("http", "https")):
            return None
        both_default = url.is_default_port() and target.is_default_port()
        if (url.scheme, target.scheme) == ("http", "https"):
            return target if both_default else None
        # A server behind a proxy that ends TLS takes its own scheme for http, so the scheme here stays.
        if both_default or target.port == url.port:
            return URL(f"{url.origin()}{target.raw_path_qs}", encoded=True)
    return None


class Routes:
    """One route for each MCP session, and for each principal and account outside sessions.

    The cookies that come with a new session also go into its id, encrypted, since its next request may reach another
    replica of the gateway.
    """

    def __init__(self, url: URL, account_in: AccountIn, secret: bytes) -> None:
        self._url = url
        self._account_in = account_in
        self._keys = Keyring([secret.hex() or secrets.token_hex(32)])
        self._confirmed = False
        self._special = BoundedDict[Hashable, ServerRoute](_MOST_ROUTES)
        """The routes that have a redirect or cookies, the least lately used first. Most servers give neither."""

    def find(self, principal: str, headers: dict[str, str], *, begins_session: bool) -> ServerRoute:
        """Also puts the server's own id for the MCP session in `headers`."""
        session = headers.get(SESSION)
        known = self._special.get(self._key(principal, session, headers)) if self._special else None
        if known and begins_session:
            return ServerRoute(known.url, known.confirmed)
        route = known or ServerRoute(self._url, self._confirmed)
        if session and _COOKIES_FOLLOW in session:
            headers[SESSION], _, carried = session.rpartition(_COOKIES_FOLLOW)
            if not known:
                route.add_cookies([f"{pair}; Path=/" for pair in self._unpacked(headers[SESSION], carried)])
        return route

    def keep(self, principal: str, headers: Mapping[str, str], route: ServerRoute, response: HttpResponse) -> None:
        """`headers` are the caller's own. The response gets the id by which the caller knows its MCP session."""
        if route.url is self._url and route.jar is None:
            self._confirmed = route.confirmed
            return
        self._confirmed &= route.url is self._url
        session = headers.get(SESSION)
        for index, (name, value) in enumerate(response.headers):
            if name == SESSION.encode():
                own = value.decode("latin-1")
                if session is None or session.rsplit(_COOKIES_FOLLOW, 1)[0] != own:
                    session = own + self._packed(own, route.cookies())
                response.headers[index] = name, session.encode("latin-1")
        self._special.put(self._key(principal, session, headers), route)

    def _key(self, principal: str, session: str | None, headers: Mapping[str, str]) -> Hashable:
        return principal, session or frozenset(self._account_in(headers).items())

    def _packed(self, session: str, cookies: list[str]) -> str:
        text = "\n".join(cookies).encode()
        if not 0 < len(text) <= _MOST_CARRIED_BYTES:
            return ""
        return _COOKIES_FOLLOW + base64.urlsafe_b64encode(self._keys.seal(text, f"cookies/{session}")[1]).decode()

    def _unpacked(self, session: str, carried: str) -> list[str]:
        try:
            text = self._keys.open(self._keys.names[0], base64.urlsafe_b64decode(carried), f"cookies/{session}")
        except ValueError:
            return []
        return text.decode().split("\n") if text else []


PREFLIGHT = "onceward_preflight"
"""Starts the id of the request that goes ahead of a write."""

_TOKEN_SECONDS = 10
_PREFLIGHT_SECONDS = 15
_LINGER_SECONDS = 0.1
_MOST_REDIRECTS = 5
_MOST_TOKENS = 2
"""The first new one may be another replica's, and be spent too."""
_IN_PREFLIGHT = ("accept", "content-type", "user-agent", SESSION, VERSION)
_BEARER = re.compile(r"(^|,)\s*Bearer\b", re.IGNORECASE)


class Outgoing(Struct, frozen=True):
    route: ServerRoute
    principal: str
    method: str
    headers: Mapping[str, str]
    body: bytes = b""


class Requests:
    def __init__(
        self, server: HttpServer, timeout: int, name: str, account_in: AccountIn, store: SignInStore | None
    ) -> None:
        self._server = server
        self._name = name
        self._account_in = account_in
        self._store = store
        self._connections = Connections(server, timeout)
        # Getting a token, the preflight and then connecting must all fit in a write's timeout.
        self._token_seconds = min(_TOKEN_SECONDS, timeout / 4000)
        self._preflight_seconds = min(_PREFLIGHT_SECONDS, timeout / 5000)
        self._tokens: Tokens | None = None
        if server.oauth:
            from gateway.upstreams.oauth import client_credentials

            self._tokens = client_credentials.Tokens(server.oauth, server, self._token_seconds)
        self._has_credentials = has_own_token(server)
        self._account_id = account_id(name, server.url)
        self._sign_in: SignIn | None = None

    @property
    def sign_in(self) -> "SignIn | None":
        """None if this upstream takes no sign-in. The OAuth client is imported only once an upstream needs it."""
        if self._sign_in is None and self._store and not self._has_credentials:
            from gateway.upstreams.oauth.sign_in import SignIn

            self._sign_in = SignIn(self._name, self._server, self._store, self._token_seconds)
        return self._sign_in

    async def send(self, request: Outgoing, *, is_read: bool) -> HttpResponse:
        """Raises NotSent or MaybeSent."""
        in_use = self._sign_in or (self._store and self._account_id in self._store.versions)
        sign_in = self.sign_in if in_use and "authorization" not in request.headers else None
        token = await sign_in.token(request.principal, from_ledger=not is_read) if sign_in else None
        if not is_read and (sign_in or not request.route.confirmed) and await _calls_a_tool(request):
            token = await self._preflight(request, token)
        response = await self._send_once(request, token)
        if response.status < 300:
            return response
        try:
            if is_read or not await _calls_a_tool(request):
                return (await self._follow(request, token, response))[0]
            await self._check_token_of_write(request, token, response)
        except BaseException:
            response.close()
            raise
        return response

    async def close(self) -> None:
        if self._tokens:
            await self._tokens.close()
        await self._connections.close()
        if self._sign_in:
            await self._sign_in.close()

    async def _send_once(self, request: Outgoing, token: str | None) -> HttpResponse:
        route, headers = request.route, {**request.headers, **self._server.headers}
        own_token = await self._tokens.get() if self._tokens else None
        if own_token or token:
            headers["authorization"] = own_token.authorization if own_token else f"Bearer {token}"
        if route.jar and (cookies := route.cookies()):
            headers["cookie"] = "; ".join(filter(None, [headers.get("cookie"), *cookies]))
        response = await self._connections.request(request.method, route.url, headers, request.body)
        if self._tokens and own_token and response.status == 401:
            # Only the next request gets a new token. Whether this one may go again is for the ledger to say.
            self._tokens.drop(own_token)
        if self._sign_in and token and response.status < 300:
            self._sign_in.note_accepted(request.principal, token)
        if set_cookies := response.values_of(b"set-cookie"):
            route.add_cookies(set_cookies)
        if request.method == "POST" and (response.status < 400 or not is_outage(response.status)):
            route.confirmed = not 300 <= response.status < 400
        return response

    async def _follow(
        self, request: Outgoing, token: str | None, response: HttpResponse
    ) -> tuple[HttpResponse, str | None]:
        """For a request that is no write: sends it again after a redirect, or with a new token."""
        redirects = renewed = 0
        # The caller's other requests share the route, and must not be sent to a URL that is only on the way.
        trying = replace(request, route=replace(request.route))
        while True:
            if 300 <= response.status < 400 and (locations := response.values_of(b"location")):
                response.close()
                if (redirects := redirects + 1) > _MOST_REDIRECTS:
                    raise NotSent("it redirects in a loop")
                if response.status not in (307, 308) and request.method != "GET":
                    raise NotSent(f"it redirects with HTTP {response.status} (set its url to where that leads)")
                if (target := within_origin(trying.route.url, locations[0])) is None:
                    raise NotSent("it redirects to another origin, which is not followed (set its url to that one)")
                trying.route.url = target
            elif self._wants_sign_in(request, token, response):
                response.close()
                if (renewed := renewed + 1) > _MOST_TOKENS:
                    raise SignInRequired
                token = await self._new_token(request, token, response)
            else:
                break
            response = await self._send_once(trying, token)
        request.route.jar = request.route.jar if trying.route.jar is None else trying.route.jar
        # Some servers send a GET to a page for people, which says nothing of where messages go.
        if (redirects or renewed) and request.method == "POST" and trying.route.confirmed:
            request.route.url, request.route.confirmed = trying.route.url, True
        return response, token

    async def _preflight(self, write: Outgoing, token: str | None) -> str | None:
        """Finds the address, and returns the token to send the write with. Raises NotSent if the write would fail."""
        headers = {name: write.headers[name] for name in _IN_PREFLIGHT if name in write.headers}
        headers |= self._account_in(write.headers)
        message: JsonObject = {"jsonrpc": "2.0", "id": new_id(PREFLIGHT), "method": "ping"}
        if "mcp-method" in write.headers and SESSION not in headers:
            envelope: JsonObject = {PROTOCOL_VERSION_META_KEY: headers.get(VERSION), CLIENT_CAPABILITIES_META_KEY: {}}
            message |= {"method": "server/discover", "params": {"_meta": envelope}}
            headers["mcp-method"] = message["method"]
        request, refused = replace(write, headers=headers, body=jsonvalue.encode(message)), False
        try:
            async with asyncio.timeout(self._preflight_seconds / 3):
                response = await self._send_once(request, token)
            refused = 300 <= response.status < 400 or self._wants_sign_in(request, token, response)
            async with asyncio.timeout(self._preflight_seconds * 2 / 3):
                response, token = await self._follow(request, token, response)
        except (MaybeSent, TimeoutError):
            if refused:
                raise NotSent("it did not answer in time after a redirect or a new token") from None
            # A busy server may answer nothing else while it works, and still take a call.
            return token
        await discard(response)
        if response.status == 407:
            raise NotSent("its proxy wants a user and a password (HTTP 407)")
        if refused and is_outage(response.status):
            raise NotSent(f"it answered HTTP {response.status}")
        return token

    async def _check_token_of_write(self, write: Outgoing, token: str | None, response: HttpResponse) -> None:
        """Raises NotSent if the response proves that the write was turned away for its token."""
        if not self._wants_sign_in(write, token, response):
            return
        body, request_id = await response.peek(), (await decoded(write.body)).get("id")
        challenges = [challenge.encode() for challenge in response.values_of(b"www-authenticate")]
        if is_rejection(request_id, response.status, body, messages.receive(body), challenges):
            await self._new_token(write, token, response)
            raise NotSent(SIGN_IN_RENEWED)

    def _wants_sign_in(self, request: Outgoing, token: str | None, response: HttpResponse) -> bool:
        if response.status not in (401, 403) or self._has_credentials or "authorization" in request.headers:
            return False
        challenge = ", ".join(response.values_of(b"www-authenticate"))
        if response.status == 403:
            return "insufficient_scope" in challenge
        # Servers of 2025-03-26 may send no challenge, but so do those whose API key is wrong.
        has_other_key = bool(self._server.headers or self._account_in(request.headers))
        return bool(token or _BEARER.search(challenge) or not (challenge or has_other_key))

    async def _new_token(self, request: Outgoing, token: str | None, refusal: HttpResponse) -> str:
        """Raises NotSent."""
        if not self.sign_in:
            raise SignInRequired
        challenge = ", ".join(refusal.values_of(b"www-authenticate"))
        return await self.sign_in.replace(request.principal, token, refusal.status, challenge)


async def discard(response: HttpResponse) -> None:
    """Briefly reads the body first, so that the connection can be used again."""
    with contextlib.closing(response), contextlib.suppress(MaybeSent, TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            await response.peek()


async def _calls_a_tool(request: Outgoing) -> bool:
    return (await decoded(request.body)).get("method") == messages.TOOLS_CALL
