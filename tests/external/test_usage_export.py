"""Pydantic AI's own instrumentation, exporting to the gateway by the standard variables."""

import asyncio
import json
import subprocess
import sys
import sysconfig
from decimal import Decimal

import httpx
import pytest

from tests.external.programs import PEERS, listening
from tests.external.test_frameworks import python  # noqa: F401

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

# The script's usage at Anthropic's list prices: fresh input, cache reads, cache creation and output.
EACH_CALL = (3000 * 3 + 6000 * Decimal("0.30") + 1000 * Decimal("3.75") + 500 * 15) / 1_000_000


@pytest.fixture
async def shop():
    with listening(sys.executable, PEERS / "shop.py") as url:
        async with httpx.AsyncClient(base_url=url.removesuffix("/mcp"), timeout=60, trust_env=False) as http:
            http.mcp = url
            yield http


async def test_exported_usage_is_priced_and_stops_the_next_call(python, shop, gateways, tmp_path):  # noqa: F811
    top = "principals: {clerk: {token: clerk-token}}\nbudgets: {run: {cost: 0.05}}"
    gateway = await gateways.start(url=shop.mcp, top=top)
    (await shop.post("/answer")).raise_for_status()
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": gateway.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20clerk-token",
        "FASTMCP_CHECK_FOR_UPDATES": "off",
        "HOME": str(tmp_path),
    }
    command = [python, PEERS / "exporting_agent.py", gateway.url, "order 1042", sysconfig.get_path("purelib")]

    printed = await asyncio.to_thread(subprocess.check_output, command, env=environment, cwd=tmp_path, timeout=240)

    # Two model calls fit in the budget and the third passes it. A fourth reads the refusal.
    report = json.loads(printed.splitlines()[-1])
    assert ["[onceward:budget_exhausted]" in text for text in report["heard"]] == [False, False, True]
    assert len((await shop.get("/charges")).json()) == 2
    usage = await gateway.usage("order 1042")
    assert (usage["tokens"], report["tokens"], usage["estimated"]) == (42_000, 42_000, False)
    (run,) = json.loads((await gateway.api("GET", "/v1/costs", by="run")).text, parse_float=Decimal)["items"]
    assert (run["run"], run["model_calls"], run["cost"], run["unpriced"]) == ("order 1042", 4, 4 * EACH_CALL, [])
