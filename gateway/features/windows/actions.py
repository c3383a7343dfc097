"""Follows MCP sessions as they begin and end, and gives each call its lane."""

import asyncio

from msgspec.structs import replace

from gateway.features.windows import store
from gateway.features.windows.rules import Session, SessionState
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Request
from gateway.protocol import messages
from gateway.protocol.headers import SESSION, WINDOW

_WAIT_SECONDS = 2
_LONGEST_PROGRAM = 200


async def in_its_lane(gateway: Gateway, request: Request) -> Request:
    """For a request in an MCP session. While the ledger does not answer, the session is taken to be a new window."""
    if request.message.method not in (messages.TOOLS_CALL, "tools/list") or not _is_followed(gateway, request):
        return request
    loop, session = asyncio.get_running_loop(), request.session
    known = gateway.lanes.get(session) or (_enter(gateway, request), loop.time() + _WAIT_SECONDS)
    lane, deadline = gateway.lanes.put(session, known)
    if not lane.done():
        await asyncio.wait([lane], timeout=deadline - loop.time())
    if lane.done() and (lane.cancelled() or lane.exception()):
        gateway.lanes.pop(session, None)
    elif lane.done():
        return replace(request, session_lane=lane.result())
    return request


def note(gateway: Gateway, request: Request, state: SessionState) -> None:
    """Queues the change ahead of the client's next session."""
    if _is_followed(gateway, request):
        principal, session = request.principal, request.session
        gateway.ledger.write_with_retry(
            lambda tx: store.set_state(tx, principal, session, state), store.locks_of(principal)
        )


def _is_followed(gateway: Gateway, request: Request) -> bool:
    return SESSION in request.headers and WINDOW not in request.headers and not gateway.config.run_per_session


def _enter(gateway: Gateway, request: Request) -> asyncio.Future[str]:
    session = Session(
        id=request.session,
        principal=request.principal,
        program=ascii(request.headers.get("user-agent", ""))[:_LONGEST_PROGRAM],
        server=request.upstream.config.id,
        listed=request.message.method != messages.TOOLS_CALL,
        lane=request.session.hex(),
        state=SessionState.OPEN,
        changed_at=gateway.clock(),
    )
    return gateway.ledger.write_with_retry(lambda tx: store.enter(tx, session), store.locks_of(session.principal))
