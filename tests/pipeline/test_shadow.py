"""In shadow, reads are real, and writes are checked, recorded and never sent."""

import pytest

from tests.support.shop import BEFORE, TRIP, open_shop, rules
from tests.support.trip import PLAN, declare, travel
from tests.support.upstream import lose_reply

PLACES = {
    "gateway": {"top": "mode: shadow"},
    "upstream": {"upstream": "mode: shadow"},
    "tool": {"tools": "pay: {mode: shadow}"},
    "principal": {"top": "principals: {bot: {token: bot, mode: shadow}}", "tools": "pay: {mode: enforce}"},
    "run": {"top": "mode: observe"},
}


@pytest.mark.parametrize("place", PLACES)
async def test_write_is_recorded_and_not_sent(gateways, upstream, place):
    agent = await gateways.start(**PLACES[place])
    if place == "run":
        await declare(agent, {"mode": "shadow"})

    first, repeat = [await agent.call("pay", run="r", token="bot") for _ in range(2)]

    assert [(it.verdict, it.state, it.operation) for it in (first, repeat)] == [
        ("shadowed", "shadowed", first.operation)
    ] * 2
    assert ("was not sent" in first.text, upstream.effects) == (True, [])


async def test_checks_apply_and_the_planned_change_and_the_need_for_approval_are_recorded(gateways, upstream):
    orders = open_shop(upstream)
    fields = (
        BEFORE,
        """expect: {status: "'refunded'"}""",
        "approval: true",
        "shadow_result: {id: operation.id, was: before.status}",
    )
    agent = await gateways.start(rules(*fields), top="mode: shadow")
    orders[1] = {"status": "closed"}

    refused, *answers = [await agent.call("refund", {"id": order}) for order in (1, 2, 2)]

    shown = await agent.operation(answers[0].operation)
    assert (refused.verdict, shown["planned_change"], "would need approval" in shown["detail"]) == (
        "precondition_failed",
        {"status": "refunded"},
        True,
    )
    for it in answers:
        assert it.result["structuredContent"] == {"id": shown["id"], "was": "paid", "onceward_note": it.texts[0]}


async def test_shadowed_and_real_operations_never_meet(gateways, upstream):
    tools, top = "pay: {key: n, sums: [{of: args.n, max: 3, per: 1d}]}", "budgets: {principal: {writes: 2}}"
    agent = await gateways.start(tools, top=top)
    await declare(agent, {"mode": "shadow"}, run="trial")
    upstream.next("pay", lose_reply)

    calls = [("real", 1), ("trial", 1), ("trial", 2), ("real", 2)]
    verdicts = [(await agent.call("pay", {"n": n}, run=run, key=str(n))).verdict for run, n in calls]

    assert (verdicts, upstream.count("pay")) == (["outcome_unknown", "shadowed", "shadowed", "executed"], 2)


async def test_agent_cannot_take_its_run_out_and_steps_follow_their_shadows(gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(TRIP)
    await declare(agent, PLAN | {"mode": "shadow"}, token=None)

    assert (await agent.api("PUT", "/v1/runs/r", PLAN, token=None)).status_code == 409
    assert ([it.verdict for it in await travel(agent)], upstream.effects) == (["shadowed"] * 2, [])
    await declare(agent, PLAN)
    assert [it.verdict for it in await travel(agent)] == ["executed"] * 2


@pytest.mark.parametrize(
    "rule", ["deny", "{require_key: true}", "{key: id}", "{cases: [{when: args.x, effect: read}]}"]
)
async def test_shadow_run_under_observe_sends_nothing(gateways, upstream, rule):
    agent = await gateways.start(f"drop: {rule}", top="mode: observe")
    await declare(agent, {"mode": "shadow"})
    await agent.call("drop", run="r")
    assert upstream.effects == []


async def test_shadowed_step_can_follow_a_real_one(gateways, upstream):
    agent = await gateways.start("get_booking: read\nnotify: {mode: shadow}")
    await declare(agent)
    assert [(await agent.call(it, {"room": 7}, run="r")).verdict for it in ("book", "notify")] == [
        "executed",
        "shadowed",
    ]


async def test_shadowed_write_does_not_block_a_real_one(gateways, upstream):
    agent = await gateways.start("notify: {mode: shadow}", top="budgets: {run: {writes: 1}}")
    await agent.call("notify", run="r")
    assert ((await agent.call("book", run="r")).verdict, upstream.count("book")) == ("executed", 1)
