"""Splits what a child prints into lines, and logs those that are not messages, with secrets masked."""

import asyncio
import json
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote, quote_plus

from gateway.config.config import UpstreamConfig
from gateway.config.fields import ArgumentPath
from gateway.protocol.excerpts import Excerpt
from gateway.protocol.jsonvalue import Json
from gateway.telemetry import logs
from gateway.telemetry.masking import Mask, may_hold

_TAIL = 256
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID = rb'"id"\s*:\s*(-?\d{1,18}|"[^"\\]*")\s*'
_METHOD = rb'"method"\s*:\s*"[^"]*"'
# Python's SDK writes the id before the result, and TypeScript's after it.
_ID_FIRST = re.compile(rb"\s*\{\s*(?:(?:%b|%b)\s*,\s*)*%b," % (_VERSION, _METHOD, _ID))
_ID_LAST = re.compile(rb",\s*%b(?:,\s*%b\s*)?\}\s*\Z" % (_ID, _VERSION))


class LongLine:
    """What is kept of a line that is past the limit."""

    def __init__(self, start: bytes, head_bytes: int) -> None:
        self.excerpt = Excerpt(start)
        self.head = start[:head_bytes]
        self._tail = start[-_TAIL:]

    def add(self, more: bytes) -> None:
        self.excerpt.add(more)
        self._tail = (self._tail + more)[-_TAIL:]

    @property
    def id(self) -> int | str | None:
        if not (found := _ID_FIRST.match(self.head) or _ID_LAST.search(self._tail)):
            return None
        return found[1][1:-1].decode(errors="replace") if found[1].startswith(b'"') else int(found[1])


class LineSplitter:
    def __init__(self, max_bytes: int, head_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._head_bytes = head_bytes
        self._partial = bytearray()
        self._long: LongLine | None = None

    @property
    def endless(self) -> bool:
        return self._long is not None and self._long.excerpt.endless

    def feed(self, chunk: bytes) -> list[bytes | LongLine]:
        """The lines that this chunk completes."""
        *ends, rest = chunk.split(b"\n")
        lines: list[bytes | LongLine] = []
        for end in ends:
            is_whole = not (self._partial or self._long) and len(end) <= self._max_bytes
            if line := end.strip() if is_whole else self._completed_by(end):
                lines.append(line)
        if rest:
            self._add(rest)
        return lines

    def _completed_by(self, end: bytes) -> bytes | LongLine:
        self._add(end)
        line, self._long = self._long or bytes(self._partial).strip(), None
        self._partial.clear()
        return line

    def _add(self, piece: bytes) -> None:
        if self._long:
            self._long.add(piece)
            return
        self._partial += piece
        if len(self._partial) > self._max_bytes:
            self._long = LongLine(bytes(self._partial), self._head_bytes)
            self._partial.clear()


HIDDEN = "***"

# Servers cut, wrap and escape what they print, so any fragment of a value that is this long is masked.
_FRAGMENT_CHARS = 6
_MAX_REMEMBERED = 100_000
# Past these sizes, the work would hold other callers up.
_MAX_MESSAGE_BYTES = 64 << 10
_MAX_SEARCHED_BYTES = 4 << 20
_MAX_CHARS_PER_MESSAGE = 16 << 10


class SensitiveValues:
    """Remembers the values of `sensitive` fields that one upstream's children have handled, to mask their output.

    The children share it, since a probe or an undo takes a value to another process than the write did.
    """

    def __init__(self, config: Callable[[], UpstreamConfig]) -> None:
        self._config = config
        self._fields_of: tuple[UpstreamConfig, tuple[ArgumentPath, ...]] | None = None
        self._newer: set[str] = set()
        self._older: set[str] = set()
        """Fragments of the values, in two generations, so that the oldest can be forgotten."""
        self._fragment_lengths: set[int] = set()

    @property
    def fields(self) -> tuple[ArgumentPath, ...]:
        """The sensitive fields of all of the upstream's tools, under the policy as it is now."""
        config = self._config()
        if self._fields_of is None or self._fields_of[0] is not config:
            rules = (one for layer in config.policy.layers for rule in layer.rules.values() for one in rule.variants)
            self._fields_of = config, (*config.sensitive, *(path for rule in rules for path in rule.sensitive))
        return self._fields_of[1]

    def learn(self, message: Json, raw: bytes) -> bool:
        """Remembers the message's sensitive values. False if it may hold more than can be remembered."""
        if len(raw) > _MAX_MESSAGE_BYTES:
            return len(raw) <= _MAX_SEARCHED_BYTES and not may_hold([message], map(_last_name, self.fields))
        values = set(Mask(self.fields).values_in(message))
        if sum(map(len, values)) > _MAX_CHARS_PER_MESSAGE:
            return False
        if len(self._newer) > _MAX_REMEMBERED:
            self._older, self._newer = self._newer, set()
        for spelling in {_fold_case(spelling) for value in values for spelling in _spellings(value)}:
            length = min(len(spelling), _FRAGMENT_CHARS)
            self._fragment_lengths.add(length)
            self._newer.update(spelling[start : start + length] for start in range(len(spelling) - length + 1))
        return True

    def masked(self, line: str) -> str:
        if not (self.fields or self._newer):
            return line
        kept: list[str] = []
        shown_from = 0
        for start, end in sorted(self._fragments_in(line)):
            if start > shown_from or not kept:
                kept += [line[shown_from:start], HIDDEN]
            shown_from = max(shown_from, end)
        # A server may also print such a field with a value that no message has held.
        return str(Mask(self.fields)("".join(kept) + line[shown_from:]))

    def _fragments_in(self, line: str) -> Iterator[tuple[int, int]]:
        """The start and end of each fragment of a remembered value."""
        folded = _fold_case(line)
        for length in self._fragment_lengths:
            for start in range(len(line) - length + 1):
                if (text := folded[start : start + length]) in self._newer or text in self._older:
                    end = start + length
                    # A value of under four characters would be found inside many unrelated words.
                    if length >= 4 or not (line[start - 1 : start].isalnum() or line[end : end + 1].isalnum()):
                        yield start, end


def _fold_case(text: str) -> str:
    """Unlike `str.casefold`, this leaves each character at its index."""
    return text.lower() if text.isascii() else "".join([character.casefold()[0] for character in text])


def _last_name(path: ArgumentPath) -> str:
    """The last part of a field's path that is neither a wildcard nor a list index."""
    parts = re.sub(r"\[[\d*]*\]", "", ".".join(path)).casefold().split(".")
    return next((part for part in reversed(parts) if part != "*" and not part.isdigit()), "")


def _spellings(value: str) -> set[str]:
    """As it is, in JSON, in Python's and a URL's escapes, line by line, and without a number's separators."""
    raw = value.encode(errors="replace")
    found = {value, json.dumps(value)[1:-1], repr(value)[1:-1], repr(raw)[2:-1], quote(raw, safe=""), quote_plus(raw)}
    found |= {*map(str.strip, value.splitlines()), re.sub(r"(?<=[0-9])[ -](?=[0-9])", "", value)}
    return {spelling for spelling in found if spelling.strip()}


MAX_LOGGED_BYTES = 2000
LINES_PER_SECOND = 200
_MAX_HELD = 200
_RELEASED_AT_ONCE = 10
# Masking a value such as `1` would hide nothing, and garble every line.
_MIN_SECRET_CHARS = 4


class OutputLog:
    """Logs what one child prints that is not a message, without its secrets and without flooding the log."""

    def __init__(self, upstream: str, pid: int, secrets: Iterable[str], sensitive: SensitiveValues) -> None:
        self._sensitive = sensitive
        self._source = {"upstream": upstream, "pid": pid}
        spellings = {
            os.fsencode(spelling)
            for secret in secrets
            for spelling in (*map(str.strip, secret.splitlines()), json.dumps(secret)[1:-1])
            if len(spelling) >= _MIN_SECRET_CHARS
        }
        self._secrets = re.compile(b"|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or b"(?!)")
        self.bytes_needed = MAX_LOGGED_BYTES + max(map(len, spellings), default=0)
        """How much of a line it takes to recognise a secret that the cut would split."""
        self._second = 0
        self._lines = 0
        self._withholding = False
        self._unanswered: dict[int, None] = {}
        """The numbers of the calls whose results may yet name a sensitive value, oldest first."""
        self._held: deque[tuple[int, str, str]] = deque()
        """The lines that wait for those calls, each as (the latest call when it was printed, event, text)."""

    def learn(self, message: Json, raw: bytes) -> None:
        """Call this with each message to or from the child."""
        if self._sensitive.fields and not self._sensitive.learn(message, raw):
            self.withhold()

    def withhold(self) -> None:
        """Logs nothing more of this child, which has handled a value that cannot be masked."""
        if self._sensitive.fields and not self._withholding:
            self._withholding = True
            self._held.clear()
            logs.warning("child_output_dropped", **self._source, cause="it may quote a message too large to mask")

    def call_sent(self, number: int) -> None:
        if self._sensitive.fields:
            self._unanswered[number] = None

    def call_ended(self, number: int) -> None:
        self._unanswered.pop(number, None)
        if self._held:
            self._release_held()

    def _release_held(self) -> None:
        """Logs the lines that waited for calls which have ended, a few in each round of the event loop."""
        oldest = next(iter(self._unanswered), None)
        for _ in range(_RELEASED_AT_ONCE):
            if not self._held or (oldest is not None and self._held[0][0] >= oldest):
                return
            self._write(*self._held.popleft()[1:])
        asyncio.get_running_loop().call_soon(self._release_held)

    def add_line(self, event: str, line: bytes | LongLine) -> None:
        if self._withholding:
            return
        if (second := int(time.monotonic())) != self._second:
            self._second, self._lines = second, 0
        self._lines += 1
        if self._lines == LINES_PER_SECOND + 1:
            logs.warning("child_output_dropped", **self._source, cause=f"over {LINES_PER_SECOND} lines in a second")
        if self._lines > LINES_PER_SECOND:
            return
        text = self._cut_and_masked(line.head if isinstance(line, LongLine) else line)
        if not (self._unanswered or self._held):
            self._write(event, text)
        elif len(self._held) < _MAX_HELD:
            self._held.append((next(reversed(self._unanswered), 0), event, text))
            if len(self._held) == _MAX_HELD:
                logs.warning("child_output_dropped", **self._source, cause=f"{_MAX_HELD} lines wait for an answer")

    def _write(self, event: str, text: str) -> None:
        logs.info(event, **self._source, line=self._sensitive.masked(text))

    def _cut_and_masked(self, line: bytes) -> str:
        ends = (
            found.end()
            for found in self._secrets.finditer(line, 0, self.bytes_needed)
            if found.start() < MAX_LOGGED_BYTES
        )
        cut = max([MAX_LOGGED_BYTES, *ends])
        shown = self._secrets.sub(HIDDEN.encode(), line[:cut]).decode(errors="replace")
        return shown + ("..." if len(line) > cut else "")


class ForwardedOutput:
    """Stands in for the log of a client's own server, whose output may quote any of that client's secrets."""

    bytes_needed = 64 << 10

    def __init__(self, to_client: Callable[[bytes], None] | None) -> None:
        self._to_client = to_client

    def add_line(self, event: str, line: bytes | LongLine) -> None:
        if self._to_client:
            self._to_client((line.head if isinstance(line, LongLine) else line)[: self.bytes_needed])

    def _ignore(self, *_: object) -> None:
        """Nothing is masked, so nothing has to be learnt or held back."""

    learn = withhold = call_sent = call_ended = _ignore
