"""One side of a comparison: the writes that a run or a person made."""

from dataclasses import dataclass, field

import msgspec

from gateway.core.operation import State
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.reliability.records import BadRecord, Record

_DONE = (State.SUCCEEDED, State.SHADOWED, State.RELEASED)
_IN_DOUBT = (State.UNKNOWN, State.SENT, State.AWAITING_INPUT)
_OPEN = (State.HELD, State.ERRORED)


@dataclass(frozen=True, slots=True, eq=False)
class Act:
    place: str
    """An operation's id, or a file and line."""
    tool: str
    arguments: JsonObject | None
    """None if the ledger no longer has the arguments."""
    upstream: str | None = None
    step: str | None = None
    content: str | None = None
    in_doubt: bool = False
    typed: bool = False
    """A person typed the write into a spreadsheet, so names are compared loosely."""


@dataclass(frozen=True, slots=True)
class Side:
    name: str
    writes: list[Act]
    after: dict[str, list[str]] = field(default_factory=dict)
    """For a step, the steps that must come before it."""
    record: Record | None = None
    open: list[Act] = field(default_factory=list)
    """Writes that count as not made, though an approval may yet send them, or an error may hide their effect."""


def side_of(record: Record) -> Side:
    """The writes of a run, for comparison. Raises BadRecord if the record was exported without contents."""
    steps = {operation: step.id for step in record.steps if step.planned for operation in step.operations}
    done, still_open = [], []
    for write in record.writes:
        if write.arguments is msgspec.UNSET:
            raise BadRecord(f"the record of {record.head.run} has no arguments (export it with --contents)")
        if write.state in (*_DONE, *_IN_DOUBT) and write.id not in record.undone:
            step = steps.get(write.id, write.step)
            done.append(Act(write.id, write.tool, write.arguments, write.upstream, step, write.content, write.state in _IN_DOUBT))
        elif write.state in _OPEN:
            still_open.append(Act(write.id, write.tool, write.arguments, write.upstream, steps.get(write.id, write.step), in_doubt=True))
    return Side(record.head.run, done, {step.id: step.after for step in record.steps if step.after}, record, still_open)
