"""Keeps each MCP session's lane in the ledger, so that replicas and restarts agree on it."""

from dataclasses import asdict, replace

from sqlalchemy import bindparam, delete, select, update

from gateway.db.sql import Row, Statement, Transaction, inserting
from gateway.db.tables.runs import mcp_sessions
from gateway.features.windows.rules import COMMON_LANE, Session, SessionState, lane_for
from gateway.times import DAY

_KEPT = 7 * DAY
_COMPARED = 200

_THIS = mcp_sessions.c.id == bindparam("id")
_OF_PRINCIPAL = mcp_sessions.c.principal == bindparam("principal")
_ONE = Statement(select(mcp_sessions).where(_THIS))
_LATEST = Statement(
    select(mcp_sessions)
    .where(_OF_PRINCIPAL, mcp_sessions.c.program == bindparam("program"))
    .order_by(mcp_sessions.c.changed_at.desc())
    .limit(_COMPARED)
)
_ONE_OF_LANE = select(mcp_sessions.c.id).where(_OF_PRINCIPAL, mcp_sessions.c.lane == bindparam("lane")).limit(1)
_IN_LANE = Statement(_ONE_OF_LANE)
_WITH_SERVER = Statement(_ONE_OF_LANE.where(mcp_sessions.c.server == bindparam("server")))
_ADD = inserting(mcp_sessions)
_SET = Statement(update(mcp_sessions).where(_THIS).values(state=bindparam("state"), changed_at=bindparam("now")))
_PRUNE = Statement(delete(mcp_sessions).where(_OF_PRINCIPAL, mcp_sessions.c.changed_at < bindparam("before")))


def locks_of(principal: str) -> list[bytes]:
    return [f"windows/{principal}".encode()]


def _from_row(row: Row) -> Session:
    return Session(bytes(row[0]), row[1], row[2], row[3], bool(row[4]), row[5], SessionState(row[6]), row[7])


def enter(tx: Transaction, new: Session) -> str:
    """The session's lane, which is chosen once."""
    tx.lock(locks_of(new.principal))
    if row := tx.row(_ONE, id=new.id):
        return _from_row(row).lane
    tx.run(_PRUNE, principal=new.principal, before=tx.now - _KEPT)
    # A client that has not listed the tools was there before, perhaps with no session. Only one can be taken for it.
    was_sessionless = not new.listed and tx.row(_IN_LANE, principal=new.principal, lane=COMMON_LANE) is None
    new = replace(new, lane=COMMON_LANE if was_sessionless else new.lane, changed_at=tx.now)
    others = [_from_row(row) for row in tx.rows(_LATEST, principal=new.principal, program=new.program)]
    lane = lane_for(new, others)
    # Only the latest sessions were compared. The lane may have an older one with this server, and so be another window.
    is_next_server = not any((other.lane, other.server) == (lane, new.server) for other in others)
    if is_next_server and tx.row(_WITH_SERVER, principal=new.principal, lane=lane, server=new.server):
        lane = new.lane
    tx.run(_ADD, **asdict(new) | {"lane": lane})
    return lane


def set_state(tx: Transaction, principal: str, session: bytes, state: SessionState) -> None:
    """The GET stream's coming and going says nothing of a session that is known to have ended."""
    tx.lock(locks_of(principal))
    ended = (SessionState.CLOSED, SessionState.LOST)
    if (row := tx.row(_ONE, id=session)) and (state in ended or _from_row(row).state not in ended):
        tx.run(_SET, id=session, state=state, now=tx.now)
