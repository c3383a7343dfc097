"""`allow`, `before` and `expect`, and the rules that a gateway will not start with."""

import asyncio

import pytest

from gateway.config.document import BadConfig
from gateway.config.load import load_file
from tests.support.client import until
from tests.support.commands import onceward
from tests.support.shop import BEFORE, VERIFY, claim_success, open_shop, rules
from tests.support.upstream import Gate, lose_request

EXPECT = """expect: {status: "'refunded'", total: "before.total"}"""


@pytest.mark.parametrize("arguments", [{"amount": 500.5}, {}, {"amount": "5"}])
async def test_allow_refuses_what_is_false_or_cannot_be_evaluated_and_asks_no_probe(gateways, upstream, arguments):
    agent = await gateways.start(rules('allow: "args.amount <= 500"', BEFORE))

    assert ((await agent.call("refund", {"id": 7} | arguments)).verdict, upstream.seen) == ("denied", [])


async def test_allow_holds_for_a_read(gateways, upstream):
    agent = await gateways.start('get: {effect: read, allow: "args.id < 5"}')

    assert [(await agent.call("get", {"id": n})).verdict for n in (1, 9)] == [None, "denied"]


async def test_require_is_held_against_the_state_just_ahead_of_sending(gateways, upstream):
    orders, agent = open_shop(upstream), await gateways.start(rules(BEFORE))
    orders[7] = {"status": "closed"}
    closed = await agent.call("refund", {"id": 7}, run="r")
    orders.clear()
    upstream.next("get_order", lose_request)
    unread = await agent.call("refund", {"id": 7}, run="r")

    assert ([closed.verdict, unread.verdict], upstream.count("refund")) == (["precondition_failed"] * 2, 0)
    assert (await agent.call("refund", {"id": 7}, run="r")).verdict == "executed"
    orders[7] = {"status": "closed"}
    assert (await agent.call("refund", {"id": 7}, run="r")).verdict == "replayed"
    usage = await agent.usage("r")
    assert (usage["calls"], usage["writes"]) == (4, 1)


async def test_long_number_reaches_a_probe_unrounded(gateways, upstream):
    open_shop(upstream)
    await (await gateways.start(rules(BEFORE))).call("refund", {"id": 2**70 + 1})

    assert upstream.requests("get_order")[0].arguments == {"id": 2**70 + 1}


async def test_real_change_is_recorded_beside_the_planned_one(gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(rules(BEFORE, EXPECT))

    shown = await agent.operation((await agent.call("refund", {"id": 7})).operation)

    assert (shown["check"], shown["planned_change"]) == ("confirmed", {"status": "refunded", "total": 10})
    assert shown["change"] == {"status": {"from": "paid", "to": "refunded"}}


async def test_next_write_waits_for_the_check_and_a_mismatch_stops_it(gateways, upstream):
    orders, agent = open_shop(upstream), await gateways.start(rules(BEFORE, EXPECT, VERIFY))
    slow = upstream.next("refund", Gate())
    refund = asyncio.create_task(agent.call("refund", {"id": 7}, run="r"))
    await slow.reached.wait()
    ship = asyncio.create_task(agent.call("ship", run="r"))
    await until(lambda: len(agent.gateway.clients_in_tool_call) == 2)

    orders[7] = {"total": 0}
    slow.open()

    assert ((await refund).receipt["check"], (await ship).verdict, upstream.count("ship")) == (
        "contradicted",
        "run_stopped",
        0,
    )
    assert "not as planned: total" in (await ship).text


async def test_change_that_has_not_shown_holds_the_next_write_back(gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(rules(BEFORE, EXPECT, VERIFY) + "\nship: {answer_within: 1ms}")
    upstream.next("refund", claim_success)
    await agent.call("refund", {"id": 7}, run="r")

    assert ((await agent.call("ship", run="r")).verdict, upstream.count("ship")) == ("precondition_failed", 0)


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        ("a: {tier: reversible}", "tier reversible needs undo"),
        ("a: {tier: reversible, undo: {task: phone them}}", "not reversible"),
        ("a: {tier: high}", "needs verify and allow and approval"),
        (rules("tier: high", VERIFY, "allow: true", "approval: false"), "tier high needs approval"),
        ("a: {cases: [{when: 'true', tier: high}]}", "tier high needs"),
        ("a: {allow: }", "this is empty"),
        ("a: {verify: }", "this is empty"),
        ("a: {undo: {tool: b, args: {day: 2026-12-26}}}", "would work this out as a number"),
        ("a: {tier: read}", "for tools that change nothing"),
        ("a: {verify: {tool: b, applied: 'true'}}", "a probe must be a read, and b is not"),
        ("a: {before: {tool: b, upstream: bank}}", 'there is no upstream "bank"'),
        ("b: read\na: {verify: {tool: b, applied: 'true', absent: 'false'}}", "add absent_after"),
        ("b: read\na: {undo: {tool: b}}", "an undo must be a write"),
        ("a: {expect: {x: '1'}}", "add before or verify"),
        ("b: read\na: {before: {tool: b, args: {id: result.id}}}", "undeclared reference"),
        ("a: {forward_key: {within: 1h}}", "needs either arg or header"),
        ("a: {forward_key: {header: Mcp-Session-Id}}", "the protocol needs this header"),
        ("a: {effect: read, approval: true}", "a read is never held"),
    ],
)
@pytest.mark.sqlite
async def test_rule_that_promises_what_it_cannot_give_is_refused(gateways, tools, said):
    path = gateways.write_config(tools)
    with pytest.raises(BadConfig, match=rf"{path.name}:\d+: .*{said}"):
        load_file(path, environment={})
    checked = await onceward("policy", "check", path)
    assert (checked.exit_code, said in checked.stderr) == (2, True)
