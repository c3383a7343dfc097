"""Validates a large JSON text and cuts it into the values of `large`, a few milliseconds of work at a time."""

import hashlib
import heapq
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from operator import indexOf, itemgetter
from typing import TypeVar

from gateway.protocol import bulk, jsonvalue, large
from gateway.protocol.jsonvalue import BadJson, Json, JsonObject, LoneSurrogate, TooDeep
from gateway.protocol.large import PROTOCOL_KEYS, Batch, Large, LargeArray, LargeObject, LargeScalar, Part, Single
from gateway.slices import Sliced

KeyPath = tuple[str | None, ...]
"""The keys that lead to a value, with None for an array's item."""
Clean = Callable[[KeyPath, Json], bool]
"""Given a container's path and some of its contents, removes unwanted members and returns whether there were any."""

_Large = TypeVar("_Large", bound=Large)

BATCH_BYTES = 16 * 1024
_STRING_BYTES = 8 * BATCH_BYTES
_INDEXED_LEVELS = 8
_MERGED_AT_ONCE = 1000
_KEYS_REMEMBERED = 10_000

_SPACE = re.compile(rb"[ \t\n\r]*+")
_BARE_VALUE = re.compile(rb"[-+.0-9A-Za-z]*+")
_HIGH_SURROGATE = re.compile(rb"\\u[dD][89abAB]")
_OPEN, _CLOSE = b"\x01", b"\xff"
"""A bracket as the change of level that it makes, in a signed byte."""
_LEVEL_CHANGE = bytes(_OPEN[0] if byte in b"[{" else _CLOSE[0] if byte in b"]}" else 0 for byte in range(256))
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_LOOSE_PROTOCOL_KEYS = {key.lower() for key in PROTOCOL_KEYS}
_KEY_READER = json.JSONDecoder()


class Scan:
    """One pass over a text. A request is read strictly and gets its canonical spelling. Others are read leniently."""

    def __init__(self, text: bytes, deepest: int, *, is_request: bool = False, clean: Clean | None = None) -> None:
        self.changed = False
        """Whether the value was cleaned or repaired, so that the text must not be passed on in its place."""
        self._text = text
        self._deepest = deepest
        self._is_request = is_request
        self._clean = clean
        self._at = 0

    def value(self) -> Sliced[Json]:
        """Raises BadJson."""
        if not self._is_request and self._text.startswith(b"\xef\xbb\xbf"):
            self._at, self.changed = 3, True
        try:
            value = yield from self._any_value(())
        except RecursionError:
            raise BadJson("it is nested too deeply") from None
        if self._next_byte():
            raise self._unexpected("Extra data")
        return value

    def _next_byte(self) -> bytes:
        self._at = _end_of(_SPACE, self._text, self._at)
        return self._text[self._at : self._at + 1]

    def _unexpected(self, problem: str) -> BadJson:
        return BadJson(f"{problem} at byte {self._at}")

    def _any_value(self, path: KeyPath) -> Sliced[Json]:
        first = self._next_byte()
        return (
            self._container(path)
            if first in (b"{", b"[")
            else self._string()
            if first == b'"'
            else self._number_or_literal()
        )

    def _decode(self, text: bytes) -> tuple[Json, bool]:
        """The value, and whether the text was valid as it stood."""
        try:
            value = jsonvalue.decode(text)
        except BadJson as error:
            if self._is_request:
                cause = re.sub(r" at line \d+, column \d+$|^byte \d+ is (?=not UTF-8)", "", str(error))
                raise BadJson(f"{cause}, in the {len(text)} bytes from byte {self._at}") from None
            self.changed = True
            return jsonvalue.decode(text, lenient=True), False
        if self._is_request and (b"\\ud" in text or b"\\uD" in text) and jsonvalue.has_lone_surrogate(value):
            raise LoneSurrogate
        return value, True

    def _number_or_literal(self) -> Sliced[Json]:
        end = _end_of(_BARE_VALUE, self._text, self._at)
        yield
        text = self._text[self._at : end]
        value, _ = self._decode(text)
        self._at = end
        if len(text) < BATCH_BYTES:
            return value
        yield
        return (
            yield from self._with_digest(
                LargeScalar([text], [jsonvalue.canonical(value)] if self._is_request else None)
            )
        )

    def _string(self) -> Sliced[LargeScalar]:
        self._at += 1
        exact, canonical, ended = [b'"'], [b'"'], False
        while not ended:
            window = self._text[self._at : self._at + _STRING_BYTES]
            length, ended = _whole_characters(window)
            if not ended and len(window) < _STRING_BYTES:
                raise self._unexpected("Unterminated string")
            value, intact = self._decode(b'"%b"' % window[:length])
            exact.append(window[:length] if intact else jsonvalue.encode(value)[1:-1])
            if self._is_request:
                spelled = jsonvalue.canonical(value)[1:-1]
                canonical.append(exact[-1] if spelled == exact[-1] else spelled)
            self._at += length + ended
            yield
        return (
            yield from self._with_digest(LargeScalar([*exact, b'"'], [*canonical, b'"'] if self._is_request else None))
        )

    def _container(self, path: KeyPath) -> Sliced[Json]:
        if len(path) >= self._deepest:
            raise TooDeep
        is_object = self._next_byte() == b"{"
        contents = _ObjectBuilder(self._is_request) if is_object else _ArrayBuilder(self._is_request)
        closer = b"}" if is_object else b"]"
        self._at += 1
        more = self._next_byte() != closer
        while more:
            self._next_byte()
            window = self._text[self._at : self._at + BATCH_BYTES]
            length, levels = _whole_values(window)
            if length:
                if len(path) + 1 + levels > self._deepest:
                    raise TooDeep
                self._add_batch(contents, path, (b"{%b}" if is_object else b"[%b]") % window[:length])
                self._at += length
            else:
                key = (yield from self._key()) if is_object else None
                value = yield from self._any_value((*path, key))
                if key is not None and self._clean and self._clean(path, {key: None}):
                    self.changed = True
                else:
                    contents.add_single(key, value)
            yield
            if more := self._next_byte() == b",":
                self._at += 1
        if self._next_byte() != closer:
            raise self._unexpected("Expecting ',' delimiter")
        self._at += 1
        container = yield from contents.finish()
        self.changed |= contents.has_repeats
        if len(path) < _INDEXED_LEVELS:
            return (yield from self._with_digest(container))
        canonical = list(jsonvalue.pieces(container, canonical=True)) if self._is_request else None
        flat = LargeScalar(_join_short(jsonvalue.pieces(container)), canonical and _join_short(canonical))
        return (yield from self._with_digest(flat)) if len(path) == _INDEXED_LEVELS else flat

    def _add_batch(self, contents: "_ArrayBuilder | _ObjectBuilder", path: KeyPath, text: bytes) -> None:
        clean = self._clean if self._clean and (b"onceward" in text or b"\\u00" in text) else None
        if self._is_request:
            contents.add_text(text, bulk.canonical(text) or jsonvalue.canonical(self._decode(text)[0]))
        elif not clean and bulk.is_strict(text):
            contents.add_text(text, None)
        else:
            values, _ = self._decode(text)
            self.changed |= bool(clean and clean(path, values))
            contents.add_decoded(values)

    def _key(self) -> Sliced[str]:
        if self._next_byte() != b'"':
            raise self._unexpected("Expecting property name enclosed in double quotes")
        key: str = (yield from self._string()).decoded()
        if self._next_byte() != b":":
            raise self._unexpected("Expecting ':' delimiter")
        self._at += 1
        return key

    def _with_digest(self, value: _Large) -> Sliced[_Large]:
        digest = hashlib.sha256()
        for text in jsonvalue.pieces(value, canonical=True) if self._is_request else _texts_to_hash(value):
            digest.update(text)
            if len(text) > 1:
                yield
        value.digest, value.is_digest_canonical = digest.digest(), self._is_request
        return value


def _texts_to_hash(value: Large) -> Iterator[bytes]:
    """The texts of the value, with digests in place of large children, so that no text is hashed twice."""
    for part in value.parts:
        if isinstance(part, Single):
            yield from jsonvalue.pieces([part.key, part.value], digests=True)
        else:
            yield part.text if isinstance(part, Batch) else part


def _join_short(texts: Iterable[bytes]) -> list[bytes]:
    """Joins runs of short texts. Deep nesting makes many of them, from its brackets and keys."""
    merged: list[bytes] = []
    for is_short, group in itertools.groupby(texts, lambda text: len(text) < 1024):
        run = list(group)
        merged += [b"".join(run)] if is_short else run
    return merged


class _ArrayBuilder:
    """Collects the parts of an array."""

    has_repeats = False

    def __init__(self, is_request: bool) -> None:
        self._parts: list[Part] = []
        self._canonical: list[Part] | None = [] if is_request else None

    def add_text(self, text: bytes, canonical: bytes | None) -> None:
        """Adds the items of a strict array. A request's come with their canonical spelling."""
        batch = Batch(bulk.on_one_line(text)[1:-1], bulk.count_items(text))
        self._parts.append(batch)
        if self._canonical is not None and canonical:
            self._canonical.append(batch if canonical == text else Batch(canonical[1:-1], batch.count))

    def add_decoded(self, items: list[Json]) -> None:
        self._parts.append(Batch(jsonvalue.encode(items)[1:-1], len(items)))

    def add_single(self, _: str | None, value: Json) -> None:
        self._parts.append(Single(None, value))
        if self._canonical is not None:
            self._canonical.append(self._parts[-1])

    def finish(self) -> Sliced[Large]:
        yield
        return LargeArray(self._parts, self._canonical)


class _ObjectBuilder:
    """Collects the parts of an object, and finds repeated keys."""

    def __init__(self, is_request: bool) -> None:
        self.has_repeats = False
        self._is_request = is_request
        self._parts: list[Part] = []
        self._sorted: list[Iterator[tuple[str, bytes | Single]]] = []
        self._seen_keys: set[str] = set()

    def add_text(self, text: bytes, canonical: bytes | None) -> None:
        """Adds the members of a strict object. A request's come with their canonical spelling."""
        self.add_decoded(bulk.members(bulk.on_one_line(text)))
        if canonical:
            lines = (jsonvalue.encode({key: value})[1:-1] for key, value in bulk.members(canonical).items())
            self._sorted.append(_with_keys(b"\n".join(lines)))

    def add_decoded(self, members: JsonObject) -> None:
        if not members:
            return
        # Encoded again, so that a key has one spelling and can be searched for.
        self._parts.append(large.batch_of(members, lookalikes=_lookalikes(members) if self._is_request else ()))
        if not self._is_request:
            self.has_repeats |= bool(self._repeats(members))

    def add_single(self, key: str | None, value: Json) -> None:
        self._parts.append(single := Single(key, value))
        if self._is_request:
            self._sorted.append(iter([(str(key), single)]))
        else:
            self.has_repeats |= bool(self._repeats({str(key): None}))

    def _repeats(self, members: JsonObject) -> set[str]:
        """In a very wide object only protocol keys are remembered: a repeat of any other cannot mislead the gateway."""
        repeats = self._seen_keys.intersection(members)
        self._seen_keys.update(
            members if len(self._seen_keys) < _KEYS_REMEMBERED else PROTOCOL_KEYS.intersection(members)
        )
        return repeats

    def finish(self) -> Sliced[Large]:
        if self._is_request:
            return LargeObject(self._parts, (yield from self._in_canonical_order()))
        return LargeObject((yield from self._without_repeats()) if self.has_repeats else self._parts)

    def _without_repeats(self) -> Sliced[list[Part]]:
        self._seen_keys.clear()
        kept: list[Part] = []
        for part in reversed(self._parts):
            repeats = self._repeats(large.members_of(part) if isinstance(part, Batch) else {str(part.key): None})
            if rest := large.part_without(part, repeats.__contains__) if repeats else part:
                kept.append(rest)
            yield
        return kept[::-1]

    def _in_canonical_order(self) -> Sliced[list[Part]]:
        parts: list[Part] = []
        waiting: dict[str, bytes] = {}
        previous, size = None, 0

        def flush() -> None:
            if waiting:
                parts.append(Batch(b",".join(waiting.values()), len(waiting), (*PROTOCOL_KEYS.intersection(waiting),)))
                waiting.clear()

        for key, member in heapq.merge(*self._sorted, key=itemgetter(0)):
            if key == previous:
                raise BadJson(f"the key {json.dumps(key[:80])} appears twice in one object")
            previous = key
            if isinstance(member, Single):
                flush()
                parts.append(member)
                continue
            waiting[key] = member
            if (size := size + len(member)) > BATCH_BYTES or len(waiting) >= _MERGED_AT_ONCE:
                flush()
                size = 0
                yield
        flush()
        return parts


def _with_keys(lines: bytes) -> Iterator[tuple[str, bytes]]:
    for line in io.BytesIO(lines):
        yield _KEY_READER.raw_decode(line.decode())[0], line.removesuffix(b"\n")


def _lookalikes(members: JsonObject) -> list[str]:
    return [key for key in members if jsonvalue.loose_key(key) in _LOOSE_PROTOCOL_KEYS]


def _end_of(pattern: re.Pattern[bytes], text: bytes, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _without_escapes(window: bytes) -> bytes:
    """Blanks escaped backslashes and quotes, keeping the length. Each quote that is left starts or ends a string."""
    return window.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_") if b"\\" in window else window


def _whole_characters(window: bytes) -> tuple[int, bool]:
    """How many bytes of a string's contents can be decoded on their own, and whether the string ends there."""
    plain = _without_escapes(window)
    if (end := plain.find(b'"')) >= 0:
        return end, True
    end = len(plain) - 1
    while end > max(len(plain) - 4, 0) and plain[end] & 0xC0 == 0x80:
        end -= 1
    if (escape := plain.rfind(b"\\", max(end - 5, 0), end + 1)) < 0:
        return end, False
    splits_a_pair = _HIGH_SURROGATE.match(plain, escape - 6) and not _HIGH_SURROGATE.match(plain, escape)
    return (escape - 6 if splits_a_pair else escape), False


def _structure_of(window: bytes) -> bytes:
    """The window up to any string that is cut short. Each bracket and comma that is left is outside the strings."""
    plain = _without_escapes(window)
    if b'"' not in plain:
        return plain
    if plain.count(b'"') % 2:
        plain = plain[: plain.rfind(b'"')]
    if b'"' not in plain.translate(None, _NOT_STRUCTURE).replace(b'""', b""):
        return plain
    segments = plain.split(b'"')
    segments[1::2] = map(bytes, map(len, segments[1::2]))
    return b'"'.join(segments)


def _levels(brackets: bytes, start: int = 0) -> Iterator[int]:
    """The level before the first bracket, and after each."""
    return itertools.accumulate(memoryview(brackets).cast("b"), initial=start)


def _rise(changes: bytes) -> int:
    return changes.count(_OPEN) - changes.count(_CLOSE)


def _after_bracket(changes: bytes, number: int) -> int:
    """The position after that bracket, counting from 1."""
    return changes.replace(_CLOSE, _OPEN).replace(_OPEN, _CLOSE, number).rfind(_CLOSE) + 1


def _whole_values(window: bytes) -> tuple[int, int]:
    """How many bytes the whole items or members at the start of the window take, and how deep they are nested."""
    plain = _structure_of(window)
    changes = plain.translate(_LEVEL_CHANGE)
    brackets = changes.translate(None, b"\0")
    # Walking the brackets is the slow part. Innermost pairs never end the container, and are often most of them.
    if -1 in _levels(brackets.replace(_OPEN + _CLOSE, b"")):
        end = _after_bracket(changes, indexOf(_levels(brackets), -1)) - 1
    else:
        # The last value may be cut short, so the batch ends at the comma before it.
        end = max(plain.rfind(b","), 0)
        if level := _rise(brackets) - _rise(changes[end:]):
            backwards = changes[:end][::-1]
            end -= _after_bracket(backwards, indexOf(_levels(backwards.translate(None, b"\0"), -level), 0))
            end = max(plain.rfind(b",", 0, end), 0)
    # Two neighbours are as deep as the one container that they would make together.
    whole = changes[:end].translate(None, b"\0").replace(_CLOSE + _OPEN, b"")
    return end, max(_levels(whole))
