"""What one tools/call tells the gateway about its run."""

import re

from msgspec import Struct

from gateway.budgets.limits import Allowance
from gateway.budgets.usage import Usage
from gateway.times import MINUTE

UNNAMED_RUN_IDLE = 30 * MINUTE
UNNAMED = "unnamed"

_NO_LIMITS = Allowance()
_UNNAMED_RUN = re.compile(rf"{UNNAMED}_[0-9A-Z]{{26}}")


def as_named(run: str | None) -> str | None:
    """A caller that passes back the name which a receipt gave to its unnamed run has still named none."""
    return None if run and _UNNAMED_RUN.fullmatch(run) else run


class Visit(Struct, frozen=True, gc=False):
    principal: str
    run: str | None = None
    group: str | None = None
    turn: str | None = None
    usage: Usage | None = None
    traffic: int = 0
    counted: bool = False
    """The call has been counted already, and is only being decided again."""
    lane: str = ""
    """Tells one principal's unnamed runs apart, where each MCP session has its own."""
    trace: str | None = None
    """The id of the caller's own trace, whose spans belong to this run."""
    allowance: Allowance = _NO_LIMITS
    observing: bool = False
    """No limit will really stop it."""

    @property
    def key(self) -> tuple[str, str | None, str]:
        return self.principal, self.run, self.lane
