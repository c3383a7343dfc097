"""The console in real Chromium."""

import base64
import json

import pytest
from aiohttp import web

from bench.upstream import listening
from gateway.links import Links
from tests.console import scenery
from tests.console.browser import DESKTOP, PHONE, sign_in
from tests.console.scenery import MARKUP, REFUND
from tests.external.conftest import node_modules  # noqa: F401
from tests.support.trip import declare, statuses
from tests.support.upstream import lose_reply

pytestmark = pytest.mark.external

FAULTS = """async (options) => (await axe.run({...options, resultTypes: ["violations"]})).violations
    .map((fault) => `${fault.id}: ${fault.nodes.map((node) => node.target).slice(0, 3)}`)"""


@pytest.fixture
async def agent(gateways, upstream):
    return await scenery.open_gateway(gateways, upstream)


async def tab_to(page, text):
    focused = "(document.activeElement.labels?.[0] ?? document.activeElement).innerText"
    for _ in range(60):
        await page.keyboard.press("Tab")
        if (await page.evaluate(focused)).startswith(text):
            assert await page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
            return
    pytest.fail(f"the Tab key does not reach {text}")


async def enter(page, text=None):
    if text:
        await tab_to(page, text)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def note(page, text):
    await tab_to(page, "Note")
    await page.keyboard.type(text)


async def test_by_keyboard_alone_a_refund_is_approved_an_unknown_resolved_and_a_run_compensated(page, agent, upstream):
    links = Links(agent.url)
    await sign_in(page, links.to(), "bot-token")
    assert "agent's token cannot sign in" in await page.get_by_role("alert").inner_text()
    await sign_in(page, links.to())
    await page.get_by_text("Connect a client").wait_for()

    assert (await agent.call("refund", REFUND, run="r", reason="It broke")).verdict == "approval_required"
    upstream.next("pay", lose_reply)
    lost = await agent.call("pay", run="payout")
    await page.get_by_role("link", name="pay", exact=True).wait_for()
    assert (await page.title()).startswith("(2) Inbox")
    await enter(page, "refund")
    await note(page, "saw the photo")
    await enter(page, "Approve")
    await page.get_by_text("Approved by operator").wait_for()
    assert [(await agent.call("refund", REFUND, run="r")).verdict for _ in range(2)] == ["executed", "replayed"]
    assert upstream.count("refund") == 1

    await enter(page, "Inbox")
    await enter(page, "pay")
    await note(page, "it is on the statement")
    await enter(page, "Resolve: it happened")
    assert (await agent.operation(lost.operation))["state"] == "succeeded"
    assert ((await agent.call("pay", run="payout")).verdict, upstream.count("pay")) == ("replayed", 1)

    await declare(agent, {"goal": "Two rooms"}, "trip", principal="anonymous")
    for room in (1, 2):
        await agent.call("book", {"room": room}, run="trip")
    await enter(page, "Runs")
    await enter(page, "trip")
    await tab_to(page, "Compensate")
    await page.keyboard.press("Enter")
    await enter(page, "Preview the compensation")
    assert (await page.locator("td pre").all_inner_texts(), upstream.count("cancel")) == (['{"id":4}', '{"id":3}'], 0)
    await enter(page, "Compensate")
    await page.get_by_text("Every write has been compensated").wait_for()
    assert upstream.effects[4:] == [("cancel", {"id": 4}), ("cancel", {"id": 3})]
    assert await statuses(agent, "trip") == ["compensated"] * 2

    await tab_to(page, "Download certificate")
    async with page.expect_download() as started:
        await page.keyboard.press("Enter")
    envelope = json.loads((await (await started.value).path()).read_text())
    assert json.loads(base64.b64decode(envelope["payload"]))["outcome"] == "compensated"


async def test_form_on_another_origin_fails_even_with_the_right_fields(page, agent, upstream):
    held = (await agent.call("refund", REFUND)).operation
    await sign_in(page, address := Links(agent.url).approval(held))
    fields = "".join(await page.locator("main [type=hidden]").evaluate_all("all => all.map((it) => it.outerHTML)"))

    async def copied_form(_):
        form = f'<form method="post" action="{address}">{fields}<button name="action" value="approve">Go</button>'
        return web.Response(text=form, content_type="text/html")

    site = web.Application()
    site.router.add_get("/", copied_form)
    # Another port is the same site, so the cookie goes along.
    async with listening(site) as origin:
        await page.goto(origin)
        await page.locator("button").focus()
        await enter(page)
    assert "came from another site" in await page.locator("main").inner_text()
    assert ((await agent.call("refund", REFUND)).verdict, upstream.effects) == ("approval_required", [])


@pytest.mark.timeout(300)
async def test_every_page_keeps_markup_as_text_fits_a_phone_and_passes_axe(
    page,
    agent,
    upstream,
    gateways,
    node_modules,  # noqa: F811
):
    links, faults = Links(agent.url), {}
    await page.add_init_script(path=node_modules / "axe-core/axe.min.js")

    async def inspect(name):
        await page.evaluate("document.querySelectorAll('details').forEach((it) => (it.open = true))")
        found = await page.evaluate(FAULTS, {})
        await page.emulate_media(color_scheme="dark")
        await page.set_viewport_size(PHONE)
        found += await page.evaluate(FAULTS, {"runOnly": ["color-contrast", "scrollable-region-focusable"]})
        too_wide = "[...document.querySelectorAll('html, .card')].some((it) => it.scrollWidth > it.clientWidth + 1)"
        found += ["too wide for a phone"] if await page.evaluate(too_wide) else []
        found += ["markup ran"] if await page.evaluate("!!window.injected || document.title == 'owned'") else []
        faults.update({name: found} if found else {})
        await page.emulate_media(color_scheme="light")
        await page.set_viewport_size(DESKTOP)

    await page.goto(links.to())
    await inspect("sign-in")
    await sign_in(page, links.to())
    await inspect("empty inbox")
    made = await scenery.fill(agent, upstream, gateways.clock)
    for name, address in scenery.pages_of(links, made).items():
        assert (name, (await page.goto(address)).status) == (name, 200)
        await inspect(name)
    await page.goto(links.run(MARKUP, "anonymous"))
    assert (await page.locator("h1").inner_text()).startswith(MARKUP[:-2] + "⟨U+202E⟩⟨U+3164⟩")
    await page.get_by_text("Compensate", exact=True).click()
    await enter(page, "Preview the compensation")
    await inspect("preview")
    assert faults == {}
