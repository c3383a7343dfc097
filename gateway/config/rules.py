"""The compiled policy of one upstream: which rule a call falls under."""

import fnmatch
import hashlib
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from decimal import Decimal
from enum import StrEnum
from functools import cached_property

from gateway.config.checks import Approval, Before, Formulas, ForwardKey, Then, Tier, Undo, UndoKind, Verify
from gateway.config.conditions import Expression, prepare
from gateway.protocol.jsonvalue import JsonObject

ArgumentPath = tuple[str, ...]

_REMEMBERED = 4096


def spelled(part: ArgumentPath | Expression) -> str:
    return ".".join(part) if isinstance(part, tuple) else part.source


class Effect(StrEnum):
    """In order of rising caution."""

    READ = "read"
    IDEMPOTENT = "idempotent"
    REPEATABLE = "repeatable"
    ONCE = "once"
    DENY = "deny"


class Mode(StrEnum):
    ENFORCE = "enforce"
    OBSERVE = "observe"
    SHADOW = "shadow"


class Scope(StrEnum):
    RUN = "run"
    PRINCIPAL = "principal"


class OnRepeat(StrEnum):
    REPLAY = "replay"
    REFUSE = "refuse"


class OnUnknown(StrEnum):
    HOLD_TOOL = "hold_tool"
    HOLD_RUN = "hold_run"
    CONTINUE = "continue"


@dataclass(frozen=True)
class BusinessKey:
    parts: tuple[ArgumentPath | Expression, ...]
    name: str | None = None
    compare: tuple[ArgumentPath, ...] | None = None


@dataclass(frozen=True)
class Sum:
    name: str
    """An upstream's sums of one name, period and `by` value are one total."""
    of: ArgumentPath | Expression
    max: Decimal
    per: int | None
    """None for a run."""
    by: ArgumentPath | Expression | None = None


@dataclass(frozen=True)
class Capture:
    arguments: bool
    result: bool
    rate: float
    max_size: int
    mask: tuple[ArgumentPath, ...]
    mask_patterns: tuple[re.Pattern[str], ...]


@dataclass(frozen=True)
class Rule:
    effect: Effect = Effect.ONCE
    mode: Mode | None = None
    key: BusinessKey | None = None
    ignore: tuple[ArgumentPath, ...] = ()
    window: int | None = None
    scope: Scope = Scope.RUN
    require_key: bool = False
    many_per_step: bool = False
    on_repeat: OnRepeat | None = None
    on_unknown: OnUnknown = OnUnknown.HOLD_TOOL
    no_effect: Expression | None = None
    released_by: tuple[tuple[str, Expression], ...] = ()
    answer_within: int | None = None
    poll: bool = False
    sums: tuple[Sum, ...] = ()
    capture: Capture | None = None
    sensitive: tuple[ArgumentPath, ...] = ()
    forward_key: ForwardKey | None = None
    tier: Tier | None = None
    allow: Expression | None = None
    before: Before | None = None
    expect: Formulas = ()
    verify: Verify | None = None
    approval: Approval | None = None
    undo: Undo | None = None
    owners: tuple[tuple[str, str], ...] = ()
    shadow_result: Formulas = ()
    cases: tuple[tuple[Expression, "Rule"], ...] = ()
    origin: str | None = field(default=None, compare=False, repr=False)
    """The file and line, or None for a tool that no rule names."""
    conflict: tuple[str, ...] = ()
    """The patterns that tie for this tool, which is why it is denied."""

    def for_call(self, arguments: JsonObject, principal: str, run: str | None) -> "Rule":
        """The first case that matches, or this rule. Raises CannotEvaluate."""
        if not self.cases:
            return self
        variables = prepare(args=arguments, principal=principal, run=run or "")
        return next((rule for when, rule in self.cases if when.holds(variables)), self)

    def is_above(self, ceiling: Tier) -> bool:
        """Whether this much autonomy holds it for approval. A rule with no tier is above any."""
        return self.tier is None or self.tier.rank > ceiling.rank

    @cached_property
    def digest(self) -> str:
        """Names this version of the rule. Moving the rule in its file changes nothing."""
        return settings_digest(self, DIGEST_FORMATS)[:16]

    @property
    def alone_in_step(self) -> bool:
        return self.effect is Effect.ONCE and not self.many_per_step

    @property
    def variants(self) -> tuple["Rule", ...]:
        return (self, *(rule for _, rule in self.cases))


class Layer:
    """The `tools` of one file."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = rules
        patterns = sorted((name for name in rules if any(mark in name for mark in "*?[")), key=len, reverse=True)
        self._patterns = [(name, re.compile(fnmatch.translate(name))) for name in patterns]

    def find(self, tool: str) -> Rule | None:
        if tool in self.rules:
            return self.rules[tool]
        matching = [name for name, pattern in self._patterns if pattern.match(tool)]
        if not matching:
            return None
        longest = tuple(name for name in matching if len(name) == len(matching[0]))
        rule = self.rules[longest[0]]
        if any(self.rules[name] != rule for name in longest):
            return Rule(Effect.DENY, origin=rule.origin, conflict=longest)
        return rule


class Policy:
    def __init__(self, layers: Sequence[Layer] = (), default: Effect = Effect.ONCE) -> None:
        """Later layers win."""
        self.default = Rule(default)
        self.layers = tuple(layers)
        self._found: dict[str, Rule] = {}
        self.releasing_tools = frozenset(
            tool
            for layer in layers
            for rule in layer.rules.values()
            for variant in rule.variants
            for tool, _ in variant.released_by
        )

    def rule_for(self, tool: str) -> Rule:
        if tool not in self._found:
            if len(self._found) >= _REMEMBERED:
                self._found.clear()
            named = (layer.find(tool) for layer in reversed(self.layers))
            self._found[tool] = next((rule for rule in named if rule), self.default)
        return self._found[tool]

    def trusting(self, annotations: JsonObject) -> Rule:
        """The rule for a tool that no rule names, where its server's annotations are believed."""
        if self.default.effect is Effect.DENY:
            return self.default
        if annotations.get("readOnlyHint") is True:
            return replace(self.default, effect=Effect.READ)
        if annotations.get("idempotentHint") is True:
            return replace(self.default, effect=Effect.IDEMPOTENT)
        if annotations.get("readOnlyHint") is False and self.default.effect is Effect.READ:
            return replace(self.default, effect=Effect.ONCE)
        return self.default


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
    Effect: "Effect",
    Mode: "Mode",
    OnRepeat: "OnRepeat",
    OnUnknown: "OnUnknown",
    Scope: "Scope",
    Then: "Then",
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
    for setting in fields(value):
        default = setting.default if setting.default_factory is MISSING else setting.default_factory()
        if setting.compare and setting.name not in named and getattr(value, setting.name) != default:
            added[setting.name] = getattr(value, setting.name)
    return template.format_map(named) + (text(sorted(added.items())) if added else "")
