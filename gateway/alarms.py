"""Timers that nearly never ring, on one of the event loop's. Its own cost several times as much to set and to clear."""

import asyncio
from collections.abc import Callable

_GRAIN_SECONDS = 0.01
_GRAIN_SECONDS_EACH = 1e-5
"""Each waking goes through every alarm, so the more there are, the longer it is put off."""

Ring = Callable[[], object]


class Alarms:
    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = loop or asyncio.get_running_loop()
        self._due: dict[Ring, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = float("inf")

    def set(self, seconds: float, ring: Ring) -> Ring:
        """It may ring 10 ms late, or that for each thousand that are set, and never early. Gives what `clear` takes."""
        due = self._due[ring] = self._loop.time() + seconds
        if due < self._next:
            self._wake_at(due)
        return ring

    def clear(self, ring: Ring) -> None:
        self._due.pop(ring, None)

    def _wake_at(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next, self._timer = moment, self._loop.call_at(moment, self._ring)

    def _ring(self) -> None:
        now, self._next, self._timer = max(self._next, self._loop.time()), float("inf"), None
        ringing = sorted((ring for ring, due in self._due.items() if due <= now), key=self._due.__getitem__)
        if later := [due for due in self._due.values() if due > now]:
            self._wake_at(max(min(later), now + max(_GRAIN_SECONDS, len(later) * _GRAIN_SECONDS_EACH)))
        for ring in ringing:
            if self._due.get(ring, float("inf")) <= now:
                del self._due[ring]
                try:
                    ring()
                except Exception as error:
                    self._loop.call_exception_handler({"message": "an alarm failed", "exception": error})
