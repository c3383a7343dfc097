"""Logs what a child prints that is not a message, without its secrets and without flooding the log."""

import json
import os
import re
import time
from collections import deque
from collections.abc import Iterable

from gateway.protocol.jsonvalue import Json
from gateway.telemetry import logs
from gateway.upstreams.stdio.lines import LongLine
from gateway.upstreams.stdio.sensitive import HIDDEN, SensitiveValues

LONGEST_LINE = 2000
LINES_PER_SECOND = 200
_MOST_HELD = 200
# Masking a value such as `1` would hide nothing, and garble every line.
_SHORTEST_SECRET = 4


class Chatter:
    def __init__(self, upstream: str, pid: int, secrets: Iterable[str], sensitive: SensitiveValues) -> None:
        self._sensitive = sensitive
        self._source = {"upstream": upstream, "pid": pid}
        spellings = {
            os.fsencode(spelling)
            for secret in secrets
            for spelling in (*map(str.strip, secret.splitlines()), json.dumps(secret)[1:-1])
            if len(spelling) >= _SHORTEST_SECRET
        }
        self._secrets = re.compile(b"|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or b"(?!)")
        self.needs = LONGEST_LINE + max(map(len, spellings), default=0)
        """How much of a line it takes to recognise a secret that the cut would split."""
        self._second = 0
        self._lines = 0
        self._withholding = False
        self._unanswered: dict[int, None] = {}
        """The numbers of the calls whose results may yet name a sensitive value, oldest first."""
        self._held: deque[tuple[int, str, str]] = deque()
        """Each line that waits for them: the latest such call when it was printed, its event and its text."""

    def learn(self, message: Json, raw: bytes) -> None:
        """Takes each message to the child or from it."""
        if not self._sensitive.learn(message, raw):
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
        oldest = next(iter(self._unanswered), None)
        while self._held and (oldest is None or self._held[0][0] < oldest):
            self._write(*self._held.popleft()[1:])

    def log(self, event: str, line: bytes | LongLine) -> None:
        if self._withholding:
            return
        if (second := int(time.monotonic())) != self._second:
            self._second, self._lines = second, 0
        self._lines += 1
        if self._lines == LINES_PER_SECOND + 1:
            logs.warning("child_output_dropped", **self._source, cause=f"over {LINES_PER_SECOND} lines in a second")
        if self._lines > LINES_PER_SECOND:
            return
        text = self._shown(line.head if isinstance(line, LongLine) else line)
        if not self._unanswered:
            self._write(event, text)
        elif len(self._held) < _MOST_HELD:
            self._held.append((next(reversed(self._unanswered)), event, text))
            if len(self._held) == _MOST_HELD:
                logs.warning("child_output_dropped", **self._source, cause=f"{_MOST_HELD} lines wait for an answer")

    def _write(self, event: str, text: str) -> None:
        logs.info(event, **self._source, line=self._sensitive.masked(text))

    def _shown(self, line: bytes) -> str:
        ends = (found.end() for found in self._secrets.finditer(line, 0, self.needs) if found.start() < LONGEST_LINE)
        cut = max([LONGEST_LINE, *ends])
        shown = self._secrets.sub(HIDDEN.encode(), line[:cut]).decode(errors="replace")
        return shown + ("..." if len(line) > cut else "")
