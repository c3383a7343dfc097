"""What a read tells of its run counts once, whatever becomes of the read."""

import asyncio

import pytest

from gateway.db.database import LedgerUnavailable
from gateway.ledger import runs
from tests.budgets.test_spans import export, span, within
from tests.support.upstream import lose_reply

USAGE = {"input_tokens": 1000}


def unavailable(*_):
    raise LedgerUnavailable("it is down")


async def test_read_that_an_observed_budget_would_refuse_counts_once(gateways, upstream):
    agent = await gateways.start("look: read", top="mode: observe\nbudgets: {run: {calls: 1}}")
    for _ in range(3):
        await agent.call("look", run="r", usage=USAGE)
    usage = await agent.usage("r")
    assert (upstream.count("look"), usage["calls"], usage["tokens"]) == (3, 3, 3000)


@pytest.mark.parametrize("why", ["stopped", "leg"])
async def test_read_that_counts_as_no_call_still_brings_its_usage_and_trace(gateways, why):
    agent = await gateways.start("look: read")
    await agent.call("look", run="r")
    await export(agent, span(1))
    if why == "stopped":
        await agent.act("/v1/runs/r/stop")

    params = {"inputResponses": {}} if why == "leg" else None
    await agent.call("look", run="r", usage=USAGE, meta=within(), params=params)

    usage = await agent.usage("r")
    assert (usage["calls"], usage["tokens"]) == (1, 1001)


@pytest.mark.parametrize(("mode", "verdict"), [("enforce", "outcome_unknown"), ("observe", "run_stopped")])
async def test_read_that_was_an_unknown_write_escapes_no_stop_and_brings_its_usage(gateways, upstream, mode, verdict):
    upstream.next("look", lose_reply)
    await (await gateways.start()).call("look", run="r")
    agent = await gateways.start("look: read", top=f"mode: {mode}")
    await agent.act("/v1/runs/r/stop")

    answer = await agent.call("look", run="r", usage=USAGE)

    assert (answer.verdict, upstream.count("look"), (await agent.usage("r"))["tokens"]) == (verdict, 1, 1000)


async def test_leg_of_a_read_is_free_under_a_limit_that_an_operator_set(gateways, upstream):
    async def ask(seen):
        return seen.result({"resultType": "input_required", "requestState": "s"})

    agent = await gateways.start("look: read")
    await agent.call("look", run="r")
    await agent.act("/v1/runs/r/resume", budget={"calls": 2})
    upstream.next("look", ask)

    asked = await agent.call("look", run="r", modern=True)
    leg = await agent.call("look", run="r", modern=True, params={"requestState": asked.result["requestState"]})

    assert (leg.text, (await agent.call("look", run="r")).verdict) == ("done 2", "budget_exhausted")


async def test_stop_holds_while_another_run_is_being_stopped(gateways, upstream, monkeypatch):
    agent, real = await gateways.start("look: read"), runs.stop_on_reads
    await agent.call("look", run="r")
    await agent.act("/v1/runs/r/stop")
    monkeypatch.setattr(runs, "stop_on_reads", lambda tx, run: agent.gateway.run_cache.invalidate() or real(tx, run))

    assert ((await agent.call("look", run="r")).verdict, upstream.count("look")) == ("run_stopped", 1)


async def test_stop_holds_just_after_an_outage(gateways, monkeypatch):
    agent = await gateways.start("look: read")
    with monkeypatch.context() as patch:
        patch.setattr("gateway.ledger.replicas.count_alive", unavailable)
        await agent.call("look", run="r")
    await agent.act("/v1/runs/r/stop")
    assert (await agent.call("look", run="r")).verdict == "run_stopped"


@pytest.mark.parametrize("top", ["", "mode: observe\nbudgets: {run: {calls: 9}}"])
async def test_known_stop_holds_during_an_outage(gateways, upstream, monkeypatch, top):
    agent = await gateways.start("look: read", top=top)
    await agent.call("look", run="r")
    await agent.act("/v1/runs/r/stop")
    await agent.call("look", run="r")
    monkeypatch.setattr(runs, "stop_on_reads", unavailable)
    agent.gateway.run_cache.invalidate()

    answers = await asyncio.gather(*(agent.call("look", run="r") for _ in range(2)))

    assert ({answer.verdict for answer in answers}, upstream.count("look")) == ({"run_stopped"}, 1)
