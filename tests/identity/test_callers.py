"""A caller meets its own earlier operations after it gets a token, a new name or a new chat."""

import pytest

from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import lose_reply

CHARGE = {"order": 7}


@pytest.mark.parametrize("more", ["", "\nallow_anonymous: true"])
async def test_first_tokens_keep_what_was_sent_without_one(gateways, upstream, more):
    before = await gateways.start("refund: {key: order}")
    upstream.next("mail", lose_reply), upstream.next("post", lose_reply)
    calls = [("charge", {"key": "k"}), ("book", {"run": "r", "step": "s"}), ("refund", {}), ("mail", {})]
    for tool, names in [*calls, ("post", {"key": "lost"})]:
        await before.call(tool, CHARGE, **names)
    await before.stop()

    after = await gateways.start("refund: {key: order}", top=TWO_AGENTS + more)
    retries = [*calls, ("post", {"key": "another"})]
    verdicts = [(await after.call(tool, CHARGE, token="bob-token", **names)).verdict for tool, names in retries]

    assert (verdicts, len(upstream.effects)) == (["replayed"] * 3 + ["outcome_unknown"] * 2, 5)
    assert (await after.call("charge", CHARGE, key="new", token="bob-token")).verdict == "executed"


async def test_anonymous_callers_beside_agents_keep_their_later_operations(gateways, upstream):
    await (await gateways.start()).call("charge", key="old")
    mixed = await gateways.start(top=f"{TWO_AGENTS}\nallow_anonymous: true")
    gateways.clock.skip("1s")

    for token in (None, "ann-token"):
        assert (await mixed.call("charge", CHARGE, key="k", token=token)).verdict == "executed"


async def test_renamed_agent_is_known_by_its_token(gateways, upstream):
    await (await gateways.start(top=TWO_AGENTS)).call("charge", CHARGE, key="k", token="ann-token")
    renamed = await gateways.start(top=TWO_AGENTS.replace("ann:", "billing:"))

    verdicts = [(await renamed.call("charge", CHARGE, key="k", token=it)).verdict for it in ("ann-token", "bob-token")]
    assert (verdicts, upstream.count("charge")) == (["replayed", "executed"], 2)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"threadId": "main", "sessionId": "main"}, {"threadId": "subagent", "sessionId": "main"}),
        ({"threadId": "one", "sessionId": "one"}, {"threadId": "two", "sessionId": "two"}),
        ({"vscode.conversationId": "one"}, {"vscode.conversationId": "two"}),
        ({"openai/session": "one"}, {}),
        ({}, {"threadId": "two"}),
        ({"threadId": "one", "onceward/step": "pay"}, {"threadId": "two", "onceward/step": "pay"}),
    ],
)
async def test_subagent_or_new_chat_does_not_charge_again(gateways, upstream, first, second):
    agent = await gateways.start(upstream="default: once")
    await agent.call("charge", CHARGE, meta=first)
    gateways.clock.skip("1m")

    repeat = await agent.call("charge", CHARGE, meta=second)
    assert (upstream.count("charge"), "[onceward:replayed]" in repeat.text) == (1, True)


async def test_only_a_named_run_or_a_later_chat_starts_afresh(gateways, upstream):
    agent = await gateways.start(upstream="default: once")
    await agent.call("charge", CHARGE, meta={"threadId": "one"})
    assert (await agent.call("charge", CHARGE, meta={"threadId": "two"}, run="mine")).verdict == "executed"

    gateways.clock.skip("31m")
    assert (await agent.call("charge", CHARGE, meta={"threadId": "one"})).verdict == "replayed"
    gateways.clock.skip("31m")
    assert (await agent.call("charge", CHARGE, meta={"threadId": "three"})).verdict == "executed"


async def test_subagent_cannot_reword_its_parents_unknown_write(gateways, upstream):
    agent = await gateways.start()
    upstream.next("mail", lose_reply)
    await agent.call("mail", {"text": "Hi"}, meta={"threadId": "main", "sessionId": "main"})

    reworded = await agent.call("mail", {"text": "Hi."}, meta={"threadId": "subagent", "sessionId": "main"})
    assert (reworded.verdict, upstream.count("mail")) == ("outcome_unknown", 1)
