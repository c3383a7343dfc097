"""A gateway process, set up by the standard variables, and a real OTLP/HTTP receiver."""

import asyncio
import contextlib
import sys
from pathlib import Path

import pytest
from aiohttp import web
from mcp import Client
from mcp.shared import _otel
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.support.client import until
from tests.support.collector import SECRET, Collector
from tests.support.upstream import saying


async def stop(agent):
    agent.process.terminate()
    async with asyncio.timeout(30):
        assert await agent.process.wait() == 0


@contextlib.asynccontextmanager
async def sdk_server(collector):
    script, endpoint = Path(__file__).with_name("traced_server.py"), f"{collector.url}/v1/traces"
    process = await asyncio.create_subprocess_exec(sys.executable, script, endpoint, stdout=asyncio.subprocess.PIPE)
    try:
        yield f"http://127.0.0.1:{int(await process.stdout.readline())}/mcp"
    finally:
        process.kill()
        await process.wait()


async def test_one_trace_runs_from_the_client_through_the_gateway_to_the_server(gateways, monkeypatch):
    async with Collector().serving() as collector, sdk_server(collector) as url:
        agent = await gateways.spawn(url=url, environment=collector.environment())
        provider = TracerProvider(resource=Resource({"service.name": "agent"}), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{collector.url}/v1/traces")))
        # The SDK takes the global provider, which can be set only once in a process.
        monkeypatch.setattr(_otel, "_tracer", provider.get_tracer("mcp"))

        async with Client(f"{agent.url}/mcp") as client:
            with provider.get_tracer("agent").start_as_current_span("task"):
                await client.call_tool("pay", {"amount": 5})
        await asyncio.to_thread(provider.shutdown)
        await stop(agent)
        await until(lambda: any(it[0] == "shop" and it[1].name == "tools/call pay" for it in collector.spans()))

    by_id = {span.span_id: (service, span) for service, span in collector.spans()}
    chain = [it for it in by_id.values() if it[1].name == "charge the card"]
    while parent := chain[0][1].parent_span_id:
        chain.insert(0, by_id[parent])
    assert [(service, span.kind) for service, span in chain] == [
        ("agent", Span.SPAN_KIND_INTERNAL),
        ("agent", Span.SPAN_KIND_CLIENT),
        ("onceward", Span.SPAN_KIND_SERVER),
        ("onceward", Span.SPAN_KIND_CLIENT),
        ("shop", Span.SPAN_KIND_SERVER),
        ("shop", Span.SPAN_KIND_INTERNAL),
    ]
    assert len({span.trace_id for _, span in chain}) == 1
    assert b"mcp.client.operation.duration" in collector.bodies["metrics"]


@pytest.mark.parametrize("mood", ["dead", "hanging", "refusing"])
async def test_collector_in_trouble_holds_up_no_call_and_no_stop_and_is_not_quoted(gateways, upstream, mood):
    async with Collector(mood).serving() as collector:
        # An export outlasts the test, and the queue behind it fills.
        patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": "600", "OTEL_BSP_MAX_QUEUE_SIZE": "4"}
        environment = collector.environment(**patient, OTEL_BSP_MAX_EXPORT_BATCH_SIZE="2")
        agent = await gateways.spawn(environment=environment)
        await agent.call("pay")
        await until(lambda: all(collector.bodies.values()) if mood == "hanging" else "export" in str(agent.log()))

        verdicts = {(await agent.call("pay", {"n": n})).verdict for n in range(10)}
        scrape = await agent.http.get("/metrics")
        await stop(agent)

    assert (verdicts, upstream.count("pay"), scrape.status_code) == ({"executed"}, 11, 200)
    assert SECRET not in str(agent.log())


async def test_disabled_sdk_exports_nothing_and_calls_go_on(gateways):
    async with Collector().serving() as collector:
        agent = await gateways.spawn(
            environment=collector.environment(OTEL_SDK_DISABLED="true"), upstream="default: once"
        )
        verdicts = [(await agent.call("pay")).verdict for _ in range(2)]
        scrape = await agent.http.get("/metrics")
        await stop(agent)

    assert (verdicts, collector.bodies) == (["executed", "replayed"], {"traces": b"", "metrics": b""})
    assert (scrape.status_code, scrape.text) == (200, "")


async def test_planted_secret_is_in_no_span_metric_or_log(gateways, upstream):
    def always(make):
        async def behave(seen):
            return make(seen)

        return behave

    def status(code):
        return always(lambda _: web.Response(status=code, reason=SECRET, text=SECRET, headers={"location": SECRET}))

    async def not_http(seen):
        seen.request.transport.write(f"{SECRET}\r\n\r\n".encode())
        return seen.drop()

    behaviours = [
        saying(SECRET),
        not_http,
        always(lambda seen: seen.tool_error(SECRET)),
        always(lambda seen: seen.rpc_error(-32603, SECRET)),
        always(lambda seen: seen.rpc_error(SECRET, SECRET)),
        always(lambda seen: web.Response(text=SECRET, content_type=f"text/{SECRET}")),
        *map(status, (307, 400, 401, 500)),
    ]
    headers = {"baggage": f"k={SECRET}", "x-key": SECRET, "cookie": SECRET}
    async with Collector().serving() as collector:
        agent = await gateways.spawn(
            "look: read",
            url=f"{upstream.url}?key={SECRET}",
            upstream=f"headers: {{X-Key: {SECRET}}}",
            top=f"principals: {{ann: {{token: {SECRET}}}}}",
            environment=collector.environment(OTEL_EXPORTER_OTLP_HEADERS=f"Bearer {SECRET}"),
        )
        for number, behaviour in enumerate(behaviours):
            for tool in ("look", "pay"):
                upstream.next(tool, behaviour)
                arguments, key = {"card": SECRET, SECRET: number}, f"{SECRET}{number}"
                await agent.call(tool, arguments, key=key, reason=SECRET, token=SECRET, headers=headers)
        await agent.call("pay", {SECRET: SECRET}, key=f"{SECRET}0", token=SECRET)
        await agent.call("pay", token=f"wrong-{SECRET}")
        scrape = (await agent.http.get("/metrics")).text
        await stop(agent)

    # The read follows its redirect.
    assert len(upstream.seen) - 1 == 2 * len(behaviours) < len(agent.log("decision")) < len(collector.spans())
    assert b"onceward.decisions" in collector.bodies["metrics"] and "onceward_decisions_total" in scrape
    assert SECRET not in f"{collector.bodies} {scrape} {agent.log()}"
