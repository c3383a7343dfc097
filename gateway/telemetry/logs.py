"""The log: one JSON object on each line, so that no text from a peer can forge a line or drive a terminal."""

import asyncio
import contextlib
import json
import logging
import select
import sys
import threading
import traceback
from collections import deque
from collections.abc import Generator
from typing import ClassVar, TextIO

import msgspec

from gateway.times import format_time, system_clock

_LOGGER = logging.getLogger("onceward")

_QUICK = msgspec.json.Encoder(enc_hook=str)
_WRITING = threading.Lock()
_ESCAPING = json.JSONEncoder(default=str, separators=(",", ":"))


class _Own:
    stream: TextIO | None = None
    """Set in a process that is the gateway's alone."""
    waiting: ClassVar[deque[tuple[int, int, str, dict[str, object]]]] = deque()


def routine(event: str, fields: dict[str, object]) -> None:
    """`info`, for the line that every call writes. Those of one round of the event loop go out together."""
    if _Own.stream is None or not _LOGGER.isEnabledFor(logging.INFO):
        return _write(logging.INFO, event, fields)
    _Own.waiting.append((system_clock(), logging.INFO, event, fields))
    if len(_Own.waiting) == 1:
        asyncio.get_running_loop().call_soon(_flush)
    return None


def info(event: str, **fields: object) -> None:
    _write(logging.INFO, event, fields)


def warning(event: str, **fields: object) -> None:
    _write(logging.WARNING, event, fields)


def fault(event: str, error: BaseException, **fields: object) -> None:
    """A bug in the gateway."""
    _write(logging.ERROR, event, fields | _describe(error))


@contextlib.contextmanager
def surviving(event: str) -> Generator[None]:
    """For one round of a loop that must go on for as long as the gateway does."""
    try:
        yield
    except Exception as error:
        fault(event, error)


def _describe(error: BaseException) -> dict[str, object]:
    # The error's text may quote arguments or credentials. Its type and place do not.
    frames = traceback.extract_tb(error.__traceback__)[-6:]
    places = [f"{frame.filename.rpartition('/')[2]}:{frame.lineno} {frame.name}" for frame in frames]
    return {"error": type(error).__name__, "at": places}


def _write(level: int, event: str, fields: dict[str, object]) -> None:
    if not _LOGGER.isEnabledFor(level):
        return
    if _Own.stream:
        _Own.waiting.append((system_clock(), level, event, fields))
        _flush()
    else:
        _LOGGER.handle(_LOGGER.makeRecord(_LOGGER.name, level, "", 0, event, (), None, extra={"fields": fields}))


def _flush() -> None:
    # Workers share the stream, and a pipe keeps only so much of one write together.
    parts = [""]
    with _WRITING:
        while _Own.waiting:
            line = _line(*_Own.waiting.popleft())
            if len(parts[-1]) + len(line) >= select.PIPE_BUF:
                parts.append("")
            parts[-1] += f"{line}\n"
        with contextlib.suppress(OSError, ValueError):
            for part in parts:
                print(part, end="", file=_Own.stream, flush=True)


def _line(moment: int, level: int, event: str, fields: dict[str, object]) -> str:
    head = {"time": format_time(moment), "level": logging.getLevelName(level).lower(), "event": event}
    entry = head | {name: value for name, value in fields.items() if value is not None}
    try:
        line = _QUICK.encode(entry).decode("ascii")
    except (UnicodeError, TypeError):
        return _ESCAPING.encode(entry)
    return line.replace("\x7f", "\\u007f")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        error = _describe(record.exc_info[1]) if record.exc_info and record.exc_info[1] else {}
        return _line(
            int(record.created * 1000), record.levelno, record.getMessage(), getattr(record, "fields", {}) | error
        )


def to_stderr() -> None:
    """Sends the gateway's log, and its libraries' warnings, to standard error."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _LOGGER.setLevel(logging.INFO)
    _Own.stream = sys.stderr
