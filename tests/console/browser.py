"""Real Chromium, and a proxy to put in front of the console."""

import contextlib
import shutil

import httpx2
import pytest
from aiohttp import web

from bench.upstream import listening
from tests.support.client import OPERATOR_TOKEN

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}


@pytest.fixture
async def page():
    from playwright.async_api import async_playwright

    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.fail("this test needs chromium, which was not found", pytrace=False)
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        page = await (await browser.new_context(viewport=DESKTOP)).new_page()
        page.set_default_timeout(60_000)
        faults = []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        await browser.close()
    assert faults == []


async def sign_in(page, address, token=OPERATOR_TOKEN):
    await page.goto(address)
    await page.locator("[name=token]:focus").wait_for()
    await page.keyboard.insert_text(token)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def press(page, name, role="button"):
    async with page.expect_navigation():
        await page.get_by_role(role, name=name, exact=True).click()


async def unfold(page, name):
    await page.locator("summary").get_by_text(name, exact=True).click()


async def confirm(page, name):
    await unfold(page, name)
    await page.get_by_role("checkbox").check()
    await press(page, "Confirm")


async def text_of(page):
    return " ".join((await page.locator("main").inner_text()).split())


@contextlib.asynccontextmanager
async def behind_a_proxy(gateways):
    """A gateway under a path of another origin, and its `public_url`. The proxy sends its own Host, as nginx does."""

    async def relay(request):
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        url = agent.url + request.raw_path.removeprefix("/gateway")
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=None) as http:
            answer = await http.request(request.method, url, headers=headers, content=await request.read())
        return web.Response(status=answer.status_code, headers=answer.headers.multi_items(), body=answer.content)

    site = web.Application()
    site.router.add_route("*", "/gateway/{rest:.*}", relay)
    async with listening(site) as origin:
        agent = await gateways.start(top=f"public_url: {origin}/gateway")
        yield agent, f"{origin}/gateway"
