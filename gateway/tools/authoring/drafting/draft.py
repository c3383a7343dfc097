"""A drafted rule, and its line in a YAML file."""

from dataclasses import dataclass

from gateway.config import tool_patterns
from gateway.config.rules import Effect
from gateway.config.yaml_text import flow, scalar
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.text import escaped
from gateway.tools.authoring.drafting.vocabulary import Kind

_LONGEST_KEY = 1000
CONFIRMED: JsonObject = {"effect": "once", "on_repeat": "confirm"}
FIELDS: dict[Kind, JsonObject] = {
    Kind.READS: {"effect": "read"},
    Kind.SETS: {"effect": "idempotent"},
    Kind.RUNS: {"effect": "repeatable"},
    Kind.WRITES: CONFIRMED,
    Kind.ADDS: {"effect": "once"},
}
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

    def adding(self, remark: str = "", /, **fields: Json) -> "Draft":
        return Draft(self.fields | fields, f"{self.reason}; {remark}" if remark else self.reason)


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
    return f"{key}: {flow(rule)}  # {escaped(draft.reason)}"
