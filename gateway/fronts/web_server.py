"""Runs uvicorn as one task of a program that handles signals itself."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator, Generator

import uvicorn


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """uvicorn would close the listener at once. Writes in flight still need it, for input and for retries."""
        yield


@contextlib.asynccontextmanager
async def running(options: uvicorn.Config, listener: socket.socket) -> AsyncGenerator[None]:
    server = _Server(options)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        while not (server.started or serving.done()):
            await asyncio.sleep(0.005)
        yield
    finally:
        server.should_exit = True
        await serving
