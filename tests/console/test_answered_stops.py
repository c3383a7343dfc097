"""The inbox does not go through the stops of compensated runs for ever."""

import pytest

from gateway.background import retention
from gateway.db.keyring import Keyring
from gateway.db.sql import Transaction
from gateway.ledger import inbox, runs, stops
from gateway.times import DAY
from tests.support.faults import connect


async def stop(gateways, agent, names, *, compensated):
    def put(tx):
        for name in names:
            for cause in (runs.BY_OPERATOR, runs.COMPENSATION)[: 1 + compensated]:
                stops.halt(tx, name, cause, "operator", None)

    await agent.gateway.ledger.write(put)
    gateways.clock.skip("2d")


def waiting(tx):
    return inbox.counts(tx)[inbox.ItemKind.STOPPED], [
        it.subject for it in inbox.oldest(tx, [inbox.ItemKind.STOPPED], {}, 9)
    ]


async def test_stop_that_waits_is_not_passed_however_old_it_is(gateways):
    agent = await gateways.start()
    for name in "abcd":
        await stop(gateways, agent, [name], compensated=name in "ac")
        await retention.prune_all(agent.gateway.ledger, DAY)

    assert await agent.gateway.ledger.read(waiting) == (2, ["b", "d"])


@pytest.mark.sqlite
async def test_answered_stops_cost_nothing_once_they_are_passed(gateways):
    agent = await gateways.start()
    await stop(gateways, agent, [f"run_{number}" for number in range(300)], compensated=True)
    await stop(gateways, agent, ["waits"], compensated=False)

    def steps():
        taken = []
        with connect(gateways.ledger_url) as connection:
            connection.execute("SELECT 1 FROM stops LIMIT 1")
            connection.set_progress_handler(lambda: taken.append(1), 1)
            tx = Transaction(connection.cursor(), agent.gateway.ledger.database.dialect, gateways.clock(), Keyring())
            assert waiting(tx) == (1, ["waits"])
        return len(taken)

    before = steps()
    await retention.prune_all(agent.gateway.ledger, DAY)
    assert steps() < before / 5
