"""A run's plan: its steps, their order, and what must hold before and after. A plan can only narrow the policy."""

import graphlib
import itertools
import re
from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gateway.config import conditions
from gateway.config.conditions import Expression
from gateway.config.fields import GivenName, as_list, matches_tool, suggestion
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject

_MOST_CONDITIONS = 50
_MOST_HINTS = 20

REMOVED_CONDITION = "false // removed"
"""The `require` of a condition that has lost its values. Its probe is never sent."""


def _compiles(source: str) -> str:
    conditions.compile_expression(source, conditions.ON_BEFORE)
    return source


def _one_pattern(text: str) -> str:
    if re.search(r"[,;\s]", text):
        raise ValueError("no tool has such a name (write several as a list, as in [refund, ship])")
    return text


def _no_split_number(arguments: JsonObject) -> JsonObject:
    if any(value is None and name.isdigit() for name, value in arguments.items()):
        raise ValueError("a comma has split a number in two (write plain digits, as in 1000.50)")
    return arguments


def _must_be_list(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list (in YAML, start each entry with a dash)")
    return value


_Names = Annotated[tuple[GivenName, ...], BeforeValidator(as_list)]
_Patterns = Annotated[tuple[Annotated[GivenName, AfterValidator(_one_pattern)], ...], BeforeValidator(as_list)]
_Arguments = Annotated[dict[str, Any], AfterValidator(_no_split_number)]
_Text = Annotated[str, Field(max_length=4000, pattern=r"^[^\x00]*$")]


class _PlanPart(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _only_known_fields(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if not isinstance(value, dict):
            raise ValueError(f"expected fields, from {', '.join(cls.model_fields)}")
        if value.get("allowed", ()) is None:
            raise ValueError("allowed is empty (write [] to allow no tool, or leave it out to allow all)")
        for name in (name for name in value if name not in cls.model_fields):
            raise ValueError(f'unknown field "{name[:80]}" ({suggestion(name, cls.model_fields, "the fields are")})')
        return {name: item for name, item in value.items() if item is not None}


class Step(_PlanPart):
    id: GivenName
    tool: GivenName
    upstream: GivenName | None = None
    args: _Arguments = {}
    after: _Names = ()

    def difference(self, upstream: str, tool: str, arguments: JsonObject) -> str | None:
        """Why a call is not this step. Arguments that the step does not name may be anything."""
        if tool != self.tool or self.upstream not in (None, upstream):
            return f"calls {self.tool}{f' on {self.upstream}' if self.upstream else ''}"
        wrong = [
            name
            for name, value in self.args.items()
            if name not in arguments or not jsonvalue.same(value, arguments[name])
        ]
        return f"has another value for {', '.join(wrong[:10])}" if wrong else None


class Condition(_PlanPart):
    tool: GivenName
    upstream: GivenName | None = None
    args: _Arguments = {}
    require: Annotated[str, Field(max_length=2000), AfterValidator(_compiles)]

    @property
    def is_removed(self) -> bool:
        return self.require == REMOVED_CONDITION

    @cached_property
    def compiled(self) -> Expression:
        return conditions.compile_expression(self.require, conditions.ON_BEFORE)


class Owners(_PlanPart):
    business: GivenName | None = None
    system: GivenName | None = None
    quality: GivenName | None = None


_Conditions = Annotated[tuple[Condition, ...], Field(max_length=_MOST_CONDITIONS), BeforeValidator(_must_be_list)]


class Plan(_PlanPart):
    goal: _Text | None = None
    task: GivenName | None = None
    variant: GivenName | None = None
    group: GivenName | None = None
    owners: Owners = Owners()
    steps: Annotated[tuple[Step, ...], BeforeValidator(_must_be_list)] = ()
    allowed: _Patterns | None = None
    forbidden: _Patterns = ()
    strict: bool = False
    start: _Conditions = ()
    end: _Conditions = ()
    mode: Literal["shadow"] | None = None

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        for name in (name for name, count in Counter(step.id for step in self.steps).items() if count > 1):
            raise ValueError(f'two steps have the id "{name}" (give each its own)')
        for step in self.steps:
            for name in (name for name in step.after if name not in self.by_id):
                hint = suggestion(name, list(self.by_id)[:_MOST_HINTS], "the steps include")
                raise ValueError(f'the step "{step.id}" comes after "{name}", and there is no such step ({hint})')
        try:
            graphlib.TopologicalSorter({step.id: step.after for step in self.steps}).prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"these steps wait for each other: {', '.join(error.args[1][1:11])}") from None
        return self

    @cached_property
    def by_id(self) -> dict[str, Step]:
        return {step.id: step for step in self.steps}

    @cached_property
    def _index(self) -> dict[str, dict[tuple[str, ...], dict[bytes, list[tuple[int, Step]]]]]:
        """The steps and their positions: by tool, then by the arguments that they name, then by those values."""
        index: dict[str, dict[tuple[str, ...], dict[bytes, list[tuple[int, Step]]]]] = {}
        for place, step in enumerate(self.steps):
            by_values = index.setdefault(step.tool, {}).setdefault(tuple(sorted(step.args)), {})
            by_values.setdefault(jsonvalue.canonical(step.args), []).append((place, step))
        return index

    def matching_steps(self, upstream: str, tool: str, arguments: JsonObject) -> list[Step]:
        """The steps that this call could be, in the plan's order."""
        found = (
            by_values.get(jsonvalue.canonical({name: arguments[name] for name in names if name in arguments}), ())
            for names, by_values in self._index.get(tool, {}).items()
        )
        ordered = sorted(itertools.chain.from_iterable(found), key=lambda entry: entry[0])
        return [step for _, step in ordered if step.upstream in (None, upstream)]

    @property
    def as_json(self) -> JsonObject:
        return self.model_dump(exclude_defaults=True)

    @property
    def owners_by_role(self) -> dict[str, str]:
        return self.owners.model_dump(exclude_none=True)

    def forbids(self, upstream: str, tool: str) -> bool:
        if matches_tool(self.forbidden, upstream, tool):
            return True
        return self.allowed is not None and not matches_tool(self.allowed, upstream, tool)
