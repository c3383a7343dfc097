"""The code blocks of docs/recipes.md, run against the real frameworks with a scripted model."""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path

import httpx
import pytest

from tests.external.conftest import cached
from tests.external.programs import CHECKOUT, PEERS, listening, new_venv
from tests.support.client import until

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

PAGE = (CHECKOUT / "docs/recipes.md").read_text()
PINS = Path(__file__).with_name("frameworks.txt")
# The recipe's heading, and how often the model is called. Only Pydantic AI retries by way of the model.
FRAMEWORKS = {
    "openai_agents": ("OpenAI Agents SDK", 2),
    "pydantic_ai": ("Pydantic AI", 3),
    "langchain": ("LangChain", 2),
}
# The whole environment, so that no key, proxy or tracing setting is inherited.
ENVIRONMENT = {
    "ONCEWARD_TOKEN": "clerk-token",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}
# The shop withholds its answer, so the first call times out on any machine. The handshake must fit in this too.
TIMEOUT = 4


def code_under(heading):
    (section,) = re.findall(rf"^### {heading}\n(.*?)(?=^#+ |\Z)", PAGE, re.M | re.S)
    (code,) = re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)
    return code


@pytest.fixture(scope="session")
def python():
    def install(folder):
        new_venv(folder, "--no-deps", "--requirement", PINS)

    return cached("frameworks", f"{sys.version}\n{CHECKOUT}\n{PINS.read_text()}", install) / "bin/python"


@pytest.fixture
async def shop():
    with listening(sys.executable, PEERS / "shop.py") as url:
        async with httpx.AsyncClient(base_url=url.removesuffix("/mcp"), timeout=60, trust_env=False) as http:
            http.mcp = url
            yield http


@pytest.fixture
async def gateway(gateways, shop):
    top = """
        principals: {clerk: {token: clerk-token}}
        budgets: {run: {cost: 100}}
        prices: {house-model: {input: 1000, output: 0, cache_read: 0, cache_creation: 7000}}
    """
    return await gateways.start(url=shop.mcp, top=top)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def run_recipe(python, framework, shop, gateway, tmp_path):
    """The shop answers once `retried` holds. Gives the agent's report."""
    file = tmp_path / "agent.py"
    file.write_text(code_under("Shared lines") + code_under(FRAMEWORKS[framework][0]))

    async def run(tools_at, retried):
        constants = json.dumps({"GATEWAY": gateway.url, "SHOP": tools_at, "TIMEOUT": TIMEOUT})
        process = await asyncio.create_subprocess_exec(
            *(python, PEERS / "recipe.py", file, framework, constants),
            env=ENVIRONMENT | {"HOME": str(tmp_path)},
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
        )

        async def retried_or_exited():
            return process.returncode is not None or await retried()

        try:
            await until(retried_or_exited, 240)
            (await shop.post("/answer")).raise_for_status()
            printed, _ = await process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        assert process.returncode == 0, "the agent failed: see its captured stderr"
        return json.loads(printed.splitlines()[-1])

    return run


async def charges(shop):
    return (await shop.get("/charges")).json()


def test_page_names_the_versions_that_are_run():
    named = set(re.findall(r"`([\w-]+==[\w.]+)`", PAGE))
    assert len(named) >= len(FRAMEWORKS)
    assert named <= set(PINS.read_text().split())


async def test_retry_without_the_gateway_charges_twice(run_recipe, shop):
    async def charged_again():
        return len(await charges(shop)) > 1

    report = await run_recipe(shop.mcp, charged_again)

    assert "charge 2" in report["said"]
    assert await charges(shop) == [40, 40]


async def test_retry_through_the_gateway_charges_once(run_recipe, shop, gateway, framework):
    async def joined():
        operations = await gateway.operations()
        return operations and (len(operations) > 1 or (await gateway.operation(operations[0]["id"]))["duplicates"])

    report = await run_recipe(f"{gateway.url}/mcp/shop", joined)

    assert "charge 1" in report["said"]
    assert await charges(shop) == [40]
    assert report["model_calls"] == FRAMEWORKS[framework][1]
    (operation,) = await gateway.operations()
    seen = [operation[name] for name in ("principal", "run", "step", "state")]
    assert seen == ["clerk", "order 1042", "pay", "succeeded"]
    usage = await gateway.usage("order 1042")
    assert (usage["calls"], usage["writes"], usage["tokens"], usage["estimated"]) == (2, 1, report["tokens"], False)
    # Each model call has 300 fresh tokens and writes 100 to the cache.
    assert (usage["cost"], usage["unpriced"]) == (report["model_calls"], [])
