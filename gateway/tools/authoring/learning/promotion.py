"""Turns a rule's `learn` into `verify`, in the file that holds the rule. No other field of the rule changes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gateway.config import tool_patterns, yaml_text
from gateway.config.config import Config
from gateway.config.load import PRESET
from gateway.config.rules import Rule
from gateway.features.probes.settings import Comparison
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.authoring.yaml_editing import Replacement, YamlFile
from gateway.tools.input_files import BadInput


@dataclass(frozen=True)
class Promotion:
    verify: JsonObject
    file: YamlFile
    edit: Replacement


def promotion_of(
    config: Config,
    name: tuple[str, str],
    probe: Comparison,
    settings: JsonObject,
    comment: str,
    opened: Callable[[Path], YamlFile],
) -> Promotion:
    """The new `verify`, and the edit that puts it in the file. Raises BadInput, saying why there can be none."""
    upstream, tool = name
    policy = config.upstreams[upstream].policy
    rule = policy.rule_for(tool)
    layer, key = next((layer, key) for layer in policy.layers for key, it in layer.rules.items() if it is rule)
    is_inline = layer is policy.layers[-1]
    if key not in (tool, tool_patterns.literal(tool)):
        raise BadInput(f"its rule is the pattern {key}, which is for other tools too")
    if probe not in rule.learn:
        raise BadInput("its `learn` is in one of the rule's cases")
    if str(rule.origin).startswith(PRESET):
        raise BadInput("its rule is a preset's")
    if not is_inline and (others := _other_users(config, upstream, tool, rule)):
        raise BadInput(f"{others[0]} uses the same policy file, and may be another server")
    file = opened(Path(str(rule.origin).rpartition(":")[0]))
    location = (*(("upstreams", upstream) if is_inline else ()), "tools", key, "learn")
    # As it is written, since the loaded rule has each ${NAME} filled in, and that may be a secret.
    learn = file.value_at(location)
    call = learn[rule.learn.index(probe)] if isinstance(learn, list) else learn
    verify = {field: value for field, value in call.items() if field != "ignore" and value} | settings
    return Promotion(verify, file, Replacement(location, f"verify: {yaml_text.flow(verify)}", comment))


def _other_users(config: Config, upstream: str, tool: str, rule: Rule) -> list[str]:
    others = ((name, other.policy.rule_for(tool)) for name, other in config.upstreams.items() if name != upstream)
    file = Path(str(rule.origin)).resolve()
    return [name for name, theirs in others if theirs.origin and Path(theirs.origin).resolve() == file]
