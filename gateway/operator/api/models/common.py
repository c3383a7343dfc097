"""The values and parts that many answers have."""

from typing import Annotated, Any, NotRequired

from pydantic import Field, InstanceOf, WithJsonSchema
from typing_extensions import TypedDict

from gateway.protocol.jsonvalue import Number

Time = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]
Amount = Annotated[InstanceOf[Number], WithJsonSchema({"type": "number"})]
Contents = Annotated[Any, Field(description="Any JSON, masked. Null if there is none, or it is withheld or pruned.")]
Withheld = Annotated[str, Field(description="Why this caller is not shown what the calls carried.")]
Binary = Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]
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
