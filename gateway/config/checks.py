"""The parts of a rule that look at the real state, ask a person, or undo a write."""

from dataclasses import dataclass
from enum import StrEnum

from gateway.config.conditions import Expression

Formulas = tuple[tuple[str, Expression], ...]


class Tier(StrEnum):
    """In order of rising risk."""

    READ = "read"
    DRAFT = "draft"
    REVERSIBLE = "reversible"
    HIGH = "high"

    @property
    def rank(self) -> int:
        return list(Tier).index(self)


class Then(StrEnum):
    WAIT = "wait"
    SEND = "send"


class UndoKind(StrEnum):
    REVERSE = "reverse"
    """The only one that leaves no harm behind."""
    NOTICE = "notice"
    COUNTER_ENTRY = "counter_entry"
    MANUAL = "manual"


@dataclass(frozen=True)
class Probe:
    tool: str
    args: Formulas
    upstream: str | None
    """None for the write's own."""


@dataclass(frozen=True)
class Before(Probe):
    require: Expression | None
    ignore: tuple[tuple[str, ...], ...] = ()
    """Fields of its answer whose change voids no approval."""


@dataclass(frozen=True)
class Verify(Probe):
    applied: Expression
    absent: Expression | None
    absent_after: int | None


@dataclass(frozen=True)
class Undo:
    kind: UndoKind
    tool: str | None
    args: Formulas
    upstream: str | None
    task: str | None
    """What a person must do."""
    within: int


@dataclass(frozen=True)
class ForwardKey:
    arg: tuple[str, ...] | None
    header: str | None
    within: int | None

    @property
    def slot(self) -> str:
        return f"arg {'.'.join(self.arg)}" if self.arg else f"header {self.header}"


@dataclass(frozen=True)
class Approval:
    when: Expression | None
    """None for every call."""
    expires: int
    then: Then
    by: tuple[str, ...]
    min_review: int
