"""`onceward connect` as a proxy that can be measured: its own process and the shared gateway."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator
from pathlib import Path

from bench import connect, proxies
from bench.checks import Invalid
from bench.proxies import Proxy, RunAudit, StdioServer
from gateway.connect import gateways

_ANSWER_SECONDS = 120


class _Pipe:
    """Calls over a process's standard streams, any number at once."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._asks, self._answers = process.stdin, process.stdout
        self._waiting: dict[str, asyncio.Future[bytes]] = {}

    async def send(self, request_id: str, request: bytes) -> tuple[int, bytes]:
        answer = self._waiting[request_id] = asyncio.get_running_loop().create_future()
        self._asks.write(request + b"\n")
        async with asyncio.timeout(_ANSWER_SECONDS):
            return 200, await answer

    async def read_answers(self) -> None:
        async for line in self._answers:
            answer = self._waiting.pop(json.loads(line).get("id"), None)
            if answer and not answer.done():
                answer.set_result(line)


@contextlib.asynccontextmanager
async def through_connect(parent: Path) -> AsyncGenerator[Proxy]:
    folder = parent / "connect"
    folder.mkdir()
    file, server = folder / gateways.FILE_NAME, StdioServer(folder / "arrivals")
    file.write_text(json.dumps({"upstreams": {"bench": {"from_client": True, "tools": proxies.RULES}}}))
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(gateways.stop, file)
        process = await connect.ready([*connect.front("bench"), *server.command], folder)
        stack.push_async_callback(connect.end, process)
        if not (status := gateways.find(file)):
            raise Invalid("`connect` started no gateway")
        pipe = _Pipe(process)
        stack.callback(asyncio.create_task(pipe.read_answers()).cancel)
        audit = RunAudit(status.url, status.token)
        yield Proxy("Onceward", "", (process.pid, status.pid), server.take_arrivals, audit.check, send=pipe.send)
