import asyncio
from collections import Counter

import pytest

from tests.support.rejections import busy

RULES = "look: read\nclick: repeatable\ndrop: deny"


def limited(**limits):
    return f"budgets: {{run: {limits}}}"


@pytest.mark.parametrize(
    ("limit", "tool"), [("turns", "look"), ("calls", "look"), ("turns", "pay"), ("calls", "pay"), ("writes", "pay")]
)
async def test_parallel_calls_over_two_replicas_cannot_overshoot(gateways, upstream, limit, tool):
    replicas = [await gateways.start(RULES, top=limited(**{limit: 10})) for _ in range(2)]

    answers = await asyncio.gather(*(replicas[n % 2].call(tool, {"n": n}, run="r") for n in range(40)))

    assert upstream.count(tool) == 10
    assert Counter(answer.receipt.get("retry") for answer in answers) == {None: 10, "after_operator": 30}
    assert (await replicas[0].usage("r"))[limit] == 10


async def test_budget_survives_a_restart_and_binds_only_its_run(gateways):
    before = await gateways.start(top=limited(writes=1))
    await before.call("pay", {"n": 1}, run="r")
    await before.stop()
    after = await gateways.start(top=limited(writes=1))

    refused, other_run = await after.call("pay", {"n": 2}, run="r"), await after.call("pay", {"n": 2}, run="other")

    assert (refused.verdict, other_run.verdict) == ("budget_exhausted", "executed")
    assert "limit of 1 writes" in refused.text


async def test_exhausted_budget_does_not_withhold_a_stored_result(gateways):
    agent = await gateways.start(top=limited(calls=1, writes=1), upstream="default: once")
    await agent.call("pay", run="r")
    assert (await agent.call("pay", run="r")).verdict == "replayed"


async def test_calls_of_one_turn_count_as_one(gateways):
    agent = await gateways.start(RULES, top=limited(turns=2))
    verdicts = [(await agent.call("click", run="r", turn=turn)).verdict for turn in (1, 1, "2", 1, 3, 3, 2)]
    assert verdicts == ["executed"] * 4 + ["budget_exhausted"] * 2 + ["executed"]


async def test_every_call_counts_but_only_an_effect_is_a_write(gateways, upstream):
    agent = await gateways.start(RULES)
    upstream.next("pay", busy)

    for tool in ("pay", "pay", "pay", "look", "drop"):
        await agent.call(tool, run="r")

    usage = await agent.usage("r")
    assert (usage["turns"], usage["calls"], usage["writes"]) == (5, 5, 1)


async def test_reported_tokens_stop_the_first_call_after_the_limit(gateways):
    agent = await gateways.start(RULES, top=limited(tokens=1000))
    usage = {"id": "a", "input_tokens": 500, "output_tokens": 100, "cache_read_tokens": 400, "reasoning_tokens": 50}

    under = [await agent.call("click", run="r", usage=usage) for _ in range(2)]
    reported = await agent.api("POST", "/v1/runs/r/usage", {"id": "b", "input_tokens": 400}, token=None)
    over = await agent.call("look", run="r")

    assert [answer.verdict for answer in [*under, over]] == ["executed", "executed", "budget_exhausted"]
    assert {name: reported.json()["usage"][name] for name in ("tokens", "estimated")} == {
        "tokens": 1000,
        "estimated": False,
    }


async def test_tokens_are_estimated_from_traffic_and_labelled_so(gateways):
    agent = await gateways.start(RULES, top=limited(tokens=1000))

    await agent.call("look", {"text": "x" * 4000}, run="r")
    refused, usage = await agent.call("look", run="r"), await agent.usage("r")

    assert (usage["estimated"], 1000 < usage["tokens"] < 1100) == (True, True)
    assert "1000 tokens (estimated)" in refused.text


@pytest.mark.parametrize(
    "usage", [{"input_tokens": -5}, {"input_tokens": 1.5}, {"input_tokens": True}, {"prompt_tokens": 5}]
)
async def test_bad_usage_is_refused_by_name(gateways, upstream, usage):
    agent = await gateways.start()

    in_meta, by_route = await agent.call("pay", usage=usage), await agent.api("POST", "/v1/runs/r/usage", usage)

    assert (by_route.status_code, upstream.seen) == (400, [])
    assert next(iter(usage)) in in_meta.error["message"]
    assert next(iter(usage)) in by_route.json()["detail"]


async def test_unnamed_run_ends_after_thirty_idle_minutes(gateways):
    agent = await gateways.start(RULES, top=limited(calls=1))
    verdicts = []
    for pause in ("29m", "29m", "31m", "1ms"):
        verdicts.append((await agent.call("click")).verdict)
        gateways.clock.skip(pause)
    assert verdicts == ["executed", "budget_exhausted", "budget_exhausted", "executed"]
