"""A tool's rule: the fields that it can have, and the digest that names it."""

import dataclasses
import hashlib
import json
import string
from collections.abc import Collection, Mapping
from dataclasses import MISSING, field, is_dataclass
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, with_config

from gateway.config import fields
from gateway.config.conditions import Expression
from gateway.config.fields import (
    ArgumentPath,
    Arguments,
    Choice,
    Duration,
    FieldProblems,
    NamedExpressions,
    NotEmpty,
    OneOrMany,
    OrFalse,
    Section,
    Switch,
    given_schema,
)
from gateway.features.approvals.settings import AfterApproval, Approval, OwnersByRole, Tier
from gateway.features.budgets.settings import Sum
from gateway.features.modes.settings import Mode, ShadowResult
from gateway.features.probes.settings import Before, Comparison, Expect, Learn, Probe, Verify
from gateway.features.undo.settings import Undo, UndoKind

_PROTOCOL_HEADERS = ("mcp-", "content-", "accept", "host", "authorization", "transfer-encoding", "connection")


def key_part_text(part: ArgumentPath | Expression) -> str:
    return ".".join(part) if isinstance(part, tuple) else part.source


class Effect(Choice):
    """In order of rising caution."""

    READ = "read"
    IDEMPOTENT = "idempotent"
    REPEATABLE = "repeatable"
    ONCE = "once"
    DENY = "deny"


class Scope(Choice):
    RUN = "run"
    PRINCIPAL = "principal"


class OnRepeat(Choice):
    REPLAY = "replay"
    REFUSE = "refuse"
    CONFIRM = "confirm"


class OnUnknown(Choice):
    HOLD_TOOL = "hold_tool"
    HOLD_RUN = "hold_run"
    CONTINUE = "continue"


class BusinessKey(Section, kw_only=False):
    parts: Annotated[tuple[fields.KeyPart, ...], OneOrMany, Field(min_length=1)] = field(metadata={"alias": "of"})
    name: fields.Name | None = None
    compare: Arguments | None = None


class _ShortKey(Section):
    """`key: [a, b]` names arguments, where `key: {of: [args.a, args.b]}` takes expressions."""

    of: Annotated[Arguments, Field(min_length=1)]


def _parse_key(value: Any) -> BusinessKey:
    return BusinessKey.parse(value) if isinstance(value, dict) else BusinessKey(_ShortKey.parse({"of": value}).of)


_Key = Annotated[BusinessKey | None, PlainValidator(_parse_key, BusinessKey | Arguments | None)]


def _unreserved_header(name: str) -> str:
    if name.lower().startswith(_PROTOCOL_HEADERS):
        raise ValueError("the protocol needs this header (name the server's own, such as Idempotency-Key)")
    return name.lower()


@with_config(json_schema_extra={"oneOf": [given_schema("arg"), given_schema("header")]})
class ForwardKey(Section):
    """Where the upstream takes its own idempotency key, and how long it remembers one."""

    arg: fields.Argument | None = None
    header: Annotated[fields.HeaderName, AfterValidator(_unreserved_header)] | None = None
    within: Duration | None = None
    retries: Annotated[int, Field(ge=0, le=5)] = 0
    """How often the gateway sends a write in doubt again by itself, while its caller waits."""
    replays_errors: bool = False
    """The server stores an error under the key, so a new try needs a new key."""

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        if ("arg" in given) == ("header" in given):
            yield (), "needs either arg or header, to say where the server takes its idempotency key"
        if "retries" in given and "within" not in given:
            yield ("retries",), "a second send is safe only while the server remembers the key (add within)"

    @property
    def slot(self) -> str:
        """Where the key is put, as the ledger records it."""
        return f"arg {'.'.join(self.arg)}" if self.arg else f"header {self.header}"


class Capture(Section):
    """What the call log keeps of a call's arguments and result."""

    arguments: bool = True
    result: bool = True
    rate: fields.Fraction = 1.0
    max_size: fields.Size = 4 << 10
    mask: Arguments = ()
    mask_patterns: Annotated[tuple[fields.Pattern, ...], OneOrMany] = ()


_Never = fields.Shorthand(lambda value: "false" if value is False else value, lambda schema: [schema, {"const": False}])
ErrorWhen = Annotated[Annotated[fields.AnswerCondition, _Never] | None, NotEmpty]
"""`false` is a condition that never holds, where leaving the field out gives the default for `once` tools."""


class RuleFields(Section, kw_only=False):
    """The schema of a rule: every field that a rule, or one of its cases, can set.

    To add a setting, declare its Section in `features/NAME/settings.py` and add one line here, with a default. It then
    loads, can be set in `cases`, is in the JSON Schema and the digest, and is read as `call.rule.NAME`.
    """

    effect: Effect = Effect.ONCE
    mode: Mode | None = None
    key: _Key = None
    ignore: Arguments = ()
    window: Duration | None = None
    scope: Scope = Scope.RUN
    require_key: bool = False
    many_per_step: bool = False
    on_repeat: OnRepeat | None = None
    on_unknown: OnUnknown = OnUnknown.HOLD_TOOL
    error_when: ErrorWhen = None
    no_effect: fields.AnswerCondition | None = None
    released_by: Annotated[NamedExpressions, fields.as_pairs(dict[str, fields.ReleaseCondition])] = ()
    answer_within: Duration | None = None
    poll: bool = False
    sums: tuple[Sum, ...] = ()
    capture: Annotated[Capture | None, Switch] = None
    sensitive: Arguments = ()
    subject: Annotated[fields.CallValue | None, OrFalse] = None
    forward_key: Annotated[ForwardKey | None, OrFalse] = None
    tier: Tier | None = None
    allow: Annotated[fields.CallCondition | None, NotEmpty] = None
    before: Annotated[Before | None, OrFalse] = None
    expect: Expect = ()
    verify: Annotated[Verify | None, OrFalse] = None
    learn: Learn = ()
    approval: Annotated[Approval | None, Switch] = None
    undo: Annotated[Undo | None, OrFalse] = None
    owners: OwnersByRole = ()
    shadow_result: ShadowResult = ()


class Rule(RuleFields):
    """A loaded rule. Each of its cases is a whole Rule too: this one, with the case's fields laid over it."""

    cases: tuple[tuple[Expression, "Rule"], ...] = ()
    origin: str | None = field(default=None, compare=False, repr=False)
    """The file and line, or None for a tool that no rule names."""
    conflict: tuple[str, ...] = ()
    """The patterns that tie for this tool, which is why it is denied."""

    def is_above(self, ceiling: Tier) -> bool:
        """Whether a call needs approval under this autonomy ceiling. A rule with no tier is above every ceiling."""
        return self.tier is None or self.tier.rank > ceiling.rank

    @cached_property
    def digest(self) -> str:
        """Names this version of the rule. Moving the rule in its file changes nothing."""
        return settings_digest(self, DIGEST_FORMATS)[:16]

    @cached_property
    def shape(self) -> str:
        """What the rule says about identity (the effect, `ignore` and `key`), as the ledger stores it."""
        parts = [part.source if isinstance(part, Expression) else part for part in self.key.parts] if self.key else []
        key = [self.key.name, parts] if self.key else None
        return json.dumps([self.effect, self.ignore, key], separators=(",", ":"))

    @cached_property
    def stops_repeats(self) -> bool:
        """Whether an identical call with no key or step is stopped even though the first answer was heard."""
        return self.effect is Effect.ONCE or self.on_repeat is OnRepeat.CONFIRM

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        """The reads that are made before a write and after it. `learn` is idle where there is a `verify`."""
        if self.verify:
            return (self.verify,) if self.verify.compare else ()
        return self.learn

    @property
    def probes(self) -> tuple[Probe, ...]:
        return (*(probe for probe in (self.before, self.verify) if probe), *self.learn)

    @property
    def alone_in_step(self) -> bool:
        """Whether a step can hold only one write to this tool, whatever its arguments."""
        return self.effect is Effect.ONCE and not self.many_per_step

    @property
    def variants(self) -> tuple["Rule", ...]:
        """This rule and the rule of each of its cases."""
        return (self, *(rule for _, rule in self.cases))

    @property
    def write_variants(self) -> tuple["Rule", ...]:
        return tuple(variant for variant in self.variants if variant.effect not in (Effect.READ, Effect.DENY))


# Ledgers store digests, and an approval is void once its rule's digest changes. So never edit the text outside the
# braces, and add nothing for a new setting: `_digest_text` appends what a format does not name, unless it is default.
DIGEST_FORMATS: dict[type, str] = {
    Rule: "Rule(effect={effect}, mode={mode}, key={key}, ignore={ignore}, window={window}, scope={scope}, "
    "require_key={require_key}, many_per_step={many_per_step}, on_repeat={on_repeat}, on_unknown={on_unknown}, "
    "no_effect={no_effect}, released_by={released_by}, answer_within={answer_within}, poll={poll}, sums={sums}, "
    "capture={capture}, sensitive={sensitive}, forward_key={forward_key}, tier={tier}, allow={allow}, "
    "before={before}, expect={expect}, verify={verify}, approval={approval}, undo={undo}, owners={owners}, "
    "shadow_result={shadow_result}, cases={cases}, conflict={conflict})",
    Approval: "Approval(when={when}, expires={expires}, then={then}, by={by}, min_review={min_review})",
    Before: "Before(tool={tool}, args={args}, upstream={upstream}, require={require}, ignore={ignore})",
    BusinessKey: "BusinessKey(parts={parts}, name={name}, compare={compare})",
    Capture: "Capture(arguments={arguments}, result={result}, rate={rate}, max_size={max_size}, mask={mask}, "
    "mask_patterns={mask_patterns})",
    Expression: "Expression(source={source})",
    ForwardKey: "ForwardKey(arg={arg}, header={header}, within={within})",
    Sum: "Sum(name={name}, of={of}, max={max}, per={per}, by={by})",
    Undo: "Undo(kind={kind}, tool={tool}, args={args}, upstream={upstream}, task={task}, within={within})",
    Verify: "Verify(tool={tool}, args={args}, upstream={upstream}, applied={applied}, absent={absent}, "
    "absent_after={absent_after})",
    AfterApproval: "Then",
    Effect: "Effect",
    Mode: "Mode",
    OnRepeat: "OnRepeat",
    OnUnknown: "OnUnknown",
    Scope: "Scope",
    Tier: "Tier",
    UndoKind: "UndoKind",
}


def settings_digest(value: object, formats: Mapping[type, str]) -> str:
    return hashlib.sha256(_digest_text(value, formats).encode(errors="replace")).hexdigest()


def _digest_text(value: object, formats: Mapping[type, str]) -> str:
    def text(item: object) -> str:
        return _digest_text(item, formats)

    match value:
        case StrEnum():
            return f"<{formats.get(type(value), '')}.{value.upper()}: {value.value!r}>"
        case tuple():
            return f"({', '.join(map(text, value))}{',' if len(value) == 1 else ''})"
        case list():
            return f"[{', '.join(map(text, value))}]"
        case dict():
            return "{" + ", ".join(f"{text(key)}: {text(item)}" for key, item in value.items()) + "}"
        case set() | frozenset():
            return text(sorted(map(text, value)))
    if not is_dataclass(value):
        return repr(value)
    template = formats.get(type(value), "")
    named = {name: text(getattr(value, name)) for _, name, _, _ in string.Formatter().parse(template) if name}
    added = {}
    for setting in dataclasses.fields(value):
        default = setting.default if setting.default_factory is MISSING else setting.default_factory()
        if setting.compare and setting.name not in named and getattr(value, setting.name) != default:
            added[setting.name] = getattr(value, setting.name)
    return template.format_map(named) + (text(sorted(added.items())) if added else "")
