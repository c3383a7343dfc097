"""What can be said in a write's result without the server's word."""

from gateway.features.probes.state_rules import WHOLE
from gateway.protocol.jsonvalue import Json, JsonObject, as_object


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
