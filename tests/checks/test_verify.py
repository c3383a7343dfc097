"""A probe settles what a reply left open, and catches a reply that is not true."""

import asyncio

import pytest

from tests.support.client import until
from tests.support.commands import onceward
from tests.support.receiver import Receiver
from tests.support.shop import BEFORE, VERIFY, claim_success, giving, open_shop, rules, until_it
from tests.support.upstream import Gate, commit_then_fail, lose_reply, lose_request, saying

ORDER = {"id": 7}


@pytest.fixture
def orders(upstream):
    return open_shop(upstream)


@pytest.mark.parametrize("modern", [False, True])
async def test_lost_reply_whose_effect_is_there_is_told_with_the_state(gateways, upstream, orders, modern):
    agent = await gateways.start(rules(VERIFY))
    upstream.next("refund", lose_reply)

    first, retry = [await agent.call("refund", ORDER, modern=modern) for _ in range(2)]

    assert [(it.verdict, it.state, it.receipt["check"]) for it in (first, retry)] == [
        (verdict, "succeeded", "confirmed") for verdict in ("executed", "replayed")
    ]
    assert "isError" not in first.result | retry.result
    assert '"status":"refunded"' in first.text
    assert upstream.count("refund") == 1
    shown = await agent.operation(first.operation)
    assert [(it["probe"], it["answer"], it["rule"]) for it in shown["looks"]] == [("verify", "applied", shown["rule"])]
    assert shown["events"][-1]["kind"] == "replayed"


async def test_lost_request_is_freed_only_after_absent_after_and_by_any_replica(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    upstream.next("refund", lose_request)
    first, early = await agent.call("refund", ORDER), await agent.call("refund", ORDER)
    assert [(it.verdict, it.receipt["retry"]) for it in (first, early)] == [("outcome_unknown", "later")] * 2
    await agent.stop()
    other = await gateways.start(rules(VERIFY))

    gateways.clock.skip("61s")
    await until_it(other, first.operation, state="not_applied")

    assert ((await other.call("refund", ORDER)).verdict, upstream.count("refund")) == ("executed", 1)


async def test_write_that_lands_late_inside_absent_after_is_not_sent_twice(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    upstream.next("refund", lose_request)
    await agent.call("refund", ORDER)
    gateways.clock.skip("30s")
    assert (await agent.call("refund", ORDER)).verdict == "outcome_unknown"

    upstream.requests("refund")[0].commit()
    gateways.clock.skip("50s")

    assert ((await agent.call("refund", ORDER)).verdict, len(upstream.requests("refund"))) == ("replayed", 1)


async def test_probe_that_began_inside_absent_after_frees_nothing_however_late_it_answers(gateways, upstream, orders):
    async def stale(seen):
        gateways.clock.skip("61s")
        upstream.requests("refund")[0].commit()
        return giving(seen, {"status": "paid"})

    agent = await gateways.start(rules(VERIFY))
    upstream.next("refund", lose_request)
    upstream.next("get_order", stale)

    assert (await agent.call("refund", ORDER)).state in ("unknown", "succeeded")
    assert ((await agent.call("refund", ORDER)).verdict, upstream.count("refund")) == ("replayed", 1)


async def error(seen):
    return seen.result({"content": [{"type": "text", "text": '{"status": "paid"}'}], "isError": True})


async def empty(seen):
    return seen.result({})


@pytest.mark.parametrize("probe", [error, empty, lose_request, saying("<html>"), saying('{"status": 3}'), "hang"])
async def test_probe_that_fails_or_talks_nonsense_frees_nothing(gateways, upstream, orders, probe):
    agent = await gateways.start(rules(VERIFY), upstream="timeout: 300ms" if probe == "hang" else "")
    upstream.next("refund", lose_request)
    upstream.always("get_order", Gate() if probe == "hang" else probe)
    await agent.call("refund", ORDER)
    gateways.clock.skip("2h")

    assert ((await agent.call("refund", ORDER)).verdict, upstream.count("refund")) == ("outcome_unknown", 0)


async def test_effect_that_was_there_before_is_no_proof(gateways, upstream, orders):
    agent = await gateways.start(rules(BEFORE, VERIFY))
    orders[7] = {"status": "refunded"}
    upstream.next("refund", lose_request)

    answer = await agent.call("refund", ORDER)

    assert (answer.state, answer.receipt["retry"]) == ("unknown", "after_operator")
    assert (await agent.operation(answer.operation))["looks"][-1]["answer"] == "already_there"


async def test_success_that_changed_nothing_stops_the_runs_writes_until_accepted(gateways, upstream, orders):
    async with Receiver().serving() as receiver:
        agent = await gateways.start(rules(VERIFY, "owners: {quality: qa}"), top=receiver.config())
        upstream.next("refund", claim_success)
        lie = await agent.call("refund", ORDER, run="r")
        assert (lie.verdict, lie.receipt["check"]) == ("executed", "unchecked")
        gateways.clock.skip("61s")
        await until_it(agent, lie.operation, check="contradicted")

        refused = await agent.call("ship", run="r")
        assert (refused.verdict, "qa (quality)" in refused.text, upstream.count("ship")) == ("run_stopped", True, 0)
        assert (await agent.call("get_order", ORDER, run="r")).verdict is None
        assert (await agent.call("ship", run="other")).verdict == "executed"
        assert (await receiver.until("operation.contradicted"))["owners"] == {"quality": "qa"}

    assert (await onceward("ops", "accept", lie.operation, "--note", "seen", gateway=agent)).exit_code == 0
    assert (await agent.call("ship", run="r")).verdict == "executed"


async def test_contradicted_success_can_be_resolved_so_that_a_retry_goes_through(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    upstream.next("refund", claim_success)
    lie = await agent.call("refund", ORDER, run="r")
    gateways.clock.skip("61s")
    await until_it(agent, lie.operation, check="contradicted")

    await agent.resolve(lie.operation, "not_applied")

    assert ((await agent.call("refund", ORDER, run="r")).verdict, upstream.count("refund")) == ("executed", 1)


async def test_upstream_that_is_slow_to_show_a_success_is_not_contradicted(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    orders[7] = {"status": "paid"}
    answer = await agent.call("refund", ORDER, run="r")
    orders.clear()

    await until_it(agent, answer.operation, check="confirmed")
    assert (await agent.call("ship", run="r")).verdict == "executed"


async def test_error_after_which_the_effect_is_there_is_a_success_and_stops_no_run(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    upstream.next("refund", commit_then_fail)

    first, retry = await agent.call("refund", ORDER, run="r"), await agent.call("refund", ORDER, run="r")

    assert (first.result.get("isError"), first.receipt["check"], "did happen" in first.text) == (
        None,
        "confirmed",
        True,
    )
    assert (retry.verdict, (await agent.call("ship", run="r")).verdict) == ("replayed", "executed")
    assert upstream.count("refund") == 1


async def test_later_difference_is_drift_and_stops_nothing(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    answer = await agent.call("refund", ORDER, run="r")
    orders[7] = {"status": "paid"}
    gateways.clock.skip("2h")

    shown = await agent.act(f"/v1/operations/{answer.operation}/check")

    assert (shown["check"], shown["drift"], (await agent.call("ship", run="r")).verdict) == (
        "confirmed",
        True,
        "executed",
    )


async def test_success_that_comes_after_a_probe_freed_the_write_is_a_contradiction(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY), upstream="timeout: 300ms")
    slow = upstream.next("refund", Gate())
    lost = await agent.call("refund", ORDER, run="r")
    gateways.clock.skip("61s")
    await until_it(agent, lost.operation, state="not_applied")

    slow.open()

    await until_it(agent, lost.operation, check="contradicted")
    verdicts = [(await agent.call(tool, ORDER, run="r")).verdict for tool in ("refund", "ship")]
    assert (verdicts, upstream.count("refund")) == (["outcome_unknown", "run_stopped"], 1)


async def test_state_is_not_shown_to_an_agent_that_may_not_read_it(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY), top="principals: {ann: {token: ann, tools: [refund]}}")
    upstream.next("refund", lose_reply)

    answer = await agent.call("refund", ORDER, token="ann", run="r")
    shown = [
        await agent.api("GET", path, token="ann")
        for path in (f"/v1/operations/{answer.operation}", "/v1/runs/r/settlement")
    ]

    assert (answer.verdict, [it.status_code for it in shown]) == ("executed", [200, 200])
    assert not any("refunded" in it.text for it in (answer, *shown))


async def test_write_of_a_killed_gateway_is_settled_with_no_retry(gateways, upstream, orders):
    doomed = await gateways.spawn(rules(VERIFY))
    slow = upstream.next("refund", Gate())
    call = asyncio.create_task(doomed.call("refund", ORDER))
    await slow.reached.wait()
    doomed.process.kill()
    await asyncio.gather(call, doomed.process.wait(), return_exceptions=True)
    upstream.requests("refund")[0].commit()

    agent = await gateways.start(rules(VERIFY))

    async def settled():
        gateways.clock.skip("1s")
        return await agent.operations(state="succeeded")

    assert (await until(settled))[0]["check"] == "confirmed"
