"""A run, as every call meets it: finds the run, reads the stops on it, and records the call and what it spends."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import starmap

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, delete, select, union_all, update

from gateway import amounts
from gateway.core.identity import UNNAMED, UNNAMED_RUN_IDLE, RunContext, RunKey, digest
from gateway.core.refusals import Cause, Refusal
from gateway.db.sql import Locks, Parameters, Row, Statement, Transaction, inserting
from gateway.db.tables.operations import operations
from gateway.db.tables.runs import calls, run_events, run_marks, runs
from gateway.db.tables.runs import stops as stops_table
from gateway.features.budgets.settings import UNLIMITED, Allowance, Budget
from gateway.features.loops.rules import CallSummary
from gateway.ledger import meters
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.times import new_id

BYTES_PER_TOKEN = 4


class Spent(Struct, frozen=True, gc=False):
    """What a run has used, or what one call adds to that."""

    turns: int = 0
    calls: int = 0
    writes: int = 0
    traffic: int = 0
    """Bytes of tool calls and answers."""
    reports: int = 0
    reported_tokens: int = 0
    unpriced: int = 0
    """Reports whose model has no price, and which `cost` therefore leaves out."""
    cost: Decimal = amounts.ZERO

    @property
    def estimated(self) -> bool:
        return self.reports == 0

    @property
    def tokens(self) -> int:
        return -(-self.traffic // BYTES_PER_TOKEN) if self.estimated else self.reported_tokens

    def plus(self, more: "Spent") -> "Spent":
        return Spent(
            self.turns + more.turns,
            self.calls + more.calls,
            self.writes + more.writes,
            self.traffic + more.traffic,
            self.reports + more.reports,
            min(self.reported_tokens + more.reported_tokens, 2**62),
            self.unpriced + more.unpriced,
            amounts.EXACT.add(self.cost, more.cost) if more.cost else self.cost,
        )


_COUNTERS = [name for name in Spent.__struct_fields__ if name != "cost"]
_FACTS = ("id", "principal", "name", "named", "group_name", "started_at", "seen_at", "raised", "cost")
_FLAGS = ("plan", "gated", "fenced", "shadow")
COLUMNS = [runs.c[name] for name in (*_FACTS, *_FLAGS, *_COUNTERS)]

_OF_PRINCIPAL = select(*COLUMNS).where(runs.c.principal == bindparam("principal"))
_NAMED = Statement(_OF_PRINCIPAL.where(runs.c.name == bindparam("name")))
_UNNAMED = Statement(_OF_PRINCIPAL.where(runs.c.lane == bindparam("lane")))
_BY_ID = Statement(select(*COLUMNS).where(runs.c.id == bindparam("run")))
_INSERT = inserting(runs)
_ONE = update(runs).where(runs.c.id == bindparam("run"))
_END = Statement(_ONE.values(lane=None))
_GROUP = Statement(_ONE.values(group_name=bindparam("group")))
_RAISE = Statement(_ONE.values(raised=bindparam("raised")))
_FLAG = Statement(_ONE.values({name: bindparam(name) for name in _FLAGS}))
_ADD = Statement(
    _ONE.values(
        {"seen_at": bindparam("now"), "cost": bindparam("cost")}
        | {name: runs.c[name] + bindparam(name) for name in _COUNTERS}
    )
)
_MARK = (run_marks.c.run == bindparam("run"), run_marks.c.mark == bindparam("mark"))
_HAS_MARK = Statement(select(run_marks.c.mark).where(*_MARK))
_ADD_MARK = inserting(run_marks)
_TAKE_MARK = Statement(delete(run_marks).where(*_MARK))
_ADD_CALL = inserting(calls, without="id")
_IF_ERASED = Statement(select(operations.c.id).where(operations.c.id == bindparam("id"), operations.c.erased))
_EVENT = inserting(run_events, without="id")


class Run(Struct, frozen=True, gc=False):
    id: str
    principal: str
    name: str
    named: bool
    group: str | None
    started_at: int
    seen_at: int
    raised: Budget
    """The limits that an operator has set for this run alone."""
    spent: Spent
    plan: str | None = None
    """The digest of the run's plan. This field and the flags below let an ordinary write skip some queries."""
    gated: bool = False
    """One of the run's writes has had a planned change."""
    fenced: bool = False
    """The run has been certified."""
    shadow: bool = False

    def budget(self, allowance: Allowance) -> Budget:
        return allowance.run if self.raised is UNLIMITED else allowance.run.overlaid(self.raised)

    def has_limits(self, allowance: Allowance) -> bool:
        return bool(allowance.run.given or allowance.principal.given or self.raised.given)

    @property
    def given_name(self) -> str | None:
        """The name that the caller gave the run, if any."""
        return self.name if self.named else None

    def has_ended(self, now: int) -> bool:
        return not self.named and now - self.seen_at >= UNNAMED_RUN_IDLE

    @property
    def lock(self) -> bytes:
        return lock_name(self.principal, self.given_name)


def from_row(row: Row) -> Run:
    raised = UNLIMITED
    if row[7]:
        limits = json.loads(row[7])
        raised = Budget(**limits | ({"cost": Decimal(limits["cost"])} if "cost" in limits else {}))
    spent = Spent(*row[13 : len(COLUMNS)], cost=Decimal(row[8]))  # type: ignore[misc]
    return Run(
        row[0], row[1], row[2], bool(row[3]), row[4], row[5], row[6], raised, spent, row[9], *map(bool, row[10:13])
    )


def lock_name(principal: str, run: str | None) -> bytes:
    return f"run/{principal}/{run or ''}".encode()


def locks_of(run_context: RunContext) -> Locks:
    principal = run_context.principal
    return Locks(
        lambda: (lock_name(principal, run_context.run), *principal_meters(principal, run_context.allowance).values())
    )


def get(tx: Transaction, run_id: str) -> Run:
    return from_row(tx.rows(_BY_ID, run=run_id)[0])


def reread(tx: Transaction, run: Run) -> Run:
    """Locks the run, and returns its current row."""
    tx.lock([run.lock])
    return get(tx, run.id)


def _lookup_of(run_context: RunContext) -> tuple[Statement, Parameters]:
    if run_context.run is None:
        return _UNNAMED, {"principal": run_context.principal, "lane": run_context.lane}
    return _NAMED, {"principal": run_context.principal, "name": run_context.run}


def find(tx: Transaction, run_context: RunContext) -> Run | None:
    """Returns the caller's run without locking it. An unnamed run is returned even if it has ended."""
    statement, parameters = _lookup_of(run_context)
    row = tx.row(statement, **parameters)
    return from_row(row) if row else None


def find_each(tx: Transaction, run_contexts: Iterable[RunContext]) -> dict[RunKey, Run]:
    """Like `find`, for many callers at once."""
    lookups = {run_context.key: _lookup_of(run_context) for run_context in run_contexts}
    found = {}
    for statement in (_NAMED, _UNNAMED):
        each = {key: parameters for key, (its, parameters) in lookups.items() if its is statement}
        for key, rows in zip(each, tx.rows_for_each(statement, list(each.values())), strict=True):
            if rows:
                found[key] = from_row(rows[0])
    return found


def preload(tx: Transaction, run_contexts: list[RunContext]) -> None:
    """Reads at once the locked runs that the jobs of a group will enter."""
    found = find_each(tx, run_contexts)
    for run_context in run_contexts:
        _keep(tx, run_context.key, found.get(run_context.key))


class _Kept(Struct):
    """The locked runs that a transaction has read. An unnamed run has two keys: its lane and its name."""

    ids: dict[RunKey, str | None] = {}
    """None for a caller who has no run."""
    runs: dict[str, Run] = {}


def _keep(tx: Transaction, key: RunKey, run: Run | None) -> None:
    kept = tx.kept(runs, _Kept)
    kept.ids[key] = run.id if run else None
    if run:
        kept.runs[run.id] = run


def _find_locked(tx: Transaction, run_context: RunContext) -> Run | None:
    kept, key = tx.kept(runs, _Kept), run_context.key
    if key in kept.ids and ((run_id := kept.ids[key]) is None or run_id in kept.runs):
        return kept.runs[run_id] if run_id else None
    _keep(tx, key, run := find(tx, run_context))
    return run


def enter(tx: Transaction, run_context: RunContext) -> Run:
    """Locks and returns the caller's run, which it creates if need be."""
    tx.lock(locks_of(run_context))
    run = _find_locked(tx, run_context)
    if run and run_context.run is None and run.has_ended(tx.now):
        tx.run(_END, run=run.id)
        run = None
    if run is None:
        return create(tx, run_context)
    if run_context.run and not run.named:
        run = reread(tx, run)
    if run_context.group and run.group is None:
        tx.run(_GROUP, run=run.id, group=run_context.group)
        return replace(run, group=run_context.group)
    return run


def create(tx: Transaction, run_context: RunContext) -> Run:
    """The run's name must be locked, and known to be free."""
    named, name = run_context.run is not None, run_context.run or new_id(UNNAMED)
    run = Run(new_id("run"), run_context.principal, name, named, run_context.group, tx.now, tx.now, UNLIMITED, Spent())
    facts = (run.id, run.principal, name, named, run.group, tx.now, tx.now, None, "0")
    values = dict(zip(_FACTS, facts, strict=True)) | dict.fromkeys(_COUNTERS, 0) | _flags_of(run)
    tx.queue(_INSERT, run.id, values | {"lane": None if named else run_context.lane})
    _keep(tx, run_context.key, run)
    return run


def cost_of(tx: Transaction, run: Run, run_context: RunContext, *, free: bool = False, writes: int = 0) -> Spent:
    if run_context.counted:
        return Spent(writes=writes)
    if free:
        return Spent(writes=writes, traffic=run_context.traffic)
    new_turn = run_context.turn is None or not has_mark(tx, run, turn_mark(run_context.turn))
    return Spent(turns=int(new_turn), calls=1, writes=writes, traffic=run_context.traffic)


def spend(tx: Transaction, run: Run, run_context: RunContext, cost: Spent) -> Run:
    if cost.turns and run_context.turn is not None:
        mark(tx, run, turn_mark(run_context.turn))
    return add(tx, run, cost, run_context.allowance)


def add(tx: Transaction, run: Run, more: Spent, allowance: Allowance) -> Run:
    """Adds to what a locked run and its principal have spent. Writes are charged to the meters separately."""
    before, after = run.spent, run.spent.plus(more)
    capped = after.reported_tokens - before.reported_tokens
    added = asdict(more) | {"reported_tokens": capped, "cost": str(after.cost), "run": run.id, "now": tx.now}
    tx.queue(_ADD, run.id, added, _add_up)
    for name, scope in principal_meters(run.principal, allowance).items():
        if name != "writes" and (amount := getattr(after, name) - getattr(before, name)) > 0:
            meters.add(tx, scope, allowance.per, Decimal(amount))
    kept, updated = tx.kept(runs, _Kept).runs, replace(run, spent=after, seen_at=tx.now)
    # Any other `run` may be from before a change, and the row is then read again.
    if kept.pop(run.id, None) is run:
        kept[run.id] = updated
    return updated


def _add_up(earlier: Parameters, later: Parameters) -> None:
    """`earlier` is for `_ADD` or for `_INSERT`."""
    earlier.update({name: earlier[name] + later[name] for name in _COUNTERS}, cost=later["cost"])


def _flags_of(run: Run) -> dict[str, object]:
    return {name: getattr(run, name) for name in _FLAGS}


def save_flags(tx: Transaction, run: Run) -> Run:
    """The run must be locked."""
    tx.run(_FLAG, run=run.id, **_flags_of(run))
    return run


def raise_limits(tx: Transaction, run: Run, limits: Budget) -> None:
    tx.run(_RAISE, run=run.id, raised=json.dumps(run.raised.overlaid(limits).given, default=str))


def turn_mark(turn: str) -> str:
    return f"turn/{turn}"


def has_mark(tx: Transaction, run: Run, mark: str) -> bool:
    return tx.row(_HAS_MARK, run=run.id, mark=mark) is not None


def mark(tx: Transaction, run: Run, mark: str) -> bool:
    """Returns False if the run has this mark already."""
    return not has_mark(tx, run, mark) and tx.run(_ADD_MARK, run=run.id, mark=mark) > 0


def take_mark(tx: Transaction, run: Run, mark: str) -> bool:
    return tx.run(_TAKE_MARK, run=run.id, mark=mark) > 0


def add_event(
    tx: Transaction,
    run_id: str | None,
    kind: str,
    *,
    actor: str | None = None,
    subject: str | None = None,
    note: str | None = None,
) -> None:
    tx.run(_EVENT, run=run_id, at=tx.now, kind=kind, actor=actor, subject=subject, note=note)


def principal_meters(principal: str, allowance: Allowance) -> dict[str, bytes]:
    """Returns the scope of each limit that the principal has. A scope names both a meter and its lock."""
    return {name: _meter_scope(principal, name) for name in allowance.principal.given}


@functools.lru_cache(4096)
def _meter_scope(principal: str, name: str) -> bytes:
    return digest("meter", principal, name)


class CallRecord(Struct, frozen=True, gc=False):
    seen: CallSummary
    decision: str
    """`forwarded`, `rejected`, or the decision in the call's receipt."""
    reason: str | None = None
    failed: bool = False
    """The call's answer was an error or a refusal."""
    effect: str | None = None
    rule: str | None = None
    """The file and line of the call's rule."""
    operation: str | None = None
    step: str | None = None
    trace_id: str | None = None
    loop: str | None = None
    """`warned`, `blocked`, or `recorded` where loops are not enforced."""
    captured: JsonObject | None = None
    cause: str | None = None
    """Which refusal the call got, among those that share its `reason`."""


def is_erased(tx: Transaction, operation_id: str) -> bool:
    return tx.row(_IF_ERASED, id=operation_id) is not None


def add_calls(tx: Transaction, run: Run, entries: Iterable[CallRecord]) -> None:
    rows = []
    for entry in entries:
        row = {**asdict(entry.seen), **asdict(entry), "run": run.id, "sealed_by": None, "captured": None}
        # A late answer or retry must not bring back what an erasure took.
        if entry.captured and not (entry.operation and is_erased(tx, entry.operation)):
            row["sealed_by"], row["captured"] = tx.keys.seal(jsonvalue.encode(entry.captured), f"{run.id}/call")
        rows.append(row)
    tx.append(_ADD_CALL, rows)


BY_OPERATOR = "operator"
COMPENSATION = "compensation"
CONTRADICTION = "contradiction/"
LEDGER_IN_DOUBT = "ledger_in_doubt"
FAILOVER = "failover"

ALL_WRITES = "writes/"
"""The scope of a stop on all writes. Followed by an upstream's name, the scope of a stop on writes to that upstream."""
GROUP_SCOPE = "group/"
_SCOPES = ("run", "group", "upstream", "all")
# For IN, SQLite would build a table at each call.
_IN_SCOPES = Statement(
    union_all(*(select(stops_table).where(stops_table.c.scope == bindparam(name)) for name in _SCOPES))
)


@dataclass(frozen=True, slots=True)
class Stop:
    scope: str
    """A run's id, a group, or a switch."""
    cause: str
    at: int
    actor: str | None
    note: str | None

    @property
    def upstream(self) -> str | None:
        return self.scope.removeprefix(ALL_WRITES) or None if self.scope.startswith(ALL_WRITES) else None

    @property
    def refusal(self) -> Refusal:
        note = f" Their note: {self.note}" if self.note else ""
        if self.cause == COMPENSATION:
            return Refusal(Cause.RUN_UNDONE, detail=note)
        if self.cause == LEDGER_IN_DOUBT:
            return Refusal(Cause.LEDGER_IN_DOUBT, detail=self.note or "")
        if self.cause == FAILOVER:
            return Refusal(Cause.LEDGER_UNAVAILABLE)
        if self.cause != BY_OPERATOR:
            return Refusal(Cause.CONTRADICTED, detail=self.note or "")
        what = {ALL_WRITES: "all writes"}.get(
            self.scope, "this run's group" if self.scope.startswith(GROUP_SCOPE) else "this run"
        )
        what = f"all writes to {self.upstream}" if self.upstream else what
        return Refusal(Cause.STOPPED, detail=f"An operator has stopped {what}.{note}")

    @property
    def in_words(self) -> str:
        detail = self.refusal.detail
        return f"An operator has ordered its compensation.{detail}" if self.cause == COMPENSATION else detail


def _scopes_of(run: Run | None, upstream: str | None) -> Parameters:
    return {
        "run": run and run.id,
        "group": run and run.group and GROUP_SCOPE + run.group,
        "upstream": upstream and ALL_WRITES + upstream,
        "all": upstream and ALL_WRITES,
    }


def _in_order(rows: list[Row]) -> list[Stop]:
    return sorted(starmap(Stop, rows), key=_precedence)


def _applying_to(tx: Transaction, run: Run | None, upstream: str | None) -> list[Stop]:
    return _in_order(tx.unlikely_rows(_IN_SCOPES, stops_table, **_scopes_of(run, upstream)))


def _precedence(stop: Stop) -> tuple[bool, bool, bool, str, str]:
    """An operator's stops come first, since they hold in every mode."""
    return stop.cause != BY_OPERATOR, stop.cause != COMPENSATION, stop.cause == FAILOVER, stop.scope, stop.cause


def stops_of(tx: Transaction, run: Run) -> list[Stop]:
    return _applying_to(tx, run, None)


def stop_on(tx: Transaction, scope: str) -> Stop | None:
    row = tx.row(_IN_SCOPES, **dict.fromkeys(_SCOPES) | {"run": scope})
    return Stop(*row) if row else None


def stop_on_reads(tx: Transaction, run: Run) -> Stop | None:
    return _first_on_reads(stops_of(tx, run))


def stop_on_reads_of_each(tx: Transaction, each: Sequence[Run]) -> list[Stop | None]:
    found = tx.rows_for_each(_IN_SCOPES, [_scopes_of(run, None) for run in each])
    return [_first_on_reads(_in_order(rows)) for rows in found]


def _first_on_reads(stops: list[Stop]) -> Stop | None:
    return next((stop for stop in stops if stop.cause == BY_OPERATOR), None)


def stop_on_writes(tx: Transaction, run: Run | None, upstream: str) -> Stop | None:
    """Returns the stop that refuses this write. With no run, only stops on an upstream or on all writes count."""
    return next(iter(_applying_to(tx, run, upstream)), None)
