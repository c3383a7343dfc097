"""`onceward demo`, run as a user runs it."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from gateway.tools.demo.services import connected
from tests.support.client import Client

DEMO = (sys.executable, "-m", "gateway", "demo")


@pytest.fixture
def start(tmp_path):
    """Starts a command in the read-only folder `cwd`, with `tmp` for its temporary files."""
    (tmp_path / "cwd").mkdir(mode=0o555)
    (tmp_path / "tmp").mkdir()
    own = {"TMPDIR": str(tmp_path / "tmp"), "PYTHONPATH": str(Path(__file__).parents[2]), "COLUMNS": "100"}

    @contextlib.asynccontextmanager
    async def started(*command, **environment):
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            *command, cwd=tmp_path / "cwd", env=os.environ | own | environment, **pipes
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()

    return started


async def finish(process):
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


def steps(output):
    return [" ".join(block.split()) for block in output.split("\n\n") if block[:1].isdigit()]


def left_behind(tmp_path):
    return list(tmp_path.glob("*/*"))


@pytest.fixture
def misleading_environment():
    """Variables that point to a socket which nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        url = f"http://127.0.0.1:{bystander.getsockname()[1]}"
        names = "HTTP_PROXY http_proxy ALL_PROXY all_proxy ONCEWARD_URL OTEL_EXPORTER_OTLP_ENDPOINT".split()
        yield dict.fromkeys(names, url) | {"NO_PROXY": "", "no_proxy": "", "ONCEWARD_OPERATOR_TOKEN": "other"}
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


async def test_demo_charges_twice_directly_and_once_through_the_gateway(start, tmp_path, misleading_environment):
    async with start(*DEMO, **misleading_environment) as process:
        status, out, err = await finish(process)

    assert (status, err) == (0, "")
    direct, proxied, replay, lost, approval, budget, trace = steps(out)
    assert "timed out" in direct and direct.endswith("2 charges, $80")
    assert "timed out" in proxied and proxied.endswith("1 charge, $40")
    assert "[onceward:replayed]" in replay and replay.endswith("1 charge, $40")
    assert "[onceward:confirmed]" in lost and lost.endswith("1 charge, $40")
    assert re.search(
        r"approval_required.*\$40 paid now, refunded afterwards.*Refunded \$40.* 0 refunds.*1 after", approval
    )
    assert "[onceward:budget_exhausted]" in budget and budget.endswith("10 charges, $400")
    sent, seen = re.findall(r"\b[0-9a-f]{32}\b", trace)
    assert sent == seen
    assert len(out.splitlines()) <= 44
    assert left_behind(tmp_path) == []


@pytest.mark.external
async def test_demo_fails_when_the_gateway_lets_the_retry_through(start, tmp_path):
    (policy := tmp_path / "wrong.yaml").write_text("tools: {charge: read}")
    imports = "from gateway.cli.main import main; from gateway.tools.demo import services"
    with_a_wrong_policy = f"{imports}; services.POLICY = {str(policy)!r}; main()"
    async with start(sys.executable, "-c", with_a_wrong_policy, "demo") as process:
        status, out, err = await finish(process)

    assert status == 1
    assert steps(out)[1].endswith("2 charges, $80")
    assert err == "the demo failed: step 2 does not show what it claims\n"


async def assert_one_of_everything_is_left(directions):
    operator = Client(re.search(r"console at (\S+)/console", directions)[1])
    token = re.search(r"operator's token: (\w+)", directions)[1]

    async def get(path, **query):
        return (await operator.api("GET", f"/v1/{path}", token=token, **query)).raise_for_status().json()

    async with operator.http:
        (waiting,), operations = (await get("approvals"))["items"], (await get("operations", limit=100))["items"]
        looping = await get("runs/checkout-3005")
        refusals = [call["reason"] for call in (await get("runs/checkout-3005/calls"))["items"]]
        receipt = (await get("runs/checkout-3002/settlement"))["steps"][1]
        trials = await get("groups/trials/settlement")

    assert (waiting["state"]["status"], waiting["planned_change"]) == ("paid", {"status": "refunded"})
    assert [it["tool"] for it in operations if it["state"] == "unknown"] == ["send_receipt"]
    assert [it["run"] for it in operations if it["check"] == "contradicted"] == ["checkout-3001"]
    assert "add_note" in [it["tool"] for it in operations]
    assert (looping["status"], refusals[-2:]) == ("stopped", ["loop_detected", "run_stopped"])
    assert float(looping["usage"]["cost"]) > 0
    assert receipt["compensation"]["overdue"]
    assert sorted(it["outcome"] for it in trials["runs"]) == ["complete"] * 6 + ["incomplete"] * 2


@pytest.mark.external
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
async def test_keep_serves_until_it_is_stopped(start, tmp_path, stop):
    async with start(*DEMO, "--keep") as process:
        directions = (await process.stdout.readuntil(b"deletes its ledger.\n")).decode().partition("\nServing")[2]
        await assert_one_of_everything_is_left(directions)

        async with connected(re.search(r"http://\S+/mcp", directions)[0]) as client:
            for _ in range(2):
                await client.call_tool("charge", {"order": "mine", "dollars": 7})
            books = await client.call_tool("list_charges", {"order": "mine"})
        assert books.content[0].text == "ch_mine_1: $7"

        pasted = "\n".join(line for line in directions.splitlines() if line.startswith("   "))
        async with start("sh", "-c", pasted) as shell:
            status, listed, err = await finish(shell)
        assert (status, err) == (0, "")
        assert re.search(r"succeeded +\w+ +shop +charge +trial-4008", listed)

        process.send_signal(stop)
        assert await finish(process) == (0, "", "")
    assert left_behind(tmp_path) == []


async def test_help_does_not_load_the_server(start):
    async with start(sys.executable, "-X", "importtime", "-m", "gateway", "--help") as process:
        status, out, imports = await finish(process)

    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert status == 0 and "demo" in out and "gateway.cli.demo" in loaded
    assert not loaded & {"gateway.server", "mcp", "uvicorn", "sqlalchemy"}
