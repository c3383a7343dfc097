"""Checks a run, or a group of runs, afresh against the upstreams' state."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from gateway.config.caller_headers import CallerHeaders
from gateway.config.config import Config, Principal
from gateway.config.rules import Effect
from gateway.core.identity import Intent
from gateway.core.operation import PROBED, Operation, State
from gateway.db.sql import Transaction
from gateway.features.plans import store as plan_store
from gateway.features.probes import actions as probe_actions
from gateway.ledger import details, operations, queries, runs
from gateway.ledger.queries import Page
from gateway.ledger.runs import Run
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import account
from gateway.runs.account import Account
from gateway.runs.sheet import sheet
from gateway.times import format_time

_PROBES_AT_ONCE = 8
_RUNS_AT_ONCE = 500


async def account_of(gateway: Gateway, run: Run, *, afresh: bool, done: set[str] | None = None) -> Account:
    """`done` holds the operations that need no second look, and gains this run's. Raises LedgerUnavailable."""
    if afresh:
        await _check_writes(gateway, run, set() if done is None else done)
        await _check_end(gateway, run)
    return await gateway.ledger.read(lambda tx: account.of_run(tx, runs.get(tx, run.id)))


async def sheet_of(gateway: Gateway, run: Run, reader: Principal, *, afresh: bool) -> JsonObject:
    return await asyncio.to_thread(sheet, await account_of(gateway, run, afresh=afresh), gateway.config, reader)


def _has_probe(config: Config, operation: Operation) -> bool:
    upstream = config.upstream_for(operation.server)
    variants = upstream.policy.rule_for(operation.tool).variants if upstream else ()
    probed = upstream is not None and (operation.probed or any(it.verify for it in variants))
    return probed and operation.state in PROBED and not operation.pruned


async def _check_writes(gateway: Gateway, run: Run, done: set[str]) -> None:
    found = await gateway.ledger.read(lambda tx: operations.of_run(tx, run.id))
    wanted = [it.id for it, _ in found if it.id not in done and _has_probe(gateway.config, it)]
    done.update(wanted)

    async def work(queue: Iterator[str]) -> None:
        for operation in queue:
            await probe_actions.verify(gateway, operation)

    queue = iter(wanted)
    await asyncio.gather(*(work(queue) for _ in range(_PROBES_AT_ONCE)))


async def _check_end(gateway: Gateway, run: Run) -> None:
    now, run, plan = await gateway.ledger.read(
        lambda tx: (tx.now, fresh := runs.get(tx, run.id), plan_store.of_run(tx, fresh))
    )
    found = []
    for it in plan.end if plan else ():
        headers = await _latest_headers(gateway, run, it.upstream or next(iter(gateway.upstreams)))
        holds, words = await probe_actions.evaluate_condition(
            gateway, run.principal, run.name if run.named else None, headers, it
        )
        reading = {"holds": holds, "detail": words, "checked_at": format_time(now), "read_at": now}
        found.append({"tool": it.tool, "require": it.require} | reading)
    if found:
        await gateway.ledger.write(lambda tx: plan_store.save_end(tx, run, found), [run.lock])


async def _latest_headers(gateway: Gateway, run: Run, upstream: str) -> CallerHeaders:
    """An end condition is about the account that the run last wrote to: on that upstream, or else on any."""
    config = gateway.config

    def latest(tx: Transaction) -> Intent | None:
        own = config.upstreams[upstream].id if upstream in config.upstreams else None
        writes = sorted((it for it, _ in operations.of_run(tx, run.id)), key=lambda write: write.server == own)
        return details.details_of(tx, writes[-1].id).intent_in(config) if writes else None

    write = await gateway.ledger.read(latest)
    return write.headers if write else CallerHeaders()


async def group_sheet(
    gateway: Gateway, group: str, whose: dict[str, str], reader: Principal, *, afresh: bool
) -> JsonObject:
    """An operation that several of its runs share is counted once."""
    done: set[str] = set()
    summaries: list[JsonObject] = []
    operations: dict[str, Operation] = {}
    for run in await _runs_in(gateway, group, whose):
        account = await account_of(gateway, run, afresh=afresh, done=done)
        its = await asyncio.to_thread(sheet, account, gateway.config, reader)
        duplicates = sum(row["duplicates"] for row in (*its["steps"], *its["unplanned"]))
        facts = {name: its[name] for name in ("run", "principal", "settled", "outcome", "totals")}
        summaries.append(facts | {"duplicates": duplicates, "outstanding": len(its["outstanding"])})
        operations |= {member.operation.id: member.operation for member in account.members}
    effects = [it for it in operations.values() if it.state is State.SUCCEEDED and not it.undoes]
    contents = Counter(it.content for it in effects if it.effect is Effect.ONCE)
    return {
        "group": group,
        "settled": all(it["settled"] for it in summaries),
        "runs": summaries,
        "operations": dict(Counter(it.state for it in operations.values())),
        "effects": len(effects),
        "confirmed": sum(it.checked == "confirmed" for it in effects),
        "repeated": sum(count - 1 for count in contents.values()),
        "duplicates": sum(it["duplicates"] for it in summaries),
        "unknown": [it.id for it in operations.values() if it.state is State.UNKNOWN],
    }


async def _runs_in(gateway: Gateway, group: str, whose: dict[str, str]) -> list[Run]:
    """Oldest first."""
    found: list[Run] = []

    async def page(after: str | None) -> list[Run]:
        return await gateway.ledger.read(
            lambda tx: queries.list_runs(tx, whose | {"group_name": group}, Page(_RUNS_AT_ONCE, after))
        )

    while more := await page(found[-1].id if found else None):
        found += more
    return found[::-1]
