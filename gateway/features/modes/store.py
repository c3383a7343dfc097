"""Applies observe and shadow mode to a decided write, and counts what enforcing would have stopped."""

from dataclasses import dataclass

from sqlalchemy import bindparam, select, update

from gateway.core.decide import Action, Decision
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import observations
from gateway.features.modes.rules import overlooks
from gateway.ledger import operations, outcomes, runs
from gateway.ledger.check_context import CheckContext

LOCK = b"observations"
MOST_LISTED = 1000

_COUNT = Statement(
    update(observations)
    .where(*(observations.c[name] == bindparam(name) for name in ("upstream", "tool", "would")))
    .values(count=observations.c["count"] + 1, last_at=bindparam("last_at"), last_run=bindparam("last_run"))
)
_FIRST = inserting(observations)
_ALL = Statement(select(observations).order_by(observations.c["count"].desc(), observations.c.tool).limit(MOST_LISTED))


@dataclass(frozen=True, slots=True)
class Observation:
    upstream: str
    tool: str
    would: str
    """`replayed`, or the reason of a refusal."""
    count: int
    last_at: int
    last_run: str | None


def add(tx: Transaction, upstream: str, tool: str, would: str, run: str | None) -> None:
    tx.lock([LOCK])
    values = {"upstream": upstream, "tool": tool, "would": would, "last_at": tx.now, "last_run": run}
    if not tx.run(_COUNT, **values):
        tx.run(_FIRST, **values, count=1)


def summary(tx: Transaction) -> list[Observation]:
    """The most frequent first."""
    return [Observation(*row) for row in tx.rows(_ALL)]


def apply(call: CheckContext, checked: Decision) -> tuple[Decision, str | None]:
    """What is done with a write in observe or shadow mode, and what enforcing would have done if that differs."""
    if call.intent.shadow:
        return Decision(Action.SHADOW) if checked.sends else checked, None
    if checked.sends or checked.action is Action.PREFLIGHT or call.run.shadow:
        return checked, None
    stop = runs.stop_on_writes(call.tx, call.run, call.intent.upstream)
    if stop and not overlooks(call.run_context, stop.refusal):
        return checked, None
    if earlier := checked.subject:
        call.tx.lock([earlier.content])
        operations.add_event(call.tx, earlier, "observed", note=checked.summary)
        # The call would have heard that outcome, so the next one is judged as if it had.
        if checked.tells_outcome:
            outcomes.heard(call.tx, earlier)
    held = call.decision.operation if call.decision.action is Action.SEND else None
    return Decision(Action.SEND, held), checked.summary
