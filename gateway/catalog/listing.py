"""Rewrites a page of tools/list to show only what the local policy stands behind."""

import functools

from gateway import slices
from gateway.catalog.output_schemas import with_room_for_note
from gateway.config import pins
from gateway.config.config import Policy, Principal, UpstreamConfig
from gateway.config.fields import ArgumentPath
from gateway.config.rules import Effect, Rule
from gateway.features.modes.settings import Mode
from gateway.features.repeats import rules as repeat_rules
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.large import LargeArray


def rule_for_listed(policy: Policy, tool: JsonObject, *, trusted: bool) -> Rule:
    rule = policy.rule_for(tool["name"])
    return policy.rule_from_annotations(as_object(tool.get("annotations"))) if trusted and rule.origin is None else rule


def named_tools(page: JsonObject) -> list[JsonObject]:
    tools = page.get("tools")
    return list(filter(_is_named, tools)) if isinstance(tools, list) else []


def _is_named(tool: object) -> bool:
    return isinstance(as_object(tool).get("name"), str)


async def page_for(
    agent: Principal, upstream: UpstreamConfig, page: JsonObject, *, private: bool, continued: bool
) -> JsonObject:
    """`private`: what is shown depends on who asks. `continued`: it is not the first page."""
    tools, policy = page["tools"], upstream.policy

    def gives_tokens(rule: Rule) -> bool:
        return upstream.mode_for(rule, agent) is Mode.ENFORCE and repeat_rules.may_give_tokens(rule)

    # The tools of earlier pages are not known here, so any rule may have been theirs.
    offers_repeat = continued and any(map(gives_tokens, (policy.default, *policy.all_variants)))

    def shown(tool: JsonObject) -> JsonObject | None:
        nonlocal offers_repeat
        listed = shown_to(agent, upstream, tool)
        if listed and not offers_repeat:
            offers_repeat = gives_tokens(rule_for_listed(policy, tool, trusted=upstream.trust_annotations))
        return listed

    kept: list[JsonObject]
    if isinstance(tools, LargeArray):
        kept = await slices.run(tools.mapped(lambda tool: shown(tool) if _is_named(tool) else None))
    else:
        tools = named_tools(page)
        kept = [listed for tool in tools if (listed := shown(tool))]
    if (private or len(kept) < len(tools)) and "cacheScope" in page:
        page = page | {"cacheScope": "private"}
    if offers_repeat and not page.get("nextCursor"):
        kept = kept + [repeat_rules.DEFINITION]  # noqa: RUF005
    return page | {"tools": kept}


def shown_to(agent: Principal, upstream: UpstreamConfig, tool: JsonObject) -> JsonObject | None:
    """A tool as this agent sees it listed. None if it is left out."""
    name, rule = tool["name"], rule_for_listed(upstream.policy, tool, trusted=upstream.trust_annotations)
    if name == repeat_rules.TOOL or not agent.grant.has_tool(upstream.name, name):
        return None
    if upstream.mode_for(rule, agent) is Mode.OBSERVE:
        # A client keeps this schema when a reload begins to enforce, and from then on results may have notes.
        return with_room_for_note(tool, only_if_needed=True)
    if name in upstream.pins and pins.digest_of(tool) not in upstream.pins[name]:
        return None
    return as_listed(rule, tool, trusted=upstream.trust_annotations)


def as_listed(rule: Rule, tool: JsonObject, *, trusted: bool) -> JsonObject | None:
    """None for a tool that no call could get through to."""
    effects = {variant.effect for variant in rule.variants} - {Effect.DENY}
    if not effects:
        return None
    (path, *others) = {it.forward_key.arg if it.forward_key else None for it in rule.write_variants} or {None}
    if path and not others and isinstance(schema := tool.get("inputSchema"), dict):
        tool = tool | {"inputSchema": _without_property(schema, path, schema)}
    return with_room_for_note(tool) | {"annotations": _annotations(tool, effects, trusted=trusted)}


def _without_property(schema: JsonObject, path: ArgumentPath, root: JsonObject) -> JsonObject:
    """A definition that it refers to is copied in, since other properties may share it."""
    schema = _dereferenced(schema, root)
    if isinstance(choices := schema.get("anyOf"), list):
        # An optional object is written as a choice between it and null.
        return schema | {"anyOf": [_stripped(_dereferenced(as_object(it), root), path, root) for it in choices]}
    return _stripped(schema, path, root)


def _dereferenced(schema: JsonObject, root: JsonObject) -> JsonObject:
    if not isinstance(reference := schema.get("$ref"), str) or not reference.startswith("#/"):
        return schema
    target = functools.reduce(lambda part, name: as_object(part.get(name)), reference.split("/")[1:], root)
    return target | {name: value for name, value in schema.items() if name != "$ref"} if target else schema


def _stripped(schema: JsonObject, path: ArgumentPath, root: JsonObject) -> JsonObject:
    properties = as_object(schema.get("properties"))
    name = next((name for name in (".".join(path), path[0]) if name in properties), None)
    if name is None:
        return schema
    if name != ".".join(path):
        inner = _without_property(as_object(properties[name]), path[1:], root)
        return schema | {"properties": properties | {name: inner}}
    if isinstance(schema.get("required"), list):
        schema = schema | {"required": [other for other in schema["required"] if other != name]}
    return schema | {"properties": {other: value for other, value in properties.items() if other != name}}


def _annotations(tool: JsonObject, effects: set[Effect], *, trusted: bool) -> JsonObject:
    read_only = effects == {Effect.READ}
    annotations = as_object(tool.get("annotations")) | {
        "readOnlyHint": read_only,
        "idempotentHint": effects <= {Effect.READ, Effect.IDEMPOTENT},
    }
    if not read_only and not trusted and annotations.get("destructiveHint") is False:
        # Clients skip their confirmation on this claim, and only the server vouches for it.
        del annotations["destructiveHint"]
    return annotations
