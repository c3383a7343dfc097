"""Says what rules a new server gets: the preset that fits its tools, and a draft for each other tool."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gateway import shipped
from gateway.config.config import Policy
from gateway.config.load import LONE_POLICY, PRESET, load_rules
from gateway.config.rules import Effect
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.authoring import tool_listing
from gateway.tools.authoring.client_config import ServerEntry
from gateway.tools.authoring.drafting.draft import Draft
from gateway.tools.authoring.drafting.rules import draft_rules
from gateway.tools.authoring.policy_check import named_rules

_ANNOTATION_NOTES = {
    Effect.READ: "the server says that it only reads",
    Effect.IDEMPOTENT: "the server says that a repeat is harmless",
}
_ENOUGH_SHARED_TOOLS = 5


@dataclass(frozen=True)
class SurveyedServer:
    server: ServerEntry
    problem: str | None = None
    """Why its tools are not known."""
    tools: int = 0
    preset: str | None = None
    drafts: Mapping[str, Draft | None] = field(default_factory=dict)
    """For each tool that the preset leaves out, its drafted rule."""
    stderr: tuple[str, ...] = ()
    """The last lines of a failed server. They are shown and never written, since they may hold a secret."""


def survey(
    server: ServerEntry, tools: tool_listing.Tools, presets: dict[str, Policy], *, accept_annotations: bool = False
) -> SurveyedServer:
    preset = matching_preset(presets, tools)
    if preset and len(tools) < _ENOUGH_SHARED_TOOLS and _takes_a_write_for_a_read(presets[preset], tools):
        preset = None
    drafts = draft_rules(tools, presets[preset] if preset else Policy())
    if accept_annotations:
        drafts = {name: draft or _from_annotations(tools[name]) for name, draft in drafts.items()}
    return SurveyedServer(server, None, len(tools), preset, drafts)


def _takes_a_write_for_a_read(preset: Policy, tools: tool_listing.Tools) -> bool:
    """A few names can match by chance: another server's `fetch` may take `method: POST`."""
    drafts = draft_rules(tools, Policy()).items()
    return any(it and it.effect is Effect.ONCE and preset.rule_for(name).effect is Effect.READ for name, it in drafts)


def _from_annotations(eras: list[JsonObject]) -> Draft | None:
    """The rule that a tool's annotations ask for: the most cautious, if protocol versions disagree."""
    effects = (Policy().rule_from_annotations(as_object(tool.get("annotations"))).effect for tool in eras)
    effect = max(effects, key=list(Effect).index)
    return Draft({"effect": effect.value}, _ANNOTATION_NOTES[effect]) if effect in _ANNOTATION_NOTES else None


def load_presets() -> dict[str, Policy]:
    names = (f"{PRESET}{path.stem}" for path in sorted(shipped.folder("policies").glob("*.yaml")))
    return {name: load_rules(Path(name)).upstreams[LONE_POLICY].policy for name in names}


def matching_preset(presets: dict[str, Policy], tools: Collection[str]) -> str | None:
    """The preset that names most of these tools. It must name many: a wrong one could take a write for a read."""
    overlaps = {}
    for preset, policy in presets.items():
        names = {name for name, _ in named_rules(policy)}
        shared = len(names.intersection(tools))
        if 2 * shared > len(tools) and (2 * shared > len(names) or shared >= _ENOUGH_SHARED_TOOLS):
            overlaps[preset] = shared
    return max(overlaps, key=overlaps.__getitem__, default=None)
