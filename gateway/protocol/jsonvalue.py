"""Reads and writes JSON with every number kept exact, and makes the canonical spelling that identities come from.

Any value may contain the read-only dicts and lists of `large`. Change a value with `|`, `+` or `without`:
unpacking it with `**` or `*` would decode all of a large one.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

Json = Any
JsonObject = dict[str, Any]

_ALWAYS_QUICK_BYTES = 32 * 1024
_MOST_QUICK_BYTES = 2 * 1024 * 1024
_MOST_QUICK_VALUES = 16_000
PLAIN_DIGITS = 40
_SHORT_BYTES = 4096
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * PLAIN_DIGITS
_WHITESPACE = b" \t\n\r"
_CONTAINERS = (dict, list)
_NUMBER = re.compile(r"(-?)([0-9]+)(?:\.([0-9]+))?(?:[eE]([-+]?[0-9]{1,30}))?")


class BadJson(ValueError):
    """The bytes are not JSON that every reader would understand in the same way."""


class TooDeep(BadJson):
    """The nesting is deeper than the reader's limit."""


class LoneSurrogate(BadJson):
    def __init__(self) -> None:
        super().__init__("a string holds a lone surrogate, which is not a Unicode character")


class _HoldsLargeValue(Exception):
    """An encoder met a KeptAsText, so the value has to be written in pieces."""


class Number:
    """A number kept as it was written, because a float would round it.

    This is not a dataclass, because msgspec would encode one as an object without asking `enc_hook`.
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
            # A fast path for the usual decimal.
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
        if 0 <= power <= PLAIN_DIGITS - len(significant):
            return sign + significant + "0" * power
        return f"{sign}{significant}e{power}"


class KeptAsText:
    """The base class of the values in `large`, which lets this module use them without importing that one."""

    parts: list[Any]
    digest: bytes | None = None
    is_digest_canonical = False
    """If true, `digest` is the SHA-256 of the canonical spelling. Otherwise only equal texts have equal digests."""

    def pieces(self, *, canonical: bool = False, digests: bool = False) -> Iterator[bytes]:
        raise NotImplementedError

    # Only objects have these three.
    def without(self, keys: Iterable[str]) -> JsonObject:
        raise NotImplementedError

    def keys_like(self, names: tuple[str, ...]) -> Iterator[str]:
        raise NotImplementedError

    def starting_with(self, prefix: str) -> JsonObject:
        raise NotImplementedError


class JsonDocument(bytes):
    """A large JSON text together with its value, so that no later step has to parse the text again."""

    value: Json
    stored_ahead: tuple[str, bytes] | None = None
    """Set once the ledger has stored the segments: the operation's id, and the row that refers to them."""


def document(text: bytes | bytearray, value: Json) -> JsonDocument:
    made = JsonDocument(text)
    made.value = value
    return made


def _integer(text: str) -> int | Number:
    return int(text) if len(text) <= PLAIN_DIGITS and text != "-0" else Number(text)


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


def _as_number(value: object) -> Number:
    if isinstance(value, Number):
        return value
    raise _HoldsLargeValue if isinstance(value, KeptAsText) else TypeError(f"{type(value).__name__} is not JSON")


_STRICT = json.JSONDecoder(
    parse_int=_integer, parse_float=Number, parse_constant=_no_constant, object_pairs_hook=_without_duplicates
)
_LENIENT = json.JSONDecoder(parse_int=_integer, parse_float=Number, parse_constant=Number)
_UNCHECKED = msgspec.json.Decoder(float_hook=Number)
_EXACT = msgspec.json.Encoder(enc_hook=lambda value: msgspec.Raw(_as_number(value).text))
_CANONICAL = msgspec.json.Encoder(enc_hook=lambda value: msgspec.Raw(_as_number(value).canonical()), order="sorted")


def decode(data: bytes, *, lenient: bool = False) -> Json:
    """Raises BadJson. `lenient` takes what servers send in practice: duplicate keys, NaN and broken UTF-8."""
    if isinstance(data, JsonDocument):
        return data.value
    if len(data) <= _SHORT_BYTES and (value := _decode_if_lossless(data)) is not None:
        return value
    try:
        text = data.decode("utf-8-sig", "replace") if lenient else data.decode()
        return (_LENIENT if lenient else _STRICT).decode(text)
    except UnicodeDecodeError as error:
        raise BadJson(f"byte {error.start} is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise BadJson(f"{error.msg} at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise BadJson("it is nested too deeply") from None


def _decode_if_lossless(data: bytes) -> Json:
    """The value by msgspec, which is faster than `json` with hooks. None if the two might read the text differently.

    msgspec drops a duplicate key and the sign of -0. Either would be missing when the value is written again.
    """
    try:
        value = _UNCHECKED.decode(data)
        again = _EXACT.encode(value)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    shape = data.translate(_DIGITS_AS_ZEROS, _WHITESPACE)
    is_whole = again == data or again.translate(_DIGITS_AS_ZEROS, _WHITESPACE) == shape
    return value if is_whole and shape.find(_LONG_NUMBER) < 0 else None


def pieces(value: Json, *, canonical: bool = False, digests: bool = False) -> Iterable[bytes]:
    """The value's JSON, in pieces so that a large value is never copied. A small value gives a list of one.

    With `digests`, each large value in it is replaced by its digest.
    """
    if isinstance(value, KeptAsText):
        return value.pieces(canonical=canonical, digests=digests)
    try:
        return [_CANONICAL.encode(value) if canonical else _encode_exactly(value)]
    except _HoldsLargeValue:
        return _container_pieces(value, canonical=canonical, digests=digests)


def _container_pieces(value: Json, *, canonical: bool, digests: bool) -> Iterator[bytes]:
    """`pieces` for an ordinary dict or list, one member or item at a time."""
    is_object = isinstance(value, dict)
    yield b"{" if is_object else b"["
    for index, item in enumerate(sorted(value) if is_object and canonical else value):
        if index:
            yield b","
        if is_object:
            yield encode(item) + b":"
        yield from pieces(value[item] if is_object else item, canonical=canonical, digests=digests)
    yield b"}" if is_object else b"]"


def encode(value: Json) -> bytes:
    """A value with large parts gives a Document."""
    try:
        return _EXACT.encode(value)
    except (_HoldsLargeValue, UnicodeEncodeError):
        found = pieces(value)
        return found[0] if isinstance(found, list) else document(b"".join(found), value)


def _encode_exactly(value: Json) -> bytes:
    try:
        return _EXACT.encode(value)
    except UnicodeEncodeError:
        return "".join(_escaped(value)).encode()


def _escaped(value: Json) -> Iterator[str]:
    """A slow encoder that can write a lone surrogate. Servers that cut strings by UTF-16 length send those."""
    if isinstance(value, KeptAsText):
        raise _HoldsLargeValue
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{json.dumps(key)}:"
            yield from _escaped(item)
        yield "}"
    elif isinstance(value, list | tuple):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from _escaped(item)
        yield "]"
    else:
        yield value.text if isinstance(value, Number) else json.dumps(value)


def texts(value: Json) -> list[bytes]:
    """The pieces of the value's JSON, to be sent one by one."""
    return list(pieces(value))


def canonical(value: Json) -> bytes:
    """Equal values give equal bytes. Stored identities depend on this spelling, so it never changes."""
    return b"".join(pieces(value, canonical=True))


def sha256(value: Json) -> bytes:
    """The digest of the canonical spelling."""
    return digest_of(pieces(value, canonical=True))


def digest_of(texts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text)
    return digest.digest()


def summary(value: Json) -> bytes:
    """The canonical spelling with digests in place of large values, for comparisons that can afford to miss a match."""
    try:
        return b"".join(pieces(value, canonical=True, digests=True))
    except UnicodeEncodeError:  # A lone surrogate has no canonical spelling.
        return b"".join(pieces(value, digests=True))


def start_of(value: Json, size: int) -> bytes:
    """The first `size` bytes of the value's JSON."""
    start = bytearray()
    for text in pieces(value):
        start += text[: size - len(start)]
        if len(start) >= size:
            break
    return bytes(start)


def editable(value: Json) -> Json:
    """A deep copy, made of ordinary dicts and lists."""
    return decode(b"".join(pieces(value)), lenient=True)


def has_lone_surrogate(value: Json) -> bool:
    try:
        canonical(value)
    except UnicodeEncodeError:
        return True
    return False


def depth(value: Json) -> int:
    levels = 0
    level = [value] if isinstance(value, _CONTAINERS) else []
    while level:
        levels += 1
        children = chain.from_iterable([item.values() if isinstance(item, dict) else item for item in level])
        level = [child for child in children if isinstance(child, _CONTAINERS)]
    return levels


def same(one: Json, other: Json) -> bool:
    """Whether two values are equal, however they are spelled. Python's own `==` takes 1 for true."""
    if not (isinstance(one, KeptAsText) or isinstance(other, KeptAsText)):
        return canonical(one) == canonical(other)
    shapes = [(isinstance(side, dict), len(side)) if isinstance(side, dict | list) else None for side in (one, other)]
    return shapes[0] == shapes[1] and _canonical_digest(one) == _canonical_digest(other)


def _canonical_digest(value: Json) -> bytes | None:
    return value.digest if isinstance(value, KeptAsText) and value.is_digest_canonical else sha256(value)


def as_object(value: Json) -> JsonObject:
    """The value if it is an object, else an empty one: for looking into what a peer sent."""
    return value if isinstance(value, dict) else {}


def without(value: JsonObject, keys: Iterable[str]) -> JsonObject:
    if isinstance(value, KeptAsText):
        return value.without(keys)
    return {key: item for key, item in value.items() if key not in keys}


def starting_with(value: JsonObject, prefix: str) -> JsonObject:
    """The members whose keys start with the prefix."""
    if isinstance(value, KeptAsText):
        return value.starting_with(prefix)
    return {key: item for key, item in value.items() if key.startswith(prefix)}


def keys_like(value: JsonObject, names: tuple[str, ...]) -> Iterable[str]:
    """Keys of the object, including every key that differs from one of the names only in letter case or padding."""
    return value.keys_like(names) if isinstance(value, KeptAsText) else value


def loose_key(key: str) -> str:
    """The key as lax decoders compare it: cut at NUL, without padding, and in one letter case."""
    return key.partition("\0")[0].strip().casefold()


def needs_scan(text: bytes | bytearray) -> bool:
    """Whether decoding the text in one go could block the event loop for more than a few tens of milliseconds."""
    if len(text) <= _ALWAYS_QUICK_BYTES or isinstance(text, JsonDocument):
        return False
    return len(text) > _MOST_QUICK_BYTES or sum(map(text.count, (b",", b"[", b"{"))) > _MOST_QUICK_VALUES


def is_heavy(value: Json) -> bool:
    """Whether walking all of the value would block the event loop."""
    return needs_scan(start_of(value, _MOST_QUICK_BYTES + 1))


def is_wide(value: Json) -> bool:
    """Whether merely listing an object's members would block the event loop."""
    return isinstance(value, dict) and isinstance(value, KeptAsText) and len(value.parts) > 16
