"""The fields of a rule that look at the real state, ask a person, or undo a write."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, model_validator

from gateway.config import fields
from gateway.config.checks import Approval, Before, ForwardKey, Then, Undo, UndoKind, Verify
from gateway.config.fields import Duration, OneOrMany, one_of
from gateway.config.schema.sections import Arguments, MayBeEmpty, Section
from gateway.times import DAY, HOUR, SECOND

_Problems = Iterator[tuple[tuple[str, ...], str]]
_TAKEN_HEADERS = ("mcp-", "content-", "accept", "host", "authorization", "transfer-encoding", "connection")


class Compiled(Section):
    """A section that stands for one value of a rule."""

    def compiled(self) -> object:
        raise NotImplementedError


class BeforeSection(Compiled):
    tool: fields.Line
    upstream: fields.Name | None = None
    args: Annotated[dict[str, fields.CallValue], MayBeEmpty] = {}
    require: fields.BeforeCondition | None = None
    ignore: Arguments = ()

    def compiled(self) -> Before:
        return Before(self.tool, tuple(sorted(self.args.items())), self.upstream, self.require, self.ignore)


class VerifySection(Compiled):
    tool: fields.Line
    upstream: fields.Name | None = None
    args: Annotated[dict[str, fields.SentValue], MayBeEmpty] = {}
    applied: fields.StateCondition
    absent: fields.StateCondition | None = None
    absent_after: Duration | None = None

    @classmethod
    def problems(cls, given: Collection[str]) -> _Problems:
        if "absent" in given and "absent_after" not in given:
            yield ("absent",), "a slow write may still land (add absent_after, the longest that one can take)"

    def compiled(self) -> Verify:
        args = tuple(sorted(self.args.items()))
        return Verify(self.tool, args, self.upstream, self.applied, self.absent, self.absent_after)


class UndoSection(Compiled):
    tool: fields.Line | None = None
    upstream: fields.Name | None = None
    args: Annotated[dict[str, fields.StateValue], MayBeEmpty] = {}
    kind: Annotated[UndoKind, one_of(UndoKind)] | None = None
    task: fields.Line | None = None
    within: Duration = DAY

    @classmethod
    def problems(cls, given: Collection[str]) -> _Problems:
        if ("tool" in given) == ("task" in given):
            yield (), "needs either tool, for a call that the gateway makes, or task, for what a person must do"

    @model_validator(mode="after")
    def _kind_fits(self) -> Self:
        if self.kind and (self.kind is UndoKind.MANUAL) != (self.task is not None):
            raise ValueError("kind: manual goes with task, and every other kind with tool")
        return self

    def compiled(self) -> Undo:
        kind = self.kind or (UndoKind.REVERSE if self.tool else UndoKind.MANUAL)
        return Undo(kind, self.tool, tuple(sorted(self.args.items())), self.upstream, self.task, self.within)


def _free_header(name: str) -> str:
    if name.lower().startswith(_TAKEN_HEADERS):
        raise ValueError("the protocol needs this header (name the server's own, such as Idempotency-Key)")
    return name.lower()


class ForwardKeySection(Compiled):
    arg: fields.Argument | None = None
    header: Annotated[fields.HeaderName, AfterValidator(_free_header)] | None = None
    within: Duration | None = None

    @classmethod
    def problems(cls, given: Collection[str]) -> _Problems:
        if ("arg" in given) == ("header" in given):
            yield (), "needs either arg or header, to say where the server takes its idempotency key"

    def compiled(self) -> ForwardKey:
        return ForwardKey(self.arg, self.header, self.within)


class ApprovalSection(Compiled):
    when: fields.BeforeCondition | None = None
    expires: Duration = HOUR
    then: Annotated[Then, one_of(Then)] = Then.WAIT
    by: Annotated[tuple[fields.Name, ...], OneOrMany] = ()
    min_review: Duration = 5 * SECOND

    def compiled(self) -> Approval:
        return Approval(self.when, self.expires, self.then, self.by, self.min_review)


class OwnersSection(Compiled):
    business: fields.Line | None = None
    system: fields.Line | None = None
    quality: fields.Line | None = None

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        return {} if value is None else value

    def compiled(self) -> tuple[tuple[str, str], ...]:
        return tuple((role, name) for role, name in self if name)


USUAL_APPROVAL = ApprovalSection().compiled()
"""For a call that only an autonomy ceiling holds."""
