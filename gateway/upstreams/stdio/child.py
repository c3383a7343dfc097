"""One server process and its pipes, from its start until nothing of its process group is left.

The pipes are driven directly. asyncio's pipes buffer what they are given, and so cannot say that nothing was written.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, cast

from gateway.config import credentials, network
from gateway.config.config import StdioServer
from gateway.protocol.jsonvalue import Json
from gateway.telemetry import logs
from gateway.upstreams.stdio.output import ForwardedOutput, LineSplitter, LongLine, OutputLog, SensitiveValues
from gateway.upstreams.stdio.reaper import signal_group
from gateway.upstreams.stdio.reaper_process import REAPER
from gateway.upstreams.transport import NotSent

INHERITED: tuple[str, ...] = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
# In a company's network, `npx` needs the proxy and the CA.
INHERITED += network.VARIABLES

SEE_THE_LOG = " (the gateway's log has its stderr)"

_EXIT_SECONDS = 2.0
"""How long a process gets to exit after its input closes. The official SDKs give it as long."""
_SIGNAL_SECONDS = 1.0
_POLL_SECONDS = 0.25
_CHUNK = 1 << 16
_MAX_UNWRITTEN = 1 << 20
_CHUNKS_IN_A_PIPE = 16


@dataclass(frozen=True)
class OnBehalf:
    """For a server that runs on behalf of a client of `onceward connect`. Its `env` is then its whole environment."""

    umask: int
    to_client: Callable[[bytes], None] | None = None
    """Takes each line of its stderr. None if the process is for the gateway's own calls, and has no client."""
    roots: Json = None
    """What the gateway answers to roots/list in its own MCP sessions."""


def _inherited() -> dict[str, str]:
    """A proxy's login stays the gateway's secret."""
    found = {name: os.environ[name] for name in INHERITED if name in os.environ}
    return {name: value for name, value in found.items() if name not in network.VARIABLES or "@" not in value}


def _start(server: StdioServer, behalf: OnBehalf | None) -> subprocess.Popen[bytes]:
    if not server.command:
        raise NotSent("it is from_client, and no client has it open")
    try:
        REAPER.ensure_running()
        process = subprocess.Popen(
            server.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=server.cwd,
            env=({} if behalf else _inherited()) | dict(server.env),
            umask=behalf.umask if behalf else -1,
            bufsize=0,
            # Its own process group holds whatever it starts, and does not get the terminal's Ctrl-C in mid-write.
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise NotSent(_start_failure(server, error)) from error
    REAPER.add(process.pid)
    return process


def _start_failure(server: StdioServer, error: OSError | ValueError) -> str:
    if not server.cwd.is_dir():
        return "the folder that its cwd names does not exist"
    # The arguments may hold secrets, even where a whole command line was given as the program.
    program, *more = server.command[0].split() or [""]
    name = f'its command "{os.path.basename(program)}{" ..." if more else ""}"'
    if isinstance(error, FileNotFoundError):
        advice = "no shell runs it, so list each argument by itself" if more else "install it, or give its full path"
        return f"{name} was not found ({advice})"
    return f"{name} could not be started ({error.strerror if isinstance(error, OSError) else 'it has a NUL in it'})"


class Child:
    def __init__(
        self,
        upstream: str,
        server: StdioServer,
        behalf: OnBehalf | None,
        max_line_bytes: int,
        send_timeout: float,
        sensitive: SensitiveValues,
    ) -> None:
        """Raises NotSent."""
        self.send_timeout = send_timeout
        """Seconds that a request may wait for its first byte to be written, so that none begins after it timed out."""
        self._upstream = upstream
        self.behalf = behalf
        self._loop = asyncio.get_running_loop()
        self._process = process = _start(server, behalf)
        self.log = (
            ForwardedOutput(behalf.to_client)
            if behalf
            else OutputLog(upstream, process.pid, credentials.of_server(server.command, server.env), sensitive)
        )
        pipes = cast(list[IO[bytes]], [process.stdin, process.stdout, process.stderr])
        self._stdin, self._stdout, self._stderr = pipes
        for pipe in pipes:
            os.set_blocking(pipe.fileno(), False)
        head_bytes = self.log.bytes_needed
        self._lines = {
            self._stdout: LineSplitter(max_line_bytes, head_bytes),
            self._stderr: LineSplitter(head_bytes, head_bytes),
        }
        self._reading = True
        self._unwritten = bytearray()
        self._writable = asyncio.Event()
        self.ending = False
        self._began_to_end = asyncio.Event()
        self._stopped_for: str | None = None
        self._has_printed = self._was_a_launcher = False

    @property
    def alive(self) -> bool:
        if (status := self._process.poll()) == 0 and not self._has_printed:
            # It has started the real server on its pipes, or else those pipes are about to close.
            self._was_a_launcher = True
        return not self.ending and (status is None or self._was_a_launcher)

    @property
    def _cause(self) -> str:
        status = self._process.poll()
        where = "" if status is None or self.behalf else SEE_THE_LOG
        return self._stopped_for or _exit_cause(status) + where

    async def run(self, on_line: Callable[[bytes | LongLine], None]) -> str:
        """Passes on each line of stdout until the process has gone, and then says why it went."""
        logs.info("child_started", upstream=self._upstream, pid=self._process.pid)
        self._on_line = on_line
        readers = {self._stdout: on_line, self._stderr: lambda line: self.log.add_line("child_stderr", line)}
        for pipe, reader in readers.items():
            self._loop.add_reader(pipe.fileno(), self._read, pipe, reader)
        try:
            # Its stdout closing is the usual sign, but a process that it started may hold that open.
            while self.alive:
                with contextlib.suppress(OSError):
                    # The reaper may have been killed.
                    REAPER.ensure_running()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._began_to_end.wait()
            self.stop(None)
            await self._end_group()
        finally:
            self.stop(None)
            signal_group(self._process.pid, signal.SIGKILL)
            REAPER.remove(self._process.pid)
            for pipe, reader in readers.items():
                self._read_the_rest(pipe, reader)
        logs.info("child_ended", upstream=self._upstream, pid=self._process.pid, cause=self._cause)
        return self._cause

    def set_reading(self, reading: bool) -> None:
        """Pauses or resumes the reading of stdout."""
        if reading == self._reading or self._stdout.closed:
            return
        self._reading = reading
        if reading:
            self._loop.add_reader(self._stdout.fileno(), self._read, self._stdout, self._on_line)
        else:
            self._loop.remove_reader(self._stdout.fileno())

    def stop(self, cause: str | None) -> None:
        """Starts to shut the process down. `cause` is None if it exited or closed a pipe by itself."""
        if not self.ending:
            self.ending, self._stopped_for = True, cause
            self._began_to_end.set()
            self._close_input()

    async def ready(self) -> None:
        """Waits until the last line is all in the pipe, so that at most one is buffered for a stuck child."""
        if not self._unwritten:
            return
        try:
            async with asyncio.timeout(self.send_timeout):
                while self._unwritten:
                    self._writable.clear()
                    await self._writable.wait()
        except TimeoutError:
            raise NotSent("its process is not reading its input") from None
        if not self.alive:
            raise NotSent(self._cause)

    def write(self, line: bytes) -> None:
        """For a child that was `alive` when it was chosen. Raises NotSent.

        Once begun, a line is finished whatever becomes of its sender: half would spoil the next.
        """
        if self.ending:
            raise NotSent(self._cause)
        if len(self._unwritten) > _MAX_UNWRITTEN:
            raise NotSent("its process is not reading its input")
        waiting = bool(self._unwritten)
        self._unwritten += line + b"\n"
        if not (waiting or self._flush()):
            raise NotSent(self._cause)
        if self._unwritten and not waiting:
            self._loop.add_writer(self._stdin.fileno(), self._write_the_rest)

    def _write_the_rest(self) -> None:
        if self._flush() and not self._unwritten:
            self._loop.remove_writer(self._stdin.fileno())
            self._writable.set()

    def _flush(self) -> bool:
        try:
            del self._unwritten[: os.write(self._stdin.fileno(), self._unwritten)]
        except BlockingIOError:
            pass
        except OSError:
            self.stop(None)
            return False
        return True

    def _close_input(self) -> None:
        self._loop.remove_writer(self._stdin.fileno())
        self._stdin.close()
        self._unwritten = bytearray()
        self._writable.set()

    def _read(self, pipe: IO[bytes], reader: Callable[[bytes | LongLine], None]) -> bool:
        """Passes on the lines of one chunk. Returns whether there may be more to read."""
        try:
            chunk = os.read(pipe.fileno(), _CHUNK)
        except BlockingIOError:
            return False
        if pipe is self._stdout and not self._has_printed:
            # A launcher that has exited must be noticed before its server's first output.
            self._has_printed = self.alive and b"{" in chunk
        for line in self._lines[pipe].feed(chunk or b"\n"):
            reader(line)
        if not chunk:
            self._loop.remove_reader(pipe.fileno())
        if pipe is self._stdout and (not chunk or self._lines[pipe].endless):
            self.stop("it was stopped for printing a line with no end" if chunk else None)
        return bool(chunk)

    def _read_the_rest(self, pipe: IO[bytes], reader: Callable[[bytes | LongLine], None]) -> None:
        for _ in range(_CHUNKS_IN_A_PIPE):
            if not self._read(pipe, reader):
                break
        self._loop.remove_reader(pipe.fileno())
        pipe.close()

    async def _end_group(self) -> None:
        group = self._process.pid

        def all_gone() -> bool:
            return self._process.poll() is not None and not signal_group(group, 0)

        await self._until(all_gone if self._was_a_launcher else lambda: self._process.poll() is not None, _EXIT_SECONDS)
        if signal_group(group, signal.SIGTERM):
            await self._until(all_gone)
            signal_group(group, signal.SIGKILL)
            await self._until(lambda: self._process.poll() is not None)

    async def _until(self, done: Callable[[], bool], seconds: float = _SIGNAL_SECONDS) -> None:
        deadline, pause = self._loop.time() + seconds, 0.001
        while not done() and self._loop.time() < deadline:
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)


def _exit_cause(status: int | None) -> str:
    if status is None:
        return "its process closed its input or its output"
    how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
    return f"its process {how}"
