"""Recovers a compiled rule's YAML from the file in which it was written."""

from typing import Any

from ruamel.yaml import YAML

from gateway.config.config import Config, UpstreamConfig
from gateway.config.rules import Rule
from gateway.protocol.jsonvalue import JsonObject, as_object

Written = dict[str, Any]


def written_rules(config: Config, server: UpstreamConfig) -> Written | None:
    """Each rule's YAML as its file has it, so that no variable's value is printed. None if any is not found."""
    files = [(path, as_object(YAML().load(data))) for path, data in config.files.items() if data]
    found = {}
    for name, rule in (entry for layer in server.policy.layers for entry in layer.rules.items()):
        file, _, line = (rule.origin or "").rpartition(":")
        stem = file.removeprefix("preset:").rpartition("/")[2]
        for root in (root for path, root in files if stem in (path.name, path.stem)):
            tools: Any = as_object(as_object(root.get("upstreams")).get(server.name, root)).get("tools") or {}
            if name in tools and (_key(rule) not in found or str(tools.lc.data.get(name, [-1])[0] + 1) == line):
                found[_key(rule)] = tools[name]
        if _key(rule) not in found:
            return None
    return found


def _key(rule: Rule) -> str:
    """Identifies a rule. The origin is not enough, since rules on one line share it."""
    return f"{rule.origin} {rule.digest}"


def copy_of(written: Written, rule: Rule) -> JsonObject:
    found = _plain(written.get(_key(rule)))
    return found if isinstance(found, dict) else {"effect": rule.effect.value}


def _plain(value: Any) -> Any:
    """A copy of a YAML value without its comments and anchors."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
