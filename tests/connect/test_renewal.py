"""When a window starts a new MCP session by itself, nothing of the old one is sent into it."""

import pytest

from tests.support.client import until
from tests.support.windows import value

ASK = {"name": "get_asked", "arguments": {"method": "elicitation/create"}}


async def window_on(desk, upstream, **settings):
    async def initialize(seen):
        return seen.result({}, headers={"mcp-session-id": f"session-{len(upstream.seen)}"})

    upstream.always("initialize", initialize)
    desk.write({"shop": {"url": upstream.url, **settings}})
    await desk.serve()
    return await desk.open("shop")


@pytest.mark.parametrize("rule", ["once", "repeatable", {"mode": "observe"}])
async def test_write_whose_own_error_comes_with_a_404_is_not_sent_again(desk, upstream, rule):
    async def fail_late(seen):
        seen.commit()
        return seen.rpc_error(-32603, "no such mailbox for the receipt", 404)

    upstream.always("charge", fail_late)
    window = await window_on(desk, upstream, tools={"charge": rule})
    answer = await window.call("charge")
    assert (upstream.count("charge"), answer["error"]["message"]) == (1, "no such mailbox for the receipt")

    # The server may have meant its session after all.
    assert "result" in await window.call("mail")
    assert len(upstream.requests("initialize")) == 2


@pytest.mark.parametrize("asked", ["charge", "tools/list"], ids=["itself", "its check"])
async def test_write_that_is_turned_away_for_its_session_is_sent_in_the_next(desk, upstream, asked):
    async def forget(seen):
        return seen.rpc_error(-32001, "Session not found", 404, **({} if asked == "charge" else {"id": None}))

    upstream.next(asked, forget)
    window = await window_on(desk, upstream, trust_annotations=True)
    assert ("result" in await window.call("charge"), upstream.count("charge")) == (True, 1)


async def test_late_yes_to_a_server_that_died_does_not_answer_its_successors_question(desk):
    def questions():
        return [it["id"] for it in window.received if it.get("method") == "elicitation/create"]

    await desk.serve()
    window = await desk.open()
    for count in (1, 2):
        window.begin("tools/call", ASK)
        await until(lambda count=count: len(questions()) == count)
        await window.call(f"crash_{count}")
    last = window.begin("tools/call", ASK)
    await until(lambda: len(questions()) == 3)

    for question, action in zip(questions(), ["accept", "accept", "decline"], strict=True):
        window.send({"id": question, "result": {"action": action}})
    assert value(await window.answer(last)) == {"action": "decline"}
