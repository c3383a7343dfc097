"""Decides which rule to draft for a tool."""

import re
from collections.abc import Mapping, Sequence

from gateway.config.config import Policy
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.authoring.drafting.draft import Draft

_EFFECTS = dict.fromkeys(("get", "list", "search", "read"), "read") | dict.fromkeys(
    ("create", "send", "charge", "refund", "cancel", "book", "add"), "once"
)


def draft_rules(tools: Mapping[str, Sequence[JsonObject]], policy: Policy) -> dict[str, Draft | None]:
    """A draft, or None, for each of one server's tools that `policy` does not name.

    `tools` gives each tool's definition in every protocol era that lists it.
    """
    return {name: draft_rule(eras[0]) for name, eras in tools.items() if policy.rule_for(name).origin is None}


def draft_rule(tool: JsonObject) -> Draft | None:
    """The rule for a tool as its server lists it, or None where the definition leaves a doubt."""
    verb = re.split(r"[_-]", tool["name"])[0]
    return Draft({"effect": _EFFECTS[verb]}, f'its name says "{verb}"') if verb in _EFFECTS else None
