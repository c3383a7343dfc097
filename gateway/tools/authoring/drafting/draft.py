"""A drafted rule, and its line in a YAML file."""

from dataclasses import dataclass

from gateway.config import tool_patterns
from gateway.config.rules import Effect
from gateway.config.yaml_text import scalar
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.text import escaped

_LONGEST_KEY = 1000
OUTCOMES = {
    "no rule": "needs the model's confirmation",
    "repeatable": "is sent, whatever it does",
    "by case": "depends on its arguments",
    "once, confirm": "needs the model's confirmation",
    "once": "gets the first answer",
    "idempotent": "is sent",
    "read": "is sent",
}
"""What becomes of an identical call under each kind of draft, the risky ones first."""


@dataclass(frozen=True)
class Draft:
    fields: JsonObject
    """The rule as a policy spells it. It always has an `effect`."""
    reason: str

    @property
    def effect(self) -> Effect:
        return Effect(self.fields["effect"])


def label_of(draft: Draft | None) -> str:
    if draft is None:
        return "no rule"
    return "by case" if "cases" in draft.fields else "once, confirm" if "on_repeat" in draft.fields else draft.effect


def review_order(draft: Draft | None) -> int:
    """A key that sorts the risky drafts first."""
    return list(OUTCOMES).index(label_of(draft))


def rule_line(tool: str, draft: Draft | None) -> str:
    """One line for a `tools` section, without its indent. For a tool with no draft, the line is a comment."""
    key = scalar(tool_patterns.literal(tool))
    if len(key) > _LONGEST_KEY:
        return f"# A tool's name is too long for a rule. It starts {scalar(tool[:40])}"
    if draft is None:
        return f"# {key}: {Effect.ONCE}  # no rule: its definition does not say what it does"
    rule = draft.fields if len(draft.fields) > 1 else draft.effect
    return f"{key}: {_flow(rule)}  # {escaped(draft.reason)}"


def _flow(value: Json) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{scalar(name)}: {_flow(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    return scalar(str(value)) if isinstance(value, str) else jsonvalue.encode(value).decode()
