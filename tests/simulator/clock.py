"""The database's clock, which can jump while the processes' monotonic clocks do not."""

from gateway.db.tables.gateways import LEASE

_EPOCH = 1_800_000_000_000


class WallClock:
    def __init__(self, scheduler):
        self._jumped_at = float("-inf")
        """When the clock last jumped forward, on the monotonic clock."""
        self._scheduler = scheduler
        self._offset = _EPOCH
        self._jumped = 0
        self._jumped_from = []

    def __call__(self):
        return int(self._scheduler.now * 1000) + self._offset

    def jump(self, milliseconds):
        self._jumped_from.append(self())
        self._offset += milliseconds
        self._jumped += abs(milliseconds)
        if milliseconds > 0:
            self._jumped_at = self._scheduler.now

    def alarm(self, milliseconds):
        """A function that says whether the clock has shown that much later than now, even if it has gone back since."""
        due, jumps = self() + milliseconds, len(self._jumped_from)
        return lambda: max([self(), *self._jumped_from[jumps:]]) >= due

    @property
    def leases_agree(self):
        """When the database's clock jumps forward, a lease ends there while its replica still trusts it."""
        return self._scheduler.now > self._jumped_at + LEASE / 1000

    @property
    def travelled(self):
        """Never falls. Between two moments it grows by at least the age that the gateway could work out."""
        return int(self._scheduler.now * 1000) + self._jumped
