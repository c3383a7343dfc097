"""Starts real gateways on real sockets: in the test's own event loop, or as processes that can be killed."""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import sys
import tempfile
import textwrap
from pathlib import Path

from bench.forking import Forked
from bench.gateways import IMPORTED
from gateway import server
from gateway.config.load import load_file
from gateway.times import parse_duration, system_clock
from tests.support.client import OPERATOR_TOKEN, Client, until
from tests.support.upstream import ScriptedUpstream

ENVIRONMENT = {"ONCEWARD_OPERATOR_TOKEN": OPERATOR_TOKEN}
TWO_AGENTS = "principals: {ann: {token: ann-token}, bob: {token: bob-token}}"


class Clock:
    """The real time, plus however much a test has skipped."""

    def __init__(self):
        self._skipped = 0

    def __call__(self):
        return system_clock() + self._skipped

    def set(self, moment):
        self._skipped = moment - system_clock()

    def skip(self, duration):
        self._skipped += parse_duration(duration)


class Gateways:
    """All that one test starts share a ledger, so a second one is a replica or a restart."""

    def __init__(self, folder, ledger_url, upstream_url, stack, lay_out=None):
        self.folder = folder
        self.ledger_url = ledger_url
        self.clock = Clock()
        self._upstream_url = upstream_url
        self._stack = stack
        self._lay_out = {ledger_url: lay_out}
        self._numbers = itertools.count()

    def write_config(self, tools="", *, upstream="", top="", url=None):
        """Each is YAML: the entries of `tools`, more fields of the upstream `shop`, and more top-level fields."""
        lines = [
            "listen: 127.0.0.1:0",
            f"ledger: {self.ledger_url}",
            "" if "stop_grace" in top else "stop_grace: 50ms",
            textwrap.dedent(top),
            "upstreams:",
            "  shop:",
            f"    url: {url or self._upstream_url}",
            textwrap.indent(textwrap.dedent(upstream), "    "),
            "    tools:",
            textwrap.indent(textwrap.dedent(tools), "      "),
        ]
        path = self.folder / f"gateway-{next(self._numbers)}.yaml"
        path.write_text("\n".join(lines) + "\n")
        return path

    async def start(self, tools="", *, file=None, environment=None, **config):
        """A Client, with `.gateway`, `.file` and `.stop()` besides."""
        file = file or self.write_config(tools, **config)
        load = functools.partial(load_file, file, environment=ENVIRONMENT | (environment or {}))
        loaded = load()
        if lay_out := self._lay_out.pop(loaded.ledger, None):
            lay_out(loaded.ledger)
        own = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        running = await own.enter_async_context(server.running(loaded, reload=load, clock=self.clock))
        client = self._client(running.url)
        client.gateway, client.stop, client.file = running.gateway, own.aclose, file
        return client

    async def spawn(self, tools="", *, arguments=None, environment=None, folder=None, **config):
        """A Client of `onceward serve`, with `.process` and `.log()` besides. It migrates a new ledger itself.

        With `arguments` it is run as a user runs it. Without, or in a `folder`, it is forked from a process that has
        done its imports.
        """
        self._lay_out.clear()
        path = self.folder / f"gateway-{next(self._numbers)}.log"
        variables = os.environ | (ENVIRONMENT if environment is None else environment)
        with path.open("wb") as file:
            if arguments and not folder:
                command = (sys.executable, "-m", "gateway", "serve", *arguments)
                process = await asyncio.create_subprocess_exec(*command, cwd=self.folder, env=variables, stderr=file)
            else:
                command = ("serve", *(arguments or ("-c", str(self.write_config(tools, **config)))))
                # The first one waits for the imports, and other gateways of this test must keep their leases.
                process = await asyncio.to_thread(
                    Forked, "gateway", command, variables, path, IMPORTED, folder or self.folder
                )
        self._stack.push_async_callback(_kill, process)

        def log(event=None):
            lines = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
            return [line for line in lines if event in (None, line["event"])]

        await until(lambda: process.returncode is not None or '"serving"' in path.read_text(), 60)
        assert process.returncode is None, path.read_text()
        client = self._client((await until(lambda: log("serving")))[0]["url"].partition("/mcp")[0])
        client.process, client.log = process, log
        return client

    def _client(self, url):
        client = Client(url)
        self._stack.push_async_callback(client.http.aclose)
        return client


@contextlib.asynccontextmanager
async def scratch_gateways():
    """For a script, which has no fixtures: Gateways on a new SQLite ledger, and their upstream."""
    with tempfile.TemporaryDirectory() as folder:
        async with ScriptedUpstream().serving() as upstream, contextlib.AsyncExitStack() as stack:
            yield Gateways(Path(folder), f"sqlite:///{folder}/ledger.db", upstream.url, stack), upstream


async def _kill(process):
    if process.returncode is None:
        process.kill()
    await process.wait()
