"""Checks and respells a batch of JSON as text, with library calls that each cover all of its values.

A Python call for each of four million numbers takes many seconds. `jsonvalue` defines what is valid and what is
canonical. The functions here give the same answers, or else give none and leave the batch to `jsonvalue`.
"""

import functools
import itertools
import re

import msgspec

from gateway.protocol.jsonvalue import PLAIN_DIGITS, JsonObject, Number

_SYNTAX = msgspec.json.Decoder(msgspec.Raw)
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_IGNORING_FLOATS = msgspec.json.Decoder(float_hook=len)
# JSON holds no bare NUL, so that byte can mark where each float starts and ends.
_MARKING_FLOATS = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(f"\0{text}\0"))
_SORTING = msgspec.json.Encoder(order="sorted")

_SHAPE = bytes.maketrans(b"123456789E[]{}:", b"000000000e,,,,,")
_LONG_DIGITS = b"0" * (PLAIN_DIGITS + 1)
_LONG_EXPONENT = b"e" + b"0" * 31
_LONGEST_FRACTION = 1000
_SHORT_FRACTION = 4
_ONLY_MARKS = bytes(range(_SHORT_FRACTION + 1)).ljust(256, b"\0")

_FRACTION = re.compile(r"\.([0-9]++)")
_POWER_OF_FRACTION = ["", *(f"e-{digits}" for digits in range(1, _LONGEST_FRACTION))]
_EXPONENTS = re.compile(r"(e[-+0-9][-+0-9e]*+)")
_LEADING_ZEROS = re.compile(r"0(?<![0-9]0)0*(?=[0-9])")
_UNUSUAL = re.compile(rf"([1-9](?<![0-9].)[0-9]*+(?:(?<=0)e-?[0-9]++|(?<=[0-9]{{{PLAIN_DIGITS + 1}}})(?!e)))")
"""A number that has a zero before its exponent, or no exponent and too many digits to go without."""
_ZERO_WITH_EXPONENT = re.compile(r"0e(?<![0-9]0e)-?[0-9]++")


def is_strict(text: bytes) -> bool:
    """True only if `jsonvalue.decode` takes the array or object as it is."""
    try:
        if b'"' not in text:
            return bool(_SYNTAX.decode(text))
        return _kept_every_key(text, msgspec.json.encode(_IGNORING_FLOATS.decode(text)))
    except (msgspec.DecodeError, UnicodeError):
        return False


def canonical(text: bytes) -> bytes | None:
    """The canonical spelling of an array or object that is strict and has no lone surrogate, or None."""
    if b'"' not in text:
        spelled = _canonical_numbers(text.translate(None, b" \t\n\r").decode()) if is_strict(text) else None
        return None if spelled is None else spelled.encode()
    try:
        marked = _SORTING.encode(_MARKING_FLOATS.decode(text))
    except (msgspec.DecodeError, UnicodeError):
        return None
    pieces = marked.split(b"\0")
    if not _kept_every_key(text, marked) or b"," + _LONG_DIGITS in _shape(marked):
        return None
    if floats := pieces[1::2]:
        if (spelled := _canonical_numbers(b",".join(floats).decode())) is None:
            return None
        pieces[1::2] = spelled.encode().split(b",")
    return b"".join(pieces)


def count_items(array: bytes) -> int:
    """For a strict array that is not empty."""
    is_flat = not (b'"' in array or b"{" in array or array.find(b"[", 1) > 0)
    return array.count(b",") + 1 if is_flat else len(_ITEMS.decode(array))


def members(text: bytes) -> JsonObject:
    """The members of a strict object. Their values stay text, which `jsonvalue` encodes as it is."""
    return _MEMBERS.decode(text)


def on_one_line(text: bytes) -> bytes:
    """A strict text with no line break, which would end the message on its way to a stdio server."""
    return msgspec.json.format(text, indent=-1) if b"\n" in text or b"\r" in text else text


def _kept_every_key(text: bytes, encoded_again: bytes) -> bool:
    """msgspec drops a repeated key in silence, and a colon goes with it. An escaped colon could make up for that."""
    return text.count(b":") == encoded_again.count(b":") and b"\\u003a" not in text and b"\\u003A" not in text


def _shape(text: bytes) -> bytes:
    """Each digit becomes 0, each E becomes e, and whatever can stand around a number becomes a comma. Signs go."""
    return text.translate(_SHAPE, b"+-")


def _canonical_numbers(text: str) -> str | None:
    """Respells each number in a text that has no strings and no spaces.

    Each step keeps each number's value. The comments follow `0.0250E+1`.
    """
    shape = _shape(text.encode())
    has_exponents, has_long_numbers = b"e" in shape and b"e0" in shape, _LONG_DIGITS in shape
    if (has_exponents and _LONG_EXPONENT in shape) or (has_long_numbers and b"0" * _LONGEST_FRACTION in shape):
        return None
    has_signs = "-" in text
    if "." in text:
        is_short = b"." + b"0" * (_SHORT_FRACTION + 1) not in shape
        text = _without_short_fractions(text) if is_short else _without_fractions(text)  # 0025e-3E+1
    if has_exponents:
        pieces = _EXPONENTS.split(text.lower())
        pieces[1::2] = map(_one_exponent, pieces[1::2])
        text = "".join(pieces)  # 0025e-2
    if has_exponents or b"." in shape:
        text = _LEADING_ZEROS.sub("", text)  # 25e-2
    if (has_exponents or has_long_numbers) and ("0e" in text or _LONG_DIGITS + b"," in _shape(text.encode() + b",")):
        pieces = _UNUSUAL.split(_ZERO_WITH_EXPONENT.sub("0", text))
        pieces[1::2] = [Number(number).canonical() for number in pieces[1::2]]
        text = "".join(pieces)
    return text.replace("-0", "0") if has_signs else text


def _without_fractions(text: str) -> str:
    """Gives each fraction an exponent in place of its point and its trailing zeros."""
    pieces = _FRACTION.split(text)
    fractions = map(str.rstrip, pieces[1::2], itertools.repeat("0"))
    pieces[1::2] = [digits + _POWER_OF_FRACTION[len(digits)] for digits in fractions]
    return "".join(pieces)


def _without_short_fractions(text: str) -> str:
    """The same with a pass for each length and no object for each number, since short numbers come in millions.

    The comments follow `1.250,3.0`, where <3> is the byte 3.
    """
    lengths, marks = range(_SHORT_FRACTION, 0, -1), text.encode().translate(_SHAPE)
    # Each fraction's last digit is marked with the fraction's length, and the marks are woven into the text.
    for length in lengths:
        if b"." in marks:
            marks = marks.replace(b"." + b"0" * length, bytes(length) + bytes([length]))
    woven = bytearray(2 * len(text))
    woven[::2], woven[1::2] = text.encode(), marks.translate(_ONLY_MARKS)
    text = woven.translate(None, b"\0.").decode()  # 1250<3>,30<1>
    # A zero before a mark goes, and the mark counts down: 125<2>,3. Any other mark becomes an exponent: 125e-2,3.
    for length in lengths:
        if (mark := chr(length)) in text:
            text = text.replace(f"0{mark}", chr(length - 1).strip("\0")).replace(mark, f"e-{length}")
    return text


@functools.lru_cache(4096)
def _one_exponent(exponents: str) -> str:
    power = sum(map(int, exponents.split("e")[1:]))
    return "0" * power if 0 <= power <= PLAIN_DIGITS else f"e{power}"
