"""The ways in which agents and their frameworks repeat a write. Effects are counted at the upstream."""

import asyncio
import itertools
import re

import pytest

from tests.support.client import until
from tests.support.upstream import Gate, commit_then_fail, lose_reply

CHARGE = {"order": 7, "amount": 20}


async def test_retry_after_lost_reply_does_not_charge_again(gateways, upstream):
    agent = await gateways.start()
    upstream.next("charge", lose_reply)

    first, second = await agent.call("charge", CHARGE), await agent.call("charge", CHARGE)

    assert upstream.count("charge") == 1
    for answer in (first, second):
        assert (answer.status, answer.result["isError"], len(answer.texts)) == (200, True, 1)
        assert "structuredContent" not in answer.result
        assert answer.text.startswith("[onceward:outcome_unknown]")
        assert f"say at {answer.receipt['url']} whether it happened" in answer.text
        assert answer.receipt == {
            "url": f"{agent.url}/console/operations/{answer.operation}",
            "decision": "refused",
            "reason": "outcome_unknown",
            "retry": "after_operator",
            "operation": first.operation,
            "state": "unknown",
            "run": first.receipt["run"],
        }


@pytest.mark.parametrize("effect", ["once", "repeatable", "idempotent"])
async def test_impatient_client_gets_the_real_result_in_a_new_session(gateways, upstream, effect):
    agent = await gateways.start(f"send: {effect}")
    slow = upstream.always("send", Gate())
    impatient = asyncio.create_task(agent.call("send", {"to": "a"}, session="one", run="r"))
    await slow.reached.wait()
    impatient.cancel()
    await until(lambda: not agent.gateway.clients_in_tool_call)

    retry = asyncio.create_task(agent.call("send", {"to": "a"}, session="two", run="r", request_id="retry"))
    await agent.until_joined()
    slow.open()

    answer = await retry
    assert upstream.count("send") == 1
    assert (answer.message["id"], answer.verdict, answer.texts[0]) == ("retry", "replayed", "done 1")
    assert ("[onceward:replayed]" in answer.text) == (effect != "once")


async def test_gateway_killed_mid_send_leaves_the_operation_unknown(gateways, upstream):
    doomed = await gateways.spawn()
    slow = upstream.always("charge", Gate())
    call = asyncio.create_task(doomed.call("charge", CHARGE))
    await slow.reached.wait()
    doomed.process.kill()
    await asyncio.gather(call, doomed.process.wait(), return_exceptions=True)
    slow.open()

    restarted = await gateways.start()
    retry = await restarted.call("charge", CHARGE)

    assert retry.verdict == "outcome_unknown"
    assert [operation["state"] for operation in await restarted.operations()] == ["unknown"]
    assert upstream.count("charge") == 1


async def test_error_after_commit_is_replayed_with_a_note(gateways, upstream):
    agent = await gateways.start("create: once")
    upstream.next("create", commit_then_fail)

    first, second = await agent.call("create"), await agent.call("create")

    assert upstream.count("create") == 1
    assert (first.verdict, first.state, first.texts) == ("executed", "errored", ["the mail server is down"])
    assert (second.verdict, second.result["isError"], second.texts[0]) == ("replayed", True, first.text)
    assert f"say at {second.receipt['url']} whether it happened" in second.texts[1]


@pytest.mark.parametrize("status", [200, 400, 404])
@pytest.mark.parametrize("code", [-32600, -32601, -32602, -32603])
async def test_protocol_error_after_commit_frees_nothing(gateways, upstream, code, status):
    async def commit_then_protocol_error(seen):
        seen.commit()
        return seen.rpc_error(code, "Elicitation not supported", status)

    agent = await gateways.start("create: once")
    upstream.next("create", commit_then_protocol_error)

    first, second = await agent.call("create"), await agent.call("create")

    assert upstream.count("create") == 1
    assert (first.status, first.error) == (status, {"code": code, "message": "Elicitation not supported"})
    assert (second.status, second.error["code"], second.verdict, second.state) == (200, code, "replayed", "errored")
    assert "It was not done again" in second.error["message"]


async def test_burst_of_identical_calls_is_one_effect_and_nine_results(gateways, upstream):
    agent = await gateways.start()
    slow = upstream.always("book", Gate())
    orders = itertools.islice(itertools.permutations({"a": 1, "b": 2, "c": 3, "d": 4}.items()), 9)
    calls = asyncio.gather(*(agent.call("book", dict(order)) for order in orders))
    await slow.reached.wait()
    await agent.until_joined(8)
    slow.open()

    answers = await calls

    assert upstream.count("book") == 1
    assert [answer.result["structuredContent"]["id"] for answer in answers] == [1] * 9
    assert sorted(answer.verdict for answer in answers) == ["executed"] + ["replayed"] * 8


async def test_whole_run_again_after_a_restart_repeats_nothing(gateways, upstream):
    for expected in ("executed", "replayed"):
        agent = await gateways.start(upstream="default: once")
        answers = [await agent.call("charge", CHARGE, run="r"), await agent.call("email", {"to": "a"}, run="r")]
        await agent.stop()
        assert [answer.verdict for answer in answers] == [expected] * 2
    assert len(upstream.effects) == 2


async def test_reworded_refund_is_one_effect_and_another_amount_conflicts(gateways, upstream):
    agent = await gateways.start("refund: {key: [order_id], ignore: [reason]}")

    first = await agent.call("refund", {"order_id": 7, "amount": 5, "reason": "broken"}, run="a")
    reworded = await agent.call("refund", {"order_id": 7, "amount": 5, "reason": "it was damaged"}, run="b")
    larger = await agent.call("refund", {"order_id": 7, "amount": 9, "reason": "other"}, run="b")

    assert upstream.count("refund") == 1
    assert (reworded.verdict, larger.verdict, larger.receipt["retry"]) == ("replayed", "key_conflict", "never")
    assert first.operation in larger.text
    assert "They differ in: amount." in larger.text


async def test_reworded_call_under_one_step_conflicts(gateways, upstream):
    agent = await gateways.start()

    await agent.call("send", {"body": "Your order shipped"}, run="r", step="notify")
    again = await agent.call("send", {"body": "It is on its way"}, run="r", step="notify")

    assert (again.verdict, upstream.count("send")) == ("key_conflict", 1)
    assert "body" in again.text


async def test_reworded_call_after_a_lost_reply_is_held_back(gateways, upstream):
    agent = await gateways.start()
    upstream.next("send", lose_reply)

    lost = await agent.call("send", {"body": "Your order shipped"}, run="r")
    reworded = await agent.call("send", {"body": "It is on its way"}, run="r")

    assert (reworded.verdict, reworded.operation, upstream.count("send")) == ("outcome_unknown", lost.operation, 1)


async def test_replay_tells_the_model_that_nothing_new_was_sent(gateways, upstream):
    agent = await gateways.start("send: once")

    first, second = await agent.call("send"), await agent.call("send")

    assert first.texts == ["done 1"]
    assert second.texts[0] == "done 1"
    assert "nothing new was sent" in second.texts[1]
    assert (await agent.operation(first.operation))["sent_at"] in second.texts[1]
    assert second.receipt == first.receipt | {"decision": "replayed"}
    assert "read" not in second.texts[1].split()


async def test_repeat_of_an_unnamed_tool_gives_the_line_that_makes_it_a_read(gateways):
    agent = await gateways.start()
    await agent.call("get_status")

    assert "`get_status: read`" in (await agent.call("get_status")).text


async def test_fixed_idempotency_header_is_named_as_the_cause_and_spares_reads(gateways, upstream):
    agent = await gateways.start("look: read")
    fixed = {"idempotency-key": "always-the-same"}

    await agent.call("charge", CHARGE, headers=fixed)
    second = await agent.call("email", {"to": "a"}, headers=fixed)
    reads = [await agent.call("look", {"n": n}, headers=fixed) for n in (1, 2, 2)]

    assert (second.verdict, upstream.count("email")) == ("key_conflict", 0)
    assert "one fixed Idempotency-Key header" in second.text
    assert (upstream.count("look"), [read.receipt for read in reads]) == (3, [{}] * 3)


@pytest.mark.parametrize("effect", ["repeatable", "idempotent"])
async def test_wanted_repeats_all_go_through(gateways, upstream, effect):
    agent = await gateways.start(f"debugger_next: {effect}")

    answers = [await agent.call("debugger_next", run="r") for _ in range(10)]

    assert upstream.count("debugger_next") == 10
    assert [answer.texts for answer in answers] == [[f"done {n}"] for n in range(1, 11)]


async def test_parallel_wanted_repeats_are_not_merged(gateways, upstream):
    agent = await gateways.start("click: repeatable")

    async def ten_clicks():
        return [(await agent.call("click", run="r")).verdict for _ in range(10)]

    assert await asyncio.gather(*(ten_clicks() for _ in range(8))) == [["executed"] * 10] * 8
    assert upstream.count("click") == 80


BOOKING = """
    book:
      released_by: {cancel: "args.id == earlier.result.id"}
"""


async def test_book_cancel_book_makes_two_bookings(gateways, upstream):
    agent = await gateways.start(BOOKING)
    seat, other = {"seat": "4A"}, {"seat": "9C"}
    booked = await agent.call("book", seat, run="r")
    await agent.call("book", other, run="r")

    await agent.call("cancel", booked.result["structuredContent"], run="r")
    answers = [await agent.call("book", arguments, run="r") for arguments in (seat, seat, other)]

    assert [answer.verdict for answer in answers] == ["executed", "replayed", "replayed"]
    assert upstream.effects.count(("book", seat)) == 2
    assert (await agent.operation(booked.operation))["state"] == "released"


@pytest.mark.parametrize("behaviour", [commit_then_fail, lose_reply])
async def test_cancellation_that_did_not_succeed_releases_nothing(gateways, upstream, behaviour):
    agent = await gateways.start(BOOKING)
    upstream.next("cancel", behaviour)
    await agent.call("book")

    await agent.call("cancel", {"id": 1})

    assert ((await agent.call("book")).verdict, upstream.count("book")) == ("replayed", 1)


async def test_late_retry_of_a_released_key_does_not_book_again(gateways, upstream):
    agent = await gateways.start(BOOKING)
    await agent.call("book", key="k")
    await agent.call("cancel", {"id": 1})

    late = await agent.call("book", key="k")

    assert (late.verdict, late.receipt["retry"], upstream.count("book")) == ("released", "never", 1)


@pytest.mark.parametrize("tool", ["*", "pa?", "[p]ay", "null", "a\x85b"])
async def test_line_that_a_replay_suggests_makes_that_tool_a_read_and_no_other(gateways, upstream, tool):
    agent = await gateways.start(upstream="default: once")
    note = [await agent.call(tool) for _ in range(2)][1].texts[1]

    policy = (await gateways.start(re.search("the line `(.*)` under", note)[1])).gateway.upstreams["shop"].config.policy

    assert (policy.rule_for(tool).effect, policy.rule_for("pay").effect) == ("read", "once")
