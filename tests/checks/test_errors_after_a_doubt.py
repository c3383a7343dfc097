"""An error that a second send under a forwarded key meets says nothing of the first send."""

import pytest

from tests.support.upstream import lose_reply, lose_request

RULES = "charge: {forward_key: {arg: key, within: 1h}}"
CHARGE = {"amount": 5, "memo": "Rent"}


def failing(text, *, commits=False):
    async def fail(seen):
        seen.commit() if commits else None
        return seen.tool_error(text)

    return fail


@pytest.mark.parametrize("first", [lose_reply, failing("timed out", commits=True)], ids=["cut", "error"])
@pytest.mark.parametrize("second", ["A request with this key is in progress", "Busy, try again"])
@pytest.mark.parametrize("then", ["reworded", "new run"])
async def test_doubt_outlasts_a_later_error(gateways, upstream, first, second, then):
    agent = await gateways.start(RULES)
    upstream.next("charge", first)
    upstream.next("charge", failing(second))
    for _ in range(2):
        await agent.call("charge", CHARGE, run="one")

    arguments = CHARGE | {"memo": "The rent"} if then == "reworded" else CHARGE
    await agent.call("charge", arguments, run="two" if then == "new run" else "one")

    assert len({seen.arguments["key"] for seen in upstream.requests("charge")}) == 1


async def test_servers_last_word_under_the_key_frees_the_run(gateways, upstream):
    agent = await gateways.start(RULES)
    upstream.next("charge", lose_request)
    upstream.next("charge", failing("Your card was declined"))
    for _ in range(2):
        await agent.call("charge", CHARGE, run="one")

    other = await agent.call("charge", CHARGE | {"card": 2}, run="one")

    assert (other.verdict, upstream.count("charge")) == ("executed", 1)
