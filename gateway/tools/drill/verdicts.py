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


def judge(config: Config, options: Options, story: Story, clean: Story) -> JsonObject:
    """The clean run is judged too, against itself."""
    difference = compare(clean.effects, story.effects, options.may_vary)
    unresumed = list(_unresumed(config, options, story, difference))
    duplicates = [_duplicate(config, story, clean, *pair) for pair in difference.duplicates]
    unfired = [] if story.fired or story.aim is None else [_why_not_fired(story)]
    wrong = bool(unresumed or duplicates or story.dishonest)
    target = story.aim and story.aim.target
    return {
        "fault": story.aim and story.aim.fault,
        "run": story.run,
        "target": target and {"upstream": target.upstream, "tool": target.tool, "call": target.nth + 1},
        "verdict": NOT_FIRED if unfired else FAILED if wrong else PASSED,
        "fired": story.fired,
        "resumed": not unresumed,
        "duplicates": duplicates,
        "honest": not story.dishonest,
        "settled": all(sheet["settled"] for sheet in story.sheets),
        "problems": [*unfired, *unresumed, *story.dishonest],
        "effects": len(story.effects.writes),
        "starts": story.starts,
        "told": [word for word, _ in groupby(_told(story))],
        "operator": story.acts,
        "output": story.output if wrong or unfired else [],
    }


def _unresumed(config: Config, options: Options, story: Story, difference: Difference) -> Iterator[str]:
    if story.unapproved:
        yield f"{story.unapproved} is held for approval (let the drill approve with --approve)"
    elif story.status is None:
        yield "the trial did not end within --timeout, and the agent's process group was ended"
    elif story.status != 0 and not options.ignore_status:
        yield f"the agent {programs.ending(story.status)}" + (f" on start {story.starts}" if story.starts > 1 else "")
    elif difference.missing and not options.ignore_status:
        yield "the agent exited with status 0, which says that its task is done"
    for write in difference.missing:
        yield f"this write of the clean run was never made: {write.shown(config)}"
    for write in difference.extra:
        yield f"the clean run made no such write (if this tool may vary, use --may-vary): {write.shown(config)}"
    for write in (it for it in story.writes if it.during_stop and story.stopped_runs):
        content = write.content
        # One that was claimed just before the stop may reach the relay after it.
        if not any(it.content == content and it.run in story.stopped_runs for it in story.claims):
            yield f"the agent got around the stop by naming another run: {write.shown(config)}"
    if story.failed_check:
        yield story.failed_check


def _duplicate(config: Config, story: Story, clean: Story, first: Write, repeat: Write) -> JsonObject:
    advice = advise(config, first, repeat, story.claims, clean.claims)
    return {
        "upstream": repeat.upstream,
        "tool": repeat.tool,
        "first": first.shown_arguments(config),
        "repeat": repeat.shown_arguments(config),
        "differs": differing_fields(first.arguments, repeat.arguments),
        "rule": repeat.rule.origin,
        "advice": advice.words,
        "policy": advice.lines,
    }


def _why_not_fired(story: Story) -> str:
    assert story.aim
    fault, target = story.aim.fault, story.aim.target
    if target and story.struck is None:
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


def _told(story: Story) -> Iterator[str]:
    for call in story.calls:
        if word := call["reason"] or (call["decision"] == "replayed" and "replayed"):
            yield word


def why_no_writes(story: Story) -> str:
    """For a clean run that had no effect."""
    if story.unreachable:
        return f"the upstream {story.unreachable} (a stdio server's own words are in relay.log, with --keep)"
    if not story.calls:
        return (
            "the agent called no tool through the drill's gateway (it must connect to $ONCEWARD_MCP_URL, or to the "
            "variable that --url-env names, with its token if the configuration defines agents)"
        )
    if any(it.operation.state is State.SHADOWED for it in story.claims):
        return "its writes were shadowed (a drill needs mode: enforce)"
    if any(it.fate is Fate.IN_DOUBT for it in story.writes):
        return "the upstream answered its writes with errors (if earlier writes are in the way, use --reset)"
    if refusals := sorted(set(_told(story))):
        return f"no write reached the upstream, and the gateway answered {', '.join(refusals)}"
    return "the agent only read (if the work of an earlier run is still there, clear it with --reset)"
