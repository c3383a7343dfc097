"""In real Chromium, no slip in the console makes a write happen twice, and no state leaves an operator stuck."""

import asyncio
import contextlib

import pytest

from gateway.links import Links
from gateway.tools.demo import scenarios
from gateway.tools.demo.services import POLICY, DemoServices
from gateway.tools.demo.shop import Shop, serving
from tests.console.browser import PHONE, behind_a_proxy, confirm, press, sign_in, text_of, unfold
from tests.console.scenery import lose_track_of
from tests.support.client import OPERATOR_TOKEN
from tests.support.shop import VERIFY, claim_success, open_shop, rules, until_it
from tests.support.upstream import Gate, lose_reply

pytestmark = pytest.mark.external


async def offered(page):
    return await page.locator("button[name=action]").evaluate_all("all => all.map((it) => it.value)")


async def search(page, text):
    await page.get_by_role("searchbox").fill(text)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


@pytest.mark.parametrize("proxied", [False, True])
async def test_double_click_resolves_once_and_releasing_takes_a_confirmation(page, gateways, upstream, proxied):
    async with contextlib.AsyncExitStack() as stack:
        agent, url = (
            await stack.enter_async_context(behind_a_proxy(gateways)) if proxied else (await gateways.start(), "")
        )
        upstream.next("charge", lose_reply)
        lost = (await agent.call("charge", run="r")).operation
        await sign_in(page, Links(url or agent.url).to())
        await press(page, "charge", "link")

        button = page.get_by_role("button", name="Resolve: it happened")
        box = await button.bounding_box()
        form = await button.evaluate("it => Object.fromEntries(new FormData(it.form, it))")
        async with page.expect_navigation():
            await button.dblclick()
        # A slower second click lands on the next page. So might one at any other height.
        for offset in range(120, -121, -40):
            await page.mouse.click(box["x"] + 30, box["y"] + offset)
            await page.wait_for_load_state()
        assert (await page.request.post(page.url, form=form)).status == 200
        kinds = [event["kind"] for event in (await agent.operation(lost))["events"]]
        assert (kinds.count("resolved"), "released" in kinds) == (1, False)
        assert ((await agent.call("charge", run="r")).verdict, upstream.count("charge")) == ("replayed", 1)

        await page.goto(page.url)
        await unfold(page, "Release")
        assert "can be sent again, as a second effect" in await text_of(page)
        await press(page, "Confirm")
        assert ("tick the box" in await text_of(page), (await agent.operation(lost))["state"]) == (True, "succeeded")
        await page.get_by_role("checkbox").check()
        await press(page, "Confirm")
        assert page.url == Links(url or agent.url).operation(lost)
        assert ((await agent.call("charge", run="r")).verdict, upstream.count("charge")) == ("executed", 2)


async def test_success_that_comes_after_it_did_not_happen_can_be_settled_from_the_run(page, gateways, upstream):
    agent = await gateways.start(upstream="timeout: 1h")
    upstream.next("pay", slow := Gate())
    call = asyncio.create_task(agent.call("pay", run="r"))
    await slow.reached.wait()
    (sent,) = await agent.operations()
    await agent.gateway.ledger.write(lambda tx: lose_track_of(tx, sent["id"]))
    await sign_in(page, Links(agent.url).operation(sent["id"]))
    await confirm(page, "Resolve: it did not happen")
    slow.open()
    await call
    await until_it(agent, sent["id"], check="contradicted")
    assert (await agent.call("tip", run="r")).verdict == "run_stopped"

    refusal = (await agent.api("POST", f"/v1/operations/{sent['id']}/accept", {})).json()["detail"]
    assert refusal.endswith("You can resolve it as applied, or resolve it as not_applied.")
    await page.goto(Links(agent.url).run("r", "anonymous"))
    async with page.expect_navigation():
        await page.locator(".banner").get_by_role("link", name="pay").click()
    assert await offered(page) == ["applied", "not_applied"]
    assert "Result From the server. Retries are not given it." in await text_of(page)
    await press(page, "Resolve: it happened")
    assert "Contradiction settled" in await text_of(page)
    for tool in ("tip", "pay"):
        await agent.call(tool, run="r")
    assert (upstream.count("tip"), upstream.count("pay")) == (1, 1)


async def test_check_again_shows_the_latest_finding_and_a_failed_probe(page, gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(rules(VERIFY))
    upstream.next("refund", claim_success)
    refund = (await agent.call("refund", {"id": 7}, run="r")).operation
    gateways.clock.skip("2m")
    await until_it(agent, refund, check="contradicted")
    await sign_in(page, Links(agent.url).operation(refund))
    assert "The effect is not there" in await text_of(page)
    assert await page.locator(".primary").all_inner_texts() == ["Check again"]

    async def fail(seen):
        return seen.tool_error("the database is down")

    upstream.next("get_order", fail)
    await page.get_by_label("Note").fill("asked the bank")
    await press(page, "Check again")
    assert "The last probe failed" in await page.get_by_role("status").inner_text()
    assert await page.get_by_label("Note").input_value() == "asked the bank"

    upstream.effects.append(("refund", {"id": 7}))
    await press(page, "Check again")
    text = await text_of(page)
    assert ("has shown up since" in text, "probe failed" in text) == (True, False)
    assert not [it for it in await page.locator(".banner").all_inner_texts() if "not there" in it]
    assert ("not_applied" in await offered(page), await page.locator(".primary").inner_text()) == (
        False,
        "Accept as it is",
    )
    assert (await agent.api("POST", f"/v1/operations/{refund}/resolve", {"outcome": "not_applied"})).status_code == 409
    await press(page, "Accept as it is")
    assert ((await agent.call("refund", {"id": 7}, run="r")).verdict, upstream.count("refund")) == ("replayed", 1)


@pytest.fixture
async def demo(gateways):
    """The demo's shop, once the run order-1002 has charged that order and the run refund-1002 has refunded it."""
    async with serving(shop := Shop()) as url:
        agent = await gateways.start(url=url, upstream=f"policy: {POLICY}")
        services = DemoServices(shop, url, agent.url, OPERATOR_TOKEN)
        assert (await scenarios.retry_through_the_gateway(services)).holds
        assert (await scenarios.approval(services)).holds
        yield agent, shop
        await agent.stop()


async def test_search_finds_an_order_by_its_business_key(page, demo):
    await sign_in(page, Links(demo[0].url).to())
    await search(page, " 1002 ")
    assert "Operations with this business key: 2" in await text_of(page)
    assert await page.locator("td a.name").all_inner_texts() == ["refund", "charge"]
    assert await page.locator("td.name").all_inner_texts() == ["refund-1002", "order-1002"]


async def test_search_counts_runs_and_leads_to_the_rest(page, gateways, monkeypatch):
    monkeypatch.setattr("gateway.operator.console.pages.search.PER_KIND", 10)
    agent, names = await gateways.start(), [f"order-10{number:02}" for number in (*range(5, 13), *range(5))]
    for name in (*names, "order-2000"):
        await agent.call("pay", run=name)
    await sign_in(page, Links(agent.url).to())
    await search(page, "ORDER-10")
    assert "starts with it: 13" in await text_of(page)
    assert await page.locator("td.name").all_inner_texts() == names[::-1][:10]
    await press(page, "See all", "link")
    assert await page.locator("td.name").all_inner_texts() == names[::-1]


async def test_run_whose_charge_another_run_refunded_ends_compensated(page, demo):
    agent, shop = demo
    (refund,) = await agent.operations(tool="refund")
    await page.set_viewport_size(PHONE)
    await sign_in(page, Links(agent.url).run("order-1002", "anonymous"))
    assert (await page.locator("summary").get_by_text("Stop").bounding_box())["y"] < PHONE["height"]
    await unfold(page, "Compensate")
    await press(page, "Preview the compensation")
    await press(page, "Cancel", "link")
    await page.go_back()
    assert "Needs approval" in await text_of(page)
    await press(page, "Compensate")

    assert await page.get_by_role("status").inner_text() == "Every write has been compensated."
    sheet = await agent.act("/v1/runs/order-1002/settlement")
    assert (sheet["outcome"], shop.refunds) == ("compensated", ["1002"])
    assert [it["tool"] for it in await agent.operations(run="order-1002")] == ["charge"]
    assert (await agent.operation(refund["id"]))["duplicates"] == 0


async def test_page_says_when_it_is_paused_and_before_a_note_is_lost(page, gateways):
    agent = await gateways.start()
    operation = (await agent.call("pay")).operation
    await sign_in(page, Links(agent.url).to())
    await page.get_by_text("Updates by itself").wait_for()
    await page.get_by_text("Nothing is waiting").select_text()
    await page.get_by_text("Paused while text is selected").wait_for()

    await page.goto(Links(agent.url).operation(operation))
    await page.get_by_label("Note").fill("half a thought")
    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss())[1])
    await page.get_by_role("button", name="Sign out").click()
    assert ("will not be saved" in asked[0], await page.get_by_label("Note").input_value()) == (True, "half a thought")
