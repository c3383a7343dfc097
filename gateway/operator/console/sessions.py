"""The sign-in cookie, and the check that a form came from the console and not from another site.

The cookie is the token itself, encrypted and signed with a key that all replicas share. Each request checks that
token afresh, so whatever ends a token ends its sign-ins, and a copy of the ledger is not enough to forge one.
The ledger knows only which sign-ins were ended by signing out.
"""

import base64
import hmac
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import Response

from gateway.auth.authentication import Denied
from gateway.config.config import Principal, Role
from gateway.db import shared_values
from gateway.db.sql import Transaction
from gateway.links import Links
from gateway.pipeline.gateway import Gateway
from gateway.times import HOUR, MINUTE, SECOND

LIFETIME = 12 * HOUR
TICKET_LIFETIME = 2 * MINUTE

_LARGEST_COOKIE = 4000


def links_of(gateway: Gateway) -> Links:
    return Links(urlsplit(gateway.config.public_url or "").path)


def set_cookie(gateway: Gateway, response: Response, name: str, value: str, lasts: int) -> None:
    """The cookie is SameSite=Lax, so that a link in a chat message opens its page."""
    secure = gateway.config.tls is not None or (gateway.config.public_url or "").lower().startswith("https:")
    path = links_of(gateway).to()
    response.set_cookie(name, value, lasts // SECOND, path=path, secure=secure, httponly=True, samesite="lax")


class _SignIn(msgspec.Struct, frozen=True, array_like=True):
    id: str
    name: str
    role: Role
    token: str


@dataclass(frozen=True, slots=True)
class ConsoleSession:
    """A browser's session. Before sign-in its cookie is random, and the sign-in form is tied to that cookie."""

    gateway: Gateway
    cookie: str

    @classmethod
    def of(cls, gateway: Gateway, request: Request) -> "ConsoleSession":
        cookie = request.cookies.get(_cookie_name(gateway), "")
        return cls(gateway, cookie) if cookie and cookie.isascii() and cookie.isprintable() else cls.fresh(gateway)

    @classmethod
    def fresh(cls, gateway: Gateway) -> "ConsoleSession":
        return cls(gateway, secrets.token_urlsafe(16))

    @classmethod
    async def begin(cls, gateway: Gateway, token: str) -> tuple["ConsoleSession", Principal]:
        """Raises Denied."""
        principal = await _principal_of(gateway, token)
        said = msgspec.json.encode(_SignIn(secrets.token_urlsafe(12), principal.name, principal.role, token))
        cookie = _cipher(gateway).encrypt_at_time(said, gateway.clock() // SECOND).decode()
        if len(cookie) > _LARGEST_COOKIE:
            raise Denied(400, "this token is too long for a browser's cookie (use one with fewer claims)")
        return cls(gateway, cookie), principal

    async def principal(self) -> Principal | None:
        """Who is signed in. Raises Denied or LedgerUnavailable if unsure, as when a JWT's issuer is down."""
        if (sign_in := self._opened()) is None or await self.gateway.ledger.read(
            lambda tx: shared_values.is_signed_out(tx, sign_in.id)
        ):
            return None
        try:
            principal = await _principal_of(self.gateway, sign_in.token)
        except Denied as denial:
            if denial.status >= 500:
                raise
            return None
        return principal if (principal.name, principal.role) == (sign_in.name, sign_in.role) else None

    async def end(self) -> None:
        """Signs out every copy of the cookie. Raises LedgerUnavailable."""
        if sign_in := self._opened():
            # The record outlasts the cookie, since the replicas' clocks may differ.
            await self.gateway.ledger.write(lambda tx: shared_values.sign_out(tx, sign_in.id, 2 * LIFETIME))

    def _opened(self) -> _SignIn | None:
        try:
            said = _cipher(self.gateway).decrypt_at_time(
                self.cookie, LIFETIME // SECOND, self.gateway.clock() // SECOND
            )
            return msgspec.json.decode(said, type=_SignIn)
        except (InvalidToken, msgspec.ValidationError):
            return None

    @property
    def csrf(self) -> str:
        return hmac.digest(_key(self.gateway, "forms"), self.cookie.encode(), "sha256").hex()

    def check_form(self, request: Request, csrf: str) -> None:
        """Raises Denied unless the form came from the console. `allowed_origins` is only for MCP clients."""
        origin, headers = request.headers.get("origin"), request.headers
        own = (headers.get("host", ""), urlsplit(self.gateway.config.public_url or "").netloc)
        site = headers.get("sec-fetch-site")
        # Browsers send Sec-Fetch-Site only to loopback and over TLS. Elsewhere the host names are compared.
        foreign = origin is not None and origin.partition("://")[2].lower() not in {
            host.lower() for host in own if host
        }
        if site != "same-origin" and (site or foreign):
            raise Denied(403, "this form came from another site")
        if not hmac.compare_digest(csrf.encode(errors="replace"), self.csrf.encode()):
            raise Denied(403, "this form is from an earlier sign-in, or cookies are off (load the page again)")

    def keep(self, response: Response) -> None:
        set_cookie(self.gateway, response, _cookie_name(self.gateway), self.cookie, LIFETIME)


def ticket_for(gateway: Gateway, token: str) -> str:
    """Stands for a token in a link. A link reaches a browser's arguments and history, so it works once, and briefly."""
    said = msgspec.json.encode((secrets.token_urlsafe(12), token))
    return _cipher(gateway, "ticket").encrypt_at_time(said, gateway.clock() // SECOND).decode()


async def spend_ticket(gateway: Gateway, ticket: str) -> str:
    """The token that the ticket stands for. Raises Denied or LedgerUnavailable."""
    stale = Denied(403, "this link has been used or is too old (run `onceward console` again)")
    try:
        said = _cipher(gateway, "ticket").decrypt_at_time(
            ticket.encode(errors="replace"), TICKET_LIFETIME // SECOND, gateway.clock() // SECOND
        )
    except InvalidToken:
        raise stale from None
    name, token = msgspec.json.decode(said, type=tuple[str, str])

    def spend(tx: Transaction) -> bool:
        tx.lock([shared_values.SIGN_OUT_LOCK])
        is_new = not shared_values.is_signed_out(tx, name)
        shared_values.sign_out(tx, name, LIFETIME)
        return is_new

    if not await gateway.ledger.write(spend):
        raise stale
    return token


async def _principal_of(gateway: Gateway, token: str) -> Principal:
    principal = await gateway.authenticator.principal({"authorization": f"Bearer {token}"})
    if principal.role is Role.AGENT:
        raise Denied(403, "an agent's token cannot sign in (use an operator's or an approver's)")
    return principal


def _key(gateway: Gateway, purpose: str) -> bytes:
    return hmac.digest(gateway.authenticator.secret, f"console/{purpose}".encode(), "sha256")


def _cipher(gateway: Gateway, purpose: str = "cookie") -> Fernet:
    return Fernet(base64.urlsafe_b64encode(_key(gateway, purpose)))


def _cookie_name(gateway: Gateway) -> str:
    """A name of this gateway's own, since browsers share cookies between the ports of a host."""
    return f"onceward_{_key(gateway, 'name')[:4].hex()}"
