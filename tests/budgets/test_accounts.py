"""The accounts of runs and principals agree, stay bounded, and are locked in one order."""

import asyncio

import pytest

from gateway.features.costs import span_store
from gateway.ledger import runs
from tests.budgets.test_spans import AGENT, PRICES, TRACE, agent_span, export, span, tokens, within
from tests.support.client import until
from tests.support.faults import connect, query
from tests.support.upstream import saying

METERED = "budgets: {principal: {per: 1h, tokens: 100000}}"


async def metered(agent, run="r"):
    return (await agent.api("GET", f"/v1/runs/{run}")).json()["principal_budgets"]["tokens"]["used"]


@pytest.mark.parametrize("reported", [100, 5000])
async def test_principal_is_charged_what_its_runs_are_as_reports_replace_an_estimate(gateways, upstream, reported):
    agent = await gateways.start("look: read", top=METERED)
    upstream.always("look", saying("x" * 4000))
    await agent.call("look", run="r")
    estimate = await metered(agent)

    await export(agent, span(reported, conversation="r", parent=AGENT))
    replaced = await metered(agent)
    await export(agent, agent_span(reported, run="other"))

    assert (estimate > 1000, replaced, await metered(agent)) == (True, reported, estimate + reported)


async def test_span_that_moves_after_its_period_takes_nothing_from_later_spending(gateways):
    agent = await gateways.start(top=METERED)
    await export(agent, agent_span(1000, run="r"))
    gateways.clock.skip("61m")
    await export(agent, span(500, run="other", trace="cd" * 16), span(10, parent=AGENT))
    assert await metered(agent) == 510


async def test_usage_for_an_unnamed_run_is_not_lost_among_its_calls(gateways):
    one, other = await gateways.start(top=PRICES), await gateways.start(top=PRICES)
    run, usage = (await one.call("pay")).receipt["run"], {"model": "house", "input_tokens": 1000}

    await asyncio.gather(
        *(one.api("POST", f"/v1/runs/{run}/usage", usage) for _ in range(20)),
        *(other.call("pay", {"n": n}, usage=usage) for n in range(20)),
    )

    assert (await one.usage(run))["cost"] == 40
    assert (await one.api("POST", f"/v1/runs/unnamed_{'0' * 26}/usage", usage)).status_code == 404


async def test_principal_has_only_so_many_models_and_loses_no_token(gateways, monkeypatch):
    monkeypatch.setattr("gateway.features.costs.store.MOST_MODELS", 2)
    agent = await gateways.start()

    for model in "abcda":
        await agent.api("POST", "/v1/runs/r/usage", {"model": model, "input_tokens": 1})
    await export(agent, agent_span(1000, run="r"))
    await export(agent, span(10, parent=AGENT))

    assert await tokens(agent, "model") == {"a": 2, "b": 1, "(other)": 12}
    assert (await agent.usage("r"))["unpriced"] == [*"abcd", "house"]


@pytest.mark.postgres
@pytest.mark.parametrize("mover", ["call", "export"])
async def test_trace_is_not_held_while_waiting_for_a_run(gateways, mover):
    from gateway.db import postgres

    agent = await gateways.start()
    await export(agent, span(conversation="made up", parent=AGENT))

    with connect(gateways.ledger_url) as replica:
        replica.execute("BEGIN; SET LOCAL lock_timeout = '100ms'")
        replica.execute(postgres._locking([runs.lock_name("anonymous", "made up")]))
        moving = asyncio.ensure_future(
            agent.call("pay", run="r", meta=within()) if mover == "call" else export(agent, agent_span(100, run="r"))
        )
        blocked = f"SELECT 1 FROM pg_locks WHERE {replica.info.backend_pid} = ANY(pg_blocking_pids(pid))"
        await until(lambda: query(gateways.ledger_url, blocked))
        replica.execute(postgres._locking([span_store.lock_name("anonymous", TRACE)]))
    await moving

    assert await tokens(agent) == {"r": 100}
