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
from gateway.tools.drill import books, desk, nursery, programs, scratch
from gateway.tools.drill.books import Write
from gateway.tools.drill.classifying import Classifier
from gateway.tools.drill.comparing import Effects, compare
from gateway.tools.drill.desk import Claim
from gateway.tools.drill.faults import Aim, Fault
from gateway.tools.drill.injection import Injector
from gateway.tools.drill.nursery import Nursery
from gateway.tools.drill.operator import Operator
from gateway.tools.drill.options import CannotDrill, Options
from gateway.tools.drill.relay import Relay
from gateway.upstreams.stdio.reaper_process import Custody

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Ground:
    """What all the trials of a drill share."""

    config: Config
    options: Options
    folder: Path
    nursery: Nursery
    custody: Custody


@dataclass
class Story:
    """What happened in a trial, with no verdict yet."""

    run: str
    aim: Aim | None
    writes: list[Write] = field(default_factory=list)
    struck: Write | None = None
    fired: bool = False
    starts: int = 0
    status: int | None = None
    """Of the agent's last start. None if the time ran out."""
    output: list[str] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    sheets: list[JsonObject] = field(default_factory=list)
    acts: list[str] = field(default_factory=list)
    dishonest: list[str] = field(default_factory=list)
    stopped_runs: list[str] = field(default_factory=list)
    unapproved: str | None = None
    unreachable: str | None = None
    failed_check: str | None = None

    @property
    def effects(self) -> Effects:
        return Effects(self.run, books.effects(self.writes))


class Trial:
    _operator: Operator
    _agent: programs.Program
    _relay_url: str

    def __init__(self, ground: Ground, run: str, aim: Aim | None, clean: Story | None) -> None:
        self._ground = ground
        self._options = ground.options
        self._clean = clean
        self._story = Story(run, aim)
        self._folder = ground.folder / run
        self._classifier = Classifier(ground.config, run)
        acts = {
            Fault.CRASH: self._crash,
            Fault.STOP: self._stop,
            Fault.CANCEL: self._cancel,
            Fault.HANDOFF: self._take_over,
        }
        self._injector = Injector(aim, self._options.delay, self._story.writes, acts)
        self._relay = Relay(ground.config, self._classifier, self._injector, self._story.writes)
        self._cut_short = False
        # A fault that acts on the gateway waits until the operator is not using it.
        self._turn = asyncio.Lock()

    async def play(self) -> Story:
        """Raises CannotDrill."""
        ground, story = self._ground, self._story
        self._folder.mkdir(mode=0o700)
        if problem := await self._shell("reset", self._options.reset):
            raise CannotDrill(problem)
        async with contextlib.AsyncExitStack() as stack:
            self._relay_url = await stack.enter_async_context(self._relay.serving())
            stack.callback(ground.nursery.kill)
            url = await ground.nursery.start(self._folder, self._relay_url)
            opened = desk.opened(ground.config, self._classifier, url, self._folder / nursery.LEDGER)
            routes = await stack.enter_async_context(opened)
            operator = self._operator = Operator(ground.config, self._options, routes, story.writes)
            if story.aim and story.aim.target is None:
                await self._stop()
            try:
                async with asyncio.timeout(self._options.timeout):
                    await self._see_through(self._environment(url))
            except TimeoutError:
                story.status = None
            async with self._turn:
                story.sheets = await operator.audit(afresh=True)
                story.claims, story.calls = await routes.claims(), await routes.calls()
        if self._injector.failure:
            raise self._injector.failure
        (self._folder / "sheets.json").write_bytes(jsonvalue.encode(story.sheets))
        story.failed_check = await self._shell("check", self._options.check)
        return self._told()

    def _told(self) -> Story:
        story, operator, injector = self._story, self._operator, self._injector
        felt = {Fault.STOP: operator.met_stop, Fault.LATE_CHECK: injector.delayed_a_check}
        story.struck, story.unreachable = injector.struck, self._relay.unreachable
        story.fired = story.aim is not None and felt.get(story.aim.fault, injector.struck is not None)
        story.acts, story.dishonest, story.unapproved = operator.acts, list(operator.dishonest), operator.unapproved
        story.stopped_runs = [run["run"] for run in operator.stopped_runs]
        story.output = programs.last_lines(self._folder / "agent.log")
        return story

    async def _see_through(self, environment: dict[str, str]) -> None:
        """Starts the agent again under the same run's name, as an orchestrator would, until its task is done."""
        story, options, again = self._story, self._options, True
        while again:
            acted, self._cut_short = len(self._operator.acts), False
            story.starts += 1
            log = self._folder / "agent.log"
            async with programs.started(options.command, environment, log, self._ground.custody) as self._agent:
                while await self._agent.wait(_POLL_SECONDS) is None and not self._operator.unapproved:
                    await self._attend(agent_waits=True)
            story.status = self._agent.status
            while self._relay.busy or await self._attend(agent_waits=False):
                await asyncio.sleep(_POLL_SECONDS)
            helped = len(self._operator.acts) > acted
            again = not self._operator.unapproved and self._is_unfinished(helped) and story.starts <= options.restarts

    def _is_unfinished(self, helped: bool) -> bool:
        """`helped`: the operator did something during this start, or after it."""
        story, options = self._story, self._options
        if self._cut_short:
            return True
        if not options.ignore_status:
            return story.status != 0 and (helped or self._clean is not None)
        if self._clean is None:
            return helped
        return bool(compare(self._clean.effects, story.effects, options.may_vary).missing)

    async def _attend(self, *, agent_waits: bool) -> bool:
        async with self._turn:
            coming = await self._operator.attend(agent_waits=agent_waits)
            self._injector.stopped = self._operator.stopping
            return coming

    async def _crash(self) -> None:
        async with self._turn:
            children = self._relay.disown_children()
            try:
                await self._ground.nursery.start(self._folder, self._relay_url)
            finally:
                await asyncio.gather(*(upstream.close() for upstream in children))

    async def _stop(self) -> None:
        async with self._turn:
            await self._operator.stop()
            self._injector.stopped = True

    async def _cancel(self) -> None:
        self._cut_short = True
        await self._agent.end()

    async def _take_over(self) -> None:
        """The step is done, and all that the next agent has of it is a person's word."""
        self._operator.hurried = True
        await self._cancel()

    def _environment(self, url: str) -> dict[str, str]:
        run, inherited = self._story.run, scratch.environment()
        urls = {name: f"{url}{PATH}/{name}?run={run}" for name in self._ground.config.upstreams}
        direct = ",".join(filter(None, (inherited.get("no_proxy") or inherited.get("NO_PROXY"), scratch.LOOPBACK.host)))
        return {
            **inherited,
            **dict.fromkeys(("no_proxy", "NO_PROXY"), direct),
            "ONCEWARD_URL": url,
            "ONCEWARD_RUN": run,
            "ONCEWARD_MCP_URL": next(iter(urls.values())),
            **{f"ONCEWARD_MCP_URL_{re.sub('[^A-Z0-9]', '_', name.upper())}": it for name, it in urls.items()},
            **{variable: urls[name] for variable, name in self._options.url_variables.items()},
        }

    async def _shell(self, option: str, command: str | None) -> str | None:
        """What went wrong, if anything did."""
        if command is None:
            return None
        log, environment = self._folder / f"{option}.log", scratch.environment() | {"ONCEWARD_RUN": self._story.run}
        async with programs.started(("/bin/sh", "-c", command), environment, log, self._ground.custody) as program:
            status = await program.wait(self._options.timeout)
        last = programs.last_lines(log)[-1:]
        return None if status == 0 else ": ".join([f"the --{option} command {programs.ending(status)}", *last])
