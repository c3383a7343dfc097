"""Reads and writes JSON of ordinary size in one go, keeping every number exact. Other packages use `jsonvalue`."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

Json = Any
JsonObject = dict[str, Any]

_PLAIN_DIGITS = 40
_NUMBER = re.compile(r"(-?)([0-9]+)(?:\.([0-9]+))?(?:[eE]([-+]?[0-9]{1,30}))?")


class BadJson(ValueError):
    """The bytes are not JSON that every reader would understand in the same way."""


class HoldsLargeValue(Exception):
    """The value cannot be written in one go, because part of it is kept as text."""


class KeptAsText:
    """The base of the values in `large`."""


class Number:
    """A number kept as it was written, because a float would round it.

    It is no dataclass, since msgspec would encode that as an object without asking `enc_hook`.
    """

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def canonical(self) -> str:
        """One spelling for each value: `1.0`, `1e0` and `1` all give `1`."""
        whole, _, fraction = self.text.partition(".")
        if fraction.isdigit() and fraction[-1] != "0":
            # The usual decimal, at a third of the cost.
            if whole[0] == "-":
                return f"-{(whole[1:] + fraction).lstrip('0')}e-{len(fraction)}"
            return f"{(whole + fraction).lstrip('0')}e-{len(fraction)}"
        found = _NUMBER.fullmatch(self.text)
        if found is None:
            return self.text
        sign, whole, fraction, exponent = found.groups("")
        digits = (whole + fraction).lstrip("0")
        significant = digits.rstrip("0")
        if not significant:
            return "0"
        power = int(exponent or 0) - len(fraction) + len(digits) - len(significant)
        if 0 <= power <= _PLAIN_DIGITS - len(significant):
            return sign + significant + "0" * power
        return f"{sign}{significant}e{power}"


def _integer(text: str) -> int | Number:
    return int(text) if len(text) <= _PLAIN_DIGITS and text != "-0" else Number(text)


def _without_duplicates(pairs: list[tuple[str, Json]]) -> JsonObject:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadJson(f"the key {json.dumps(key[:80])} appears twice in one object")
            seen.add(key)
    return value


def _no_constant(text: str) -> Json:
    raise BadJson(f"{text} is not a JSON value")


def _unwritable(value: object) -> Exception:
    return HoldsLargeValue() if isinstance(value, KeptAsText) else TypeError(f"{type(value).__name__} is not JSON")


def _exact_number(number: object) -> msgspec.Raw:
    if not isinstance(number, Number):
        raise _unwritable(number)
    return msgspec.Raw(number.text)


def _canonical_number(number: object) -> msgspec.Raw:
    if not isinstance(number, Number):
        raise _unwritable(number)
    return msgspec.Raw(number.canonical())


_STRICT = json.JSONDecoder(
    parse_int=_integer, parse_float=Number, parse_constant=_no_constant, object_pairs_hook=_without_duplicates
)
_LENIENT = json.JSONDecoder(parse_int=_integer, parse_float=Number, parse_constant=Number)
_EXACT = msgspec.json.Encoder(enc_hook=_exact_number)
_CANONICAL = msgspec.json.Encoder(enc_hook=_canonical_number, order="sorted")


def decode(data: bytes, *, lenient: bool = False) -> Json:
    """Raises BadJson. `lenient` takes what servers send in practice: duplicate keys, NaN and broken UTF-8."""
    try:
        text = data.decode("utf-8-sig", "replace") if lenient else data.decode()
        decoder = _LENIENT if lenient else _STRICT
        # Looking for padding costs a third of reading a small message.
        value, end = decoder.raw_decode(text) if text.startswith("{") else (None, -1)
        return value if end >= 0 and not text[end:].strip(" \t\n\r") else decoder.decode(text)
    except UnicodeDecodeError as error:
        raise BadJson(f"byte {error.start} is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise BadJson(f"{error.msg} at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise BadJson("it is nested too deeply") from None


def encode(value: Json) -> bytes:
    try:
        return _EXACT.encode(value)
    except UnicodeEncodeError:
        return "".join(_escaped(value)).encode()


def _escaped(value: Json) -> Iterator[str]:
    """The slow way, for a lone surrogate. Servers that cut strings by UTF-16 length do send them."""
    if isinstance(value, KeptAsText):
        raise HoldsLargeValue
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{json.dumps(key)}:"
            yield from _escaped(item)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from _escaped(item)
        yield "]"
    else:
        yield value.text if isinstance(value, Number) else json.dumps(value)


def canonical(value: Json) -> bytes:
    """Equal values give equal bytes. Stored identities depend on this spelling, so it never changes."""
    return _CANONICAL.encode(value)


def has_lone_surrogate(value: Json) -> bool:
    try:
        _EXACT.encode(value)
    except UnicodeEncodeError:
        return True
    return False


def depth(value: Json) -> int:
    levels = 0
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        levels += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return levels
