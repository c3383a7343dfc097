"""Keeps what stdio servers say on stderr while a command runs them, as there is then no gateway's log to hold it."""

import contextlib
import logging
from collections import deque
from collections.abc import Generator

# Node prints its cause above a stack and a version.
_MOST_LINES = 20


class LastLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._first_process: dict[str, tuple[int, deque[str]]] = {}
        """By upstream, the id and lines of its first process. Later ones, for other eras, are ignored."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg == "child_stderr" and (fields := vars(record)["fields"])["line"].strip():
            pid, lines = self._first_process.setdefault(fields["upstream"], (fields["pid"], deque(maxlen=_MOST_LINES)))
            if pid == fields["pid"]:
                lines.append(fields["line"].rstrip())

    def of(self, upstream: str) -> tuple[str, ...]:
        return tuple(self._first_process[upstream][1]) if upstream in self._first_process else ()


@contextlib.contextmanager
def kept() -> Generator[LastLines]:
    """Captures the gateway's log. Without a handler, Python would print its other events among the command's output."""
    log, handler = logging.getLogger("onceward"), LastLines()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield handler
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
