"""Whether a call needs a person's approval, and what that person is shown."""

from dataclasses import dataclass

from gateway.config.conditions import CannotEvaluate
from gateway.config.rules import Rule
from gateway.core.identity import Intent, differing_fields, digest, without
from gateway.features.approvals.settings import DEFAULT_APPROVAL, Approval, Tier
from gateway.features.probes.rules import Preflight
from gateway.features.undo.settings import Undo, UndoKind
from gateway.protocol.jsonvalue import Json, JsonObject, as_object


@dataclass(frozen=True, slots=True)
class ApprovalNeed:
    why: str
    terms: Approval
    intent: Intent
    rule: Rule
    preflight: Preflight

    @property
    def binding(self) -> bytes:
        """A digest of the call, its rule and the state. An approval holds only while this stays the same."""
        intent, preflight = self.intent, self.preflight
        call = (intent.owner, intent.target, intent.tool, intent.arguments)
        return digest(
            "approval", *call, self.rule.digest, self._steady(preflight.before.get("state")), preflight.planned
        )

    def _steady(self, state: Json) -> Json:
        before = self.rule.before
        return without(state, before.ignore) if before and isinstance(state, dict) else state

    def change_since(self, evidence: JsonObject) -> str:
        then, now = (as_object(self._steady(it)) for it in (evidence.get("state"), self.preflight.before.get("state")))
        fields = ", ".join(differing_fields(then, now)[:10])[:200]
        return (
            f"The state has changed since it was last asked for, in {fields}."
            if fields
            else "The state or the rule has changed."
        )

    def evidence(self, *, run: str, goal: str | None, reason: str | None) -> JsonObject:
        intent, rule = self.intent, self.rule
        replaced = (rule.forward_key.arg,) if rule.forward_key and rule.forward_key.arg else ()
        return {
            "principal": intent.principal,
            "run": run,
            "upstream": intent.upstream,
            "tool": intent.tool,
            "arguments": without(intent.arguments, replaced),
            "state": self.preflight.before.get("state"),
            "planned_change": self.preflight.planned or None,
            "goal": goal,
            "reason": reason,
            "rule": {"origin": rule.origin, "digest": rule.digest, "tier": rule.tier, "why": self.why},
            "reversible": rule.undo is not None and rule.undo.kind is UndoKind.REVERSE,
            "undo": _in_words(rule.undo),
        }


def _in_words(undo: Undo | None) -> str:
    if undo is None:
        return "The policy names no way to undo it."
    if undo.kind is UndoKind.REVERSE:
        return f"{undo.tool} undoes it."
    return f"It cannot be undone. What makes up for it ({undo.kind}): {undo.tool or undo.task}"


def need_of(intent: Intent, rule: Rule, preflight: Preflight, ceiling: Tier | None) -> ApprovalNeed | None:
    why = _by_rule(intent, rule, preflight)
    if why is None and ceiling and rule.is_above(ceiling):
        why = f"{f'its tier is {rule.tier}' if rule.tier else 'it has no tier'}, and autonomy ends at {ceiling}"
    return ApprovalNeed(why, rule.approval or DEFAULT_APPROVAL, intent, rule, preflight) if why else None


def _by_rule(intent: Intent, rule: Rule, preflight: Preflight) -> str | None:
    approval = rule.approval
    if approval is None or approval.when is None:
        return "its rule asks for approval" if approval else None
    try:
        return f"`{approval.when.source}` holds" if approval.when.holds(preflight.variables(intent)) else None
    except CannotEvaluate as error:
        return str(error)
