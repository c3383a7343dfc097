"""Tells a new window from a client that has only reconnected.

A lane is a series of unnamed runs. A window has one MCP session with each upstream, and they share its lane. A client
that reconnects must get its old lane back, or it would leave behind its budget, its loops, and the holds that stop a
reworded retry. Where the two cannot be told apart, sessions share a lane, since that can only refuse too much.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from gateway.core.identity import UNNAMED_RUN_IDLE

COMMON_LANE = ""
"""For calls that show nothing of their window."""

_MOST_UNLISTED = 4
"""A program with more open sessions that never listed the tools opens one for each call, and does not close them."""


class SessionState(StrEnum):
    OPEN = "open"
    CLOSED = "closed"
    """The client sent DELETE, as libraries do between calls or tasks."""
    LEFT = "left"
    """The client hung up its GET stream, as a window does when it exits."""
    LOST = "lost"
    """The client was told 404, and will start another session."""


@dataclass(frozen=True, slots=True)
class Session:
    id: bytes
    principal: str
    program: str
    """The client's User-Agent."""
    server: str
    listed: bool
    """It listed the tools before it called one. A client that did not has known them from an earlier session."""
    lane: str
    state: SessionState
    changed_at: int


def lane_for(new: Session, others: Sequence[Session]) -> str:
    """The lane that a new session continues, or else its own. `others` are the same program's, the latest first."""
    lanes: dict[str, list[Session]] = {}
    for session in others:
        lanes.setdefault(session.lane, []).append(session)
    recent = [session for session in others if new.changed_at - session.changed_at < UNNAMED_RUN_IDLE]
    here = [session for session in recent if session.server == new.server]
    last_ended: dict[str, Session] = {}
    for session in here:
        if session.state is not SessionState.OPEN:
            last_ended.setdefault(session.lane, session)
    for lane, ended in last_ended.items():
        if _continues(new, ended, lanes[lane]):
            return lane
    unlisted = [session for session in here if session.state is SessionState.OPEN and not session.listed]
    if not new.listed and len(unlisted) >= _MOST_UNLISTED:
        return unlisted[0].lane
    return next((session.lane for session in recent if _is_its_next_server(new, lanes[session.lane])), new.lane)


def _continues(new: Session, ended: Session, lane: list[Session]) -> bool:
    if _starts_afresh(new, ended):
        return False
    in_use = [session for session in lane if session.server == new.server and session.state is SessionState.OPEN]
    # A client with a session for each call may make several calls at once.
    in_parallel = ended.state is SessionState.CLOSED and not any(session.listed for session in (new, *in_use))
    return in_parallel or not in_use


def _is_its_next_server(new: Session, lane: list[Session]) -> bool:
    return not any(session.server == new.server or _starts_afresh(new, session) for session in lane)


def _starts_afresh(new: Session, earlier: Session) -> bool:
    return new.listed and earlier.state is SessionState.LEFT
