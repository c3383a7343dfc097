"""Runs a gateway as the main program: signals, the start-up log, and workers."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable

import uvloop

from gateway import server, workers
from gateway.config.config import Config, StdioServer
from gateway.fronts import http
from gateway.telemetry import logs
from gateway.upstreams.survey import log_effects


def serve(config: Config, reload: Callable[[], Config] | None, worker_count: int = 1) -> int:
    """Serves until a signal, and gives the exit status. With no file, `reload` is None. Raises CannotStart."""
    logs.to_stderr()
    raise_file_limit()
    listener = server.listen(config.listen)
    server.prepare(config)
    if worker_count == 1:
        uvloop.run(_serve(config, reload, listener))
        return 0
    if stdio := [name for name, upstream in config.upstreams.items() if isinstance(upstream.server, StdioServer)]:
        advice = "An MCP session with a stdio server lives in one worker, and the others answer it 404. Use one worker."
        logs.warning("stdio_with_workers", upstreams=stdio, advice=advice)

    def work(stop_fd: int) -> None:
        try:
            uvloop.run(_serve(config, reload, listener, stop_fd))
        except server.CannotStart as error:
            logs.warning("cannot_start", cause=str(error))
            sys.exit(workers.CANNOT_START)

    return workers.supervise(worker_count, work)


def raise_file_limit() -> None:
    """Each call in flight takes two descriptors, and the usual soft limit is below what the limits allow."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def stop_on_signals(stop: asyncio.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)


def collect_garbage_seldom() -> None:
    """Start-up objects live for ever, and a call's objects are freed when it ends."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


async def _serve(
    config: Config, reload: Callable[[], Config] | None, listener: socket.socket, stop_fd: int | None = None
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    stop_on_signals(stop)
    if stop_fd is not None:
        loop.add_reader(stop_fd, stop.set)
    async with server.running(config, listener, prepared=True, reload=reload) as running:
        gateway, database = running.gateway, running.gateway.ledger.database
        collect_garbage_seldom()
        logs.info("ledger", ledger=database.name, deduplicates_with=database.reach, encrypted=bool(config.ledger_keys))
        for name, upstream in config.upstreams.items():
            logs.info(
                "serving",
                upstream=name,
                url=f"{running.url}{http.PATH}/{name}",
                mode=upstream.mode,
                pid=os.getpid(),
            )
            if reload is None:
                gateway.spawn(log_effects(upstream))
        await stop.wait()
        if stop_fd is not None:
            loop.remove_reader(stop_fd)
        else:
            loop.add_signal_handler(signal.SIGINT, gateway.hurry)
        logs.info("stopping", writes_in_flight=len(gateway.writes_in_flight))
