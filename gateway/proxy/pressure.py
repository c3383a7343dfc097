"""How much of this process each principal is using. A slow upstream fills only its own share."""

from time import monotonic

from gateway.policy.config import Limits

Share = tuple[str, ...]

_MOST_BUCKETS = 10_000


class Pressure:
    def __init__(self) -> None:
        self._open: dict[Share, int] = {}
        self._buckets: dict[str, tuple[float, float]] = {}

    def hold(self, share: Share) -> int:
        """Gives how many hold that share, this one included. Each must release it."""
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
        tokens, then = self._buckets.pop(principal, (rate, now))
        tokens = min(rate, tokens + (now - then) * rate)
        if len(self._buckets) >= _MOST_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        self._buckets[principal] = tokens - (tokens >= 1), now
        return tokens >= 1
