"""The Python client, against a real gateway."""

import asyncio
import json
import pickle

import pytest
from aiohttp import web
from onceward_client import (
    BudgetExhausted,
    GatewayError,
    GatewayUnavailable,
    Onceward,
    Receipt,
    RunStopped,
    Usage,
)
from typer.testing import CliRunner

from gateway.cli.main import app
from tests.support.client import until
from tests.support.gateways import TWO_AGENTS
from tests.support.shop import decide


@pytest.fixture
def start(gateways):
    """Starts a gateway, and gives it with ann's client."""

    async def started(tools="", top="", **config):
        gateway = await gateways.start(tools, top=f"{TWO_AGENTS}\n{top}", **config)
        return gateway, Onceward(gateway.url, "ann-token")

    return started


async def call(gateway, step, tool, **naming):
    return Receipt.of((await gateway.call(tool, meta=step.meta(**naming), token="ann-token")).result)


@pytest.mark.parametrize("name", ["order-1042", "größe 7/a?b#c%20", "..", "a/usage"])
async def test_step_is_made_once_and_the_run_is_settled(start, upstream, name):
    gateway, client = await start()
    run = client.run(name)
    await run.declare_plan({"steps": [{"id": "pay", "tool": "charge"}, {"id": "tell", "tool": "mail"}]})

    first, again = [await call(gateway, run.step("pay"), "charge") for _ in range(2)]
    sheet = await run.settle()

    assert (first.decision, again.decision, again.run, upstream.count("charge")) == ("executed", "replayed", name, 1)
    assert [(it.id, it.state) for it in await run.step("pay").operations()] == [(first.operation, "succeeded")]
    assert [(it.id, it.status, it.operation) for it in sheet.steps] == [
        ("pay", "executed", first.operation),
        ("tell", "planned", None),
    ]
    assert (sheet.settled, sheet.outcome) == (False, "incomplete")
    assert [(it.kind, it.step) for it in sheet.outstanding] == [("unconfirmed", "pay"), ("planned", "tell")]


async def test_certificate_verifies(start, tmp_path):
    _, client = await start()
    run = client.run("r")
    await run.begin_turn()

    certificate = await run.certify()

    (tmp_path / "r.json").write_text(certificate.to_json())
    (tmp_path / "keys.json").write_text(json.dumps(await client.request("GET", "/v1/keys")))
    assert (certificate.complete, certificate.payload["principal"]) == (True, "ann")
    verify = ("certificate", "verify", str(tmp_path / "r.json"), "--key", str(tmp_path / "keys.json"))
    assert CliRunner().invoke(app, verify).exit_code == 0


@pytest.mark.parametrize(("decision", "outcome"), [("approve", ("held", True)), ("deny", ("denied", False))])
async def test_wait_ends_with_the_decision(start, decision, outcome):
    gateway, client = await start("refund: {approval: true}")
    held = await call(gateway, client.run("r"), "refund")
    with pytest.raises(TimeoutError):
        await client.wait_for_decision(held.operation, timeout=0.01)
    assert await client.run("r").step("other").wait_for_decisions() == []

    waiting = asyncio.create_task(client.run("r").wait_for_decisions())
    await until(lambda: gateway.gateway.limiter.held("waits", "ann"))
    await decide(gateway, held.operation, decision)

    assert [(it.state, it.approved) for it in await waiting] == [outcome]


@pytest.mark.parametrize(
    "budget", ["run: {tokens: 10}", "run: {cost: 0.01}", "run: {turns: 1}", "principal: {tokens: 10}"]
)
async def test_used_up_budget_refuses_the_next_turn(start, budget):
    gateway, client = await start(top=f"budgets: {{{budget}}}\nprices: {{m: {{input: 1000, output: 0}}}}")
    run = client.run("r")
    await run.begin_turn()
    await run.report_usage(Usage(model="m", input_tokens=10))

    with pytest.raises(BudgetExhausted, match="has reached its limit"):
        await client.run("new" if "principal" in budget else "r").begin_turn()

    assert (await gateway.api("GET", "/v1/runs/r")).json()["usage"]["turns"] == 1


async def test_raised_budget_lets_the_run_go_on_and_operators_are_told_once(start):
    gateway, client = await start(top="budgets: {run: {turns: 0}}")
    for _ in range(2):
        with pytest.raises(BudgetExhausted):
            await client.run("r").begin_turn()

    shown = await gateway.act("/v1/runs/r/resume", budget={"turns": 1})

    assert [event["kind"] for event in shown["events"]].count("exhausted") == 1
    assert await client.run("r").begin_turn()


async def test_run_that_may_not_call_or_write_can_still_report(start):
    gateway, client = await start(top="budgets: {run: {writes: 1, calls: 1}}")
    run = client.run("r")
    await call(gateway, run, "charge", turn=await run.begin_turn())
    await gateway.act("/v1/writes/stop")

    await run.begin_turn()

    assert (await gateway.usage("r"))["turns"] == 2


async def test_observe_mode_refuses_a_turn_only_for_a_stop(start):
    gateway, client = await start(top="budgets: {run: {turns: 0}}", upstream="mode: observe")
    await client.run("r", group="batch").begin_turn(upstreams=["shop"])
    await gateway.act("/v1/groups/batch/stop", note="enough")

    for name in ("r", "later"):
        with pytest.raises(RunStopped, match="enough"):
            await client.run(name, group="batch").begin_turn()


async def test_rejection_names_its_cause(start):
    gateway, client = await start()

    with pytest.raises(GatewayError, match='400: there is no upstream "shoop"'):
        await client.run("r").begin_turn(upstreams=["shoop"])
    with pytest.raises(GatewayError, match="the request was refused") as raised:
        await Onceward(gateway.url, "wrong-secret").run("r").begin_turn()

    assert (pickle.loads(pickle.dumps(raised.value)).status, "secret" in str(raised.value)) == (401, False)


async def test_usage_whose_answer_was_lost_counts_once(start, upstream):
    gateway, _ = await start()

    async def relay(seen):
        answer = await gateway.api("POST", seen.request.path, seen.body, token="ann-token")
        return seen.drop() if len(upstream.seen) == 1 else web.json_response(answer.json())

    upstream.always("POST", relay)
    await Onceward(upstream.url.removesuffix("/mcp")).run("r").report_usage(Usage(input_tokens=7))

    assert (len(upstream.seen), (await gateway.usage("r"))["tokens"]) == (2, 7)


async def test_wait_outlasts_an_outage(upstream, monkeypatch):
    monkeypatch.setattr("onceward_client.client.RETRIES", 0)
    held = {"id": "op_1", "upstream": "shop", "tool": "refund", "state": "held", "approved": False}
    answers = iter([web.json_response(held), web.Response(status=503), web.json_response(held | {"approved": True})])

    async def answer(seen):
        return next(answers)

    upstream.always("GET", answer)

    assert (await Onceward(upstream.url.removesuffix("/mcp")).wait_for_decision("op_1")).approved


async def test_turn_is_not_allowed_while_the_gateway_is_unavailable(upstream):
    async def unavailable(seen):
        return web.Response(status=503, text="<html>")

    upstream.always("POST", unavailable)
    with pytest.raises(GatewayUnavailable, match="503"):
        await Onceward(upstream.url.removesuffix("/mcp")).run("r").begin_turn()


def test_url_and_token_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("ONCEWARD_URL", "http://127.0.0.1:1/gateway/")
    monkeypatch.setenv("ONCEWARD_TOKEN", "secret\r\n")

    assert Onceward().mcp_url("shop") == "http://127.0.0.1:1/gateway/mcp/shop"
    assert Onceward().headers == {"Authorization": "Bearer secret"}


@pytest.mark.parametrize(
    ("url", "token", "problem"),
    [
        ("127.0.0.1:1", "", "must be like"),
        ("http://ann:secret@127.0.0.1:1", "", "no login"),
        ("http://127.0.0.1:1/mcp/shop", "", "without /mcp: http://127.0.0.1:1$"),
        ("http://127.0.0.1:1", "secret\nmore", "the token has a character"),
    ],
)
def test_bad_url_or_token_is_named_and_not_quoted(url, token, problem):
    with pytest.raises(ValueError, match=problem) as raised:
        Onceward(url, token)
    assert "secret" not in str(raised.value)
