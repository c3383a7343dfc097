"""On PostgreSQL a group's statements are sent together, which must decide and store what one at a time would."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from functools import partial

import pytest

from gateway.config.rules import BusinessKey, Effect, Rule
from gateway.core.identity import Intent, RunContext, identify
from gateway.core.outcome import Ending, Outcome
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger, database_at
from gateway.db.writer import Job
from gateway.ledger import outcomes, runs, stops
from gateway.ledger.outcomes import Waiter
from gateway.pipeline.claim import ClaimRequest, claim
from gateway.protocol import messages
from tests.support.faults import query

pytestmark = pytest.mark.postgres

ONCE = Rule(Effect.ONCE)
RULES = [
    *[ONCE] * 3,
    Rule(Effect.ONCE, ignore=(("note",),)),
    Rule(Effect.ONCE, key=BusinessKey((("order",),))),
    Rule(Effect.IDEMPOTENT),
    Rule(Effect.REPEATABLE),
]
SUCCESS = Outcome(Ending.SUCCEEDED, answer=messages.receive(b'{"jsonrpc":"2.0","id":1,"result":{"content":[]}}'))
OUTCOMES = [*[SUCCESS] * 6, Outcome(Ending.LOST, "lost"), Outcome(Ending.NO_EFFECT, "refused")]
TABLES = {
    **dict.fromkeys(("operations", "identities", "memberships", "holds", "waiters", "payloads", "runs"), "*"),
    "events": "operation, kind, state, note, row_number() OVER (PARTITION BY operation ORDER BY id)",
}


@pytest.fixture
async def ledgers(postgres, lay_out, monkeypatch):
    monkeypatch.setattr("gateway.db.batch._MOST_SECONDS", 60)
    async with contextlib.AsyncExitStack() as stack:

        async def another():
            lay_out(url := postgres.new_schema())
            return url, await stack.enter_async_context(contextlib.aclosing(Ledger(database_at(url, clock=lambda: 1))))

        yield another


async def as_one_group(ledger, jobs):
    """Queues the jobs while the writer is busy."""
    loop, busy = asyncio.get_running_loop(), asyncio.Event()
    may_go = loop.create_future()

    def block(tx):
        loop.call_soon_threadsafe(busy.set)
        asyncio.run_coroutine_threadsafe(asyncio.wait([may_go]), loop).result()

    blocker = ledger.write_with_retry(block)
    await busy.wait()
    done = [asyncio.ensure_future(ledger.write(it.work, it.locks, brief=True, preload=it.preload)) for it in jobs]
    await asyncio.sleep(0)
    may_go.set_result(None)
    await blocker
    return await asyncio.gather(*done, return_exceptions=True)


def claiming(name, arguments, run="r", rule=ONCE, tool="pay", key=None):
    run_context = RunContext("ann", run)
    call = identify(Intent("ann", "bank", tool, arguments, run, key), rule, {})
    request = ClaimRequest(call, run_context, Waiter(name, "replica", b"session", name))
    return Job(partial(claim, request=request), request, preload=(runs.preload, run_context))


def finishing(claimed, outcome=SUCCESS):
    return Job(partial(outcomes.finish, sent=claimed.decision.own, outcome=outcome), claimed.request)


@pytest.mark.parametrize("run_count", [1, 40])
async def test_forty_new_writes_take_no_more_statements_than_one(ledgers, monkeypatch, run_count):
    import psycopg

    url, ledger = await ledgers()
    await as_one_group(ledger, [claiming(f"first{n}", {"first": n}, f"r{n}") for n in range(run_count)])
    sent, execute = [], psycopg.Cursor.execute
    monkeypatch.setattr(psycopg.Cursor, "execute", lambda *given, **more: sent.append(0) or execute(*given, **more))

    claims = await as_one_group(ledger, [claiming(f"w{n}", {"n": n}, f"r{n % run_count}") for n in range(40)])
    ended = await as_one_group(ledger, [finishing(it) for it in claims])
    pairs = zip(claims, ended, strict=True)
    await as_one_group(ledger, [Job(partial(outcomes.delivered, told=told, waiter=it.waiter)) for it, told in pairs])

    # Each step begins twice, with its blocker, and sends one batch. The claims also read their runs.
    assert len(sent) == 3 * 3 + 1
    assert query(url, "SELECT count(*) FROM operations WHERE state = 'succeeded' AND heard") == [(40,)]
    assert query(url, "SELECT sum(writes) FROM runs") == [(40 + run_count,)]


async def test_write_that_the_database_refuses_fails_alone(ledgers):
    url, ledger = await ledgers()
    jobs = [claiming("a", {"n": 1}), claiming("b", {"n": 2}, tool="nul\0"), claiming("c", {"n": 3}, run="nul\0")]

    first, *refused, last = await as_one_group(ledger, [*jobs, claiming("d", {"n": 4})])

    assert (first.sends, [type(it) for it in refused], last.sends) == (True, [LedgerUnavailable] * 2, True)
    assert query(url, "SELECT attempt FROM operations ORDER BY 1") == [("a",), ("d",)]


async def test_more_retries_than_a_transaction_has_room_for_are_all_decided_in_order(ledgers):
    url, ledger = await ledgers()
    await as_one_group(ledger, [claiming(f"first{n}", {"n": n}) for n in range(50)])

    again = await as_one_group(ledger, [claiming(f"again{n}", {"n": n}) for n in range(50)])

    assert [it.decision.subject.attempt for it in again] == [f"first{n}" for n in range(50)]
    joined = "SELECT attempt FROM events JOIN operations ON operations.id = operation WHERE kind = 'joined'"
    assert query(url, f"{joined} ORDER BY events.id") == [(f"first{n}",) for n in range(50)]


async def test_jobs_wait_for_the_next_transaction_when_this_one_has_taken_too_long(ledgers, monkeypatch):
    _, ledger = await ledgers()
    jobs = [Job(lambda tx: tx) for _ in range(3)]
    assert len(set(await as_one_group(ledger, jobs))) == 1

    monkeypatch.setattr("gateway.db.batch._MOST_SECONDS", 0)

    assert len(set(await as_one_group(ledger, jobs))) == 3


async def test_retries_among_other_changes_make_no_job_run_more_than_twice(ledgers):
    _, ledger = await ledgers()
    await as_one_group(ledger, [claiming(f"first{n}", {"n": n}) for n in range(6)])
    tries = Counter()

    def counted(name, job):
        return Job(lambda tx: tries.update([name]) or job.work(tx), job.locks, preload=job.preload)

    other = Job(lambda tx: stops.lift(tx, "none", "none"))
    jobs = [job for n in range(6) for job in (counted(n, claiming(f"again{n}", {"n": n})), other)]
    await as_one_group(ledger, jobs)

    assert tries == {0: 2} | dict.fromkeys(range(1, 6), 1)


async def test_second_of_two_new_calls_in_a_group_meets_the_first_as_it_would_alone(ledgers):
    (_, ledger), (_, other), stopped = await ledgers(), await ledgers(), 0
    for number, (rule, later_rule, note, run) in enumerate(itertools.product(RULES[2:5], RULES[2:], "ab", "rs")):
        tool = f"tool{number}"
        first = claiming(f"{tool}.1", {"order": 1, "note": "a"}, "r", rule, tool)
        jobs = [first, claiming(f"{tool}.2", {"order": 1, "note": note}, run, later_rule, tool)]

        together = [it.decision.action for it in await as_one_group(ledger, jobs)]
        alone = [await other.write(job.work, job.locks) for job in jobs]

        assert together == [it.decision.action for it in alone]
        stopped += not alone[1].sends
    assert stopped > 20


def a_new_claim(chance, name):
    arguments = {"order": chance.randrange(12), "note": chance.choice("aaab")}
    key = chance.choice([None, None, None, None, "k1", "k2"])
    return claiming(
        name, arguments, chance.choice(["r", "r", "s", None]), chance.choice(RULES), chance.choice("abc"), key
    )


def a_stop(chance):
    change = chance.choice([stops.stop_run, stops.resume_run, stops.resume_run])
    return Job(lambda tx: change(tx, runs.enter(tx, RunContext("ann", "s")), "bob", None))


@pytest.mark.parametrize("seed", range(4))
async def test_group_decides_and_stores_what_its_jobs_would_one_at_a_time(ledgers, monkeypatch, seed):
    chance, (url, ledger), (other_url, other), running = random.Random(seed), await ledgers(), await ledgers(), [""]
    for module in ("gateway.pipeline.claim", "gateway.ledger.runs"):
        monkeypatch.setattr(f"{module}.new_id", lambda prefix, now=None: f"{prefix}_{running[0]}")

    def named(name, job):
        return Job(lambda tx: running.__setitem__(0, name) or job.work(tx), job.locks, preload=job.preload)

    due, decided = [], set()
    for turn in range(10):
        chance.shuffle(due)
        steps, due = due[:6], due[6:]
        steps += [(None, a_new_claim(chance, f"w{turn}.{n}")) for n in range(chance.randint(2, 8))]
        steps += [(None, a_stop(chance))] * (chance.random() < 0.2)
        chance.shuffle(steps)
        jobs = [named(f"{turn}{number:02}", job) for number, (_, job) in enumerate(steps)]

        together = await as_one_group(ledger, jobs)
        alone = [await other.write(job.work, job.locks) for job in jobs]

        assert together == alone
        for (waiter, _), result in zip(steps, alone, strict=True):
            if waiter and result:
                end = partial(outcomes.delivered, told=result, waiter=waiter)
                due.append((None, Job(end, [result.content])))
            elif hasattr(result, "decision"):
                decided.add(result.decision.action)
                due += [(result.waiter, finishing(result, chance.choice(OUTCOMES)))] if result.sends else []
                if result.awaited and chance.random() < 0.2:
                    leave = partial(outcomes.remove_waiter, operation=result.awaited, waiter=result.waiter)
                    due.append((None, Job(lambda tx, leave=leave: leave(tx) and None)))

    assert len(decided) >= 3
    for table, columns in TABLES.items():
        assert set(query(url, f"SELECT {columns} FROM {table}")) == set(
            query(other_url, f"SELECT {columns} FROM {table}")
        )
