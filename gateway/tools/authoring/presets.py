"""Recognises a server by the names of its tools."""

from collections.abc import Collection
from pathlib import Path

from gateway import shipped
from gateway.config.load import LONE_POLICY, PRESET, load_rules
from gateway.config.rules import Policy
from gateway.tools.authoring.review import named_rules

_NO_COINCIDENCE = 5


def load_presets() -> dict[str, Policy]:
    names = (f"{PRESET}{path.stem}" for path in sorted(shipped.folder("policies").glob("*.yaml")))
    return {name: load_rules(Path(name)).upstreams[LONE_POLICY].policy for name in names}


def matching_preset(presets: dict[str, Policy], tools: Collection[str]) -> str | None:
    """The preset that names most of these tools. It must name many: a wrong one could take a write for a read."""
    overlaps = {}
    for preset, policy in presets.items():
        names = {name for name, _ in named_rules(policy)}
        shared = len(names.intersection(tools))
        if 2 * shared > len(tools) and (2 * shared > len(names) or shared >= _NO_COINCIDENCE):
            overlaps[preset] = shared
    return max(overlaps, key=overlaps.__getitem__, default=None)
