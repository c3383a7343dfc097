"""JSON Schema for an editor: pydantic's, widened to accept what the YAML loader accepts."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from gateway.config.fields import Section, words_schema
from gateway.protocol.jsonvalue import JsonObject

_VARIABLE = r"\$\{"


def json_schema(section: type[Section], title: str) -> JsonObject:
    schema = TypeAdapter(section).json_schema(ref_template="#/definitions/{model}", schema_generator=_ForEditors)
    schema = _allow_variables(schema)
    definitions = schema.pop("$defs")
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": title, **schema, "definitions": definitions}


class _ForEditors(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> JsonObject:
        """The loader keeps a number as the text that was typed, and takes `true` as a condition or a command's word."""
        return {"type": ["string", "number", "boolean"]}

    def any_schema(self, schema: Any) -> JsonObject:
        """A field with a parser of its own takes text."""
        return self.str_schema(schema)

    def bool_schema(self, schema: Any) -> JsonObject:
        return {"anyOf": [{"enum": [True, False, 0, 1]}, words_schema(*"true false yes no on off y n t f 0 1".split())]}

    def default_schema(self, schema: Any) -> JsonObject:
        """Defaults are left out, because they are not in the form that people write: a duration is milliseconds."""
        return self.generate_inner(schema["schema"])

    def dataclass_schema(self, schema: Any) -> JsonObject:
        """A class's name and docstring are for readers of the code."""
        generated = super().dataclass_schema(schema)
        kept = {keyword: value for keyword, value in generated.items() if keyword not in ("title", "description")}
        return kept | {"additionalProperties": False}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _allow_variables(schema: Any) -> Any:
    """Text that must match a pattern may hold a `${VARIABLE}` instead."""
    if isinstance(schema, list):
        return [_allow_variables(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        keyword: f"{value}|{_VARIABLE}" if keyword == "pattern" and isinstance(value, str) else _allow_variables(value)
        for keyword, value in schema.items()
    }
