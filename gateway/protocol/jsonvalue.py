"""JSON that keeps every value exact, and the canonical spelling that identities are made from.

Any value may hold the read-only dicts and lists of `large`. Change one with `|`, `+` or `without`, not `**` or `*`.
"""

import hashlib
from collections.abc import Iterable

from gateway.protocol import jsontext, large
from gateway.protocol.jsontext import BadJson, HoldsLargeValue, Json, JsonObject, Number, depth
from gateway.protocol.large import Large, LargeObject

__all__ = ["BadJson", "Json", "JsonObject", "Number", "depth"]

_ALWAYS_QUICK_BYTES = 32 * 1024
_MOST_QUICK_BYTES = 2 * 1024 * 1024
_MOST_QUICK_VALUES = 16_000


class Document(bytes):
    """A large JSON text together with its value, so that no later step has to read it again."""

    value: Json
    stored_ahead: tuple[str, bytes] | None = None
    """The operation for which the ledger has most of it already, and the rest."""


def document(text: bytes | bytearray, value: Json) -> Document:
    made = Document(text)
    made.value = value
    return made


def needs_scan(text: bytes | bytearray) -> bool:
    """Whether handling it in one go could hold the event loop for more than a few tens of milliseconds."""
    if len(text) <= _ALWAYS_QUICK_BYTES or isinstance(text, Document):
        return False
    return len(text) > _MOST_QUICK_BYTES or sum(map(text.count, (b",", b"[", b"{"))) > _MOST_QUICK_VALUES


def decode(data: bytes, *, lenient: bool = False) -> Json:
    """Raises BadJson. `lenient` takes what servers send in practice: duplicate keys, NaN and broken UTF-8."""
    return data.value if isinstance(data, Document) else jsontext.decode(data, lenient=lenient)


def encode(value: Json) -> bytes:
    try:
        return jsontext.encode(value)
    except HoldsLargeValue:
        return document(b"".join(large.pieces(value)), value)


def texts(value: Json) -> list[bytes]:
    """What `encode` would join. Sending these one by one needs no copy of a large value."""
    try:
        return [jsontext.encode(value)]
    except HoldsLargeValue:
        return list(large.pieces(value))


def editable(value: Json) -> Json:
    """A deep copy, of ordinary dicts and lists."""
    return jsontext.decode(b"".join(texts(value)), lenient=True)


def canonical(value: Json) -> bytes:
    """Equal values give equal bytes. Stored identities depend on this spelling, so it never changes."""
    try:
        return jsontext.canonical(value)
    except HoldsLargeValue:
        return b"".join(large.pieces(value, canonical=True))


def sha256(value: Json) -> bytes:
    """Of the canonical spelling."""
    try:
        return hashlib.sha256(jsontext.canonical(value)).digest()
    except HoldsLargeValue:
        return large.digest_of(large.pieces(value, canonical=True))


def summary(value: Json) -> bytes:
    """The canonical spelling, with digests in place of large values. For comparisons that may miss a match."""
    try:
        return jsontext.canonical(value)
    except HoldsLargeValue:
        return b"".join(large.pieces(value, canonical=True, digests=True))


def has_lone_surrogate(value: Json) -> bool:
    try:
        canonical(value)
    except UnicodeEncodeError:
        return True
    return False


def as_object(value: Json) -> JsonObject:
    """The value if it is an object, else an empty one: for looking into what a peer sent."""
    return value if isinstance(value, dict) else {}


def without(value: JsonObject, keys: Iterable[str]) -> JsonObject:
    if isinstance(value, LargeObject):
        return value.without(keys)
    return {key: item for key, item in value.items() if key not in keys}


def keys_like(value: JsonObject, names: tuple[str, ...]) -> Iterable[str]:
    """Its keys, or at least those that differ from one of the names only in letter case or padding."""
    return value.keys_like(names) if isinstance(value, LargeObject) else value


def starting_with(value: JsonObject, prefix: str) -> JsonObject:
    """The members whose keys start so."""
    if isinstance(value, LargeObject):
        return value.starting_with(prefix)
    return {key: item for key, item in value.items() if key.startswith(prefix)}


def same(one: Json, other: Json) -> bool:
    """Equal however they are spelled. Python's own `==` takes 1 for true."""
    if not (isinstance(one, Large) or isinstance(other, Large)):
        return canonical(one) == canonical(other)
    kinds = [(isinstance(it, dict), len(it)) if isinstance(it, dict | list) else None for it in (one, other)]
    return kinds[0] == kinds[1] and _canonical_digest(one) == _canonical_digest(other)


def _canonical_digest(value: Json) -> bytes | None:
    if isinstance(value, Large) and value.is_digest_canonical:
        return value.digest
    return sha256(value)


def is_wide(value: Json) -> bool:
    """Whether merely listing an object's members would hold the event loop."""
    return isinstance(value, LargeObject) and len(value.parts) > 16


def is_heavy(value: Json) -> bool:
    """Whether going through all of it would hold the event loop."""
    size, seen = 0, []
    for text in large.pieces(value):
        seen.append(text)
        if (size := size + len(text)) > _MOST_QUICK_BYTES:
            return True
    return needs_scan(b"".join(seen))


def start_of(value: Json, size: int) -> bytes:
    """The first bytes of its JSON."""
    start = bytearray()
    for text in large.pieces(value):
        start += text[: size - len(start)]
        if len(start) >= size:
            break
    return bytes(start)
