"""Settling a run costs no more than in proportion to its length. Work is counted here; bench/settle.py times it."""

import asyncio
import gc
import sys
import tracemalloc
from dataclasses import dataclass
from unittest import mock

import pytest

from gateway.config.config import Principal, Role
from gateway.ledger import queries
from gateway.ledger.queries import Page
from gateway.runs import history
from gateway.runs.settlement import draw_up_sheet
from tests.support.shop import giving
from tests.support.trip import declare

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

SHORT, LONG = 50, 500
CONNECTIONS = 8
POLICY = """
get_item: read
make: {verify: {tool: get_item, args: {item: args.item}, applied: state.exists}}
"""


@dataclass(frozen=True)
class Work:
    statements: int
    lines: int
    peak_bytes: int


async def write(agent, run, length, *, planned):
    """Chains of writes, in which each is given what the one before it answered."""
    if planned:
        after = {n: [str(n - CONNECTIONS)] for n in range(CONNECTIONS, length)}
        steps = [{"id": str(n), "tool": "make", "args": {"item": n}, "after": after.get(n)} for n in range(length)]
        await declare(agent, {"steps": steps}, run)

    async def chain(first):
        made = None
        for n in range(first, length, CONNECTIONS):
            answer = await agent.call("make", {"item": n, "parent_id": made}, run=run, step=str(n))
            made = answer.result["structuredContent"]["id"]

    await asyncio.gather(*map(chain, range(CONNECTIONS)))


def read_account(tx, name):
    """With the number of statements that it took."""
    (run,) = queries.list_runs(tx, {"name": name}, Page(2))
    with mock.patch.object(tx, "execute", wraps=tx.execute) as statement:
        return history.read_history(tx, run), statement.call_count


def work_of_sheet(account, config):
    """The lines of Python that it runs, and the most bytes that it holds."""
    lines = 0

    def count(_frame, event, _argument):
        nonlocal lines
        lines += event == "line"
        return count

    # This also empties the interpreter's free lists, from which a short run would take memory unseen.
    gc.collect()
    tracemalloc.start()
    sys.settrace(count)
    try:
        draw_up_sheet(account, config, Principal("operator", Role.OPERATOR))
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(None)
        tracemalloc.stop()


@pytest.mark.parametrize("planned", [False, True], ids=["no-plan", "a-step-for-each-call"])
async def test_ten_times_the_calls_take_ten_times_the_work_at_most(gateways, upstream, planned):
    async def exists(seen):
        return giving(seen, {"exists": True})

    upstream.always("get_item", exists)
    agent = await gateways.start(POLICY)

    async def measure(length):
        await write(agent, run := f"run-{length}", length, planned=planned)
        upstream.seen.clear()
        settled = await agent.act(f"/v1/runs/{run}/settlement")
        assert (settled["outcome"], len(settled["steps"])) == ("complete", length)
        # A write's own probe may still be on its way.
        assert length <= len(upstream.requests("get_item")) < 2 * length
        account, statements = await agent.gateway.ledger.read(lambda tx: read_account(tx, run))
        return Work(statements, *work_of_sheet(account, agent.gateway.config))

    short, long = await measure(SHORT), await measure(LONG)

    # Tables grow in steps, and the first write of each chain is handed nothing.
    bound = 1.2 * LONG / SHORT
    assert 0 < long.statements == short.statements
    assert short.lines < long.lines <= bound * short.lines
    assert short.peak_bytes < long.peak_bytes <= bound * short.peak_bytes
