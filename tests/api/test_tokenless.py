"""What calls carried is shown only to a caller with a token."""

import re
import stat

from tests.support.commands import onceward
from tests.support.shop import giving

RULES = """
look: {effect: read, capture: true}
pay:
  capture: true
  before: {tool: look, args: {to: args.to}}
  expect: {owner: state.owner}
  verify: {tool: look, args: {to: args.to}, applied: "state.owner != ''"}
fail: {capture: true}
wire: {approval: true}
"""
PLAN = {
    "goal": "hush-goal",
    "group": "g",
    "steps": [{"id": "pay", "tool": "pay", "args": {"to": "hush-argument"}}],
    "end": [{"tool": "look", "args": {"to": "hush-condition"}, "require": "state.owner != ''"}],
}


async def busy_gateway(gateways, upstream):
    async def look(seen):
        return giving(seen, {"owner": "hush-state"})

    async def pay(seen):
        return giving(seen, {"receipt": "hush-result"})

    async def fail(seen):
        return seen.rpc_error(-32000, "hush-error")

    for behaviour in (look, pay, fail):
        upstream.always(behaviour.__name__, behaviour)
    agent = await gateways.start(RULES)
    assert (await agent.api("PUT", "/v1/runs/r", PLAN)).status_code == 200
    for tool in ("look", "pay", "fail", "wire"):
        await agent.call(tool, {"to": "hush-argument"}, run="r")
    return agent


async def test_no_route_or_page_shows_contents_without_a_token(gateways, upstream):
    agent = await busy_gateway(gateways, upstream)
    routes = (await agent.api("GET", "/v1/openapi.json")).json()["paths"]
    asked = {
        (method, re.sub("{id}|{operation}", operation["id"], path).replace("{run}", "r").replace("{group}", "g"))
        for path, methods in routes.items()
        for method in methods
        for operation in await agent.operations()
    }
    asked |= {("get", path.replace("/v1", "/console")) for _, path in asked} | {("get", "/metrics")}

    answers = {(method, path): (await agent.api(method, path, token=None)).text for method, path in sorted(asked)}

    assert [route for route, text in answers.items() if "hush" in text] == []
    assert (await agent.api("GET", "/v1/runs/r/record", token=None, contents="true")).status_code == 401


async def test_state_needs_no_token_and_the_answer_says_what_does(gateways, upstream):
    agent = await busy_gateway(gateways, upstream)
    (paid,) = await agent.operations(tool="pay")

    shown = (await agent.api("GET", f"/v1/operations/{paid['id']}", token=None)).json()

    assert (shown["state"], shown["arguments"], "with a token" in shown["withheld"]) == ("succeeded", None, True)
    assert (await agent.operation(paid["id"]))["arguments"] == {"to": "hush-argument"}


async def test_exported_record_is_for_its_owner_alone(gateways, upstream, tmp_path):
    agent, path = await busy_gateway(gateways, upstream), tmp_path / "record.jsonl"

    await onceward("runs", "export", "r", "--contents", "-o", path, gateway=agent)

    assert ("hush-result" in path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o600)


async def test_plan_file_takes_nothing_from_the_operators_shell(gateways, tmp_path):
    agent, path = await gateways.start(), tmp_path / "plan.yaml"
    written = {"a": "${SHELL_SECRET}", "b": "${UNSET:-7} $${x} ${"}
    path.write_text(f"goal: ${{SHELL_SECRET}}\nsteps:\n  - {{id: s, tool: say, args: {written}}}")

    result = await onceward("runs", "plan", "r", path, gateway=agent, SHELL_SECRET="hush")

    assert result.exit_code == 0, result.output
    plan = (await agent.api("GET", "/v1/runs/r")).json()["plan"]
    assert (plan["goal"], plan["steps"][0]["args"]) == ("${SHELL_SECRET}", written)
