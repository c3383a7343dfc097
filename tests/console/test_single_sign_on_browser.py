"""Single sign-on in real Chromium, against the oidc-provider package."""

import os

import pytest

from tests.external.conftest import node_modules  # noqa: F401
from tests.external.programs import PEERS, listening
from tests.support.client import until

pytestmark = pytest.mark.external

TOOLS = "refund: {approval: true}"


async def sign_in(tab, address, login):
    await tab.context.clear_cookies()
    await tab.goto(address)
    await tab.get_by_role("link", name="Sign in with single sign-on").click()
    await tab.locator("[name=login]").fill(login)
    await tab.locator("[name=password]").fill("any")
    await tab.get_by_role("button", name="Sign-in").click()
    await tab.get_by_role("button", name="Continue").click()


async def test_member_of_approvers_approves_and_a_non_member_cannot(page, node_modules, gateways, upstream):  # noqa: F811
    # The provider's own pages would fetch a font.
    await page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
    agent = await gateways.start(TOOLS)
    held = await agent.call("refund", {"id": 7})
    address = f"{agent.url}/console/approvals/{held.operation}"

    with listening("node", PEERS / "oidc_provider.mjs", node_modules, f"{agent.url}/console/sso/callback") as issuer:
        client = "client_id: console, client_secret: 'a secret: with+signs'"
        sso = f"sso: {{issuer: '{issuer}', {client}, approvers: approvers}}"
        os.replace(gateways.write_config(TOOLS, top=sso), agent.file)
        await until(lambda: agent.gateway.config.sso)

        await sign_in(page, address, "bob")
        await page.get_by_text("bob@example.com is no approver").wait_for()
        await page.goto(address)
        assert "/console/sign-in" in page.url
        assert (await agent.call("refund", {"id": 7})).state == "held"

        await sign_in(page, address, "ann")
        await page.get_by_role("button", name="Approve", exact=True).click()
        await page.get_by_text("Approved by sso:ann@example.com").wait_for()

    assert ((await agent.call("refund", {"id": 7})).verdict, upstream.count("refund")) == ("executed", 1)
