"""What an undo must not answer, repeat or leave behind."""

import asyncio

import pytest
from mcp.server import MCPServer

from gateway.background.retention import prune_all
from tests.support import stdio
from tests.support.asgi import serving
from tests.support.shop import BEFORE, TRIP, VERIFY, decide, giving, rules, until_it
from tests.support.trip import certified

COMPENSATE = "/v1/runs/r/compensate"
ORDER, ROOM = {"id": 7}, {"room": 7}
BY_ROOM = "book: {undo: {tool: cancel, args: {room: args.room}}}\n"


async def test_agents_call_is_not_swallowed_by_an_old_undo(gateways, upstream):
    agent = await gateways.start(BY_ROOM)
    await agent.call("book", ROOM, run="r")
    await agent.act(COMPENSATE)
    await agent.call("book", ROOM, run="next")
    answer = await agent.call("cancel", ROOM, run="next")
    assert (answer.verdict, upstream.count("book"), upstream.count("cancel")) == ("executed", 2, 2)


async def test_undo_is_not_answered_by_another_writes_undo(gateways, upstream):
    agent = await gateways.start(
        """
        get_booking: read
        charge: {undo: {tool: payback, args: {order: args.order, amount: args.amount}}}
        payback: {key: order, verify: {tool: get_booking, applied: "true"}}
        """
    )
    for step in "ab":
        await agent.call("charge", {"order": 1, "amount": 5}, run="r", step=step)
    await agent.act(COMPENSATE)
    said = await certified(agent)
    assert (upstream.count("charge"), upstream.count("payback"), said["outcome"]) == (2, 1, "incomplete")


async def test_held_write_of_a_compensated_run_is_not_sent(gateways, upstream):
    agent = await gateways.start(rules("approval: {then: send}"))
    held = await agent.call("refund", ORDER, run="before the restart")
    await agent.call("refund", ORDER, run="r")
    await agent.act(COMPENSATE)
    assert ((await decide(agent, held.operation)).status_code, upstream.effects) == (409, [])


async def test_what_is_already_undone_is_not_undone_again(gateways, upstream):
    agent = await gateways.start(TRIP)
    await agent.call("book", ROOM, run="r")
    await agent.call("cancel", {"id": 1}, run="r")
    assert (await agent.act("/v1/runs/r/settlement"))["steps"][0]["drift"]
    await agent.act(COMPENSATE)
    assert upstream.count("cancel") == 1


async def test_effect_that_was_there_before_is_not_undone(gateways, upstream, orders):
    agent = await gateways.start(rules(BEFORE, VERIFY, "undo: {tool: recharge, args: {id: args.id}}"))
    orders[7] = {"status": "refunded"}

    async def nothing_to_do(seen):
        return giving(seen, {"ok": True})

    upstream.next("refund", nothing_to_do)
    answer = await agent.call("refund", ORDER, run="r")
    assert (await agent.operation(answer.operation))["looks"][-1]["answer"] == "already_there"
    await agent.act(COMPENSATE)
    assert upstream.effects == []


async def test_pruned_write_is_not_repeated_nor_undone_with_a_guess(gateways, upstream):
    agent = await gateways.start(TRIP)
    await agent.call("book", ROOM, run="r", step="s")
    gateways.clock.skip("31d")
    await prune_all(agent.gateway.ledger, 30 * 86_400_000)
    assert (await agent.call("book", ROOM, run="r", step="s")).verdict == "result_expired"
    await agent.act(COMPENSATE)
    assert (upstream.effects, (await certified(agent))["complete"]) == ([("book", ROOM)], False)


async def test_unnamed_run_is_undone_once(gateways, upstream):
    agent = await gateways.start(TRIP)
    run = (await agent.call("book", ROOM)).receipt["run"]
    gateways.clock.skip("1h")
    for _ in range(2):
        await agent.act(f"/v1/runs/{run}/compensate")
    assert (upstream.count("cancel"), (await agent.call("book", ROOM)).verdict) == (1, "executed")


@pytest.mark.parametrize("modern", [False, True])
async def test_sdk_server_is_approved_probed_and_undone_once_across_replicas(gateways, modern):
    server, books = MCPServer("shop"), []

    @server.tool()
    async def book(room: int, key: str) -> dict[str, int]:
        books.append("book")
        return {"id": 1}

    @server.tool()
    async def cancel(id: int) -> str:
        books.append("cancel")
        return "gone"

    @server.tool()
    async def get_booking(room: int) -> dict[str, bool]:
        return {"booked": books == ["book"]}

    tools = TRIP.replace("book:\n", "book:\n  approval: {then: send}\n  forward_key: {arg: key}\n", 1)
    async with serving(server.streamable_http_app()) as url:
        url = url if url.endswith("/mcp") else f"{url}/mcp"
        replicas = [await gateways.start(tools, url=url) for _ in range(2)]
        agent = replicas[0]
        options = {"modern": True} if modern else {"session": await stdio.open_session(agent)}
        held = await agent.call("book", ROOM, run="r", **options)
        await decide(agent, held.operation)
        await asyncio.gather(*(replicas[n % 2].call("book", ROOM, run="r", **options) for n in range(10)))
        await until_it(agent, held.operation, check="confirmed")
        await asyncio.gather(*(replicas[n % 2].act(COMPENSATE) for n in range(4)))
        await until_it(agent, held.operation, state="released")
        assert (books, (await certified(agent))["outcome"]) == (["book", "cancel"], "compensated")
        for replica in replicas:
            await replica.stop()
