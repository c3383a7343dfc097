import re

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.collector import attributes_of
from tests.support.upstream import commit_then_fail

TRACE, OTHER = "a" * 32, "c" * 32
PARENT, OTHER_PARENT = f"00-{TRACE}-{'b' * 16}-01", f"00-{OTHER}-{'d' * 16}-01"
VALID = r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"


@pytest.mark.parametrize("tool", ["look", "pay"])
async def test_server_and_client_spans_continue_the_callers_trace(collector, gateways, upstream, tool):
    agent = await gateways.start("look: read")
    upstream.next(tool, commit_then_fail)
    meta = {"traceparent": PARENT, "tracestate": "v=1", "baggage": "k=v"}

    await agent.call(
        tool, {"card": "s3cret"}, meta=meta, headers={"traceparent": OTHER_PARENT}, request_id=9, modern=True
    )

    server, client = sorted(await collector.take(2), key=lambda span: span.kind)
    assert (server.kind, server.parent_span_id.hex()) == (Span.SPAN_KIND_SERVER, "b" * 16)
    assert (client.kind, client.parent_span_id) == (Span.SPAN_KIND_CLIENT, server.span_id)
    assert server.start_time_unix_nano <= client.start_time_unix_nano < client.end_time_unix_nano
    assert [link.trace_id.hex() for link in server.links] == [OTHER]
    assert upstream.seen[0].meta.items() >= (meta | {"traceparent": f"00-{TRACE}-{client.span_id.hex()}-01"}).items()
    for span in (client, server):
        assert (span.name, span.trace_id.hex(), span.status.code) == (
            f"tools/call {tool}",
            TRACE,
            Status.STATUS_CODE_ERROR,
        )
        assert "s3cret" not in str(span)
        assert attributes_of(span).items() >= {
            ("mcp.method.name", "tools/call"),
            ("mcp.protocol.version", "2026-07-28"),
            ("jsonrpc.request.id", "9"),
            ("gen_ai.tool.name", tool),
            ("gen_ai.operation.name", "execute_tool"),
            ("error.type", "tool_error"),
        }


@pytest.mark.parametrize("sdk_disabled", ["false", "true"])
async def test_upstream_gets_a_valid_traceparent_with_no_exporter(gateways, upstream, monkeypatch, sdk_disabled):
    monkeypatch.setenv("OTEL_SDK_DISABLED", sdk_disabled)
    agent = await gateways.start("default: read")

    started = await agent.call("pay", {"n": 1})
    await agent.call("pay", {"n": 2}, meta={"traceparent": "garbage"})
    await agent.call("pay", {"n": 3}, headers={"traceparent": PARENT, "tracestate": "v=1", "baggage": "k=v"})

    first, second, third = (seen.meta for seen in upstream.seen)
    assert all(re.fullmatch(VALID, meta["traceparent"]) for meta in (first, second, third))
    assert (await agent.operation(started.operation))["trace_id"] == first["traceparent"][3:35]
    assert (third["traceparent"][3:35], third["tracestate"], third["baggage"]) == (TRACE, "v=1", "k=v")


async def test_initialize_is_left_alone_and_inject_trace_false_adds_no_meta(gateways, upstream):
    await (await gateways.start()).ask("initialize", {"capabilities": {}})
    await (await gateways.start(upstream="inject_trace: false")).call("pay", run="r")
    assert ["_meta" in seen.params for seen in upstream.seen] == [False, False]


async def test_replay_links_to_the_original_and_the_session_id_is_not_shown(collector, gateways):
    agent = await gateways.start()

    for _ in range(2):
        await agent.call("pay", key="k", session="s3cret")

    spans = {attributes_of(span).get("onceward.decision"): span for span in await collector.take(3)}
    original, replay = spans["executed"], spans["replayed"]
    assert [(link.span_id, attributes_of(link)) for link in replay.links] == [
        (original.span_id, {"onceward.link": "original"})
    ]
    assert attributes_of(original)["mcp.session.id"] == attributes_of(replay)["mcp.session.id"]
    assert "s3cret" not in str(replay)


@pytest.mark.parametrize(
    ("sampler", "sampled"),
    [
        ("parentbased_always_on", "101"),
        ("always_on", "111"),
        ("parentbased_always_off", "100"),
        ("traceidratio", "000"),
    ],
)
async def test_standard_sampler_decides_what_is_exported(collector, gateways, upstream, monkeypatch, sampler, sampled):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0")
    agent = await gateways.start("look: read")

    for meta in ({"traceparent": PARENT}, {"traceparent": f"{OTHER_PARENT[:-1]}0"}, {}):
        await agent.call("look", meta=meta)
    await agent.stop()

    parents = [seen.meta["traceparent"] for seen in upstream.seen]
    assert "".join(parent[-1] for parent in parents) == sampled
    assert [span.trace_id.hex() for _, span in collector.spans()] == [
        it[3:35] for it in parents if it[-1] == "1" for _ in range(2)
    ]
