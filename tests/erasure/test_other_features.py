"""An erasure meets tokens for repeats, probes, undos and Slack's open messages."""

import json

import pytest

from tests.chat.test_slack import BOSS, LEAD, PEOPLE, click, slack  # noqa: F401
from tests.erasure.searching import ANN, ANNS
from tests.erasure.test_late_calls import CALL, erase, left, rule
from tests.support.client import until
from tests.support.shop import giving
from tests.support.upstream import lose_reply

UNDO = "undo: {tool: back, args: {to: args.customer, why: args.memo}}"


async def test_token_from_before_the_erasure_repeats_nothing(gateways, upstream):
    agent = await gateways.start(rule("on_repeat: confirm"))
    await agent.call("pay", CALL, run="r")
    token = (await agent.call("pay", CALL, run="r")).receipt["confirm"]
    await erase(agent)

    repeat = await agent.call("onceward_repeat", {"confirm": token}, run="r")

    assert (repeat.verdict, upstream.count("pay"), await left(agent, gateways)) == ("denied", 1, [])


async def test_confirmed_repeat_is_erased_with_the_call_that_it_repeats(gateways, upstream):
    agent = await gateways.start(rule("on_repeat: confirm"))
    await agent.call("pay", CALL, run="r")
    confirm = {"confirm": (await agent.call("pay", CALL, run="r")).receipt["confirm"]}
    await agent.call("onceward_repeat", confirm, run="r")

    assert (await erase(agent))["operations"] == 2
    await agent.call("onceward_repeat", confirm, run="r")
    assert (upstream.count("pay"), await left(agent, gateways)) == (2, [])


@pytest.mark.parametrize("lost", [False, True])
async def test_probe_does_not_take_an_erased_effect_for_one_that_never_happened(gateways, upstream, lost):
    shop = {"there": None if lost else True}

    async def look(seen):
        return giving(seen, shop)

    upstream.always("get", look)
    probe = "verify: {tool: get, applied: state.there == true, absent: state.there == false, absent_after: 30m}"
    agent = await gateways.start(rule(f"answer_within: 200ms, {probe}"))
    if lost:
        upstream.next("pay", lose_reply)
    sent = await agent.call("pay", CALL, key="k", run="r")
    await erase(agent)
    shop["there"] = False
    gateways.clock.skip("1h")

    await agent.act("/v1/runs/r/settlement")
    retry = await agent.call("pay", CALL, key="k", run="r")

    assert (await agent.operation(sent.operation))["check"] != "contradicted"
    assert (retry.verdict, upstream.count("pay")) == ("outcome_unknown" if lost else "result_expired", 1)


async def test_erased_write_is_left_for_a_person_to_compensate(gateways, upstream):
    agent = await gateways.start(rule(UNDO))
    await agent.call("pay", CALL, run="r")
    await erase(agent)

    await agent.api("POST", "/v1/runs/r/compensate", {"note": "called off"})

    sheet = await agent.act("/v1/runs/r/settlement")
    assert sheet["outcome"] != "compensated"
    assert (upstream.count("back"), await left(agent, gateways)) == (0, [])


async def test_undo_in_doubt_is_erased_and_not_sent_again(gateways, upstream):
    agent = await gateways.start(rule(UNDO))
    await agent.call("pay", CALL, run="r")
    upstream.next("back", lose_reply)
    await agent.act("/v1/runs/r/compensate", note="called off")
    await agent.until_state("unknown", tool="back")

    assert len((await erase(agent))["unfinished"]) == 2
    gateways.clock.skip("1h")
    await agent.api("POST", "/v1/runs/r/compensate", {"note": "again"})
    assert (upstream.count("back"), await left(agent, gateways)) == (1, [])


@pytest.mark.parametrize(
    ("more", "headline", "button", "who"),
    [("approval: true", "waits for approval", "Approve", LEAD), ("", "unknown", "It happened", BOSS)],
)
async def test_open_message_loses_the_subject_and_its_old_button_sends_nothing(
    gateways,
    upstream,
    slack,  # noqa: F811
    more,
    headline,
    button,
    who,
):
    agent = await gateways.start(rule(more), top=slack.section() + PEOPLE)
    upstream.next("pay", lose_reply)
    await agent.call("pay", CALL, key="k")
    asked, sent = await slack.showing(headline), upstream.count("pay")
    assert ANNS in asked.text

    await erase(agent)

    await until(lambda: ANNS not in json.dumps(slack.messages[asked.ts].body))
    await click(agent, asked, button, who)
    await agent.call("pay", CALL, key="k")
    assert (upstream.count("pay"), await left(agent, gateways)) == (sent, [])


async def test_open_message_about_someone_else_loses_the_subject_too(gateways, slack):  # noqa: F811
    agent = await gateways.start(rule("approval: true"), top=slack.section() + PEOPLE)
    await agent.call("pay", {"customer": "someone else"}, reason=f"a gift from {ANN}")
    asked, name = await slack.showing("waits for approval"), ANN.partition("@")[0]
    assert name in asked.text

    await erase(agent)

    await until(lambda: name not in slack.messages[asked.ts].text)
    assert "Approve" in slack.messages[asked.ts].buttons
