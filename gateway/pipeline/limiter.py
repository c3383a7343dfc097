"""Counts what each principal has in flight, and how fast it calls."""

from time import monotonic

from gateway.bounded import BoundedDict
from gateway.config.config import Limits

Share = tuple[str, ...]

_MOST_BUCKETS = 10_000


class Limiter:
    """How much of this process each principal is using. A slow upstream fills only its own share."""

    def __init__(self) -> None:
        self._open: dict[Share, int] = {}
        self._buckets = BoundedDict[str, tuple[float, float]](_MOST_BUCKETS)

    def hold(self, share: Share) -> int:
        """Takes a share, and returns how many now hold it. Each holder must release it."""
        held = self._open[share] = self._open.get(share, 0) + 1
        return held

    def release(self, share: Share) -> None:
        if held := self._open.pop(share) - 1:
            self._open[share] = held

    def held(self, *share: str) -> int:
        return self._open.get(share, 0)

    def within_rate(self, principal: str, limits: Limits) -> bool:
        """A token bucket that holds one second's worth."""
        now, rate = monotonic(), limits.calls_per_second
        tokens, then = self._buckets.get(principal, (rate, now))
        tokens = min(rate, tokens + (now - then) * rate)
        self._buckets.put(principal, (tokens - (tokens >= 1), now))
        return tokens >= 1
