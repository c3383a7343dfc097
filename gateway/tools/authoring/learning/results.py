"""Writes `verify.result` for a tool with an output schema, whose caller cannot be told of a success without a result.

No value is made up: each field is one that every success was seen to take, under that name, from the same place.
"""

from collections.abc import Collection, Iterator, Sequence

from gateway.config.fields import ArgumentPath
from gateway.features.probes.observation_store import Sample
from gateway.features.probes.result_rules import acknowledgement
from gateway.features.probes.state_rules import WHOLE, added_record, changes_between
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.tools.authoring.learning.absence import PLAIN_FIELD

_ACKNOWLEDGEMENTS = ("ok", "success")


def result_setting(samples: Sequence[Sample], write: JsonObject, ignore: Sequence[ArgumentPath]) -> Json:
    """None if none is needed, or the successes do not show how to build one. `write` is the tool as it is listed."""
    if not (schema := as_object(write.get("outputSchema"))):
        return None
    required = schema.get("required")
    needed = set(map(str, required)) - acknowledgement(schema, "").keys() if isinstance(required, list) else None
    return way_to_build(samples, ignore, needed)


def way_to_build(samples: Sequence[Sample], ignore: Sequence[ArgumentPath], needed: Collection[str] | None) -> Json:
    """`needed`: the fields that the result must have. None for all that the successes had."""
    if not (samples and all(sample.result for sample in samples)):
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
    if scenes[0][0].keys() == {WHOLE} and (source := _source_of_lone_value(samples, ignore)):
        fields = {WHOLE: source}
    return fields if all(name in fields for name in (scenes[0][0] if needed is None else needed)) else None


def _source_of_lone_value(samples: Sequence[Sample], ignore: Sequence[ArgumentPath]) -> str | None:
    """For a tool that returns one value with no name: the new record's id, or a field that the write changed."""
    places = []
    for sample in samples:
        value, variables = as_object(sample.result).get(WHOLE), _variables(sample, ignore)
        changed = {it.path for it in changes_between(sample.before, sample.after, ignore)}
        fields = [
            *(("added", name) for name in variables["added"] if _is_id(name)),
            *(("state", name) for name in variables["state"] if (name,) in changed),
            *(("args", name) for name in variables["args"]),
        ]
        same = (f"{it}.{name}" for it, name in fields if jsonvalue.same(variables[it][name], value))
        places.append(["true"] if value is True else [it for it in same if PLAIN_FIELD.fullmatch(it.partition(".")[2])])
    always = [it for it in places[0] if all(it in theirs for theirs in places)]
    if len(always) < 2:
        return next(iter(always), None)
    # A first deposit equals the balance, so the value is given only where they agree. A null fits no schema.
    return f"{' && '.join(f'{always[0]} == {it}' for it in always[1:])} ? {always[0]} : dyn(null)"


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
