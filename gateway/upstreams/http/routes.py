"""Remembers what a server has told each caller about the way to it: where it has moved, and its cookies."""

import base64
import contextlib
import secrets
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from aiohttp import CookieJar
from yarl import URL

from gateway.db.sql import Keyring
from gateway.protocol.headers import SESSION
from gateway.upstreams.http.connections import HttpResponse

AccountIn = Callable[[Mapping[str, str]], dict[str, str]]
"""Gives those of a request's headers that may pick the account."""

_MOST_ROUTES = 4096
_COOKIES_FOLLOW = "~onceward~"
_MOST_CARRIED_BYTES = 2048


@dataclass(slots=True)
class ServerRoute:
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
        self._special: dict[Hashable, ServerRoute] = {}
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
        self._special.pop(key := self._key(principal, session, headers), None)
        self._special[key] = route
        if len(self._special) > _MOST_ROUTES:
            del self._special[next(iter(self._special))]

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
