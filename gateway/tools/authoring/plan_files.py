"""Reads a plan from a YAML or JSON file. Its `args` keep their types, since a call's must equal them."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gateway.config.document import BadConfig, Location, read_document
from gateway.config.load import EXPLANATIONS
from gateway.features.plans.settings import Plan
from gateway.protocol.jsonvalue import JsonObject, as_object

_EXPLANATIONS = EXPLANATIONS | {
    "value_error": "{error}",
    "too_long": "it has {actual_length} entries, and the limit is {max_length}",
    "string_too_long": "it is longer than the limit of {max_length} characters",
    "string_pattern_mismatch": "it must not contain a NUL",
    "string_unicode": "it holds half of a surrogate pair, which is no character",
    "literal_error": "expected {expected} (or leave it out)",
}


def read_plan(path: Path) -> JsonObject:
    """No variable is filled in, since an agent may have written the plan and can read it back. Raises BadConfig."""
    document = read_document(path, str(path), None, typed_under="args")
    if not document.problems and not document.data:
        document.complain((), "there is no plan in it")
    try:
        if not document.problems:
            return Plan.model_validate(document.data).as_json
    except ValidationError as error:
        for item in error.errors():
            text = _explained(item)
            culprits = (place for words, place in _suspects(as_object(item["input"])) if f"{text},".startswith(words))
            document.complain(item["loc"], text, document.line_of((*item["loc"], *next(culprits, ()))))
    raise BadConfig(document.problems)


def _explained(item: ErrorDetails) -> str:
    explanation = _EXPLANATIONS.get(item["type"])
    return explanation.format_map(item.get("ctx", {})) if explanation else item["msg"]


def _suspects(part: JsonObject) -> Iterator[tuple[str, Location]]:
    """An error about a whole plan or step has no location. Yields how such errors begin, and where each points."""
    yield "allowed is empty", ("allowed",)
    yield from ((f'unknown field "{name[:80]}"', (name,)) for name in part)
    steps = part.get("steps")
    # Of two steps with one id, the later is the mistake.
    for index, step in reversed(list(enumerate(steps if isinstance(steps, list) else ()))):
        name = as_object(step).get("id")
        yield f'two steps have the id "{name}"', ("steps", index, "id")
        yield f'the step "{name}" comes after', ("steps", index, "after")
        yield f"these steps wait for each other: {name},", ("steps", index, "after")
