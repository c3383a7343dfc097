"""A form decides about what its page showed, and not about what has happened since."""

import asyncio

import pytest

from tests.console import scenery
from tests.console.scenery import PEOPLE
from tests.console.visitor import LINKS, signed_in
from tests.support.upstream import lose_reply

RUN = LINKS.run("r", "anonymous")


@pytest.mark.parametrize("key", ["k", None])
async def test_resolution_that_is_posted_again_does_not_free_a_later_attempt(gateways, upstream, key):
    agent = await gateways.start()
    visitor = await signed_in(agent)
    upstream.next("pay", lose_reply)
    page = await visitor.open(LINKS.operation((await agent.call("pay", key=key)).operation))
    await visitor.confirm(page, "not_applied")
    upstream.next("pay", lose_reply)
    await agent.call("pay", key=key)

    again = await visitor.confirm(page, "not_applied", form_id="another tab")
    assert ((await agent.call("pay", key=key)).verdict, upstream.count("pay")) == ("outcome_unknown", 2)
    assert again.status == 409


async def test_of_two_decisions_that_are_posted_together_only_one_is_taken(gateways, monkeypatch):
    agent = await gateways.start()
    visitor = await signed_in(agent)
    page = await visitor.open(LINKS.operation((await agent.call("pay")).operation))
    write, both = agent.gateway.ledger.write, asyncio.Barrier(2)

    async def together(work, locks=(), **options):
        if work.__module__ == "gateway.operator.api.operations":
            await both.wait()
        return await write(work, locks, **options)

    monkeypatch.setattr(agent.gateway.ledger, "write", together)
    answers = await asyncio.gather(*(visitor.confirm(page, "release", form_id=tab) for tab in "ab"))
    assert sorted(it.status for it in answers) == [200, 409]


@pytest.mark.parametrize(
    ("address", "stop", "body"),
    [
        (RUN, "/v1/runs/r/stop", {}),
        (LINKS.to("runs", group="g"), "/v1/groups/g/stop", {}),
        (LINKS.to("tools"), "/v1/writes/stop", {"upstream": "shop"}),
    ],
)
async def test_resuming_lifts_no_stop_that_the_page_did_not_show(gateways, address, stop, body):
    agent = await gateways.start()
    await agent.call("pay", run="r", group="g")
    visitor = await signed_in(agent)
    await agent.act(stop, **body)
    page = await visitor.open(address)
    await visitor.submit(page, "resume", **body)
    await agent.act(stop, **body, note="a second incident")

    repeated = await visitor.submit(page, "resume", **body)
    assert (repeated.status, "stopped" in repeated.notice) == (200, True)
    again = await visitor.submit(page, "resume", **body, form_id="another tab")
    assert ((await agent.call("tip", run="r", group="g")).verdict, again.status) == ("run_stopped", 409)
    await visitor.submit(again, "resume", **body)
    assert (await agent.call("tip", run="r", group="g")).verdict == "executed"


async def test_setting_limits_does_not_call_off_a_compensation_that_began_since(gateways, upstream):
    agent = await scenery.open_gateway(gateways, upstream)
    await agent.call("book", {"room": 1}, run="r")
    visitor = await signed_in(agent)
    page = await visitor.open(RUN)
    await agent.act("/v1/runs/r/compensate")

    refused = await visitor.submit(page, "limits", writes="9")
    assert ((await agent.call("book", {"room": 2}, run="r")).verdict, refused.status) == ("run_stopped", 409)


async def test_form_for_a_run_whose_name_has_become_ambiguous_says_that_it_did_nothing(gateways):
    agent = await gateways.start(top=PEOPLE)
    await agent.call("pay", run="r")
    visitor = await signed_in(agent)
    page = await visitor.open(LINKS.run("r", None))
    await agent.call("pay", run="r", token="bot-token")

    refused = await visitor.submit(page, "stop")
    assert (refused.status, "have a run of this name" in refused.text) == (409, True)
