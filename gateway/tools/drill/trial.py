"""One trial: a new gateway and ledger, the agent from its first start to its last, and at most one fault."""

import asyncio
import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config.config import Config
from gateway.fronts.http import PATH
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.drill.configuration import LOOPBACK, CannotDrill, DrillOptions, safe_environment
from gateway.tools.drill.duplicates import Effects, compare
from gateway.tools.drill.faults import Fault, Injector, PlannedFault
from gateway.tools.drill.operator import LedgerEntry, ScriptedOperator, gateway_api
from gateway.tools.drill.processes import LEDGER_FILE, GatewayLauncher, Program, describe_exit, last_lines, run_program
from gateway.tools.drill.relay import Relay
from gateway.tools.drill.writes import RelayedWrite, WriteClassifier, effects_of
from gateway.upstreams.stdio.reaper_process import Reaper

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class DrillContext:
    """What all the trials of a drill share."""

    config: Config
    options: DrillOptions
    folder: Path
    launcher: GatewayLauncher
    reaper: Reaper


@dataclass
class TrialResult:
    """What happened in a trial, with no verdict yet."""

    run: str
    aim: PlannedFault | None
    writes: list[RelayedWrite] = field(default_factory=list)
    faulted_write: RelayedWrite | None = None
    fired: bool = False
    starts: int = 0
    status: int | None = None
    """The exit status of the agent's last start, or None if the time ran out."""
    output: list[str] = field(default_factory=list)
    entries: list[LedgerEntry] = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    sheets: list[JsonObject] = field(default_factory=list)
    actions: list[str] = field(default_factory=list)
    sheet_errors: list[str] = field(default_factory=list)
    stopped_runs: list[str] = field(default_factory=list)
    unapproved: str | None = None
    unreachable: str | None = None
    failed_check: str | None = None

    @property
    def effects(self) -> Effects:
        return Effects(self.run, effects_of(self.writes))


class DrillTrial:
    _operator: ScriptedOperator
    _agent: Program
    _relay_url: str

    def __init__(self, context: DrillContext, run: str, aim: PlannedFault | None, clean: TrialResult | None) -> None:
        self._context = context
        self._options = context.options
        self._clean = clean
        self._result = TrialResult(run, aim)
        self._folder = context.folder / run
        self._classifier = WriteClassifier(context.config, run)
        actions = {
            Fault.CRASH: self._crash,
            Fault.STOP: self._stop,
            Fault.CANCEL: self._cancel,
            Fault.HANDOFF: self._hand_off,
        }
        self._injector = Injector(aim, self._options.delay, self._result.writes, actions)
        self._relay = Relay(context.config, self._classifier, self._injector, self._result.writes)
        self._interrupted = False
        # A fault that acts on the gateway waits until the operator is not using it.
        self._lock = asyncio.Lock()

    async def run(self) -> TrialResult:
        """Runs the trial. Raises CannotDrill."""
        context, result = self._context, self._result
        self._folder.mkdir(mode=0o700)
        if problem := await self._shell("reset", self._options.reset):
            raise CannotDrill(problem)
        async with contextlib.AsyncExitStack() as stack:
            self._relay_url = await stack.enter_async_context(self._relay.serving())
            stack.callback(context.launcher.kill)
            url = await context.launcher.start(self._folder, self._relay_url)
            client = gateway_api(context.config, self._classifier, url, self._folder / LEDGER_FILE)
            api = await stack.enter_async_context(client)
            operator = self._operator = ScriptedOperator(context.config, self._options, api, result.writes)
            if result.aim and result.aim.target is None:
                await self._stop()
            try:
                async with asyncio.timeout(self._options.timeout):
                    await self._run_agent(self._environment(url))
            except TimeoutError:
                result.status = None
            async with self._lock:
                result.sheets = await operator.audit(refresh=True)
                result.entries, result.calls = await api.operations(), await api.calls()
        if self._injector.failure:
            raise self._injector.failure
        (self._folder / "sheets.json").write_bytes(jsonvalue.encode(result.sheets))
        result.failed_check = await self._shell("check", self._options.check)
        return self._collect()

    def _collect(self) -> TrialResult:
        result, operator, injector = self._result, self._operator, self._injector
        noticed = {Fault.STOP: operator.met_stop, Fault.LATE_CHECK: injector.delayed_a_check}
        result.faulted_write, result.unreachable = injector.faulted_write, self._relay.unreachable
        result.fired = result.aim is not None and noticed.get(result.aim.fault, injector.faulted_write is not None)
        result.actions, result.unapproved = operator.actions, operator.unapproved
        result.sheet_errors = list(operator.sheet_errors)
        result.stopped_runs = [run["run"] for run in operator.stopped_runs]
        result.output = last_lines(self._folder / "agent.log")
        return result

    async def _run_agent(self, environment: dict[str, str]) -> None:
        """Starts the agent again under the same run's name, as an orchestrator would, until its task is done."""
        result, options, again = self._result, self._options, True
        while again:
            acted, self._interrupted = len(self._operator.actions), False
            result.starts += 1
            log = self._folder / "agent.log"
            async with run_program(options.command, environment, log, self._context.reaper) as self._agent:
                while await self._agent.wait(_POLL_SECONDS) is None and not self._operator.unapproved:
                    await self._attend(agent_waits=True)
            result.status = self._agent.status
            while self._relay.busy or await self._attend(agent_waits=False):
                await asyncio.sleep(_POLL_SECONDS)
            helped = len(self._operator.actions) > acted
            again = not self._operator.unapproved and self._is_unfinished(helped) and result.starts <= options.restarts

    def _is_unfinished(self, helped: bool) -> bool:
        """Whether to restart the agent. `helped`: the operator acted during or after its last start."""
        result, options = self._result, self._options
        if self._interrupted:
            return True
        if not options.ignore_status:
            return result.status != 0 and (helped or self._clean is not None)
        if self._clean is None:
            return helped
        return bool(compare(self._clean.effects, result.effects, options.may_vary).missing)

    async def _attend(self, *, agent_waits: bool) -> bool:
        async with self._lock:
            pending = await self._operator.attend(agent_waits=agent_waits)
            self._injector.stopped = self._operator.stopping
            return pending

    async def _crash(self) -> None:
        async with self._lock:
            children = self._relay.disown_children()
            try:
                await self._context.launcher.start(self._folder, self._relay_url)
            finally:
                await asyncio.gather(*(upstream.close() for upstream in children))

    async def _stop(self) -> None:
        async with self._lock:
            await self._operator.stop()
            self._injector.stopped = True

    async def _cancel(self) -> None:
        self._interrupted = True
        await self._agent.end()

    async def _hand_off(self) -> None:
        """Ends the agent after its write, so that the next one learns of the write only from the operator."""
        self._operator.skip_probes = True
        await self._cancel()

    def _environment(self, url: str) -> dict[str, str]:
        run, inherited = self._result.run, safe_environment()
        urls = {name: f"{url}{PATH}/{name}?run={run}" for name in self._context.config.upstreams}
        direct = ",".join(filter(None, (inherited.get("no_proxy") or inherited.get("NO_PROXY"), LOOPBACK.host)))
        return {
            **inherited,
            **dict.fromkeys(("no_proxy", "NO_PROXY"), direct),
            "ONCEWARD_URL": url,
            "ONCEWARD_RUN": run,
            "ONCEWARD_MCP_URL": next(iter(urls.values())),
            **{f"ONCEWARD_MCP_URL_{re.sub('[^A-Z0-9]', '_', name.upper())}": address for name, address in urls.items()},
            **{variable: urls[name] for variable, name in self._options.url_variables.items()},
        }

    async def _shell(self, option: str, command: str | None) -> str | None:
        """Runs the --reset or --check command. Returns what went wrong, or None."""
        if command is None:
            return None
        log, environment = (self._folder / f"{option}.log", safe_environment() | {"ONCEWARD_RUN": self._result.run})
        async with run_program(("/bin/sh", "-c", command), environment, log, self._context.reaper) as program:
            status = await program.wait(self._options.timeout)
        last = last_lines(log)[-1:]
        return None if status == 0 else ": ".join([f"the --{option} command {describe_exit(status)}", *last])
