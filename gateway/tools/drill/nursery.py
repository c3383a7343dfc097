"""A process that forks each trial's gateway, so that a start costs no imports, and that outlives the drill to tidy up.

However the drill ends, the kernel closes its end of the pipe. The nursery then kills the gateway, and deletes the
scratch folder.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import socket
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path

import uvloop

from gateway import server
from gateway.config.config import Config
from gateway.telemetry import logs
from gateway.tools.drill import scratch
from gateway.tools.drill.options import CannotDrill

LEDGER = "ledger.db"
LOG = "gateway.log"

_READY = "ready"


class Nursery:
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
def opened(config: Config, to_delete: Path | None) -> Generator[Nursery]:
    """Forks a process that forks each trial's gateway, which saves the imports. Call it before any thread or loop.

    However the drill ends, the kernel closes the pipe. The process then kills the gateway and deletes `to_delete`.
    """
    ours, theirs = multiprocessing.Pipe()

    def work() -> None:
        ours.close()
        _detach()
        try:
            _obey(theirs, config)
        finally:
            if to_delete:
                shutil.rmtree(to_delete, ignore_errors=True)

    pid = _fork(work)
    theirs.close()
    try:
        yield Nursery(ours)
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


def _obey(pipe: Connection, config: Config) -> None:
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
            trial_config = scratch.behind_relay(config, folder / LEDGER, relay_url)
            try:
                if folder != current_folder:
                    listener.close()
                    current_folder, listener = folder, server.listen(scratch.LOOPBACK)
                    empty_ledger = _lay_out(trial_config, folder, empty_ledger)
                pid, problem = _start(trial_config, folder, listener, pipe)
            except (server.CannotStart, OSError) as error:
                pipe.send(("", str(error)))
                continue
            pipe.send((f"http://{scratch.LOOPBACK.host}:{listener.getsockname()[1]}", problem))
    except (EOFError, OSError):
        pass
    finally:
        _kill(pid)


def _lay_out(config: Config, folder: Path, empty_ledger: bytes) -> bytes:
    """Migrates the first trial's ledger, and copies it for the others."""
    if empty_ledger:
        (folder / LEDGER).write_bytes(empty_ledger)
        return empty_ledger
    server.prepare(config)
    return (folder / LEDGER).read_bytes()


def _kill(pid: int) -> int:
    if pid:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return 0


def _start(config: Config, folder: Path, listener: socket.socket, pipe: Connection) -> tuple[int, str | None]:
    ours, theirs = multiprocessing.Pipe()

    async def serve() -> None:
        # A drill's spans and metrics do not belong in the user's collector.
        async with server.running(config, listener, prepared=True, exporting=False):
            theirs.send(_READY)
            await asyncio.Event().wait()

    def work() -> None:
        pipe.close()
        os.dup2(os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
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
