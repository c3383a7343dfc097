"""Before 3.51.3, SQLite can corrupt a file if one connection writes just as another begins a checkpoint."""

import asyncio
import contextlib
import os
import sqlite3

import pytest

from tests.support.commands import onceward
from tests.support.faults import query

pytestmark = pytest.mark.sqlite

LARGE = "x" * (1 << 20)


async def test_no_other_connection_can_write_while_the_ledger_is_checkpointed(gateways, tmp_path, monkeypatch):
    connect, could_write = sqlite3.connect, []

    def try_to_write(sql):
        if "wal_checkpoint" in sql:
            with contextlib.closing(connect(tmp_path / "ledger.db", timeout=0)) as other:
                could_write.append(False)
                with contextlib.suppress(sqlite3.OperationalError):
                    other.execute("BEGIN IMMEDIATE")
                    could_write[-1] = True

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(try_to_write)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    agent = await gateways.start()
    at_start = len(could_write)
    for number in range(20):
        await agent.call("pay", {"n": number, "text": LARGE})

    with contextlib.closing(agent.gateway.ledger.database.connect()) as connection:
        assert connection.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
    assert (len(could_write) > at_start, any(could_write)) == (True, False)


@pytest.mark.external
async def test_gateways_and_commands_on_one_file_keep_it_whole_and_its_wal_short(gateways, upstream, tmp_path):
    replicas, verdicts, longest = await asyncio.gather(*(gateways.spawn() for _ in range(3))), set(), 0

    for batch in range(30):
        calls = [replicas[n % 3].call("pay", {"n": n, "of": batch, "text": LARGE}) for n in range(6)]
        pruning = onceward("ledger", "prune", "--retention", "1ms", "--ledger", gateways.ledger_url)
        *answers, _ = await asyncio.gather(*calls, pruning)
        verdicts |= {answer.verdict for answer in answers}
        longest = max(longest, os.stat(tmp_path / "ledger.db-wal").st_size)

    assert (verdicts, query(gateways.ledger_url, "PRAGMA integrity_check")) == ({"executed"}, [("ok",)])
    assert longest < 100 << 20
