"""Holds a policy against the tools that its servers list, for `policy check --live`."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping

from gateway.catalog.listing import rule_for_listed
from gateway.config.conditions import Expression
from gateway.config.config import Config, Policy, UpstreamConfig
from gateway.config.fields import ArgumentPath
from gateway.config.rules import Rule
from gateway.features.probes.settings import Probe
from gateway.features.undo.settings import Undo
from gateway.protocol.jsonvalue import Json, as_object
from gateway.tools.authoring.explain import CEL_STRING, as_written
from gateway.tools.authoring.policy_check import PolicyFinding, actionable, calls_of, expressions_of, named_rules
from gateway.tools.authoring.suggestions import is_unclassified
from gateway.tools.authoring.tool_listing import ListingFailure, Tools, list_tools_of

# A name that a bracket follows is a method, as in args.path.startsWith("/").
_STEP = re.compile(rf"\.([A-Za-z_]\w*+)(?!\s*\()|\[({CEL_STRING})\]")
_MENTION = re.compile(rf"{CEL_STRING}|(?<![\w.])(?P<root>(?:earlier\.)?args)(?P<steps>(?:{_STEP.pattern})+)")
_MOST_HINTS = 50
"""Each hint for a missing tool compares its name with that of every tool."""
_OPEN_ENDED = ("additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref")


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
    return actionable(config, found)


def _unclassified(upstream: UpstreamConfig, tools: Tools) -> Iterator[PolicyFinding]:
    for name, (tool, *_) in tools.items():
        rule = rule_for_listed(upstream.policy, tool, trusted=upstream.trust_annotations)
        if rule.conflict:
            text = f"it is denied, because {' and '.join(rule.conflict)} tie for it"
            yield PolicyFinding("tie", rule.origin, name, text)
        elif is_unclassified(upstream, tool):
            text = f"no rule of {upstream.name} names it (write one, or try `onceward policy suggest`)"
            yield PolicyFinding("unclassified", None, name, text)


def _tools_by_rule(policy: Policy, tools: Tools) -> dict[int, list[str]]:
    """By the rule's `id`, since rules in two places may be equal."""
    found: dict[int, list[str]] = {}
    for tool in tools:
        found.setdefault(id(policy.rule_for(tool)), []).append(tool)
    return found


def _schema_mismatches(upstream: UpstreamConfig, tools: Tools) -> Iterator[PolicyFinding]:
    layers, tools_by_rule = upstream.policy.layers, _tools_by_rule(upstream.policy, tools)
    matched = {*tools, *(name for layer in layers for tool in tools for name in layer.patterns.matching(tool))}
    unmatched = itertools.count()
    for name, rule in named_rules(upstream.policy):
        if name not in matched:
            text = f"{upstream.name} has no such tool{_hint(name, tools) if next(unmatched) < _MOST_HINTS else ''}"
            yield PolicyFinding("no_such_tool", rule.origin, name, text)
        governed = tools_by_rule.get(id(rule), [])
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
    tools_by_rule = _tools_by_rule(policy, reached[upstream])
    for name, rule in named_rules(policy):
        if id(rule) not in tools_by_rule:
            continue
        for field, call in dict.fromkeys(pair for variant in rule.variants for pair in calls_of(variant)):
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
        yield from ((field, None, path) for field, source in expressions_of(variant) for path in _paths(source))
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
