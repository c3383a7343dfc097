"""An installed package works with nothing of the checkout beside it."""

import asyncio
import re
import sys
from pathlib import Path

import pytest

from tests.external.programs import CHECKOUT, new_venv, run

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


def wheel(folder, project=""):
    """Built by way of a source distribution, as a release is."""
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT / project)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder, project=""):
    """This installs the last commit, not the working tree."""
    return f"git+{CHECKOUT.as_uri()}" + (project and f"#subdirectory={project}")


@pytest.mark.parametrize("source", [wheel, git_url])
def test_demo_runs_from_a_fresh_install(tmp_path, source):
    programs = new_venv(tmp_path / "venv", "--constraint", CHECKOUT / "requirements.txt", source(tmp_path / "dist"))
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()

    where = "from gateway.shipped import folder; print(folder('policies'))"
    policies = Path(run(programs / "python", "-c", where, cwd=elsewhere).strip())
    assert policies.is_relative_to(programs.parent)
    assert (policies / "examples/shop.yaml").is_file()

    printed = run(programs / "onceward", "demo", cwd=elsewhere)
    directly, through_the_gateway, *_ = re.findall(r"shop's books +(\d+) charge", printed)
    assert (directly, through_the_gateway) == ("2", "1"), printed
    assert "Traceback" not in printed


USES_THE_CLIENT = """
import asyncio, importlib.resources, importlib.util, sys
from onceward_client import Onceward, Usage

assert (importlib.resources.files("onceward_client") / "py.typed").is_file()
assert not any(map(importlib.util.find_spec, ["gateway", "mcp", "pydantic", "sqlalchemy", "aiohttp"]))
run = Onceward(sys.argv[1]).run("installed")
asyncio.run(run.report_usage(Usage(input_tokens=7)))
print(asyncio.run(run.certify()).payload["run"])
"""


@pytest.mark.parametrize("source", [wheel, git_url])
async def test_client_works_from_a_fresh_install_without_the_gateways_dependencies(tmp_path, source, gateways):
    programs = new_venv(tmp_path / "venv", source(tmp_path / "dist", "clients/python"))
    gateway = await gateways.start()

    printed = await asyncio.to_thread(run, programs / "python", "-c", USES_THE_CLIENT, gateway.url, cwd=programs)

    assert (printed, (await gateway.usage("installed"))["tokens"]) == ("installed\n", 7)
