"""Past a limit, the refusal is quick and names it."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.client import until
from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import Gate, event


async def test_request_size_and_nesting(gateways, upstream):
    agent = await gateways.start(top="limits: {request_size: 1KiB, nesting: 8}")

    large, deep = await agent.call("pay", {"a": "x" * 1024}), await agent.call("pay", {"a": [[[[[[1]]]]]]})

    assert (large.status, "limits.request_size" in large.error["message"]) == (413, True)
    assert (deep.status, "limits.nesting" in deep.error["message"], upstream.seen) == (400, True, [])
    assert (await agent.call("pay", {"a": [[[[[1]]]]]})).verdict == "executed"


@pytest.mark.parametrize("framing", ["json", "gzip", "stream"])
@pytest.mark.parametrize(("is_error", "state"), [(False, "succeeded"), (True, "errored")])
async def test_write_whose_result_is_too_large_is_still_recorded_as_done(gateways, upstream, framing, is_error, state):
    async def huge(seen):
        seen.commit()
        message = seen.message({"content": [{"type": "text", "text": '"isError":true' * 50_000}], "isError": is_error})
        if framing == "stream":
            return web.Response(body=event(message), content_type="text/event-stream")
        response = web.Response(text=json.dumps(message), content_type="application/json")
        if framing == "gzip":
            response.enable_compression(web.ContentCoding.gzip)
        return response

    agent = await gateways.start("look: read", top="limits: {result_size: 64KiB}")
    upstream.always("pay", huge)
    upstream.always("look", huge)

    first, retry, read = await agent.call("pay"), await agent.call("pay"), await agent.call("look")

    assert [(answer.verdict, answer.state) for answer in (first, retry)] == [("already_applied", state)] * 2
    assert (upstream.count("pay"), "limits.result_size" in read.text) == (1, True)


@pytest.mark.parametrize(
    ("result", "envelope", "state"),
    [
        ({"resultType": "input_required"}, {}, "unknown"),
        ({"task": {"taskId": "t"}}, {}, "unknown"),
        ({}, {"id": "another"}, "unknown"),
        ({"isError": True}, {}, "errored"),
        ({"resultType": "complete"}, {}, "succeeded"),
    ],
)
async def test_large_answer_is_a_success_only_if_it_is_this_calls_final_one(
    gateways, upstream, result, envelope, state
):
    async def huge(seen):
        return web.json_response(seen.message({"a": "x" * 100_000, **result, "z": "x" * 100_000}) | envelope)

    agent = await gateways.start(top="limits: {result_size: 64KiB}")
    upstream.next("pay", huge)
    assert (await agent.call("pay")).state == state


async def test_flood_that_is_no_answer_is_unknown(gateways, upstream):
    async def flood(seen):
        notification = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"result": {"a": "x" * 100_000}}}
        return web.Response(body=event(notification), content_type="text/event-stream")

    agent = await gateways.start(top="limits: {result_size: 64KiB}")
    upstream.next("pay", flood)
    assert (await agent.call("pay")).state == "unknown"


@pytest.mark.parametrize("callers_wait", [True, False])
async def test_stuck_upstream_fills_only_one_callers_share_of_itself(gateways, upstream, callers_wait):
    file = gateways.write_config(top=f"{TWO_AGENTS}\nlimits: {{calls_in_flight: 3}}")
    file.write_text(file.read_text() + f"  bank:\n    url: {upstream.url}\n")
    agent = await gateways.start(file=file)
    stuck, ann = upstream.always("stuck", Gate()), {"token": "ann-token", "path": "/mcp/shop"}
    calls = [asyncio.create_task(agent.call("stuck", {"n": n}, **ann)) for n in range(3)]
    await until(lambda: len(upstream.seen) == 3)
    if not callers_wait:
        for call in calls:
            call.cancel()
        await until(lambda: not agent.gateway.clients)

    others = [await agent.call("pay", **ann | change) for change in ({}, {"token": "bob-token"}, {"path": "/mcp/bank"})]
    stuck.open()
    await until(lambda: not agent.gateway.writes_in_flight and not agent.gateway.clients)

    assert [answer.verdict for answer in others] == ["overloaded", "executed", "executed"]
    assert "limits.calls_in_flight" in others[0].text
    assert (await agent.call("pay", **ann)).verdict == "executed"


async def test_open_streams(gateways, upstream):
    async def endless(seen):
        stream = await seen.stream()
        await until(lambda: seen.request.transport is None)
        return stream

    agent = await gateways.start(top="limits: {open_streams: 1}")
    upstream.always("GET", endless)

    async with agent.http.stream("GET", "/mcp") as first:
        second, call = await agent.http.get("/mcp"), await agent.call("pay")

    assert (first.status_code, second.status_code, call.verdict) == (200, 429, "executed")


async def test_call_rate_is_for_each_principal_and_refills(gateways, monkeypatch):
    now = [0]
    monkeypatch.setattr("gateway.pipeline.limiter.monotonic", lambda: now[0])
    agent = await gateways.start("click: repeatable", top=f"{TWO_AGENTS}\nlimits: {{calls_per_second: 2}}")

    burst = [await agent.call("click", token=token) for token in ["ann-token"] * 3 + ["bob-token"]]
    now[0] += 0.5
    later = [await agent.call("click", token="ann-token") for _ in range(2)]

    assert [answer.verdict == "overloaded" for answer in burst + later] == [False, False, True, False, False, True]
    assert burst[2].receipt["retry_after"] == 1
