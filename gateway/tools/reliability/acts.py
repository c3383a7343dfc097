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
    """None where the ledger no longer has them."""
    upstream: str | None = None
    step: str | None = None
    content: str | None = None
    in_doubt: bool = False
    typed: bool = False
    """A person typed its names into a spreadsheet, so their spelling is not held against it."""


@dataclass(frozen=True, slots=True)
class Side:
    name: str
    acts: list[Act]
    after: dict[str, list[str]] = field(default_factory=dict)
    """For a step, the steps that must come before it."""
    record: Record | None = None
    open: list[Act] = field(default_factory=list)
    """Writes that count as not made, though an approval may yet send them, or an error may hide their effect."""


def side_of(record: Record) -> Side:
    """Raises BadRecord if it was exported without contents."""
    steps = {operation: step.id for step in record.steps if step.planned for operation in step.operations}
    acts, still_open = [], []
    for it in record.writes:
        if it.arguments is msgspec.UNSET:
            raise BadRecord(f"the record of {record.head.run} has no arguments (export it with --contents)")
        if it.state in (*_DONE, *_IN_DOUBT) and it.id not in record.undone:
            step = steps.get(it.id, it.step)
            acts.append(Act(it.id, it.tool, it.arguments, it.upstream, step, it.content, it.state in _IN_DOUBT))
        elif it.state in _OPEN:
            still_open.append(Act(it.id, it.tool, it.arguments, it.upstream, steps.get(it.id, it.step), in_doubt=True))
    return Side(record.head.run, acts, {it.id: it.after for it in record.steps if it.after}, record, still_open)
