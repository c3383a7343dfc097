"""Compiles the settings that say who may call, and what keeps their calls private."""

from collections.abc import Mapping
from pathlib import Path

from gateway.config import fields
from gateway.config.config import (
    ANONYMOUS,
    LEDGER_KEY_VARIABLE,
    OPERATOR,
    OPERATOR_TOKEN_VARIABLE,
    Config,
    Grant,
    Jwt,
    Principal,
    Role,
    Tls,
    is_loopback,
)
from gateway.config.document import Document, Location, Problem
from gateway.config.schema import gateway

_SHORTEST_KEY = 32


def ledger_keys(document: Document, environment: Mapping[str, str]) -> tuple[str, ...]:
    if LEDGER_KEY_VARIABLE not in environment:
        return ()
    keys = tuple(key.strip() for key in environment[LEDGER_KEY_VARIABLE].split(","))
    if any(len(key) < _SHORTEST_KEY for key in keys):
        advice = f"a key needs {_SHORTEST_KEY} characters or more (make one with `openssl rand -hex 32`)"
        document.problems.append(Problem(LEDGER_KEY_VARIABLE, None, (), advice))
    return keys


def principals(document: Document, file: gateway.ConfigFile, environment: Mapping[str, str]) -> tuple[Principal, ...]:
    principals = [
        Principal(
            name,
            section.role,
            section.token or "",
            section.subject,
            _grant(document, file, section, ("principals", name)),
            autonomy=section.autonomy,
            shadow=section.mode is not None,
        )
        for name, section in file.principals.items()
    ]
    if ANONYMOUS in file.principals:
        document.complain(("principals", ANONYMOUS), "this name is kept for callers with no token (choose another)")
    token = environment.get(OPERATOR_TOKEN_VARIABLE, "").strip()
    if token and not any(principal.token == token and principal.role is Role.OPERATOR for principal in principals):
        principals.insert(0, Principal(OPERATOR, Role.OPERATOR, token))
    for field in ("token", "subject"):
        owners: dict[str, Principal] = {}
        for principal in (principal for principal in principals if getattr(principal, field)):
            location = ("principals", principal.name, field)
            if (owner := owners.setdefault(getattr(principal, field), principal)) is not principal:
                document.complain(location, f"{owner.name} has the same {field} (give each its own)")
            if field == "subject" and file.jwt is None:
                document.complain(location, "this is the subject of a JWT, and there is no jwt section")
    return tuple(principals)


def check_exposure(document: Document, config: Config) -> None:
    if not (is_loopback(config.listen.host) or config.has_agents or config.allow_anonymous):
        document.complain(
            ("listen",),
            f"anyone who can reach {config.listen} could call the tools "
            "(define an agent under principals, listen on 127.0.0.1, or allow it with allow_anonymous: true)",
        )


def _grant(document: Document, file: gateway.ConfigFile, section: gateway.GrantFields, location: Location) -> Grant:
    for index, name in enumerate(section.upstreams or ()):
        if name not in file.upstreams:
            hint = fields.suggestion(name, file.upstreams, "the upstreams are")
            document.complain((*location, "upstreams", index), f'there is no upstream "{name}" ({hint})')
    return Grant(section.upstreams, section.tools)


def jwt(document: Document, folder: Path, file: gateway.ConfigFile) -> Jwt | None:
    section = file.jwt
    if section is None:
        return None
    ca = document.existing(folder, section.ca, ("jwt", "ca")) if section.ca else None
    grant = _grant(document, file, section, ("jwt",))
    return Jwt(
        section.issuer, section.audience, section.jwks_url, ca, section.principal_claim, section.run_claim, grant
    )


def tls(document: Document, folder: Path, file: gateway.ConfigFile) -> Tls | None:
    if file.tls is None:
        return None
    return Tls(*(document.existing(folder, getattr(file.tls, name), ("tls", name)) for name in ("cert", "key")))
