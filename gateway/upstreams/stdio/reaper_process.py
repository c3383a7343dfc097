"""Keeps a warden running, and tells it which process groups are the gateway's."""

import asyncio
import contextlib
import os
import subprocess
import sys

from gateway.upstreams.stdio import reaper


class Custody:
    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._warden: subprocess.Popen[bytes] | None = None

    def ensure_warden(self) -> None:
        """Raises OSError."""
        if self._warden and self._warden.poll() is None:
            return
        self._hang_up()
        self._warden = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
            bufsize=0,
            start_new_session=True,
        )
        for group in self._groups:
            self._tell(b"+%d\n" % group)

    def add(self, group: int) -> None:
        self._groups.add(group)
        self._tell(b"+%d\n" % group)

    def remove(self, group: int) -> None:
        self._groups.discard(group)
        self._tell(b"-%d\n" % group)

    async def close(self) -> None:
        self._hang_up()
        while self._warden and self._warden.poll() is None:
            await asyncio.sleep(0.005)

    def _tell(self, line: bytes) -> None:
        if self._warden and self._warden.stdin and not self._warden.stdin.closed:
            # One that has died is replaced, and told everything, before the next child starts.
            with contextlib.suppress(BrokenPipeError):
                self._warden.stdin.write(line)

    def _hang_up(self) -> None:
        if self._warden and self._warden.stdin:
            self._warden.stdin.close()
