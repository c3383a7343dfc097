"""How much pruning takes at once, and what it leaves of runs."""

from gateway.background import retention
from gateway.background.retention import prune_all
from gateway.db.sql import Transaction
from gateway.times import DAY
from tests.support.faults import query


def count(gateways, rows):
    return query(gateways.ledger_url, f"SELECT count(*) FROM {rows}")[0][0]


async def test_no_transaction_drops_more_than_its_share_and_all_goes_in_the_end(gateways, monkeypatch):
    agent = await gateways.start()
    for number in range(7):
        await agent.call("pay", key="k", run="r", turn=f"t{number}")
    await agent.calls("r")
    for number in range(5):
        query(gateways.ledger_url, f"INSERT INTO read_tasks VALUES ('t', 'p{number}', 0)")
        query(gateways.ledger_url, f"INSERT INTO meters VALUES ('m', {number}, '', '1')")
        query(gateways.ledger_url, f"INSERT INTO notices VALUES ('n{number}', 'gone', 0, 'loop', '{{}}', 0, 0)")
    tables, dropped, run = ("events", "read_tasks", "meters", "notices", "run_marks"), {}, Transaction.run

    def watched(tx, statement, /, **parameters):
        rows, words = (
            run(tx, statement, **parameters),
            statement.bind(agent.gateway.ledger.database.dialect, parameters)[0],
        )
        if words.startswith("DELETE") and (table := words.split()[2]) in tables:
            dropped[tx, table] = dropped.get((tx, table), 0) + rows
        return rows

    monkeypatch.setattr(retention, "MOST_ROWS", 2)
    monkeypatch.setattr(Transaction, "run", watched)
    gateways.clock.skip("31d")

    assert await prune_all(agent.gateway.ledger, 30 * DAY) == 1
    assert ({table for _, table in dropped}, max(dropped.values())) == (set(tables), 2)
    assert [count(gateways, table) for table in tables] == [0] * 5
    assert (await agent.call("pay", key="k", run="r")).verdict == "result_expired"


async def test_only_a_run_that_has_been_idle_for_the_retention_forgets_its_turns(gateways, monkeypatch):
    monkeypatch.setattr(retention, "MOST_RUNS", 1)
    agent = await gateways.start("look: read")

    async def turns(*runs):
        for run in runs:
            await agent.call("look", run=run, turn="t")
        return [(await agent.usage(run))["turns"] for run in runs]

    await turns("busy", "idle")
    gateways.clock.skip("31d")
    await turns("busy", "young")
    await prune_all(agent.gateway.ledger, 30 * DAY)

    assert await turns("busy", "idle", "young") == [1, 2, 1]


async def test_usage_is_kept_only_for_its_id_or_its_price_and_then_for_good(gateways):
    agent = await gateways.start(top="prices: {house: {input: 3, output: 15}}")
    for more in ({"id": "a"}, {}, {"model": "unheard-of"}):
        await agent.act("/v1/runs/r/usage", **{"model": "house", "input_tokens": 10} | more)
    gateways.clock.skip("31d")
    await prune_all(agent.gateway.ledger, 30 * DAY)
    again = await agent.act("/v1/runs/r/usage", id="a", model="house", input_tokens=10)

    assert (again["usage"]["tokens"], count(gateways, "usages")) == (30, 2)
