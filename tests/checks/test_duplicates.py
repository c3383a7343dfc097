"""A write that did happen twice is reported, and a retry that made no second effect is not."""

import asyncio

import pytest

from tests.console.visitor import signed_in
from tests.support.client import until
from tests.support.receiver import Receiver
from tests.support.shop import VERIFY, open_shop, rules, until_it
from tests.support.store import Store, comparing
from tests.support.upstream import Gate, lose_reply, lose_request

ORDER = {"id": 7}


async def freed(gateways, agent, tool="refund", arguments=ORDER):
    lost = await agent.call(tool, arguments)
    gateways.clock.skip("61s")
    await until_it(agent, lost.operation, state="not_applied")
    return lost.operation


async def gauge(agent):
    lines = (await agent.api("GET", "/metrics")).text.splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith("onceward_duplicated_operations")]


@pytest.mark.parametrize("first_to_answer", ["retry", "late"])
async def test_late_success_beside_a_retry_is_reported_everywhere(gateways, upstream, first_to_answer):
    open_shop(upstream)
    async with Receiver().serving() as receiver:
        agent = await gateways.start(rules(VERIFY), upstream="timeout: 300ms", top=receiver.config())
        late, again = upstream.next("refund", Gate()), upstream.next("refund", Gate())
        first = await freed(gateways, agent)
        patient = await gateways.start(rules(VERIFY), top=receiver.config())
        retry = asyncio.create_task(patient.call("refund", ORDER))
        await again.reached.wait()
        if first_to_answer == "late":
            late.open()
            assert (await until_it(agent, first, check="contradicted"))["duplicate_of"] is None
        again.open()
        second = (await retry).operation
        late.open()

        await until_it(agent, first, duplicate_of=second)
        notice = await receiver.until("operation.duplicated")

    assert ((await agent.operation(second))["duplicate_of"], upstream.count("refund")) == (first, 2)
    assert (notice["operation"], notice["duplicate_of"], await gauge(agent)) == (first, second, [1])
    inbox = (await (await signed_in(agent)).open("/console?kind=duplicated")).response.text
    assert first in inbox and second in inbox
    await agent.resolve(first, "applied")
    assert await gauge(agent) == [0]


async def test_late_success_under_the_retrys_own_key_is_no_duplicate(gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(rules(VERIFY, "forward_key: {arg: key, within: 1h}"), upstream="timeout: 300ms")
    late = upstream.next("refund", Gate())
    first = await freed(gateways, agent)
    await agent.call("refund", ORDER)

    late.open()
    await until(lambda: not agent.gateway.writes_in_flight)

    shown = await agent.operation(first)
    assert (shown["check"], shown["duplicate_of"], shown["events"][-1]["kind"]) == ("unchecked", None, "late_answer")


@pytest.mark.parametrize("row", ["mine", "theirs"])
async def test_comparing_probe_finds_a_late_commit_that_brought_no_answer(gateways, upstream, row):
    Store(upstream)
    agent, note = await gateways.start(comparing("note")), {"order_id": "o-1", "text": "mine"}
    upstream.next("note", lose_request)
    first = await freed(gateways, agent, "note", note)
    second = (await agent.call("note", note)).operation

    upstream.effects.append(("note", note | {"text": row}))
    reads = len(upstream.requests("get_order"))

    def looked_again():
        gateways.clock.skip("2s")
        return len(upstream.requests("get_order")) > reads and not agent.gateway.jobs

    await until(looked_again)
    assert (await agent.operation(first))["duplicate_of"] == (second if row == "mine" else None)


async def test_successful_retry_of_an_idempotent_write_settles_its_own_first_try(gateways, upstream):
    agent = await gateways.start("label: idempotent")
    for _ in range(2):
        upstream.next("label", lose_reply)
    first, different = await agent.call("label", ORDER), await agent.call("label", {"id": 8})

    await agent.call("label", ORDER, run="restarted")

    states = [(await agent.operation(it.operation))["state"] for it in (first, different)]
    assert (states, (await agent.call("label", ORDER)).verdict) == (["succeeded", "unknown"], "executed")
