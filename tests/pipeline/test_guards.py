"""What stops a restarted agent, or a puzzled model, from repeating a write that is in flight or in doubt."""

import asyncio

import pytest

from tests.support.client import HEADERS, request, until
from tests.support.upstream import Gate, event, lose_reply, lose_request


async def missed(agent, upstream, tool, then=None, **naming):
    """Makes a call whose caller hangs up before it ends."""
    slow = upstream.next(tool, Gate(then) if then else Gate())
    call = asyncio.create_task(agent.call(tool, **naming))
    await slow.reached.wait()
    call.cancel()
    await until(lambda: not agent.gateway.clients_in_tool_call)
    slow.open()
    await until(lambda: not agent.gateway.writes_in_flight)


async def test_operation_in_flight_is_joined_from_a_new_run_and_then_belongs_to_it(gateways, upstream):
    agent = await gateways.start(upstream="default: once")
    slow = upstream.always("pay", Gate())
    first = asyncio.create_task(agent.call("pay", run="old", key="k"))
    await slow.reached.wait()
    second = asyncio.create_task(agent.call("pay", run="new"))
    await agent.until_joined()
    slow.open()

    assert (await second).operation == (await first).operation
    assert [operation["id"] for operation in await agent.operations(run="new")] == [(await first).operation]
    assert ((await agent.call("pay", run="new")).verdict, upstream.count("pay")) == ("replayed", 1)


async def test_missed_answer_is_collected_once_from_any_run_for_a_day(gateways, upstream):
    agent = await gateways.start("pay: {window: 1m}")
    await missed(agent, upstream, "pay", run="old")
    gateways.clock.skip("23h")

    collected, third = await agent.call("pay", run="new"), await agent.call("pay", run="third")

    assert (collected.verdict, len(collected.texts), third.verdict) == ("replayed", 2, "executed")


async def test_answer_that_is_collected_after_its_window_is_protected_afresh(gateways, upstream):
    agent = await gateways.start(upstream="default: once")
    await missed(agent, upstream, "pay")
    gateways.clock.skip("31m")

    collected, repeated = await agent.call("pay"), await agent.call("pay")

    assert (repeated.verdict, upstream.count("pay")) == ("replayed", 1)
    assert collected.receipt["protected_until"] == repeated.receipt["protected_until"]


async def test_caller_that_stops_reading_does_not_keep_the_result_from_its_retry(gateways, upstream, monkeypatch):
    async def flood(seen):
        stream = await seen.stream()
        for _ in range(12):
            await stream.write(event({"jsonrpc": "2.0", "method": "notifications/message", "params": "x" * 2**20}))
        await stream.write(event(seen.message(seen.commit())))
        return stream

    monkeypatch.setattr("gateway.pipeline.delivery._DELIVERY_SECONDS", 0.05)
    agent = await gateways.start()
    upstream.next("pay", flood)

    async with agent.http.stream("POST", "/mcp", json=request("tools/call", {"name": "pay"})[0], headers=HEADERS):
        await agent.until_state("succeeded")
        assert (await agent.call("pay")).texts[0] == "done 1"


async def test_run_that_missed_its_answer_gets_it_with_no_note_even_where_repeats_are_refused(gateways, upstream):
    agent = await gateways.start("pay: {on_repeat: refuse}")
    await missed(agent, upstream, "pay", run="r")

    collected, repeated = await agent.call("pay", run="r"), await agent.call("pay", run="r")

    assert (collected.texts, repeated.verdict) == (["done 1"], "already_applied")


async def test_missed_repeatable_call_is_collected_once_and_then_repeats_go_on(gateways, upstream):
    agent = await gateways.start("click: repeatable")
    await missed(agent, upstream, "click")
    assert [(await agent.call("click")).verdict for _ in range(2)] == ["replayed", "executed"]


async def test_unknown_repeatable_call_is_reported_once_and_holds_nothing_back(gateways, upstream):
    agent = await gateways.start("click: repeatable")
    await missed(agent, upstream, "click", lose_reply)
    assert [(await agent.call("click")).verdict for _ in range(2)] == ["outcome_unknown", "executed"]


@pytest.mark.parametrize("naming", [{}, {"key": "k"}])
async def test_unknown_idempotent_call_is_sent_again(gateways, upstream, naming):
    agent = await gateways.start("set: idempotent")
    upstream.next("set", lose_request)

    lost, again = await agent.call("set", **naming), await agent.call("set", **naming)

    assert (lost.verdict, lost.receipt["retry"], again.state) == ("outcome_unknown", "later", "succeeded")
    assert (again.operation == lost.operation) == bool(naming)


async def test_second_send_that_is_turned_away_leaves_the_doubt(gateways, upstream):
    async def busy(seen):
        return seen.rpc_error(-32000, "slow down", 429, id=None)

    agent = await gateways.start("set: idempotent")
    upstream.next("set", lose_reply)
    upstream.next("set", busy)
    await agent.call("set", key="k")

    again = await agent.call("set", key="k")

    assert (again.verdict, again.state) == ("upstream_unavailable", "unknown")


async def test_unknown_content_is_held_back_under_any_key_in_any_run_for_ever(gateways, upstream):
    agent = await gateways.start("pay: {on_unknown: continue}")
    upstream.next("pay", lose_reply)
    await agent.call("pay", run="a", key="first")
    gateways.clock.skip("400d")

    namings = [{"key": "second"}, {"run": "b"}, {"run": "a", "step": "s"}, {}]

    assert [(await agent.call("pay", **naming)).verdict for naming in namings] == ["outcome_unknown"] * 4
    assert upstream.count("pay") == 1


@pytest.mark.parametrize(
    ("on_unknown", "held"),
    [("hold_tool", {"reworded"}), ("hold_run", {"reworded", "keyed", "other tool"}), ("continue", set())],
)
async def test_on_unknown_holds_back_what_it_says(gateways, upstream, on_unknown, held):
    agent = await gateways.start(f"pay: {{on_unknown: {on_unknown}}}\nlook: read\nclick: repeatable")
    upstream.next("pay", lose_reply)
    await agent.call("pay", {"n": 0}, run="r")

    answers = {
        "reworded": await agent.call("pay", {"n": 1}, run="r"),
        "keyed": await agent.call("pay", {"n": 2}, run="r", key="k"),
        "other tool": await agent.call("click", run="r"),
        "read": await agent.call("look", run="r"),
        "other run": await agent.call("pay", {"n": 3}, run="other"),
    }

    assert {name for name, answer in answers.items() if answer.verdict == "outcome_unknown"} == held
    assert len(upstream.effects) == 6 - len(held)


async def test_new_run_that_meets_an_unknown_operation_is_held_too(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", lose_reply)
    await agent.call("pay", run="old")

    await agent.call("pay", run="new")

    assert (await agent.call("pay", {"reworded": True}, run="new")).verdict == "outcome_unknown"


@pytest.mark.parametrize("retry", [{"arguments": {"n": "reworded"}, "run": "r"}, {"arguments": {"n": 1}, "key": "new"}])
async def test_call_is_refused_once_more_when_the_doubt_turns_out_applied(gateways, upstream, retry):
    agent = await gateways.start()
    upstream.next("pay", lose_reply)
    lost = await agent.call("pay", {"n": 1}, run="r")
    await agent.resolve(lost.operation, "applied")

    warned, insisted = await agent.call("pay", **retry), await agent.call("pay", **retry)

    assert (warned.verdict, warned.receipt["retry"], warned.operation) == ("already_applied", "later", lost.operation)
    assert '{"n":1}' in warned.text
    assert insisted.verdict == "executed"


async def test_caller_that_has_heard_of_the_resolution_is_not_held_again(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", lose_reply)
    await agent.resolve((await agent.call("pay", run="r")).operation, "applied")

    same, different = await agent.call("pay", run="r"), await agent.call("pay", {"n": 2}, run="r")

    assert (same.verdict, same.result.get("isError"), different.verdict) == ("replayed", None, "executed")


async def test_resolving_as_not_applied_lets_the_retry_through_once(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", lose_request)
    await agent.resolve((await agent.call("pay", key="k")).operation, "not_applied")

    verdicts = [(await agent.call("pay", key="k")).verdict for _ in range(2)]

    assert (verdicts, upstream.count("pay")) == (["executed", "replayed"], 1)


async def test_in_progress_invites_a_retry_that_collects_the_result_for_free(gateways, upstream):
    agent = await gateways.start("job: {effect: repeatable, answer_within: 20ms}")
    slow = upstream.always("job", Gate())

    waits = [await agent.call("job", run="r") for _ in range(3)]
    slow.open()
    await agent.until_state("succeeded")
    result = await agent.call("job", run="r")

    assert [(wait.verdict, wait.receipt["retry"], wait.state) for wait in waits] == [
        ("in_progress", "later", "sent")
    ] * 3
    assert (result.texts, upstream.count("job")) == (["done 1"], 1)
    assert (await agent.usage("r"))["calls"] == 1


async def test_refusal_masks_the_earlier_call_by_its_own_tools_rule(gateways, upstream):
    agent = await gateways.start("pay: {sensitive: card, on_unknown: hold_run}")
    upstream.next("pay", lose_reply)
    await agent.resolve((await agent.call("pay", {"card": "4242 4242"}, run="r")).operation, "applied")

    assert '{"card":"[masked]"}' in (await agent.call("mail", run="r")).text
