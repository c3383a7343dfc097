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
    guards: Safeguards | None
    reasons: list[str]
    widen: bool


def policy_changes(amendments: Sequence[Amendment], config: Config | None) -> list[JsonObject]:
    return [
        {
            "upstream": None if name == LONE_POLICY else name,
            "yaml": _file([it for it in amendments if it.upstream == name], config),
        }
        for name in {it.upstream: None for it in amendments}
    ]


def _file(amendments: list[Amendment], config: Config | None) -> str:
    server = config.upstreams.get(amendments[0].upstream or "") if config else None
    written = written_rules(config, server) if config and server else None
    notes, tools = [_PARTIAL if written is None else _WHOLE], {}
    for it in amendments:
        rule: JsonObject = (
            {} if it.guards and it.guards.origin else {"effect": it.guards.effect if it.guards else "once"}
        )
        if server and written is not None and it.guards:
            rule = copy_of(written, server.policy.rule_for(it.tool))
        notes.append(f"{it.tool}: {'no longer needs' if it.widen else 'needs'} approval ({'; '.join(it.reasons)})")
        if it.widen and it.guards:
            notes += _widen(rule, it.tool, it.guards, whole=written is not None)
        else:
            _narrow(rule, it.guards)
        tools[patterns.literal(it.tool)] = rule
    if server and written is not None:
        notes += _hold_the_rest(tools, amendments, server, written)
        _add_probes(tools, server, written)
    return "".join(f"# {escaped(it)}\n" for it in notes) + yaml_text.mapping({"tools": tools})


def _narrow(rule: JsonObject, guards: Safeguards | None) -> None:
    for part in (rule, *rule.get("cases", ())):
        if part is rule or "approval" in part:
            terms = {name: value for name, value in as_object(part.get("approval")).items() if name != "when"}
            part["approval"] = terms or True
        if guards and guards.mode == "observe" and (part is rule or part.get("mode") == "observe"):
            part["mode"] = "enforce"


def _widen(rule: JsonObject, tool: str, guards: Safeguards, *, whole: bool) -> Iterator[str]:
    for part in (rule, *rule.get("cases", ())):
        if part is rule or "approval" in part:
            part["approval"] = False
    tier = guards.tier or Tier.REVERSIBLE.value
    if guards.held_by and guards.tier is None:
        if whole:
            rule["tier"] = tier
        else:
            yield f"{tool}: also give it `tier: {tier}`"
    for whose in guards.held_by:
        yield f"{tool}: the {whose} needs `autonomy: {tier}` or higher, which frees every tool of that tier"


def _hold_the_rest(
    tools: JsonObject, amendments: list[Amendment], server: UpstreamConfig, written: Written
) -> Iterator[str]:
    """Keeps a higher ceiling from freeing the tools that have earned nothing."""
    raised = [it.guards for it in amendments if it.widen and it.guards and it.guards.held_by]
    if not raised:
        return
    new = max(Tier(it.tier or Tier.REVERSIBLE).rank for it in raised)
    by_principal = any("principal" in it.held_by for it in raised)
    old = server.autonomy.rank if server.autonomy and not by_principal else Tier.READ.rank
    for name in {name: None for layer in server.policy.layers for name in layer.rules if name not in tools}:
        rule = server.policy.rule_for(name)
        if any(it.tier and old < it.tier.rank <= new for it in rule.variants):
            _narrow(tools.setdefault(name, copy_of(written, rule)), None)
            yield f"{name}: needs approval (these runs do not speak for it, and a higher `autonomy` would free it)"


def _add_probes(tools: JsonObject, server: UpstreamConfig, written: Written) -> None:
    """`policy check` must see that each probe is a read."""
    pending = list(tools)
    for name in pending:
        for probe in (it for rule in server.policy.rule_for(name).variants for it in (rule.before, rule.verify) if it):
            if probe.upstream in (None, server.name) and probe.tool not in tools:
                tools[probe.tool] = copy_of(written, server.policy.rule_for(probe.tool))
                pending.append(probe.tool)
