"""A real FastMCP server's refusals of bad arguments, and its handlers' errors that look like them."""

import httpx
import mcp
import pytest

from tests.external.conftest import fastmcp_python
from tests.external.programs import PEERS, listening

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

STEP = {"onceward/run": "r", "onceward/step": "pay"}


@pytest.fixture(scope="module", params=["3.4.16", "4.2.12"])
def url(request):
    python = fastmcp_python(request.param)
    with listening("env", "FASTMCP_CHECK_FOR_UPDATES=off", python, PEERS / "fastmcp_shop.py") as url:
        yield url


async def calls(gateways, url, *tries):
    """The state after each try under one step, and the charges that they made."""
    gateway = await gateways.start(url=url)
    async with mcp.Client(f"{gateway.url}/mcp") as client:
        results = [await client.call_tool("charge", arguments, meta=STEP) for arguments in tries]
    charges = httpx.post(url.replace("/mcp", "/take"), trust_env=False).json()
    return [result.meta["onceward/receipt"]["state"] for result in results], charges


@pytest.mark.parametrize(
    "bad",
    [
        {},
        {"amount": "forty"},
        {"amount": 1.5},
        {"amount": None},
        {"amount": 40, "memo": 7},
        {"amount": 40, "due": "tomorrow"},
        {"amount": 40, "colour": "red"},
    ],
    ids=str,
)
async def test_corrected_arguments_are_sent_under_the_same_step(gateways, url, bad):
    assert await calls(gateways, url, bad, {"amount": 40}) == (["not_applied", "succeeded"], [40])


@pytest.mark.parametrize("amount", [40, "40"], ids=["valid", "coerced"])
async def test_handler_that_commits_and_throws_a_validation_error_runs_once(gateways, url, amount):
    assert await calls(gateways, url, *[{"amount": amount, "memo": "long"}] * 3) == (["errored"] * 3, [40])
