"""Finds, from the files alone, the parts of a policy that can never apply."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gateway.config.checks import Tier
from gateway.config.conditions import Expression
from gateway.config.config import Config
from gateway.config.load import PRESET
from gateway.config.rules import Effect, OnUnknown, Policy, Rule
from gateway.tools.authoring import patterns
from gateway.tools.authoring.explain import settings_of, variables_in

CALLS = ("before", "verify", "undo")
"""The fields that name a call which the gateway makes."""

_NO_OPERATION = {Effect.READ, Effect.DENY}
_FOR_EVERY_CALL = ("mode", "poll", "capture", "sensitive", "tier", "allow", "owners")
_ONLY_FOR_ONCE = ("many_per_step", "on_unknown")


@dataclass(frozen=True)
class Finding:
    kind: str
    place: str | None
    """The rule's file and line."""
    tool: str | None
    text: str


def review(config: Config) -> list[Finding]:
    return standing(config, {name: list(_review(upstream.policy)) for name, upstream in config.upstreams.items()})


def standing(config: Config, found: Mapping[str, list[Finding]]) -> list[Finding]:
    """Filters each upstream's findings to those that the user should act on.

    A preset is meant to be overridden, and a rule in a shared file is fine if any upstream uses it.
    """
    places = {
        name: {case.origin for _, rule in named_rules(upstream.policy) for case in rule.variants}
        for name, upstream in config.upstreams.items()
    }
    subjects = {name: {(item.kind, item.place, item.tool) for item in items} for name, items in found.items()}

    def is_actionable(item: Finding) -> bool:
        if item.kind not in ("shadowed", "no_such_tool", "no_such_argument"):
            return True
        users = (name for name in found if item.place in places[name])
        everywhere = all((item.kind, item.place, item.tool) in subjects[name] for name in users)
        return everywhere and (item.kind == "no_such_argument" or not str(item.place).startswith(PRESET))

    # A shared rule may be shadowed in several upstreams. Report it once.
    kept = filter(is_actionable, itertools.chain(*found.values()))
    return list({(item.place, item.tool) if item.kind == "shadowed" else item: item for item in kept}.values())


def named_rules(policy: Policy) -> Iterator[tuple[str, Rule]]:
    return (entry for layer in policy.layers for entry in layer.rules.items())


def expressions_of(rule: Rule) -> Iterator[tuple[str, Expression]]:
    """The CEL of one variant's checks, approval and undo, each with its field."""
    before, verify = rule.before, rule.verify
    conditions = (
        ("allow", rule.allow),
        ("before", before.require if before else None),
        ("verify", verify.applied if verify else None),
        ("verify", verify.absent if verify else None),
        ("approval", rule.approval.when if rule.approval else None),
    )
    yield from ((field, condition) for field, condition in conditions if condition)
    for field in ("expect", "shadow_result"):
        yield from ((field, value) for _, value in getattr(rule, field))
    for field in CALLS:
        yield from ((field, value) for _, value in getattr(getattr(rule, field), "args", ()))


def _review(policy: Policy) -> Iterator[Finding]:
    for depth, layer in enumerate(policy.layers):
        later = [entry for above in policy.layers[depth + 1 :] for entry in above.rules.items()]
        for name, rule in layer.rules.items():
            if winner := next((other for wide, other in reversed(later) if patterns.covers(wide, name)), None):
                text = f"this never applies, because the rule at {winner.origin} comes later and wins (remove one)"
                yield Finding("shadowed", rule.origin, name, text)
                continue
            yield from _dead_cases(name, rule)
            yield from _ignored_fields(name, rule)
            yield from _unread_states(name, rule)
            yield from _idle_releasers(name, rule, policy)
        yield from _ties(layer.rules, policy)


def _dead_cases(name: str, rule: Rule) -> Iterator[Finding]:
    earlier: dict[str, Rule] = {}
    for when, case in rule.cases:
        if winner := earlier.get("true") or earlier.get(when.source):
            text = f"this case never applies, because the one at {winner.origin} matches first (remove or move it)"
            yield Finding("dead_case", case.origin, name, text)
        elif when.source == "false":
            yield Finding("dead_case", case.origin, name, "this case never applies, because its condition is false")
        earlier.setdefault(when.source, case)


def _ignored_fields(name: str, rule: Rule) -> Iterator[Finding]:
    for variant in rule.variants:
        for field in settings_of(variant, Rule() if variant is rule else rule):
            value = getattr(variant, field)
            if value is OnUnknown.HOLD_RUN and variant.tier is Tier.HIGH:
                # The tier set it, so there may be nothing to remove.
                continue
            inheriting = [other for other in rule.variants if getattr(other, field) == value] if variant is rule else [variant]
            if value != getattr(Rule(), field) and all(_ignores(case.effect, field) for case in inheriting):
                text = f"{field} does nothing where the effect is {variant.effect} (remove it, or change the effect)"
                yield Finding("ignored_field", variant.origin, name, text)


def _ignores(effect: Effect, field: str) -> bool:
    if field in _FOR_EVERY_CALL:
        return False
    return effect in _NO_OPERATION or (effect is not Effect.ONCE and field in _ONLY_FOR_ONCE)


def _unread_states(name: str, rule: Rule) -> Iterator[Finding]:
    texts: dict[str, str | None] = {}
    for variant in (other for other in rule.variants if other.effect not in _NO_OPERATION):
        for field, expression in expressions_of(variant):
            sources = {"before": "before", "state": "verify" if field in ("verify", "undo") else "before"}
            # With no `verify`, `expect` has the `before` probe read the state again after the write.
            given = {"before": variant.before, "verify": variant.verify or (variant.expect and variant.before)}
            for variable in sorted(variables_in(expression) & sources.keys()):
                if not given[probe := sources[variable]]:
                    texts.setdefault(f"{field} uses `{variable}`, which no probe reads (add {probe})", variant.origin)
    return (Finding("no_probe", origin, name, text) for text, origin in texts.items())


def _idle_releasers(name: str, rule: Rule, policy: Policy) -> Iterator[Finding]:
    for tool in dict.fromkeys(tool for variant in rule.variants for tool, _ in variant.released_by):
        releasing = policy.rule_for(tool)
        if patterns.is_pattern(tool):
            yield Finding("idle_release", rule.origin, name, f"released_by takes exact names, and {tool} is a pattern")
        elif all(variant.effect in _NO_OPERATION for variant in releasing.variants):
            text = f"{tool} never releases it, because only a write can, and its effect is {releasing.effect}"
            yield Finding("idle_release", rule.origin, name, text)


def _ties(rules: Mapping[str, Rule], policy: Policy) -> Iterator[Finding]:
    for first, second in itertools.combinations(filter(patterns.is_pattern, rules), 2):
        tool = patterns.common_name(first, second) if len(first) == len(second) else None
        if tool and rules[first] != rules[second] and {first, second} <= set(policy.rule_for(tool).conflict):
            text = f'this ties with "{first}", so a tool such as {tool} would be denied (make one pattern longer)'
            yield Finding("tie", rules[second].origin, second, text)
