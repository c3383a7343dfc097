"""A rule's `before`, `verify`, `learn` and `expect`: reads of the real state before and after a write."""

import json
from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import Field, with_config

from gateway.config import fields
from gateway.config.conditions import ON_CALL
from gateway.config.fields import (
    Arguments,
    Duration,
    FieldProblems,
    MayBeEmpty,
    NamedExpressions,
    Section,
    Shorthand,
    given_schema,
)

Expect = Annotated[NamedExpressions, fields.as_pairs(dict[str, fields.BeforeValue]), MayBeEmpty]
WHOLE_RESULT = ""
"""The name under which `verify.result` keeps one expression that gives the whole result."""


def _same_names(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if not all(isinstance(name, str) and name and not name.startswith("args.") for name in value):
        raise ValueError("a list here takes names of arguments, as in [order_id] (or write {id: args.order_id})")
    return {name: f"args.{name}" if name.isidentifier() else f"args[{json.dumps(name)}]" for name in value}


def _one_or_more(value: Any) -> Any:
    if value is None:
        raise ValueError("this is empty (fill it in, or remove it)")
    return [] if value is False else value if isinstance(value, list) else [value]


_OrNames = Shorthand(_same_names, lambda schema: [schema, {"type": "array", "items": {"type": "string"}}])
"""`[order_id]` is short for `{order_id: args.order_id}`."""
_OrWhole = Shorthand(
    lambda value: {WHOLE_RESULT: value} if isinstance(value, str) else value,
    lambda schema: [schema, {"type": "string"}],
)


class Probe(Section):
    tool: fields.Line
    args: Annotated[
        NamedExpressions, fields.as_pairs(dict[str, fields.CallValue], sort=True), _OrNames, MayBeEmpty
    ] = ()
    upstream: fields.Name | None = None
    """None for the write's own upstream."""


class Before(Probe):
    require: fields.BeforeCondition | None = None
    ignore: Arguments = ()
    """Fields of the probe's answer that may change without voiding an approval."""


class Comparison(Probe):
    """A read that is made before a write and after it. Under `learn` it only gathers evidence."""

    ignore: Arguments = ()
    """Fields of the answer that change by themselves."""

    @property
    def name(self) -> str:
        """Names the read in the ledger, so that what `learn` saw still counts once it has become `verify`."""
        return json.dumps([self.upstream, self.tool, {name: value.source for name, value in self.args}])


Learn = Annotated[
    tuple[Comparison, ...],
    Field(max_length=3),
    Shorthand(_one_or_more, lambda schema: [schema, schema["items"], {"const": False}]),
]


@with_config(
    json_schema_extra={
        "if": given_schema("absent"),
        "then": given_schema("absent_after"),
        "anyOf": [given_schema("applied"), given_schema("compare")],
    }
)
class Verify(Comparison):
    args: Annotated[
        NamedExpressions, fields.as_pairs(dict[str, fields.SentValue], sort=True), _OrNames, MayBeEmpty
    ] = ()
    """Unlike those of `before`, these can use the write's result, unless the probe compares."""
    compare: bool = False
    applied: fields.StateCondition | None = None
    absent: fields.StateCondition | None = None
    absent_after: Duration | None = None
    result: Annotated[NamedExpressions, fields.as_pairs(dict[str, fields.ResultValue]), _OrWhole, MayBeEmpty] = ()

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        if "absent" in given and "absent_after" not in given:
            yield ("absent",), "a slow write may still land (add absent_after, the longest that one can take)"
        if "applied" not in given and "compare" not in given:
            yield (), _NEEDS_A_TEST

    def finish(self, given: Collection[str]) -> Self:
        if not (self.compare or self.applied):
            raise ValueError(_NEEDS_A_TEST)
        if self.compare and self.applied:
            raise ValueError("compare and applied are two ways to tell that the effect is there (remove one)")
        if self.ignore and not self.compare:
            raise ValueError("ignore is for a probe that compares (remove it, or replace applied with compare: true)")
        for name, value in self.args if self.compare else ():
            if late := sorted(value.variables.difference(ON_CALL)):
                raise ValueError(
                    f"compare reads before the write too, so args.{name} cannot use `{late[0]}` "
                    "(for an id that the server makes, compare a read that lists the records)"
                )
        return self


_NEEDS_A_TEST = "needs `compare: true`, or a condition under applied"
