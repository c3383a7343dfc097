"""How values are written on a page. Text from agents and servers stays text, with invisible characters shown."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
from markupsafe import Markup, escape

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json
from gateway.text import revealed
from gateway.times import DAY, HOUR, MINUTE, SECOND

_THOUSANDS = ((10**9, "B"), (10**6, "M"), (1000, "k"))
_UNITS = ((DAY, "d"), (HOUR, "h"), (MINUTE, "min"), (SECOND, "s"))
_MOST_SHOWN = 1024 * 1024


def printed(value: object) -> object:
    """Every expression in a template passes through here, and is escaped afterwards."""
    if isinstance(value, Markup | int):
        return value
    return "" if value is None else revealed(str(value))


def prose(value: object) -> Markup:
    """For text between tags. Line breaks stay, and what would be invisible stands out."""
    return Markup(revealed(str(escape(value)), '<mark class="unseen">⟨U+{:04X}⟩</mark>', kept="\n"))


def as_json(value: Json, longest: int | None = None) -> Markup:
    """Indented JSON with exact numbers. An approver must see all of it, so it is cut only at `longest` or 1 MiB."""
    spelled = jsonvalue.start_of(value, _MOST_SHOWN + 1)
    if len(spelled) > _MOST_SHOWN:
        rest = Markup(
            "<strong> … This is only its start. It is too large for a page: read it all from the API.</strong>"
        )
        return prose(spelled[: longest or _MOST_SHOWN].decode(errors="ignore")) + rest
    try:
        text = msgspec.json.format(spelled, indent=2).decode()
    except (msgspec.DecodeError, RecursionError):
        text = spelled.decode()
    if longest is None or len(text) <= longest:
        return prose(text)
    return prose(text[:longest]) + Markup('<span class="quiet"> … and {:,} more characters</span>').format(
        len(text) - longest
    )


def in_a_line(value: Json) -> Markup:
    return as_json(value) if jsonvalue.is_heavy(value) else prose(jsonvalue.encode(value).decode())


def with_code(text: str) -> Markup:
    """Shows text in backticks as code, which is how the gateway's messages mark commands and conditions."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return prose(text)
    return Markup().join(
        Markup("<code>{}</code>").format(prose(part)) if n % 2 else prose(part) for n, part in enumerate(parts)
    )


def _moment(value: int | str) -> int:
    """A time in milliseconds. The API's views give times as text."""
    return value if isinstance(value, int) else round(datetime.fromisoformat(value).timestamp() * SECOND)


def clock(value: int | str, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return datetime.fromtimestamp(_moment(value) // SECOND, UTC).strftime(form)


def to_the_minute(text: str) -> str:
    """Shortens the deadline at the end of a checkpoint's duplicate key."""
    return re.sub(r"(?<=^its arguments, until )\S+Z$", lambda found: clock(found[0], "%b %d, %H:%M UTC"), text)


def duration(length: int) -> str:
    """A length of time in its largest unit, rounded down."""
    return next((f"{length // size} {unit}" for size, unit in _UNITS if length >= size), f"{length} ms")


def ago(value: int | str, now: int) -> str:
    passed = now - _moment(value)
    if passed <= -SECOND:
        return f"in {duration(-passed)}"
    return f"{duration(passed)} ago" if passed >= MINUTE else "just now"


def commas(value: Any) -> str:
    return f"{Decimal(str(value)):,f}"


def brief(value: float) -> str:
    size, mark = next((unit for unit in _THOUSANDS if value >= unit[0]), (1, ""))
    return f"{value / size:f}".rstrip("0").removesuffix(".") + mark


def dollars(value: Any) -> str:
    amount = Decimal(str(value))
    return f"${amount:,.4f}" if 0 < abs(amount) < Decimal("0.1") else f"${amount:,.2f}"


def words(name: str) -> str:
    """A name of the gateway's own, such as `not_applied`, as the start of a sentence."""
    return name[:1].upper() + name[1:].replace("_", " ")


def sentence(text: object) -> str:
    """Capitalises the text and ends it with a full stop. An id at the start keeps its case."""
    said = str(text)
    return (said[:1].upper() + said[1:] if said.partition(" ")[0].rstrip(":,").isalpha() else said).removesuffix(
        "."
    ) + "."


_OF_TEXT = (prose, as_json, in_a_line, with_code, words, sentence)
_OF_FIGURES = (clock, to_the_minute, duration, ago, commas, brief, dollars)
FILTERS: dict[str, Callable[..., object]] = {function.__name__: function for function in (*_OF_TEXT, *_OF_FIGURES)}
