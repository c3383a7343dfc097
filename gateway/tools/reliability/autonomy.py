"""Which tools must go back to approval, which have earned their way out of it, and who must agree."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gateway.config.config import ANONYMOUS, Config
from gateway.config.load import LONE_POLICY
from gateway.config.rules import Effect
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.reliability.amendments import Amendment, policy_changes
from gateway.tools.reliability.gate import FEWEST_TRIALS
from gateway.tools.reliability.safeguards import Safeguards, safeguards_of
from gateway.tools.reliability.trials import Trial, Use

ROLES = ("business", "system", "quality")
_NAMED = 3
_Uses = list[tuple[Trial, Use]]


def autonomy(trials: Sequence[Trial], tasks: list[JsonObject], *, passed: bool, config: Config | None) -> JsonObject:
    """The report's advice on approval. A tool is freed only if a gate has `passed`.

    With a `config`, its rules are used in place of those in the records.
    """
    by_tool: dict[tuple[str, str], _Uses] = {}
    for trial in trials:
        for use in filter(None, (_under(config, trial, use) if config else use for use in trial.uses)):
            by_tool.setdefault((use.upstream or "", use.tool), []).append((trial, use))
    wavering = {task["task"] for task in tasks if task["wavers"]}
    misused = {incident.tool for trial in trials for incident in (*trial.unnecessary, *(trial.violations or ()))}
    held_back, freed, amendments = [], [], []
    for (upstream, tool), uses in sorted(by_tool.items()):
        known = [use.safeguards for _, use in uses if use.safeguards]
        # Records differ by principal and by age. Amend the rule that holds the fewest calls.
        safeguards = min(known, key=lambda rule: (rule.always_held, rule.mode != "observe"), default=None)
        row = {"upstream": upstream or None, "tool": tool, "rule": safeguards and safeguards.origin}
        if reasons := [*_from_results(uses, wavering), *_from_policy(known)]:
            held = bool(safeguards and safeguards.always_held)
            held_back.append(row | {"reasons": reasons, "already_held": held})
            amendments += [] if held else [Amendment(upstream or None, tool, safeguards, reasons, widen=False)]
        elif passed and safeguards and tool not in misused and (runs := _earned(uses, known)):
            reasons = [f"{runs} judged runs wrote with it, and all succeeded"]
            freed.append(row | {"reasons": reasons})
            amendments.append(Amendment(upstream or None, tool, safeguards, reasons, widen=True))
    owners = {pair for trial in trials for pair in trial.owners}
    owners |= {
        pair for tool_uses in by_tool.values() for _, use in tool_uses if use.safeguards for pair in use.safeguards.owners.items()
    }
    return {
        "back_to_approval": {
            "tasks": [task for task in tasks if task["successes"] < task["trials"]],
            "operations": held_back,
        },
        "may_widen": freed,
        "owners": {role: sorted(name for owner_role, name in owners if owner_role == role) for role in ROLES},
        "policy_changes": policy_changes(amendments, config),
    }


def _under(config: Config, trial: Trial, use: Use) -> Use | None:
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


def _from_results(uses: _Uses, wavering: set[str]) -> Iterator[str]:
    if tasks := sorted({trial.task for trial, _ in uses if trial.task and trial.task in wavering}):
        more = f" and {len(tasks) - _NAMED} more" if len(tasks) > _NAMED else ""
        yield f"results waver in {', '.join(tasks[:_NAMED])}{more}"
    elif failed := sum(trial.failed for trial, _ in uses):
        yield f"{failed} of the runs that used it failed"
    if any(incident.tool == use.tool for trial, use in uses for incident in trial.critical):
        yield "it had a critical failure"


def _from_policy(known: list[Safeguards]) -> Iterator[str]:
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


def _earned(uses: _Uses, known: list[Safeguards]) -> int:
    """How many judged runs wrote with a tool that now needs approval, or 0 if the tool must not be freed."""
    held = all(rule.mode == "enforce" and rule.always_held for rule in known)
    high = any(rule.tier == "high" for rule in known)
    runs = sum(trial.judged and use.applied for trial, use in uses)
    denied = any(use.denied for _, use in uses)
    return runs if held and not high and not denied and runs >= FEWEST_TRIALS else 0
