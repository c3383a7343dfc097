"""A whole drill: a clean run that shows what the task is, and then a trial for each fault."""

import asyncio
import logging
import secrets
import signal
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from gateway.config.config import Config
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry.logs import JsonLines
from gateway.tools.drill import nursery, verdicts
from gateway.tools.drill.faults import Target, schedule
from gateway.tools.drill.options import CannotDrill, Options, matches
from gateway.tools.drill.trial import Ground, Story, Trial
from gateway.upstreams.stdio.reaper_process import Custody

OnVerdict = Callable[[JsonObject], None]


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


def conduct(config: Config, options: Options, on_verdict: OnVerdict) -> JsonObject:
    """Runs the drill and returns its report. Raises CannotDrill or Interrupted. No process is left behind."""
    folder = options.keep or Path(tempfile.mkdtemp(prefix="onceward-drill-"))
    with nursery.opened(config, None if options.keep else folder) as gateways:
        _log_to(folder / "relay.log")
        trials = asyncio.run(_until_signal(Ground(config, options, folder, gateways, Custody()), on_verdict))
    passed = all(trial["verdict"] == verdicts.PASSED for trial in trials)
    return {"passed": passed, "seed": options.seed, "clean": trials[0], "trials": trials[1:]}


def _log_to(path: Path) -> None:
    """Sends the log to a file. Otherwise the stderr of stdio servers would be printed among the results."""
    handler = logging.FileHandler(path)
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("onceward").setLevel(logging.INFO)


async def _until_signal(context: Ground, on_verdict: OnVerdict) -> list[JsonObject]:
    task = asyncio.create_task(_trials(context, on_verdict))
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
        await context.custody.close()


async def _trials(context: Ground, on_verdict: OnVerdict) -> list[JsonObject]:
    config, options = context.config, context.options
    # Not from the seed: an upstream may remember ids that an agent built from the names of an earlier drill's runs.
    prefix = f"drill-{secrets.token_hex(3)}"
    clean = await Trial(context, f"{prefix}-0-clean", None, None).run()
    judged = [verdicts.judge(config, options, clean, clean)]
    if not (clean.effects.writes or clean.unapproved):
        problems = [f"nothing was written: {verdicts.why_no_writes(clean)}", *judged[0]["problems"]]
        judged[0] |= {"verdict": verdicts.FAILED, "resumed": False, "problems": problems, "output": clean.output}
    on_verdict(judged[0])
    if judged[0]["verdict"] != verdicts.PASSED:
        return judged
    for number, aim in enumerate(schedule(options.faults, _targets(clean, options), options.rounds, options.seed), 1):
        result = await Trial(context, f"{prefix}-{number}-{aim.fault}", aim, clean).run()
        judged.append(verdicts.judge(config, options, result, clean))
        on_verdict(judged[-1])
    return judged


def _targets(clean: Story, options: Options) -> list[Target]:
    writes, targets = clean.effects.writes, []
    made: Counter[tuple[str, str]] = Counter()
    for write in writes:
        name = write.upstream, write.tool
        # A fault at a tool whose count may vary could never show a duplicate.
        if matches(write.tool, options.tools or ("*",)) and not matches(write.tool, options.may_vary):
            targets.append(Target(*name, made[name], write.rule.verify is not None, write is writes[-1]))
        made[name] += 1
    if not targets:
        tools = ", ".join(sorted({write.tool for write in writes}))
        raise CannotDrill(f"--tool and --may-vary leave no write to aim at (the clean run wrote with {tools})")
    return targets
