"""Cuts off a caller that stops reading its answer or sending its request."""

import asyncio
from collections.abc import Callable

from gateway.telemetry import logs

_PROGRESS_BYTES = 32 * 1024
"""Moving fewer than this is no progress, or a byte now and then would keep a connection for ever."""

_waiting: set["Transfer"] = set()


PATIENCE_SECONDS = 30.0
PATIENCE_WHEN_FULL_SECONDS = 2.0
MOST_BYTES = 128 * 1024 * 1024
"""Once the transfers that are waiting hold more than this together, each gets the shorter patience."""
_LOOK_SECONDS = 0.5


class Transfer:
    """One direction of a connection, while the gateway is waiting for the caller."""

    def __init__(self, fault: str, abort: Callable[[], None]) -> None:
        self.size = 0
        """The bytes that are held until it ends."""
        self._fault = fault
        self._abort = abort
        self._timer: asyncio.TimerHandle | None = None
        self._buffered: Callable[[], int] = int
        self._was_buffered = self._moved = 0
        self._idle = 0.0

    def wait(self, buffered: Callable[[], int] = int) -> None:
        """`buffered` gives how much has been written and is still to be sent."""
        if self._timer is None:
            _waiting.add(self)
            self._buffered, self._was_buffered, self._moved, self._idle = buffered, buffered(), 0, 0
            self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def moved(self, size: int) -> None:
        self._moved += size

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            _waiting.discard(self)

    def _look(self) -> None:
        before, self._was_buffered = self._was_buffered, self._buffered()
        self._moved += max(before - self._was_buffered, 0)
        # Looks are counted, not seconds, so that a pause of the gateway's own is not held against the caller.
        self._idle += _LOOK_SECONDS
        if self._moved >= _PROGRESS_BYTES:
            self._moved, self._idle = 0, 0
        if self._idle >= PATIENCE_SECONDS or (self._idle >= PATIENCE_WHEN_FULL_SECONDS and self._is_in_the_way()):
            logs.warning("caller_too_slow", cause=f"it {self._fault} for {self._idle:g} s", bytes=self._held)
            self.end()
            self._abort()
        else:
            self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    @property
    def _held(self) -> int:
        return max(self.size, self._was_buffered)

    def _is_in_the_way(self) -> bool:
        return self._held > _PROGRESS_BYTES and sum(transfer._held for transfer in _waiting) > MOST_BYTES
