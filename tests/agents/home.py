"""A user's scratch home, and programs run in it with nothing from this process's environment."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from tests.external.programs import CHECKOUT


class Home:
    """Leaving the `async with` kills what was started in it."""

    def __init__(self, path):
        self.path = path
        self.project = path / "project"
        self.project.mkdir(parents=True)
        # The first of these has `onceward`.
        programs = [Path(sys.executable).parent, Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
        self.environment = {"HOME": str(path), "PATH": ":".join(map(str, programs)), "PYTHONPATH": str(CHECKOUT)}
        self._processes = []
        self._numbers = itertools.count()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    async def start(self, *command, environment=None, folder=None, piped=False):
        """A process, with `.printed()` besides. With `piped`, its stdin and stdout are the caller's to use."""
        log = self.path.with_name(f"program-{next(self._numbers)}.log")
        with log.open("wb") as file:
            process = await asyncio.create_subprocess_exec(
                *map(str, command),
                cwd=folder or self.project,
                env=self.environment | (environment or {}),
                stdin=asyncio.subprocess.PIPE if piped else asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE if piped else file,
                stderr=file,
                start_new_session=True,
                limit=2**24,
            )
        process.printed = log.read_text
        self._processes.append(process)
        return process

    async def run(self, *command, **options):
        """Gives what it printed, on both streams. It must succeed."""
        process = await self.start(*command, **options)
        assert await process.wait() == 0, process.printed()
        return process.printed()
