import os
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.features.costs import settings as cost_settings
from gateway.features.costs import span_store
from gateway.features.costs import store as cost_store
from gateway.features.costs.settings import COUNTS, Bill, Price, Prices, Usage
from tests.support.client import until
from tests.support.commands import onceward
from tests.support.gateways import TWO_AGENTS

DAY = datetime(2026, 1, 15, tzinfo=UTC)
AT = int(DAY.timestamp() * 1000)
HOUSE = Price(Decimal(3), Decimal(15), Decimal("0.3"), Decimal("3.75"))
PRICES = "prices: {house: {input: 3, output: 15, cache_read: 0.3, cache_creation: 3.75}}\n"
CACHED = {"input_tokens": 10_000, "cache_read_tokens": 6000, "cache_creation_tokens": 1000, "output_tokens": 500}


def cost(model, own=None, provider=None, **counts):
    bill = Prices(own or {}).bill(Usage(model=model, **counts or {"input_tokens": 1_000_000}), AT, provider)
    return bill and bill.cost


def test_each_kind_of_input_has_its_price_and_reasoning_is_inside_output():
    bill = Prices({"house": HOUSE}).bill(Usage(model="house", reasoning_tokens=400, **CACHED), AT)
    # 3000 * 3 + 6000 * 0.3 + 1000 * 3.75 + 500 * 15, against 10000 * 3 + 500 * 15 with no cache.
    assert bill == Bill(Decimal("0.02205"), Decimal("0.01545"))


@pytest.mark.parametrize("model", ["gpt-4o", "GPT-4o", "gpt-4o-2024-08-06", "openai:gpt-4o", "openai/gpt-4o"])
def test_listed_model_is_found_however_it_is_spelled(model):
    assert cost(model) == cost(model, provider="a proxy of ours") == Decimal("2.5")


def test_long_input_is_priced_wholly_at_its_tier():
    costs = [cost("anthropic/claude-sonnet-4-5", input_tokens=tokens) for tokens in (200_000, 200_001)]
    assert costs == [Decimal("0.6"), Decimal("1.200006")]


@pytest.mark.parametrize("input_tokens", [10_000, 1_000_000])
def test_every_listed_model_costs_what_the_library_says(input_tokens):
    counts = CACHED | {"input_tokens": input_tokens, "reasoning_tokens": 100}
    theirs = genai_prices.Usage(
        input_tokens=input_tokens,
        cache_read_tokens=6000,
        cache_write_tokens=1000,
        output_tokens=500,
        output_reasoning_tokens=100,
    )
    compared = 0
    for provider in cost_settings.load_price_list():
        for model in provider.models[:40]:
            ours = cost(model.id, provider=provider.id, **counts)
            if ours is not None and cost_settings.find_model(model.id, provider.id) is model:
                expected = model.calc_price(theirs, provider, genai_request_timestamp=DAY).total_price
                assert (model.id, ours) == (model.id, expected)
                compared += 1
    assert compared > 500


def test_file_comes_before_the_list_and_the_fallback_after_it():
    own = {"gpt-4o": HOUSE, "*": Price(Decimal(99), Decimal(99))}
    models = ["gpt-4o", "openai:gpt-4o-2024-08-06", "gpt-4o-mini", "nobody-knows", None]
    assert [cost(model, own) for model in models] == [3, 3, Decimal("0.15"), 99, 99]


@pytest.mark.parametrize("model", ["nobody-knows", None, "github-copilot:gpt-4o", "ollama:gpt-4o"])
def test_model_with_no_price_for_tokens_is_not_free(model):
    assert cost(model) is None


@given(st.fixed_dictionaries({name: st.integers(0, 10**12) for name in COUNTS}))
def test_counts_that_do_not_add_up_never_make_a_call_cheaper(counts):
    found = cost("house", {"house": HOUSE}, **counts)
    assert found * 10**6 >= counts["input_tokens"] * HOUSE.cache_read + counts["output_tokens"] * HOUSE.output
    if counts["cache_read_tokens"] + counts["cache_creation_tokens"] > counts["input_tokens"]:
        assert found > cost("house", {"house": HOUSE}, **counts | {"cache_read_tokens": 0, "cache_creation_tokens": 0})


def test_starting_does_not_load_the_list():
    code = "import sys, gateway.cli.main, gateway.server; print('genai_prices' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


async def test_unpriced_run_goes_on_once_the_operator_adds_a_price(gateways, monkeypatch):
    monkeypatch.setattr("gateway.background.reload.POLL_SECONDS", 0.01)
    budgets = "budgets: {run: {cost: 1}, principal: {cost: 5}}\n"
    agent = await gateways.start(top=budgets)
    stopped = await agent.call("pay", run="r", usage={"model": "house"} | CACHED)
    unpriced, config = await agent.usage("r"), agent.gateway.config

    os.replace(gateways.write_config(top=budgets + PRICES), agent.file)
    await until(lambda: agent.gateway.config is not config)
    verdicts = [(await agent.call("pay", {"n": n}, run="r")).verdict for n in range(2)]

    assert (stopped.verdict, unpriced["cost"], unpriced["unpriced"]) == ("budget_exhausted", None, ["house"])
    assert verdicts == ["executed"] * 2
    run = (await agent.api("GET", "/v1/runs/r")).json()
    assert (run["usage"]["cost"], run["principal_budgets"]["cost"]["used"]) == (0.02205, 0.02205)
    assert await agent.gateway.ledger.read(span_store.totals_by_model) == [
        cost_store.Total("house", **CACHED, cost=Decimal("0.02205"), saved=Decimal("0.01545"), reports=1)
    ]


@pytest.fixture
async def spent(gateways):
    agent = await gateways.start(top=PRICES + TWO_AGENTS)
    for who, run, model in [
        ("ann", "a", "house"),
        ("ann", "b", "house"),
        ("ann", "b", "new\u202e"),
        ("bob", "a", "house"),
    ]:
        await agent.api("POST", f"/v1/runs/{run}/usage", CACHED | {"model": model}, token=f"{who}-token")
    return agent


async def test_costs_are_shown_by_model_run_and_principal(spent):
    async def rows(by, **query):
        found = (await spent.api("GET", "/v1/costs", by=by, **query)).json()
        return [(it[by], it["cost"], it["saved"], len(it["unpriced"])) for it in found["items"]], found["total"]["cost"]

    assert await rows("model") == ([("house", 0.06615, 0.04635, 0), ("new\u202e", None, None, 1)], 0.06615)
    assert await rows("principal") == ([("ann", 0.0441, 0.0309, 1), ("bob", 0.02205, 0.01545, 0)], 0.06615)
    assert await rows("model", run="a") == ([("house", 0.0441, 0.0309, 0)], 0.0441)
    assert await rows("run", token="bob-token") == ([("a", 0.02205, 0.01545, 0)], 0.02205)
    assert await rows("principal", limit=1, cursor="ann") == ([("bob", 0.02205, 0.01545, 0)], 0.06615)
    assert (await spent.api("GET", "/v1/costs", token="bob-token", principal="ann")).status_code == 403
    assert "model, run or principal" in (await spent.api("GET", "/v1/costs", by="day")).json()["detail"]


async def test_command_prints_costs_and_keeps_names_as_text(spent):
    table = await onceward("costs", "--by", "run", "--principal", "ann", gateway=spent)
    exact = await onceward("costs", "--json", gateway=spent)

    lines = [" ".join(line.split()) for line in table.stdout.splitlines()]
    assert "b ann 2 20000 12000 2000 1000 $0.02205 + unpriced $0.01545" in lines
    assert lines[-2:] == [
        "(total) 3 30000 18000 3000 1500 $0.0441 + unpriced $0.0309",
        r"No price is known for new\u202e. Add one under `prices`.",
    ]
    assert '"cost":0.06615' in exact.stdout
