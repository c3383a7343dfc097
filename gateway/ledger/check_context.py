"""What a check is given. `pipeline/checks.py` lists the checks."""

from enum import Enum, auto

from msgspec import Struct

from gateway.config.rules import Rule
from gateway.core.decide import Decision
from gateway.core.identity import Intent, RunContext
from gateway.db.sql import Transaction
from gateway.features.approvals.settings import Tier
from gateway.features.loops.rules import Loop
from gateway.features.probes.rules import NO_PREFLIGHT, Preflight
from gateway.ledger.runs import Run, Spent


class CallKind(Enum):
    READ = auto()
    NEW = auto()
    """A write that is to be sent for the first time."""
    RESEND = auto()
    """An unknown write that the policy says is harmless to send again."""
    LEG = auto()
    """The answer to a write's `input_required` result."""
    UNDO = auto()
    UNDO_RESEND = auto()
    DUPLICATE = auto()
    """A write that the table does not send."""


class CheckContext(Struct, frozen=True):
    tx: Transaction
    """The claim's transaction, in which the run is locked. `tx.now` is the time."""
    kind: CallKind
    intent: Intent
    """Who calls which tool, with which arguments."""
    rule: Rule
    run: Run
    run_context: RunContext
    cost: Spent
    """What the call would add to its run's account."""
    has_limits: bool
    """Whether the run or its principal has any budget."""
    decision: Decision
    """What the table says. Its `operation` is the earlier one that this call is, if any."""
    content: bytes = b""
    """The digest of a write's upstream, tool and arguments."""
    held_back: Decision | None = None
    """What the guards say, if an operation in doubt stands in the way."""
    free: bool = False
    """It is a further leg, or a retry that the gateway invited."""
    preflight: Preflight = NO_PREFLIGHT
    ceiling: Tier | None = None
    """The highest tier that needs no approval."""
    loop: Loop | None = None
    """The loop that this call would carry past its limit."""
