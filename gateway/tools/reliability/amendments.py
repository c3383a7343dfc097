"""Writes a recommended change of policy, as one policy file for each upstream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gateway.config.checks import Tier
from gateway.config.config import Config, UpstreamConfig
from gateway.config.load import LONE_POLICY
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.text import escaped
from gateway.tools.authoring import patterns, yaml_text
from gateway.tools.reliability.safeguards import Safeguards
from gateway.tools.reliability.sources import Written, copy_of, written_rules

_WHOLE = "These rules are whole. Put each under `tools`, in place of any of the same name."
_PARTIAL = "Add these fields to the rules that you have. Used alone, they would replace them (-c gives whole rules)."


@dataclass(frozen=True, slots=True)
class Amendment:
    upstream: str | None
    tool: str
    safeguards: Safeguards | None
    reasons: list[str]
    widen: bool


def policy_changes(amendments: Sequence[Amendment], config: Config | None) -> list[JsonObject]:
    return [
        {
            "upstream": None if name == LONE_POLICY else name,
            "yaml": _file([change for change in amendments if change.upstream == name], config),
        }
        for name in {change.upstream: None for change in amendments}
    ]


def _file(amendments: list[Amendment], config: Config | None) -> str:
    server = config.upstreams.get(amendments[0].upstream or "") if config else None
    rule_texts = written_rules(config, server) if config and server else None
    notes, tools = [_PARTIAL if rule_texts is None else _WHOLE], {}
    for change in amendments:
        rule: JsonObject = (
            {} if change.safeguards and change.safeguards.origin else {"effect": change.safeguards.effect if change.safeguards else "once"}
        )
        if server and rule_texts is not None and change.safeguards:
            rule = copy_of(rule_texts, server.policy.rule_for(change.tool))
        notes.append(f"{change.tool}: {'no longer needs' if change.widen else 'needs'} approval ({'; '.join(change.reasons)})")
        if change.widen and change.safeguards:
            notes += _widen(rule, change.tool, change.safeguards, whole=rule_texts is not None)
        else:
            _narrow(rule, change.safeguards)
        tools[patterns.literal(change.tool)] = rule
    if server and rule_texts is not None:
        notes += _hold_the_rest(tools, amendments, server, rule_texts)
        _add_probes(tools, server, rule_texts)
    return "".join(f"# {escaped(note)}\n" for note in notes) + yaml_text.mapping({"tools": tools})


def _narrow(rule: JsonObject, safeguards: Safeguards | None) -> None:
    for part in (rule, *rule.get("cases", ())):
        if part is rule or "approval" in part:
            terms = {name: value for name, value in as_object(part.get("approval")).items() if name != "when"}
            part["approval"] = terms or True
        if safeguards and safeguards.mode == "observe" and (part is rule or part.get("mode") == "observe"):
            part["mode"] = "enforce"


def _widen(rule: JsonObject, tool: str, safeguards: Safeguards, *, whole: bool) -> Iterator[str]:
    for part in (rule, *rule.get("cases", ())):
        if part is rule or "approval" in part:
            part["approval"] = False
    tier = safeguards.tier or Tier.REVERSIBLE.value
    if safeguards.held_by and safeguards.tier is None:
        if whole:
            rule["tier"] = tier
        else:
            yield f"{tool}: also give it `tier: {tier}`"
    for whose in safeguards.held_by:
        yield f"{tool}: the {whose} needs `autonomy: {tier}` or higher, which frees every tool of that tier"


def _hold_the_rest(
    tools: JsonObject, amendments: list[Amendment], server: UpstreamConfig, rule_texts: Written
) -> Iterator[str]:
    """Requires approval for the other tools that a higher `autonomy` would free."""
    raised = [change.safeguards for change in amendments if change.widen and change.safeguards and change.safeguards.held_by]
    if not raised:
        return
    new = max(Tier(safeguards.tier or Tier.REVERSIBLE).rank for safeguards in raised)
    by_principal = any("principal" in safeguards.held_by for safeguards in raised)
    old = server.autonomy.rank if server.autonomy and not by_principal else Tier.READ.rank
    for name in {name: None for layer in server.policy.layers for name in layer.rules if name not in tools}:
        rule = server.policy.rule_for(name)
        if any(variant.tier and old < variant.tier.rank <= new for variant in rule.variants):
            _narrow(tools.setdefault(name, copy_of(rule_texts, rule)), None)
            yield f"{name}: needs approval (these runs do not speak for it, and a higher `autonomy` would free it)"


def _add_probes(tools: JsonObject, server: UpstreamConfig, rule_texts: Written) -> None:
    """Copies the rules of the probes' tools, because `policy check` must see that each is a read."""
    pending = list(tools)
    for name in pending:
        for probe in (probe for rule in server.policy.rule_for(name).variants for probe in (rule.before, rule.verify) if probe):
            if probe.upstream in (None, server.name) and probe.tool not in tools:
                tools[probe.tool] = copy_of(rule_texts, server.policy.rule_for(probe.tool))
                pending.append(probe.tool)
