import pytest

from gateway.background import webhooks
from tests.support.client import until
from tests.support.faults import query
from tests.support.receiver import Receiver
from tests.support.upstream import lose_reply


@pytest.fixture
async def receiver(monkeypatch):
    monkeypatch.setattr(webhooks, "POLL_SECONDS", 0.02)
    async with Receiver().serving() as serving:
        yield serving


async def test_each_thing_that_needs_a_person_is_told_once_and_signed(gateways, upstream, receiver, ledger_url):
    top = receiver.config() + "budgets: {run: {writes: 1}}"
    agent, _ = [await gateways.start("drop: deny", top=top) for _ in range(2)]
    upstream.next("pay", lose_reply)

    lost = await agent.call("pay", {"card": "a secret"}, run="r")
    await agent.resolve(lost.operation, "applied")
    for tool in ["mail", "drop"] * 4:
        await agent.call(tool, run="r")
    await agent.act("/v1/runs/r/stop", note="enough")
    await agent.act("/v1/writes/stop")
    await until(lambda: not query(ledger_url, "SELECT id FROM notices"))

    told = [(notice["type"], notice["data"].get("state") or notice["data"].get("cause")) for notice in receiver.taken]
    assert sorted(told, key=str) == [
        ("operation.settled", "succeeded"),
        ("operation.unknown", "unknown"),
        ("run.loop", None),
        ("run.stopped", "budget"),
        ("run.stopped", "operator"),
        ("writes.stopped", None),
    ]
    assert (await receiver.until("operation.unknown"))["operation"] == lost.operation
    assert "a secret" not in str(receiver.taken)


async def test_failed_delivery_is_tried_again_under_the_same_id_after_a_restart(gateways, receiver, caplog, ledger_url):
    receiver.failures, top = 1, receiver.config("events: run.stopped")
    before = await gateways.start(top=top)
    await before.call("pay", run="r")
    await before.act("/v1/writes/stop")
    await before.act("/v1/runs/r/stop")
    await until(lambda: "webhook_not_delivered" in caplog.text)
    await before.stop()

    gateways.clock.skip("1m")
    await gateways.start(top=top)

    assert (await receiver.until("run.stopped"))["run"] == "r"
    assert receiver.tried == [receiver.tried[0]] * 2
    assert receiver.url not in str([getattr(record, "fields", "") for record in caplog.records])
