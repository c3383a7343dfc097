"""A run's record, checked and typed. It may come from a file that someone has edited."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from gateway.core.operation import State
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs.safeguards import Safeguards
from gateway.tools.input_files import BadInput
from gateway.tools.reliability.arguments import loose_name

_Count = Annotated[int, msgspec.Meta(ge=0)]
_MOST_COST = Decimal(10) ** 15


class BadRecord(BadInput):
    """A run's record is malformed. `line` counts from 0 within the run's lines."""

    def __init__(self, text: str, line: int = 0) -> None:
        super().__init__(text)
        self.line = line


class EndState(StrEnum):
    """What a run's end state says. Only a run that succeeded or failed counts as judged."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNREAD = "unread"
    NO_END = "no_end"
    SHADOW = "shadow"


class RecordedEnd(Struct, frozen=True):
    holds: bool | None
    detail: str | None = None


class RecordedUsage(Struct, frozen=True):
    calls: _Count = 0
    tokens: _Count = 0
    estimated: bool = False
    cost: Any = None
    unpriced: bool = False

    def __post_init__(self) -> None:
        try:
            sound = self.cost is None or 0 <= Decimal(str(self.cost)) < _MOST_COST
        except InvalidOperation:
            sound = False
        if not sound:
            raise ValueError("the cost must be an amount of dollars")


class RunLine(Struct, frozen=True):
    run: str
    principal: str
    end: list[RecordedEnd]
    shadow: bool
    group: str | None = None
    task: str | None = None
    variant: str | None = None
    owners: dict[str, str] = {}
    started_at: str = ""
    as_of: str = ""
    outcome: str | None = None
    usage: RecordedUsage = RecordedUsage()
    lines: _Count | None = None
    since: str | None = None
    until: str | None = None

    @property
    def identity(self) -> tuple[str, str, str]:
        """The same in every export of one run."""
        return self.principal, self.run, self.started_at


class RuleLine(Struct, frozen=True):
    upstream: str
    tool: str
    effect: str | None = None
    safeguards: Safeguards | None = None


class CallLine(Struct, frozen=True, gc=False):
    tool: str
    decision: str
    cause: str | None = None
    err: bool = False


class StepLine(Struct, frozen=True):
    id: str
    tool: str
    status: str
    unplanned: bool
    planned: bool = False
    """Where the plan has no steps, a write is neither planned nor unplanned."""
    after: list[str] = []
    operations: list[str] = []


class WriteLine(Struct, frozen=True):
    id: str
    upstream: str
    tool: str
    effect: str
    state: str
    content: str | None = None
    step: str | None = None
    check: str = "unchecked"
    undo: str | None = None
    undoes: str | None = None
    owners: dict[str, str] = {}
    shared: bool = False
    arguments: dict[str, Any] | msgspec.UnsetType | None = msgspec.UNSET
    """Unset in a record without contents, and None if the arguments were pruned or too large."""

    @property
    def may_stand(self) -> bool:
        return self.state in (State.SUCCEEDED, State.ERRORED, State.UNKNOWN, State.SENT, State.AWAITING_INPUT)


class ApprovalLine(Struct, frozen=True):
    operation: str
    round: int
    status: str
    formality: bool | None = None


class FailureLine(Struct, frozen=True, rename={"kind": "class"}):
    id: str
    kind: str
    step: str | None = None
    tool: str | None = None


@dataclass(frozen=True, slots=True)
class ParsedRecord:
    head: RunLine
    rules: list[RuleLine]
    calls: list[CallLine]
    steps: list[StepLine]
    writes: list[WriteLine]
    """The agent's writes, without the gateway's own compensating calls."""
    approvals: list[ApprovalLine]
    failures: list[FailureLine]
    undone: frozenset[str]
    """The writes that a compensation has reversed."""
    planner: str | None
    """Who declared the plan that is in force."""

    @property
    def verdict(self) -> EndState:
        head, readings = self.head, [condition.holds for condition in self.head.end]
        if head.shadow:
            return EndState.SHADOW
        if not readings:
            return EndState.NO_END
        if all(readings):
            return EndState.SUCCEEDED
        # Undoing a run makes its reading stale, and that must not take the failure out of the count.
        return EndState.FAILED if False in readings or head.outcome == "compensated" else EndState.UNREAD


_LINE_TYPES: dict[str, type[Struct]] = {
    "run": RunLine,
    "rule": RuleLine,
    "call": CallLine,
    "step": StepLine,
    "operation": WriteLine,
    "approval": ApprovalLine,
    "failure": FailureLine,
}


def record_from(lines: Iterable[JsonObject]) -> ParsedRecord:
    """Checks and types the lines of one run. Raises BadRecord."""
    found: dict[str, list[Any]] = {kind: [] for kind in _LINE_TYPES}
    count, planner = 0, None
    for count, line in enumerate(lines, 1):
        if (kind := str(line.get("type"))) in _LINE_TYPES:
            try:
                found[kind].append(msgspec.convert(line, _LINE_TYPES[kind]))
            except (msgspec.ValidationError, UnicodeError) as error:
                raise BadRecord(f'this "{kind}" line is not as `runs export` writes it: {error}', count - 1) from None
        elif kind == "event" and line.get("kind") == "planned":
            planner = str(line.get("actor"))
        # A later gateway may write other types of line, but one that is nearly ours would go uncounted.
        elif kind != "event" and (close := get_close_matches(loose_name(kind), _LINE_TYPES, 1, 0.8)):
            raise BadRecord(f'unknown type "{kind}" (did you mean "{close[0]}"?)', count - 1)
    if len(found["run"]) != 1:
        raise BadRecord('a record has one line of the type "run", and it comes first')
    head = found["run"][0]
    if head.since or head.until:
        raise BadRecord(f"the record of {head.run} is only a part (export the run by name without --since and --until)")
    if head.lines not in (None, count):
        raise BadRecord(
            f"the record of {head.run} was written with {head.lines} lines, and has {count} (export it again)"
        )
    writes = [write for write in found["operation"] if not write.undoes]
    undone = frozenset(write.undoes for write in found["operation"] if write.undoes and write.state == State.SUCCEEDED)
    return ParsedRecord(
        head, found["rule"], found["call"], found["step"], writes, found["approval"], found["failure"], undone, planner
    )
