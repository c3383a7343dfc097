"""Takes a list of operations, written as JSON objects, as one side of a comparison."""

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.tools.authoring.files import BadInput
from gateway.tools.reliability.writes import Act, Side

_DEEPEST = 200


def side_in(name: str, lines: list[tuple[str, JsonObject]]) -> Side:
    """Reads operations from JSON objects, each with its place in the file. Raises BadInput."""
    writes, after = [], {}
    for place, line in lines:
        fields = {key.strip().lower(): value for key, value in line.items()}
        if "type" in fields and "run" in fields:
            raise BadInput(f'{place}: this is part of a record that lacks its "run" line (export it again)')
        tool, arguments = _name(fields, "tool", place), fields.get("args", fields.get("arguments"))
        if tool is None:
            raise BadInput(f'{place}: expected an operation, as in {{"tool": "refund", "args": {{"id": 7}}}}')
        if arguments is None and (stray := fields.keys() - {"tool", "args", "arguments", "upstream", "step", "after"}):
            raise BadInput(f'{place}: there is "{min(stray)}" but no "args" (put the arguments under "args")')
        if not isinstance(arguments, dict | None):
            raise BadInput(f'{place}: "args" must be an object')
        if jsonvalue.depth(arguments) > _DEEPEST:
            raise BadInput(f'{place}: "args" is nested too deeply')
        step = _name(fields, "step", place)
        if earlier := fields.get("after"):
            if step is None:
                raise BadInput(f'{place}: an operation with "after" needs a "step" of its own')
            after[step] = [str(item) for item in (earlier if isinstance(earlier, list) else [earlier])]
        if fields.get("err") is not True and fields.get("kind") not in ("r", "n"):
            writes.append(Act(place, tool, arguments or {}, _name(fields, "upstream", place), step))
    return Side(name, writes, after)


def _name(fields: JsonObject, name: str, place: str) -> str | None:
    value: Json = fields.get(name)
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise BadInput(f'{place}: "{name}" must be text')
    return None if value is None else str(value).strip() or None
