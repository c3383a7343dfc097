"""Counts what enforcing would have stopped, while the gateway only observes."""

from dataclasses import dataclass

from sqlalchemy import bindparam, select, update

from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import observations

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
