"""The large objects and arrays of a message, kept as text and decoded only where someone looks.

Decoded, 60 MiB of JSON can be twenty million Python objects. To make, walk, collect or free them would hold
the event loop for seconds. These classes are read-only subclasses of dict and list, so any code reads them correctly.
Looking up a key, `|` and `+` are quick. Going through all of one is as slow as decoding it.
"""

import hashlib
import itertools
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from gateway.protocol import jsontext
from gateway.protocol.jsontext import HoldsLargeValue, Json, JsonObject, KeptAsText
from gateway.slices import Sliced

PROTOCOL_KEYS = frozenset(
    "jsonrpc id method params result error name arguments _meta requestState inputResponses idempotencyKey task taskId "
    "taskIds tasks notifications content structuredContent isError resultType status code message data type text "
    "tools onceward_note".split()
)
"""Every call looks these up many times, so each batch notes which of them it has."""

_ABSENT: Json = object()
_FEW_KEYS = 50


class Batch(Struct, frozen=True, gc=False, array_like=True):
    """Neighbouring items of an array or members of an object, as JSON without the brackets."""

    text: bytes
    count: int
    keys: tuple[str, ...] = ()
    """Its PROTOCOL_KEYS, and in a request any keys that look like them."""


class Single(Struct, frozen=True):
    """One member, or with no key one item, that is in no batch."""

    key: str | None
    value: Json


Part = Batch | Single


class Large(KeptAsText):
    parts: list[Any]
    canonical_parts: list[Any] | None = None
    """The same in the canonical spelling and order. Only a request has them ready."""
    digest: bytes | None = None
    is_digest_canonical = False
    """If so, `digest` is the SHA-256 of the canonical spelling. If not, only equal texts have equal digests."""
    for_conditions: tuple[Json, int, int] | None = None
    """As CEL takes it, with how many values and characters that is."""

    @property
    def size(self) -> int:
        """In bytes, roughly."""
        return sum(map(len, pieces(self)))


class LargeScalar(Large):
    """A long string or number, or a container too deep down to be worth indexing. Its parent decodes it on demand."""

    def __init__(self, parts: list[bytes], canonical_parts: list[bytes] | None = None) -> None:
        self.parts, self.canonical_parts = parts, canonical_parts

    def decoded(self) -> Json:
        if not self.is_string:
            return jsontext.decode(b"".join(self.parts), lenient=True)
        return "".join(self.characters())

    @property
    def is_string(self) -> bool:
        return bool(self.parts[0] == b'"')

    def characters(self) -> Iterator[str]:
        """A string, a stretch at a time."""
        for text in self.parts[1:-1]:
            try:
                yield msgspec.json.decode(b'"%b"' % text)
            except msgspec.DecodeError:  # A lone surrogate.
                yield jsontext.decode(b'"%b"' % text)


def _decoded(value: Json) -> Json:
    return value.decoded() if isinstance(value, LargeScalar) else value


def _read_only(*_: object, **__: object) -> NoReturn:
    raise TypeError("a large JSON value is read-only")


def _count(parts: list[Part]) -> int:
    return sum(part.count if isinstance(part, Batch) else 1 for part in parts)


def members_of(batch: Batch) -> JsonObject:
    members: JsonObject = jsontext.decode(b"{%b}" % batch.text, lenient=True)
    return members


def batch_of(members: JsonObject, spell: Callable[[Json], bytes] = jsontext.encode, also: Iterable[str] = ()) -> Batch:
    return Batch(spell(members)[1:-1], len(members), tuple(PROTOCOL_KEYS.intersection(members).union(also)))


class LargeArray(Large, list[Any]):
    def __init__(self, parts: list[Part], canonical_parts: list[Part] | None = None) -> None:
        # An encoder written in C reads the list itself. This makes it stop, where it would write an empty array.
        list.__init__(self, [KeptAsText()])
        self.parts, self.canonical_parts = parts, canonical_parts

    def __iter__(self) -> Iterator[Json]:
        for part in self.parts:
            if isinstance(part, Batch):
                yield from jsontext.decode(b"[%b]" % part.text, lenient=True)
            else:
                yield _decoded(part.value)

    def __len__(self) -> int:
        return _count(self.parts)

    def __getitem__(self, index: Any) -> Json:
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if (start, stop, step) == (1, len(self), 1):
                rest = list(LargeArray(self.parts[:1]))[1:] if isinstance(self.parts[0], Batch) else []
                return rest + LargeArray(self.parts[1:])
            return list(itertools.islice(self, start, stop, step)) if step > 0 else list(self)[index]
        position = range(len(self))[index]
        for part in self.parts:
            if position < (count := _count([part])):
                return list(LargeArray([part]))[position]
            position -= count
        raise IndexError(index)

    def __reversed__(self) -> Iterator[Json]:
        return (item for part in reversed(self.parts) for item in reversed(list(LargeArray([part]))))

    def __contains__(self, wanted: object) -> bool:
        return any(item == wanted for item in self)

    def __add__(self, more: list[Any]) -> "LargeArray":
        return LargeArray([*self.parts, *(Single(None, item) for item in more)])

    def __radd__(self, first: list[Any]) -> "LargeArray":
        return LargeArray([*(Single(None, item) for item in first), *self.parts])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list) and len(other) == len(self) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"<an array of {len(self)} items>"

    def copy(self) -> list[Any]:
        return list(self)

    def mapped(self, change: Callable[[Json], Json]) -> Sliced["LargeArray"]:
        """With each item changed, and without those that are changed to None."""
        parts: list[Part] = []
        for part in self.parts:
            items = [new for item in LargeArray([part]) if (new := change(item)) is not None]
            if items and isinstance(part, Batch):
                parts.append(Batch(jsontext.encode(items)[1:-1], len(items)))
            elif items:
                parts.append(Single(None, items[0]))
            yield
        return LargeArray(parts)

    __setitem__ = __delitem__ = __iadd__ = append = extend = insert = pop = remove = clear = _read_only
    sort = reverse = _read_only


class LargeObject(Large, dict[str, Any]):
    def __init__(self, parts: list[Part], canonical_parts: list[Part] | None = None) -> None:
        # As in LargeArray.
        dict.__init__(self, {"": KeptAsText()})
        self.parts, self.canonical_parts = parts, canonical_parts
        self._found: JsonObject = {}

    def _find(self, key: str) -> Json:
        if key not in self._found:
            self._found[key] = _decoded(self.undecoded(key, _ABSENT))
        return self._found[key]

    def undecoded(self, key: str, default: Json = None) -> Json:
        """Like `get`, but a long string stays a LargeScalar."""
        for index in _places_of(key, self.parts):
            part = self.parts[index]
            return part.value if isinstance(part, Single) else members_of(part)[key]
        return default

    def get(self, key: str, default: Json = None) -> Json:
        return default if (value := self._find(key)) is _ABSENT else value

    def __getitem__(self, key: str) -> Json:
        if (value := self._find(key)) is _ABSENT:
            raise KeyError(key)
        return value

    def __contains__(self, key: object) -> bool:
        if key in self._found:
            return self._found[key] is not _ABSENT
        return isinstance(key, str) and next(_places_of(key, self.parts), None) is not None

    def __iter__(self) -> Iterator[str]:
        for part in self.parts:
            if isinstance(part, Single):
                yield str(part.key)
            else:
                yield from members_of(part)

    def __len__(self) -> int:
        return _count(self.parts)

    def copy(self) -> JsonObject:
        members: JsonObject = {}
        for part in self.parts:
            members |= members_of(part) if isinstance(part, Batch) else {str(part.key): _decoded(part.value)}
        return members

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        # `{**value}` goes on to look up each key, and each would be searched for.
        members = self.copy()
        self._found = members | self._found
        return members.keys()

    def items(self) -> ItemsView[str, Json]:  # type: ignore[override]
        return self.copy().items()

    def values(self) -> ValuesView[Json]:  # type: ignore[override]
        return self.copy().values()

    def keys_like(self, names: tuple[str, ...]) -> Iterator[str]:
        """Keys among which are any that differ from these names only in letter case or padding."""
        noted = self.canonical_parts is not None and PROTOCOL_KEYS.issuperset(names)
        texts = [jsontext.encode(name)[1:-1].decode().casefold() for name in names]
        for part in self.parts:
            if isinstance(part, Single):
                yield str(part.key)
            elif noted:
                yield from part.keys
            elif any(map(part.text.decode().casefold().__contains__, texts)):
                yield from members_of(part)

    def starting_with(self, prefix: str) -> JsonObject:
        text = jsontext.encode(prefix)[:-1]
        likely = [it for it in self.parts if (text in it.text if isinstance(it, Batch) else it.key.startswith(prefix))]
        return {key: value for key, value in LargeObject(likely).items() if key.startswith(prefix)}

    def without(self, keys: Iterable[str]) -> "LargeObject":
        unwanted = dict.fromkeys(keys, _ABSENT)
        if len(unwanted) <= _FEW_KEYS:
            return self | unwanted
        parts: list[Part] = []
        for part in self.parts:
            if isinstance(part, Single):
                parts += [] if part.key in unwanted else [part]
            elif kept := {key: value for key, value in members_of(part).items() if key not in unwanted}:
                parts.append(batch_of(kept))
        return LargeObject(parts)

    def __or__(self, changes: JsonObject) -> "LargeObject":  # type: ignore[override]
        parts, canonical_parts = list(self.parts), self.canonical_parts and list(self.canonical_parts)
        for key, value in changes.items():
            if not _replace(parts, key, value, jsontext.encode):
                if value is not _ABSENT:
                    parts.append(Single(key, value))
                    canonical_parts = None
            elif canonical_parts:
                _replace(canonical_parts, key, value, jsontext.canonical)
        return LargeObject(parts, canonical_parts)

    def __ror__(self, first: JsonObject) -> "LargeObject":  # type: ignore[override]
        return LargeObject([*(Single(key, first[key]) for key in first if key not in self), *self.parts])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and len(other) == len(self) and self.copy() == other.copy()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"<an object of {len(self)} members>"

    __setitem__ = __delitem__ = __ior__ = pop = popitem = setdefault = update = clear = _read_only


def _places_of(key: str, parts: list[Part]) -> Iterator[int]:
    """The last comes first, since a key that a server repeats has its last value."""
    noted, text = key in PROTOCOL_KEYS, jsontext.encode(key) + b":"
    for index in reversed(range(len(parts))):
        part = parts[index]
        if isinstance(part, Single):
            found = part.key == key
        else:
            found = key in part.keys if noted else text in part.text and key in members_of(part)
        if found:
            yield index


def _replace(parts: list[Part], key: str, value: Json, spell: Callable[[Json], bytes]) -> bool:
    """Gives the key that value in the place that it has. False if it has none."""
    places = list(_places_of(key, parts))
    for index in places:
        new: list[Part] = [Single(key, value)] if value is not _ABSENT and index == places[0] else []
        if isinstance(part := parts[index], Batch):
            members = list(members_of(part).items())
            at = [name for name, _ in members].index(key)
            before, after = (
                [batch_of(dict(side), spell, dict(side).keys() & part.keys)] if side else []
                for side in (members[:at], members[at + 1 :])
            )
            new = [*before, *new, *after]
        parts[index : index + 1] = new
    return bool(places)


def pieces(value: Json, *, canonical: bool = False, digests: bool = False) -> Iterator[bytes]:
    """The value's JSON. With `digests`, each large value in it is replaced by its digest."""
    if not isinstance(value, Large):
        try:
            yield jsontext.canonical(value) if canonical else jsontext.encode(value)
            return
        except HoldsLargeValue:
            parts = _singles(value, in_order=canonical)
    elif digests:
        yield value.digest or digest_of(pieces(value, canonical=value.canonical_parts is not None))
        return
    elif not canonical:
        parts = value.parts
    elif value.canonical_parts is not None:
        parts = value.canonical_parts
    elif isinstance(value, LargeScalar):
        parts = [jsontext.canonical(value.decoded())]
    else:
        parts = _singles(value, in_order=True)
    if isinstance(value, LargeScalar):
        yield from parts
        return
    yield b"{" if isinstance(value, dict) else b"["
    for index, part in enumerate(parts):
        if index:
            yield b","
        if isinstance(part, Batch):
            yield part.text
            continue
        if part.key is not None:
            yield jsontext.encode(part.key) + b":"
        yield from pieces(part.value, canonical=canonical, digests=digests)
    yield b"}" if isinstance(value, dict) else b"]"


def _singles(value: Json, *, in_order: bool) -> list[Any]:
    if not isinstance(value, dict):
        return [Single(None, item) for item in value]
    members = value.copy()
    return [Single(key, members[key]) for key in (sorted(members) if in_order else members)]


def digest_of(texts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text)
    return digest.digest()
