"""A real OTLP/HTTP receiver."""

import asyncio
import contextlib
import socket

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.client import until
from tests.support.gateways import ENVIRONMENT

SECRET = "s3cret"
AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_METRIC_EXPORT_INTERVAL": "100"}


class Collector:
    def __init__(self, mood="well"):
        self.bodies = {"traces": b"", "metrics": b""}
        self.url = None
        self._mood = mood

    async def _take(self, request):
        body = await request.read()
        # Protobuf messages that follow each other parse as one.
        self.bodies[request.match_info["signal"]] += body
        if self._mood == "hanging":
            await asyncio.Event().wait()
        return web.Response(status=401, reason=SECRET, text=SECRET) if self._mood == "refusing" else web.Response()

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_post("/{tenant}/v1/{signal}", self._take)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        # A dead collector keeps its port, so that no other test is given it.
        with socket.socket() as port:
            port.bind(("127.0.0.1", 0))
            self.url = f"http://user:{SECRET}@127.0.0.1:{port.getsockname()[1]}/{SECRET}"
            if self._mood != "dead":
                await web.SockSite(runner, port).start()
            try:
                yield self
            finally:
                await runner.cleanup()

    def environment(self, **more):
        return ENVIRONMENT | AT_ONCE | {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url} | more

    def spans(self):
        """Each with the name of its service."""
        return [
            (next(it.value.string_value for it in batch.resource.attributes if it.key == "service.name"), span)
            for batch in ExportTraceServiceRequest.FromString(self.bodies["traces"]).resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        ]

    async def take(self, count):
        await until(lambda: len(self.spans()) >= count)
        return [span for _, span in self.spans()]


def attributes_of(span):
    return {attribute.key: attribute.value.string_value for attribute in span.attributes}
