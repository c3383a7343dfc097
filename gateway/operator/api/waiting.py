"""Holds a request open until an operation is decided or its outcome is known."""

import asyncio
import re

from gateway.core.operation import Operation, State
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.ledger import operations
from gateway.operator.api.routing import ApiError, ApiRequest
from gateway.times import SECOND, parse_duration

LONGEST_SECONDS = 60
# Any replica may change the operation, so only the ledger can tell.
_POLL_SECONDS = 0.2


def seconds_in(wait: str) -> float:
    """Reads `?wait=`. A longer wait is cut to the longest. Raises ApiError."""
    if number := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)|(0)(?:ms|[smhd])", wait):
        return min(float(number[1] or number[2]), LONGEST_SECONDS)
    try:
        return min(parse_duration(wait) / SECOND, LONGEST_SECONDS)
    except ValueError:
        raise ApiError(400, "wait must be a number of seconds, or a duration such as 500ms or 30s") from None


def _is_pending(tx: Transaction, operation_id: str) -> bool:
    if (operation := operations.get(tx, operation_id)) is None:
        return False
    if operation.state is State.HELD:
        return not approval_store.approved_among(tx, [operation])
    return operation.state in (State.SENT, State.AWAITING_INPUT) or operation.in_doubt


async def while_pending(request: ApiRequest, operation: Operation, seconds: float) -> None:
    """Also ends when the caller hangs up, or the gateway stops. Raises ApiError and LedgerUnavailable."""
    gateway, loop, share = request.gateway, asyncio.get_running_loop(), ("waits", request.principal.name)
    deadline, most = loop.time() + seconds, gateway.config.limits.calls_in_flight
    waits = gateway.limiter.hold(share)
    try:
        while await gateway.ledger.read(lambda tx: _is_pending(tx, operation.id)):
            if waits > most:
                raise ApiError(429, f"this caller has {most} waits open already (limits.calls_in_flight)")
            # The more waits a caller has open, the less often each looks, so that they cannot crowd out other reads.
            look_at = loop.time() + max(_POLL_SECONDS, gateway.limiter.held(*share) / 200)
            while loop.time() < look_at:
                await asyncio.sleep(min(_POLL_SECONDS, deadline - loop.time()))
                if loop.time() >= deadline or gateway.stopping or await request.http.is_disconnected():
                    return
    finally:
        gateway.limiter.release(share)
