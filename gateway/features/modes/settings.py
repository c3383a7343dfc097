"""The modes that a gateway, an upstream, a tool or a principal can run in, and what shadow mode answers with."""

from typing import Annotated

from pydantic import AfterValidator, WithJsonSchema

from gateway.config import fields
from gateway.config.fields import Choice, MayBeEmpty, NamedExpressions


class Mode(Choice):
    ENFORCE = "enforce"
    OBSERVE = "observe"
    SHADOW = "shadow"


def _only_shadow(mode: Mode) -> Mode:
    if mode is not Mode.SHADOW:
        raise ValueError("a principal's mode can only be shadow (set any other on the gateway, an upstream or a tool)")
    return mode


PrincipalMode = Annotated[Mode, AfterValidator(_only_shadow), WithJsonSchema(fields.words_schema("shadow"))]
ShadowResult = Annotated[NamedExpressions, fields.as_pairs(dict[str, fields.ShadowValue]), MayBeEmpty]
