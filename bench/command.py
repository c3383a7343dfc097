"""Runs a benchmark in a scratch folder, and lets it clean up however it ends."""

import asyncio
import contextlib
import resource
import signal
import sys
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import uvloop

from bench.checks import Invalid

_T = TypeVar("_T")

# Not the system's temporary folder: that is often in memory, where a durable write costs too little.
_SCRATCH = Path(__file__).parents[1] / ".cache"
_SOCKETS = 8192


def run(benchmark: Callable[[Path], Coroutine[Any, Any, _T]]) -> _T:
    """Exits with 1 if the benchmark raises Invalid, or is told to stop."""
    _allow_sockets()
    _SCRATCH.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=_SCRATCH) as folder:
            return uvloop.run(_until_signalled(benchmark(Path(folder))))
    except* Invalid as errors:
        failure = f"the benchmark failed: {_first(errors)}"
    except* asyncio.CancelledError:
        failure = "the benchmark was stopped"
    sys.exit(failure)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _until_signalled(benchmark: Coroutine[Any, Any, _T]) -> _T:
    task = asyncio.create_task(benchmark)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A second cancellation would cut the cleaning up short.
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    return await task


def _allow_sockets() -> None:
    """Each connection takes two sockets here and two in the proxy. macOS starts with a limit of 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _SOCKETS:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_SOCKETS, hard))
