"""The pins file: the definition that each tool had when someone last looked at it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from gateway.config.document import Problem
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, JsonObject, as_object

Pins = dict[str, dict[str, frozenset[str]]]
"""By upstream and tool, the digests that its definition may have."""

_PINNED_FIELDS = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")


def definition_of(tool: JsonObject) -> JsonObject:
    """The fields of a listed tool that a model or a client reads."""
    return {name: tool[name] for name in _PINNED_FIELDS if tool.get(name) is not None}


def digest_of(tool: JsonObject) -> str:
    definition = definition_of(tool)
    encoded = (
        jsonvalue.encode(definition) if jsonvalue.has_lone_surrogate(definition) else jsonvalue.canonical(definition)
    )
    return hashlib.sha256(encoded).hexdigest()


def read_definitions(path: Path, problems: list[Problem]) -> Mapping[str, Mapping[str, list[JsonObject]]]:
    """Definitions by upstream and tool. A server may describe one tool differently in each protocol version."""
    try:
        upstreams = as_object(jsonvalue.decode(path.read_bytes(), lenient=True)).get("upstreams")
    except FileNotFoundError:
        return {}
    except (OSError, BadJson) as error:
        problems.append(Problem(str(path), None, (), f"cannot read the pins: {getattr(error, 'strerror', error)}"))
        return {}
    if isinstance(upstreams, dict) and all(map(_well_formed, upstreams.values())):
        return upstreams
    problems.append(Problem(str(path), None, (), "this is not a pins file (delete it, and run `onceward policy pin`)"))
    return {}


def _well_formed(tools: object) -> bool:
    return isinstance(tools, dict) and all(
        isinstance(definitions, list) and all(isinstance(item, dict) for item in definitions)
        for definitions in tools.values()
    )


def read_pins(path: Path, problems: list[Problem]) -> Pins:
    return {
        upstream: {tool: frozenset(map(digest_of, definitions)) for tool, definitions in tools.items()}
        for upstream, tools in read_definitions(path, problems).items()
    }
