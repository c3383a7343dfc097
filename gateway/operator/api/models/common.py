"""The values and parts that many answers have."""

from typing import Annotated, Any, NotRequired

from pydantic import Field, InstanceOf, WithJsonSchema
from typing_extensions import TypedDict

from gateway.config.fields import Choice
from gateway.config.rules import Effect
from gateway.features.approvals.settings import AfterApproval
from gateway.features.undo.settings import UndoKind
from gateway.protocol.jsonvalue import Number

Time = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]
Amount = Annotated[InstanceOf[Number], WithJsonSchema({"type": "number"})]
Contents = Annotated[Any, Field(description="Any JSON, masked. Null if there is none, or it is withheld or pruned.")]
Withheld = Annotated[str, Field(description="Why this caller is not shown what the calls carried.")]
Binary = Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]


def _exactly(choices: type[Choice]) -> WithJsonSchema:
    """A choice's own schema is for YAML, where any letter case will do."""
    return WithJsonSchema({"type": "string", "enum": [choice.value for choice in choices]})


EffectName = Annotated[Effect, _exactly(Effect)]
UndoKindName = Annotated[UndoKind, _exactly(UndoKind)]
AfterApprovalName = Annotated[AfterApproval, _exactly(AfterApproval)]
OwnersByRole = dict[str, str]


class Paged(TypedDict):
    next: Annotated[str | None, Field(description="The `cursor` of the next page. Null on the last.")]
    withheld: NotRequired[Withheld]


class ProblemDocument(TypedDict):
    """An error, as RFC 9457 describes it."""

    type: str
    title: str
    status: int
    detail: str
