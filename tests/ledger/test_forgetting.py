"""A ledger that was deleted, replaced or set back takes no write until an operator accepts it."""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest

from tests.console.visitor import signed_in
from tests.support.client import until
from tests.support.commands import onceward
from tests.support.faults import query
from tests.support.upstream import Gate

KEYS = ("a", "b", "c")
REFUSED = ["ledger_unavailable"] * len(KEYS)


@pytest.fixture
def ledger(gateways, tmp_path):
    """The file, in a folder of its own."""
    path = tmp_path / "own" / "ledger.db"
    path.parent.mkdir()
    gateways.ledger_url = f"sqlite:///{path}"
    return path


async def pay(agent, keys=KEYS):
    async def answered(key):
        answer = await agent.call("pay", {"for": key}, key=key)
        return answer.verdict if answer.receipt.get("retry") != "later" else None

    return [await until(lambda key=key: answered(key), 60) for key in keys]


async def kill(agent):
    agent.process.kill()
    await agent.process.wait()


async def stop(agent):
    agent.process.terminate()
    await agent.process.wait()


def swap(ledger, older):
    os.replace(shutil.copy(older, ledger.with_name("draft")), ledger)


HARMS = {
    "wal removed": lambda ledger, _: os.unlink(f"{ledger}-wal"),
    "shm removed": lambda ledger, _: os.unlink(f"{ledger}-shm"),
    "file deleted": lambda ledger, _: ledger.unlink(),
    "folder deleted": lambda ledger, _: shutil.rmtree(ledger.parent),
    "emptied": lambda ledger, _: os.truncate(ledger, 0),
    "swapped": swap,
    "overwritten": lambda ledger, older: shutil.copyfile(older, ledger),
}


def first_by_default(*harms):
    """Each takes several processes, so `make test` runs only the first."""
    return [harms[0], *(pytest.param(harm, marks=pytest.mark.external) for harm in harms[1:])]


async def served_twice(gateways, ledger):
    """A gateway that has made the writes, and a copy of the ledger from before them."""
    await stop(await gateways.spawn())
    older = shutil.copy(ledger, gateways.folder / "older.db")
    agent = await gateways.spawn("look: read")
    assert await pay(agent) == ["executed"] * len(KEYS)
    return agent, older


@pytest.mark.sqlite
@pytest.mark.parametrize("harm", first_by_default(*HARMS))
async def test_files_that_are_harmed_while_serving_stop_writes_across_a_restart(gateways, upstream, ledger, harm):
    agent, older = await served_twice(gateways, ledger)

    HARMS[harm](ledger, older)
    refused, read = await agent.call("pay", key="new"), await agent.call("look")
    await kill(agent)
    if harm in ("emptied", "overwritten"):
        # The WAL has been mixed into another file, which may be corrupt now.
        swap(ledger, older)
    restarted = await gateways.spawn()

    assert (refused.verdict, refused.receipt["retry"], read.text) == ("ledger_unavailable", "after_operator", "done 4")
    assert "accept the ledger" in refused.text and "`onceward " not in refused.text
    assert "restarted" in agent.log("ledger_in_doubt")[0]["advice"]
    assert (await pay(restarted, ["new"]), "executed" in await pay(restarted)) == (["ledger_unavailable"], False)
    assert upstream.count("pay") == len(KEYS)


@pytest.mark.sqlite
async def test_commits_in_a_wal_that_was_removed_while_serving_are_saved(gateways, upstream, ledger):
    agent, _ = await served_twice(gateways, ledger)
    os.unlink(f"{ledger}-wal")
    await agent.call("pay", key="new")
    await kill(agent)
    assert await pay(await gateways.spawn()) == ["replayed"] * len(KEYS)


@pytest.mark.sqlite
@pytest.mark.parametrize("harm", first_by_default("file deleted", "folder deleted", "emptied", "overwritten"))
async def test_files_that_are_harmed_between_runs_stop_writes(gateways, upstream, ledger, harm):
    agent, older = await served_twice(gateways, ledger)
    await stop(agent)

    HARMS[harm](ledger, older)

    assert (await pay(await gateways.spawn()), upstream.count("pay")) == (REFUSED, len(KEYS))


@pytest.mark.sqlite
@pytest.mark.parametrize("harm", first_by_default("wal removed", "overwritten"))
async def test_files_that_are_harmed_after_a_kill_stop_writes(gateways, upstream, ledger, harm):
    agent, older = await served_twice(gateways, ledger)
    await kill(agent)

    HARMS[harm](ledger, older)

    assert await pay(await gateways.spawn(), ["new"]) == ["ledger_unavailable"]


@pytest.mark.sqlite
async def test_deleting_the_state_folder_with_the_ledger_in_it_stops_writes(gateways, state_folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(gateways.folder / "cache"))
    gateways.ledger_url = f"sqlite:///{state_folder}/onceward.db"
    agent = await gateways.spawn()
    await pay(agent)
    await stop(agent)

    shutil.rmtree(state_folder)

    assert await pay(await gateways.spawn()) == REFUSED


def wipe(ledger_url):
    """Leaves the tables as a new ledger has them."""
    if ledger_url.startswith("postgresql"):
        query(ledger_url, "TRUNCATE settings, replicas, runs, operations CASCADE")
    else:
        for (table,) in query(ledger_url, "SELECT name FROM sqlite_master WHERE type = 'table'"):
            query(ledger_url, f"DELETE FROM {table} WHERE '{table}' <> 'alembic_version'")


async def test_one_acceptance_frees_every_replica_and_outlasts_restarts(gateways, upstream, monkeypatch, state_folder):
    # One that is stopped throughout, on a machine of its own.
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_STATE_HOME", str(gateways.folder / "elsewhere"))
        await (await gateways.start()).stop()
    first, second = await gateways.start("look: read"), await gateways.start()
    await pay(first)
    await first.gateway.ledger.flush()

    wipe(gateways.ledger_url)
    refused = [await pay(first), await pay(second), await pay(await gateways.start())]
    read, ready = await first.call("look"), await first.http.get("/readyz")
    status, resumed = [await onceward("writes", command, gateway=first) for command in ("status", "resume")]
    metrics = (await first.http.get("/metrics")).text
    inbox = await (await signed_in(first)).open("/console")
    accepted, again = [await onceward("ledger", "accept", "--note", "checked", gateway=second) for _ in range(2)]
    monkeypatch.setenv("XDG_STATE_HOME", str(gateways.folder / "elsewhere"))
    late = await gateways.start()

    assert (refused, read.text, ready.status_code) == ([REFUSED] * 3, "done 4", 200)
    assert ("set back" in status.stdout, "onceward_ledger_in_doubt 1" in metrics) == (True, True)
    assert "All writes are refused" in inbox.text
    assert (resumed.exit_code, accepted.exit_code, again.exit_code) == (1, 0, 1)
    assert [await pay(it, [f"new {n}"]) for n, it in enumerate((first, second, late))] == [["executed"]] * 3


async def test_agent_cannot_accept_the_ledger(gateways):
    agent = await gateways.start()
    assert (await agent.http.post("/v1/ledger/accept")).status_code == 401


async def test_write_in_flight_when_the_ledger_forgets_it_still_gets_its_answer(gateways, upstream):
    agent, slow = await gateways.start(), upstream.next("pay", Gate())
    call = asyncio.create_task(agent.call("pay", key="k"))
    await slow.reached.wait()

    wipe(gateways.ledger_url)
    slow.open()

    assert ((await call).texts[0], await pay(agent, ["k"])) == ("done 1", ["ledger_unavailable"])


@pytest.mark.external
async def test_kills_and_witnesses_that_a_power_cut_spoilt_raise_no_alarm(gateways, upstream, state_folder):
    for round in range(3):
        replicas = await asyncio.gather(gateways.spawn(), gateways.spawn())
        assert await pay(replicas[0], [f"first {round}"]) == ["executed"]
        calls = [asyncio.create_task(replicas[n % 2].call("other", key=f"{round} {n}")) for n in range(40)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*map(kill, replicas), *calls, return_exceptions=True)
        next(state_folder.glob("witnesses/*/*")).write_bytes(b"\0" * 300)


async def test_gateway_with_no_state_folder_serves(gateways, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    assert await pay(await gateways.start()) == ["executed"] * len(KEYS)


@pytest.mark.sqlite
async def test_other_programs_that_checkpoint_or_vacuum_the_file_raise_no_alarm(gateways, ledger):
    agent = await gateways.spawn()
    for number, sql in enumerate(["PRAGMA wal_checkpoint(TRUNCATE)", "VACUUM", "PRAGMA wal_checkpoint(FULL)"]):
        subprocess.run(
            [sys.executable, "-c", f"import sqlite3; sqlite3.connect('{ledger}').execute('{sql}')"], check=True
        )
        assert await pay(agent, [str(number)]) == ["executed"]


@pytest.mark.postgres
async def test_dropped_tables_stop_writes_before_and_after_they_are_made_again(gateways, upstream):
    agent = await gateways.start()
    await pay(agent)
    ((schema,),) = query(gateways.ledger_url, "SELECT current_schema()")

    await agent.stop()
    query(gateways.ledger_url, f"DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}")
    restarted = await gateways.spawn()
    after_restart = await pay(restarted)
    await onceward("ledger", "accept", gateway=restarted)
    query(gateways.ledger_url, f"DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}")
    while_gone = await restarted.call("pay")
    await onceward("ledger", "migrate", "--ledger", gateways.ledger_url)

    assert (after_restart, "tables are gone" in while_gone.text, await pay(restarted)) == (REFUSED, True, REFUSED)


@pytest.mark.postgres
async def test_vacuum_full_raises_no_alarm(gateways):
    await (await gateways.start()).stop()
    query(gateways.ledger_url, "VACUUM (FULL, FREEZE) settings")
    assert await pay(await gateways.start()) == ["executed"] * len(KEYS)


@pytest.fixture
def servers(gateways):
    """A primary with a streaming standby."""
    from bench.postgres import PostgresServer

    with PostgresServer(fsync=False) as primary, PostgresServer(fsync=False, standby_of=primary) as standby:
        gateways.ledger_url = primary.url("postgres")
        yield primary, standby


async def catch_up(primary, standby):
    ((position,),) = query(primary.url("postgres"), "SELECT pg_current_wal_lsn()::text")
    await until(lambda: query(standby.url("postgres"), f"SELECT pg_last_wal_replay_lsn() >= '{position}'")[0][0])


async def cut_replication(primary, standby):
    await catch_up(primary, standby)
    query(standby.url("postgres"), "ALTER SYSTEM SET primary_conninfo = ''")
    query(standby.url("postgres"), "SELECT pg_reload_conf()")
    await until(lambda: not query(primary.url("postgres"), "SELECT 1 FROM pg_stat_replication"))


async def fail_over(primary, standby):
    await asyncio.to_thread(primary.stop)
    await asyncio.to_thread(standby.take_over, primary.port)


@pytest.mark.postgres
async def test_failover_to_a_lagging_standby_stops_writes_on_every_replica(gateways, upstream, servers):
    writer, other = await gateways.spawn(), await gateways.spawn()
    await cut_replication(*servers)
    await pay(writer)

    await fail_over(*servers)

    assert (await pay(other), await pay(writer), upstream.count("pay")) == (REFUSED, REFUSED, len(KEYS))


@pytest.mark.postgres
async def test_failover_stops_writes_when_the_only_gateway_that_knew_of_the_loss_has_gone(
    gateways, upstream, servers, state_folder
):
    writer = await gateways.spawn()
    await cut_replication(*servers)
    await pay(writer)
    await kill(writer)
    shutil.rmtree(state_folder, ignore_errors=True)

    await fail_over(*servers)
    successor = await gateways.start()
    waiting = await successor.call("pay", {"for": "a"}, key="a")
    gateways.clock.skip("31s")

    assert (waiting.verdict, waiting.receipt["retry"], await pay(successor)) == ("ledger_unavailable", "later", REFUSED)


@pytest.mark.postgres
async def test_failover_to_a_synchronous_standby_needs_no_operator(gateways, upstream, servers):
    query(gateways.ledger_url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
    query(gateways.ledger_url, "SELECT pg_reload_conf()")
    await until(lambda: query(gateways.ledger_url, "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))
    writer, other = await gateways.spawn(), await gateways.spawn()
    await pay(writer)

    await fail_over(*servers)

    assert (await pay(other), await pay(other, ["new"])) == (["replayed"] * len(KEYS), ["executed"])
