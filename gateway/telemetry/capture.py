"""What a rule's `capture` keeps of a call, for its span and for its run's record."""

import random

from gateway.config.fields import ArgumentPath
from gateway.config.rules import Capture
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.telemetry.masking import Mask


def captured(
    rule: Capture, sensitive: tuple[ArgumentPath, ...], arguments: JsonObject, response: JsonObject | None
) -> JsonObject | None:
    """The masked `arguments` and `result`, or None if the call is not sampled. A value over `max_size` is cut."""
    if random.random() >= rule.rate:
        return None
    kept: JsonObject = {"arguments": arguments} if rule.arguments else {}
    if rule.result and response:
        answer = response.get("error") or response.get("result") or {}
        kept["result"] = jsonvalue.without(answer, ("_meta",))
    mask = Mask((*sensitive, *rule.mask), arguments, response, patterns=rule.mask_patterns)
    return {name: _truncated(mask(value), rule.max_size) for name, value in kept.items()}


def _truncated(value: Json, size: int) -> Json:
    data = jsonvalue.start_of(value, size + 1)
    return value if len(data) <= size else f"{data[:size].decode(errors='ignore')}…"
