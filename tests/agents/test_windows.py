"""Real clients' windows are told apart, and their turns are counted."""

import asyncio

import pytest

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


@pytest.mark.parametrize("client", ["claude-legacy", "codex"], indirect=True)
async def test_unknown_in_one_window_does_not_block_another(client, gateways, workshop):
    gateway = await gateways.start("charge: once", url=workshop.url, upstream="timeout: 3s")
    client.add_server(f"{gateway.url}/mcp")

    async with client.window() as one, client.window() as two:
        assert "[onceward:outcome_unknown]" in await one.call("charge", order="1042", dollars=40)
        assert "[onceward:outcome_unknown]" in await one.call("charge", order="#1042", dollars=40)
        # The first charge waits on for an answer that never comes.
        workshop.may_answer = asyncio.Event()
        workshop.may_answer.set()
        assert "Charged as payment 2" in await two.call("charge", order="7", dollars=5)
        assert "[onceward:outcome_unknown]" in await two.call("charge", order="1042", dollars=40)
    async with client.window() as later:
        assert "Charged as payment 3" in await later.call("charge", order="8", dollars=5)

    assert workshop.charges == [("1042", 40), ("7", 5), ("8", 5)]


@pytest.mark.parametrize("client", ["codex"], indirect=True)
async def test_calls_for_one_prompt_are_one_turn(client, gateways, workshop):
    gateway = await gateways.start(url=workshop.url)
    client.add_server(f"{gateway.url}/mcp")

    async with client.window() as model:
        for tray in ("cups", "plates"):
            await model.call("kiln", tray=tray)

    (run,) = (await gateway.api("GET", "/v1/runs")).json()["items"]
    usage = await gateway.usage(run["run"])
    assert (usage["calls"], usage["turns"]) == (2, 1)
