"""Sends each large message through a new gateway while another caller makes small writes. Linux only."""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Generator
from pathlib import Path

import aiohttp

from bench.processes import cpu_seconds
from bench.stalls.shapes import MIB, SHAPES

_VERSION = "2026-07-28"
_TOKEN = "the-benchmark's-operator-token"
_CASES = ("request", "json", "sse", "stdio", "error", "unread")
_TOOLS = {
    "look": "read",
    "put": {"effect": "once", "sensitive": ["card"], "ignore": ["trace"], "allow": "!has(args.forbidden)"},
}
_ids = itertools.count(1)


class Gateway:
    def __init__(self, http: aiohttp.ClientSession, pid: int) -> None:
        self.http, self.pid = http, pid

    async def send(self, upstream: str, tool: str, key: str, arguments: bytes) -> aiohttp.ClientResponse:
        meta = json.dumps({"onceward/key": key, "io.modelcontextprotocol/protocolVersion": _VERSION}).encode()
        params = b'{"name":"%b","_meta":%b,"arguments":%b}' % (tool.encode(), meta, arguments)
        body = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":%b}' % (next(_ids), params)
        headers = {"mcp-protocol-version": _VERSION, "mcp-method": "tools/call", "mcp-name": tool}
        headers |= {"content-type": "application/json", "accept": "application/json, text/event-stream"}
        return await self.http.post(f"/mcp/{upstream}", data=aiohttp.BytesPayload(body), headers=headers)

    async def call(self, upstream: str, tool: str, key: str, arguments: bytes, expected: bytes) -> bytes:
        """The end of the answer, where its receipt is."""
        end = await _end_of(await self.send(upstream, tool, key, arguments))
        if expected not in end:
            raise SystemExit(f"expected {expected!r}, and the answer ends with {end[-400:]!r}")
        return end

    @contextlib.contextmanager
    def timing(self, figures: list[str]) -> Generator[None]:
        began, used = time.monotonic(), cpu_seconds(self.pid)
        yield
        figures.append(f"{time.monotonic() - began:.2f} ({cpu_seconds(self.pid) - used:.2f})")

    async def show(self, answer: bytes) -> None:
        (operation,) = set(re.findall(r"op_\w+", answer.decode(errors="ignore")))
        await _end_of(await self.http.get(f"/v1/operations/{operation}", headers={"authorization": f"Bearer {_TOKEN}"}))

    def megabytes(self, field: str) -> int:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.pid}/status").read_text().splitlines())
        return int(status[field].split()[0]) * 1024 // 10**6


async def _end_of(response: aiohttp.ClientResponse) -> bytes:
    response.raise_for_status()
    end = b""
    async for chunk in response.content.iter_any():
        end = (end + chunk)[-4096:]
    return end


@contextlib.asynccontextmanager
async def _serving(folder: Path) -> AsyncGenerator[Gateway]:
    with contextlib.ExitStack() as stack:

        def start(*arguments: str, **options: object) -> int:
            process = subprocess.Popen([sys.executable, "-m", *arguments], **options)  # type: ignore[call-overload]
            stack.enter_context(process)
            stack.callback(process.terminate)
            return int(process.pid)

        upstreams: dict[str, object] = {}
        # The other caller has a server of its own, which is not kept busy making large answers.
        for name in ("json", "sse", "other"):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            start("bench.stalls.server", str(listener.fileno()), pass_fds=[listener.fileno()])
            upstreams[name] = {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/{name}", "tools": _TOOLS}
        command = [sys.executable, "-m", "bench.stalls.server"]
        upstreams["stdio"] = {"command": command, "env": {"PYTHONPATH": os.getcwd()}, "tools": _TOOLS}
        config = {"listen": "127.0.0.1:0", "ledger": f"sqlite:///{folder}/ledger.db", "upstreams": upstreams}
        (folder / "policy.yaml").write_text(json.dumps(config))
        rounds, log = (stack.enter_context((folder / name).open("w")) for name in ("rounds", "log"))
        environment = os.environ | {"ONCEWARD_OPERATOR_TOKEN": _TOKEN, "XDG_STATE_HOME": str(folder)}
        serve = ("bench.stalls.timed_gateway", "serve", "-c", str(folder / "policy.yaml"))
        pid = start(*serve, stdout=rounds, stderr=log, env=environment)
        async with asyncio.timeout(120):
            while not (url := re.search(r"(http://[\d.:]+)/mcp", (folder / "log").read_text())):
                await asyncio.sleep(0.1)
        async with aiohttp.ClientSession(url[1], timeout=aiohttp.ClientTimeout(total=None)) as http:
            yield Gateway(http, pid)


async def _play(gateway: Gateway, case: str, value: bytes, shape: str) -> list[str]:
    """Gives the times of the first write and of the read."""
    upstream = case if case in ("sse", "stdio") else "json"
    size = (20 if case == "unread" else 60) * MIB
    arguments = b'{"v":%b}' % value if case == "request" else b'{"answer":"%b %d"}' % (shape.encode(), size)
    if case == "error":
        arguments = arguments[:-1] + b',"as_error":true}'
    times: list[str] = []
    with gateway.timing(times):
        # An error is passed on as it came, with no receipt.
        await gateway.call(upstream, "put", "large", arguments, b"" if case == "error" else b"executed")
    if case == "unread":
        unread = await asyncio.gather(*(gateway.send(upstream, "put", "large", arguments) for _ in range(20)))
        await asyncio.sleep(1)
        for response in unread:
            response.close()
        return [*times, ""]
    answer = await gateway.call(upstream, "put", "large", arguments, b"replayed")
    await gateway.call(upstream, "put", "large", b'{"v":[]}', b"key_conflict")
    await gateway.show(answer)
    with gateway.timing(times):
        await gateway.call(upstream, "look", "large", arguments, b"")
    return times


async def _measure(case: str, shape: str) -> str:
    value = SHAPES[shape](15 * MIB) if case == "request" else b""
    with tempfile.TemporaryDirectory() as folder:
        async with _serving(Path(folder)) as gateway:
            await gateway.call("other", "put", "warm", b"{}", b"executed")
            await asyncio.sleep(0.6)
            playing, waits = asyncio.create_task(_play(gateway, case, value, shape)), [0.0]
            while not playing.done():
                began = time.monotonic()
                await gateway.call("other", "put", str(len(waits)), b'{"n":%d}' % len(waits), b"executed")
                waits.append(time.monotonic() - began)
                await asyncio.sleep(0.02)
            longest = max(map(float, Path(folder, "rounds").read_text().split()))
            figures = f"{' | '.join(playing.result())} | {longest * 1000:.0f} | {max(waits) * 1000:.0f}"
            return f"| {case} | {shape} | {figures} | {gateway.megabytes('VmHWM')} |"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    options = parser.parse_args()
    times = "Write, s (CPU) | Read, s (CPU) | Longest round, CPU ms | Slowest other write, ms"
    print(f"| Message | Shape | {times} | Peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for case, shape in itertools.product(options.cases, options.shapes):
        print(await _measure(case, shape), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
