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
    """Nothing is widened unless a gate has `passed`. With a `config`, its rules stand in for those on record."""
    by_tool: dict[tuple[str, str], _Uses] = {}
    for trial in trials:
        for use in filter(None, (_under(config, trial, it) if config else it for it in trial.uses)):
            by_tool.setdefault((use.upstream or "", use.tool), []).append((trial, use))
    wavering = {it["task"] for it in tasks if it["wavers"]}
    misused = {it.tool for trial in trials for it in (*trial.unnecessary, *(trial.violations or ()))}
    back, wider, amendments = [], [], []
    for (upstream, tool), uses in sorted(by_tool.items()):
        known = [use.safeguards for _, use in uses if use.safeguards]
        # Records differ by principal and by age. The one that is held least is amended, and a lack in any counts.
        guards = min(known, key=lambda it: (it.always_held, it.mode != "observe"), default=None)
        row = {"upstream": upstream or None, "tool": tool, "rule": guards and guards.origin}
        if reasons := [*_from_results(uses, wavering), *_from_policy(known)]:
            held = bool(guards and guards.always_held)
            back.append(row | {"reasons": reasons, "already_held": held})
            amendments += [] if held else [Amendment(upstream or None, tool, guards, reasons, widen=False)]
        elif passed and guards and tool not in misused and (runs := _earned(uses, known)):
            reasons = [f"{runs} judged runs wrote with it, and all succeeded"]
            wider.append(row | {"reasons": reasons})
            amendments.append(Amendment(upstream or None, tool, guards, reasons, widen=True))
    owners = {pair for trial in trials for pair in trial.owners}
    owners |= {
        pair for its in by_tool.values() for _, it in its if it.safeguards for pair in it.safeguards.owners.items()
    }
    return {
        "back_to_approval": {
            "tasks": [it for it in tasks if it["successes"] < it["trials"]],
            "operations": back,
        },
        "may_widen": wider,
        "owners": {role: sorted(name for its, name in owners if its == role) for role in ROLES},
        "policy_changes": policy_changes(amendments, config),
    }


def _under(config: Config, trial: Trial, use: Use) -> Use | None:
    """None if a rule lets the tool write nothing. An episode names no upstream, and a policy file has none."""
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
    guards = safeguards_of(config, upstream, use.tool, trial.principal or ANONYMOUS)
    # Under `default: read`, a tool that no rule names may still have written, on its server's annotations.
    rule = config.upstreams[upstream].policy.rule_for(use.tool)
    ruled_out = guards is None and (rule.origin or rule.effect is Effect.DENY)
    return None if ruled_out else replace(use, upstream=upstream, safeguards=guards)


def _from_results(uses: _Uses, wavering: set[str]) -> Iterator[str]:
    if tasks := sorted({trial.task for trial, _ in uses if trial.task and trial.task in wavering}):
        more = f" and {len(tasks) - _NAMED} more" if len(tasks) > _NAMED else ""
        yield f"results waver in {', '.join(tasks[:_NAMED])}{more}"
    elif failed := sum(trial.failed for trial, _ in uses):
        yield f"{failed} of the runs that used it failed"
    if any(it.tool == use.tool for trial, use in uses for it in trial.critical):
        yield "it had a critical failure"


def _from_policy(known: list[Safeguards]) -> Iterator[str]:
    if not known:
        yield "no undo or probe is known for it"
        return
    # A draft changes nothing that anyone relies on, so it needs no way back.
    if not all(it.reversible or it.tier == "draft" for it in known):
        yield "cannot be undone"
    if not all(it.verified for it in known):
        yield "cannot be verified"
    if not all(it.shown for it in known):
        yield "cannot be shown to an approver"


def _earned(uses: _Uses, known: list[Safeguards]) -> int:
    """The runs that speak for a tool which approval holds now, or 0 if anything speaks against it."""
    held = all(it.mode == "enforce" and it.always_held for it in known)
    high = any(it.tier == "high" for it in known)
    runs = sum(trial.judged and use.applied for trial, use in uses)
    denied = any(use.denied for _, use in uses)
    return runs if held and not high and not denied and runs >= FEWEST_TRIALS else 0
