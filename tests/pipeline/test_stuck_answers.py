"""An answer that waits for a person says where that person decides, and gives the model no command for it."""

from gateway.core.refusals import Cause
from gateway.ledger import stops
from tests.support.shop import VERIFY, claim_success, open_shop, rules, until_it
from tests.support.upstream import commit_then_fail, lose_reply


def test_no_refusal_has_a_command_in_its_wording():
    assert [cause for cause in Cause if "`onceward " in cause.template] == []


async def test_stuck_answers_give_a_link_and_no_command(gateways, upstream):
    open_shop(upstream)
    tools = "wire: {approval: true}\npay: once\nmail: once\nship: {on_repeat: refuse}"
    agent = await gateways.start(f"{rules(VERIFY)}\n{tools}")
    upstream.next("pay", lose_reply)
    upstream.next("refund", claim_success)
    for tool in ("mail", "mail", "ship"):
        upstream.next(tool, commit_then_fail)
    await agent.call("mail", run="mail")
    await agent.call("mail", {"to": "ann"}, key="k")
    await agent.call("ship", run="ship")
    refund = await agent.call("refund", {"id": 1}, run="refund")

    stuck = [
        await agent.call("wire"),
        await agent.call("pay", run="pay"),
        await agent.call("pay", {"reworded": True}, run="pay"),
        await agent.call("mail", run="mail"),
        await agent.call("mail", {"to": "bob"}, key="k"),
        await agent.call("ship", run="ship"),
    ]
    gateways.clock.skip("2m")
    await until_it(agent, refund.operation, check="contradicted")
    stuck.append(await agent.call("pay", {"next": True}, run="refund"))

    for answer in stuck:
        text = " ".join(answer.texts)
        assert f" at {answer.receipt['url']} " in text and "`onceward " not in text, text
    await agent.gateway.ledger.write(lambda tx: stops.doubt_ledger(tx, "It was restored."))
    doubted = (await agent.call("pay", {"later": True}, run="later")).text
    assert "It was restored." in doubted and "`onceward " not in doubted
    assert "`onceward ledger accept`" in (await agent.api("GET", "/v1/writes")).json()["items"][0]["note"]
