"""Runs a whole drill, a clean run and then a trial for each fault, and judges each trial."""

import asyncio
import logging
import secrets
import signal
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

from gateway.config.config import Config
from gateway.core.identity import differing_fields
from gateway.core.operation import State
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry.logs import JsonLines
from gateway.tools.drill.configuration import CannotDrill, DrillOptions, matches_any
from gateway.tools.drill.duplicates import Difference, advise, compare
from gateway.tools.drill.faults import Fault, Target, schedule
from gateway.tools.drill.processes import describe_exit, gateway_launcher
from gateway.tools.drill.trial import DrillContext, DrillTrial, TrialResult
from gateway.tools.drill.writes import RelayedWrite, WriteStatus
from gateway.upstreams.stdio.reaper_process import Reaper

PASSED, FAILED, NOT_FIRED = "passed", "failed", "not_fired"
OnVerdict = Callable[[JsonObject], None]


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


def run_drill(config: Config, options: DrillOptions, on_verdict: OnVerdict) -> JsonObject:
    """Runs the drill and returns its report. Raises CannotDrill or Interrupted. No process is left behind."""
    folder = options.keep or Path(tempfile.mkdtemp(prefix="onceward-drill-"))
    with gateway_launcher(config, None if options.keep else folder) as launcher:
        _log_to(folder / "relay.log")
        trials = asyncio.run(_run_until_signal(DrillContext(config, options, folder, launcher, Reaper()), on_verdict))
    passed = all(trial["verdict"] == PASSED for trial in trials)
    return {"passed": passed, "seed": options.seed, "clean": trials[0], "trials": trials[1:]}


def _log_to(path: Path) -> None:
    """Sends the log to a file. Otherwise the stderr of stdio servers would be printed among the results."""
    handler = logging.FileHandler(path)
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("onceward").setLevel(logging.INFO)


async def _run_until_signal(context: DrillContext, on_verdict: OnVerdict) -> list[JsonObject]:
    task = asyncio.create_task(_run_trials(context, on_verdict))
    signals: list[int] = []

    def interrupt(number: int) -> None:
        # A second signal must not interrupt the cleanup.
        if not signals:
            task.cancel()
        signals.append(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    try:
        return await task
    except asyncio.CancelledError:
        raise Interrupted(signals[0]) from None
    finally:
        await context.reaper.close()


async def _run_trials(context: DrillContext, on_verdict: OnVerdict) -> list[JsonObject]:
    options = context.options
    # Not from the seed: an upstream may remember ids that an agent built from the names of an earlier drill's runs.
    prefix = f"drill-{secrets.token_hex(3)}"
    clean = await DrillTrial(context, f"{prefix}-0-clean", None, None).run()
    judged = [_judge(context, clean, clean)]
    if not (clean.effects.writes or clean.unapproved):
        problems = [f"nothing was written: {_why_no_writes(clean)}", *judged[0]["problems"]]
        judged[0] |= {"verdict": FAILED, "resumed": False, "problems": problems, "output": clean.output}
    on_verdict(judged[0])
    if judged[0]["verdict"] != PASSED:
        return judged
    for number, aim in enumerate(schedule(options.faults, _targets(clean, options), options.rounds, options.seed), 1):
        result = await DrillTrial(context, f"{prefix}-{number}-{aim.fault}", aim, clean).run()
        judged.append(_judge(context, result, clean))
        on_verdict(judged[-1])
    return judged


def _targets(clean: TrialResult, options: DrillOptions) -> list[Target]:
    writes, targets = clean.effects.writes, []
    made: Counter[tuple[str, str]] = Counter()
    for write in writes:
        name = write.upstream, write.tool
        # A fault at a tool whose count may vary could never show a duplicate.
        if matches_any(write.tool, options.tools or ("*",)) and not matches_any(write.tool, options.may_vary):
            targets.append(Target(*name, made[name], write.rule.verify is not None, write is writes[-1]))
        made[name] += 1
    if not targets:
        tools = ", ".join(sorted({write.tool for write in writes}))
        raise CannotDrill(f"--tool and --may-vary leave no write to aim at (the clean run wrote with {tools})")
    return targets


def _judge(context: DrillContext, result: TrialResult, clean: TrialResult) -> JsonObject:
    """A trial's entry in the report. The clean run is judged too, against itself."""
    difference = compare(clean.effects, result.effects, context.options.may_vary)
    resume_problems = list(_resume_problems(context, result, difference))
    duplicates = [_describe_duplicate(context.config, result, clean, *pair) for pair in difference.duplicates]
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
        "told": [word for word, _ in groupby(_answers_given(result))],
        "operator": result.actions,
        "output": result.output if wrong or unfired else [],
    }


def _resume_problems(context: DrillContext, result: TrialResult, difference: Difference) -> Iterator[str]:
    config, options = context.config, context.options
    if result.unapproved:
        yield f"{result.unapproved} is held for approval (let the drill approve with --approve)"
    elif result.status is None:
        yield "the trial did not end within --timeout, and the agent's process group was ended"
    elif result.status != 0 and not options.ignore_status:
        yield f"the agent {describe_exit(result.status)}" + (f" on start {result.starts}" if result.starts > 1 else "")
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


def _describe_duplicate(
    config: Config, result: TrialResult, clean: TrialResult, first: RelayedWrite, repeat: RelayedWrite
) -> JsonObject:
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


def _why_not_fired(result: TrialResult) -> str:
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


def _answers_given(result: TrialResult) -> Iterator[str]:
    for call in result.calls:
        if word := call["reason"] or (call["decision"] == "replayed" and "replayed"):
            yield word


def _why_no_writes(result: TrialResult) -> str:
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
    if any(write.status is WriteStatus.IN_DOUBT for write in result.writes):
        return "the upstream answered its writes with errors (if earlier writes are in the way, use --reset)"
    if refusals := sorted(set(_answers_given(result))):
        return f"no write reached the upstream, and the gateway answered {', '.join(refusals)}"
    return "the agent only read (if the work of an earlier run is still there, clear it with --reset)"
