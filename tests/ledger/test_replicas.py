"""Several gateways on one ledger."""

import asyncio
import os
import signal
from collections import Counter

import pytest

from gateway.ledger import replicas
from gateway.pipeline import claim as pipeline_claim
from gateway.times import SECOND
from tests.support.client import until
from tests.support.faults import query
from tests.support.upstream import Gate


async def test_thirty_identical_calls_over_three_replicas_that_started_together(gateways, upstream):
    replicas = await asyncio.gather(*(gateways.spawn(upstream="default: once") for _ in range(3)))

    answers = await asyncio.gather(*(replicas[n % 3].call("pay", {"amount": 5}) for n in range(30)))

    assert upstream.count("pay") == 1
    assert Counter((answer.verdict, answer.texts[0]) for answer in answers) == {
        ("executed", "done 1"): 1,
        ("replayed", "done 1"): 29,
    }
    assert len(query(gateways.ledger_url, "SELECT * FROM alembic_version")) == 1
    assert all(replica.log("ledger")[0]["deduplicates_with"] for replica in replicas)


@pytest.mark.parametrize(("rule", "naming"), [("once", {"key": "k"}), ("once", {"step": "s"}), ("{key: order}", {})])
async def test_racing_rewordings_on_two_replicas_are_one_effect(gateways, upstream, rule, naming):
    replicas = [await gateways.start(f"pay: {rule}") for _ in range(2)]
    await asyncio.gather(*(replicas[n % 2].call("pay", {"order": 1, "words": n}, run="r", **naming) for n in range(20)))
    assert upstream.count("pay") == 1


async def test_wanted_repeats_that_alternate_between_replicas_all_go_through(gateways, upstream):
    replicas = [await gateways.start("click: repeatable") for _ in range(2)]
    assert [(await replicas[n % 2].call("click")).verdict for n in range(10)] == ["executed"] * 10


@pytest.mark.parametrize(("resolved", "state"), [(None, "succeeded"), ("not_applied", "not_applied")])
async def test_paused_replica_loses_its_lease_and_cannot_overwrite_a_later_decision(
    gateways, upstream, resolved, state
):
    paused, other = await gateways.spawn(), await gateways.start()
    slow = upstream.next("pay", Gate())
    call = asyncio.create_task(paused.call("pay"))
    await slow.reached.wait()
    await pause_between_transactions(paused, other)
    slow.open()

    assert replicas.LEASE <= 9 * SECOND
    gateways.clock.skip("9s")
    operation = (await other.until_state("unknown"))["id"]
    if resolved:
        await other.resolve(operation, resolved)
    paused.process.send_signal(signal.SIGCONT)
    await call

    assert ((await other.operation(operation))["state"], upstream.count("pay")) == (state, 1)


async def pause_between_transactions(paused, other):
    """A process that is stopped while it holds SQLite's lock is an outage, which is another test."""
    while True:
        paused.process.send_signal(signal.SIGSTOP)
        if (await other.http.get("/readyz")).status_code == 200:
            return
        paused.process.send_signal(signal.SIGCONT)
        await paused.http.get("/readyz")


async def test_replica_whose_lease_ran_out_after_its_claim_does_not_send(gateways, upstream, monkeypatch):
    agent = await gateways.start()
    replica, claim = agent.gateway.replica, pipeline_claim.claim
    monotonic = replica._monotonic

    def claim_and_then_sleep_for_a_minute(tx, request):
        replica._monotonic = lambda: monotonic() + 60
        return claim(tx, request)

    monkeypatch.setattr(pipeline_claim, "claim", claim_and_then_sleep_for_a_minute)

    first, retry = await agent.call("pay"), await agent.call("pay")

    assert (first.verdict, first.state, retry.verdict, len(upstream.seen)) == (
        "ledger_unavailable",
        "not_applied",
        "executed",
        1,
    )


async def test_answer_that_a_replica_taken_for_dead_may_have_delivered_is_replayed_with_a_note(gateways, upstream):
    agent = await gateways.start("click: repeatable")
    replica, slow = agent.gateway.replica, upstream.next("click", Gate())
    call, term = asyncio.create_task(agent.call("click")), await replica.term()
    await slow.reached.wait()

    await agent.gateway.ledger.write(lambda tx: (replicas.end_lease(tx, replica.id), replicas.recover(tx)))
    await replica.renew()
    slow.open()
    await call

    assert ("nothing new was sent" in (await agent.call("click")).text, replica.holds(term)) == (True, False)


@pytest.mark.external
async def test_workers_share_the_ledger_are_replaced_and_stop_together(gateways, upstream):
    agent = await gateways.spawn(arguments=["-c", str(gateways.write_config("pay: once")), "--workers", "2"])
    await until(lambda: len(agent.log("serving")) == 2)
    os.kill(agent.log("serving")[0]["pid"], signal.SIGKILL)
    await until(lambda: len(agent.log("serving")) == 3)

    answers = await asyncio.gather(*(agent.call("pay") for _ in range(20)))
    agent.process.terminate()

    assert ({answer.texts[0] for answer in answers}, await agent.process.wait(), len(agent.log("stopping"))) == (
        {"done 1"},
        0,
        2,
    )


async def test_sigterm_turns_readiness_off_and_finishes_the_write_in_flight(gateways, upstream):
    agent, witness = await gateways.spawn(top="stop_grace: 60s"), await gateways.start()
    slow = upstream.always("pay", Gate())
    waiting, abandoned = (asyncio.create_task(agent.call("pay", {"n": n})) for n in (1, 2))
    await until(lambda: len(upstream.seen) == 2)
    abandoned.cancel()

    agent.process.terminate()
    await until(lambda: agent.log("stopping"))
    ready, late = await agent.http.get("/readyz"), await agent.call("pay", {"n": 3})
    slow.open()

    assert (ready.status_code, late.verdict, (await waiting).state, await agent.process.wait()) == (
        503,
        "overloaded",
        "succeeded",
        0,
    )
    assert [operation["state"] for operation in await witness.operations()] == ["succeeded"] * 2


async def test_write_that_outlasts_the_grace_period_is_unknown_at_once(gateways, upstream):
    agent, witness = await gateways.start(), await gateways.start()
    slow = upstream.next("pay", Gate())
    call = asyncio.create_task(agent.call("pay"))
    await slow.reached.wait()

    await agent.stop()

    assert ((await call).verdict, (await witness.call("pay")).verdict) == ("in_progress", "outcome_unknown")
