"""A change that fails as in an outage leaves a SQLite ledger free for other replicas."""

import pytest

from gateway.db.database import LedgerUnavailable


@pytest.mark.sqlite
async def test_failed_change_does_not_keep_the_file_locked(gateways):
    agent, kept = await gateways.start(), []

    def fail(tx):
        kept.append(tx.cursor.execute("SELECT name FROM settings"))
        kept[0].connection.execute("SELECT missing FROM settings")

    with pytest.raises(LedgerUnavailable):
        await agent.gateway.ledger.write(fail)

    assert (await agent.call("pay")).verdict == "executed"
