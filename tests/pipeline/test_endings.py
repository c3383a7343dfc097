"""Every way in which an operation ends, against a real socket."""

import asyncio
import socket

import pytest
from aiohttp import web

from tests.support.client import until
from tests.support.rejections import busy, session_not_found
from tests.support.upstream import Gate, event, succeed


def plain(status, **options):
    async def behaviour(seen):
        return web.Response(status=status, **options)

    return behaviour


def rpc_error(*arguments, **changes):
    async def behaviour(seen):
        return seen.rpc_error(*arguments, **changes)

    return behaviour


def tool_error(text):
    async def behaviour(seen):
        return seen.tool_error(text)

    return behaviour


async def cut_stream(seen):
    await (await seen.stream()).write(event({"jsonrpc": "2.0", "method": "notifications/progress"}))
    return seen.drop()


async def empty_stream(seen):
    return await seen.stream()


async def cut_body(seen):
    response = web.StreamResponse(headers={"content-length": "100", "content-type": "application/json"})
    await response.prepare(seen.request)
    await response.write(b'{"jsonrpc":')
    return seen.drop()


async def not_http(seen):
    seen.request.transport.write(b"hello\r\n\r\n")
    seen.request.transport.close()
    return web.Response()


async def answer_to_another(seen):
    return web.json_response(seen.message({"content": []}) | {"id": "another"})


async def stream_for_another(seen):
    stream = await seen.stream()
    await stream.write(event(seen.message({"content": []}) | {"id": "another"}))
    return stream


async def result_under_400(seen):
    return seen.result({"content": []}, status=400)


async def framed_error_under_400(seen):
    error = {"jsonrpc": "2.0", "id": seen.id, "error": {"code": -32600, "message": "after the commit"}}
    return web.Response(status=400, body=event(error), content_type="text/event-stream")


async def respelled_id_under_400(seen):
    return seen.rpc_error(-32600, "after the commit", 400, id=str(seen.id))


STATUSES = (400, 401, 403, 404, 405, 406, 413, 415, 429)
VISIT = {"elicitations": [{"mode": "url", "url": "https://shop.example/", "elicitationId": "e", "message": "m"}]}
ENDINGS = {
    "unknown": [
        cut_stream,
        empty_stream,
        cut_body,
        not_http,
        answer_to_another,
        stream_for_another,
        result_under_400,
        respelled_id_under_400,
        plain(200, text="<html>"),
        plain(202),
        plain(307, headers={"location": "/elsewhere"}),
        plain(408),
        plain(500),
        plain(503),
        rpc_error(-32603, "who knows", id=None),
        rpc_error(-32700, "from a proxy", 502, id=None),
        *(plain(status) for status in STATUSES),
        *(plain(status, text="<html>Not Found</html>", content_type="text/html") for status in STATUSES),
        plain(404, text="404 page not found"),
        plain(403, text='{"message": "Forbidden"}', content_type="application/json"),
        plain(400, text='{"error": {"code": 400, "message": "Bad Request"}}', content_type="application/json"),
        plain(401, headers={"www-authenticate": 'Basic realm="error pages"'}),
        plain(429, headers={"retry-after": "7"}),
        rpc_error(-32603, "Bad Request: the server went away", 400, id=None),
        rpc_error(-32001, "Request timed out", 404, id=None),
    ],
    "not_applied": [
        busy,
        plain(401, headers={"www-authenticate": 'Bearer error="invalid_token"'}),
        plain(403, headers={"www-authenticate": 'Bearer error="insufficient_scope"'}),
        # As the source of the Go, Rust, Java, C#, PHP and older Python SDKs has it.
        plain(404, text="session not found\n"),
        plain(404, text="Not Found: Session not found"),
        plain(404, text='{"stackTrace":[],"jsonRpcError":{"code":-32603,"message":"Session not found: s1"}}'),
        rpc_error(-32001, "Session not found", 404),
        rpc_error(-32600, "Session not found or has expired.", 404, id=""),
        plain(400, text="Bad Request: No valid session ID provided"),
        plain(401, text="token expired\n"),
        plain(413, text="Request body too large"),
        rpc_error(-32000, "Bad Request: Server not initialized", 400),
        rpc_error(-32000, "Bad Request: Server not initialized", 400, id=None),
        rpc_error(0, "", error={"code": -32042, "message": "Authorise first", "data": VISIT}),
        rpc_error(-32600, "Session not found", 404, id="server-error"),
        rpc_error(-32700, "Parse error", 400, id=None),
        rpc_error(-32020, "Header mismatch", 400),
        rpc_error(-32022, "Unsupported protocol version", 400),
        rpc_error(-32602, "MCP error -32602: Tool pay not found"),
        tool_error("Unknown tool: pay"),
    ],
    "errored": [
        tool_error("card declined"),
        tool_error("Input validation error: memo too long"),
        tool_error("Server not initialized"),
        rpc_error(-32600, "Server not initialized"),
        rpc_error(-32001, "Session not found"),
        rpc_error(-32042, "a code that this server uses for something else"),
        framed_error_under_400,
        rpc_error(-32020, "a code that this older server uses for something else"),
        tool_error("Unknown tool: a_tool_that_pay_called"),
        tool_error("Error executing tool pay: 1 validation error for Receipt\n"),
        rpc_error(-32602, "Invalid request parameters"),
        rpc_error(-32700, "the handler could not parse its backend's answer"),
        rpc_error(-32000, "rate limited after the first half", 429),
        rpc_error(-32603, "Internal error", 500),
    ],
}


@pytest.mark.parametrize("state", ENDINGS)
async def test_only_proof_of_no_effect_lets_the_retry_be_sent(gateways, upstream, state):
    agent = await gateways.start()
    for number, behaviour in enumerate(ENDINGS[state]):
        upstream.seen.clear()
        upstream.next("pay", behaviour)
        first = await agent.call("pay", {"n": number}, key=f"k{number}")
        ended = [operation["state"] for operation in await agent.operations(key=f"k{number}")]

        await agent.call("pay", {"n": number}, key=f"k{number}")

        sent = len(upstream.requests("pay"))
        assert (number, ended, sent) == (number, [state], 2 if state == "not_applied" else 1)
        assert first.status in (200, 400, 404, 405, 406, 413, 415)
        assert (first.verdict == "outcome_unknown") == (state == "unknown")
        assert len([message for message in first.messages if "method" not in message]) <= 1


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_no_connection_or_no_tls_is_never_sent(gateways, upstream, scheme):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = (
            f"http://127.0.0.1:{unused.getsockname()[1]}" if scheme == "http" else upstream.url.replace("http", "https")
        )
        agent = await gateways.start("look: read", url=url)

        write, read, listing = await agent.call("pay"), await agent.call("look"), await agent.ask("tools/list")

    assert (write.verdict, write.receipt["retry"], write.state) == ("upstream_unavailable", "later", "not_applied")
    assert [(answer.status, answer.verdict) for answer in (read, listing)] == [(200, "upstream_unavailable")] * 2
    assert not -32768 <= listing.error["code"] <= -32000


@pytest.mark.parametrize("tool", ["pay", "look"])
async def test_upstreams_429_becomes_a_refusal_with_its_retry_after(gateways, upstream, tool):
    agent = await gateways.start("look: read")
    for limited in (tool, "ping"):
        upstream.next(limited, plain(429, headers={"retry-after": "7"}))

    answer = await agent.call(tool)

    assert (answer.status, answer.verdict, answer.receipt["retry_after"]) == (200, "upstream_unavailable", 7)


@pytest.mark.parametrize(
    ("no_effect", "state"),
    [
        ("true", "not_applied"),
        ("text.contains('not found')", "not_applied"),
        ("text == 'x'", "errored"),
        ("result.x", "errored"),
    ],
)
async def test_no_effect_frees_only_the_errors_that_it_matches(gateways, upstream, no_effect, state):
    agent = await gateways.start(f'pay: {{no_effect: "{no_effect}"}}')
    upstream.next("pay", tool_error("order not found"))

    first, second = await agent.call("pay"), await agent.call("pay")

    assert (first.verdict, first.state, first.text) == ("executed", state, "order not found")
    assert second.state == ("succeeded" if state == "not_applied" else "errored")


async def test_timeout_is_unknown_until_the_late_answer_settles_it(gateways, upstream):
    agent = await gateways.start(upstream="timeout: 1s")
    slow = upstream.always("pay", Gate())

    overdue = await agent.call("pay")
    slow.open()
    await agent.until_state("succeeded")
    collected = await agent.call("pay")

    assert (overdue.verdict, collected.texts, upstream.count("pay")) == ("outcome_unknown", ["done 1"], 1)
    assert "within 1s" in overdue.text


async def test_late_answer_does_not_overrule_an_operator_and_goes_on_record(gateways, upstream):
    agent = await gateways.start(upstream="timeout: 1s")
    slow = upstream.always("pay", Gate())
    overdue = await agent.call("pay")
    await agent.resolve(overdue.operation, "not_applied")

    slow.open()
    await until(lambda: not agent.gateway.writes_in_flight)

    operation = await agent.operation(overdue.operation)
    assert (operation["state"], operation["check"]) == ("not_applied", "contradicted")
    assert [event["kind"] for event in operation["events"][-2:]] == ["late_answer", "contradicted"]


async def test_joiner_sends_for_itself_when_the_first_call_was_turned_away(gateways, upstream):
    agent = await gateways.start()
    slow = upstream.next("pay", Gate(session_not_found))
    first = asyncio.create_task(agent.call("pay", run="r", session="forgotten"))
    await slow.reached.wait()
    second = asyncio.create_task(agent.call("pay", run="r", session="new"))
    await agent.until_joined()
    slow.open()

    assert ((await first).status, (await second).verdict, upstream.count("pay")) == (404, "executed", 1)
    assert {name: (await agent.usage("r"))[name] for name in ("calls", "writes")} == {"calls": 2, "writes": 1}


async def test_claim_is_durable_before_the_upstream_is_called_and_the_outcome_before_the_answer(gateways, upstream):
    agent, witness = await gateways.start(), await gateways.start()
    states = []

    async def look_at_the_ledger(seen):
        states.extend(operation["state"] for operation in await witness.operations())
        return await succeed(seen)

    upstream.next("pay", look_at_the_ledger)
    await agent.call("pay")

    assert states + [operation["state"] for operation in await witness.operations()] == ["sent", "succeeded"]
