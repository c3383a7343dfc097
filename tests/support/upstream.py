"""An MCP server on a real socket that does exactly what a test tells it to, and keeps the books."""

import asyncio
import contextlib
import json

from aiohttp import web

from gateway.upstreams.http.requests import PREFLIGHT


class Seen:
    """One request as the upstream received it, and the ways to answer it."""

    def __init__(self, upstream, request, raw):
        self.upstream = upstream
        self.request = request
        self.raw = raw
        self.headers = request.headers
        self.body = json.loads(raw) if raw else {}
        self.id = self.body.get("id")
        self.method = self.body.get("method", request.method)
        self.params = self.body["params"] if isinstance(self.body.get("params"), dict) else {}
        self.tool = self.params.get("name")
        self.arguments = self.params.get("arguments") or {}
        self.meta = self.params.get("_meta") or {}

    def commit(self):
        """Makes the side effect, and gives the tool result that says so."""
        self.upstream.effects.append((self.tool, self.arguments))
        number = len(self.upstream.effects)
        return {"content": [{"type": "text", "text": f"done {number}"}], "structuredContent": {"id": number}}

    def message(self, result):
        return {"jsonrpc": "2.0", "id": self.id, "result": result}

    def result(self, result, **options):
        return web.json_response(self.message(result), **options)

    def tool_error(self, text):
        return self.result({"content": [{"type": "text", "text": text}], "isError": True})

    def rpc_error(self, code, message, status=200, **changes):
        body = {"jsonrpc": "2.0", "id": self.id, "error": {"code": code, "message": message}} | changes
        return web.json_response(body, status=status)

    def drop(self):
        self.request.transport.abort()
        return web.Response()

    async def stream(self):
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(self.request)
        return stream


def event(message, event_id=None):
    return (f"id: {event_id}\n" if event_id else "").encode() + f"data: {json.dumps(message)}\n\n".encode()


async def succeed(seen):
    return seen.result(seen.commit())


def saying(text):
    async def say(seen):
        return seen.result({"content": [{"type": "text", "text": text}]})

    return say


async def lose_reply(seen):
    seen.commit()
    return seen.drop()


async def lose_request(seen):
    return seen.drop()


async def commit_then_fail(seen):
    seen.commit()
    return seen.tool_error("the mail server is down")


class Gate:
    """A behaviour that holds each request until the test opens it."""

    def __init__(self, then=succeed):
        self.reached = asyncio.Event()
        self.opened = asyncio.Event()
        self._then = then

    async def __call__(self, seen):
        self.reached.set()
        await self.opened.wait()
        return await self._then(seen)

    def open(self):
        self.opened.set()


class ScriptedUpstream:
    """By default every tools/call is one effect and succeeds."""

    def __init__(self):
        self.effects = []
        self.seen = []
        self.url = None
        self._always = {}
        self._next = {}

    def always(self, name, behaviour):
        """`name` is a tool, a JSON-RPC method, GET or DELETE."""
        self._always[name] = behaviour
        return behaviour

    def next(self, name, behaviour):
        self._next.setdefault(name, []).append(behaviour)
        return behaviour

    def count(self, tool):
        return sum(name == tool for name, _ in self.effects)

    def requests(self, name):
        return [seen for seen in self.seen if name in (seen.tool, seen.method)]

    async def _handle(self, request):
        seen = Seen(self, request, await request.read())
        if str(seen.id).startswith(PREFLIGHT):
            # It is not the test's own request, so it is kept off the books.
            return seen.result({})
        self.seen.append(seen)
        name = seen.tool if seen.method == "tools/call" else seen.method
        if behaviour := self._next[name].pop(0) if self._next.get(name) else self._always.get(name):
            return await behaviour(seen)
        if seen.method == "tools/call":
            return await succeed(seen)
        return web.Response(status=202) if seen.id is None else seen.result({})

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=64 * 1024 * 1024)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
        try:
            yield self
        finally:
            await runner.cleanup()
