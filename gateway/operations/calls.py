"""A write as the decision table sees it: its intent, its rule and its identities."""

from msgspec import Struct

from gateway.operations import aliases, forwarding, identity, sums
from gateway.operations.identity import Identity, Intent, Kind, MissingKeyPart
from gateway.operations.refusals import Cause, Refusal
from gateway.operations.shapes import shape_of
from gateway.operations.sums import Addend
from gateway.policy.conditions import CannotEvaluate, prepare
from gateway.policy.rules import Effect, Rule
from gateway.protocol.jsonvalue import JsonObject


class Leg(Struct, frozen=True, gc=False):
    """What marks a call as the answer to an `input_required` result."""

    answers: bytes
    """The digest of its requestState, or of the lack of one."""
    identity: Identity | None
    """Only a leg with a requestState can be told from every other."""


class Call(Struct, frozen=True, gc=False):
    intent: Intent
    rule: Rule
    content: bytes
    primary: Identity
    business: Identity | None
    leg: Leg | None
    named: Rule
    """The tool's whole rule, of which `rule` may be one case."""
    addends: tuple[Addend, ...] | Refusal = ()
    """What it adds to the rule's `sums`, or why that cannot be told."""
    across_chats: Identity | None = None
    aliases: tuple["Call", ...] = ()
    """The same call under each other identity that its first try may have had."""

    @property
    def shape(self) -> str:
        return shape_of(self.rule)

    @property
    def inferred(self) -> bool:
        return self.primary.kind is Kind.INFERRED

    @property
    def bindable(self) -> list[Identity]:
        """The identities that name one operation at a time. Identical calls of a tool that is not `once` are many."""
        identities = [] if self.inferred and self.rule.effect is not Effect.ONCE else [self.primary]
        return identities + [other for other in (self.business, self.across_chats) if other]

    @property
    def window(self) -> int | None:
        """For how long a repeat of this call is stopped. None if for good, or not at all."""
        windows = [held.window for held in self.bindable]
        return None if None in windows else max(filter(None, windows), default=None)


def leg_of(params: JsonObject, content: bytes) -> Leg | None:
    state = params.get("requestState")
    if state is None and params.get("inputResponses") is None:
        return None
    answers = identity.request_state_digest(state)
    return Leg(answers, None if state is None else identity.leg(content, answers))


def classify(named: Rule, intent: Intent) -> tuple[Rule, Refusal | None]:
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
        if rule.allow.holds(prepare(**intent.variables)):
            return None
    except CannotEvaluate as error:
        return Refusal(Cause.DENIED, detail=f" with these arguments: {error}")
    return Refusal(Cause.DENIED, detail=f" with these arguments, because `{rule.allow.source}` is false")


def identify(intent: Intent, rule: Rule, params: JsonObject, *, named: Rule | None = None) -> Call | Refusal:
    if rule.require_key and intent.key is None and intent.step is None and intent.undoes is None:
        return Refusal(Cause.NO_KEY)
    if (
        rule.forward_key
        and rule.forward_key.arg
        and (blocked := forwarding.obstacle(intent.arguments, rule.forward_key.arg))
    ):
        return Refusal(Cause.DENIED, detail=f" with these arguments: `{blocked}` must be an object")
    try:
        business = identity.business(intent, rule, rule.key) if rule.key else None
    except MissingKeyPart as part:
        return Refusal(Cause.NO_KEY_PART, detail=str(part))
    content = identity.content_of(intent, rule)
    primary = identity.primary(intent, rule, content)
    leg = leg_of(params, content)
    others = (identify(alias, rule, params, named=named) for alias in aliases.of(intent))
    return Call(
        intent,
        rule,
        content,
        primary,
        business,
        leg,
        named or rule,
        sums.addends(intent, rule),
        identity.across_chats(intent, rule, content),
        tuple(other for other in others if isinstance(other, Call)),
    )


def recast(call: Call, intent: Intent) -> Call | Refusal:
    """The same call with other arguments, or in shadow, under whichever case of its rule that falls."""
    rule, refusal = classify(call.named, intent)
    if refusal or rule.effect is Effect.READ:
        return refusal or Refusal(Cause.DENIED, detail=" as a write any more")
    return identify(intent, rule, {}, named=call.named)
