"""Decides which rule to draft for a tool: its effect or its cases, `poll`, `forward_key` and `released_by`."""

import re
from collections.abc import Mapping, Sequence

from gateway.config import tool_patterns
from gateway.config.config import Policy
from gateway.config.rules import Effect
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.authoring.drafting import cases, opposites, vocabulary
from gateway.tools.authoring.drafting.arguments import Argument, Arguments
from gateway.tools.authoring.drafting.definition import Definition, Meaning
from gateway.tools.authoring.drafting.draft import CONFIRMED, FIELDS, Draft
from gateway.tools.authoring.drafting.meaning import meaning_of
from gateway.tools.authoring.drafting.vocabulary import Kind
from gateway.tools.authoring.learning.pairing import with_probes

_LONGEST_NAME = 200
_PROTOCOL_DEFAULTS = {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False, "openWorldHint": True}
_FEWEST_TO_TELL_DEFAULTS = 3
_KEY_NAMES = re.compile(r"(x )?idempoten(cy|ce|t) ?(key|token|id)")
_FORWARDED_KEY_LENGTH = 29


def draft_rules(tools: Mapping[str, Sequence[JsonObject]], policy: Policy) -> dict[str, Draft | None]:
    """A draft, or None, for each of one server's tools that `policy` does not name.

    `tools` gives each tool's definition in every protocol era that lists it.
    """
    # Some SDKs fill in the protocol's defaults for every tool. Such annotations say nothing about any of them.
    unannotated = len(tools) >= _FEWEST_TO_TELL_DEFAULTS and all(
        _PROTOCOL_DEFAULTS.items() <= as_object(tool.get("annotations")).items()
        for eras in tools.values()
        for tool in eras
    )
    exactly_named = (name for name in tools if len(name) <= _LONGEST_NAME and not tool_patterns.is_pattern(name))
    definitions = {name: Definition.of(tools[name][0]) for name in exactly_named}
    releases, removable = opposites.releases(definitions), opposites.removable(definitions)
    drafts: dict[str, Draft | None] = {}
    for name, eras in tools.items():
        if policy.rule_for(name).origin is None:
            draft, *others = (draft_rule(tool | {"annotations": {}} if unannotated else tool) for tool in eras)
            if any(other != draft for other in others):
                draft = None
            elif draft and draft.effect is Effect.ONCE and name in releases:
                draft = draft.adding(released_by=releases[name])
            elif draft and draft.effect is Effect.ONCE and name in removable:
                draft = draft.adding("it may be wanted again after a removal", on_repeat="confirm")
            drafts[name] = draft
    return with_probes(drafts, tools, policy)


def draft_rule(listed: JsonObject) -> Draft | None:
    """The rule for a tool as its server lists it, or None where the definition leaves a doubt."""
    if len(listed["name"]) > _LONGEST_NAME:
        return None
    tool = Definition.of(listed)
    meaning = meaning_of(tool)
    drafters = (cases.for_queries, cases.for_actions, cases.for_switches, _for_one_job)
    draft = next(filter(None, (drafter(tool, meaning) for drafter in drafters)), None)
    return _with_forwarded_key(_heeding(as_object(listed.get("annotations")), draft), tool.arguments)


def _for_one_job(tool: Definition, meaning: Meaning | None) -> Draft | None:
    if meaning is None:
        return None
    waits = meaning.kind is Kind.READS and tool.names(vocabulary.AWAITED)
    pages = meaning.kind is Kind.RUNS and tool.names(("next", "scroll", "wait"))
    draft = Draft(FIELDS[meaning.kind], meaning.reason)
    return draft.adding("it is polled", poll=True) if waits or pages else draft


def _heeding(annotations: JsonObject, draft: Draft | None) -> Draft | None:
    """Drops a draft that the server's annotations speak against. They never loosen one."""
    reads = annotations.get("readOnlyHint")
    if draft is None or reads is True:
        return draft
    if draft.effect is Effect.READ and (reads is False or annotations.get("destructiveHint") is True):
        return None
    if draft.effect is Effect.IDEMPOTENT and annotations.get("idempotentHint") is False:
        return Draft(CONFIRMED, "the server says that a repeat adds an effect")
    return draft


def _with_forwarded_key(draft: Draft | None, arguments: Arguments) -> Draft | None:
    """A tool that takes an idempotency key writes, whatever its name. Nothing says how long the server keeps one."""
    parents = [it for it in arguments.all if it.required and it.can_be_named]
    places = [("", arguments), *((f"{parent.name}.", arguments.inside(parent)) for parent in parents)]
    for prefix, key in ((prefix, it) for prefix, inner in places for it in inner.all):
        if _KEY_NAMES.fullmatch(" ".join(key.words)):
            if draft is None or draft.effect in (Effect.READ, Effect.IDEMPOTENT):
                draft = Draft(CONFIRMED, "takes an idempotency key")
            if _takes_any_key(key):
                return draft.adding(
                    "add `within` if the server honours its key", forward_key={"arg": prefix + key.name}
                )
    return draft


def _takes_any_key(key: Argument) -> bool:
    longest = key.schema.get("maxLength")
    too_short = isinstance(longest, int) and longest < _FORWARDED_KEY_LENGTH
    return key.can_be_named and key.is_free_text and not too_short and not key.schema.keys() & {"pattern", "format"}
