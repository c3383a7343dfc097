"""An MCP server that does nothing but count what reaches it, and a span collector that does the same."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from http import HTTPStatus

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from bench import tools

_EVENTS = "text/event-stream"


@dataclass
class Upstream:
    origin: str = ""
    arrivals: Counter[str] = field(default_factory=Counter)
    """How often each `item` argument has arrived. For a write, each arrival is an effect."""
    probes: Counter[str] = field(default_factory=Counter)
    """How often a probe has asked about each item."""
    spans: Counter[str] = field(default_factory=Counter)
    """By service."""
    streams: int = 0
    """How many are open."""

    @property
    def url(self) -> str:
        return f"{self.origin}/mcp"

    def take_arrivals(self) -> Counter[str]:
        taken, self.arrivals = self.arrivals, Counter()
        return taken

    def take_probes(self) -> Counter[str]:
        taken, self.probes = self.probes, Counter()
        return taken


@contextlib.asynccontextmanager
async def serving() -> AsyncGenerator[Upstream]:
    upstream = Upstream()

    async def post(request: web.Request) -> web.Response:
        message = json.loads(await request.read())
        if "id" not in message:
            return web.Response(status=202)
        arguments = message["params"]["arguments"] if message["method"] == "tools/call" else {}
        if "wanted" in arguments:
            upstream.probes[arguments["wanted"]] += 1
        elif arguments:
            upstream.arrivals[arguments["item"]] += 1
        # A call may ask to fail with an HTTP `status`, or to be answered in a `stream`.
        if "status" in arguments:
            error = {"code": -32000, "message": HTTPStatus(arguments["status"]).phrase}
            return web.json_response({"jsonrpc": "2.0", "id": None, "error": error}, status=arguments["status"])
        if "stream" in arguments:
            return web.Response(
                text=f"event: message\ndata: {json.dumps(tools.answer(message))}\n\n", content_type=_EVENTS
            )
        return web.json_response(tools.answer(message))

    async def stay_silent(request: web.Request) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"content-type": _EVENTS})
        await stream.prepare(request)
        upstream.streams += 1
        try:
            await asyncio.Event().wait()
        finally:
            upstream.streams -= 1
        return stream

    async def collect(request: web.Request) -> web.Response:
        batch = ExportTraceServiceRequest.FromString(await request.read())
        for source in batch.resource_spans:
            service = next(it.value.string_value for it in source.resource.attributes if it.key == "service.name")
            upstream.spans[service] += sum(len(scope.spans) for scope in source.scope_spans)
        return web.Response(content_type="application/x-protobuf")

    async def discard(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(content_type="application/x-protobuf")

    app = web.Application(client_max_size=64 << 20)
    app.add_routes(
        [
            web.post("/mcp", post),
            web.get("/mcp", stay_silent),
            web.post("/v1/traces", collect),
            web.post("/v1/metrics", discard),
        ]
    )
    async with listening(app, cancelling=True) as upstream.origin:
        yield upstream


@contextlib.asynccontextmanager
async def listening(app: web.Application, *, cancelling: bool = False) -> AsyncGenerator[str]:
    """Serves on loopback, and gives the origin. `cancelling`: a handler ends when its caller goes."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, handler_cancellation=cancelling)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
