"""The console shows a button exactly when the API would carry out its action."""

import pytest

from tests.console.visitor import LINKS, signed_in

OPERATION_ACTIONS = {
    "applied": ("resolve", {"outcome": "applied"}),
    "not_applied": ("resolve", {"outcome": "not_applied"}),
    "release": ("release", {}),
    "accept": ("accept", {}),
}


@pytest.mark.parametrize("earlier", [None, *OPERATION_ACTIONS])
async def test_operation_page_offers_exactly_the_actions_that_change_something(gateways, upstream, earlier):
    async def fail(seen):
        return seen.rpc_error(-32000, "no")

    upstream.always("fail", fail)
    agent = await gateways.start("wire: {approval: true}")
    visitor = await signed_in(agent)

    async def take(name, operation):
        route, body = OPERATION_ACTIONS[name]
        await agent.api("POST", f"/v1/operations/{operation}/{route}", body)

    for tool in ("pay", "fail", "wire"):
        for name in OPERATION_ACTIONS:
            await agent.call(tool, {"for": name}, run=f"{tool}-{name}")
            (operation,) = (listed["id"] for listed in await agent.operations(run=f"{tool}-{name}"))
            if earlier:
                await take(earlier, operation)
            before, page = await agent.operation(operation), await visitor.open(LINKS.operation(operation))
            await take(name, operation)
            assert (name in page.actions) == (await agent.operation(operation) != before), (tool, name)


async def test_approval_page_offers_only_what_can_still_be_decided(gateways):
    agent = await gateways.start("wire: {approval: true}")
    visitor = await signed_in(agent)
    waiting = await visitor.open(LINKS.approval((await agent.call("wire")).operation))

    approved = await visitor.submit(waiting, "approve")
    denied = await visitor.submit(approved, "deny")

    assert (waiting.actions, approved.actions, denied.actions) == (["approve", "deny"], ["deny"], [])
