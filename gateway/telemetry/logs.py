"""The log: one JSON object on each line, so that no text from a peer can forge a line or drive a terminal."""

import asyncio
import contextlib
import functools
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

_FAST_ENCODER = msgspec.json.Encoder(enc_hook=str)
_WRITE_LOCK = threading.Lock()
_ASCII_ENCODER = json.JSONEncoder(default=str, separators=(",", ":"))


class _DirectOutput:
    """Lets a gateway that has its process to itself write lines without the cost of `logging`."""

    stream: TextIO | None = None
    waiting: ClassVar[deque[tuple[int, int, str, dict[str, object]]]] = deque()


def routine(event: str, fields: dict[str, object]) -> None:
    """Like `info`, for the line that every call logs. The lines of one event loop round are written together."""
    if _DirectOutput.stream is None or not _LOGGER.isEnabledFor(logging.INFO):
        return _write(logging.INFO, event, fields)
    _DirectOutput.waiting.append((system_clock(), logging.INFO, event, fields))
    if len(_DirectOutput.waiting) == 1:
        asyncio.get_running_loop().call_soon(_flush)
    return None


def info(event: str, **fields: object) -> None:
    _write(logging.INFO, event, fields)


def warning(event: str, **fields: object) -> None:
    _write(logging.WARNING, event, fields)


def fault(event: str, error: BaseException, **fields: object) -> None:
    """Logs an exception that is a bug in the gateway."""
    _write(logging.ERROR, event, fields | _error_fields(error))


@contextlib.contextmanager
def log_and_continue(event: str) -> Generator[None]:
    """Logs and swallows an exception, so that a background loop goes on to its next round."""
    try:
        yield
    except Exception as error:
        fault(event, error)


def _error_fields(error: BaseException) -> dict[str, object]:
    # The error's text may quote arguments or credentials. Its type and place do not.
    frames = traceback.extract_tb(error.__traceback__)[-6:]
    places = [f"{frame.filename.rpartition('/')[2]}:{frame.lineno} {frame.name}" for frame in frames]
    return {"error": type(error).__name__, "at": places}


def _write(level: int, event: str, fields: dict[str, object]) -> None:
    if not _LOGGER.isEnabledFor(level):
        return
    if _DirectOutput.stream:
        _DirectOutput.waiting.append((system_clock(), level, event, fields))
        _flush()
    else:
        _LOGGER.handle(_LOGGER.makeRecord(_LOGGER.name, level, "", 0, event, (), None, extra={"fields": fields}))


def _flush() -> None:
    # Workers share the stream, and a write to a pipe is atomic only up to PIPE_BUF bytes.
    parts = [""]
    with _WRITE_LOCK:
        while _DirectOutput.waiting:
            line = _format_line(*_DirectOutput.waiting.popleft())
            if len(parts[-1]) + len(line) >= select.PIPE_BUF:
                parts.append("")
            parts[-1] += f"{line}\n"
        with contextlib.suppress(OSError, ValueError):
            for part in parts:
                print(part, end="", file=_DirectOutput.stream, flush=True)


@functools.cache
def _level_name(level: int) -> str:
    return logging.getLevelName(level).lower()


def _format_line(moment: int, level: int, event: str, fields: dict[str, object]) -> str:
    entry: dict[str, object] = {"time": format_time(moment), "level": _level_name(level), "event": event}
    for name, value in fields.items():
        if value is not None:
            entry[name] = value
    try:
        line = _FAST_ENCODER.encode(entry).decode("ascii")
    except (UnicodeError, TypeError):
        return _ASCII_ENCODER.encode(entry)
    return line.replace("\x7f", "\\u007f")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        error = _error_fields(record.exc_info[1]) if record.exc_info and record.exc_info[1] else {}
        return _format_line(
            int(record.created * 1000), record.levelno, record.getMessage(), getattr(record, "fields", {}) | error
        )


def to_stderr() -> None:
    """Sends the gateway's log, and its libraries' warnings, to standard error."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _LOGGER.setLevel(logging.INFO)
    _DirectOutput.stream = sys.stderr
