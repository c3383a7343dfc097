"""Keeps the program in reaper.py running, and tells it which process groups are the gateway's."""

import asyncio
import contextlib
import os
import subprocess
import sys

from gateway.upstreams.stdio import reaper


class Reaper:
    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def ensure_running(self) -> None:
        """Raises OSError."""
        if self._process and self._process.poll() is None:
            return
        self._close_pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
            bufsize=0,
            start_new_session=True,
        )
        for group in self._groups:
            self._send(b"+%d\n" % group)

    def add(self, group: int) -> None:
        self._groups.add(group)
        self._send(b"+%d\n" % group)

    def remove(self, group: int) -> None:
        self._groups.discard(group)
        self._send(b"-%d\n" % group)

    async def close_if_unused(self) -> None:
        if not self._groups:
            await self.close()

    async def close(self) -> None:
        self._close_pipe()
        process, self._process = self._process, None
        while process and process.poll() is None:
            await asyncio.sleep(0.005)

    def _send(self, line: bytes) -> None:
        if self._process and self._process.stdin and not self._process.stdin.closed:
            # A reaper that has died is soon replaced, and told everything.
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(line)

    def _close_pipe(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()


REAPER = Reaper()
"""One for all upstreams, since each is a Python process."""
