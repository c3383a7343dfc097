"""A rule's `before`, `verify` and `expect`: reads of the real state before and after a write."""

from collections.abc import Collection
from typing import Annotated

from pydantic import with_config

from gateway.config import fields
from gateway.config.fields import (
    Arguments,
    Duration,
    FieldProblems,
    MayBeEmpty,
    NamedExpressions,
    Section,
    given_schema,
)

Expect = Annotated[NamedExpressions, fields.as_pairs(dict[str, fields.BeforeValue]), MayBeEmpty]


class Probe(Section):
    tool: fields.Line
    args: Annotated[NamedExpressions, fields.as_pairs(dict[str, fields.CallValue], sort=True), MayBeEmpty] = ()
    upstream: fields.Name | None = None
    """None for the write's own upstream."""


class Before(Probe):
    require: fields.BeforeCondition | None = None
    ignore: Arguments = ()
    """Fields of the probe's answer that may change without voiding an approval."""


@with_config(json_schema_extra={"if": given_schema("absent"), "then": given_schema("absent_after")})
class Verify(Probe):
    args: Annotated[NamedExpressions, fields.as_pairs(dict[str, fields.SentValue], sort=True), MayBeEmpty] = ()
    """Unlike those of `before`, these can use the write's result."""
    applied: fields.StateCondition
    absent: fields.StateCondition | None = None
    absent_after: Duration | None = None

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        if "absent" in given and "absent_after" not in given:
            yield ("absent",), "a slow write may still land (add absent_after, the longest that one can take)"
