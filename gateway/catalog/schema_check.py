"""A program that says whether a call's arguments break a tool's input schema in a way that explains its error.

It has a process to itself, because the schema is the server's: a pattern or a reference in it can take for ever, and
a thread could be neither stopped nor kept from holding the interpreter. It imports nothing of the gateway, to start
quickly. Its input is `[wording, error text, schema, request]` as JSON, and it exits with 0 if the error is explained.
"""

import contextlib
import json
import re
import resource
import sys
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from jsonschema import Draft202012Validator, FormatChecker, ValidationError
from jsonschema.validators import validator_for
from referencing import Registry

_CPU_SECONDS = 3
_LIMITS = "minimum maximum exclusiveMinimum exclusiveMaximum minLength maxLength minItems maxItems pattern".split()
_BOOLEAN_WORDS = "true false t f yes no y n on off none".split()


def main() -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    wording, text, schema, request = json.load(sys.stdin.buffer)
    formats = FormatChecker()
    formats.checks("date-time", ValueError)(lambda value: not isinstance(value, str) or _is_time(value))
    formats.checks("uri", ValueError)(lambda value: not isinstance(value, str) or bool(urlsplit(value).scheme))
    # With an empty registry, no reference is fetched.
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry(), format_checker=formats)
    errors = validator.iter_errors(request["params"].get("arguments") or {})
    return 0 if any(_explains(error, wording, text) for error in errors) else 1


def _is_time(value: str) -> bool:
    return datetime.fromisoformat(value).tzinfo is not None


def _explains(error: ValidationError, wording: str, text: str) -> bool:
    """`wording` is the name of a `core.outcome.Wording`."""
    if wording == "BINDING_OR_HANDLER":
        return error.validator in ("required", "type") and len(error.path) < 2 and _no_server_takes(error)
    # The Python SDK's low-level server quotes jsonschema.
    if wording == "STRICT_VALIDATOR" or _no_server_takes(error) or _is_quoted(error, text):
        return True
    return wording == "COERCING_VALIDATOR" and any(_names(text, field) for field in _fields(error))


def _no_server_takes(error: ValidationError) -> bool:
    """False for what a lenient server may let through to its handler: "5" for 5, a null, or a field too many."""
    if error.validator in ("anyOf", "oneOf"):
        choices = {inner.relative_schema_path[0] for inner in error.context if inner.relative_schema_path}
        refusing = {inner.relative_schema_path[0] for inner in error.context if _no_server_takes(inner)}
        return bool(choices) and choices == refusing
    if error.validator == "required":
        return any("default" not in _property(error, name) for name in _missing(error))
    if error.validator == "type":
        return not _may_be_coerced(error.instance)
    if error.validator in ("enum", "const"):
        return isinstance(error.instance, int | float) or not _may_be_coerced(error.instance)
    return error.validator in _LIMITS


def _may_be_coerced(value: Any) -> bool:
    if not isinstance(value, str):
        return not isinstance(value, list | dict)
    for read in (float, json.loads):
        with contextlib.suppress(ValueError):
            read(value)
            return True
    return value.strip().lower() in ("", *_BOOLEAN_WORDS)


def _missing(error: Any) -> list[str]:
    return [name for name in error.validator_value if name not in error.instance]


def _property(error: Any, name: str) -> dict[str, Any]:
    schema = error.schema.get("properties", {}).get(name)
    return schema if isinstance(schema, dict) else {}


def _is_quoted(error: ValidationError, text: str) -> bool:
    return error.message in text or any(_is_quoted(inner, text) for inner in error.context)


def _fields(error: Any) -> list[str]:
    """The names by which a validator would speak of this error."""
    if error.validator == "required":
        return _missing(error)
    if error.validator in ("additionalProperties", "unevaluatedProperties"):
        return [name for name in error.instance if name not in error.schema.get("properties", {})]
    return [name for name in error.absolute_path if isinstance(name, str)][-1:]


def _names(text: str, field: str) -> bool:
    """As a path, or in quotes. The tool's name or a word of the message may be spelled like a field."""
    name = re.escape(field)
    at_line_start = rf"^([^\s]+\.)?{name}(\.[^\s]+)?$"
    return bool(
        re.search(rf"{at_line_start}|\bat ([^\s]+\.)?{name}\b|[\"']{name}[\"']|[:,] ([^\s]+\.)?{name}:", text, re.M)
    )


if __name__ == "__main__":
    sys.exit(main())
