import asyncio
import json

import pytest

from gateway.cli.remote import Remote
from tests.support.commands import onceward
from tests.support.upstream import lose_reply, lose_request

SENT_AGAIN = "pay: {forward_key: {arg: token, within: 1h}}"


async def test_operator_sees_an_unknown_operation_and_resolves_it_in_one_command(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", lose_request)
    lost = await agent.call("pay", {"memo": "\x1b[2J\u202e"})

    listed = await onceward("ops", "list", "--state", "unknown", gateway=agent)
    shown = await onceward("ops", "show", lost.operation, gateway=agent)
    resolved = await onceward("ops", "resolve", lost.operation, "--outcome", "not_applied", gateway=agent)

    assert listed.stdout.split("\n")[1].split()[:2] == [lost.operation, "unknown"]
    assert r'{"memo":"\u001b[2J\u202e"}' in shown.stdout
    assert (resolved.exit_code, (await agent.call("pay", {"memo": "\x1b[2J\u202e"})).verdict) == (0, "executed")


async def test_many_are_resolved_by_filter_only_after_a_dry_run(gateways, upstream):
    agent = await gateways.start()
    await agent.call("pay", run="fine")
    for number, tool in enumerate(("pay", "pay", "mail")):
        upstream.next(tool, lose_reply)
        await agent.call(tool, {"n": number}, run=f"r{number}")
    command = ("ops", "resolve", "--tool", "pay", "--outcome", "applied")

    dry = await onceward(*command, gateway=agent)
    untouched = len(await agent.operations(state="unknown"))
    done = await onceward(*command, "--yes", "--json", gateway=agent)

    assert ("2 would be resolved" in dry.stdout, untouched, len(json.loads(done.stdout)["items"])) == (True, 3, 2)
    assert [operation["tool"] for operation in await agent.operations(state="unknown")] == ["mail"]


async def lose_another_attempt(agent, upstream, operation):
    upstream.next("pay", lose_reply)
    assert (await agent.call("pay", key="k")).operation == operation


@pytest.mark.parametrize("command", [("resolve", "--outcome", "not_applied"), ("release",), ("accept",)])
async def test_decision_with_a_revision_is_about_that_attempt_alone(gateways, upstream, command):
    agent = await gateways.start(SENT_AGAIN)
    upstream.next("pay", lose_request)
    operation = (await agent.call("pay", key="k")).operation
    first = await agent.operation(operation)
    await lose_another_attempt(agent, upstream, operation)
    if command[0] != "resolve":
        await agent.resolve(operation, "applied")
    second = await agent.operation(operation)

    stale = await onceward("ops", *command, operation, "--revision", first["revision"], gateway=agent)
    assert (stale.exit_code, "has changed since" in stale.stderr, await agent.operation(operation)) == (1, True, second)
    fresh = await onceward("ops", *command, operation, "--revision", second["revision"], gateway=agent)
    assert fresh.exit_code == 0


async def test_resolving_many_leaves_one_that_was_sent_again_after_it_was_listed(gateways, upstream, monkeypatch):
    agent, loop, every = await gateways.start(SENT_AGAIN), asyncio.get_running_loop(), Remote.every
    upstream.next("pay", lose_request)
    operation = (await agent.call("pay", key="k")).operation

    def overtaken(*arguments):
        yield from every(*arguments)
        asyncio.run_coroutine_threadsafe(lose_another_attempt(agent, upstream, operation), loop).result()

    monkeypatch.setattr(Remote, "every", overtaken)
    done = await onceward("ops", "resolve", "--tool", "pay", "--outcome", "not_applied", "--yes", gateway=agent)

    assert (done.exit_code, (await agent.operation(operation))["state"]) == (1, "unknown")


async def test_release_lets_the_same_call_through(gateways):
    agent = await gateways.start()
    released = await onceward("ops", "release", (await agent.call("pay")).operation, gateway=agent)
    assert (released.exit_code, (await agent.call("pay")).verdict) == (0, "executed")


async def test_wrong_call_exits_2_and_a_failure_exits_1(gateways):
    agent = await gateways.start()

    for arguments, environment, status, cause in [
        (("resolve", "--outcome", "applied", "--yes"), {}, 2, "name one operation"),
        (("resolve", "--outcome", "applied", "--run", "", "--tool", "pay", "--yes"), {}, 2, "--run is empty"),
        (("resolve", "--outcome", "applied", "--tool", "pay", "--revision", "0"), {}, 2, "belongs to one operation"),
        (("list",), {"ONCEWARD_OPERATOR_TOKEN": "wrong"}, 2, "valid token"),
        (("show", "op_nope"), {}, 1, "no operation op_nope"),
    ]:
        result = await onceward("ops", *arguments, gateway=agent, **environment)
        assert (result.exit_code, cause in result.stderr) == (status, True), cause

    await agent.stop()
    assert "no gateway answers" in (await onceward("ops", "list", gateway=agent)).stderr
