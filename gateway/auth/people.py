"""Tells from a token's claims whether it is a person's, who that is, and which role they have."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gateway.config.config import Config, Principal, Role
from gateway.config.team import Sso
from gateway.protocol.messages import checked_name

SSO_PREFIX = "sso:"
_OF_A_SIGN_IN = ("amr", "auth_time", "sid", "nonce", "email", "upn", "name", "given_name", "family_name")


def values_of(claims: Mapping[str, Any], name: str) -> set[str]:
    """The text or texts in a claim. A name that no claim has is a path, as in `realm_access.roles`."""
    value: Any = claims
    for part in [name] if name in claims else name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return {item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)}


def has_any(claims: Mapping[str, Any], name: str, wanted: Iterable[str]) -> bool:
    return not values_of(claims, name).isdisjoint(wanted)


def is_a_persons(sso: Sso, claims: Mapping[str, Any]) -> bool:
    """The token has a group that gives a person a role, or was issued to the console."""
    for_the_console = any(has_any(claims, name, [sso.client_id]) for name in ("aud", "azp", "client_id"))
    return for_the_console or has_any(claims, sso.roles_claim, (*sso.approvers, *sso.operators))


def personal_claim(claims: Mapping[str, Any]) -> str | None:
    """A claim that tells of a sign-in or of who signed in, which a program's token seldom has."""
    return next((name for name in _OF_A_SIGN_IN if claims.get(name)), None)


@dataclass(frozen=True, slots=True)
class Person:
    """What the provider said of someone who signed in. Their role is worked out again for each request."""

    sub: str
    name: str
    groups: tuple[str, ...]
    """Only those that gave a role, since all of them might not fit in a cookie."""

    @classmethod
    def from_claims(cls, sso: Sso, claims: Mapping[str, Any]) -> "Person":
        """Raises ValueError."""
        # Some providers let people type in any address, and say so in `email_verified`.
        has_email = claims.get("email") and claims.get("email_verified") is True
        claim = sso.principal_claim or ("email" if has_email else "sub")
        if claim == "email" and claims.get("email_verified") in (False, "false"):
            raise ValueError("the provider has not verified its claim email")
        groups = values_of(claims, sso.roles_claim) & {*sso.approvers, *sso.operators}
        sub, name = (checked_name(claims.get(it), f"its claim {it}") for it in ("sub", claim))
        return cls(sub, name, tuple(sorted(groups)))

    def principal(self, config: Config) -> Principal | None:
        """None for someone who has no role."""
        if config.sso is None:
            return None
        if named := next((it for it in config.principals if it.subject in (self.sub, self.name)), None):
            return None if named.role is Role.AGENT else named
        for role, groups in ((Role.OPERATOR, config.sso.operators), (Role.APPROVER, config.sso.approvers)):
            if set(groups) & set(self.groups):
                # The prefix keeps a person from passing for a principal of the same name in the configuration.
                return Principal(SSO_PREFIX + self.name, role)
        return None
