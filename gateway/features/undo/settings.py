"""A rule's `undo`: the call, or the task for a person, that makes up for a write."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Self

from pydantic import with_config

from gateway.config import fields
from gateway.config.fields import Choice, Duration, FieldProblems, MayBeEmpty, NamedExpressions, Section, given_schema
from gateway.times import DAY


class UndoKind(Choice):
    REVERSE = "reverse"
    """The only kind that leaves no harm behind."""
    NOTICE = "notice"
    COUNTER_ENTRY = "counter_entry"
    MANUAL = "manual"


@with_config(json_schema_extra={"oneOf": [given_schema("tool"), given_schema("task")]})
class Undo(Section):
    kind: Annotated[UndoKind, MayBeEmpty] = UndoKind.REVERSE
    tool: fields.Line | None = None
    args: Annotated[NamedExpressions, fields.as_pairs(dict[str, fields.StateValue], sort=True), MayBeEmpty] = ()
    upstream: fields.Name | None = None
    task: fields.Line | None = None
    """What a person must do."""
    within: Duration = DAY

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        if ("tool" in given) == ("task" in given):
            yield (), "needs either tool, for a call that the gateway makes, or task, for what a person must do"

    def finish(self, given: Collection[str]) -> Self:
        if "kind" in given and (self.kind is UndoKind.MANUAL) != (self.task is not None):
            raise ValueError("kind: manual goes with task, and every other kind with tool")
        return replace(self, kind=UndoKind.MANUAL) if self.task else self
