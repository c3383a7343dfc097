"""Editing the configuration while the gateway runs."""

import asyncio
import os

import pytest

from tests.support.client import HEADERS, until
from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import Gate, lose_reply, succeed


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("gateway.background.reload.POLL_SECONDS", 0.01)


async def edit(gateways, agent, tools="", **config):
    before = agent.gateway.config
    os.replace(gateways.write_config(tools, **config), agent.file)
    await until(lambda: agent.gateway.config is not before)


async def test_edit_takes_effect_and_a_bad_one_keeps_the_old_policy_and_says_why(gateways, caplog):
    agent = await gateways.start("pay: read")
    await edit(gateways, agent, "pay: deny")

    os.replace(gateways.write_config("pay: raed"), agent.file)
    (refusal,) = await until(lambda: [record for record in caplog.records if record.msg == "reload_refused"])
    kept = await agent.call("pay")
    await edit(gateways, agent, "pay: once")

    assert (kept.verdict, (await agent.call("pay")).verdict) == ("denied", "executed")
    assert 'did you mean "read"?' in refusal.fields["problems"][0]
    first, second = (record.fields for record in caplog.records if record.msg == "reloaded")
    assert first["policy_digest"] == second["previous_digest"] != second["policy_digest"] == agent.gateway.config.digest


async def test_policy_file_that_kubernetes_swaps_is_reloaded(gateways, tmp_path):
    def publish(version, rule):
        (tmp_path / version).mkdir()
        (tmp_path / version / "policy.yaml").write_text(f"tools: {{pay: {rule}}}")
        os.utime(tmp_path / version / "policy.yaml", (0, 0))
        (tmp_path / "..next").symlink_to(version)
        os.replace(tmp_path / "..next", tmp_path / "..data")

    publish("..one", "once")
    (tmp_path / "policy.yaml").symlink_to("..data/policy.yaml")
    agent = await gateways.start(upstream="policy: policy.yaml")
    before = agent.gateway.config

    publish("..two", "deny")

    await until(lambda: agent.gateway.config is not before)
    assert (await agent.call("pay")).verdict == "denied"


async def test_write_in_flight_ends_on_the_connection_that_it_began_on(gateways, upstream):
    agent = await gateways.start()
    slow = upstream.next("pay", Gate())
    call = asyncio.create_task(agent.call("pay"))
    await slow.reached.wait()

    await edit(gateways, agent, url=f"{upstream.url}/moved")
    await agent.call("mail")
    slow.open()

    assert ((await call).state, [seen.request.path for seen in upstream.seen]) == ("succeeded", ["/mcp", "/mcp/moved"])


async def test_withdrawn_token_stops_working(gateways):
    agent = await gateways.start(top=TWO_AGENTS)
    await edit(gateways, agent, top="principals: {ann: {token: ann-token}}")
    assert [(await agent.call("pay", token=token)).status for token in ("ann-token", "bob-token")] == [200, 401]


FIRST = {"order": 7, "why": "broken"}
REWORDED = {"order": 7, "why": "damaged"}


@pytest.mark.parametrize(
    ("before", "after", "retry"),
    [
        ("once", "{ignore: why}", FIRST),
        ("once", "{ignore: why}", REWORDED),
        ("{ignore: why}", "once", FIRST),
        ("{ignore: why}", "once", REWORDED),
        ("once", "{key: order}", REWORDED),
        ("{key: order}", "once", REWORDED),
        ("{key: {of: ['args.order + 0']}}", "{key: why}", REWORDED),
        ("once", "repeatable", FIRST),
        ("once", "idempotent", FIRST),
        ("once", "read", FIRST),
        ("{ignore: why}", "read", REWORDED),
        ("once", "{cases: [{when: 'args.order == 7', effect: read}]}", FIRST),
        ("once", "{cases: [{when: 'args.order == 7', ignore: why}]}", FIRST),
    ],
)
async def test_changing_a_rule_never_frees_an_unknown_operation(gateways, upstream, before, after, retry):
    agent = await gateways.start(f"refund: {before}")
    upstream.next("refund", lose_reply)
    lost = await agent.call("refund", FIRST, run="old")

    await edit(gateways, agent, f"refund: {after}")
    held = [
        await agent.call("refund", retry, **naming) for naming in ({"run": "new"}, {"key": "fresh"}, {"run": "new"})
    ]
    await agent.call("refund", {"order": 8, "why": "other"}, run="unrelated")
    effects = upstream.count("refund")
    await agent.resolve(lost.operation, "not_applied")
    await agent.call("refund", retry, run="new")

    assert {(answer.receipt["decision"], answer.operation) for answer in held} == {("refused", lost.operation)}
    assert (effects, upstream.count("refund")) == (2, 3)


async def test_each_of_several_tools_that_become_reads_keeps_its_unknown_operations(gateways, upstream):
    calls = [(tool, {"order": order}) for tool in ("refund", "pay", "ship") for order in (1, 2)]
    agent = await gateways.start("'*': once")
    for number, (tool, arguments) in enumerate(calls):
        upstream.next(tool, lose_reply)
        await agent.call(tool, arguments, run=f"run {number}")

    await edit(gateways, agent, "'*': read")

    assert {(await agent.call(*call)).receipt["decision"] for call in calls} == {"refused"}
    assert [upstream.count(tool) for tool in ("refund", "pay", "ship")] == [2, 2, 2]


@pytest.mark.parametrize("naming", [{}, {"step": "s"}, {"key": "k"}])
async def test_replica_with_the_new_rule_joins_what_one_with_the_old_has_in_flight(gateways, upstream, naming):
    old, new = await gateways.start("refund: once"), await gateways.start("refund: {effect: repeatable, ignore: why}")
    slow = upstream.always("refund", Gate())
    first = asyncio.create_task(old.call("refund", FIRST, **naming))
    await slow.reached.wait()

    retry = asyncio.create_task(new.call("refund", FIRST, **naming))
    await new.until_joined()
    slow.open()

    assert ((await retry).operation, upstream.count("refund")) == ((await first).operation, 1)


@pytest.mark.parametrize(
    ("before", "after", "naming", "behaviour"),
    [
        ("once", "{many_per_step: true}", {"step": "s"}, succeed),
        ("{many_per_step: true}", "once", {"step": "s"}, succeed),
        ("once", "repeatable", {"step": "s"}, succeed),
        ("once", "{ignore: why}", {"key": "k"}, succeed),
        ("repeatable", "once", {"step": "s"}, lose_reply),
        ("repeatable", "{effect: repeatable, ignore: why}", {"step": "s"}, lose_reply),
        ("repeatable", "read", {"key": "k"}, lose_reply),
    ],
)
async def test_key_or_step_outlasts_a_change_of_rule(gateways, upstream, before, after, naming, behaviour):
    agent = await gateways.start(f"refund: {before}")
    upstream.next("refund", behaviour)
    first = await agent.call("refund", FIRST, run="r", **naming)

    await edit(gateways, agent, f"refund: {after}")
    retry = await agent.call("refund", FIRST, run="r", **naming)

    assert (retry.verdict, retry.operation) == (first.verdict.replace("executed", "replayed"), first.operation)
    assert upstream.count("refund") == 1


async def test_token_that_is_withdrawn_while_its_request_arrives_sends_nothing(gateways, upstream):
    agent = await gateways.start(top=TWO_AGENTS)

    async def slowly():
        yield b'{"jsonrpc":"2.0","id":1,"method":"tools/call",'
        await until(lambda: agent.gateway.clients)
        await edit(gateways, agent, top="principals: {ann: {token: ann-token}}")
        yield b'"params":{"name":"pay"}}'

    response = await agent.http.post("/mcp", content=slowly(), headers=HEADERS | {"authorization": "Bearer bob-token"})
    assert (response.status_code, upstream.seen) == (401, [])
