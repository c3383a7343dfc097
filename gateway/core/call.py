"""A write as the decision table sees it: its intent, its rule and its identities, and the run that it is made in."""

import itertools
import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.caller_headers import Pairs, Use
from gateway.config.conditions import CannotEvaluate
from gateway.config.fields import ArgumentPath
from gateway.config.rules import Effect, Rule
from gateway.core import identity
from gateway.core.identity import Alias, Identity, IdentityKind, Intent, MissingKeyPart
from gateway.core.operation import Operation
from gateway.core.refusals import Cause, Refusal
from gateway.core.shapes import shape_of
from gateway.features.budgets.settings import Allowance
from gateway.features.costs.settings import Usage
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.times import MINUTE

UNNAMED_RUN_IDLE = 30 * MINUTE
UNNAMED = "unnamed"

_NO_LIMITS = Allowance()
_UNNAMED_RUN = re.compile(rf"{UNNAMED}_[0-9A-Z]{{26}}")


def as_named(run: str | None) -> str | None:
    """The run's name, or None for an unnamed run, even if the caller passes back the name from a receipt."""
    return None if run and _UNNAMED_RUN.fullmatch(run) else run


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
    def key(self) -> tuple[str, str | None, str]:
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

    @property
    def shape(self) -> str:
        return shape_of(self.rule)

    @property
    def inferred(self) -> bool:
        return self.primary.kind is IdentityKind.INFERRED

    @property
    def exclusive_identities(self) -> list[Identity]:
        """The identities that name one operation at a time. An inferred one does so only for a `once` tool."""
        identities = [] if self.inferred and self.rule.effect is not Effect.ONCE else [self.primary]
        return identities + [other for other in (self.business, self.across_chats) if other]

    @property
    def window(self) -> int | None:
        """For how long a repeat of this call is stopped. None if for good, or not at all."""
        windows = [held.window for held in self.exclusive_identities]
        return None if None in windows else max(filter(None, windows), default=None)


def leg_of(params: JsonObject, content: bytes) -> Leg | None:
    state = params.get("requestState")
    if state is None and params.get("inputResponses") is None:
        return None
    answers = identity.request_state_digest(state)
    return Leg(answers, None if state is None else identity.leg(content, answers))


def case_for(named: Rule, intent: Intent) -> tuple[Rule, Refusal | None]:
    """The case of a tool's rule that a call falls under, and its refusal if that denies it."""
    try:
        rule = named.for_call(intent.arguments, intent.principal, intent.run)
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
        business = identity.business(intent, rule, rule.key) if rule.key else None
    except MissingKeyPart as part:
        return Refusal(Cause.NO_KEY_PART, detail=str(part))
    content = identity.content_of(intent, rule)
    primary = identity.primary(intent, rule, content)
    leg = leg_of(params, content)
    others = (identify(alias, rule, params, named=named) for alias in _aliases_of(intent))
    return Call(
        intent,
        rule,
        content,
        primary,
        business,
        leg,
        named or rule,
        identity.across_chats(intent, rule, content),
        tuple(other for other in others if isinstance(other, Call)),
    )


def with_intent(call: Call, intent: Intent) -> Call | Refusal:
    """The same call with other arguments, or in shadow, under whichever case of its rule that falls."""
    rule, refusal = case_for(call.named, intent)
    if refusal or rule.effect is Effect.READ:
        return refusal or Refusal(Cause.DENIED, detail=" as a write any more")
    return identify(intent, rule, {}, named=call.named)
