"""Pydantic AI shows its model only a result's structure, where it has any."""

import asyncio
import sys

import httpx
import pytest

from tests.external.agent_processes import ENVIRONMENT
from tests.external.programs import PEERS, listening, run
from tests.external.test_frameworks import python  # noqa: F401

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


@pytest.mark.parametrize(("tool", "result"), [("charge", "charge 1"), ("charge_then_fail", "mail server is down")])
async def test_model_is_told_that_its_repeat_was_not_sent(gateways, python, tool, result):  # noqa: F811
    environment = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
    with listening(sys.executable, PEERS / "shop.py") as url:
        httpx.post(url.replace("/mcp", "/answer"), trust_env=False)
        gateway = await gateways.start(f"{tool}: once", url=url)
        agent = [python, PEERS / "repeating_agent.py", f"{gateway.url}/mcp", tool]
        shown = await asyncio.to_thread(run, "env", "-i", *environment, *agent)

    assert result in shown
    assert "[onceward:replayed]" in shown
