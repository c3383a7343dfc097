"""A step of the wall clock frees no write, ends no window, and stretches no forwarded key."""

import os
import time
from datetime import datetime

import pytest

from tests.support.client import until
from tests.support.commands import onceward
from tests.support.faults import query
from tests.support.gateways import ENVIRONMENT
from tests.support.shop import VERIFY, open_shop, rules, until_it
from tests.support.upstream import lose_reply, lose_request

HOUR = 3600
KEYED = "charge: {forward_key: {header: Idempotency-Key, within: 1h}}"
# Loaded by each gateway process before anything else.
_CLOCKS = """
import pathlib, time

def ahead(name):
    return int(pathlib.Path(__file__).with_name(name).readlink().name) * 10**9

real_wall, real_uptime, real_read = time.time_ns, time.clock_gettime_ns, pathlib.Path.read_text
time.time_ns = lambda: real_wall() + ahead("wall")
time.time = lambda: time.time_ns() / 1e9
time.clock_gettime_ns = lambda clock: real_uptime(clock) + ahead("uptime")
pathlib.Path.read_text = lambda path, *rest, **named: (
    str(ahead("boot")) if path.name == "boot_id" else real_read(path, *rest, **named)
)
"""
_POSTGRES_CLOCK = """
    CREATE TABLE IF NOT EXISTS public.{schema}_ahead AS SELECT 0 AS seconds;
    CREATE FUNCTION {schema}.clock_timestamp() RETURNS timestamptz LANGUAGE sql
        RETURN pg_catalog.clock_timestamp() + (SELECT seconds FROM public.{schema}_ahead) * interval '1s'
"""


class Machine:
    """Runs gateway processes whose clocks, and whose database's clock, a test can move."""

    def __init__(self, gateways):
        self._gateways, self._schema, self._ahead = gateways, None, {"wall": 0, "uptime": 0, "boot": 0}
        self._folder = gateways.folder / "clocks"
        self._folder.mkdir()
        (self._folder / "sitecustomize.py").write_text(_CLOCKS)
        if gateways.ledger_url.startswith("postgresql"):
            ((self._schema,),) = query(gateways.ledger_url, "SELECT current_schema()")
            query(gateways.ledger_url, _POSTGRES_CLOCK.format(schema=self._schema))
            gateways.ledger_url += ",pg_catalog"
        self._move(wall=0, uptime=0, boot=0)

    def _move(self, **changes):
        for name, seconds in changes.items():
            self._ahead[name] += seconds
            (self._folder / "draft").symlink_to(str(self._ahead[name]))
            (self._folder / "draft").replace(self._folder / name)
        if self._schema:
            query(self._gateways.ledger_url, f"UPDATE public.{self._schema}_ahead SET seconds = {self._ahead['wall']}")

    def step(self, seconds):
        self._move(wall=seconds)

    def stay_off(self, seconds):
        """With no gateway running, this much time really passes."""
        self._move(wall=seconds, uptime=seconds)

    def reboot(self):
        self._move(boot=1)

    async def serve(self, tools=""):
        path = os.pathsep.join(filter(None, [str(self._folder), os.environ.get("PYTHONPATH")]))
        arguments = ["-c", str(self._gateways.write_config(tools))]
        return await self._gateways.spawn(arguments=arguments, environment=ENVIRONMENT | {"PYTHONPATH": path})


@pytest.fixture
def machine(gateways):
    return Machine(gateways)


async def stop(agent):
    agent.process.kill()
    await agent.process.wait()


async def state_after_a_probe(agent, operation):
    await agent.act(f"/v1/operations/{operation}/check")
    return (await agent.operation(operation))["state"]


@pytest.mark.external
async def test_step_forward_frees_no_write_and_ends_no_window_on_any_replica(machine, upstream):
    open_shop(upstream)
    tools = f"{rules(VERIFY)}\npay: {{window: 10m}}"
    first, second = await machine.serve(tools), await machine.serve(tools)
    upstream.next("refund", lose_request)
    lost, _ = await first.call("refund", {"id": 7}), await first.call("pay")

    machine.step(HOUR)
    states = [await state_after_a_probe(agent, lost.operation) for agent in (first, second)]
    repeats = [(await agent.call("pay")).verdict for agent in (first, second)]

    assert (states, repeats) == (["unknown"] * 2, ["replayed"] * 2)
    assert [round(line["seconds"]) for agent in (first, second) for line in agent.log("clock_stepped")] == [HOUR]


async def test_clock_anchors_of_old_boots_do_not_pile_up(gateways, lay_out):
    lay_out(gateways.ledger_url)
    anchors = ", ".join(f"('clock/anchor/old{boot}', '[{boot},0,0,0]')" for boot in range(150))
    query(gateways.ledger_url, f"INSERT INTO settings VALUES {anchors}")

    await gateways.spawn()

    kept = query(gateways.ledger_url, "SELECT name FROM settings WHERE name LIKE 'clock/anchor/old%'")
    assert set(kept) == {(f"clock/anchor/old{boot}",) for boot in range(50, 150)}


@pytest.mark.external
@pytest.mark.parametrize("rebooted", [False, True])
async def test_step_forward_between_runs_frees_no_write(machine, upstream, rebooted):
    open_shop(upstream)
    agent = await machine.serve(rules(VERIFY))
    upstream.next("refund", lose_request)
    lost = await agent.call("refund", {"id": 7})
    await stop(agent)

    machine.step(HOUR)
    if rebooted:
        machine.reboot()

    assert await state_after_a_probe(await machine.serve(rules(VERIFY)), lost.operation) == "unknown"


@pytest.mark.external
async def test_time_that_really_passed_counts_though_the_clock_was_set_back(machine, upstream):
    open_shop(upstream)
    tools = f"{rules(VERIFY)}\n{KEYED}"
    agent = await machine.serve(tools)
    upstream.next("charge", lose_reply), upstream.next("refund", lose_request)
    _, lost = await agent.call("charge", run="one"), await agent.call("refund", {"id": 7}, run="other")
    await stop(agent)

    machine.stay_off(2 * HOUR)
    machine.step(-2 * HOUR)
    agent = await machine.serve(tools)

    assert ((await agent.call("charge", run="one")).verdict, upstream.count("charge")) == ("outcome_unknown", 1)
    await until_it(agent, lost.operation, state="not_applied")


@pytest.mark.external
async def test_forwarded_key_is_not_trusted_after_a_reboot_with_the_clock_behind(machine, upstream):
    agent = await machine.serve(KEYED)
    upstream.next("charge", lose_reply)
    await agent.call("charge")
    await stop(agent)

    machine.reboot()
    machine.step(-600)

    assert ((await (await machine.serve(KEYED)).call("charge")).verdict, upstream.count("charge")) == (
        "outcome_unknown",
        1,
    )


@pytest.mark.external
@pytest.mark.parametrize(("step", "verdict"), [(60, "executed"), (2 * HOUR, "outcome_unknown")])
async def test_step_forward_counts_against_a_forwarded_key_since_it_may_be_a_pause(machine, upstream, step, verdict):
    agent = await machine.serve(KEYED)
    upstream.next("charge", lose_reply)
    await agent.call("charge")
    machine.step(step)
    assert (await agent.call("charge")).verdict == verdict


@pytest.mark.external
async def test_probe_is_told_what_the_wall_clock_showed_when_the_write_was_sent(machine, upstream):
    agent = await machine.serve(
        "look: read\npay: {verify: {tool: look, args: {since: operation.sent_at}, applied: 'true'}}"
    )
    machine.step(-HOUR)
    await agent.call("pay")
    (probe, *_) = await until(lambda: upstream.requests("look"))
    assert abs(datetime.fromisoformat(probe.arguments["since"]).timestamp() - (time.time() - HOUR)) < HOUR / 2


@pytest.mark.external
async def test_ledger_that_began_on_a_slow_clock_catches_up_only_on_command(machine, gateways):
    machine.step(-2 * HOUR)
    agent = await machine.serve()
    machine.step(2 * HOUR)
    await agent.call("pay", key="before")
    command = ("ledger", "realign", "--ledger", gateways.ledger_url)

    while_serving = await onceward(*command)
    agent.process.terminate()
    await agent.process.wait()
    stopped = await onceward(*command)
    agent = await machine.serve()
    await agent.call("pay", key="after")

    ages = [time.time() - datetime.fromisoformat(it["created_at"]).timestamp() for it in await agent.operations()]
    assert (while_serving.exit_code, stopped.exit_code, [round(age / HOUR) for age in ages]) == (1, 0, [0, 2])
