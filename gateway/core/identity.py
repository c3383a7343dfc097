"""A call, and the identities by which it meets an earlier operation.

Ledgers store these digests for good, so what goes into each never changes.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.conditions import CannotEvaluate, Expression, from_cel
from gateway.config.config import FormerName, UpstreamConfig
from gateway.config.fields import ArgumentPath
from gateway.config.rules import BusinessKey, Effect, Rule, Scope, key_part_text
from gateway.core.operation import Operation
from gateway.core.refusals import Cause, Refusal
from gateway.features.budgets.settings import Allowance
from gateway.features.costs.settings import Usage
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import CallerHeaders, Pairs, Use
from gateway.protocol.jsonvalue import Json, JsonObject, Number
from gateway.times import DAY, MINUTE

_NAMED_WINDOW = DAY
_UNNAMED_WINDOW = 30 * MINUTE
_LEG_WINDOW = DAY
_CALL_ID_WINDOW = 10 * MINUTE
"""Short, since some model providers number their calls afresh in each chat."""


class IdentityKind(StrEnum):
    KEY = "key"
    STEP = "step"
    INFERRED = "inferred"
    BUSINESS = "business"
    LEG = "leg"
    CALL_ID = "call_id"
    """The id that the client gave to the model's call. Only a transport's retry has it again."""
    TOKEN = "token"
    """The token of a confirmed repeat."""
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
    call_id: str | None = None
    call_id_is_unique: bool = False
    """The application made the id, so it still names this call when a paused agent is resumed days later."""
    repeats: str | None = None
    """The operation that the model or a person has confirmed a repeat of."""
    confirmed_by: str | None = None
    """That person. One may repeat what no model can."""
    declined: bool = False
    """The call has come back from a question to that person, with no go-ahead."""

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
    if not intent.in_chat or intent.key is not None or not rule.stops_repeats:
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


def by_call_id(intent: Intent, content: bytes) -> Identity | None:
    if intent.call_id is None:
        return None
    # A person answers within the call that was asked about, and the model confirms in a call of its own.
    token = None if intent.confirmed_by else intent.repeats
    name = digest("call id", content.hex(), intent.identity_run, intent.call_id, token)
    return Identity(IdentityKind.CALL_ID, name, content, None if intent.call_id_is_unique else _CALL_ID_WINDOW)


def by_token(intent: Intent, content: bytes) -> Identity | None:
    if intent.repeats is None:
        return None
    return Identity(IdentityKind.TOKEN, digest(intent.digest_prefix("token"), intent.repeats), content)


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


UNNAMED_RUN_IDLE = 30 * MINUTE
UNNAMED = "unnamed"

_NO_LIMITS = Allowance()
_UNNAMED_RUN = re.compile(rf"{UNNAMED}_[0-9A-Z]{{26}}")


def as_named(run: str | None) -> str | None:
    """The run's name, or None for an unnamed run, even if the caller passes back the name from a receipt."""
    return None if run and _UNNAMED_RUN.fullmatch(run) else run


RunKey = tuple[str, str | None, str]
"""A principal, and the name or the lane of its run."""


class RunContext(Struct, frozen=True, gc=False):
    principal: str
    run: str | None = None
    group: str | None = None
    turn: str | None = None
    usage: Usage | None = None
    traffic: int = 0
    counted: bool = False
    """The call has been counted already, and is only being decided again."""
    lane: str = ""
    """Tells one principal's unnamed runs apart, where each MCP session has its own."""
    trace: str | None = None
    """The id of the caller's own trace, whose spans belong to this run."""
    allowance: Allowance = _NO_LIMITS
    observing: bool = False
    """The call is in observe mode, so no limit will really stop it."""

    @property
    def key(self) -> RunKey:
        return self.principal, self.run, self.lane


def _blocks_forwarded_key(arguments: JsonObject, path: ArgumentPath) -> str | None:
    """The argument on the path to the forwarded key that is not an object, if there is one."""
    for depth, name in enumerate(path[:-1], 1):
        inner = arguments.get(name)
        if not isinstance(inner, dict | None):
            return ".".join(path[:depth])
        arguments = inner or {}
    return None


def with_forwarded_key(arguments: JsonObject, path: ArgumentPath, key: str) -> JsonObject:
    # Some decoders match names in any letter case, and might take the model's.
    spellings = (path[0].casefold(), ".".join(path).casefold())
    made_up = [name for name in jsonvalue.keys_like(arguments, spellings) if name.casefold() in spellings]
    others = jsonvalue.without(arguments, made_up)
    return others | {path[0]: with_forwarded_key(arguments.get(path[0]) or {}, path[1:], key) if path[1:] else key}


_MOST_HEADERS = 3


def _aliases_of(intent: Intent) -> Iterator[Intent]:
    """The call under each other set of names that its first try may have had.

    Its agent may have been renamed, its upstream moved, or a header not yet known to pick the account.
    """
    has_others = intent.former_names or intent.former_servers or intent.headers.values or intent.thread
    if intent.undoes or intent.alias or not has_others:
        return
    principals = (intent.principal, *(former.name for former in intent.former_names))
    servers = (intent.server_id, *(former.name for former in intent.former_servers))
    runs = (intent.run, intent.thread) if intent.thread else (intent.run,)
    for alias in itertools.starmap(Alias, itertools.product(principals, servers, _accounts(intent), runs)):
        if alias != (intent.principal, intent.server_id, intent.account, intent.run):
            yield replace(intent, alias=alias)


def _accounts(intent: Intent) -> list[Pairs]:
    """Each subset of the call's headers that an earlier policy may have taken for the account."""
    headers = intent.headers.used_as(Use.ACCOUNT, Use.IGNORED)
    if len(headers) > _MOST_HEADERS:
        return list(dict.fromkeys([intent.account, ()]))
    return [some for size in range(len(headers) + 1) for some in itertools.combinations(headers, size)]


def may_be_callers(alias: Intent, earlier: Operation) -> bool:
    """Whether an operation that was found under an alias can be this caller's."""
    limits = [former.until for former in alias.former_names if former.name == earlier.principal]
    limits += [former.until for former in alias.former_servers if former.name == earlier.server]
    in_time = all(until is None or earlier.created_at <= until for until in limits)
    return in_time and not alias.headers.differing(earlier.headers, Use.ACCOUNT)


class Leg(Struct, frozen=True, gc=False):
    """What marks a call as the answer to an `input_required` result."""

    answers: bytes
    """The digest of its requestState, or of the lack of one."""
    identity: Identity | None
    """None for a leg with no requestState, which cannot be told from another such leg."""


class Call(Struct, frozen=True, gc=False):
    intent: Intent
    rule: Rule
    content: bytes
    primary: Identity
    business: Identity | None
    leg: Leg | None
    named: Rule
    """The tool's whole rule, of which `rule` may be one case."""
    across_chats: Identity | None = None
    aliases: tuple["Call", ...] = ()
    """The same call under each other identity that its first try may have had."""
    by_call_id: Identity | None = None
    by_token: Identity | None = None

    @property
    def inferred(self) -> bool:
        return self.primary.kind is IdentityKind.INFERRED

    @property
    def exclusive_identities(self) -> list[Identity]:
        """The identities that name one operation at a time. An inferred one does so only where repeats stop."""
        identities = [] if self.inferred and not self.rule.stops_repeats else [self.primary]
        return identities + [other for other in (self.business, self.across_chats) if other]

    @property
    def window(self) -> int | None:
        """For how long a repeat of this call is stopped. None if for good, or not at all."""
        windows = [held.window for held in self.exclusive_identities]
        return None if None in windows else max(filter(None, windows), default=None)


def leg_of(params: JsonObject, content: bytes) -> Leg | None:
    if not messages.is_further_leg(params):
        return None
    state = params.get("requestState")
    answers = request_state_digest(state)
    return Leg(answers, None if state is None else leg(content, answers))


def matching_case(named: Rule, arguments: JsonObject, principal: str, run: str | None) -> Rule:
    """The first of a rule's cases that matches, or else the rule itself. Raises CannotEvaluate."""
    if not named.cases:
        return named
    variables = {"args": arguments, "principal": principal, "run": run or ""}
    return next((rule for when, rule in named.cases if when.holds(variables)), named)


def case_for(named: Rule, intent: Intent) -> tuple[Rule, Refusal | None]:
    """The case of a tool's rule that a call falls under, and its refusal if that denies it."""
    try:
        rule = matching_case(named, intent.arguments, intent.principal, intent.run)
    except CannotEvaluate as error:
        return named, Refusal(Cause.DENIED, detail=f" with these arguments: {error}")
    if rule.effect is not Effect.DENY:
        return rule, not_allowed(rule, intent) if rule.effect is Effect.READ else None
    if rule.conflict:
        return rule, Refusal(Cause.DENIED, detail=f", because its patterns {' and '.join(rule.conflict)} tie")
    return rule, Refusal(Cause.DENIED, detail=" with these arguments" if named.cases else "")


def not_allowed(rule: Rule, intent: Intent) -> Refusal | None:
    if rule.allow is None:
        return None
    try:
        if rule.allow.holds(intent.variables):
            return None
    except CannotEvaluate as error:
        return Refusal(Cause.DENIED, detail=f" with these arguments: {error}")
    return Refusal(Cause.DENIED, detail=f" with these arguments, because `{rule.allow.source}` is false")


def identify(intent: Intent, rule: Rule, params: JsonObject, *, named: Rule | None = None) -> Call | Refusal:
    if ambiguous := intent.headers.values and intent.headers.used_as(Use.AMBIGUOUS):
        return Refusal(Cause.AMBIGUOUS_HEADER, detail=ambiguous[0][0][:200])
    if rule.require_key and intent.key is None and intent.step is None and intent.undoes is None:
        return Refusal(Cause.NO_KEY)
    if (
        rule.forward_key
        and rule.forward_key.arg
        and (blocked := _blocks_forwarded_key(intent.arguments, rule.forward_key.arg))
    ):
        return Refusal(Cause.DENIED, detail=f" with these arguments: `{blocked}` must be an object")
    try:
        by_business_key = business(intent, rule, rule.key) if rule.key else None
    except MissingKeyPart as part:
        return Refusal(Cause.NO_KEY_PART, detail=str(part))
    content = content_of(intent, rule)
    leg = leg_of(params, content)
    others = (identify(alias, rule, params, named=named) for alias in _aliases_of(intent))
    return Call(
        intent,
        rule,
        content,
        primary(intent, rule, content),
        by_business_key,
        leg,
        named or rule,
        across_chats(intent, rule, content),
        tuple(other for other in others if isinstance(other, Call)),
        by_call_id(intent, content),
        by_token(intent, content),
    )


def with_intent(call: Call, intent: Intent) -> Call | Refusal:
    """The same call with other arguments, or in shadow, under whichever case of its rule that falls."""
    rule, refusal = case_for(call.named, intent)
    if refusal or rule.effect is Effect.READ:
        return refusal or Refusal(Cause.DENIED, detail=" as a write any more")
    return identify(intent, rule, {}, named=call.named)
