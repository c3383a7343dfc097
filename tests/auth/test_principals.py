"""What each principal may use, and what stays its own."""

import ssl

import httpx
import pytest

from gateway.server import CannotStart
from tests.support.certificates import issue
from tests.support.client import OPERATOR_TOKEN
from tests.support.commands import onceward
from tests.support.gateways import TWO_AGENTS

ANN, BOB = {"authorization": "Bearer ann-token"}, {"authorization": "Bearer bob-token"}


async def test_principal_uses_and_sees_only_the_upstreams_and_tools_that_it_is_granted(gateways, upstream):
    async def listing(seen):
        return seen.result({"tools": [{"name": name} for name in ("get_a", "pay", "mail")], "cacheScope": "public"})

    file = gateways.write_config(
        top='principals: {ann: {token: ann-token, upstreams: shop, tools: ["get_*", shop/pay, bank/mail]}}'
    )
    file.write_text(file.read_text() + f"  bank:\n    url: {upstream.url}\n")
    agent = await gateways.start(file=file)
    upstream.always("tools/list", listing)

    page = (await agent.ask("tools/list", headers=ANN, path="/mcp/shop")).result
    verdicts = [(await agent.call(tool, headers=ANN, path="/mcp/shop")).verdict for tool in ("get_a", "pay", "mail")]

    assert ([tool["name"] for tool in page["tools"]], page["cacheScope"]) == (
        ["get_a", "pay", "onceward_repeat"],
        "private",
    )
    assert verdicts == ["executed", "executed", "denied"]
    assert ((await agent.call("mail", headers=ANN, path="/mcp/bank")).status, upstream.count("mail")) == (403, 0)


@pytest.mark.parametrize(("method", "name"), [("tools/call", "look"), ("prompts/get", "prompts/get")])
async def test_request_state_of_a_read_works_only_for_its_principal(gateways, upstream, method, name):
    async def asks(seen):
        return seen.result({"resultType": "input_required", "requestState": "raw"})

    agent = await gateways.start("look: read", top=TWO_AGENTS + "\nbudgets: {run: {calls: 1}}")
    upstream.next(name, asks)
    state = (await agent.ask(method, {"name": "look"}, headers=ANN)).result["requestState"]

    legs = [
        await agent.ask(method, {"name": "look", "requestState": given, "_meta": {"onceward/run": run}}, headers=who)
        for given, who, run in ((state, BOB, "a"), ("raw", BOB, "b"), (state, ANN, None))
    ]

    assert [leg.error is None for leg in legs] == [False, False, True]
    assert [seen.params.get("requestState") for seen in upstream.seen] == [None, "raw"]


async def test_task_of_a_read_is_its_principals_alone(gateways, upstream):
    async def begins(seen):
        return seen.result({"task": {"taskId": "t1"}})

    async def lists(seen):
        return seen.result({"tasks": [{"taskId": "t1"}]})

    agent = await gateways.start("look: read", top=TWO_AGENTS)
    upstream.next("look", begins)
    upstream.always("tasks/list", lists)
    await agent.call("look", headers=ANN)

    assert (await agent.ask("tasks/result", {"TaskId": "t1"}, headers=BOB)).error
    assert (await agent.ask("Tasks/Result", {"taskId": "t1"}, headers=BOB)).error
    for who, owns in ((BOB, False), (ANN, True)):
        fetched = await agent.ask("tasks/result", {"taskId": "t1"}, headers=who)
        watched = await agent.ask("subscriptions/listen", {"notifications": {"taskIds": ["t1"]}}, headers=who)
        listed = await agent.ask("tasks/list", headers=who)
        assert (fetched.error is None, watched.error is None, bool(listed.result["tasks"])) == (owns, owns, owns)


async def test_listener_speaks_tls_and_operator_commands_trust_its_certificate(gateways, tmp_path):
    ca, cert, key = issue(tmp_path)
    agent = await gateways.start(top=f"tls: {{cert: {cert}, key: {key}}}")
    found = tmp_path / "found.yaml"
    found.write_text(agent.file.read_text().replace("127.0.0.1:0", agent.url.removeprefix("https://")))

    async with httpx.AsyncClient(verify=ssl.create_default_context(cafile=ca), trust_env=False) as http:
        assert (await http.get(f"{agent.url}/healthz")).url.scheme == "https"
    listed = await onceward("ops", "list", "-c", found, ONCEWARD_OPERATOR_TOKEN=OPERATOR_TOKEN)

    assert listed.stdout == "No operations yet.\n"
    with pytest.raises(CannotStart, match="certificate and key"):
        await gateways.start(top=f"tls: {{cert: {ca}, key: {key}}}")
