"""Finds out which principal is calling, and binds what upstreams hand out to that principal."""

import functools
import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from msgspec import Struct

from gateway.auth import people
from gateway.config.config import ANONYMOUS, JWT_PREFIX, Config, Jwt, Principal, Role, is_loopback
from gateway.protocol.messages import checked_name

if TYPE_CHECKING:
    from gateway.auth.jwts import Verifier


class Seal(Struct, frozen=True, gc=False):
    """Signs what an upstream hands out, such as an MCP session's id, so that it works for one principal only.

    With no secret there is only one principal, and values pass unchanged.
    """

    secret: bytes | None
    principal: str
    upstream: str

    def __repr__(self) -> str:
        return f"Seal({self.principal!r}, {self.upstream!r})"

    def close(self, kind: str, value: str) -> str:
        if self.secret is None:
            return value
        sealed = f"{kind}\0{self.principal}\0{self.upstream}\0{value}".encode(errors="surrogatepass")
        return f"{value}.{hmac.digest(self.secret, sealed, 'sha256')[:16].hex()}"

    def open(self, kind: str, sealed: str) -> str | None:
        """The upstream's own value, or None if this principal was never given it."""
        if self.secret is None:
            return sealed
        value = sealed.rpartition(".")[0]
        return value if hmac.compare_digest(self.close(kind, value).encode(), sealed.encode()) else None


METADATA_PATH = "/.well-known/oauth-protected-resource"

_ANONYMOUS_AGENT = Principal(ANONYMOUS, Role.AGENT)


class Denied(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Authenticator:
    def __init__(
        self, config: Config, principals: Iterable[Principal], secret: bytes, earlier: "Authenticator | None" = None
    ) -> None:
        self.secret = secret
        self._config = config
        self._anonymous = None if config.has_agents and not config.allow_anonymous else _ANONYMOUS_AGENT
        self._has_agents = config.has_agents
        self._on_loopback = is_loopback(config.listen.host)
        self._verifier: Verifier | None = None
        if earlier and earlier._config.jwt == config.jwt:
            # The issuer's keys must survive a reload that happens while the issuer is down.
            self._verifier = earlier._verifier
        elif config.jwt:
            # Its libraries are slow to import, and clients of `connect` wait for a gateway's start.
            from gateway.auth import jwts

            self._verifier = jwts.Verifier(config.jwt)
        # Looked up by digest, so that the time taken says nothing about a token.
        self._by_token = {_digest(principal.token): principal for principal in principals if principal.token}
        self._by_subject = {principal.subject: principal for principal in config.principals if principal.subject}

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """Raises Denied for a request that a foreign web page could have caused."""
        origin = headers.get("origin")
        listed = origin is None or origin.lower() in self._config.allowed_origins
        if not listed and not (self._on_loopback and is_loopback(_host_of(origin or ""))):
            raise Denied(403, "its Origin is not allowed (list it under allowed_origins)")
        if self._on_loopback or self._config.allowed_hosts:
            host = _host_of(f"//{headers.get('host', '')}")
            public = self._config.public_url and host == _host_of(self._config.public_url)
            if not (is_loopback(host) or public or host in self._config.allowed_hosts):
                raise Denied(403, "its Host is not allowed (list it under allowed_hosts)")

    async def principal(self, headers: Mapping[str, str]) -> Principal:
        """For the routes under /v1. Raises Denied."""
        if "authorization" not in headers and self._anonymous:
            return self._anonymous
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if principal := self._by_token.get(_digest(token)):
            return principal
        if self._verifier is None or token.count(".") != 2:
            raise Denied(401, "it needs a valid token in the header Authorization: Bearer TOKEN")
        from gateway.auth.jwts import BadToken, IssuerUnavailable

        try:
            return await self._from_jwt(self._verifier, token)
        except (BadToken, ValueError) as error:
            raise Denied(401, f"its JWT was not accepted: {error}") from None
        except IssuerUnavailable:
            raise Denied(503, "the keys of its JWT's issuer cannot be fetched") from None

    async def _from_jwt(self, verifier: "Verifier", token: str) -> Principal:
        claims, config = await verifier.claims(token), verifier.config
        subject = checked_name(claims.get(config.principal_claim), f"its claim {config.principal_claim}")
        run = claims.get(config.run_claim)
        principal = self._by_subject.get(subject) or _unnamed_agent(config, subject, claims)
        if principal.role is Role.AGENT and self._config.sso and people.is_a_persons(self._config.sso, claims):
            raise Denied(403, "its JWT is a person's, by its group or its client (give the agent a token of its own)")
        return principal if run is None else replace(principal, run=checked_name(run, f"its claim {config.run_claim}"))

    async def agent(self, headers: Mapping[str, str]) -> Principal:
        """For the MCP endpoint. With no agents defined, whatever token a client habitually sends is ignored."""
        principal = await self.principal(headers) if self._has_agents else _ANONYMOUS_AGENT
        if principal.role is not Role.AGENT:
            raise Denied(403, f"an {principal.role}'s token cannot call tools (use an agent's)")
        return principal

    def seal(self, principal: str, upstream: str) -> Seal:
        """For an upstream's values, which pass unchanged while there is only one principal."""
        return Seal(self.secret if self._has_agents else None, principal, upstream)

    def own_seal(self, principal: str, upstream: str) -> Seal:
        """For the gateway's own values, which a client must never be able to make."""
        return Seal(self.secret, principal, upstream)

    def public_url(self, headers: Mapping[str, str]) -> str:
        """The gateway's URL as this caller knows it."""
        host = headers.get("host", "")
        own = host if re.fullmatch(r"[A-Za-z0-9.:\[\]_-]+", host) else str(self._config.listen)
        return self._config.public_url or f"{self._config.scheme}://{own}"

    def challenge(self, headers: Mapping[str, str], path: str) -> str:
        """The WWW-Authenticate header of a 401, which tells a client where to get a token."""
        if self._verifier is None:
            return "Bearer"
        return f'Bearer resource_metadata="{self.public_url(headers)}{METADATA_PATH}{quote(path)}"'


def _unnamed_agent(config: Jwt, subject: str, claims: Mapping[str, Any]) -> Principal:
    """Raises Denied, unless the configuration makes an agent of a subject that no principal names."""
    if not config.grant.tools:
        raise Denied(403, "no principal has its JWT's subject (add one, or list under jwt.tools what any may call)")
    if not config.agents and (claim := people.personal_claim(claims)):
        raise Denied(403, f"its JWT has a person's claim, {claim} (if it is an agent's, say so with jwt.agents)")
    for name, values in config.agents.items():
        if not people.has_any(claims, name, values):
            raise Denied(403, f"its JWT is not an agent's: its claim {name} has no value that jwt.agents lists")
    # The prefix keeps a subject from passing for a principal of the same name in the configuration.
    return Principal(JWT_PREFIX + subject, Role.AGENT, grant=config.grant)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


@functools.lru_cache(64)
def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
