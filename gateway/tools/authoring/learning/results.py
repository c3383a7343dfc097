"""Writes `verify.result` for a tool with an output schema, whose caller cannot be told of a success without a result.

No value is made up: each field is one that every success was seen to take, under that name, from the same place.
"""

from collections.abc import Iterator, Sequence

from gateway.config.fields import ArgumentPath
from gateway.features.probes.observation_store import Sample
from gateway.features.probes.state_rules import added_record, changes_between
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.tools.authoring.learning.absence import PLAIN_FIELD

_ACKNOWLEDGEMENTS = ("ok", "success")


def result_setting(samples: Sequence[Sample], write: JsonObject, ignore: Sequence[ArgumentPath]) -> Json:
    """None if none is needed, or the successes do not show how to build one. `write` is the tool as it is listed."""
    required = as_object(write.get("outputSchema")).get("required")
    if not (isinstance(required, list) and required and all(sample.result for sample in samples)):
        return None
    scenes = [(as_object(sample.result), _variables(sample, ignore)) for sample in samples]
    for whole in ("added", "state"):
        if all(jsonvalue.same(result, variables[whole]) for result, variables in scenes):
            return whole
    fields = {}
    for name in scenes[0][0]:
        first, *others = ([*_sources(name, result.get(name), variables)] for result, variables in scenes)
        if source := next((it for it in first if all(it in theirs for theirs in others)), None):
            fields[name] = source
    return fields if all(name in fields for name in map(str, required)) else None


def _variables(sample: Sample, ignore: Sequence[ArgumentPath]) -> dict[str, JsonObject]:
    """The most particular first: an order's `amount` may equal that of its refund by chance."""
    changes = changes_between(sample.before, sample.after, ignore)
    added = added_record((change.before, change.after) for change in changes)
    return {"added": as_object(added), "args": sample.arguments, "state": as_object(sample.after)}


def _sources(name: str, value: Json, variables: dict[str, JsonObject]) -> Iterator[str]:
    if not PLAIN_FIELD.fullmatch(name):
        return
    for variable, fields in variables.items():
        # A result's `order_id` is the record's `id`, or the other way round.
        ids = [it for it in fields if PLAIN_FIELD.fullmatch(it) and "id" in (it, name) and _is_id(it) and _is_id(name)]
        # A small number is equal to another record's id too often.
        for field in (name, *(ids if variable == "added" or isinstance(value, str) else ())):
            if field in fields and jsonvalue.same(fields[field], value):
                yield f"{variable}.{field}"
    if name in _ACKNOWLEDGEMENTS and value is True:
        yield "true"


def _is_id(name: str) -> bool:
    return name == "id" or name.endswith(("_id", "Id"))
