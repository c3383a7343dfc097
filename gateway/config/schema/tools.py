"""The fields of a tool's rule, and of a policy file."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
)

from gateway.config import fields
from gateway.config.checks import Tier
from gateway.config.fields import Duration, OneOrMany, one_of
from gateway.config.rules import Effect, OnRepeat, OnUnknown, Scope
from gateway.config.schema.checks import (
    ApprovalSection,
    BeforeSection,
    ForwardKeySection,
    OwnersSection,
    UndoSection,
    VerifySection,
)
from gateway.config.schema.sections import Arguments, MayBeEmpty, Section, Switch

_Effect = Annotated[Effect, one_of(Effect)]


def _not_empty(value: Any) -> Any:
    """A protection that was left blank, or indented wrongly, must not pass for none."""
    if value is None:
        raise ValueError("this is empty (fill it in, or remove it)")
    return value


_OrFalse = BeforeValidator(lambda value: None if _not_empty(value) is False else value)


class KeySection(Section):
    name: fields.Name | None = None
    of: Annotated[tuple[fields.KeyPart, ...], OneOrMany, Field(min_length=1)]
    compare: Arguments | None = None


class ShortKeySection(Section):
    of: Annotated[Arguments, Field(min_length=1)]


def _key(value: Any) -> KeySection | ShortKeySection:
    return (
        KeySection.model_validate(value) if isinstance(value, dict) else ShortKeySection.model_validate({"of": value})
    )


class SumSection(Section):
    of: fields.KeyPart
    max: fields.Amount
    per: fields.Period = None
    by: fields.KeyPart | None = None
    name: fields.Name | None = None


class CaptureSection(Section):
    arguments: bool = True
    result: bool = True
    rate: fields.Share = 1.0
    max_size: fields.Size = 4 << 10
    mask: Arguments = ()
    mask_patterns: Annotated[tuple[fields.Pattern, ...], OneOrMany] = ()


class RuleFields(Section):
    effect: _Effect = Effect.ONCE
    mode: fields.ModeName | None = None
    key: Annotated[KeySection | ShortKeySection | None, PlainValidator(_key)] = None
    ignore: Arguments = ()
    window: Duration | None = None
    scope: Annotated[Scope, one_of(Scope)] = Scope.RUN
    require_key: bool = False
    many_per_step: bool = False
    on_repeat: Annotated[OnRepeat, one_of(OnRepeat)] | None = None
    on_unknown: Annotated[OnUnknown, one_of(OnUnknown)] = OnUnknown.HOLD_TOOL
    no_effect: fields.AnswerCondition | None = None
    released_by: dict[str, fields.ReleaseCondition] = {}
    answer_within: Duration | None = None
    poll: bool = False
    sums: tuple[SumSection, ...] = ()
    capture: Annotated[CaptureSection | None, Switch] = None
    sensitive: Arguments = ()
    forward_key: Annotated[ForwardKeySection | None, _OrFalse] = None
    tier: Annotated[Tier, one_of(Tier)] | None = None
    allow: Annotated[fields.CallCondition | None, BeforeValidator(_not_empty)] = None
    before: Annotated[BeforeSection | None, _OrFalse] = None
    expect: Annotated[dict[str, fields.BeforeValue], MayBeEmpty] = {}
    verify: Annotated[VerifySection | None, _OrFalse] = None
    approval: Annotated[ApprovalSection | None, Switch] = None
    undo: Annotated[UndoSection | None, _OrFalse] = None
    owners: OwnersSection = OwnersSection()
    shadow_result: Annotated[dict[str, fields.ShadowValue], MayBeEmpty] = {}


class CaseSection(RuleFields):
    when: fields.CallCondition


class RuleSection(RuleFields):
    cases: tuple[CaseSection, ...] = ()

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"effect": value}


class PolicyFile(Section):
    default: _Effect | None = None
    tools: Annotated[dict[str, RuleSection], MayBeEmpty] = {}
