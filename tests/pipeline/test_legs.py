"""A write that asks for input is one operation, and each of its legs is sent once."""

import pytest

from tests.support.gateways import TWO_AGENTS
from tests.support.rejections import busy
from tests.support.upstream import lose_reply, succeed

YES = {"confirm": {"action": "accept"}}


def asks(state):
    async def behaviour(seen):
        question = {"resultType": "input_required", "inputRequests": {"confirm": {"method": "elicitation/create"}}}
        return seen.result(question | ({"requestState": state} if state else {}))

    return behaviour


def leg(agent, state, tool="pay", **options):
    return agent.call(
        tool, modern=True, params={"inputResponses": YES} | ({"requestState": state} if state else {}), **options
    )


@pytest.mark.parametrize("naming", [{}, {"key": "k"}, {"step": "s"}])
@pytest.mark.parametrize("states", [("one", "two"), ("same", "same"), (None, None)])
async def test_legs_are_one_operation_one_turn_and_one_effect(gateways, upstream, naming, states):
    agent = await gateways.start(top="budgets: {run: {turns: 1, writes: 1}}", upstream="default: once")
    for state in states:
        upstream.next("pay", asks(state))

    answers = [await agent.call("pay", modern=True, run="r", **naming)]
    answers += [await leg(agent, state, run="r", **naming) for state in states]
    turns = (await agent.usage("r"))["turns"]
    again = await leg(agent, states[-1], run="r", **naming)

    assert [answer.state for answer in answers] == ["awaiting_input", "awaiting_input", "succeeded"]
    assert {answer.operation for answer in [*answers, again]} == {answers[0].operation}
    assert (again.verdict, turns, upstream.count("pay"), len(upstream.seen)) == ("replayed", 1, 1, 3)


async def test_retry_of_an_earlier_leg_gets_the_present_question(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", asks("one"))
    upstream.next("pay", asks("two"))
    await agent.call("pay", modern=True)
    await leg(agent, "one")

    retries = [await agent.call("pay", modern=True), await leg(agent, "one")]

    assert [(retry.result["requestState"], "content" in retry.result) for retry in retries] == [("two", False)] * 2
    assert len(upstream.seen) == 2


@pytest.mark.parametrize("effect", ["once", "repeatable"])
@pytest.mark.parametrize(("behaviour", "verdict"), [(succeed, "replayed"), (lose_reply, "outcome_unknown")])
async def test_last_leg_is_not_sent_twice(gateways, upstream, effect, behaviour, verdict):
    agent = await gateways.start(f"pay: {effect}")
    upstream.next("pay", asks("one"))
    upstream.next("pay", behaviour)
    await agent.call("pay", modern=True)
    await leg(agent, "one")

    assert ((await leg(agent, "one")).verdict, upstream.count("pay")) == (verdict, 1)


async def test_request_state_works_only_for_its_principal_and_its_call(gateways, upstream):
    agent = await gateways.start(top=TWO_AGENTS)
    upstream.next("pay", asks("one"))
    await agent.call("pay", modern=True, token="ann-token")

    misuses = [
        await leg(agent, "one", token="bob-token"),
        await leg(agent, "one", token="ann-token", arguments={"amount": 9}),
        await leg(agent, "made up", token="ann-token"),
    ]

    assert ([misuse.error["code"] for misuse in misuses], len(upstream.seen)) == ([-32602] * 3, 1)


async def test_volunteered_input_is_no_way_past_a_finished_operation(gateways, upstream):
    agent = await gateways.start(upstream="default: once")
    await agent.call("pay", modern=True)
    assert ((await leg(agent, None)).verdict, upstream.count("pay")) == ("replayed", 1)


async def test_leg_that_is_turned_away_leaves_the_operation_waiting_for_it(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", asks("one"))
    upstream.next("pay", busy)
    await agent.call("pay", modern=True)

    assert [(await leg(agent, "one")).state for _ in range(2)] == ["awaiting_input", "succeeded"]


async def test_only_a_leg_that_a_read_was_asked_for_is_free(gateways, upstream):
    agent = await gateways.start("look: read", top="budgets: {run: {calls: 1}}")
    upstream.next("look", asks("one"))
    await agent.call("look", modern=True)

    asked_for, volunteered = await leg(agent, "one", "look"), await leg(agent, "one", "look")

    assert (asked_for.text, volunteered.verdict) == ("done 1", "budget_exhausted")


async def test_no_effect_on_a_later_leg_does_not_speak_for_the_earlier_ones(gateways, upstream):
    async def expired(seen):
        return seen.rpc_error(-32602, "Invalid or expired requestState")

    agent = await gateways.start("pay: {no_effect: true}")
    upstream.next("pay", asks("one"))
    upstream.next("pay", expired)
    await agent.call("pay", modern=True)
    await leg(agent, "one")

    assert (await agent.call("pay", modern=True)).state == "errored"


async def test_other_call_under_the_business_key_of_a_waiting_one_is_not_told_that_it_is_done(gateways, upstream):
    agent = await gateways.start('"*": {key: {name: order, of: [args.order], compare: [order]}}')
    upstream.next("pay", asks("one"))
    await agent.call("pay", {"order": 1}, modern=True)

    others = [
        await agent.call(*call, modern=True) for call in (("pay", {"order": 1, "x": 1}), ("credit", {"order": 1}))
    ]

    assert [other.verdict for other in others] == ["key_conflict"] * 2
