"""Runs another process, and reads its CPU time and memory."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path

from bench.checks import Invalid
from bench.forking import Forked

Process = asyncio.subprocess.Process | Forked

_STOP_SECONDS = 30
_QUIET_SECONDS = 0.1
_QUIET_SHARE = 0.02
_MOST_QUIET_TRIES = 300


@contextlib.asynccontextmanager
async def started(
    module: str, arguments: Sequence[str], environment: Mapping[str, str], log: Path, preload: Sequence[str] = ()
) -> AsyncGenerator[Process]:
    """Runs `python -m module`. With `preload`, it is forked from a process that has only imported those modules."""
    if preload:
        log.write_bytes(b"")
    command = [sys.executable, "-m", module, *arguments]
    async with (
        _ending(Forked(module, arguments, environment, log, preload))
        if preload
        else running(command, environment, log) as process
    ):
        yield process


@contextlib.asynccontextmanager
async def running(command: Sequence[str], environment: Mapping[str, str], log: Path) -> AsyncGenerator[Process]:
    with log.open("wb") as file:
        # Its input stays open, since supergateway exits when that ends.
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=subprocess.PIPE, stdout=file, stderr=file
        )
    async with _ending(process):
        yield process


@contextlib.asynccontextmanager
async def _ending(process: Process) -> AsyncGenerator[Process]:
    try:
        yield process
    finally:
        send_signal(process, signal.SIGTERM)
        send_signal(process, signal.SIGCONT)
        try:
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        except TimeoutError:
            send_signal(process, signal.SIGKILL)
            await process.wait()
        except asyncio.CancelledError:
            send_signal(process, signal.SIGKILL)
            raise


def send_signal(process: Process, number: signal.Signals) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def cpu_seconds(pid: int) -> float:
    """User and system time, of all its threads."""
    if sys.platform == "linux":
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise Invalid(f"process {pid} has exited")
        return time.clock_gettime(clock.value)
    shown = subprocess.run(["ps", "-o", "time=", "-p", str(pid)], capture_output=True, text=True, check=True).stdout
    return sum(float(part) * 60.0**place for place, part in enumerate(reversed(shown.split(":"))))


def resident_bytes(pids: Sequence[int]) -> int:
    shown = (
        subprocess.run(["ps", "-o", "rss=", "-p", str(pid)], capture_output=True, text=True, check=True) for pid in pids
    )
    return sum(int(it.stdout) * 1024 for it in shown)


async def cpu_seconds_at_rest(pids: Sequence[int]) -> float:
    """Waits until they are idle, so that work put off until after an answer is counted too."""
    if not pids:
        return 0
    last = sum(map(cpu_seconds, pids))
    for _ in range(_MOST_QUIET_TRIES):
        await asyncio.sleep(_QUIET_SECONDS)
        before, last = last, sum(map(cpu_seconds, pids))
        if last - before < _QUIET_SECONDS * _QUIET_SHARE:
            return last
    raise Invalid("the proxy stays busy with no calls to serve")
