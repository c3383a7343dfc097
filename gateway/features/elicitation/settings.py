"""`elicit`: what the person at a client may decide."""

from typing import Annotated

from pydantic import BeforeValidator

from gateway.config.fields import Choice, NotEmpty, OneOrMany


class Matter(Choice):
    REPEATS = "repeats"
    UNKNOWNS = "unknowns"
    APPROVALS = "approvals"


def _all_or_none(value: object) -> object:
    return [matter.value for matter in Matter if value] if isinstance(value, bool) else value


_Matters = Annotated[tuple[Matter, ...], OneOrMany]
Elicit = Annotated[Annotated[_Matters, BeforeValidator(_all_or_none, bool | _Matters)] | None, NotEmpty]
