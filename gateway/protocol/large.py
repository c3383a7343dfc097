"""The large objects and arrays of a message, kept as text and decoded only where someone looks.

Decoded, 60 MiB of JSON can be twenty million Python objects. Making, walking or freeing them would block the event
loop for seconds. The classes here are read-only subclasses of dict and list that override every method. Looking up a
key, `|` and `+` are quick, and anything that walks the whole value is as slow as decoding it.

C code that reads the dict or list itself finds only a placeholder, so encode these values with `jsonvalue`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, KeysView
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.slices import Sliced

PROTOCOL_KEYS = frozenset(
    "jsonrpc id method params result error name arguments _meta requestState inputResponses idempotencyKey task taskId "
    "taskIds tasks notifications content structuredContent isError resultType status code message data type text "
    "tools onceward_note".split()
)
"""Every call looks these up many times, so each batch has an index of those that it holds."""

_ABSENT: Json = object()
_FEW_KEYS = 50


class Batch(Struct, frozen=True, gc=False, array_like=True):
    """Neighbouring items of an array or members of an object, as JSON without the brackets."""

    text: bytes
    count: int
    keys: tuple[str, ...] = ()
    """The index: the batch's PROTOCOL_KEYS and, in a request, any keys that look like them."""


class Single(Struct, frozen=True):
    """A member of an object that is in no batch. With no key, it is an item of an array."""

    key: str | None
    value: Json


Part = Batch | Single


class Large(jsonvalue.KeptAsText):
    canonical_parts: list[Any] | None = None
    """`parts` in the canonical spelling and order. Only the values of a request have them."""
    for_conditions: tuple[Json, int, int] | None = None
    """A cache of the value as converted for CEL, with its counts of values and characters."""

    def __init__(self, parts: list[Any], canonical_parts: list[Any] | None = None) -> None:
        self.parts, self.canonical_parts = parts, canonical_parts

    @property
    def size(self) -> int:
        """The length of the JSON in bytes."""
        return sum(map(len, self.pieces()))

    def decoded(self) -> Json:
        """An ordinary value. Large objects and arrays inside it stay large."""
        raise NotImplementedError

    def pieces(self, *, canonical: bool = False, digests: bool = False) -> Iterator[bytes]:
        if digests:
            yield self.digest or jsonvalue.digest_of(self.pieces(canonical=self.canonical_parts is not None))
        elif (parts := self.canonical_parts if canonical else self.parts) is None:
            yield from jsonvalue.pieces(self.decoded(), canonical=True)
        elif isinstance(self, LargeScalar):
            yield from parts
        else:
            yield b"{" if isinstance(self, dict) else b"["
            for index, part in enumerate(parts):
                if index:
                    yield b","
                if isinstance(part, Batch):
                    yield part.text
                    continue
                if part.key is not None:
                    yield jsonvalue.encode(part.key) + b":"
                yield from jsonvalue.pieces(part.value, canonical=canonical)
            yield b"}" if isinstance(self, dict) else b"]"


class LargeScalar(Large):
    """A long string or number, or a container nested too deep to index. Its parent decodes it when it is read."""

    start = ""
    """A cache of a string's first characters, for an error's message, which is matched against many wordings."""

    def decoded(self) -> Json:
        if not self.is_string:
            return jsonvalue.decode(b"".join(self.parts), lenient=True)
        return "".join(self.characters())

    @property
    def is_string(self) -> bool:
        return bool(self.parts[0] == b'"')

    def characters(self) -> Iterator[str]:
        """The characters of a string, one part at a time."""
        for text in self.parts[1:-1]:
            try:
                yield msgspec.json.decode(b'"%b"' % text)
            except msgspec.DecodeError:  # A lone surrogate.
                yield jsonvalue.decode(b'"%b"' % text)


def _readable(value: Json) -> Json:
    return value.decoded() if isinstance(value, LargeScalar) else value


def _read_only(*_: object, **__: object) -> NoReturn:
    raise TypeError("a large JSON value is read-only")


def _on_copy(name: str) -> Any:
    """A method of dict or list that is answered by a decoded copy of the value."""
    return lambda self, *arguments: getattr(self.decoded(), name)(*arguments)


def _count(parts: list[Part]) -> int:
    return sum(part.count if isinstance(part, Batch) else 1 for part in parts)


def members_of(batch: Batch) -> JsonObject:
    members: JsonObject = jsonvalue.decode(b"{%b}" % batch.text, lenient=True)
    return members


def batch_of(
    members: JsonObject, spell: Callable[[Json], bytes] = jsonvalue.encode, lookalikes: Iterable[str] = ()
) -> Batch:
    return Batch(spell(members)[1:-1], len(members), tuple(PROTOCOL_KEYS.intersection(members).union(lookalikes)))


class LargeArray(Large, list[Any]):
    def __init__(self, parts: list[Part], canonical_parts: list[Part] | None = None) -> None:
        # An encoder written in C reads the list itself. The placeholder makes it raise, and not write `[]`.
        list.__init__(self, [jsonvalue.KeptAsText()])
        Large.__init__(self, parts, canonical_parts)

    def decoded(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Iterator[Json]:
        for part in self.parts:
            if isinstance(part, Batch):
                yield from jsonvalue.decode(b"[%b]" % part.text, lenient=True)
            else:
                yield _readable(part.value)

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

    def mapped(self, change: Callable[[Json], Json]) -> Sliced["LargeArray"]:
        """A copy with `change` applied to each item. Items that change to None are left out."""
        parts: list[Part] = []
        for part in self.parts:
            items = [new for item in LargeArray([part]) if (new := change(item)) is not None]
            if items and isinstance(part, Batch):
                parts.append(Batch(jsonvalue.encode(items)[1:-1], len(items)))
            elif items:
                parts.append(Single(None, items[0]))
            yield
        return LargeArray(parts)

    copy, index, count, __mul__, __rmul__ = map(_on_copy, ("copy", "index", "count", "__mul__", "__rmul__"))
    __lt__, __le__, __gt__, __ge__ = map(_on_copy, ("__lt__", "__le__", "__gt__", "__ge__"))
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append = extend = insert = pop = remove = clear = _read_only
    sort = reverse = _read_only


class LargeObject(Large, dict[str, Any]):
    def __init__(self, parts: list[Part], canonical_parts: list[Part] | None = None) -> None:
        dict.__init__(self, {"": jsonvalue.KeptAsText()})  # A placeholder, as in LargeArray.
        Large.__init__(self, parts, canonical_parts)
        self._found: JsonObject = {}

    def _find(self, key: str) -> Json:
        if key not in self._found:
            self._found[key] = _readable(self.undecoded(key, _ABSENT))
        return self._found[key]

    def undecoded(self, key: str, default: Json = None) -> Json:
        """Like `get`, but a long string stays a LargeScalar."""
        for index in _parts_holding(key, self.parts):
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
        return isinstance(key, str) and next(_parts_holding(key, self.parts), None) is not None

    def __iter__(self) -> Iterator[str]:
        for part in self.parts:
            if isinstance(part, Single):
                yield str(part.key)
            else:
                yield from members_of(part)

    def __len__(self) -> int:
        return _count(self.parts)

    def decoded(self) -> JsonObject:
        members: JsonObject = {}
        for part in self.parts:
            members |= members_of(part) if isinstance(part, Batch) else {str(part.key): _readable(part.value)}
        return members

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        # `{**value}` goes on to look up each key. Caching them all saves a search for each.
        members = self.decoded()
        self._found = members | self._found
        return members.keys()

    def keys_like(self, names: tuple[str, ...]) -> Iterator[str]:
        indexed = self.canonical_parts is not None and PROTOCOL_KEYS.issuperset(names)
        texts = [jsonvalue.encode(name)[1:-1].decode().casefold() for name in names]
        for part in self.parts:
            if isinstance(part, Single):
                yield str(part.key)
            elif indexed:
                yield from part.keys
            elif any(map(part.text.decode().casefold().__contains__, texts)):
                yield from members_of(part)

    def starting_with(self, prefix: str) -> JsonObject:
        text = jsonvalue.encode(prefix)[:-1]
        likely = [
            part
            for part in self.parts
            if (text in part.text if isinstance(part, Batch) else part.key.startswith(prefix))
        ]
        return {key: value for key, value in LargeObject(likely).items() if key.startswith(prefix)}

    def without(self, keys: Iterable[str]) -> "LargeObject":
        unwanted = dict.fromkeys(keys, _ABSENT)
        if len(unwanted) <= _FEW_KEYS:
            return self | unwanted
        return LargeObject([kept for part in self.parts if (kept := part_without(part, unwanted.__contains__))])

    def __or__(self, changes: JsonObject) -> "LargeObject":  # type: ignore[override]
        parts, canonical_parts = list(self.parts), self.canonical_parts and list(self.canonical_parts)
        for key, value in changes.items():
            if not _replace(parts, key, value, jsonvalue.encode):
                if value is not _ABSENT:
                    parts.append(Single(key, value))
                    canonical_parts = None
            elif canonical_parts:
                _replace(canonical_parts, key, value, jsonvalue.canonical)
        return LargeObject(parts, canonical_parts)

    def __ror__(self, first: JsonObject) -> "LargeObject":  # type: ignore[override]
        return LargeObject([*(Single(key, first[key]) for key in first if key not in self), *self.parts])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and len(other) == len(self) and self.decoded() == other.copy()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"<an object of {len(self)} members>"

    copy, items, values, __reversed__ = map(_on_copy, ("copy", "items", "values", "__reversed__"))
    __setitem__ = __delitem__ = __ior__ = pop = popitem = setdefault = update = clear = _read_only


def part_without(part: Part, is_unwanted: Callable[[str], bool]) -> Part | None:
    """The part of an object without some of its keys, or None if no member is left."""
    if isinstance(part, Single):
        return None if is_unwanted(str(part.key)) else part
    kept = {key: value for key, value in members_of(part).items() if not is_unwanted(key)}
    return part if len(kept) == part.count else batch_of(kept) if kept else None


def _parts_holding(key: str, parts: list[Part]) -> Iterator[int]:
    """The positions of the parts that hold the key, last first, because a repeated key has its last value."""
    indexed, text = key in PROTOCOL_KEYS, jsonvalue.encode(key) + b":"
    for index in reversed(range(len(parts))):
        part = parts[index]
        if isinstance(part, Single):
            found = part.key == key
        else:
            found = key in part.keys if indexed else text in part.text and key in members_of(part)
        if found:
            yield index


def _replace(parts: list[Part], key: str, value: Json, spell: Callable[[Json], bytes]) -> bool:
    """Sets the key's value in place, or removes the key if the value is _ABSENT. False if the key is not there."""
    places = list(_parts_holding(key, parts))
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
