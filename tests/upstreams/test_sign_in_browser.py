"""Two people sign in through real Chromium, and their tokens expire while two gateway processes write for them."""

import asyncio
import contextlib
import itertools
import os
import pty
import sys

import pytest
from httpx2 import AsyncClient
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.console.browser import page  # noqa: F401
from tests.support.client import until
from tests.support.gateways import TWO_AGENTS
from tests.support.hosted import Hosted, new_browser
from tests.upstreams.test_sign_in import VERIFIED, charge

pytestmark = pytest.mark.external

USERS = ("Ann", "Bob")


async def start_login(file, *options, stdin=asyncio.subprocess.DEVNULL, browser="true"):
    """The process, and the URL that it prints."""
    command = (sys.executable, "-m", "gateway", "login", "shop", "-c", file, *options)
    environment = os.environ | {"BROWSER": browser}
    process = await asyncio.create_subprocess_exec(
        *command, env=environment, stdin=stdin, stdout=asyncio.subprocess.PIPE
    )
    async for line in process.stdout:
        if line.startswith(b"http"):
            return process, line.decode().strip()
    pytest.fail("it printed no URL")


async def allow_as(page, user):  # noqa: F811
    await page.get_by_label("User").fill(user)
    await page.get_by_role("button", name="Allow").click()
    await page.get_by_text("You can close this tab").wait_for()


async def test_tokens_expire_in_the_middle_of_two_runs_and_each_write_is_sent_once(gateways, page, tmp_path):  # noqa: F811
    async with Hosted().serving() as hosted:
        file = gateways.write_config(VERIFIED, url=hosted.url, top=TWO_AGENTS)
        (browser := tmp_path / "browser").write_text(
            f'#!/bin/sh\necho "$1" > {tmp_path}/u && mv {tmp_path}/u {tmp_path}/url'
        )
        browser.chmod(0o700)
        process, _ = await start_login(file, "--principal", "ann", browser=str(browser))
        await until((tmp_path / "url").exists)
        await page.goto((tmp_path / "url").read_text().strip())
        await allow_as(page, "Ann")
        assert await process.wait() == 0

        replicas = [await gateways.spawn(arguments=("-c", str(file)), folder=tmp_path) for _ in range(2)]
        await page.goto((await charge(replicas[0], 0, token="bob-token")).receipt["url"])
        await page.get_by_label("The token with which bob").fill("bob-token")
        await page.get_by_role("button", name="Go on").click()
        await page.get_by_role("link", name="Go on to").click()
        await allow_as(page, "Bob")

        async with contextlib.AsyncExitStack() as stack:
            callers = []
            for user, (replica, mode) in itertools.product(USERS, zip(replicas, ("legacy", "auto"), strict=True)):
                headers = {"authorization": f"Bearer {user.lower()}-token"}
                http = await stack.enter_async_context(AsyncClient(headers=headers, trust_env=False, timeout=60))
                transport = streamable_http_client(f"{replica.url}/mcp?run=r", http_client=http)
                callers.append((user, await stack.enter_async_context(Client(transport, mode=mode))))
            made, orders = {}, itertools.count()

            async def write(user, client):
                made[order := next(orders)] = user
                result = await client.call_tool("charge", {"order": order})
                assert result.content[0].text == f"charge {order} for {user}"

            for turn in range(4):
                hosted.issuer.expire() if turn else None
                await asyncio.gather(*(write(*caller) for caller in callers))

    assert sorted(call["order"] for call in hosted.sent("charge")) == list(range(16))
    assert {(order, user) for _, user, order in hosted.books} == set(made.items())
    assert (sorted(hosted.issuer.refreshed), hosted.issuer.reused) == (sorted(USERS * 3), [])


async def test_address_pasted_from_a_browser_elsewhere_ends_the_sign_in(gateways):
    keyboard, terminal = pty.openpty()
    async with Hosted().serving() as hosted, new_browser() as browser:
        file = gateways.write_config(VERIFIED, url=hosted.url)
        process, url = await start_login(file, stdin=terminal)
        ended = await browser.post((await browser.get(url)).url, data={"user": "una"}, follow_redirects=False)
        os.write(keyboard, f"not that\n{ended.headers['location']}\n".encode())

        assert await process.wait() == 0
        assert (await charge(await gateways.start(file=file), 1)).verdict == "executed"
    os.close(keyboard)
    os.close(terminal)
