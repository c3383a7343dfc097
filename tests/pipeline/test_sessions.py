"""Legacy sessions: cancelling, ending and resuming never cut a write short."""

import asyncio
import re

import pytest

from tests.support.client import HEADERS, Answer, messages_in, request, until
from tests.support.gateways import TWO_AGENTS
from tests.support.rejections import busy, session_not_found
from tests.support.upstream import Gate, event

SESSION = {"mcp-session-id": "s"}


def cancellation(request_id):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": request_id}}


async def test_cancelled_write_runs_on_and_the_retry_collects_it(gateways, upstream):
    agent, replica = await gateways.start("click: repeatable"), await gateways.start("click: repeatable")
    slow = upstream.next("click", Gate())
    first = asyncio.create_task(agent.call("click", session="s", request_id=5))
    await slow.reached.wait()

    assert (await replica.post(cancellation(5), SESSION)).status == 202
    slow.open()
    await first
    retry = await agent.call("click", session="s")

    assert (retry.verdict, retry.texts[0], upstream.requests("notifications/cancelled")) == ("replayed", "done 1", [])
    assert "To run the tool anew" in retry.result["structuredContent"]["onceward_note"]


async def test_cancellation_of_anything_else_is_relayed(gateways, upstream):
    agent = await gateways.start()
    await agent.post(cancellation(5), SESSION)
    assert upstream.seen[0].body == cancellation(5)


async def test_session_ends_upstream_only_after_its_writes(gateways, upstream):
    agent = await gateways.start()
    slow = upstream.next("pay", Gate())
    call = asyncio.create_task(agent.call("pay", session="s"))
    await slow.reached.wait()

    assert (await agent.http.delete("/mcp", headers=SESSION)).status_code == 200
    await agent.http.delete("/mcp", headers={"mcp-session-id": "idle"})
    before = [seen.headers["mcp-session-id"] for seen in upstream.requests("DELETE")]
    slow.open()
    await call

    await until(lambda: len(upstream.requests("DELETE")) == 2)
    assert (before, upstream.count("pay")) == (["idle"], 1)


def closes_early(upstream, opening, finish=None):
    """The write's stream ends before its result, which a GET with Last-Event-ID then gets."""

    async def open_and_close(seen):
        stream = await seen.stream()
        await stream.write(opening)
        return stream

    async def rest(seen):
        assert (seen.headers["last-event-id"], seen.headers["mcp-session-id"]) == ("e1", "s")
        (call,) = upstream.requests("pay")
        stream = await seen.stream()
        await stream.write(event(call.message(call.commit()), "e2"))
        return stream

    upstream.next("pay", open_and_close)
    return upstream.next("GET", Gate(finish or rest))


async def test_gateway_resumes_a_broken_stream_and_answers_on_the_callers(gateways, upstream):
    agent = await gateways.start()
    closes_early(upstream, b"id: e1\ndata:\n\n").open()

    answer = await agent.call("pay", session="s")

    assert (answer.texts, answer.state) == (["done 1"], "succeeded")


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_caller_that_resumes_too_gets_the_result_once(gateways, upstream, elsewhere):
    agent = await gateways.start()
    resumed_at = await gateways.start() if elsewhere else agent
    rest = closes_early(upstream, b"id: e1\nretry: 10\ndata:\n\n")
    paused = await agent.call("pay", session="s", request_id="mine")
    resume = {"last-event-id": re.search("id: (.*)", paused.response.text)[1]}

    stranger = await resumed_at.http.get("/mcp", headers=resume | {"mcp-session-id": "another"})
    resuming = asyncio.create_task(resumed_at.http.get("/mcp", headers=resume | SESSION))
    rest.open()
    answer = Answer(await resuming)

    assert (paused.messages, stranger.status_code) == ([], 400)
    assert (len(answer.messages), answer.message["id"], answer.texts, answer.verdict) == (
        1,
        "mine",
        ["done 1"],
        "executed",
    )
    assert len(upstream.requests("GET")) == 1


async def test_write_is_resumed_with_no_caller_there(gateways, upstream):
    agent = await gateways.start()
    rest = closes_early(upstream, b"id: e1\nretry: 10\ndata:\n\n")
    await agent.call("pay", session="s")

    rest.open()

    await agent.until_state("succeeded")


async def test_stream_that_cannot_be_resumed_is_unknown(gateways, upstream):
    agent = await gateways.start()
    closes_early(upstream, b"id: e1\ndata:\n\n", session_not_found).open()

    assert (await agent.call("pay", session="s")).verdict == "outcome_unknown"


async def test_session_works_only_for_the_principal_that_received_it(gateways, upstream):
    async def begin(seen):
        return seen.result({}, headers=SESSION)

    agent, replica = await gateways.start(top=TWO_AGENTS), await gateways.start(top=TWO_AGENTS)
    upstream.next("initialize", begin)
    session = (await agent.ask("initialize", headers={"authorization": "Bearer ann-token"})).response.headers[
        "mcp-session-id"
    ]

    stolen = [await agent.call("pay", session=guess, token="bob-token") for guess in (session, "s")]
    own = await replica.call("pay", session=session, token="ann-token")

    assert ([answer.status for answer in stolen], own.verdict) == ([404, 404], "executed")
    assert [seen.headers["mcp-session-id"] for seen in upstream.requests("pay")] == ["s"]


async def test_cancelled_joiner_does_not_send_when_the_first_call_is_turned_away(gateways, upstream):
    agent = await gateways.start()
    slow = upstream.next("pay", Gate(busy))
    first = asyncio.create_task(agent.call("pay", session="s"))
    await slow.reached.wait()
    joiner = asyncio.create_task(agent.call("pay", session="s", request_id="joiner"))
    await agent.until_joined()

    await agent.post(cancellation("joiner"), SESSION)
    slow.open()

    assert ([(await call).state for call in (first, joiner)], upstream.effects) == (["not_applied"] * 2, [])


async def test_retry_in_the_same_session_gets_the_question_that_the_first_call_left_before(gateways, upstream):
    question = {"jsonrpc": "2.0", "id": "q", "method": "elicitation/create"}
    may_ask, may_finish = asyncio.Event(), asyncio.Event()

    async def ask_late(seen):
        stream = await seen.stream()
        await may_ask.wait()
        await stream.write(event(question))
        await may_finish.wait()
        await stream.write(event(seen.message(seen.commit())))
        return stream

    agent = await gateways.start()
    upstream.next("pay", ask_late)
    call = {"json": request("tools/call", {"name": "pay"})[0], "headers": HEADERS | SESSION}
    async with agent.http.stream("POST", "/mcp", **call):
        pass
    await until(lambda: not agent.gateway.clients_in_tool_call)
    may_ask.set()

    async with agent.http.stream("POST", "/mcp", **call) as retry:
        chunks = retry.aiter_text()
        assert messages_in(await anext(chunks)) == [question]
        may_finish.set()
        assert "done 1" in "".join([chunk async for chunk in chunks])
