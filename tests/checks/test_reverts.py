"""A repeat of a probed write asks the probe, and never claims an effect that has gone."""

import pytest

from tests.support.shop import VERIFY, open_shop, rules, until_it
from tests.support.upstream import Gate, lose_request

ORDER = {"id": 1}


@pytest.fixture
def orders(upstream):
    return open_shop(upstream)


async def test_repeat_is_replayed_while_the_effect_is_there_and_sent_once_it_has_gone(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    first = await agent.call("refund", ORDER)
    gateways.clock.skip("2m")
    assert ((await agent.call("refund", ORDER)).verdict, len(upstream.requests("get_order"))) == ("replayed", 2)

    orders[1] = {"status": "paid"}
    assert ((await agent.call("refund", ORDER)).verdict, upstream.count("refund")) == ("executed", 2)
    assert (await agent.operation(first.operation))["state"] == "released"


async def test_absence_before_absent_after_is_neither_a_success_nor_a_reason_to_send(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    await agent.call("refund", ORDER)
    orders[1] = {"status": "paid"}

    repeat = await agent.call("refund", ORDER)
    assert (repeat.verdict, repeat.receipt["retry"], upstream.count("refund")) == ("outcome_unknown", "later", 1)


async def test_repeat_waits_out_a_short_absent_after(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY.replace("1m", "400ms")))
    await agent.call("refund", ORDER)
    orders[1] = {"status": "paid"}

    assert ((await agent.call("refund", ORDER)).verdict, upstream.count("refund")) == ("executed", 2)


@pytest.mark.parametrize(
    ("fields", "names", "status"),
    [((), {"key": "k"}, "paid"), ((), {"step": "s"}, "paid"), (("key: id",), {}, "paid"), ((), {}, "closed")],
)
async def test_write_that_cannot_be_made_again_says_that_its_effect_is_not_there(
    gateways, upstream, orders, fields, names, status
):
    agent = await gateways.start(rules(VERIFY, *fields))
    await agent.call("refund", ORDER, **names)
    orders[1] = {"status": status}
    gateways.clock.skip("2m")

    repeat = await agent.call("refund", ORDER, **names)
    assert (repeat.result["isError"], "not there now" in repeat.text, upstream.count("refund")) == (True, True, 1)


async def test_probe_that_fails_frees_nothing_even_after_an_earlier_absence(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY))
    first = await agent.call("refund", ORDER)
    orders[1] = {"status": "paid"}
    await agent.act(f"/v1/operations/{first.operation}/check")
    upstream.always("get_order", lose_request)
    gateways.clock.skip("2m")

    assert ((await agent.call("refund", ORDER)).verdict, upstream.count("refund")) == ("replayed", 1)


async def test_missed_write_that_was_reverted_is_made_again(gateways, upstream, orders):
    agent = await gateways.start(rules(VERIFY, "answer_within: 20ms"))
    slow = upstream.next("refund", Gate())
    first = await agent.call("refund", ORDER)
    slow.open()
    await until_it(agent, first.operation, check="confirmed")
    orders[1] = {"status": "paid"}
    gateways.clock.skip("10m")

    patient = await gateways.start(rules(VERIFY))
    assert ((await patient.call("refund", ORDER)).verdict, upstream.count("refund")) == ("executed", 2)
