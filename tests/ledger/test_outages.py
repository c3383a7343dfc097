"""With the database down, locked or full, nothing is sent and nothing is lost."""

import asyncio
import os
import resource
import sys

import pytest

from gateway.core.identity import RunContext
from gateway.ledger import matching, outcomes
from gateway.pipeline import claim
from tests.support.client import until
from tests.support.faults import locked, lose_acknowledgement, query
from tests.support.upstream import Gate


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("gateway.db.ledger.TIMEOUT_SECONDS", 1.5)
    monkeypatch.setattr("gateway.pipeline.send._SAVE_SECONDS", 0.2)


async def executed(agent, tool, **naming):
    """Retries as a caller that is told `later` would."""

    async def attempt():
        answer = await agent.call(tool, **naming)
        return answer if answer.receipt.get("retry") != "later" else None

    return await until(attempt)


async def test_locked_ledger_refuses_writes_and_budgeted_reads_but_not_free_reads(gateways, upstream, impatient):
    agent = await gateways.start("look: read")
    budgeted = await gateways.start("look: read", top="budgets: {run: {calls: 9}}")

    async with locked(gateways.ledger_url):
        write, limited, free, ready, alive = await asyncio.gather(
            agent.call("pay"),
            budgeted.call("look"),
            agent.call("look"),
            agent.http.get("/readyz"),
            agent.http.get("/healthz"),
        )

    assert [(answer.verdict, answer.receipt["retry"]) for answer in (write, limited)] == [
        ("ledger_unavailable", "later")
    ] * 2
    assert (free.text, ready.status_code, alive.status_code, len(upstream.seen)) == ("done 1", 503, 200, 1)
    assert ((await executed(agent, "pay")).verdict, upstream.count("pay")) == ("executed", 1)


async def test_outcome_that_could_not_be_saved_is_kept_and_heard_only_once_it_is(gateways, upstream, impatient):
    agent = await gateways.start()
    slow = upstream.next("pay", Gate())
    call = asyncio.create_task(agent.call("pay"))
    await slow.reached.wait()

    async with locked(gateways.ledger_url):
        slow.open()
        during = await call
    after = await executed(agent, "pay")

    assert (during.verdict, after.texts, after.state, upstream.count("pay")) == (
        "in_progress",
        ["done 1"],
        "succeeded",
        1,
    )


async def test_cancellation_during_an_outage_still_leaves_the_answer_for_the_retry(gateways, upstream, impatient):
    agent = await gateways.start()
    slow = upstream.next("pay", Gate())
    call = asyncio.create_task(agent.call("pay", run="old", session="s", request_id=5))
    await slow.reached.wait()

    async with locked(gateways.ledger_url):
        await agent.http.get("/readyz")
        cancellation = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 5}}
        await agent.post(cancellation, {"mcp-session-id": "s"})
    slow.open()
    await call

    assert ((await executed(agent, "pay", run="new")).verdict, upstream.count("pay")) == ("replayed", 1)


async def test_records_of_reads_do_not_pile_up_ahead_of_a_write(gateways):
    agent = await gateways.start()

    for number in range(5000):
        agent.gateway.call_recorder.add(RunContext("anonymous", f"r{number % 100}"), call=True, traffic=1)
    queued = len(agent.gateway.ledger._writer._queue)

    async def recorded():
        runs = (await agent.api("GET", "/v1/runs")).json()["items"]
        return [run["usage"]["calls"] for run in runs] == [50] * 100

    assert queued < 40
    await until(recorded)


async def test_claim_whose_acknowledgement_was_lost_is_not_sent_and_does_not_block_the_retry(
    gateways, upstream, monkeypatch
):
    agent = await gateways.start()
    watched, lost = lose_acknowledgement(agent.gateway, claim.claim)
    monkeypatch.setattr(claim, "claim", watched)

    first = await agent.call("pay", run="r", key="k")
    sent_by_first = len(upstream.seen)
    retry = await executed(agent, "pay", run="r", key="k")

    assert (lost, first.verdict, sent_by_first, retry.verdict) == (["lost"], "ledger_unavailable", 0, "executed")
    assert [operation["state"] for operation in await agent.operations()] == ["succeeded", "not_applied"]
    assert (await agent.usage("r"))["writes"] == 1


async def test_outcome_whose_acknowledgement_was_lost_is_recorded_once(gateways, upstream, monkeypatch):
    agent = await gateways.start()
    watched, lost = lose_acknowledgement(agent.gateway, outcomes.finish)
    monkeypatch.setattr(outcomes, "finish", watched)

    answer = await agent.call("pay")

    assert (lost, answer.state, upstream.count("pay")) == (["lost"], "succeeded", 1)
    assert [event["kind"] for event in (await agent.operation(answer.operation))["events"]] == ["sent", "succeeded"]


@pytest.mark.sqlite
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process's files")
async def test_full_disk_refuses_writes_until_there_is_room(gateways, upstream):
    agent = await gateways.spawn()
    await agent.call("pay", key="before")
    unlimited = resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (8192, unlimited[1]))

    full = await agent.call("pay", key="during")
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, unlimited)
    answers = [await executed(agent, "pay", key=key) for key in ("before", "during")]

    assert [answer.verdict for answer in (full, *answers)] == ["ledger_unavailable", "replayed", "executed"]
    assert upstream.count("pay") == 2


@pytest.mark.sqlite
async def test_deleted_ledger_is_an_outage_and_not_a_fresh_start(gateways, upstream, tmp_path):
    agent = await gateways.start()
    os.unlink(tmp_path / "ledger.db")
    assert ((await agent.call("pay")).verdict, upstream.seen) == ("ledger_unavailable", [])


@pytest.mark.postgres
async def test_database_that_crashes_mid_write_loses_nothing(gateways, upstream, postgres, impatient):
    agent = await gateways.start("look: read")
    slow = upstream.next("pay", Gate())
    call = asyncio.create_task(agent.call("pay"))
    await slow.reached.wait()

    await asyncio.to_thread(postgres.stop)
    try:
        slow.open()
        during = [await call, await agent.call("other"), await agent.call("look")]
    finally:
        await asyncio.to_thread(postgres.start)

    assert [answer.verdict for answer in during] == ["in_progress", "ledger_unavailable", None]
    assert ((await executed(agent, "pay")).texts, upstream.count("pay"), upstream.count("other")) == (["done 1"], 1, 0)


@pytest.mark.postgres
async def test_reading_connections_that_are_cut_log_no_error_and_come_back(gateways, caplog):
    agent = await gateways.start()
    cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'onceward'"

    for number in range(15):
        reads = [asyncio.ensure_future(agent.gateway.ledger.read(matching.unresolved_tools)) for _ in range(60)]
        await asyncio.to_thread(query, gateways.ledger_url, cut)
        for read in reads[number::3]:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)

    assert await agent.gateway.ledger.read(matching.unresolved_tools) == set()
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []
