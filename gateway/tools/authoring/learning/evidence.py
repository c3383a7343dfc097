"""Reads what probes have seen from the ledger itself, so that no gateway has to be serving."""

import asyncio
import contextlib
from collections.abc import Iterable
from functools import partial

from gateway.config.config import Config
from gateway.db.ledger import Ledger, database_at
from gateway.db.migrate import format_of, latest_format
from gateway.db.sql import Transaction
from gateway.db.sqlite import Sqlite
from gateway.features.probes import observation_store
from gateway.ledger import registration
from gateway.tools.authoring.learning.judging import Evidence
from gateway.tools.authoring.learning.results import way_to_build

ToolName = tuple[str, str]
"""An upstream, and one of its tools."""


def read_evidence(config: Config, tools: Iterable[ToolName]) -> dict[ToolName, list[Evidence]]:
    """Nothing where no gateway of this release has served yet. Raises BadLedger or LedgerUnavailable."""
    database = database_at(config.ledger, config.ledger_keys)
    is_missing = isinstance(database, Sqlite) and not database.path.exists()
    if is_missing or format_of(database) != latest_format():
        return {}

    async def read() -> dict[ToolName, list[Evidence]]:
        async with contextlib.aclosing(Ledger(database)) as ledger:
            known = await ledger.read(partial(registration.as_known, config=config))
            served = (tool for tool in tools if tool[0] in known.upstreams)
            return {tool: await ledger.read(partial(_evidence_of, config=known, name=tool)) for tool in served}

    return asyncio.run(read())


def _evidence_of(tx: Transaction, config: Config, name: ToolName) -> list[Evidence]:
    upstream, tool = name
    found = [
        Evidence(summary, observation_store.samples(tx, config.upstreams[upstream].id, tool, summary.probe), tx.now)
        for summary in observation_store.summaries(tx, config, upstream, tool)
    ]
    # A refund shows in its order too, but only the list of refunds has the result that its caller is owed.
    return sorted(found, key=lambda it: not way_to_build(it.shown, it.summary.probe.ignore, None))
