"""`elicit`: what the person at a client may decide."""

from typing import Annotated

from gateway.config.fields import Choice, NotEmpty, Shorthand, as_list


class Matter(Choice):
    REPEATS = "repeats"
    UNKNOWNS = "unknowns"
    APPROVALS = "approvals"


_AllOrSome = Shorthand(
    lambda value: [matter.value for matter in Matter if value] if isinstance(value, bool) else as_list(value),
    lambda schema: [schema, schema["items"], {"type": "boolean"}],
)
Elicit = Annotated[Annotated[tuple[Matter, ...], _AllOrSome] | None, NotEmpty]
