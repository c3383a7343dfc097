"""Rewrites a listed output schema so that a result which carries the gateway's note still passes a client's check."""

from urllib.parse import unquote

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import NOTE

# Keywords whose subschemas apply to the result itself, and not to one of its fields.
_ONE_SUBSCHEMA = ("not", "if", "then", "else")
_LISTS_OF_SUBSCHEMAS = ("allOf", "anyOf", "oneOf")
_MAPS_OF_SUBSCHEMAS = ("dependentSchemas", "dependencies")
_CLOSING = ("additionalProperties", "unevaluatedProperties", "propertyNames")
# Keywords that cannot be told to overlook one field, or that lead to a subschema which cannot be found by its path.
_RIGID = ("const", "enum", "minProperties", "maxProperties", "patternProperties", "$dynamicRef", "$recursiveRef")


def with_room_for_note(tool: JsonObject, *, only_if_needed: bool = False) -> JsonObject:
    """The tool, with an output schema that also accepts each of its results with a note added."""
    if not isinstance(tool.get("outputSchema"), dict):
        return tool
    schema = as_object(jsonvalue.editable(tool["outputSchema"]))
    parts = _parts_about_the_result(schema)
    if parts is None:
        return tool | {"outputSchema": _or_any_object_with_a_note(schema)}
    if only_if_needed and all(part.get(keyword, True) is True for part in parts for keyword in _CLOSING):
        return tool
    for part in parts:
        _allow_note(part)
    return tool | {"outputSchema": schema}


def _parts_about_the_result(root: JsonObject) -> list[JsonObject] | None:
    """Every subschema that an object at the top is checked against. None if one of them cannot be rewritten."""
    parts: dict[int, JsonObject] = {}
    pending: list[Json] = [root]
    while pending:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in parts or not _may_be_object(part):
            continue
        if any(keyword in part for keyword in _RIGID) or ("$id" in part and part is not root):
            return None
        parts[id(part)] = part
        if "$ref" in part:
            if (target := _target(root, part["$ref"])) is None:
                return None
            pending.append(target)
        pending += [part.get(keyword) for keyword in _ONE_SUBSCHEMA]
        for keyword in _LISTS_OF_SUBSCHEMAS:
            pending += part[keyword] if isinstance(part.get(keyword), list) else []
        for keyword in _MAPS_OF_SUBSCHEMAS:
            pending += as_object(part.get(keyword)).values()
    return list(parts.values())


def _may_be_object(part: JsonObject) -> bool:
    kinds = part.get("type", "object")
    return "object" in kinds if isinstance(kinds, list) else bool(kinds == "object")


def _is_pointer(reference: Json) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def _target(root: JsonObject, reference: Json) -> Json:
    if not _is_pointer(reference):
        return None
    target: Json = root
    for name in unquote(reference).split("/")[1:]:
        target = as_object(target).get(name.replace("~1", "/").replace("~0", "~"))
    return target


def _allow_note(part: JsonObject) -> None:
    restrictions = [part[name] for name in ("additionalProperties", "unevaluatedProperties") if name in part]
    if part.get("properties") or any(restriction is False for restriction in restrictions):
        part["properties"] = as_object(part.get("properties")) | {NOTE: {"type": "string"}}
    elif any(isinstance(restriction, dict) and restriction for restriction in restrictions):
        # This is a map. Given `properties`, a client that builds types from schemas would take it for a record.
        part["patternProperties"] = {f"^{NOTE}$": {"type": "string"}}
    if "propertyNames" in part:
        part["propertyNames"] = {"anyOf": [part["propertyNames"], {"const": NOTE}]}
    if isinstance(part.get("required"), list):
        # The gateway removes a note that the server wrote.
        part["required"] = [name for name in part["required"] if name != NOTE]


def _or_any_object_with_a_note(schema: JsonObject) -> JsonObject:
    """Moves the schema one level down, and its references to itself with it."""
    pending: list[Json] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict) and not isinstance(part.get("$id"), str):
            if _is_pointer(part.get("$ref")):
                part["$ref"] = "#/anyOf/0" + part["$ref"][1:]
            pending += part.values()
    outer = {name: schema[name] for name in ("$schema", "type", "title", "description") if name in schema}
    schema.pop("$schema", None)
    return outer | {"anyOf": [schema, {"type": "object", "properties": {NOTE: {"type": "string"}}, "required": [NOTE]}]}
