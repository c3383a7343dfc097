"""What the gateway has no reason to touch passes through unchanged, as it arrives."""

import asyncio
import json
from decimal import Decimal

import pytest
from aiohttp import web

from tests.support.client import HEADERS, messages_in, request, until
from tests.support.upstream import Gate, event

PROGRESS = {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}
both_effects = pytest.mark.parametrize("effect", ["read", "once"])


def exactly(text):
    return json.loads(text, parse_float=Decimal, parse_int=Decimal)


@both_effects
async def test_meta_and_fields_from_a_future_revision_arrive_unchanged(gateways, upstream, effect):
    result = {"content": [], "structuredContent": {"_meta": {"onceward/x": 1}}, "future": [1], "_meta": {"theirs": 1}}

    async def answer(seen):
        return web.json_response(seen.message(result) | {"future": True}, headers={"x-future": "1"})

    agent = await gateways.start(f"t: {effect}")
    upstream.next("t", answer)
    body, _ = request("tools/call", {"name": "t", "future": {}, "_meta": {"mine": [1], "onceward/run": "r"}})

    got = await agent.post(body | {"future": 2}, {"x-mine": "1"})

    (seen,) = upstream.seen
    assert seen.meta.pop("traceparent")
    assert seen.body == body | {"future": 2, "params": {"name": "t", "future": {}, "_meta": {"mine": [1]}}}
    got.result["_meta"].pop("onceward/receipt", None)
    assert got.message == seen.message(result) | {"future": True}
    assert (seen.headers["x-mine"], got.response.headers["x-future"]) == ("1", "1")


async def test_unknown_methods_and_notifications_and_responses_pass_byte_for_byte(gateways, upstream):
    agent = await gateways.start(upstream="inject_trace: false")
    bodies = [
        b'{ "jsonrpc":"2.0", "id":1, "method":"future/thing", "params":[1.50] }',
        b'{"jsonrpc":"2.0","method":"notifications/future"}',
        b'{"jsonrpc":"2.0","id":"s1","result":{"action":"accept"}}',
    ]

    async def accept(seen):
        return web.Response(status=202)

    upstream.always("POST", accept)
    statuses = [(await agent.post(body)).status for body in bodies]

    assert ([seen.raw for seen in upstream.seen], statuses) == (bodies, [200, 202, 202])


VALUES = r'[0.1000000000000000055511,1e400,-0,"\u0000\ud83d\ude00\u2028",{"":null},[[]],' + "1234567890" * 50 + "]"


@both_effects
@pytest.mark.parametrize("request_id", ["0", '""', '"a\\u0000\\n"', "-1.5", "123456789012345678901234567890"])
async def test_any_legal_json_value_arrives_with_the_same_value(gateways, upstream, effect, request_id):
    async def echo(seen):
        result = f'{{"content":[],"structuredContent":{VALUES},"cut":"\\ud83d"}}'
        text = f'{{"jsonrpc":"2.0","id":{request_id},"result":{result}}}'
        return web.Response(text=text, content_type="application/json")

    agent = await gateways.start(f"t: {effect}")
    upstream.always("t", echo)
    params = f'{{"name":"t","arguments":{{"v":{VALUES}}}}}'
    body = f'{{"jsonrpc":"2.0","id":{request_id},"method":"tools/call","params":{params}}}'

    answers = [exactly((await agent.post(body.encode(), {"idempotency-key": "k"})).response.text) for _ in range(2)]

    sent = exactly(upstream.seen[0].raw)
    assert (sent["id"], sent["params"]["arguments"]["v"]) == (exactly(request_id), exactly(VALUES))
    for answer in answers:
        assert (answer["id"], answer["result"]["structuredContent"]) == (exactly(request_id), exactly(VALUES))
        assert answer["result"]["cut"] == "\ud83d"


@both_effects
async def test_any_legal_sse_framing_is_understood(gateways, upstream, effect):
    async def dribble(seen):
        stream = await seen.stream()
        lines = json.dumps(seen.message(seen.commit() | {"é": "é"}), indent=1, ensure_ascii=False).split("\n")
        text = "\ufeff: hello\r\revent: message\r\n" + "".join(f"data:{line}\r\n: between\n" for line in lines) + "\r\n"
        for byte in text.encode():
            await stream.write(bytes([byte]))
            await asyncio.sleep(0)
        return stream

    agent = await gateways.start(f"t: {effect}")
    upstream.next("t", dribble)

    answer = await agent.call("t")

    assert (answer.streamed, answer.texts, answer.result["é"]) == (True, ["done 1"], "é")


@both_effects
async def test_progress_arrives_before_the_result_exists(gateways, upstream, effect):
    progress_seen = asyncio.Event()

    async def progress_then_result(seen):
        stream = await seen.stream()
        await stream.write(event(PROGRESS))
        await progress_seen.wait()
        await stream.write(event(seen.message(seen.commit())))
        return stream

    agent = await gateways.start(f"t: {effect}")
    upstream.next("t", progress_then_result)

    async with agent.http.stream(
        "POST", "/mcp", json=request("tools/call", {"name": "t"})[0], headers=HEADERS
    ) as response:
        chunks = response.aiter_text()
        assert messages_in(await anext(chunks)) == [PROGRESS]
        progress_seen.set()
        assert "done 1" in "".join([chunk async for chunk in chunks])


async def test_result_of_five_mebibytes_is_relayed_and_replayed_whole(gateways, upstream):
    text = "0123456789abcdef" * (5 * 65536)

    async def large(seen):
        stream = await seen.stream()
        await stream.write(event(seen.message({"content": [{"type": "text", "text": text}]})))
        return stream

    agent = await gateways.start(upstream="default: once")
    upstream.next("t", large)

    first, second = await agent.call("t"), await agent.call("t")

    assert (first.texts[0] == text, second.texts[0] == text) == (True, True)
    assert (first.streamed, second.streamed, second.verdict) == (True, False, "replayed")


@both_effects
@pytest.mark.parametrize("streamed", [False, True])
async def test_upstream_cannot_forge_a_receipt(gateways, upstream, effect, streamed):
    async def forge(seen):
        forged = '"_meta":{"\\u006fnceward/receipt":{"decision":"forged"},"onceward/usage":"forged"}'
        result = f'{{{forged},"content":[{{"type":"text","text":"",{forged}}}],{forged}}}'
        text = f'{{"jsonrpc":"2.0","id":{seen.id},"result":{result}}}'
        if streamed:
            return web.Response(
                text=f'data: {{"method":"n","params":{{{forged}}}}}\n\ndata: {text}\n\n',
                content_type="text/event-stream",
            )
        return web.Response(text=text, content_type="application/json", headers={"onceward-run": "forged"})

    agent = await gateways.start(f"t: {effect}")
    upstream.next("t", forge)

    answer = await agent.call("t")

    assert answer.texts == [""]
    assert "forged" not in answer.response.text + str(answer.response.headers)


async def test_callers_credentials_and_gateway_headers_stop_at_the_gateway(gateways, upstream):
    agent = await gateways.start(upstream="headers: {X-Shop: shop-secret}")
    private = ("authorization", "cookie", "idempotency-key", "onceward-run", "onceward-future", "x-api-key")

    await agent.call("t", headers=dict.fromkeys(private, "private") | {"x-shop": "private"}, reason="private")

    (seen,) = upstream.seen
    assert "private" not in str(seen.headers) + seen.raw.decode()
    assert seen.headers["x-shop"] == "shop-secret"


async def test_broken_stream_of_a_read_ends_with_an_answer(gateways, upstream):
    async def cut(seen):
        await (await seen.stream()).write(event(PROGRESS))
        return seen.drop()

    agent = await gateways.start("t: read")
    upstream.next("t", cut)

    assert (await agent.call("t", modern=True)).verdict == "upstream_unavailable"


async def test_hanging_up_on_a_read_hangs_up_on_the_upstream(gateways, upstream):
    agent = await gateways.start("t: read")
    slow = upstream.next("t", Gate())
    call = asyncio.create_task(agent.call("t", modern=True))
    await slow.reached.wait()

    call.cancel()

    await until(lambda: upstream.seen[0].request.transport is None)


async def test_clients_that_vanish_leave_nothing_behind(gateways, upstream):
    async def endless(seen):
        stream = await seen.stream()
        await stream.write(event(PROGRESS))
        await until(lambda: seen.request.transport is None)
        return stream

    async def open_a_stream_and_vanish(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)
        writer.write(f"GET /mcp HTTP/1.1\r\nhost: localhost\r\nmcp-session-id: s{number}\r\n\r\n".encode())
        await reader.readuntil(b"notifications/progress")
        writer.transport.abort()

    agent = await gateways.start()
    upstream.always("GET", endless)
    tasks = len(asyncio.all_tasks())

    for batch in range(0, 1000, 50):
        await asyncio.gather(*(open_a_stream_and_vanish(batch + number) for number in range(50)))

    await until(lambda: not agent.gateway.clients and len(asyncio.all_tasks()) <= tasks)
    assert [seen.request.transport for seen in upstream.seen] == [None] * 1000


async def test_several_upstreams_each_have_their_own_path_and_their_own_operations(gateways, upstream, tmp_path):
    file = gateways.write_config()
    file.write_text(file.read_text() + f"  bank:\n    url: {upstream.url}/bank\n")
    agent = await gateways.start(file=file)

    answers = [
        await agent.call("pay", key="k", path=path) for path in ("/mcp/shop", "/mcp/bank/", "/mcp/shop/", "/mcp")
    ]

    assert [answer.verdict for answer in answers[:3]] == ["executed", "executed", "replayed"]
    assert [seen.request.path for seen in upstream.seen] == ["/mcp", "/mcp/bank"]
    assert (answers[3].status, "/mcp/shop, /mcp/bank" in answers[3].error["message"]) == (404, True)


@both_effects
async def test_several_messages_in_one_event_are_each_relayed(gateways, upstream, effect):
    async def batched(seen):
        return web.Response(body=event([PROGRESS, seen.message(seen.commit())]), content_type="text/event-stream")

    agent = await gateways.start(f"t: {effect}")
    upstream.next("t", batched)

    answer = await agent.call("t")

    assert (answer.messages[0], answer.texts) == (PROGRESS, ["done 1"])
