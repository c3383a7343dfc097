"""Finds the parts of a policy that can never apply, from its files alone or against the servers' tools."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gateway.catalog.listing import rule_for_listed
from gateway.config import tool_patterns
from gateway.config.conditions import Expression
from gateway.config.config import Config, Policy, UpstreamConfig
from gateway.config.fields import ArgumentPath
from gateway.config.load import LONE_POLICY, PRESET
from gateway.config.rules import Effect, OnUnknown, Rule
from gateway.features.approvals.settings import Tier
from gateway.features.probes.settings import Probe
from gateway.features.undo.settings import Undo
from gateway.protocol.jsonvalue import Json, as_object
from gateway.tools.authoring.explain import CEL_STRING, as_written, settings_of, variables_in
from gateway.tools.authoring.suggestions import is_read_in, is_unclassified
from gateway.tools.authoring.tool_listing import ListingFailure, Tools, list_tools_of

_NO_OPERATION = {Effect.READ, Effect.DENY}
_FOR_EVERY_CALL = ("mode", "poll", "capture", "sensitive", "tier", "allow", "owners")
_ONLY_FOR_ONCE = ("many_per_step", "on_unknown")
# A name that a bracket follows is a method, as in args.path.startsWith("/").
_STEP = re.compile(rf"\.([A-Za-z_]\w*+)(?!\s*\()|\[({CEL_STRING})\]")
_MENTION = re.compile(rf"{CEL_STRING}|(?<![\w.])(?P<root>(?:earlier\.)?args)(?P<steps>(?:{_STEP.pattern})+)")
_OPEN_ENDED = ("additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref")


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
    return _actionable(config, found)


def _actionable(config: Config, found: Mapping[str, list[PolicyFinding]]) -> list[PolicyFinding]:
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


def _expressions_of(rule: Rule) -> Iterator[tuple[str, Expression]]:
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
    yield from ((field, value) for field, call in _calls_of(rule) for _, value in call.args)


def _calls_of(rule: Rule) -> Iterator[tuple[str, Probe | Undo]]:
    """Each call that the gateway makes for one variant, with the field that names it."""
    calls = (("before", rule.before), ("verify", rule.verify), ("undo", rule.undo))
    yield from ((field, call) for field, call in calls if call)
    yield from (("learn", probe) for probe in rule.learn)


def _check_policy(policy: Policy) -> Iterator[PolicyFinding]:
    for depth, layer in enumerate(policy.layers):
        later = [entry for above in policy.layers[depth + 1 :] for entry in above.rules.items()]
        for name, rule in layer.rules.items():
            if winner := next((other for wide, other in reversed(later) if tool_patterns.covers(wide, name)), None):
                text = f"this never applies, because the rule at {winner.origin} comes later and wins (remove one)"
                yield PolicyFinding("shadowed", rule.origin, name, text)
                continue
            yield from _dead_cases(name, rule)
            yield from _ignored_fields(name, rule)
            yield from _unread_states(name, rule)
            yield from _useless_releases(name, rule, policy)
        yield from _ties(layer.rules, policy)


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
        for field in settings_of(variant, Rule() if variant is rule else rule):
            value = getattr(variant, field)
            if value is OnUnknown.HOLD_RUN and variant.tier is Tier.HIGH:
                # The tier set it, so there may be nothing to remove.
                continue
            if field == "error_when":
                # An upstream's goes to each of its rules, reads included.
                continue
            cases = rule.variants if variant is rule else [variant]
            inheriting = [case for case in cases if getattr(case, field) == value]
            if value != getattr(Rule(), field) and all(_ignores(case.effect, field) for case in inheriting):
                text = f"{field} does nothing where the effect is {variant.effect} (remove it, or change the effect)"
                yield PolicyFinding("ignored_field", variant.origin, name, text)


def _ignores(effect: Effect, field: str) -> bool:
    if field in _FOR_EVERY_CALL:
        return False
    return effect in _NO_OPERATION or (effect is not Effect.ONCE and field in _ONLY_FOR_ONCE)


def _unread_states(name: str, rule: Rule) -> Iterator[PolicyFinding]:
    texts: dict[str, str | None] = {}
    for variant in (other for other in rule.variants if other.effect not in _NO_OPERATION):
        for field, expression in _expressions_of(variant):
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
    for first, second in itertools.combinations(filter(tool_patterns.is_pattern, rules), 2):
        tool = tool_patterns.common_name(first, second) if len(first) == len(second) else None
        if tool and rules[first] != rules[second] and {first, second} <= set(policy.rule_for(tool).conflict):
            text = f'this ties with "{first}", so a tool such as {tool} would be denied (make one pattern longer)'
            yield PolicyFinding("tie", rules[second].origin, second, text)


def check_live(config: Config) -> list[PolicyFinding]:
    found, listed = {}, list_tools_of(config.upstreams.values(), next(iter(config.files)))
    reached = {name: tools for name, tools in listed.items() if not isinstance(tools, ListingFailure)}
    for name, tools in listed.items():
        upstream = config.upstreams[name]
        if isinstance(tools, ListingFailure):
            found[name] = [PolicyFinding("unreachable", None, None, f"cannot list the tools of {name}: {tools}")]
        else:
            found[name] = [*_unclassified(upstream, tools), *_schema_mismatches(upstream, tools)]
            found[name] += _uncallable(config, name, reached)
    return _actionable(config, found)


def _unclassified(upstream: UpstreamConfig, tools: Tools) -> Iterator[PolicyFinding]:
    for name, (tool, *_) in tools.items():
        rule = rule_for_listed(upstream.policy, tool, trusted=upstream.trust_annotations)
        if rule.conflict:
            text = f"it is denied, because {' and '.join(rule.conflict)} tie for it"
            yield PolicyFinding("tie", rule.origin, name, text)
        elif is_unclassified(upstream, tool):
            text = f"no rule of {upstream.name} names it (`onceward policy suggest` drafts one)"
            yield PolicyFinding("unclassified", None, name, text)


def _schema_mismatches(upstream: UpstreamConfig, tools: Tools) -> Iterator[PolicyFinding]:
    for name, rule in named_rules(upstream.policy):
        if not any(tool_patterns.matches(name, tool) for tool in tools):
            text = f"{upstream.name} has no such tool{_hint(name, tools)}"
            yield PolicyFinding("no_such_tool", rule.origin, name, text)
        governed = [tool for tool in tools if upstream.policy.rule_for(tool) is rule]
        for other in sorted({tool for variant in rule.variants for tool, _ in variant.released_by} - tools.keys()):
            text = f"released_by names {other}, which {upstream.name} does not have{_hint(other, tools)}"
            yield PolicyFinding("no_such_tool", rule.origin, name, text)
        for field, other_tool, path in dict.fromkeys(_mentions(rule)) if governed else ():
            owners = [other_tool] if other_tool else governed
            schemas = [as_object(listed.get("inputSchema")) for tool in owners for listed in tools.get(tool, [])]
            if schemas and not any(_may_have(schema, path) for schema in schemas):
                argument = ".".join(path)
                hint = _hint(argument, as_object(schemas[0].get("properties")))
                text = f"{field} names the argument {argument}, which {other_tool or name} does not have{hint}"
                yield PolicyFinding("no_such_argument", rule.origin, name, text)


def _uncallable(config: Config, upstream: str, reached: Mapping[str, Tools]) -> Iterator[PolicyFinding]:
    """Finds probes and undos that cannot be called. Presets are checked too, since their writes depend on them."""
    policy = config.upstreams[upstream].policy
    for name, rule in named_rules(policy):
        if not any(policy.rule_for(tool) is rule for tool in reached[upstream]):
            continue
        for field, call in dict.fromkeys(pair for variant in rule.variants for pair in _calls_of(variant)):
            if (target := call.upstream or upstream) in reached:
                faults = _call_problems(call, config.upstreams[target], reached[target])
                yield from (PolicyFinding("cannot_call", rule.origin, name, f"{field} {fault}") for fault in faults)


def _call_problems(call: Probe | Undo, upstream: UpstreamConfig, tools: Tools) -> Iterator[str]:
    if call.tool is None:
        return
    if call.tool not in tools:
        yield f"calls {call.tool}, which {upstream.name} does not have{_hint(call.tool, tools)}"
        return
    schemas = [as_object(listed.get("inputSchema")) for listed in tools[call.tool]]
    given = [name for name, _ in call.args]
    for name in (name for name in given if not any(_may_have(schema, (name,)) for schema in schemas)):
        hint = _hint(name, as_object(schemas[0].get("properties")))
        yield f"passes the argument {name}, which {call.tool} does not have{hint}"
    keys = (variant.forward_key for variant in upstream.policy.rule_for(call.tool).variants)
    given += [key.arg[0] for key in keys if key and key.arg]
    required = schemas[0].get("required")
    for name in required if isinstance(required, list) else ():
        if name not in given:
            yield f"leaves out the argument {name}, which {call.tool} requires"


def _hint(wrong: str, known: Mapping[str, object]) -> str:
    return "".join(f' (did you mean "{close}"?)' for close in difflib.get_close_matches(wrong, list(known), 1))


def _mentions(rule: Rule) -> Iterator[tuple[str, str | None, ArgumentPath]]:
    """Each argument that a rule names, as: the field, the tool (None for the rule's own) and the argument's path."""
    for when, _ in rule.cases:
        yield from (("when", None, path) for path in _paths(when))
    for variant in rule.variants:
        key = variant.key
        parts = (*key.parts, *(key.compare or ())) if key else ()
        yield from (("key", None, path) for part in parts for path in _paths(part))
        yield from (("ignore", None, path) for path in as_written(variant).ignore)
        if variant.forward_key and variant.forward_key.arg:
            yield "forward_key", None, variant.forward_key.arg
        addends = (part for total in variant.sums for part in (total.of, total.by) if part)
        yield from (("sums", None, path) for part in addends for path in _paths(part))
        yield from ((field, None, path) for field, source in _expressions_of(variant) for path in _paths(source))
        yield from (("no_effect", None, path) for path in (_paths(variant.no_effect) if variant.no_effect else ()))
        for tool, when in variant.released_by:
            yield from (("released_by", tool, path) for path in _paths(when))
            yield from (("released_by", None, path) for path in _paths(when, "earlier.args"))


def _paths(part: ArgumentPath | Expression, root: str = "args") -> list[ArgumentPath]:
    if isinstance(part, tuple):
        return [part]
    mentions = (found["steps"] for found in _MENTION.finditer(part.source) if found["root"] == root)
    return [tuple(name or quoted[1:-1] for name, quoted in _STEP.findall(steps)) for steps in mentions]


def _may_have(schema: Json, path: ArgumentPath) -> bool:
    """False only if the schema lists all its arguments and `path` is not among them."""
    properties = as_object(schema).get("properties")
    if not path or not isinstance(properties, dict) or ".".join(path) in properties:
        return True
    if path[0] in properties:
        return _may_have(properties[path[0]], path[1:])
    return any(schema.get(word, False) is not False for word in _OPEN_ENDED)
