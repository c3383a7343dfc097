"""Waiting does not mend a token that is written in a configuration, so nobody is told to wait."""

from aiohttp import web


async def test_fixed_token_that_is_turned_away_is_to_be_replaced(gateways, upstream):
    async def refuse(seen):
        return web.Response(status=401, headers={"www-authenticate": 'Bearer error="invalid_token"'})

    agent = await gateways.start('"get_*": read', upstream="headers: {Authorization: Bearer spent}")
    for tool in ("get_order", "pay"):
        upstream.next(tool, refuse)
        answer = await agent.call(tool)
        assert (answer.receipt["retry"], "replace the token" in answer.text) == ("after_operator", True), answer.text

    assert ((await agent.call("pay")).verdict, upstream.count("pay")) == ("executed", 1)
