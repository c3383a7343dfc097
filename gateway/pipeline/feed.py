"""What a write in flight has to tell whoever is listening. It never waits for a listener."""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.operation import Operation, State
from gateway.core.outcome import Outcome
from gateway.protocol import sse
from gateway.protocol.headers import RawHeaders

_MOST_BYTES = 16 * 1024 * 1024
_ALWAYS_SENT_AT_ONCE = 64 * 1024
_EVENT_ID = re.compile(r"onceward/(op_[0-9A-Z]{26})/([0-9]{1,12})")


class AttemptResult(Struct, frozen=True, gc=False):
    """What came back from an attempt, and how it came."""

    outcome: Outcome
    status: int | None = None
    headers: RawHeaders = []
    body: bytes = b""
    retry_after: int | None = None


class RecordedResult(Struct, frozen=True, gc=False):
    operation: Operation
    arrival: AttemptResult | None
    """None while the ledger cannot take the outcome. Until it has, no caller may hear it."""


def parse_event_id(event_id: str) -> tuple[str, int] | None:
    """The operation and position in an id that `Feed.add` gave."""
    found = _EVENT_ID.fullmatch(event_id)
    return (found[1], int(found[2])) if found else None


class Feed:
    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.headers: RawHeaders | None = None
        """Set once the upstream answers with a stream."""
        self.paused_for: float | None = None
        """The upstream closed the stream on purpose, and asked to be polled after this many seconds."""
        self.passed_on = 0
        """The position up to which some caller has been given the events."""
        self.on_landing: Callable[[], None] | None = None
        self.landing: RecordedResult | None = None
        self._events: deque[bytes] = deque()
        self._count = 0
        self._last_question = 0
        self._size = 0
        self._changed = asyncio.Event()

    @property
    def undecided(self) -> bool:
        return self.landing is None or self.landing.operation.state is State.SENT

    @property
    def has_question(self) -> bool:
        """The upstream is waiting on a request that no caller has been given."""
        return self._last_question > self.passed_on

    def open(self, headers: RawHeaders) -> None:
        self.headers = headers
        self._wake()

    def add(self, event: sse.Event, *, asks: bool = False) -> None:
        self._count += 1
        if asks:
            self._last_question = self._count
        if event.id is not None:
            # A caller that resumes from this id is recognised by any replica, and kept off the upstream's stream.
            event = replace(event, id=f"onceward/{self.operation.id}/{self._count}".encode())
        self._events.append(event.encode())
        self._size += len(self._events[-1])
        while self._size > _MOST_BYTES and len(self._events) > 1:
            self._size -= len(self._events.popleft())
        self._wake()

    def pause(self, seconds: float) -> None:
        self.paused_for = seconds
        self._wake()

    def land(self, landing: RecordedResult) -> None:
        self.landing = landing
        may_block = self.headers is not None or (landing.arrival and len(landing.arrival.body) > _ALWAYS_SENT_AT_ONCE)
        if self.on_landing and may_block:
            self.on_landing()
        self._wake()

    def after(self, position: int) -> tuple[int, bytes]:
        """The events since `position` that are still kept, and the position that they reach."""
        self.passed_on = self._count
        if position >= self._count:
            return self._count, b""
        wanted = min(self._count - position, len(self._events))
        return self._count, b"".join(self._events[-back] for back in range(wanted, 0, -1))

    async def changed(self, seconds: float | None = None) -> None:
        if seconds is None:
            await self._changed.wait()
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
