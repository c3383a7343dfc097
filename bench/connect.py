"""Starts ten stdio servers at once, directly and behind `onceward connect`, and compares time, CPU and memory.

Each round is cold: no gateway runs, and there is no ledger yet.
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from bench import calls, command, figures, processes
from bench.checks import Invalid
from bench.gateways import plain_environment
from gateway.connect import gateways

_SERVERS = 10
_ROOT = Path(__file__).parents[1]
_KINDS = {
    "a minimal server": [sys.executable, "-m", "bench.stdio_upstream", os.devnull],
    "the Python SDK's server": [sys.executable, "-c", "from mcp.server import MCPServer; MCPServer('shop').run()"],
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def front(upstream: str) -> list[str]:
    """What goes before a server's command to put it behind `connect`."""
    return [sys.executable, "-m", "gateway", "connect", upstream, "--"]


async def ready(arguments: list[str], folder: Path) -> asyncio.subprocess.Process:
    """Ready means that it has listed its tools."""
    environment = plain_environment(folder) | {"PYTHONPATH": str(_ROOT)}
    process = await asyncio.create_subprocess_exec(
        *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder, env=environment
    )
    assert process.stdin and process.stdout
    for message in calls.HANDSHAKE:
        process.stdin.write(json.dumps(message).encode() + b"\n")
        if "id" in message and b'"result"' not in await process.stdout.readline():
            raise Invalid(f"{message['method']} got no result")
    return process


async def end(process: asyncio.subprocess.Process) -> None:
    processes.send_signal(process, signal.SIGTERM)
    await process.wait()


def _with_children(pid: int) -> list[int]:
    listed = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
    return [pid, *(int(child) for child, parent in map(str.split, listed.splitlines()) if int(parent) == pid)]


async def _measure(server: list[str], folder: Path, *, connected: bool) -> Cost:
    folder.mkdir()
    file, names = folder / "onceward.yaml", [f"server{number}" for number in range(_SERVERS)]
    tools = {f"get_{number}": "read" for number in range(10)}
    file.write_text(json.dumps({"upstreams": {name: {"from_client": True, "tools": tools} for name in names}}))
    fronts = [front(name) if connected else [] for name in names]
    began = time.monotonic()
    started = await asyncio.gather(*(ready([*before, *server], folder) for before in fronts))
    seconds = time.monotonic() - began
    try:
        status = gateways.find(file)
        pids = [process.pid for process in started] + (_with_children(status.pid) if status else [])
        return Cost(seconds, sum(map(processes.cpu_seconds, pids)), processes.resident_bytes(pids) / 1e6)
    finally:
        for process in started:
            await end(process)
        gateways.stop(file)


async def _compare(folder: Path, rounds: int) -> None:
    print(f"{_SERVERS} servers, {rounds} rounds: median (least to most). {figures.machine()}\n")
    print("| Server | Ready directly, s | More behind `connect`, s | More CPU, s | More resident memory, MB |")
    print("|---|---|---|---|---|")
    for number, (kind, server) in enumerate(_KINDS.items()):
        costs: dict[bool, list[Cost]] = {False: [], True: []}
        for turn in range(rounds):
            for connected in figures.in_turn(list(costs), turn):
                own = folder / f"{number}-{turn}-{connected}"
                costs[connected].append(await _measure(server, own, connected=connected))
        pairs = list(zip(costs[False], costs[True], strict=True))
        more = [
            figures.spread([behind[place] - direct[place] for direct, behind in pairs], style)
            for place, style in enumerate((".2f", ".2f", ".0f"))
        ]
        print("|", " | ".join([kind, figures.spread([cost.seconds for cost in costs[False]], ".2f"), *more]), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    command.run(lambda folder: _compare(folder, rounds))
