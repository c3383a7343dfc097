"""Observe mode forwards everything, and records what enforcing would have stopped."""

import asyncio

from tests.support.faults import locked
from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import lose_reply, lose_request

RULES = "look: read\ndrop: deny\ncharge: {require_key: true}"


async def summary(agent):
    items = (await agent.api("GET", "/v1/observations")).json()["items"]
    return {(item["tool"], item["would"]): item["count"] for item in items}


async def test_everything_is_forwarded_and_the_summary_is_what_enforcing_stops(gateways, upstream):
    async def scenario(agent, run):
        upstream.next("mail", lose_reply)
        calls = [("pay", {}), ("pay", {}), ("pay", {}), ("drop", {}), ("charge", {}), ("mail", {}), ("mail", {"n": 2})]
        return [await agent.call(tool, arguments | {"in": run}, run=run) for tool, arguments in calls]

    observing, enforcing = (
        await gateways.start(RULES, top="mode: observe", upstream="default: once"),
        await gateways.start(RULES, upstream="default: once"),
    )
    observed = await scenario(observing, "a")
    forwarded = len(upstream.effects)
    enforced = await scenario(enforcing, "b")

    stopped = [None, "replayed", "replayed", "denied", "key_required", None, "outcome_unknown"]
    assert (forwarded, [answer.receipt.get("would") for answer in observed]) == (7, stopped)
    assert [answer.verdict if would else None for answer, would in zip(enforced, stopped, strict=True)] == stopped
    assert [answer.texts for answer in observed[:5]] == [[f"done {n}"] for n in range(1, 6)]
    assert len(await observing.operations(run="a")) == 7
    assert await summary(observing) == {
        ("pay", "replayed"): 2,
        ("drop", "denied"): 1,
        ("charge", "key_required"): 1,
        ("mail", "outcome_unknown"): 1,
    }


async def test_budgets_are_only_observed(gateways, upstream):
    agent = await gateways.start(RULES, top="budgets: {run: {calls: 1}}", upstream="mode: observe")
    for tool in ("look", "look", "pay"):
        await agent.call(tool, run="r")
    assert await summary(agent) == {("look", "budget_exhausted"): 1, ("pay", "budget_exhausted"): 1}
    assert (len(upstream.effects), (await agent.usage("r"))["calls"]) == (3, 3)


async def test_tools_own_mode_wins_and_what_was_observed_is_protected_once_enforced(gateways, upstream):
    agent = await gateways.start("pay: {mode: enforce}", top="mode: observe", upstream="default: once")
    verdicts = [(await agent.call(tool)).verdict for tool in ("pay", "pay", "mail", "mail")]
    assert verdicts == ["executed", "replayed", "executed", "executed"]
    assert (await (await gateways.start(upstream="default: once")).call("mail")).verdict == "replayed"


async def test_authentication_and_grants_hold(gateways, upstream):
    agent = await gateways.start(top="mode: observe\n" + TWO_AGENTS.replace("ann-token", "ann-token, tools: [look]"))
    nobody, ann = await agent.call("pay"), await agent.call("pay", token="ann-token")
    assert (nobody.status, ann.verdict, upstream.seen) == (401, "denied", [])


async def test_ledger_outage_stops_nothing_and_a_lost_write_is_still_called_unknown(gateways, upstream, monkeypatch):
    agent = await gateways.start(RULES, top="mode: observe\nbudgets: {run: {calls: 9}}")
    monkeypatch.setattr("gateway.db.ledger.TIMEOUT_SECONDS", 0.1)
    async with locked(gateways.ledger_url):
        answers = await asyncio.gather(agent.call("pay"), agent.call("look"))
        upstream.next("mail", lose_reply)
        assert (await agent.call("mail")).verdict == "outcome_unknown"
    assert sorted(answer.text for answer in answers) == ["done 1", "done 2"]


async def test_observed_retry_takes_over_the_key_when_the_first_try_had_no_effect(gateways, upstream):
    observing, enforcing = await gateways.start(top="mode: observe"), await gateways.start()
    for _ in range(2):
        upstream.next("pay", lose_request)
    *lost, done = [await observing.call("pay", key="k") for _ in range(3)]

    for answer in lost:
        await enforcing.resolve(answer.operation, "not_applied")

    assert ((await enforcing.call("pay", key="k")).operation, upstream.count("pay")) == (done.operation, 1)
