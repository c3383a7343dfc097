"""A caller's wait for an operation's outcome, here or on another replica."""

import asyncio
import contextlib
from collections.abc import Callable

from gateway.core.operation import Operation, State
from gateway.db.database import LedgerUnavailable
from gateway.ledger import delivery, queries
from gateway.ledger.delivery import Waiter
from gateway.ledger.queries import StoredOperation
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.feed import Feed, RecordedResult

_FIRST_LOOK_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.25
_INVITATION_SECONDS = 1
_RETURN_SECONDS = 2
_DELIVERY_SECONDS = 5


class WaiterRegistration:
    """A caller's place among an operation's waiters. It is given up exactly once, in one of these ways."""

    def __init__(self, exchange: Exchange, operation: Operation | None, waiter: Waiter) -> None:
        self._exchange = exchange
        self._operation = operation
        self._waiter = waiter
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> "WaiterRegistration":
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self.leave()

    def delivered(self, told: Operation) -> None:
        if self._operation and not self._exchange.caller.gone:
            self._operation, waiter = None, self._waiter
            self._exchange.gateway.ledger.write_later(
                lambda tx: delivery.delivered(tx, told, waiter), [told.content], retry=True
            )

    def leave(self, *, invited: bool = False) -> asyncio.Future[bool] | None:
        operation, self._operation, waiter = self._operation, None, self._waiter
        if operation is None:
            return None
        ledger = self._exchange.gateway.ledger
        return ledger.write_with_retry(
            lambda tx: delivery.leave(tx, operation, waiter, invited=invited), [operation.content]
        )

    async def leave_invited(self) -> None:
        """Before `in_progress` is said, so that the retry finds the outcome missed on any replica."""
        if left := self.leave(invited=True):
            await asyncio.wait([left], timeout=_INVITATION_SECONDS)

    def hurry(self) -> None:
        """The outcome is ready. A caller that has stopped reading its stream must not keep others from it."""
        if self._operation and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_DELIVERY_SECONDS, self.leave)

    def leave_after(self, seconds: float) -> None:
        """For a caller that was told to come back in this many seconds for the rest of its stream."""
        moved = WaiterRegistration(self._exchange, self._operation, self._waiter)
        self._operation = None
        asyncio.get_running_loop().call_later(seconds + _RETURN_SECONDS, moved.leave)


async def follow(
    exchange: Exchange, feed: Feed, position: int = 0, *, may_pause: bool = False
) -> RecordedResult | None:
    """Passes a write's stream on to the caller until it lands. None if the upstream paused it first."""
    caller = exchange.caller
    while True:
        if feed.headers is not None and not caller.streaming:
            await caller.open_stream(feed.headers)
        position, events = feed.after(position)
        if events:
            await caller.emit(events)
        elif feed.landing or (may_pause and feed.paused_for):
            return feed.landing
        else:
            await feed.changed()


async def until_ended(
    exchange: Exchange, operation: Operation, enough: Callable[[StoredOperation], bool] | None = None
) -> StoredOperation:
    """Watches the ledger until the operation is no longer in flight, or `enough` holds. It waits out an outage."""
    gateway, pause = exchange.gateway, _FIRST_LOOK_SECONDS
    while True:
        feed = gateway.flights.get(operation.id)
        if feed is None or feed.landing:
            await asyncio.sleep(pause)
        else:
            if feed.has_question and feed.operation.session == exchange.session and not exchange.message.modern:
                # The call that began it has gone, and only this MCP session can give the upstream its answer.
                await exchange.caller.open_stream()
                await exchange.caller.emit(feed.after(feed.passed_on)[1])
            await feed.changed(_LONGEST_PAUSE_SECONDS)
            if feed.landing is None:
                continue
        with contextlib.suppress(LedgerUnavailable):
            stored = await gateway.ledger.read_inline(lambda tx: queries.by_id(tx, operation.id))
            if stored and (stored.operation.state is not State.SENT or (enough and enough(stored))):
                return stored
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
