"""Pruning, encryption and backup."""

import json
import stat
import subprocess

import pytest

from gateway.background.retention import prune_all
from gateway.server import CannotStart
from gateway.times import DAY
from tests.support.client import until
from tests.support.commands import onceward
from tests.support.faults import query
from tests.support.upstream import Gate, lose_reply

OLD_KEY, NEW_KEY = "o" * 32, "n" * 32


def keyed(*keys):
    return {"ONCEWARD_LEDGER_KEY": ",".join(keys)}


async def test_pruning_in_the_background_leaves_tombstones_that_still_stop_a_retry(gateways, upstream):
    agent = await gateways.start("refund: {key: order}", top="retention: 1s")
    upstream.next("lost", lose_reply)
    calls = [("pay", {"key": "k"}), ("mail", {"step": "s"}), ("refund", {}), ("book", {}), ("lost", {})]
    for tool, naming in calls:
        await agent.call(tool, {"order": 1}, run="r", **naming)

    await until(lambda: len(query(gateways.ledger_url, "SELECT kind FROM payloads")) == 1)
    retries = [await agent.call(tool, {"order": 1}, run="r", **naming) for tool, naming in calls]

    assert [retry.verdict for retry in retries] == ["result_expired"] * 4 + ["outcome_unknown"]
    assert ((await agent.call("pay", {"order": 2}, key="k")).verdict, len(upstream.effects)) == ("key_conflict", 5)


async def test_prune_command_spares_a_missed_answer_and_what_is_within_retention(gateways, upstream):
    agent = await gateways.start("slow: {answer_within: 1ms}")
    gate = upstream.next("slow", Gate())
    await agent.call("slow")
    gate.open()
    await agent.until_state("succeeded")
    await agent.call("pay")
    await agent.gateway.ledger.flush()
    command = ("ledger", "prune", "--ledger", gateways.ledger_url, "--json")

    pruned = [json.loads((await onceward(*command, *more)).stdout)["pruned"] for more in ((), ("--retention", "1ms"))]

    assert (pruned, (await agent.call("slow")).texts) == ([0, 1], ["done 1"])


async def test_encrypted_ledger_holds_no_argument_or_result_and_keys_can_be_rotated(gateways, upstream):
    old = await gateways.start(environment=keyed(OLD_KEY))
    await old.call("pay", {"card": "4242-4242"}, key="old")
    both = await gateways.start(environment=keyed(NEW_KEY, OLD_KEY))
    await both.call("pay", {"card": "4242-4242"}, key="new")
    new = await gateways.start(environment=keyed(NEW_KEY))

    answers = [
        await gateway.call("pay", {"card": "4242-4242"}, key=key) for gateway in (both, new) for key in ("old", "new")
    ]

    stored = b"".join(data for (data,) in query(gateways.ledger_url, "SELECT data FROM payloads"))
    assert (len(stored) > 100, b"4242-4242" in stored, b"done" in stored) == (True, False, False)
    assert [answer.verdict for answer in answers] == ["replayed", "replayed", "result_expired", "replayed"]
    assert upstream.count("pay") == 2


async def test_pruned_answer_that_was_missed_still_stops_a_new_run_within_its_window(gateways, upstream):
    agent = await gateways.start("slow: {answer_within: 1ms, window: 90d}")
    gate = upstream.next("slow", Gate())
    await agent.call("slow", run="old")
    gate.open()
    await agent.until_state("succeeded")
    gateways.clock.skip("31d")

    await prune_all(agent.gateway.ledger, 30 * DAY)

    assert ((await agent.call("slow", run="new")).verdict, upstream.count("slow")) == ("result_expired", 1)


@pytest.mark.parametrize("environment", [{}, keyed(OLD_KEY), keyed("x" * 32)])
async def test_encrypted_ledger_is_not_opened_without_its_latest_key(gateways, environment):
    await gateways.start(environment=keyed(OLD_KEY))
    await gateways.start(environment=keyed(NEW_KEY, OLD_KEY))
    with pytest.raises(CannotStart, match="ONCEWARD_LEDGER_KEY lacks its key"):
        await gateways.start(environment=environment)


async def test_backup_made_while_serving_replays_what_came_before_it_and_takes_new_writes_once_accepted(
    gateways, upstream, tmp_path, request
):
    on_postgres = gateways.ledger_url.startswith("postgresql")
    if on_postgres:
        gateways.ledger_url = request.getfixturevalue("postgres").new_database()
    agent, backup = await gateways.start(), tmp_path / "backup"
    if on_postgres:
        query(gateways.ledger_url, "CREATE TABLE customers (name text)")
    await agent.call("pay", key="before")
    await agent.gateway.ledger.flush()
    command = ("ledger", "backup", backup, "--ledger", gateways.ledger_url)

    statuses = [(await onceward(*command)).exit_code for _ in range(2)]
    await agent.call("pay", key="after")
    gateways.ledger_url = request.getfixturevalue("postgres").new_database() if on_postgres else f"sqlite:///{backup}"
    if on_postgres:
        subprocess.run(["pg_restore", f"--dbname={gateways.ledger_url}", backup], check=True)
        assert query(gateways.ledger_url, "SELECT to_regclass('customers')") == [(None,)]
    restored = await gateways.start()

    assert (statuses, stat.S_IMODE(backup.stat().st_mode)) == ([0, 2], 0o600)
    before, after = [await restored.call("pay", key=key) for key in ("before", "after")]
    assert (before.verdict, after.verdict, "was restored" in after.text) == ("replayed", "ledger_unavailable", True)
    assert (await onceward("ledger", "accept", gateway=restored)).exit_code == 0
    assert (await restored.call("pay", key="new")).verdict == "executed"
