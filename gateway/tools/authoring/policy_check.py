"""Finds the parts of a policy that can never apply, from its files alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gateway.config import tool_patterns
from gateway.config.conditions import Expression
from gateway.config.config import Config, Layer, Policy, UpstreamConfig
from gateway.config.load import LONE_POLICY, PRESET
from gateway.config.rules import Effect, OnUnknown, Rule
from gateway.features.approvals.settings import Tier
from gateway.features.probes.settings import Probe
from gateway.features.undo.settings import Undo
from gateway.tools.authoring.explain import settings_of, variables_in
from gateway.tools.authoring.suggestions import is_read_in

_USUAL = Rule()
_NO_OPERATION = {Effect.READ, Effect.DENY}
_FOR_EVERY_CALL = ("mode", "poll", "capture", "sensitive", "tier", "allow", "owners")
_MOST_TIES_IN_FULL = 100
"""Past this many, each pattern is reported once. A thousand may all tie with each other."""
_ONLY_FOR_ONCE = ("many_per_step", "on_unknown")


@dataclass(frozen=True)
class PolicyFinding:
    kind: str
    place: str | None
    """The rule's file and line."""
    tool: str | None
    text: str


def check_files(config: Config) -> list[PolicyFinding]:
    found = {
        name: [*_check_policy(upstream.policy), *_idle_learning(config, upstream)]
        for name, upstream in config.upstreams.items()
    }
    return actionable(config, found)


def actionable(config: Config, found: Mapping[str, list[PolicyFinding]]) -> list[PolicyFinding]:
    """Filters each upstream's findings to those that the user should act on.

    A preset is meant to be overridden, and a rule in a shared file is fine if any upstream uses it.
    """
    places = {
        name: {case.origin for _, rule in named_rules(upstream.policy) for case in rule.variants}
        for name, upstream in config.upstreams.items()
    }
    subjects = {name: {(item.kind, item.place, item.tool) for item in items} for name, items in found.items()}

    def is_actionable(item: PolicyFinding) -> bool:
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
    yield from (("verify", value) for _, value in (verify.result if verify else ()))
    yield from ((field, value) for field, call in calls_of(rule) for _, value in call.args)


def calls_of(rule: Rule) -> Iterator[tuple[str, Probe | Undo]]:
    """Each call that the gateway makes for one variant, with the field that names it."""
    calls = (("before", rule.before), ("verify", rule.verify), ("undo", rule.undo))
    yield from ((field, call) for field, call in calls if call)
    yield from (("learn", probe) for probe in rule.learn)


def _check_policy(policy: Policy) -> Iterator[PolicyFinding]:
    for depth, layer in enumerate(policy.layers):
        applying = {}
        for name, rule in layer.rules.items():
            if winner := _covering_rule(name, policy.layers[depth + 1 :]):
                text = f"this never applies, because the rule at {winner.origin} comes later and wins (remove one)"
                yield PolicyFinding("shadowed", rule.origin, name, text)
                continue
            applying[name] = rule
            yield from _dead_cases(name, rule)
            yield from _ignored_fields(name, rule)
            yield from _unread_states(name, rule)
            yield from _useless_releases(name, rule, policy)
        yield from _ties(applying, policy)


def _covering_rule(name: str, later: Sequence[Layer]) -> Rule | None:
    for layer in reversed(later):
        if name in layer.rules:
            return layer.rules[name]
        if patterns := layer.patterns.covering(name):
            return layer.rules[patterns[-1]]
    return None


def _dead_cases(name: str, rule: Rule) -> Iterator[PolicyFinding]:
    earlier: dict[str, Rule] = {}
    for when, case in rule.cases:
        if winner := earlier.get("true") or earlier.get(when.source):
            text = f"this case never applies, because the one at {winner.origin} matches first (remove or move it)"
            yield PolicyFinding("dead_case", case.origin, name, text)
        elif when.source == "false":
            text = "this case never applies, because its condition is false"
            yield PolicyFinding("dead_case", case.origin, name, text)
        earlier.setdefault(when.source, case)


def _ignored_fields(name: str, rule: Rule) -> Iterator[PolicyFinding]:
    for variant in rule.variants:
        for field in settings_of(variant, _USUAL if variant is rule else rule):
            value = getattr(variant, field)
            if value is OnUnknown.HOLD_RUN and variant.tier is Tier.HIGH:
                # The tier set it, so there may be nothing to remove.
                continue
            if field == "error_when":
                # An upstream's goes to each of its rules, reads included.
                continue
            cases = rule.variants if variant is rule else [variant]
            inheriting = [case for case in cases if getattr(case, field) == value]
            if value != getattr(_USUAL, field) and all(_ignores(case.effect, field) for case in inheriting):
                text = f"{field} does nothing where the effect is {variant.effect} (remove it, or change the effect)"
                yield PolicyFinding("ignored_field", variant.origin, name, text)


def _ignores(effect: Effect, field: str) -> bool:
    if field in _FOR_EVERY_CALL:
        return False
    return effect in _NO_OPERATION or (effect is not Effect.ONCE and field in _ONLY_FOR_ONCE)


def _unread_states(name: str, rule: Rule) -> Iterator[PolicyFinding]:
    texts: dict[str, str | None] = {}
    for variant in (other for other in rule.variants if other.effect not in _NO_OPERATION):
        for field, expression in expressions_of(variant):
            sources = {"before": "before", "state": "verify" if field in ("verify", "undo") else "before"}
            # With no `verify`, `expect` has the `before` probe read the state again after the write.
            given = {"before": variant.before, "verify": variant.verify or (variant.expect and variant.before)}
            if variant.verify and variant.verify.compare and expression is variant.verify.absent:
                continue
            for variable in sorted(variables_in(expression) & sources.keys()):
                if not given[probe := sources[variable]]:
                    texts.setdefault(f"{field} uses `{variable}`, which no probe reads (add {probe})", variant.origin)
    return (PolicyFinding("no_probe", origin, name, text) for text, origin in texts.items())


def _idle_learning(config: Config, upstream: UpstreamConfig) -> Iterator[PolicyFinding]:
    """A gateway starts with a `learn` that it may not call, and then sees nothing."""
    for name, rule in named_rules(upstream.policy):
        for probe in dict.fromkeys(probe for variant in rule.variants for probe in variant.learn):
            target = config.upstreams.get(probe.upstream or upstream.name)
            if target is None and LONE_POLICY not in config.upstreams:
                yield PolicyFinding("cannot_call", rule.origin, name, f'learn: there is no upstream "{probe.upstream}"')
            elif target and not is_read_in(target, probe.tool):
                text = f"learn calls {probe.tool}, which is not a read (if it changes nothing, give it that effect)"
                yield PolicyFinding("cannot_call", rule.origin, name, text)


def _useless_releases(name: str, rule: Rule, policy: Policy) -> Iterator[PolicyFinding]:
    for tool in dict.fromkeys(tool for variant in rule.variants for tool, _ in variant.released_by):
        releasing = policy.rule_for(tool)
        if tool_patterns.is_pattern(tool):
            text = f"released_by takes exact names, and {tool} is a pattern"
            yield PolicyFinding("idle_release", rule.origin, name, text)
        elif all(variant.effect in _NO_OPERATION for variant in releasing.variants):
            text = f"{tool} never releases it, because only a write can, and its effect is {releasing.effect}"
            yield PolicyFinding("idle_release", rule.origin, name, text)


def _ties(rules: Mapping[str, Rule], policy: Policy) -> Iterator[PolicyFinding]:
    found, by_length = 0, defaultdict[int, dict[str, Rule]](dict)
    for pattern in filter(tool_patterns.is_pattern, rules):
        by_length[len(pattern)][pattern] = rules[pattern]
    for second, rivals in itertools.chain(*map(tool_patterns.possible_overlaps, by_length.values())):
        for first in rivals:
            tool = tool_patterns.common_name(first, second)
            if tool and {first, second} <= set(policy.rule_for(tool).conflict):
                text = f'this ties with "{first}", so a tool such as {tool} would be denied (make one pattern longer)'
                yield PolicyFinding("tie", rules[second].origin, second, text)
                if (found := found + 1) >= _MOST_TIES_IN_FULL:
                    break
