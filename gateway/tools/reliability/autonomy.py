"""Recommends which tools should need approval and which no longer do, and writes that change as policy YAML."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ruamel.yaml import YAML

from gateway.config import tool_patterns, yaml_text
from gateway.config.config import ANONYMOUS, Config, UpstreamConfig
from gateway.config.load import LONE_POLICY
from gateway.config.rules import Effect, Rule
from gateway.features.approvals.settings import Tier
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.runs.safeguards import Safeguards, safeguards_of
from gateway.text import escaped, first_few
from gateway.tools.authoring.policy_check import named_rules
from gateway.tools.reliability.gate import FEWEST_TRIALS
from gateway.tools.reliability.trials import ToolUse, Trial

_RuleTexts = dict[str, Any]
_WHOLE_NOTE = "These rules are whole. Put each under `tools`, in place of any of the same name."
_PARTIAL_NOTE = (
    "Add these fields to the rules that you have. Used alone, they would replace them (-c gives whole rules)."
)
ROLES = ("business", "system", "quality")
_Uses = list[tuple[Trial, ToolUse]]


def _rule_texts(config: Config, server: UpstreamConfig) -> _RuleTexts | None:
    """Each rule's YAML as its file has it, so that no variable's value is printed. None if any is not found."""
    files = [(path, as_object(YAML().load(data))) for path, data in config.files.items() if data]
    found = {}
    for name, rule in named_rules(server.policy):
        file, _, line = (rule.origin or "").rpartition(":")
        stem = file.removeprefix("preset:").rpartition("/")[2]
        for root in (root for path, root in files if stem in (path.name, path.stem)):
            tools: Any = as_object(as_object(root.get("upstreams")).get(server.name, root)).get("tools") or {}
            if name in tools and (_rule_key(rule) not in found or str(tools.lc.data.get(name, [-1])[0] + 1) == line):
                found[_rule_key(rule)] = tools[name]
        if _rule_key(rule) not in found:
            return None
    return found


def _rule_key(rule: Rule) -> str:
    """Identifies a rule. The origin is not enough, since rules on one line share it."""
    return f"{rule.origin} {rule.digest}"


def _yaml_of(rule_texts: _RuleTexts, rule: Rule) -> JsonObject:
    found = _plain(rule_texts.get(_rule_key(rule)))
    return found if isinstance(found, dict) else {"effect": rule.effect.value}


def _plain(value: Any) -> Any:
    """A copy of a YAML value without its comments and anchors."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


@dataclass(frozen=True, slots=True)
class RuleChange:
    upstream: str | None
    tool: str
    safeguards: Safeguards | None
    reasons: list[str]
    widen: bool


def policy_changes(changes: Sequence[RuleChange], config: Config | None) -> list[JsonObject]:
    """One policy file for each upstream."""
    files = []
    for name in dict.fromkeys(change.upstream for change in changes):
        text = _policy_file([change for change in changes if change.upstream == name], config)
        files.append({"upstream": None if name == LONE_POLICY else name, "yaml": text})
    return files


def _policy_file(changes: list[RuleChange], config: Config | None) -> str:
    server = config.upstreams.get(changes[0].upstream or "") if config else None
    rule_texts = _rule_texts(config, server) if config and server else None
    notes, tools = [_PARTIAL_NOTE if rule_texts is None else _WHOLE_NOTE], {}
    for change in changes:
        safeguards = change.safeguards
        rule: JsonObject = {}
        if not (safeguards and safeguards.origin):
            rule["effect"] = safeguards.effect if safeguards else "once"
        if server and rule_texts is not None and safeguards:
            rule = _yaml_of(rule_texts, server.policy.rule_for(change.tool))
        needs = "no longer needs" if change.widen else "needs"
        notes.append(f"{change.tool}: {needs} approval ({'; '.join(change.reasons)})")
        if change.widen and safeguards:
            notes += _remove_approval(rule, change.tool, safeguards, whole=rule_texts is not None)
        else:
            _require_approval(rule, safeguards)
        tools[tool_patterns.literal(change.tool)] = rule
    if server and rule_texts is not None:
        notes += _keep_others_held(tools, changes, server, rule_texts)
        _add_probes(tools, server, rule_texts)
    return "".join(f"# {escaped(note)}\n" for note in notes) + yaml_text.mapping({"tools": tools})


def _require_approval(rule: JsonObject, safeguards: Safeguards | None) -> None:
    for part in (rule, *rule.get("cases", ())):
        if part is rule or "approval" in part:
            terms = {name: value for name, value in as_object(part.get("approval")).items() if name != "when"}
            part["approval"] = terms or True
        if safeguards and safeguards.mode == "observe" and (part is rule or part.get("mode") == "observe"):
            part["mode"] = "enforce"


def _remove_approval(rule: JsonObject, tool: str, safeguards: Safeguards, *, whole: bool) -> Iterator[str]:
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


def _keep_others_held(
    tools: JsonObject, changes: list[RuleChange], server: UpstreamConfig, rule_texts: _RuleTexts
) -> Iterator[str]:
    """Requires approval for the other tools that a higher `autonomy` would free."""
    raised = [
        change.safeguards for change in changes if change.widen and change.safeguards and change.safeguards.held_by
    ]
    if not raised:
        return
    new = max(Tier(safeguards.tier or Tier.REVERSIBLE).rank for safeguards in raised)
    by_principal = any("principal" in safeguards.held_by for safeguards in raised)
    old = server.autonomy.rank if server.autonomy and not by_principal else Tier.READ.rank
    for name in {name: None for name, _ in named_rules(server.policy) if name not in tools}:
        rule = server.policy.rule_for(name)
        if any(variant.tier and old < variant.tier.rank <= new for variant in rule.variants):
            _require_approval(tools.setdefault(name, _yaml_of(rule_texts, rule)), None)
            yield f"{name}: needs approval (these runs do not speak for it, and a higher `autonomy` would free it)"


def _add_probes(tools: JsonObject, server: UpstreamConfig, rule_texts: _RuleTexts) -> None:
    """Copies the rules of the probes' tools, because `policy check` must see that each is a read."""
    pending = list(tools)
    for name in pending:
        variants = server.policy.rule_for(name).variants
        for probe in (probe for rule in variants for probe in rule.probes):
            if probe.upstream in (None, server.name) and probe.tool not in tools:
                tools[probe.tool] = _yaml_of(rule_texts, server.policy.rule_for(probe.tool))
                pending.append(probe.tool)


def recommend_autonomy(
    trials: Sequence[Trial], tasks: list[JsonObject], *, passed: bool, config: Config | None
) -> JsonObject:
    """The report's advice on approval. A tool is freed only if a gate has `passed`.

    With a `config`, its rules are used in place of those in the records.
    """
    by_tool: dict[tuple[str, str], _Uses] = {}
    for trial in trials:
        for use in filter(None, (_use_under_config(config, trial, use) if config else use for use in trial.uses)):
            by_tool.setdefault((use.upstream or "", use.tool), []).append((trial, use))
    wavering = {task["task"] for task in tasks if task["wavers"]}
    misused = {incident.tool for trial in trials for incident in (*trial.unnecessary, *(trial.violations or ()))}
    held_back, freed, changes = [], [], []
    for (upstream, tool), uses in sorted(by_tool.items()):
        known = [use.safeguards for _, use in uses if use.safeguards]
        # Records differ by principal and by age. Amend the rule that holds the fewest calls.
        safeguards = min(known, key=lambda rule: (rule.always_held, rule.mode != "observe"), default=None)
        row = {"upstream": upstream or None, "tool": tool, "rule": safeguards and safeguards.origin}
        if reasons := [*_reasons_from_results(uses, wavering), *_reasons_from_policy(known)]:
            held = bool(safeguards and safeguards.always_held)
            held_back.append(row | {"reasons": reasons, "already_held": held})
            changes += [] if held else [RuleChange(upstream or None, tool, safeguards, reasons, widen=False)]
        elif passed and safeguards and tool not in misused and (runs := _runs_in_favour(uses, known)):
            reasons = [f"{runs} judged runs wrote with it, and all succeeded"]
            freed.append(row | {"reasons": reasons})
            changes.append(RuleChange(upstream or None, tool, safeguards, reasons, widen=True))
    owners = {pair for trial in trials for pair in trial.owners}
    used = (use.safeguards for uses in by_tool.values() for _, use in uses if use.safeguards)
    owners |= {pair for safeguards in used for pair in safeguards.owners.items()}
    return {
        "back_to_approval": {
            "tasks": [task for task in tasks if task["successes"] < task["trials"]],
            "operations": held_back,
        },
        "may_widen": freed,
        "owners": {role: sorted(name for owner_role, name in owners if owner_role == role) for role in ROLES},
        "policy_changes": policy_changes(changes, config),
    }


def _use_under_config(config: Config, trial: Trial, use: ToolUse) -> ToolUse | None:
    """The use with the safeguards that `config` gives it, or None if the tool cannot write there.

    The upstream may have to be inferred, since episodes and policy files name none.
    """
    names = list(config.upstreams)
    naming = [name for name in names if config.upstreams[name].policy.rule_for(use.tool).origin]
    if use.upstream in names:
        upstream = use.upstream
    elif len(names) == 1 and (use.upstream is None or names == [LONE_POLICY]):
        upstream = names[0]
    elif use.upstream is None and len(naming) == 1:
        upstream = naming[0]
    else:
        return use
    safeguards = safeguards_of(config, upstream, use.tool, trial.principal or ANONYMOUS)
    # Under `default: read`, a tool that no rule names may still have written, on its server's annotations.
    rule = config.upstreams[upstream].policy.rule_for(use.tool)
    ruled_out = safeguards is None and (rule.origin or rule.effect is Effect.DENY)
    return None if ruled_out else replace(use, upstream=upstream, safeguards=safeguards)


def _reasons_from_results(uses: _Uses, wavering: set[str]) -> Iterator[str]:
    if tasks := sorted({trial.task for trial, _ in uses if trial.task and trial.task in wavering}):
        yield f"results waver in {first_few(tasks, 3)}"
    elif failed := sum(trial.failed for trial, _ in uses):
        yield f"{failed} of the runs that used it failed"
    if any(incident.tool == use.tool for trial, use in uses for incident in trial.critical):
        yield "it had a critical failure"


def _reasons_from_policy(known: list[Safeguards]) -> Iterator[str]:
    if not known:
        yield "no undo or probe is known for it"
        return
    # A draft changes nothing that anyone relies on, so it needs no way back.
    if not all(rule.reversible or rule.tier == "draft" for rule in known):
        yield "cannot be undone"
    if not all(rule.verified for rule in known):
        yield "cannot be verified"
    if not all(rule.shown for rule in known):
        yield "cannot be shown to an approver"


def _runs_in_favour(uses: _Uses, known: list[Safeguards]) -> int:
    """How many judged runs wrote with a tool that now needs approval, or 0 if the tool must not be freed."""
    held = all(rule.mode == "enforce" and rule.always_held for rule in known)
    high = any(rule.tier == "high" for rule in known)
    runs = sum(trial.judged and use.applied for trial, use in uses)
    denied = any(use.denied for _, use in uses)
    return runs if held and not high and not denied and runs >= FEWEST_TRIALS else 0
