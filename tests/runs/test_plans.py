"""A plan narrows what its run may do."""

import pytest

from tests.support.commands import onceward
from tests.support.gateways import TWO_AGENTS
from tests.support.shop import TRIP
from tests.support.trip import PLAN, declare, statuses, travel


async def test_step_needs_its_arguments_and_its_turn_whether_or_not_the_call_names_it(gateways, upstream):
    agent = await gateways.start(TRIP)
    await declare(agent)

    calls = [("book", {"room": 8}, "book"), ("cancel", {}, "book"), ("notify", {}, "notify"), ("notify", {}, None)]
    verdicts = [(await agent.call(tool, arguments, run="r", step=step)).verdict for tool, arguments, step in calls]

    assert (verdicts, upstream.effects) == (["denied", "denied", "precondition_failed", "precondition_failed"], [])
    await agent.call("book", {"room": 7.0}, run="r"), await agent.call("notify", run="r")
    assert await statuses(agent) == ["executed", "executed"]


@pytest.mark.parametrize(("strict", "verdict", "flagged"), [(False, "executed", ["book"]), (True, "denied", [])])
async def test_write_outside_the_plan_is_flagged_or_refused(gateways, strict, verdict, flagged):
    agent = await gateways.start(TRIP)
    await declare(agent, PLAN | {"strict": strict})
    await travel(agent)

    assert (await agent.call("book", {"room": 7}, run="r", key="once more")).verdict == verdict
    assert [it["tool"] for it in (await agent.act("/v1/runs/r/settlement"))["unplanned"]] == flagged


async def test_allowed_and_forbidden_bind_reads_and_writes_and_widen_nothing(gateways, upstream):
    agent = await gateways.start(TRIP + "drop: deny")
    await agent.call("get_mail", run="r")
    await declare(agent, {"allowed": ["get_*", "book", "drop"], "forbidden": "get_mail"})

    verdicts = [
        (await agent.call(tool, {"room": 7}, run="r")).verdict
        for tool in ("get_booking", "get_mail", "book", "cancel", "drop")
    ]

    assert verdicts == [None, "denied", "executed", "denied", "denied"]


async def test_start_condition_holds_before_the_first_write_only(gateways, upstream, orders):
    agent = await gateways.start(TRIP)
    await declare(agent, {"start": [{"tool": "get_order", "args": {"id": 1}, "require": "state.status == 'paid'"}]})
    orders[1] = {"status": "open"}
    assert ((await agent.call("a", run="r")).verdict, upstream.effects) == ("precondition_failed", [])
    orders.clear()
    await agent.call("a", run="r")
    orders[1] = {"status": "open"}

    assert (await agent.call("b", run="r")).verdict == "executed"


async def test_once_writes_begin_only_an_operator_changes_the_plan(gateways):
    agent = await gateways.start(TRIP, top=TWO_AGENTS)
    await declare(agent, token="ann-token")
    await travel(agent, token="ann-token")

    await declare(agent, token="ann-token")
    assert (await agent.api("PUT", "/v1/runs/r", {}, token="ann-token")).status_code == 409
    await declare(agent, {"steps": [{"id": "renamed", "tool": "book"}]})
    assert await statuses(agent) == ["executed"]


@pytest.mark.parametrize(
    ("plan", "said"),
    [
        ({"forbidden": "refund, ship"}, "write several as a list"),
        ({"allowed": None}, "allowed is empty"),
        ({"step": []}, 'did you mean "steps"'),
        ({"steps": [{"id": "a", "tool": "x", "after": "b"}]}, "there is no such step"),
        ({"steps": [{"id": "a", "tool": "x", "after": "a"}]}, "wait for each other"),
        ({"steps": [{"id": "a", "tool": "x"}] * 2}, "two steps have the id"),
        ({"steps": [{"id": "a", "tool": "get_mail"}]}, "is a read"),
        ({"steps": [{"id": "a", "tool": "x"}], "forbidden": ["x"]}, "does not allow"),
        ({"end": [{"tool": "book", "require": "true"}]}, "a probe must be a read"),
        ({"end": [{"tool": "get_mail", "require": "state."}]}, "not a valid CEL"),
    ],
)
@pytest.mark.sqlite
async def test_bad_plan_is_refused_with_its_cause(gateways, plan, said):
    response = await (await gateways.start(TRIP)).api("PUT", "/v1/runs/r", plan)

    assert (response.status_code, said in response.json()["detail"]) == (400, True)


async def test_agent_cannot_probe_with_a_tool_that_it_may_not_call(gateways):
    agent = await gateways.start(TRIP, top="principals: {ann: {token: ann, tools: [book, notify]}}")

    assert (await agent.api("PUT", "/v1/runs/r", PLAN, token="ann")).status_code == 403


async def test_plan_file_keeps_numbers_and_text_apart(gateways, tmp_path):
    agent, path = await gateways.start(TRIP), tmp_path / "plan.yaml"
    path.write_text(
        "strict: true\nsteps:\n  - {id: 1, tool: pay, args: {amount: 2.50, zip: '7', code: 007, on: 2026-01-02}}"
    )
    assert (await onceward("runs", "plan", "r", path, gateway=agent)).exit_code == 0

    assert (
        await agent.call("pay", {"amount": 2.5, "zip": "7", "code": "007", "on": "2026-01-02"}, run="r")
    ).verdict == "executed"
    path.write_text("steps:\n  - id: a\n    tol: pay")
    assert "plan.yaml:3: steps[0]: unknown field" in (await onceward("runs", "plan", "r", path, gateway=agent)).stderr
