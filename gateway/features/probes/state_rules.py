"""Reads a probe's answer as a state that can be compared, and finds what changed between two states."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from gateway.config.fields import ArgumentPath
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Json, JsonObject, Number, as_object

EXISTS = "(exists)"
"""The field that changes when a record appears or goes. A record that is not found has the state None."""
WHOLE = "result"
"""The field that holds an answer which is not an object."""
ANY_ID = "*"

_DEEPEST = 50
_LONGEST_ERROR = 500
_NOT_FOUND = re.compile(
    r"not[ _-]?found|no such|(does not|doesn't) exist|(could not|couldn't|cannot|unable to) find|\bENOENT\b", re.I
)
# These are not about the record, even where they say "not found".
_TROUBLE = re.compile(
    r"\b(session|method|tool|route|endpoint|host|upstream|backend|module|command|token|credentials?)\b[^.]{0,40}"
    r"(not[ _-]?found|exist)|(no such|find( the| a)?) (session|method|tool|route|host|module|table|column)\b"
    r"|ENOTFOUND|<html|timed out|timeout|unavailable|rate.?limit|too many requests|unauthori[sz]ed|forbidden"
    r"|permission|internal (server )?error|bad gateway|try again",
    re.I,
)
_SDK_PREFIX = re.compile(r"\AError (executing|calling) tool \S+: ")
_STARTS_AS_ERROR = re.compile(r"\s*(error|failed|failure|exception)\b", re.I)
_ABOUT_A_REQUEST = re.compile(
    r"status|(status|error|http)?_?(code|type|message)|msg|details?|errors?|reason|title|request_?id|retry_?after"
    r"|timestamp|path",
    re.I,
)
_FAILED_STATUS = re.compile(r"error|fail(ed|ure)?|[45]\d\d", re.I)
TIME = re.compile(
    r"(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?|\b1[5-9]\d{8}(\d{3}){0,3}(\.\d+)?\b"
)
STATUS_FIELD = re.compile(r".*(status|state|stage|phase)", re.I)
_ID_KEY = re.compile(r"(.*[_-])?(id|uuid|sku)|.*[a-z]I[Dd]")
_PLAIN_KEY = re.compile(rf"[A-Za-z_][A-Za-z_ -]{{0,60}}|[A-Za-z_]{{3,60}}[A-Za-z]\d|{re.escape(EXISTS)}")


def says_not_found(text: str) -> bool:
    """Whether an error says that the record is not there, and not that it could not be looked for."""
    text = _SDK_PREFIX.sub("", text)
    return len(text) <= _LONGEST_ERROR and bool(_NOT_FOUND.search(text)) and not _TROUBLE.search(text)


def error_in(state: Json) -> str | None:
    """The text of an error that a read gave as an ordinary result."""
    state = unwrapped(state)
    if isinstance(state, str):
        is_short = len(state) <= _LONGEST_ERROR and "\n" not in state.strip()
        # A bare "not found" stays a state like any other text, since it may be a record's title.
        return state if (is_short and _TROUBLE.search(state)) or _STARTS_AS_ERROR.match(state) else None
    fields = as_object(state)
    failed = fields.get("ok") is False or fields.get("success") is False or (fields.get("error") and len(fields) <= 3)
    return jsonvalue.encode(fields).decode() if failed or _reports_failure(fields) else None


def _reports_failure(fields: JsonObject) -> bool:
    """For an answer with no data in it, such as `{"status": "error", "message": "..."}`."""
    given = {name.casefold(): value for name, value in fields.items() if value}
    if not all(map(_ABOUT_A_REQUEST.fullmatch, given)):
        return False
    statuses = (str(value) for name, value in given.items() if name.endswith(("status", "code")))
    worded = any(_TROUBLE.search(text[:_LONGEST_ERROR]) for text in texts_in(given))
    return worded or not given.keys().isdisjoint(("error", "errors")) or any(map(_FAILED_STATUS.fullmatch, statuses))


def is_comparable(state: Json) -> bool:
    """Whether walking the state is quick, and needs no deep recursion."""
    if jsonvalue.is_heavy(state) or jsonvalue.is_heavy(state := unwrapped(state)):
        return False
    level = [state]
    for _ in range(_DEEPEST):
        inner = (it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list))
        level = [item for items in inner for item in items]
    return not level


def unwrapped(state: Json) -> Json:
    """The SDKs wrap what is not an object in `{"result": ...}`, and that may be JSON in a text."""
    if isinstance(state, dict) and state.keys() == {WHOLE}:
        state = state[WHOLE]
    if isinstance(state, str) and state.lstrip()[:1] in ("{", "["):
        with contextlib.suppress(BadJson):
            return jsonvalue.decode(state.encode(errors="replace"))
    return state


def is_ignored(path: Sequence[str], ignore: Iterable[ArgumentPath]) -> bool:
    """An ignored field is matched at any depth, and takes with it all that it holds."""
    return any(
        all(part in (ANY_ID, name) for part, name in zip(field, path[start:], strict=False))
        for field in ignore
        for start in range(len(path) - len(field) + 1)
    )


def _without(value: Json, ignore: Sequence[ArgumentPath], path: ArgumentPath = ()) -> Json:
    if isinstance(value, list):
        return [_without(item, ignore, path) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (name for name in value if not is_ignored((*path, name), ignore))
    return {name: _without(value[name], ignore, (*path, name)) for name in kept}


def as_fields(state: Json, ignore: Sequence[ArgumentPath] = ()) -> JsonObject:
    """Any state as an object. A text is a list of its lines."""
    state = unwrapped(state)
    state = state.splitlines() if isinstance(state, str) else state
    fields = state if isinstance(state, dict) else {WHOLE: state}
    return as_object(_without(fields, ignore)) if ignore else fields


@dataclass(frozen=True, slots=True)
class Change:
    path: ArgumentPath
    """The items of a list add nothing to a path."""
    before: Json
    after: Json
    """Of a list, `before` has only the items that went, and `after` only those that came."""
    record: Json = None
    """The list's item that it is in, as that was before."""

    def field(self, arguments: JsonObject) -> str:
        """The path, without the ids that differ from one write to the next."""
        given = set(texts_in(arguments))
        return ".".join(it if is_name(it) and it.casefold() not in given else ANY_ID for it in self.path)

    @property
    def growth(self) -> str | None:
        """By how much a list or a number went up or down."""
        if isinstance(self.before, list) and isinstance(self.after, list):
            return str(abs(len(self.after) - len(self.before)) or len(self.after))
        if _is_number(self.before) and _is_number(self.after):
            with contextlib.suppress(ArithmeticError):
                return f"{abs(Decimal(str(self.after)) - Decimal(str(self.before))).normalize():f}"[:40]
        return None

    def is_only_time(self, arguments: JsonObject) -> bool:
        """Whether nothing moved but a clock. A time that the write itself gave is no clock."""
        before, after = (jsonvalue.encode(value).decode() for value in (self.before, self.after))
        if TIME.sub("", before) != TIME.sub("", after):
            return False
        return not any(found[0] in after for found in TIME.finditer(jsonvalue.encode(arguments).decode()))


def is_name(key: str) -> bool:
    """Whether a key names a field, and is not a record's id."""
    return _PLAIN_KEY.fullmatch(key) is not None


def _is_number(value: Json) -> bool:
    return isinstance(value, int | Number) and not isinstance(value, bool) and len(str(value)) <= 40


def changes_between(before: Json, after: Json, ignore: Sequence[ArgumentPath] = ()) -> list[Change]:
    if (before is None) != (after is None):
        return [Change((EXISTS,), before, after)]
    if isinstance(before, list) != isinstance(after, list):
        # A listing with a text block for each record cannot be told from a lone record while it has just one.
        before, after = ([it] if isinstance(it, dict) else it for it in (before, after))
    return list(_changes((), as_fields(before, ignore), as_fields(after, ignore), None))


def _changes(path: ArgumentPath, before: Json, after: Json, record: Json) -> Iterator[Change]:
    if jsonvalue.same(before, after):
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for name in sorted(before.keys() | after.keys()):
            if name in before and name in after:
                yield from _changes((*path, name), before[name], after[name], record)
            else:
                yield Change((*path, name), before.get(name), after.get(name), record)
    elif not (isinstance(before, list) and isinstance(after, list)):
        yield Change(path, before, after, record)
    elif len(before) == len(after) and all(map(_is_same_record, before, after)):
        for old, new in zip(before, after, strict=True):
            yield from _changes(path, old, new, old)
    else:
        yield Change(path, _not_in(before, after), _not_in(after, before), record)


def added_record(changes: Iterable[tuple[Json, Json]]) -> JsonObject | None:
    """The record that a list gained, if the state gained just one. Each change is what went, and what came."""
    came = [item for _, items in changes if isinstance(items, list) for item in items if isinstance(item, dict)]
    return came[0] if len(came) == 1 else None


def _ids_of(item: JsonObject) -> tuple[Json, ...]:
    return tuple(value for name, value in item.items() if _ID_KEY.fullmatch(name))


def _is_same_record(one: Json, other: Json) -> bool:
    return isinstance(one, dict) and isinstance(other, dict) and jsonvalue.same([*_ids_of(one)], [*_ids_of(other)])


def _not_in(items: list[Json], others: list[Json]) -> list[Json]:
    unmatched, extra = Counter(map(jsonvalue.canonical, others)), []
    for item in items:
        unmatched[spelling := jsonvalue.canonical(item)] -= 1
        if unmatched[spelling] < 0:
            extra.append(item)
    return extra


def leaves(value: Json, name: str = "") -> Iterator[tuple[str, Json]]:
    """Each text and number in the value, with the name of the field that holds it."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from leaves(item, inner)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, name)
    elif value not in (None, "") and not isinstance(value, bool):
        yield name, value


def texts_in(value: Json) -> Iterator[str]:
    """Servers take 7 and "7" for the same id, and many ignore letter case."""
    return (str(leaf).casefold() for _, leaf in leaves(value))


class Mentions:
    """Says whether a text stands in a value as a whole word: in a field, in a field's name, or in a longer text."""

    def __init__(self, value: Json) -> None:
        self._text = "\n".join([*texts_in(value), *_names_in(value)])

    def __contains__(self, text: str) -> bool:
        return text in self._text and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", self._text) is not None


def _names_in(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (name.casefold() for name in value)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _names_in(item)
