"""The sign-in cookie, and the check that a form came from the console and not from another site.

The cookie is the token itself, encrypted and signed with a key that all replicas share. Each request checks that
token afresh, so whatever ends a token ends its sign-ins, and a copy of the ledger is not enough to forge one.
After single sign-on, that token is what the provider said of the person, sealed with the client's secret.
The ledger knows only which sign-ins were ended by signing out.
"""

import base64
import hmac
import re
import secrets
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import Response

from gateway.auth.authentication import Denied
from gateway.auth.people import Person
from gateway.config.config import Principal, Role
from gateway.ledger import single_use
from gateway.links import Links
from gateway.pipeline.gateway import Gateway
from gateway.times import HOUR, MINUTE, SECOND

LIFETIME = 12 * HOUR
TICKET_LIFETIME = 2 * MINUTE

_LARGEST_COOKIE = 4000
_OF_A_PERSON = "person "
"""Starts the token of someone who came by single sign-on. No other token has a space."""

_Value = TypeVar("_Value")


def links_of(gateway: Gateway) -> Links:
    return Links(urlsplit(gateway.config.public_url or "").path)


def own_page(gateway: Gateway, address: str) -> str:
    """The address if it is one of the console's, or else the inbox's."""
    home = links_of(gateway).to()
    return address if re.fullmatch(rf"{re.escape(home)}(?:[/?][!-\[\]-~]*)?", address) else home


def seal(gateway: Gateway, purpose: str, value: object) -> str:
    return _cipher(gateway, purpose).encrypt_at_time(msgspec.json.encode(value), gateway.clock() // SECOND).decode()


def unseal(gateway: Gateway, purpose: str, sealed: str, kind: type[_Value], lifetime: int) -> _Value | None:
    """None if it is too old, or was not sealed for this purpose."""
    try:
        said = _cipher(gateway, purpose).decrypt_at_time(
            sealed.encode(errors="replace"), max(lifetime // SECOND, 1), gateway.clock() // SECOND
        )
        return msgspec.json.decode(said, type=kind)
    except (InvalidToken, msgspec.ValidationError):
        return None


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
        cookie = seal(gateway, "cookie", _SignIn(secrets.token_urlsafe(12), principal.name, principal.role, token))
        if len(cookie) > _LARGEST_COOKIE:
            raise Denied(400, "this token is too long for a browser's cookie (use one with fewer claims)")
        return cls(gateway, cookie), principal

    async def principal(self) -> Principal | None:
        """Who is signed in. Raises Denied or LedgerUnavailable if unsure, as when a JWT's issuer is down."""
        if (sign_in := self._opened()) is None or await self.gateway.ledger.read(
            lambda tx: single_use.is_spent(tx, sign_in.id)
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
            await self.gateway.ledger.write(lambda tx: single_use.spend(tx, sign_in.id, 2 * LIFETIME))

    def _opened(self) -> _SignIn | None:
        return unseal(self.gateway, "cookie", self.cookie, _SignIn, LIFETIME)

    @property
    def csrf(self) -> str:
        return hmac.digest(_key(self.gateway, "forms"), self.cookie.encode(), "sha256").hex()

    def is_from_the_console(self, request: Request) -> bool:
        """`allowed_origins` is only for MCP clients."""
        origin, headers = request.headers.get("origin"), request.headers
        own = (headers.get("host", ""), urlsplit(self.gateway.config.public_url or "").netloc)
        site = headers.get("sec-fetch-site")
        # Browsers send Sec-Fetch-Site only to loopback and over TLS. Elsewhere the host names are compared.
        foreign = origin is not None and origin.partition("://")[2].lower() not in {
            host.lower() for host in own if host
        }
        return site == "same-origin" or not (site or foreign)

    def check_form(self, request: Request, csrf: str) -> None:
        """Raises Denied unless the form came from the console, and from this sign-in."""
        if not self.is_from_the_console(request):
            raise Denied(403, "this form came from another site")
        if not hmac.compare_digest(csrf.encode(errors="replace"), self.csrf.encode()):
            raise Denied(403, "this form is from an earlier sign-in, or cookies are off (load the page again)")

    def keep(self, response: Response) -> None:
        set_cookie(self.gateway, response, _cookie_name(self.gateway), self.cookie, LIFETIME)


def ticket_for(gateway: Gateway, token: str) -> str:
    """Stands for a token in a link. A link reaches a browser's arguments and history, so it works once, and briefly."""
    return seal(gateway, "ticket", (secrets.token_urlsafe(12), token))


async def spend_ticket(gateway: Gateway, ticket: str) -> str:
    """The token that the ticket stands for. Raises Denied or LedgerUnavailable."""
    opened = unseal(gateway, "ticket", ticket, tuple[str, str], TICKET_LIFETIME)
    if opened is None or not await gateway.ledger.write(lambda tx: single_use.spend(tx, opened[0], LIFETIME)):
        raise Denied(403, "this link has been used or is too old (run `onceward console` again)")
    return opened[1]


def token_for(gateway: Gateway, person: Person) -> str:
    """It is good only in the console, and stays inside the cookie."""
    return _OF_A_PERSON + seal(gateway, _purpose_of_people(gateway), person)


def _purpose_of_people(gateway: Gateway) -> str:
    """It has the client's secret, which the ledger lacks. A change of provider or secret signs everyone out."""
    sso = gateway.config.sso
    return f"person/{sso and (sso.issuer, sso.client_id, sso.client_secret, sso.roles_claim, sso.principal_claim)}"


def _person_with(gateway: Gateway, token: str) -> Principal:
    sso, sealed = gateway.config.sso, token.removeprefix(_OF_A_PERSON)
    person = unseal(gateway, _purpose_of_people(gateway), sealed, Person, sso.session) if sso else None
    if person is None or (principal := person.principal(gateway.config)) is None:
        raise Denied(401, "this sign-in has ended")
    return principal


async def _principal_of(gateway: Gateway, token: str) -> Principal:
    if token.startswith(_OF_A_PERSON):
        return _person_with(gateway, token)
    principal = await gateway.authenticator.principal({"authorization": f"Bearer {token}"})
    if principal.role is Role.AGENT:
        raise Denied(403, "an agent's token cannot sign in (use an operator's or an approver's)")
    return principal


def _key(gateway: Gateway, purpose: str) -> bytes:
    return hmac.digest(gateway.authenticator.secret, f"console/{purpose}".encode(), "sha256")


def _cipher(gateway: Gateway, purpose: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(_key(gateway, purpose)))


def _cookie_name(gateway: Gateway) -> str:
    """A name of this gateway's own, since browsers share cookies between the ports of a host."""
    return f"onceward_{_key(gateway, 'name')[:4].hex()}"
