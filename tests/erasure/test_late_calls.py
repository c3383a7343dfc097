"""An erased operation still stops its retries, whatever state it was in, and nothing that comes late is stored."""

import asyncio
from pathlib import Path

import pytest

from gateway.background.retention import prune_all
from gateway.times import SECOND
from tests.erasure.searching import ANN, ANNS, in_tables, places_with
from tests.ledger import specimen
from tests.support.client import until
from tests.support.faults import connect, query
from tests.support.shop import decide, giving
from tests.support.upstream import Gate, lose_reply

CALL = {"customer": ANN, "memo": ANNS, "trace": 1}


def rule(more=""):
    return f"get: read\npay: {{subject: args.customer, capture: true, {more}}}"


async def erase(agent):
    return await agent.act("/v1/erasures", subject=ANN)


async def left(agent, gateways):
    await agent.gateway.call_recorder.flush()
    return places_with(in_tables(gateways), ANN, ANNS)


async def echo(seen):
    seen.commit()
    return giving(seen, seen.arguments)


@pytest.mark.parametrize(
    ("more", "naming"),
    [("", {"key": "k"}), ("", {"step": "s"}), ("", {}), ("key: [customer]", {}), ("on_repeat: confirm", {})],
)
async def test_late_retry_gets_result_expired_and_is_not_captured(gateways, upstream, more, naming):
    agent = await gateways.start(rule(more))
    await agent.call("pay", CALL, run="r", **naming)
    await erase(agent)

    retry = await agent.call("pay", CALL, run="r", **naming)

    assert (retry.verdict, upstream.count("pay"), await left(agent, gateways)) == ("result_expired", 1, [])


@pytest.mark.parametrize("approved", [False, True])
async def test_held_call_is_denied_for_good(gateways, upstream, approved):
    agent = await gateways.start(rule("approval: {then: wait}"))
    held = await agent.call("pay", CALL, key="k")
    if approved:
        await decide(agent, held.operation)
    await erase(agent)

    assert (await decide(agent, held.operation)).status_code == 409
    assert (await agent.call("pay", CALL, key="k")).verdict == "approval_denied"
    assert (upstream.count("pay"), await left(agent, gateways)) == (0, [])


@pytest.mark.parametrize("padding", [0, 5 << 20], ids=["small", "in segments"])
async def test_answer_in_flight_reaches_its_caller_and_is_not_stored(gateways, upstream, padding):
    async def answer(seen):
        seen.commit()
        return seen.result({"content": [{"type": "text", "text": ANNS + " " * padding}]})

    agent, gate = await gateways.start(rule("undo: {tool: back, args: {to: args.customer}}")), Gate(answer)
    upstream.next("pay", gate)
    sending = asyncio.create_task(agent.call("pay", CALL, key="k"))
    await gate.reached.wait()
    report = await erase(agent)
    joining = asyncio.create_task(agent.call("pay", CALL, key="k"))
    await agent.until_joined()

    gate.open()

    sent, _ = await sending, await joining
    assert (sent.verdict, sent.text.strip(), report["unfinished"]) == ("executed", ANNS, [sent.operation])
    assert (await agent.call("pay", CALL, key="k")).verdict == "result_expired"
    assert (upstream.count("pay"), await left(agent, gateways)) == (1, [])


@pytest.mark.parametrize("resolved", [False, True])
async def test_answer_that_comes_after_the_timeout_is_not_stored(gateways, upstream, resolved):
    agent, gate = await gateways.start(rule(), upstream="timeout: 50ms"), upstream.next("pay", Gate(echo))
    lost = await agent.call("pay", CALL, key="k")
    if resolved:
        await agent.resolve(lost.operation, "applied")
    await erase(agent)

    gate.open()

    await until(lambda: upstream.count("pay") and not agent.gateway.writes_in_flight)
    assert (await agent.call("pay", CALL, key="k")).verdict == "result_expired"
    assert await left(agent, gateways) == []


async def test_what_a_probe_in_flight_sees_is_not_stored(gateways, upstream):
    async def state(seen):
        return giving(seen, {"memo": ANNS})

    gate = upstream.next("get", Gate(state))
    agent = await gateways.start(rule("verify: {tool: get, applied: has(state.memo)}"))
    sending = asyncio.create_task(agent.call("pay", CALL))
    await gate.reached.wait()
    await erase(agent)

    gate.open()

    sent = await sending

    async def confirmed():
        return (await agent.operation(sent.operation))["check"] == "confirmed"

    await until(confirmed)
    assert await left(agent, gateways) == []


async def time_out_after_the_effect(seen):
    seen.commit()
    return seen.tool_error(f"timed out waiting for {ANNS}")


@pytest.mark.parametrize("failure", [lose_reply, time_out_after_the_effect])
@pytest.mark.parametrize("more", ["", "forward_key: {arg: once, within: 1h}"])
async def test_doubt_still_holds_back_its_retry_under_any_key(gateways, upstream, failure, more):
    agent = await gateways.start(rule(more))
    upstream.always("pay", failure)
    await agent.call("pay", CALL, key="k", run="r")
    await erase(agent)

    retries = [
        await agent.call("pay", CALL, key=key, run=run) for key, run in (("k", "r"), ("new", "r"), (None, "new"))
    ]

    assert all(retry.receipt["decision"] == "refused" for retry in retries)
    assert not any("cannot be read" in retry.text for retry in retries)
    assert (upstream.count("pay"), await left(agent, gateways)) == (1, [])


@pytest.mark.parametrize(
    ("then", "now", "change"), [("", "ignore: [trace]", {}), ("key: [customer]", "key: [memo]", {"trace": 2})]
)
async def test_unknown_call_still_stops_its_retry_after_its_rule_is_edited(gateways, upstream, then, now, change):
    before = await gateways.start(rule(then))
    upstream.next("pay", lose_reply)
    await before.call("pay", CALL, run="r")
    await erase(before)
    await before.stop()

    agent = await gateways.start(rule(now))
    await agent.call("pay", CALL | change, run="new")

    assert upstream.count("pay") == 1
    assert (await agent.call("pay", {"customer": "someone else", "memo": "x"}, run="other")).verdict == "executed"


async def test_note_that_outlived_pruning_is_still_erased(gateways, upstream):
    agent = await gateways.start(rule("approval: {then: wait}"))
    await decide(agent, (await agent.call("pay", CALL, key="k")).operation, note=ANNS)
    await agent.call("pay", CALL, key="k")
    await agent.gateway.call_recorder.flush()
    gateways.clock.skip("2d")
    await prune_all(agent.gateway.ledger, SECOND)
    assert "table approvals" in await left(agent, gateways)

    await erase(agent)

    assert await left(agent, gateways) == []


@pytest.mark.sqlite
async def test_operations_of_the_last_release_are_erased_and_still_stop_every_retry(gateways, upstream):
    with connect(gateways.ledger_url) as connection:
        connection.executescript((Path(specimen.__file__).parent / "specimens/0002.sql").read_text())
    gateways.clock.set(query(gateways.ledger_url, "SELECT max(changed_at) FROM operations")[0][0])
    tools = "refund: {key: order, subject: args.order}\n'*': {subject: args.order}"
    agent = await gateways.start(tools, environment=specimen.ENVIRONMENT)

    assert (await agent.act("/v1/erasures", subject="7"))["operations"] == len(specimen.CALLS)

    for tool, naming, _, verdict in specimen.CALLS:
        retry = await agent.call(tool, specimen.ARGUMENTS, run="r", **naming)
        assert (tool, retry.verdict) == (tool, verdict.replace("replayed", "result_expired"))
    assert (upstream.seen, query(gateways.ledger_url, "SELECT kind FROM payloads")) == ([], [])
