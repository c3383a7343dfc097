"""`?wait=` answers once an operation is decided or its outcome is known, and `approved` says plainly whether it is."""

import asyncio

import pytest

from gateway.operator.api import waiting
from tests.support.client import until
from tests.support.gateways import TWO_AGENTS
from tests.support.shop import decide
from tests.support.upstream import lose_reply

HELD = "pay: {effect: once, approval: true}"


def open_waits(agent):
    return agent.gateway.limiter.held("waits", "operator")


async def begin_wait(agent, operation):
    wait = asyncio.create_task(agent.api("GET", f"/v1/operations/{operation}", wait="1h"))
    await until(lambda: open_waits(agent))
    return wait


async def answer_to(wait):
    response = await asyncio.wait_for(wait, waiting.LONGEST_SECONDS / 2)
    return response.json()["state"], response.json()["approved"]


@pytest.mark.parametrize(("decision", "expected"), [("approve", ("held", True)), ("deny", ("denied", False))])
async def test_wait_ends_with_a_decision_on_another_replica(gateways, decision, expected):
    agent, other = await gateways.start(HELD), await gateways.start(HELD)
    held = (await agent.call("pay")).operation
    wait = await begin_wait(agent, held)

    await decide(other, held, decision)

    assert await answer_to(wait) == expected
    assert await answer_to(agent.api("GET", f"/v1/operations/{held}", wait=60)) == expected


async def test_wait_ends_when_an_unknown_is_resolved(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", lose_reply)
    lost = (await agent.call("pay")).operation
    wait = await begin_wait(agent, lost)

    await agent.resolve(lost, "applied")

    assert await answer_to(wait) == ("succeeded", False)


async def test_wait_ends_with_its_time_a_hang_up_or_a_stop(gateways):
    agent = await gateways.start(HELD)
    held = (await agent.call("pay")).operation
    assert await answer_to(agent.api("GET", f"/v1/operations/{held}", wait="20ms")) == ("held", False)

    (await begin_wait(agent, held)).cancel()
    await until(lambda: not open_waits(agent))

    wait = await begin_wait(agent, held)
    await agent.gateway.drain()
    assert await answer_to(wait) == ("held", False)


async def test_waits_are_bounded_and_only_for_the_callers_own_operations(gateways):
    agent = await gateways.start(HELD, top=f"{TWO_AGENTS}\nlimits: {{calls_in_flight: 1}}")
    held = (await agent.call("pay", token="ann-token")).operation
    path, first = f"/v1/operations/{held}", await begin_wait(agent, held)

    assert (await agent.api("GET", path, wait=60)).status_code == 429
    assert (await agent.api("GET", path, wait=60, token="bob-token")).status_code == 404
    assert {(await agent.api("GET", path, wait=bad)).status_code for bad in ("-1", "nan", "soon", "1e9")} == {400}
    assert [waiting.seconds_in(text) for text in ("0", "0s", "1.5", "500ms", "999", "2h")] == [0, 0, 1.5, 0.5, 60, 60]
    first.cancel()


async def test_approved_holds_once_the_call_is_sent_and_lapses_with_an_unused_approval(gateways):
    agent = await gateways.start(HELD)
    used, unused, undecided = [(await agent.call("pay", {"n": n})).operation for n in range(3)]
    for operation in (used, unused):
        await decide(agent, operation)
    await agent.call("pay", {"n": 0})

    async def approved():
        return {item["id"]: item["approved"] for item in await agent.operations()}

    assert await approved() == {used: True, unused: True, undecided: False}
    gateways.clock.skip("30d")
    assert await approved() == {used: True, unused: False, undecided: False}
