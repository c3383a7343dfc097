"""Which calls are the same operation.

Ledgers store these digests for good, so what goes into each never changes.
"""

import hashlib
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.caller_headers import CallerHeaders, Pairs, Use
from gateway.config.conditions import CannotEvaluate, Expression, from_cel
from gateway.config.config import FormerName, UpstreamConfig
from gateway.config.fields import ArgumentPath
from gateway.config.rules import BusinessKey, Effect, Rule, Scope, key_part_text
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, Number
from gateway.times import DAY, MINUTE

_NAMED_WINDOW = DAY
_UNNAMED_WINDOW = 30 * MINUTE
_LEG_WINDOW = DAY


class IdentityKind(StrEnum):
    KEY = "key"
    STEP = "step"
    INFERRED = "inferred"
    BUSINESS = "business"
    LEG = "leg"
    CARRIED = "carried"
    """Never stored: the same call, met across a change of the policy."""


class Identity(Struct, frozen=True, gc=False):
    kind: IdentityKind
    digest: bytes
    fingerprint: bytes
    """What must also be equal when the digest is. If it is not, the calls conflict."""
    window: int | None = None


class Alias(NamedTuple):
    """Other names than a call's own, to make its identities from."""

    principal: str
    server: str
    account: Pairs
    run: str | None


class Intent(Struct, frozen=True, gc=False):
    """What a caller asks for, and the names that it gives to that."""

    principal: str
    upstream: str
    tool: str
    arguments: JsonObject
    run: str | None = None
    key: str | None = None
    step: str | None = None
    undoes: str | None = None
    """The operation that this call compensates. Only the gateway's own calls have one."""
    shadow: bool = False
    server: str = ""
    """The upstream's id in the ledger. Empty where there is no ledger."""
    headers: CallerHeaders = CallerHeaders()
    former_names: tuple[FormerName, ...] = ()
    former_servers: tuple[FormerName, ...] = ()
    in_chat: bool = False
    """The run is a client's conversation, which the caller did not name."""
    thread: str | None = None
    """A subagent's own part of that conversation."""
    alias: Alias | None = None

    @property
    def owner(self) -> str:
        return self.alias.principal if self.alias else self.principal

    @property
    def account(self) -> Pairs:
        return self.alias.account if self.alias else self.headers.values and self.headers.used_as(Use.ACCOUNT)

    @property
    def identity_run(self) -> str | None:
        return self.alias.run if self.alias else self.run

    @property
    def server_id(self) -> str:
        return self.alias.server if self.alias else self.server or self.upstream

    @property
    def target(self) -> Json:
        """Where the effect lands: the server, and the account there if a header picks one."""
        return [self.server_id, dict(self.account)] if self.account else self.server_id

    @property
    def variables(self) -> dict[str, Json]:
        """What every condition sees."""
        return {"args": self.arguments, "principal": self.principal, "run": self.run or ""}

    def digest_prefix(self, word: str) -> str:
        """The first part of a digest. Shadowed calls have their own, so that they never meet a real one."""
        return f"shadow {word}" if self.shadow else word


def addressed(intent: Intent, upstream: UpstreamConfig, headers: Mapping[str, str]) -> Intent:
    """The intent for a call of the gateway's own, to an upstream as it is configured today."""
    intent = replace(intent, upstream=upstream.name, server=upstream.id, former_servers=upstream.former_ids)
    return replace(intent, headers=upstream.caller_headers.of(headers))


class MissingKeyPart(Exception):
    """An argument of the business key is missing. The exception's text names it."""


def digest(*parts: Json) -> bytes:
    return jsonvalue.sha256(parts)


def content_of(intent: Intent, rule: Rule) -> bytes:
    arguments = without(intent.arguments, rule.ignore)
    return digest(intent.digest_prefix("content"), intent.owner, intent.target, intent.tool, arguments)


def primary(intent: Intent, rule: Rule, content: bytes) -> Identity:
    """The caller's key, else its step, else what can be inferred from the content."""
    if intent.undoes is not None:
        undo = digest("undo", intent.undoes)
        return Identity(IdentityKind.KEY, undo, undo)
    if intent.key is not None:
        return Identity(
            IdentityKind.KEY, digest(intent.digest_prefix("key"), intent.owner, intent.target, intent.key), content
        )
    if intent.step is not None:
        return step(intent, content, alone=rule.alone_in_step)
    run = intent.identity_run if rule.scope is Scope.RUN else None
    usual = _UNNAMED_WINDOW if intent.run is None and rule.scope is Scope.RUN else _NAMED_WINDOW
    return Identity(IdentityKind.INFERRED, digest("inferred", run, content.hex()), content, rule.window or usual)


def across_chats(intent: Intent, rule: Rule, content: bytes) -> Identity | None:
    """The identity that a call in a chat would have with no run. Only a run that the caller names starts afresh."""
    if not intent.in_chat or intent.key is not None or rule.effect is not Effect.ONCE:
        return None
    if intent.step is None and rule.scope is Scope.PRINCIPAL:
        return None
    parts = (content.hex(),) if intent.step is None else (content.hex(), intent.step)
    return Identity(IdentityKind.INFERRED, digest("inferred", None, *parts), content, rule.window or _UNNAMED_WINDOW)


def step(intent: Intent, content: bytes, *, alone: bool) -> Identity:
    place = (intent.owner, intent.identity_run, intent.step, intent.target, intent.tool)
    return Identity(
        IdentityKind.STEP, digest(intent.digest_prefix("step"), *place, None if alone else content.hex()), content
    )


def business(intent: Intent, rule: Rule, key: BusinessKey) -> Identity:
    """The identity from the policy's `key`. Raises MissingKeyPart."""
    values = [key_value(part, intent) for part in key.parts]
    if key.compare is None:
        compared: Json = without(intent.arguments, rule.ignore)
    else:
        compared = [value_at(intent.arguments, path) for path in key.compare]
    name = digest(intent.digest_prefix("business"), intent.target, key.name or intent.tool, values)
    return Identity(IdentityKind.BUSINESS, name, digest("compared", compared), rule.window)


def leg(content: bytes, request_state: bytes) -> Identity:
    return Identity(IdentityKind.LEG, digest("leg", content.hex(), request_state.hex()), content, _LEG_WINDOW)


def request_state_digest(request_state: Json) -> bytes:
    return hashlib.sha256(jsonvalue.encode(request_state)).digest()


def task_digest(upstream: str, task_id: str) -> bytes:
    return hashlib.sha256(jsonvalue.encode(["task", upstream, task_id])).digest()


def value_of(part: ArgumentPath | Expression, intent: Intent) -> Json:
    """The value of an argument or an expression. None if it is missing, or cannot be evaluated."""
    if isinstance(part, tuple):
        return value_at(intent.arguments, part)
    try:
        return from_cel(part.value(intent.variables))
    except CannotEvaluate:
        return None


def key_value(part: ArgumentPath | Expression, intent: Intent) -> Json:
    """One part of a business key. Raises MissingKeyPart."""
    if (value := value_of(part, intent)) is None:
        raise MissingKeyPart(key_part_text(part))
    # Servers take 7 and "7" for the same order, so the two must meet under one key.
    return jsonvalue.canonical(value).decode() if isinstance(value, int | Number) else value


def value_at(arguments: JsonObject, path: ArgumentPath) -> Json:
    """The argument at a dotted path, or None. An argument whose own name has the dots is preferred."""
    if (name := ".".join(path)) in arguments:
        return arguments[name]
    inner = arguments.get(path[0])
    return value_at(inner, path[1:]) if isinstance(inner, dict) and len(path) > 1 else None


def without(arguments: JsonObject, paths: tuple[ArgumentPath, ...]) -> JsonObject:
    for path in paths:
        arguments = jsonvalue.without(arguments, (".".join(path),))
        if len(path) > 1 and isinstance(inner := arguments.get(path[0]), dict):
            inner = without(inner, (path[1:],))
            # A retry may leave out an object that held nothing but ignored fields.
            arguments = arguments | {path[0]: inner} if inner else jsonvalue.without(arguments, path[:1])
    return arguments


def differing_fields(earlier: JsonObject, later: JsonObject, prefix: str = "") -> list[str]:
    if jsonvalue.is_wide(earlier) or jsonvalue.is_wide(later):
        return [] if jsonvalue.same(earlier, later) else [prefix + "*"]
    fields = []
    for name in sorted(earlier.keys() | later.keys()):
        before, after = earlier.get(name), later.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            fields += differing_fields(before, after, f"{prefix}{name}.")
        elif (name in earlier) != (name in later) or not jsonvalue.same(before, after):
            fields.append(prefix + name)
    return fields
