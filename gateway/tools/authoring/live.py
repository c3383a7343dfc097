"""Holds a policy against the tools that its servers really have."""

import asyncio
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from gateway.catalog.listing import rule_for_listed
from gateway.config.checks import Probe, Undo
from gateway.config.conditions import Expression
from gateway.config.config import Config, UpstreamConfig
from gateway.config.rules import ArgumentPath, Effect, Rule
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.tools.authoring import patterns, stderr
from gateway.tools.authoring.explain import CEL_STRING, as_written
from gateway.tools.authoring.review import CALLS, Finding, expressions_of, named_rules, standing
from gateway.upstreams import survey
from gateway.upstreams.failures import UpstreamFailure
from gateway.upstreams.stdio.child import SEE_THE_LOG

Tools = dict[str, list[JsonObject]]
"""By tool name, the definition that the server lists in each protocol era."""

_AT_ONCE = 4
# A name that a bracket follows is a method, as in args.path.startsWith("/").
_STEP = re.compile(rf"\.([A-Za-z_]\w*+)(?!\s*\()|\[({CEL_STRING})\]")
_MENTION = re.compile(rf"{CEL_STRING}|(?<![\w.])(?P<root>(?:earlier\.)?args)(?P<steps>(?:{_STEP.pattern})+)")
_OPEN_ENDED = ("additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref")


@dataclass(frozen=True)
class Unlisted:
    """Why a server's tools are not known."""

    cause: str
    stderr: tuple[str, ...]

    def __str__(self) -> str:
        said = " | ".join(map(str.strip, self.stderr))
        return f"{self.cause}, and its stderr ends: {said}" if said else self.cause


def list_all(upstreams: Iterable[UpstreamConfig]) -> dict[str, Tools | Unlisted]:
    async def list_one(upstream: UpstreamConfig, slots: asyncio.Semaphore) -> tuple[str, Tools | UpstreamFailure]:
        try:
            async with slots:
                eras = await survey.list_tools(upstream)
        except UpstreamFailure as error:
            return upstream.name, error
        tools: Tools = {}
        for tool in (tool for era in eras for tool in era):
            tools.setdefault(tool["name"], []).append(tool)
        return upstream.name, tools

    async def list_each() -> dict[str, Tools | UpstreamFailure]:
        slots = asyncio.Semaphore(_AT_ONCE)
        return dict(await asyncio.gather(*(list_one(upstream, slots) for upstream in upstreams)))

    with stderr.kept() as printed:
        listed = asyncio.run(list_each())
    return {
        name: result if isinstance(result, dict) else Unlisted(str(result).removesuffix(SEE_THE_LOG), printed.of(name))
        for name, result in listed.items()
    }


def review_live(config: Config) -> list[Finding]:
    found, listed = {}, list_all(config.upstreams.values())
    reached = {name: tools for name, tools in listed.items() if not isinstance(tools, Unlisted)}
    for name, tools in listed.items():
        upstream = config.upstreams[name]
        if isinstance(tools, Unlisted):
            found[name] = [Finding("unreachable", None, None, f"cannot list the tools of {name}: {tools}")]
        else:
            found[name] = [
                *_unclassified(upstream, tools),
                *_misfits(upstream, tools),
                *_own_calls(config, name, reached),
            ]
    return standing(config, found)


def _unclassified(upstream: UpstreamConfig, tools: Tools) -> Iterator[Finding]:
    for name, (tool, *_) in tools.items():
        rule = rule_for_listed(upstream.policy, tool, trusted=upstream.trust_annotations)
        if rule.conflict:
            yield Finding("tie", rule.origin, name, f"it is denied, because {' and '.join(rule.conflict)} tie for it")
        # `default: deny` is a decision about every other tool, and so are annotations that are trusted.
        elif rule is upstream.policy.default and rule.effect is not Effect.DENY:
            text = f"no rule of {upstream.name} names it, so it is {rule.effect} (give it an effect under tools)"
            yield Finding("unclassified", None, name, text)


def _misfits(upstream: UpstreamConfig, tools: Tools) -> Iterator[Finding]:
    for name, rule in named_rules(upstream.policy):
        if not any(patterns.matches(name, tool) for tool in tools):
            yield Finding("no_such_tool", rule.origin, name, f"{upstream.name} has no such tool{_hint(name, tools)}")
        governed = [tool for tool in tools if upstream.policy.rule_for(tool) is rule]
        for other in sorted({tool for variant in rule.variants for tool, _ in variant.released_by} - tools.keys()):
            text = f"released_by names {other}, which {upstream.name} does not have{_hint(other, tools)}"
            yield Finding("no_such_tool", rule.origin, name, text)
        for field, other_tool, path in dict.fromkeys(_mentions(rule)) if governed else ():
            owners = [other_tool] if other_tool else governed
            schemas = [as_object(listed.get("inputSchema")) for tool in owners for listed in tools.get(tool, [])]
            if schemas and not any(_may_have(schema, path) for schema in schemas):
                argument = ".".join(path)
                hint = _hint(argument, as_object(schemas[0].get("properties")))
                text = f"{field} names the argument {argument}, which {other_tool or name} does not have{hint}"
                yield Finding("no_such_argument", rule.origin, name, text)


def _own_calls(config: Config, upstream: str, reached: Mapping[str, Tools]) -> Iterator[Finding]:
    """Finds probes and undos that cannot be called. Presets are checked too, since their writes depend on them."""
    policy = config.upstreams[upstream].policy
    for name, rule in named_rules(policy):
        if not any(policy.rule_for(tool) is rule for tool in reached[upstream]):
            continue
        calls = ((field, getattr(variant, field)) for variant in rule.variants for field in CALLS)
        for field, call in dict.fromkeys(pair for pair in calls if pair[1]):
            if (target := call.upstream or upstream) in reached:
                faults = _faults(call, config.upstreams[target], reached[target])
                yield from (Finding("cannot_call", rule.origin, name, f"{field} {fault}") for fault in faults)


def _faults(call: Probe | Undo, upstream: UpstreamConfig, tools: Tools) -> Iterator[str]:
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
