"""Group commit."""

import asyncio
import contextlib
import threading

import pytest
from msgspec.structs import replace
from sqlalchemy import select

from gateway.core.identity import RunContext
from gateway.db import shared_values
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger, database_at
from gateway.db.migrate import migrate
from gateway.db.sql import Statement, inserting
from gateway.db.tables import gateways
from gateway.ledger import runs, stops
from gateway.ledger.runs import Spent
from tests.support.faults import query


@pytest.fixture
async def ledger(ledger_url):
    database = database_at(ledger_url)
    migrate(database)
    async with contextlib.aclosing(Ledger(database)) as opened:
        yield opened


async def test_group_is_one_transaction_whose_members_meet_and_survive_a_bad_one(ledger, ledger_url, monkeypatch):
    busy, may_go, begin = threading.Event(), threading.Event(), ledger.database.begin
    monkeypatch.setattr(ledger.database, "begin", lambda *given: (busy.set(), may_go.wait(), begin(*given))[-1])

    def good(tx):
        return tx, shared_values.shared_secret(tx, "good")

    def bad(tx):
        shared_values.shared_secret(tx, "bad")
        raise KeyError

    blocker = ledger.write_with_retry(lambda tx: None)
    await asyncio.to_thread(busy.wait)
    group = [ledger.write_with_retry(work) for work in (good, bad, good)]
    may_go.set()
    first, failure, last, _ = await asyncio.gather(*group, blocker, return_exceptions=True)

    assert (first == last, type(failure)) == (True, KeyError)
    assert query(ledger_url, "SELECT name FROM settings") == [("good",)]


@pytest.mark.sqlite
def test_sqlite_is_in_wal_mode_with_full_sync(ledger_url):
    database = database_at(ledger_url)
    migrate(database)
    with contextlib.closing(database.connect()) as connection:
        assert [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")] == [
            "wal",
            2,
        ]


@pytest.mark.sqlite
async def test_change_that_joins_a_transaction_late_is_dated_no_earlier_than_it_was_asked_for(ledger, monkeypatch):
    begun, may_go, begin, now = threading.Event(), threading.Event(), ledger.database.begin, [1]
    monkeypatch.setattr(ledger.database, "clock", lambda: now[0])
    monkeypatch.setattr(ledger.database, "begin", lambda *given: (begin(*given), begun.set(), may_go.wait())[0])
    monkeypatch.setattr("gateway.db.writer._LOOP_SECONDS", 60)

    first = ledger.write_with_retry(lambda tx: tx)
    await asyncio.to_thread(begun.wait)
    now[0] = 2
    late = ledger.write_with_retry(lambda tx: (tx, tx.now))
    may_go.set()

    assert await late == (await first, 2)


async def test_inserted_row_is_seen_at_once_and_one_that_is_refused_fails_only_its_own_change(ledger, ledger_url):
    add, names = inserting(gateways.settings), Statement(select(gateways.settings.c.name).order_by("name"))

    def inserted(name):
        return ledger.write_with_retry(lambda tx: tx.run(add, name=name, value=""))

    changes = [inserted("a"), ledger.write_with_retry(lambda tx: tx.rows(names)), inserted("a"), inserted("b")]
    first, seen, twice, last = await asyncio.gather(*changes, return_exceptions=True)

    assert (first, seen, type(twice), last) == (1, [("a",)], LedgerUnavailable, 1)
    assert query(ledger_url, "SELECT name FROM settings ORDER BY name") == [("a",), ("b",)]


async def test_run_and_its_stops_are_read_afresh_after_a_change_in_the_same_transaction(ledger):
    def changing(tx):
        run_context, found = RunContext("ann", "r"), []
        runs.enter(tx, run_context)
        stale = runs.enter(tx, run_context)
        found.append(runs.stop_on_reads(tx, stale))
        stops.stop_run(tx, stale, "bob", None)
        runs.save_flags(tx, replace(stale, fenced=True))
        runs.add(tx, stale, Spent(calls=1), run_context.allowance)
        runs.add(tx, runs.enter(tx, run_context), Spent(calls=1), run_context.allowance)
        run = runs.enter(tx, run_context)
        return [*found, runs.stop_on_reads(tx, run).actor, run.fenced, run.spent.calls, run == runs.get(tx, run.id)]

    assert await ledger.write(changing, brief=True) == [None, "bob", True, 2, True]
