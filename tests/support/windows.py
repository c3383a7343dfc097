"""Real `onceward connect` processes, as a client starts them, and the gateway that they share."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from pathlib import Path

from gateway.connect import gateways
from gateway.connect.entries import ConfigurationFile
from gateway.connect.shared_gateway import SharedGateway
from tests.support.client import request, until
from tests.support.stdio import HELLO, book

ROOT = Path(__file__).parents[2]
SERVER = ROOT / "tests" / "connect" / "server.py"


class Window:
    """A stdio client. `results` holds what it answers to the server's requests, by method."""

    def __init__(self, process):
        self.process = process
        self.results = {}
        self.received = []
        self.printed = ""
        self._readers = [asyncio.create_task(self._read()), asyncio.create_task(self._read_stderr())]

    async def _read(self):
        while line := await self.process.stdout.readline():
            self.received.append(message := json.loads(line))
            if message.get("method") in self.results:
                self.send({"id": message["id"], "result": self.results[message["method"]]})

    async def _read_stderr(self):
        while line := await self.process.stderr.readline():
            self.printed += line.decode()

    def send(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")

    def begin(self, method, params=None, **options):
        """Sends a request, and gives its id."""
        self.send(body := request(method, params, **options)[0])
        return body["id"]

    def answers(self, request_id):
        return [it for it in self.received if "method" not in it and it["id"] == request_id]

    async def answer(self, request_id):
        await until(lambda: self.answers(request_id) or self._readers[0].done(), 60)
        assert self.answers(request_id), self.printed
        return self.answers(request_id)[0]

    async def ask(self, method, params=None, **options):
        return await self.answer(self.begin(method, params, **options))

    async def call(self, tool, arguments=None, **options):
        return await self.ask("tools/call", {"name": tool, "arguments": arguments or {}}, **options)

    async def initialize(self, **capabilities):
        answer = await self.ask("initialize", HELLO | {"capabilities": capabilities})
        self.send({"method": "notifications/initialized"})
        return answer

    async def ended(self):
        await asyncio.gather(*self._readers)
        return await self.process.wait()

    async def close(self):
        self.process.stdin.close()
        return await self.ended()

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.ended()


def value(answer):
    return json.loads(answer["result"]["content"][0]["text"])


def receipt(answer):
    return answer["result"]["_meta"]["onceward/receipt"]


class Desk:
    """One user's configuration file, and the windows that are open on it."""

    def __init__(self, folder, ledger_url, stack):
        self.folder = folder
        self.file = folder / "onceward.yaml"
        self._ledger_url = ledger_url
        self._stack = stack
        self.write()

    def command(self, eras="both"):
        return [sys.executable, "-I", "-S", str(SERVER), str(self.folder / "book"), eras]

    def write(self, upstreams=None, tools=None, **top):
        shop = {"from_client": True, "tools": {"get_*": "read"} | (tools or {})}
        config = {"ledger": self._ledger_url, "stop_grace": "50ms", "upstreams": upstreams or {"shop": shop}}
        self.file.write_text(json.dumps(config | top))

    def calls(self, tool):
        return [entry for entry in book(self.folder, "book") if entry["tool"] == tool]

    async def status(self):
        return await asyncio.to_thread(gateways.find, self.file)

    async def has_no_window(self):
        return not (await self.status()).windows

    async def serve(self):
        """Runs the gateway in this event loop, and gives what stops it. Else the first window starts a process."""
        listener, path = socket.socket(socket.AF_UNIX), gateways.socket_path(self.file)
        listener.bind(str(path))
        self._stack.callback(path.unlink, missing_ok=True)
        file = ConfigurationFile(self.file)
        own = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        await own.enter_async_context(SharedGateway(file, file.load()).running(listener))
        return own.aclose

    async def start(self, *arguments, project="a", env=None, root=ROOT, **options):
        """`arguments` follow `connect -c FILE`. By default they are an installed entry's."""
        (folder := self.folder / project).mkdir(exist_ok=True)
        kept = {name: os.environ[name] for name in ("PATH", "XDG_STATE_HOME")}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "gateway", "connect", "-c", str(self.file)),
            *(arguments or ("shop", "--env", "API_KEY", "--", *self.command())),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            cwd=folder,
            env=kept | {"PYTHONPATH": str(root)} | (env or {}),
            limit=64 << 20,
            **options,
        )
        self._stack.push_async_callback((window := Window(process)).kill)
        return window

    async def open(self, *arguments, modern=False, roots=None, **options):
        window = await self.start(*arguments, **options)
        if roots:
            window.results["roots/list"] = {"roots": [{"uri": uri} for uri in roots]}
        if not modern:
            assert "result" in await window.initialize(**({"roots": {}} if roots else {}))
        return window


@contextlib.asynccontextmanager
async def desk_in(folder, ledger_url):
    async with contextlib.AsyncExitStack() as stack:
        yield (desk := Desk(folder, ledger_url, stack))
    await asyncio.to_thread(gateways.stop, desk.file)
