"""JSON Schema for the files as people write them, shorthands included, drawn from the loader's own models."""

from collections.abc import Sequence
from enum import StrEnum
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from gateway.config.conditions import Expression
from gateway.config.rules import ArgumentPath, Mode
from gateway.config.schema import checks, gateway, sections, tools
from gateway.protocol.jsonvalue import JsonObject

_VARIABLE = {"type": "string", "pattern": r"\$\{"}
# The loader keeps a number as the text that was typed, and takes `true` for a condition or a command's word.
_TEXT = {"type": ["string", "number", "boolean"]}
_PARSED_TEXT = (ArgumentPath, ArgumentPath | Expression)
_EITHER: dict[type[sections.Section], tuple[str, str]] = {
    gateway.UpstreamSection: ("url", "command"),
    checks.UndoSection: ("tool", "task"),
    checks.ForwardKeySection: ("arg", "header"),
}


def json_schema(model: type[sections.Section], title: str) -> JsonObject:
    definitions: JsonObject = {}
    root = _section(model, definitions)
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": title, **root, "definitions": definitions}


def _section(model: type[sections.Section], definitions: JsonObject) -> JsonObject:
    fields = model.model_fields
    properties = {name: _shape(field.annotation, field.metadata, definitions) for name, field in fields.items()}
    shape = {"type": "object", "properties": properties, "additionalProperties": False}
    if required := [name for name, field in fields.items() if field.is_required()]:
        shape["required"] = required
    if model in _EITHER:
        shape["oneOf"] = [_given(name) for name in _EITHER[model]]
    if model is checks.VerifySection:
        shape |= {"if": _given("absent"), "then": _given("absent_after")}
    if model is gateway.PrincipalSection:
        properties["mode"] = {"anyOf": [{"enum": [Mode.SHADOW.value, None]}, _any_case([Mode.SHADOW])]}
    if model is tools.ShortKeySection:
        return properties["of"]
    if isinstance(spelled_out := model.spelled_out(""), dict):
        return {"anyOf": [*(properties[name] for name in spelled_out), shape]}
    return {"anyOf": [shape, {"type": "null"}]} if model.spelled_out(None) == {} else shape


def _given(name: str) -> JsonObject:
    """To the loader, a field with no value is not there."""
    return {"required": [name], "properties": {name: {"not": {"type": "null"}}}}


def _shape(kind: Any, marks: Sequence[Any], definitions: JsonObject) -> JsonObject:
    if get_origin(kind) is Annotated:
        return _shape(get_args(kind)[0], [*get_args(kind)[1:], *marks], definitions)
    for mark in marks:
        if isinstance(mark, WithJsonSchema):
            return {"anyOf": [mark.json_schema, _VARIABLE]}
    if kind in _PARSED_TEXT and any(isinstance(mark, PlainValidator) for mark in marks):
        return _TEXT
    shape = _bare(kind, definitions)
    # A shorthand is a validator that runs first, so asking it keeps this in step with the loader.
    for mark in (mark for mark in marks if isinstance(mark, BeforeValidator)):
        widen: Any = mark.func
        if _refuses_empty(widen):
            filled = [it for it in shape["anyOf"] if it != {"type": "null"}]
            shape = {"anyOf": [*filled, *([{"const": False}] if widen(False) is None else [])]}
        elif widen(True) == {}:
            shape = {"anyOf": [shape, {"type": "boolean"}, _any_case("true false yes no on off".split())]}
        elif widen(None) == {}:
            shape = {"anyOf": [shape, {"type": "null"}]}
        elif widen("one") == ["one"]:
            shape = {"anyOf": [shape, shape["items"]]}
    return shape


def _refuses_empty(widen: Any) -> bool:
    try:
        widen(None)
    except ValueError:
        return True
    return False


def _bare(kind: Any, definitions: JsonObject) -> JsonObject:
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return {"anyOf": [_shape(option, (), definitions) for option in inner]}
    if origin is dict:
        return {"type": "object", "additionalProperties": _shape(inner[1], (), definitions)}
    if origin is tuple:
        return {"type": "array", "items": _shape(inner[0], (), definitions)}
    if kind is NoneType:
        return {"type": "null"}
    if kind is bool:
        return {"anyOf": [{"enum": [True, False, 0, 1]}, _any_case("true false yes no on off y n t f 0 1".split())]}
    if issubclass(kind, StrEnum):
        return {"anyOf": [{"enum": [choice.value for choice in kind]}, _any_case(list(kind))]}
    if issubclass(kind, sections.Section):
        if kind.__name__ not in definitions:
            definitions[kind.__name__] = _section(kind, definitions)
        return {"$ref": f"#/definitions/{kind.__name__}"}
    return _TEXT


def _any_case(words: Sequence[str]) -> JsonObject:
    """Or a variable. JSON Schema's patterns have no flag for case."""
    spelled = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words)
    return {"type": "string", "pattern": rf"^\s*({'|'.join(spelled)})\s*$|{_VARIABLE['pattern']}"}
