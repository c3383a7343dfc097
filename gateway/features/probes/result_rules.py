"""What can be said in a write's result without the server's word."""

from gateway.config.rules import OnRepeat
from gateway.core.identity import Call
from gateway.core.operation import State
from gateway.core.refusals import Cause, Refusal
from gateway.features.probes.state_rules import WHOLE
from gateway.protocol.jsonvalue import Json, JsonObject, as_object


def is_owed_a_success(call: Call, refusal: Refusal, *, repeat: bool) -> bool:
    """A probe or a person has found the effect of this very call, and the server's result is all that is missing."""
    operation = refusal.operation
    if operation is None or refusal.cause not in (Cause.SEEN_APPLIED, Cause.ALREADY_APPLIED):
        return False
    if repeat and call.rule.on_repeat in (OnRepeat.REFUSE, OnRepeat.CONFIRM):
        return False
    settled = operation.state is State.SUCCEEDED and operation.owner is None and not operation.has_result
    return settled and (operation.principal, operation.tool) == (call.intent.principal, call.intent.tool)


def acknowledgement(schema: JsonObject, note: str) -> JsonObject:
    """The schema's required fields that say only that the write happened."""
    declared, required, fields = as_object(schema.get("properties")), schema.get("required"), dict[str, Json]()
    for name in map(str, required) if isinstance(required, list) else ():
        kind = as_object(declared.get(name)).get("type")
        if kind == "null":
            fields[name] = None
        elif kind == "boolean" and name in ("ok", "success"):
            fields[name] = True
        elif name == "message" or (kind == "string" and declared.keys() == {WHOLE}):
            fields[name] = note
    return fields
