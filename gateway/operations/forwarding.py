"""Puts an operation's key among its arguments, in place of whatever the model made up."""

from gateway.policy.rules import ArgumentPath
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject


def obstacle(arguments: JsonObject, path: ArgumentPath) -> str | None:
    """The argument on the way to the key that cannot hold one."""
    for depth, name in enumerate(path[:-1], 1):
        inner = arguments.get(name)
        if not isinstance(inner, dict | None):
            return ".".join(path[:depth])
        arguments = inner or {}
    return None


def with_key(arguments: JsonObject, path: ArgumentPath, key: str) -> JsonObject:
    # Some decoders match names in any letter case, and might take the model's.
    spellings = (path[0].casefold(), ".".join(path).casefold())
    made_up = [name for name in jsonvalue.keys_like(arguments, spellings) if name.casefold() in spellings]
    others = jsonvalue.without(arguments, made_up)
    return others | {path[0]: with_key(arguments.get(path[0]) or {}, path[1:], key) if path[1:] else key}
