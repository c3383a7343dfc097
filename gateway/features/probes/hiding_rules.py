"""Whether a state could hide a write: its list is a full page, or it is already as a success would leave it."""

import re
from collections.abc import Iterator, Sequence

from gateway.config.fields import ArgumentPath
from gateway.core.identity import digest
from gateway.features.probes.state_rules import ANY_ID, TIME, Change, Mentions, leaves, texts_in
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object

HAS_MORE = re.compile(r"has_?(more|next(_?page)?)|(is_?)?truncated|next(_?page)?(_?(cursor|token))?", re.IGNORECASE)
# docs/checks.md repeats this list.
_USUAL_PAGES = frozenset((10, 20, 25, 30, 50, 100, 200, 250, 500, 1000))
_HEADING = re.compile(r"\W*|#.*|.*:\s*")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_FILLED = "(any value)"
_MOST_ARGUMENTS = 50
_MOST_ROWS = 1000


def values_at(value: Json, path: Sequence[str], arguments: JsonObject) -> Iterator[Json]:
    """What a field holds. Among several records, in those that are most like the write's arguments."""
    if not path:
        yield value
        return
    if isinstance(value, list):
        records, rest = [(row, row) for row in value[:_MOST_ROWS]], path
    else:
        records, rest = [it for it in as_object(value).items() if path[0] in (ANY_ID, it[0])], path[1:]
    given = list(texts_in(arguments))[:_MOST_ARGUMENTS]
    likeness = [sum(map(Mentions(name).__contains__, given)) for name, _ in records]
    most = max(likeness, default=0)
    for (_, record), alike in zip(records, likeness, strict=True):
        yield from values_at(record, rest, arguments) if alike == most else ()


def lists_in(value: Json, path: ArgumentPath = ()) -> Iterator[tuple[ArgumentPath, list[Json]]]:
    """The lists that are not inside another."""
    if isinstance(value, list):
        yield path, value
    for name, item in as_object(value).items():
        yield from lists_in(item, (*path, name))


def may_be_full(rows: list[Json], state: JsonObject) -> bool:
    """Many listings cut their answer short without saying so, and then its length is the only sign."""
    length = sum(not (isinstance(row, str) and _HEADING.fullmatch(row)) for row in rows)
    return length in _USUAL_PAGES or _has_more(state)


def _has_more(state: JsonObject) -> bool:
    return any(
        _has_more(value) if isinstance(value, dict) else HAS_MORE.fullmatch(name) and value
        for name, value in state.items()
    )


def value_left(change: Change, arguments: JsonObject) -> str | None:
    """A digest of the value that a write set. None if it added or counted something, as the next one would again."""
    before, after = change.before, change.after
    if isinstance(before, list) and isinstance(after, list):
        # One line of a text has become another.
        if not len(before) == len(after) == 1:
            return None
        before, after = before[0], after[0]
    old, new = (re.findall(r"\d+", _DATE.sub("", _in_general(it, arguments))) for it in (before, after))
    if old == new:
        return _digest(after, arguments)
    # An id that the server makes, such as a refund's, may be filled in only the first time.
    return _FILLED if before is None and isinstance(after, str) else None


def holds(value: Json, left: str, arguments: JsonObject) -> bool:
    """Whether the value, or one of its lines, is what `value_left` gave a digest of."""
    if left == _FILLED:
        return value is not None
    lines = value[:_MOST_ROWS] if isinstance(value, list) else []
    return any(_digest(it, arguments) == left for it in (value, *lines))


def _digest(value: Json, arguments: JsonObject) -> str:
    return digest(_in_general(value, arguments)).hex()[:16]


def _in_general(value: Json, arguments: JsonObject) -> str:
    """The value as any such write would leave it: with no times, and with the names of arguments for their values."""
    text = TIME.sub("", jsonvalue.encode(value).decode()).casefold()
    named = [(name, it) for name, it in leaves(arguments) if isinstance(it, str) or name.casefold().endswith("id")]
    for name, given in sorted(named[:_MOST_ARGUMENTS], key=lambda it: -len(str(it[1]))):
        if (spelled := str(given).casefold()) in text:
            text = f"<{name}>".join(re.split(rf"(?<!\w){re.escape(spelled)}(?!\w)", text))
    return text
