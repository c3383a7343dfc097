"""Replays recorded calls under two configurations, and finds those that would be treated differently."""

from collections.abc import Sequence

from gateway.config.config import ANONYMOUS, Config, Principal, Role
from gateway.config.rules import Effect
from gateway.core.identity import Intent
from gateway.features.modes.settings import Mode
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.authoring import replay
from gateway.tools.authoring.explain import call_for
from gateway.tools.authoring.policy_diff import rule_changes
from gateway.tools.authoring.recordings import EXECUTED, Recorded


def _admits(config: Config, principal: str) -> bool:
    if principal == ANONYMOUS:
        return config.allow_anonymous or not config.has_agents
    return config.agent_named(principal) is not None


def _turned_away(config: Config, other: Config, intent: Intent) -> str | None:
    """Why the call reaches no rule. A caller that neither side knows is let in, as recordings often name none."""
    if intent.upstream not in config.upstreams:
        return "no_such_upstream"
    if not _admits(config, intent.principal) and _admits(other, intent.principal):
        return "unauthorized"
    agent = config.agent_named(intent.principal)
    if agent and not agent.grant.allows(intent.upstream, intent.tool):
        return "not_granted"
    return None


def _in_its_mode(config: Config, decided: replay.Decided) -> str:
    """A replay enforces every rule, so this says what another mode makes of its decision."""
    intent = decided.call.intent
    upstream, agent = config.upstreams[intent.upstream], config.agent_named(intent.principal)
    rule, _ = call_for(upstream.policy, intent)
    mode = upstream.mode_for(rule, agent or Principal(intent.principal, Role.AGENT))
    if mode is Mode.OBSERVE and decided.stopped:
        return f"{decided.decision} (observe mode)"
    if mode is Mode.SHADOW and rule.effect is not Effect.READ and decided.decision in (EXECUTED, "approval_required"):
        return "shadowed"
    return decided.decision


def _decisions(config: Config, other: Config, calls: Sequence[Recorded]) -> list[str]:
    reasons = [_turned_away(config, other, call.intent) for call in calls]
    decided = iter(replay.replay(config, [call for call, reason in zip(calls, reasons, strict=True) if not reason]))
    return [reason or _in_its_mode(config, next(decided)) for reason in reasons]


def _has_another_rule(old: Config, new: Config, intent: Intent) -> bool:
    if intent.upstream not in old.upstreams or intent.upstream not in new.upstreams:
        return False
    return bool(
        rule_changes(*(config.upstreams[intent.upstream].policy.rule_for(intent.tool) for config in (old, new)))
    )


def report(old: Config, new: Config, calls: Sequence[Recorded]) -> JsonObject:
    changed, same_decision = [], 0
    for call, before, after in zip(calls, _decisions(old, new, calls), _decisions(new, old, calls), strict=True):
        intent = call.intent
        if before == after:
            same_decision += _has_another_rule(old, new, intent)
            continue
        where = {"place": call.place, "run": intent.run, "call": call.index, "upstream": intent.upstream}
        changed.append(where | {"tool": intent.tool, "old": before, "new": after})
    return {"replayed": len(calls), "changed": changed, "alike_under_a_changed_rule": same_decision}
