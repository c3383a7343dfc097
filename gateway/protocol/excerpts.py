"""The two ends of a message that is too large to keep, which are enough to tell how a write ended."""

import json
import re

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json

_END_BYTES = 4096
_MOST_BYTES = 1 << 30
_OPENING = re.compile(
    rb'(?:data: ?)?\s*\{(?:\s*"(?:jsonrpc|id)"\s*:\s*(?:"(?:[^"\\]|\\.)*"|[^,"{\[]+)\s*,)*\s*"(result|error)"\s*:\s*\{'
)
# Matched at any depth, which errs toward `errored` and `unknown`. A quote inside a string has a backslash before it.
_IS_ERROR = re.compile(rb'"isError"\s*:\s*true')
_NOT_FINAL = re.compile(rb'"resultType"\s*:\s*"(?!complete")[^"]*"|"task"\s*:\s*\{')
_OVERLAP_BYTES = 256


class Excerpt:
    def __init__(self, start: bytes) -> None:
        self._head = self._tail = b""
        self._size = 0
        self._has_error = False
        self.is_final = True
        """False if the message may be a request for input or a task's handle."""
        self.add(start)

    def add(self, more: bytes) -> None:
        window = self._tail[-_OVERLAP_BYTES:] + more
        self._has_error |= _IS_ERROR.search(window) is not None
        self.is_final &= _NOT_FINAL.search(window) is None
        self._head += more[: _END_BYTES - len(self._head)]
        self._tail = (self._tail + more[-_END_BYTES:])[-_END_BYTES:]
        self._size += len(more)

    @property
    def endless(self) -> bool:
        return self._size > _MOST_BYTES

    @property
    def is_answer(self) -> bool:
        return not self.endless and _OPENING.match(self._head) is not None and self._tail.rstrip().endswith(b"}")

    def bears(self, request_id: Json) -> bool:
        """Whether the message has that request's id, either before or after its result."""
        spellings = {jsonvalue.encode(request_id), json.dumps(request_id, default=str).encode()}
        member = rb'"id"\s*:\s*(?:%s)\s*' % b"|".join(map(re.escape, spellings))
        opening = _OPENING.match(self._head)
        closing = member + rb'(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*\Z'
        return bool((opening and re.search(member + b",", opening[0])) or re.search(closing, self._tail))

    @property
    def failed(self) -> bool:
        opening = _OPENING.match(self._head)
        return self._has_error or bool(opening and opening[1] == b"error")
