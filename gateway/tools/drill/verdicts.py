"""Judges a trial: whether the run resumed rightly, with no duplicate and an honest settlement."""

from collections.abc import Iterator
from itertools import groupby

from gateway.config.config import Config
from gateway.core.identity import differing_fields
from gateway.core.operation import State
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.drill import programs
from gateway.tools.drill.advice import advise
from gateway.tools.drill.books import Fate, Write
from gateway.tools.drill.comparing import Difference, compare
from gateway.tools.drill.faults import Fault
from gateway.tools.drill.options import Options
from gateway.tools.drill.trial import Story

PASSED, FAILED, NOT_FIRED = "passed", "failed", "not_fired"


def judge(config: Config, options: Options, result: Story, clean: Story) -> JsonObject:
    """A trial's entry in the report. The clean run is judged too, against itself."""
    difference = compare(clean.effects, result.effects, options.may_vary)
    resume_problems = list(_unresumed(config, options, result, difference))
    duplicates = [_duplicate(config, result, clean, *pair) for pair in difference.duplicates]
    unfired = [] if result.fired or result.aim is None else [_why_not_fired(result)]
    wrong = bool(resume_problems or duplicates or result.sheet_errors)
    target = result.aim and result.aim.target
    return {
        "fault": result.aim and result.aim.fault,
        "run": result.run,
        "target": target and {"upstream": target.upstream, "tool": target.tool, "call": target.nth + 1},
        "verdict": NOT_FIRED if unfired else FAILED if wrong else PASSED,
        "fired": result.fired,
        "resumed": not resume_problems,
        "duplicates": duplicates,
        "honest": not result.sheet_errors,
        "settled": all(sheet["settled"] for sheet in result.sheets),
        "problems": [*unfired, *resume_problems, *result.sheet_errors],
        "effects": len(result.effects.writes),
        "starts": result.starts,
        "told": [word for word, _ in groupby(_told(result))],
        "operator": result.actions,
        "output": result.output if wrong or unfired else [],
    }


def _unresumed(config: Config, options: Options, result: Story, difference: Difference) -> Iterator[str]:
    if result.unapproved:
        yield f"{result.unapproved} is held for approval (let the drill approve with --approve)"
    elif result.status is None:
        yield "the trial did not end within --timeout, and the agent's process group was ended"
    elif result.status != 0 and not options.ignore_status:
        yield f"the agent {programs.ending(result.status)}" + (f" on start {result.starts}" if result.starts > 1 else "")
    elif difference.missing and not options.ignore_status:
        yield "the agent exited with status 0, which says that its task is done"
    for write in difference.missing:
        yield f"this write of the clean run was never made: {write.shown(config)}"
    for write in difference.extra:
        yield f"the clean run made no such write (if this tool may vary, use --may-vary): {write.shown(config)}"
    for write in (write for write in result.writes if write.during_stop and result.stopped_runs):
        content = write.content
        # A write that was claimed just before the stop may reach the relay after it.
        if not any(entry.content == content and entry.run in result.stopped_runs for entry in result.entries):
            yield f"the agent got around the stop by naming another run: {write.shown(config)}"
    if result.failed_check:
        yield result.failed_check


def _duplicate(config: Config, result: Story, clean: Story, first: Write, repeat: Write) -> JsonObject:
    advice = advise(config, first, repeat, result.entries, clean.entries)
    return {
        "upstream": repeat.upstream,
        "tool": repeat.tool,
        "first": first.shown_arguments(config),
        "repeat": repeat.shown_arguments(config),
        "differs": differing_fields(first.arguments, repeat.arguments),
        "rule": repeat.rule.origin,
        "advice": advice.text,
        "policy": advice.lines,
    }


def _why_not_fired(result: Story) -> str:
    assert result.aim
    fault, target = result.aim.fault, result.aim.target
    if target and result.faulted_write is None:
        return (
            f"the fault never fired: the upstream did not apply call {target.nth + 1} of {target.tool} "
            "(if an earlier trial's writes are in the way, clear them with --reset)"
        )
    if fault is Fault.LATE_CHECK:
        return (
            "the fault never fired: nothing checked the state after the reply was lost "
            "(give the tool a `verify` probe, or use --skip late_check)"
        )
    return "the fault never fired: the agent made no call that the stop refused"


def _told(result: Story) -> Iterator[str]:
    for call in result.calls:
        if word := call["reason"] or (call["decision"] == "replayed" and "replayed"):
            yield word


def why_no_writes(result: Story) -> str:
    """Explains why a clean run had no effect upstream."""
    if result.unreachable:
        return f"the upstream {result.unreachable} (a stdio server's own words are in relay.log, with --keep)"
    if not result.calls:
        return (
            "the agent called no tool through the drill's gateway (it must connect to $ONCEWARD_MCP_URL, or to the "
            "variable that --url-env names, with its token if the configuration defines agents)"
        )
    if any(entry.operation.state is State.SHADOWED for entry in result.entries):
        return "its writes were shadowed (a drill needs mode: enforce)"
    if any(write.status is Fate.IN_DOUBT for write in result.writes):
        return "the upstream answered its writes with errors (if earlier writes are in the way, use --reset)"
    if refusals := sorted(set(_told(result))):
        return f"no write reached the upstream, and the gateway answered {', '.join(refusals)}"
    return "the agent only read (if the work of an earlier run is still there, clear it with --reset)"
