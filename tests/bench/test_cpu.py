"""The benchmark runs, and its checks can fail."""

import contextlib
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import psycopg
import pytest

from bench import isolation, proxies, rivals
from bench import upstream as counting
from bench.checks import Invalid
from bench.cpu import delay, lineup, report, scenarios
from bench.cpu.chart import chart
from bench.cpu.measure import Cell, Sample, measure
from bench.cpu.rows import FEW, GOALS, Row, Setup, pick
from bench.cpu.scenarios import READ, WRITE
from bench.postgres import PostgresServer


@pytest.mark.external
async def test_every_kind_of_call_passes_its_checks_and_is_reported(tmp_path):
    rows = pick(alone=True)
    async with counting.serving() as server, contextlib.AsyncExitStack() as stack:
        started = await lineup.start(stack, (row.setup for row in rows), server, tmp_path)
        samples = {row: [await measure(Cell(started[row.setup], row.scenario, 2), 8, 60)] for row in rows}

    assert {sample.calls for (sample,) in samples.values()} == {8}
    assert "| Onceward, HTTP | replay | 32 |" in report.table(samples)


@pytest.mark.external
def test_supergateway_is_measured_where_there_is_only_loopback(pytestconfig):
    command = [sys.executable, "-m", "bench.cpu", "--only", "supergateway.* at 1$", "--rounds", "1", "--calls", "8"]
    printed = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert "| supergateway | read, in a session | 1 |" in printed


async def test_supergateway_is_not_started_beside_a_network(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation.socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    # Should the guard ever go, there is still nothing to start.
    monkeypatch.setattr(rivals, "installed_supergateway", lambda: str(tmp_path / "missing"))

    with pytest.raises(Invalid, match="every interface"):
        async with rivals.supergateway(tmp_path):
            pass


@pytest.mark.external
async def test_relay_counts_statements_sent_together_as_one_round_trip():
    with PostgresServer(fsync=False) as server:
        async with delay.relaying(server.port) as relay:
            url = relay.url("postgres")
            async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
                before = await relay.counts()
                await connection.execute("BEGIN; SELECT repeat('COMMIT', 100000); COMMIT")
                await connection.execute("SELECT 1")

                assert await relay.counts() - before == {delay.STATEMENTS: 4, delay.COMMITS: 1, delay.ROUND_TRIPS: 2}


def test_picked_row_brings_its_peer_at_the_same_connections():
    assert [str(row) for row in pick(re.compile("HTTP: durable write at 1$"))] == [
        "Onceward, HTTP: durable write at 1",
        "FastMCP, tuned: read at 1",
        "No proxy: read at 1",
    ]


def test_chart_names_the_fastest_peer_that_speaks_mcp():
    cpu = {Setup.NGINX: 1, Setup.HTTP: 2, Setup.SUPERGATEWAY: 4, Setup.FASTMCP_TUNED: 20}
    drawn = chart({Row(setup, READ, FEW): [Sample(100, 1, seconds)] for setup, seconds in cpu.items()})

    assert len(ElementTree.fromstring(drawn).findall(".//{*}circle")) == len(cpu)
    assert "supergateway, the fastest peer" in drawn


async def test_write_that_is_not_probed_gives_no_figure_for_a_probe():
    async with counting.serving() as server:
        with pytest.raises(Invalid, match="no probe asked about"):
            await measure(Cell(replace(proxies.direct(server), probes=Counter), WRITE, 1), 5, 60)


async def test_calls_that_miss_the_upstream_give_no_figure():
    async with counting.serving() as server, counting.serving() as other:
        with pytest.raises(Invalid, match="never reached the upstream"):
            await measure(Cell(replace(proxies.direct(server), url=other.url), WRITE, 1), 5, 60)


@pytest.mark.external
@pytest.mark.parametrize("named", [True, False])
async def test_a_read_does_not_pass_as_a_durable_write(tmp_path, named):
    with pytest.raises(Invalid, match="writes in the ledger"):
        async with (
            counting.serving() as server,
            proxies.onceward(server, tmp_path, rules={WRITE.tool: "read"}) as proxy,
        ):
            await measure(Cell(proxy, replace(WRITE, named=named), 1), 5, 60)


@pytest.mark.parametrize(("text", "replayed"), [("[onceward:overloaded]", False), ("a", True)])
def test_a_refusal_is_not_an_answer_and_a_second_send_is_no_replay(text, replayed):
    body = b'{"id": "a", "result": {"content": [{"type": "text", "text": "%s"}]}}' % text.encode()
    with pytest.raises(Invalid):
        scenarios.check_answer(READ, "a", 200, body, replayed=replayed)


@pytest.mark.parametrize(
    ("seconds", "cpu_seconds", "missed"),
    [(4.9, 3.2, [False, False]), (4.9, 3.4, [True, False]), (5.1, 3.2, [False, True])],
)
def test_write_on_postgres_must_take_a_third_of_the_cpu_at_twice_the_rate(seconds, cpu_seconds, missed):
    (goal,) = (it for it in GOALS if it.row.setup is Setup.POSTGRES)
    samples = {goal.row: [Sample(100, seconds, cpu_seconds)], goal.peer: [Sample(100, 10, 10)]}

    assert [target.missed for target in report.targets(samples)] == missed
