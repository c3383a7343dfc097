"""Records the definitions that tools have now, and says how they differ from the last record."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from gateway.config.document import Problem
from gateway.config.pins import definition_of, digest_of, read_definitions
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.authoring.tool_listing import Tools
from gateway.tools.file_saving import replace_file
from gateway.tools.input_files import BadInput

_Definitions = Mapping[str, list[JsonObject]]


def pin(path: Path, listed: Mapping[str, Tools], only: Collection[str], *, write: bool) -> list[JsonObject]:
    """Pins the listed tools and returns the changes. Other upstreams and tools keep their pins. Raises BadInput."""
    problems: list[Problem] = []
    pinned = dict(read_definitions(path, problems))
    if problems:
        raise BadInput(str(problems[0]))
    changes: list[JsonObject] = []
    for upstream, tools in listed.items():
        before = pinned.get(upstream, {})
        now = {name: _distinct(eras) for name, eras in tools.items() if not only or name in only}
        # A tool that is no longer listed keeps its pin: otherwise it could come back with any definition.
        gone = [name for name in before if name not in tools and (not only or name in only)]
        changes += ({"upstream": upstream} | change for change in _changes(before, now, gone))
        pinned[upstream] = dict(sorted({**before, **now}.items()))
    if write:
        try:
            replace_file(path, f"{_indented({'upstreams': dict(sorted(pinned.items()))})}\n".encode())
        except OSError as error:
            raise BadInput(f"{path}: cannot write the pins: {error.strerror}") from None
    return changes


def _distinct(eras: list[JsonObject]) -> list[JsonObject]:
    return list({digest_of(tool): definition_of(tool) for tool in eras}.values())


def _changes(before: _Definitions, now: _Definitions, gone: list[str]) -> Iterator[JsonObject]:
    for name, definitions in now.items():
        if name not in before:
            yield {"tool": name, "change": "new", "fields": {}}
        elif set(map(digest_of, before[name])) != set(map(digest_of, definitions)):
            was, new = _unmatched(before[name], definitions), _unmatched(definitions, before[name])
            differing = (key for key in was | new if digest_of({key: was.get(key)}) != digest_of({key: new.get(key)}))
            fields = {key: {"was": was.get(key), "now": new.get(key)} for key in differing}
            yield {"tool": name, "change": "changed", "fields": fields}
    yield from ({"tool": name, "change": "gone", "fields": {}} for name in gone)


def _unmatched(ours: list[JsonObject], theirs: list[JsonObject]) -> JsonObject:
    known = set(map(digest_of, theirs))
    return next((item for item in ours if digest_of(item) not in known), ours[0] if ours else {})


def _indented(value: object, indent: str = "") -> str:
    """JSON for review in a diff: numbers stay exact, and only ASCII is used, so that no character can hide."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = (f"{inner}{json.dumps(key)}: {_indented(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(inner + _indented(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value) if isinstance(value, str) else jsonvalue.encode(value).decode()
