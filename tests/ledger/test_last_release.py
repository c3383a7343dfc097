"""A real replica of the last release is still running when this one migrates their ledger. It comes from git."""

import asyncio
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from tests.external.programs import run
from tests.support.client import until
from tests.support.gateways import ENVIRONMENT
from tests.support.upstream import Gate

pytestmark = pytest.mark.external

LAST_RELEASE = "03c7604"
RULES = "look: read\npay: once"
ACME = {"x-tenant": "acme"}


@pytest.fixture(scope="module")
def last_release(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("release"), ["git", "archive", LAST_RELEASE]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    # That release needs this, and today's does not.
    run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "aiosqlite==0.22.1")
    return folder


@pytest.fixture
async def old(gateways, last_release):
    arguments = ("-c", str(gateways.write_config(RULES)))
    return await gateways.spawn(arguments=arguments, environment=ENVIRONMENT | {"PYTHONPATH": str(last_release)})


async def timed_out(seen):
    seen.commit()
    return seen.tool_error("504 Gateway Timeout")


async def test_old_replica_sends_no_write_once_the_ledger_is_migrated(gateways, upstream, old):
    new = await gateways.start(RULES)
    upstream.next("pay", timed_out)
    await new.call("pay", {"n": 1}, run="first")
    await new.call("pay", {"n": 2}, run="first", headers=ACME)
    await new.call("pay", {"n": 3}, key="k")

    answers = [
        await old.call("pay", {"n": 1}, run="restarted"),
        await old.call("pay", {"n": 2}, run="first", headers=ACME),
        await old.call("pay", {"n": 3}, key="k"),
        await old.call("pay", {"n": 4}),
    ]

    assert upstream.effects == [("pay", {"n": n}) for n in (1, 2, 3)]
    assert {answer.verdict for answer in answers} == {"ledger_unavailable", "replayed"}
    assert answers[-1].receipt["retry"] == "later"
    assert (await old.call("look")).text.startswith("done")
    assert (await old.http.get("/readyz")).status_code == 200
    assert (await new.call("pay", {"n": 4})).verdict == "executed"


async def test_write_in_flight_on_the_old_replica_ends_there_and_is_replayed_by_the_new(gateways, upstream, old):
    slow = upstream.always("pay", Gate())
    first = asyncio.create_task(old.call("pay", key="k"))
    await old.until_state("sent")
    new = await gateways.start(RULES)
    await old.call("pay", {"refused": True})

    retry = asyncio.create_task(new.call("pay", key="k"))
    await new.until_joined()
    slow.open()

    assert [(await it).verdict for it in (first, retry)] == ["executed", "replayed"]
    assert upstream.count("pay") == 1


async def test_upgrade_under_load_leaves_each_effect_once(gateways, upstream, old):
    replicas, asked = [old], itertools.count()

    async def agent():
        """Goes on for a while after the upgrade, and tries the other replica until it has its result."""
        after_upgrade = 0
        while (after_upgrade := after_upgrade + len(replicas) - 1) < 5:
            call = {"arguments": {"n": (n := next(asked))}, "run": f"run {n}", "headers": ACME}
            if (await old.call("pay", **call)).verdict != "executed":
                await until(lambda: len(replicas) == 2)
                assert (await replicas[1].call("pay", **call)).verdict == "executed"

    async with asyncio.TaskGroup() as agents:
        for _ in range(8):
            agents.create_task(agent())
        await until(lambda: upstream.count("pay") > 20)
        replicas.append(await gateways.spawn(RULES))

    assert sorted(arguments["n"] for _, arguments in upstream.effects) == list(range(next(asked)))
