"""What follows when a caller gives up on a call: its next one is neither doubled nor answered from the past."""

import asyncio

import pytest

from tests.support.client import until
from tests.support.upstream import Gate

SESSION = {"mcp-session-id": "s"}


async def give_up_on(agent, upstream, tool, arguments=None, *, reason="timed out", **options):
    """Starts a slow call, and cancels it. Gives its gate, and the task that still waits for its answer."""
    slow = upstream.next(tool, Gate())
    call = asyncio.create_task(agent.call(tool, arguments, session="s", request_id=5, **options))
    await slow.reached.wait()
    await cancel(agent, 5, reason)
    return slow, call


async def cancel(agent, request_id, reason):
    params = {"requestId": request_id, "reason": reason}
    await agent.post({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}, SESSION)


@pytest.mark.parametrize("run", [None, "r"])
async def test_reworded_retry_of_a_missed_write_is_held_once_and_told_what_happened(gateways, upstream, run):
    agent = await gateways.start()
    slow, call = await give_up_on(agent, upstream, "mail", {"text": "Hi"}, run=run)
    slow.open()
    await call

    held = await agent.call("mail", {"text": "Hi."}, run=run)
    assert (held.verdict, "done 1" in held.text, upstream.count("mail")) == ("already_applied", True, 1)
    assert (await agent.call("mail", {"text": "Bye"}, run=run)).verdict == "executed"


async def test_reworded_retry_after_a_hang_up_waits_for_the_write_in_flight(gateways, upstream):
    agent = await gateways.start("mail: {answer_within: 1m}")
    impatient = await gateways.start("mail: {answer_within: 50ms}")
    slow = upstream.next("mail", Gate())
    call = asyncio.create_task(agent.call("mail", {"text": "Hi"}))
    await slow.reached.wait()
    call.cancel()
    await until(lambda: not agent.gateway.clients_in_tool_call)
    await agent.call("ping_the_ledger")

    assert (await impatient.call("mail", {"text": "Hi."})).verdict == "in_progress"
    patient = asyncio.create_task(agent.call("mail", {"text": "Hi."}))
    slow.open()
    assert ((await patient).verdict, upstream.count("mail")) == ("already_applied", 1)


async def test_missed_answer_holds_nothing_that_is_plainly_different_or_once_it_is_collected(gateways, upstream):
    agent = await gateways.start("mail: once")
    slow, call = await give_up_on(agent, upstream, "mail", {"n": 1}, run="r")
    slow.open()
    await call

    different = [("mail", {"run": "r", "key": "k"}), ("mail", {"run": "another"}), ("post", {"run": "r"})]
    assert [(await agent.call(tool, {"n": 2}, **names)).verdict for tool, names in different] == ["executed"] * 3
    assert (await agent.call("mail", {"n": 1}, run="r")).texts == ["done 1"]
    assert (await agent.call("mail", {"n": 3}, run="r")).verdict == "executed"


async def test_result_of_an_abandoned_call_is_not_passed_off_as_new(gateways, upstream):
    agent = await gateways.start("run_tests: repeatable")
    slow, call = await give_up_on(agent, upstream, "run_tests")
    slow.open()
    await call

    old, new = await agent.call("run_tests"), await agent.call("run_tests")
    assert (old.verdict, "[onceward:replayed]" in old.text, new.texts) == ("replayed", True, ["done 2"])
    assert "onceward_note" in old.result["structuredContent"]


@pytest.mark.parametrize("effect", ["repeatable", "idempotent"])
@pytest.mark.parametrize("finishes", [True, False])
async def test_users_cancellation_reaches_the_server_and_the_next_call_is_sent(gateways, upstream, effect, finishes):
    agent = await gateways.start(f"run_tests: {effect}")
    slow, call = await give_up_on(agent, upstream, "run_tests", reason="AbortError: user-cancel")
    if finishes:
        slow.open()
        await call

    assert (await agent.call("run_tests", session="s")).verdict == "executed"
    assert [seen.params["requestId"] for seen in upstream.requests("notifications/cancelled")] == [5]
    assert (await call).state == ("succeeded" if finishes else "unknown")


async def test_cancelling_a_retry_cancels_the_call_that_it_joined(gateways, upstream):
    agent = await gateways.start("run_tests: repeatable")
    await give_up_on(agent, upstream, "run_tests")
    retry = asyncio.create_task(agent.call("run_tests", session="s", request_id=6))
    await agent.until_joined()
    await cancel(agent, 6, "user-cancel")

    assert (await agent.call("run_tests", session="s")).verdict == "executed"
    assert [seen.params["requestId"] for seen in upstream.requests("notifications/cancelled")] == [5]
    await retry


@pytest.mark.parametrize(("rule", "names"), [("once", {}), ("repeatable", {"key": "k"})])
async def test_users_cancellation_never_cuts_short_what_must_not_happen_twice(gateways, upstream, rule, names):
    agent = await gateways.start(f"pay: {rule}")
    slow, call = await give_up_on(agent, upstream, "pay", reason="user-cancel", **names)
    slow.open()
    await call

    assert ((await agent.call("pay", **names)).verdict, upstream.count("pay")) == ("replayed", 1)
    assert upstream.requests("notifications/cancelled") == []


@pytest.mark.parametrize(("retried", "verdict"), [("Hi", "replayed"), ("Hi!", "already_applied")])
async def test_call_with_another_unfamiliar_header_does_not_use_up_a_missed_answer(
    gateways, upstream, retried, verdict
):
    agent = await gateways.start()
    slow, call = await give_up_on(agent, upstream, "mail", {"text": "Hi"}, headers={"X-Shop": "a"})
    slow.open()
    await call

    other = await agent.call("mail", {"text": "Bye"}, headers={"X-Shop": "b"})
    gateways.clock.skip("20m")
    retry = await agent.call("mail", {"text": retried}, headers={"X-Shop": "a"})

    assert (retry.verdict, upstream.count("mail")) == (verdict, 1)
    assert (other.verdict, "Hi" in other.text, "x-shop" in other.text) == ("key_conflict", False, True)


async def test_result_that_was_announced_long_ago_comes_with_a_note(gateways, upstream):
    agent = await gateways.start("run_tests: {effect: repeatable, answer_within: 20ms}")
    slow = upstream.next("run_tests", Gate())
    assert (await agent.call("run_tests")).verdict == "in_progress"
    slow.open()
    await agent.until_state("succeeded")
    gateways.clock.skip("20m")

    assert "[onceward:replayed]" in (await agent.call("run_tests")).text
