import json

import pytest

from tests.support.commands import onceward
from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import Gate


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_stopped_run_takes_no_call_on_any_replica_until_it_is_resumed(gateways, upstream, replicas, mode):
    started = [await gateways.start("look: read", top=f"mode: {mode}") for _ in range(replicas)]
    operator, agent = started[0], started[-1]
    await agent.call("look", run="a/b")

    await operator.act("/v1/runs/a/b/stop", note="wrong customer")
    stopped = [await agent.call(tool, run="a/b") for tool in ("look", "pay")]
    other = await agent.call("pay", run="other")
    resumed = await operator.act("/v1/runs/a/b/resume")

    assert [answer.verdict for answer in [*stopped, other]] == ["run_stopped", "run_stopped", "executed"]
    assert "wrong customer" in stopped[0].text
    assert (resumed["status"], [event["kind"] for event in resumed["events"]]) == ("active", ["stopped", "resumed"])
    assert [(await agent.call(tool, run="a/b")).verdict for tool in ("look", "pay")] == [None, "executed"]
    assert (len(upstream.seen), (await agent.usage("a/b"))["calls"]) == (4, 3)


async def test_stop_survives_a_restart_and_withholds_no_stored_result(gateways):
    before = await gateways.start("look: read", upstream="default: once")
    await before.call("pay", run="r")
    await before.act("/v1/runs/r/stop")
    await before.stop()
    after = await gateways.start("look: read", upstream="default: once")
    assert [(await after.call(tool, run="r")).verdict for tool in ("look", "pay")] == ["run_stopped", "replayed"]


async def test_agent_cannot_resume_or_switch(gateways):
    agent = await gateways.start(top=TWO_AGENTS)
    await agent.call("pay", run="r", token="ann-token")
    paths = ["/v1/runs/r/stop", "/v1/runs/r/resume", "/v1/writes/stop", "/v1/writes/resume"]
    assert {(await agent.api("POST", path, {}, token="ann-token")).status_code for path in paths} == {403}


async def test_resuming_with_higher_limits_lets_that_run_alone_go_on(gateways):
    agent = await gateways.start(top="budgets: {run: {writes: 1}}", upstream="default: once")

    async def verdicts(run):
        return [(await agent.call("pay", {"n": n}, run=run)).verdict for n in range(3)]

    await verdicts("r")
    assert "exhausted" in (await onceward("runs", "resume", "r", gateway=agent)).stdout
    wrong = await onceward("runs", "resume", "r", "--budget", "wrtes=2", gateway=agent)
    resumed = await agent.act("/v1/runs/r/resume", budget={"writes": 2, "cost": 1.5})

    assert (wrong.exit_code, 'did you mean "writes"' in wrong.stderr) == (2, True)
    assert (resumed["status"], resumed["budgets"]) == ("active", {"writes": 2, "cost": 1.5})
    assert await verdicts("r") == ["replayed", "executed", "budget_exhausted"]
    assert await verdicts("other") == ["executed", "budget_exhausted", "budget_exhausted"]


@pytest.mark.parametrize("where", [[], ["--upstream", "shop"]])
async def test_switch_stops_new_writes_and_nothing_else(gateways, upstream, where):
    operator, agent = await gateways.start("look: read"), await gateways.start("look: read\nslow: {answer_within: 5ms}")
    gate = upstream.next("slow", Gate())
    await agent.call("slow")

    await onceward("writes", "stop", *where, "--note", "incident", gateway=operator)
    gate.open()
    await agent.until_state("succeeded")
    during = [(await agent.call(tool)).verdict for tool in ("pay", "look", "slow")]
    status = await onceward("writes", "status", gateway=agent)
    await onceward("writes", "resume", *where, gateway=operator)

    assert (during, "incident" in status.stdout) == (["run_stopped", None, "replayed"], True)
    assert (await agent.call("pay")).verdict == "executed"


async def test_switch_for_a_misspelt_upstream_is_an_error(gateways):
    result = await onceward("writes", "stop", "--upstream", "shp", gateway=await gateways.start())
    assert (result.exit_code, 'did you mean "shop"' in result.stderr) == (1, True)


async def test_commands_show_runs_as_text(gateways):
    agent, name = await gateways.start(top="budgets: {run: {calls: 9}, principal: {calls: 99}}"), "..\u202e?#"
    await agent.call("pay", run=name)
    await onceward("runs", "stop", name, "--note", "\x1b[2J", gateway=agent)

    listed, shown, calls = [
        await onceward("runs", *words, gateway=agent) for words in (["list"], ["show", name], ["calls", name])
    ]

    assert ("stopped" in listed.stdout, "executed" in calls.stdout) == (True, True)
    assert ("of 9" in shown.stdout, "of 99 per 1d" in shown.stdout) == (True, True)
    assert all(line.isprintable() for line in (listed.stdout + shown.stdout).split("\n"))
    assert json.loads((await onceward("runs", "show", name, "--json", gateway=agent)).stdout)["run"] == name


@pytest.mark.parametrize("stop", ["/v1/writes/stop", "/v1/runs/r/stop"])
async def test_stop_holds_for_a_repeat_in_observe_mode(gateways, upstream, stop):
    agent = await gateways.start(top="mode: observe", upstream="default: once")
    await agent.call("pay", run="r")
    await agent.act(stop)

    assert ((await agent.call("pay", run="r")).verdict, upstream.count("pay")) == ("replayed", 1)


async def test_limit_that_is_only_observed_reports_no_stop(gateways):
    agent = await gateways.start(top="mode: observe\nbudgets: {run: {writes: 0}}")

    assert (await agent.call("pay", run="r")).receipt["would"] == "budget_exhausted"
    assert (await agent.api("GET", "/v1/runs/r")).json()["events"] == []
