"""How a policy sees one call: its rule, and its identities."""

import re
from collections.abc import Collection
from dataclasses import fields, is_dataclass, replace
from decimal import Decimal
from typing import Any

from gateway import amounts
from gateway.config.conditions import Expression
from gateway.config.config import Policy, UpstreamConfig
from gateway.config.fields import Duration, Period
from gateway.config.rules import Effect, Rule, Scope, key_part_text
from gateway.core.identity import Call, Identity, IdentityKind, Intent, case_for, identify, not_allowed, without
from gateway.core.refusals import Cause, Refusal
from gateway.features.approvals.rules import need_of
from gateway.features.approvals.settings import Approval
from gateway.features.modes.settings import Mode
from gateway.features.probes.rules import Preflight
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.times import format_duration

_NOT_SETTINGS = ("effect", "cases", "origin", "conflict")
_PATHS = ("ignore", "sensitive", "mask", "parts", "compare")
_NAMED_EXPRESSIONS = ("released_by", "args", "expect", "shadow_result", "owners")
_DURATIONS = (Duration, Duration | None, Period)

CEL_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_VARIABLE = re.compile(rf"{CEL_STRING}|(?<![\w.])([a-z]\w*)")


def variables_in(expression: Expression) -> set[str]:
    """The variables that an expression uses. Names of functions and of a macro's variables are included."""
    return set(filter(None, _VARIABLE.findall(expression.source)))


def as_written(rule: Rule) -> Rule:
    """The rule without the entry that `forward_key` adds to `ignore`."""
    implied = rule.forward_key.arg if rule.forward_key else None
    return replace(rule, ignore=tuple(path for path in rule.ignore if path != implied))


def call_for(policy: Policy, intent: Intent) -> tuple[Rule, Call | Refusal | None]:
    """The call's rule, and the write or refusal that follows from the rule. The second is None for a read."""
    named = policy.rule_for(intent.tool)
    rule, refusal = case_for(named, intent)
    return rule, refusal or (None if rule.effect is Effect.READ else identify(intent, rule, {}, named=named))


def settings_of(rule: Rule, beneath: Rule) -> list[str]:
    """The fields in which a rule differs from the one that it overrides."""
    names = (field.name for field in fields(Rule) if field.name not in _NOT_SETTINGS)
    rule, beneath = as_written(rule), as_written(beneath)
    return [name for name in names if getattr(rule, name) != getattr(beneath, name)]


def explain(upstream: UpstreamConfig, intent: Intent) -> JsonObject:
    rule, call = call_for(upstream.policy, intent)
    named = upstream.policy.rule_for(intent.tool)
    found = (layer.find(intent.tool) for layer in reversed(upstream.policy.layers))
    write = call if isinstance(call, Call) else None
    identities = filter(None, (write.primary, write.business)) if write else ()
    settings = section_as_json(as_written(rule), settings_of(rule, Rule()))
    refusal = _refusal_for(upstream, call) if isinstance(call, Call) else call
    return {
        "upstream": upstream.name,
        "tool": intent.tool,
        "effect": rule.effect,
        "mode": rule.mode or upstream.mode,
        "rule": rule.origin,
        "case": next((when.source for when, case in named.cases if case is rule), None),
        "overrides": [other.origin for other in found if other][1:],
        "left_to_annotations": rule.origin is None and upstream.trust_annotations,
        "settings": settings | ({"autonomy": upstream.autonomy} if write and upstream.autonomy else {}),
        "refused": {"reason": refusal.cause.reason, "detail": refusal.detail.strip()} if refusal else None,
        "content": without(intent.arguments, rule.ignore) if write else None,
        "identities": [_describe_identity(identity, write) for identity in identities if write],
    }


def _refusal_for(upstream: UpstreamConfig, call: Call) -> Refusal | None:
    """The refusal that a new write would get, as far as that can be told with no ledger and no probe."""
    rule = call.rule
    if refusal := not_allowed(rule, call.intent):
        return refusal
    shadowed = (rule.mode or upstream.mode) is Mode.SHADOW
    need = None if shadowed else need_of(call.intent, rule, Preflight(), upstream.autonomy)
    if need is None:
        return None
    when = need.terms.when
    if rule.before and when and variables_in(when) & {"state", "before"}:
        by_ceiling = need_of(call.intent, replace(rule, approval=None), Preflight(), upstream.autonomy)
        why = by_ceiling.why if by_ceiling else f"only if `{when.source}` holds for what {rule.before.tool} gives"
        return Refusal(Cause.APPROVAL_REQUIRED, detail=why)
    return Refusal(Cause.APPROVAL_REQUIRED, detail=need.why)


def section_as_json(section: Any, only: Collection[str] | None = None) -> JsonObject:
    """A rule or a part of one, with names and values as the YAML has them."""
    shown = {}
    for field in fields(section):
        if only is None or field.name in only:
            value = getattr(section, field.name)
            if field.type in _DURATIONS and value is not None:
                value = format_duration(value)
            shown[field.metadata.get("alias", field.name)] = _setting_as_json(field.name, value)
    return shown


def _setting_as_json(name: str, value: Json) -> Json:
    if name in _PATHS and isinstance(value, tuple):
        return [key_part_text(path) for path in value]
    if name in _NAMED_EXPRESSIONS:
        return {key: item if isinstance(item, str) else item.source for key, item in value}
    if isinstance(value, Expression) or (name in ("of", "by", "arg") and value):
        return key_part_text(value)
    if is_dataclass(value):
        # An approval's `by` is a list of names, where a sum's is a path.
        return section_as_json(value) | ({"by": list(value.by)} if isinstance(value, Approval) else {})
    if isinstance(value, tuple):
        return [_setting_as_json(name, item) for item in value]
    if isinstance(value, Decimal):
        return amounts.as_json(value)
    if isinstance(value, re.Pattern):
        return value.pattern
    return value


def _describe_identity(identity: Identity, call: Call) -> JsonObject:
    lasts = "for good" if identity.window is None else format_duration(identity.window)
    if identity not in call.exclusive_identities:
        lasts = "while in flight" if call.rule.effect is Effect.IDEMPOTENT else "while its answer is missed"
    return {
        "kind": identity.kind,
        "made_of": _identity_parts(identity.kind, call.intent, call.rule),
        "lasts": lasts,
        "digest": identity.digest.hex(),
    }


def _identity_parts(kind: IdentityKind, intent: Intent, rule: Rule) -> list[str]:
    run = ["run"] if intent.run else []
    if kind is IdentityKind.KEY:
        return ["principal", "upstream", "key"]
    if kind is IdentityKind.STEP:
        alone = rule.effect is Effect.ONCE and not rule.many_per_step
        return ["principal", *run, "step", "upstream", "tool", *([] if alone else ["content"])]
    if kind is IdentityKind.BUSINESS and rule.key:
        return ["upstream", rule.key.name or "tool", *map(key_part_text, rule.key.parts)]
    return ["principal", *(run if rule.scope is Scope.RUN else []), "upstream", "tool", "content"]
