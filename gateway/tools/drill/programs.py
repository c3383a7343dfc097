"""Runs the user's programs, each in a process group that ends with it, or with the drill."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path

from gateway.tools.drill.options import CannotDrill
from gateway.upstreams.stdio.reaper import signal_group
from gateway.upstreams.stdio.reaper_process import Custody

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2
_TAIL_BYTES, _TAIL_LINES, _LONGEST_LINE = 8192, 8, 200


class Program:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._ended = False

    @property
    def status(self) -> int | None:
        return self._process.poll()

    async def wait(self, seconds: float) -> int | None:
        """The exit status, or None if the program is still running after `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.status is None:
                    await asyncio.sleep(_POLL_SECONDS)
        return self.status

    async def end(self) -> None:
        """Sends SIGTERM to the program's process group, and then kills what is left."""
        if self._ended:
            return
        try:
            signal_group(self._process.pid, signal.SIGTERM)
            await self.wait(_GRACE_SECONDS)
        finally:
            signal_group(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._ended = True


@contextlib.asynccontextmanager
async def started(
    command: Sequence[str], environment: Mapping[str, str], log: Path, custody: Custody
) -> AsyncGenerator[Program]:
    """Runs a user's program in a process group that ends with the block, or with the drill. Raises CannotDrill."""
    try:
        custody.ensure_warden()
        with log.open("ab") as output:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
    except OSError as error:
        raise CannotDrill(f"cannot start {command[0]}: {error.strerror}") from None
    custody.add(process.pid)
    program = Program(process)
    try:
        yield program
    finally:
        await program.end()
        custody.remove(process.pid)


def last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return [line[:_LONGEST_LINE] for line in lines if line.strip()][-_TAIL_LINES:]


def ending(status: int | None) -> str:
    if status is None:
        return "did not end within --timeout"
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
