"""`onceward demo`."""

import shlex
import shutil
import signal
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.terminal import FAILED, fail, visible

if TYPE_CHECKING:
    from gateway.tools.demo.scenarios import ScenarioResult
    from gateway.tools.demo.services import DemoServices

_WIDEST = 100
_MARGIN = 17
_SCENE_SECONDS = 60
_INTRODUCTION = (
    "A shop charges a card, but its reply is held up. The client retries.\n"
    "Both use the official MCP SDK. Every count is from the shop's own books."
)


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Fill the console, and go on serving until Ctrl-C.")] = False,
) -> None:
    """Watch a retry charge twice, and then once through the gateway."""
    import logging

    import uvloop

    from gateway.server import CannotStart
    from gateway.telemetry import logs

    # The faults that the demo stages would be logged too. A fault in the gateway itself still shows.
    logs.to_stderr()
    logging.getLogger().setLevel(logging.CRITICAL)
    logging.getLogger("onceward").setLevel(logging.ERROR)
    try:
        problem = uvloop.run(_run(keep))
    except BrokenPipeError:
        raise
    except (CannotStart, OSError) as error:
        problem = f"the demo cannot start: {error}"
    if problem:
        fail(problem, FAILED)


async def _run(keep: bool) -> str | None:
    """What went wrong, if anything did."""
    import asyncio

    from gateway.tools.demo import sample_runs
    from gateway.tools.demo.scenarios import SCENARIOS
    from gateway.tools.demo.services import start_services

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with start_services() as services:
        print(_INTRODUCTION, flush=True)
        for position, scenario in enumerate(SCENARIOS, 1):
            if stop.is_set():
                return "the demo was stopped before its end"
            try:
                result = await asyncio.wait_for(scenario(services), _SCENE_SECONDS)
            except Exception as error:
                return f"the demo failed in step {position}: {_cause(error)!r}"
            _print_scene(position, result)
            if not result.holds:
                return f"the demo failed: step {position} does not show what it claims"
        if keep:
            try:
                await asyncio.wait_for(sample_runs.add_sample_runs(services), _SCENE_SECONDS)
            except Exception as error:
                return f"the demo failed to fill the console: {_cause(error)!r}"
            _print_directions(services)
            await stop.wait()
        else:
            print(f"\nNext, put it in front of your own server: {_command()} serve --upstream URL")
    return None


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _print_scene(position: int, result: "ScenarioResult") -> None:
    width = max(2 * _MARGIN, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST))
    print(f"\n{position}. {result.title}")
    for label, text in result.lines:
        lines = textwrap.wrap(visible(text), width - _MARGIN, break_long_words=False, break_on_hyphens=False)
        print(f"   {label}".ljust(_MARGIN) + f"\n{' ' * _MARGIN}".join(lines), flush=True)


def _print_directions(services: "DemoServices") -> None:
    from gateway.cli.remote import URL_VARIABLE
    from gateway.config.fields import OPERATOR_TOKEN_VARIABLE
    from gateway.tools.demo.services import WRITES_PER_RUN

    print(f"\nServing the shop through the gateway at {services.proxied_url}")
    print(f"A run may make {WRITES_PER_RUN} writes. A few more runs have left work for an operator.\n")
    print(f"Open the console at {services.gateway_url}/console")
    print(f"and sign in with the operator's token: {services.operator_token}\n")
    print("Or, in another terminal:\n")
    print(f"   export {URL_VARIABLE}={services.gateway_url}")
    print(f"   export {OPERATOR_TOKEN_VARIABLE}={services.operator_token}")
    print(f"   {_command()} ops list")
    print("\nCtrl-C stops it, and deletes its ledger.", flush=True)


def _command() -> str:
    """How to run this program from another shell, where its virtual environment may not be active."""
    if shutil.which("onceward"):
        return "onceward"
    started_as = Path(sys.argv[0])
    return shlex.join([str(started_as)] if started_as.name == "onceward" else [sys.executable, "-m", "gateway"])
