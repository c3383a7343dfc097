"""The processes of a drill: each trial's gateway, and the user's programs. None outlives the drill."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import uvloop

from gateway import server
from gateway.config.config import Config
from gateway.telemetry import logs
from gateway.tools.drill.configuration import LOOPBACK, CannotDrill, behind_relay
from gateway.upstreams.stdio.reaper import signal_group
from gateway.upstreams.stdio.reaper_process import Reaper

LEDGER_FILE = "ledger.db"
_GATEWAY_LOG = "gateway.log"

_READY = "ready"
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2
_TAIL_BYTES, _TAIL_LINES, _LONGEST_LINE = 8192, 8, 200


class GatewayLauncher:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._lock = asyncio.Lock()

    async def start(self, folder: Path, relay_url: str) -> str:
        """Kills the running gateway, starts a new one and returns its URL. In the same folder the port is kept."""
        try:
            async with self._lock:
                url, problem = await asyncio.to_thread(self._request_start, folder, relay_url)
        except (EOFError, OSError):
            raise CannotDrill("the process that starts the drill's gateways has died") from None
        if problem:
            raise CannotDrill(f"the drill's gateway cannot start: {problem}")
        return url

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(None)

    def _request_start(self, folder: Path, relay_url: str) -> tuple[str, str | None]:
        self._pipe.send((folder, relay_url))
        answer: tuple[str, str | None] = self._pipe.recv()
        return answer


@contextlib.contextmanager
def gateway_launcher(config: Config, to_delete: Path | None) -> Generator[GatewayLauncher]:
    """Forks a process that forks each trial's gateway, which saves the imports. Call it before any thread or loop.

    However the drill ends, the kernel closes the pipe. The process then kills the gateway and deletes `to_delete`.
    """
    ours, theirs = multiprocessing.Pipe()

    def work() -> None:
        ours.close()
        _detach()
        try:
            _serve_requests(theirs, config)
        finally:
            if to_delete:
                shutil.rmtree(to_delete, ignore_errors=True)

    pid = _fork(work)
    theirs.close()
    try:
        yield GatewayLauncher(ours)
    finally:
        ours.close()
        os.waitpid(pid, 0)


def _fork(work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
    finally:
        os._exit(0)


def _detach() -> None:
    """Detaches from the terminal's Ctrl-C, and from pipes whose readers would wait for this process."""
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)


def _serve_requests(pipe: Connection, config: Config) -> None:
    pid, current_folder, listener, empty_ledger = 0, None, socket.socket(), b""
    # Otherwise each gateway's first collection copies all the pages that it shares with this process.
    gc.freeze()
    try:
        while True:
            request = pipe.recv()
            pid = _kill(pid)
            if request is None:
                continue
            folder, relay_url = request
            trial_config = behind_relay(config, folder / LEDGER_FILE, relay_url)
            try:
                if folder != current_folder:
                    listener.close()
                    current_folder, listener = folder, server.listen(LOOPBACK)
                    empty_ledger = _create_ledger(trial_config, folder, empty_ledger)
                pid, problem = _start_gateway(trial_config, folder, listener, pipe)
            except (server.CannotStart, OSError) as error:
                pipe.send(("", str(error)))
                continue
            pipe.send((f"http://{LOOPBACK.host}:{listener.getsockname()[1]}", problem))
    except (EOFError, OSError):
        pass
    finally:
        _kill(pid)


def _create_ledger(config: Config, folder: Path, empty_ledger: bytes) -> bytes:
    """Migrates the first trial's ledger, and copies it for the others."""
    if empty_ledger:
        (folder / LEDGER_FILE).write_bytes(empty_ledger)
        return empty_ledger
    server.prepare(config)
    return (folder / LEDGER_FILE).read_bytes()


def _kill(pid: int) -> int:
    if pid:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return 0


def _start_gateway(config: Config, folder: Path, listener: socket.socket, pipe: Connection) -> tuple[int, str | None]:
    ours, theirs = multiprocessing.Pipe()

    async def serve() -> None:
        # A drill's spans and metrics do not belong in the user's collector.
        async with server.running(config, listener, prepared=True, exporting=False):
            theirs.send(_READY)
            await asyncio.Event().wait()

    def work() -> None:
        pipe.close()
        os.dup2(os.open(folder / _GATEWAY_LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
        logs.to_stderr()
        try:
            uvloop.run(serve())
        except server.CannotStart as error:
            theirs.send(str(error))

    pid = _fork(work)
    theirs.close()
    with ours:
        try:
            message = ours.recv()
        except EOFError:
            message = "its process died"
    return pid, None if message == _READY else message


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
async def run_program(
    command: Sequence[str], environment: Mapping[str, str], log: Path, reaper: Reaper
) -> AsyncGenerator[Program]:
    """Runs a user's program in a process group that ends with the block, or with the drill. Raises CannotDrill."""
    try:
        reaper.ensure_running()
        with log.open("ab") as output:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
    except OSError as error:
        raise CannotDrill(f"cannot start {command[0]}: {error.strerror}") from None
    reaper.add(process.pid)
    program = Program(process)
    try:
        yield program
    finally:
        await program.end()
        reaper.remove(process.pid)


def last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return [line[:_LONGEST_LINE] for line in lines if line.strip()][-_TAIL_LINES:]


def describe_exit(status: int | None) -> str:
    if status is None:
        return "did not end within --timeout"
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
