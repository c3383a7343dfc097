"""The shared gateway as a real process: how it starts, ends, is replaced, and is killed."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import mcp
import pytest

from gateway.connect import gateways
from tests.support.client import until
from tests.support.stdio import is_running, until_gone
from tests.support.upstream import Gate
from tests.support.windows import ROOT, receipt, value

pytestmark = pytest.mark.external


def children_of(pid):
    listed = subprocess.run(["ps", "-Aww", "-o", "pid=,ppid=,args="], capture_output=True, text=True).stdout
    rows = [line.split(None, 2) for line in listed.splitlines()]
    return {int(child): command for child, parent, command in rows if int(parent) == pid}


def reapers_of(gateway):
    return [pid for pid, command in children_of(gateway).items() if "reaper" in command]


async def test_windows_that_open_together_share_one_gateway_which_ends_after_the_last(desk, state_folder):
    windows = await asyncio.gather(*(desk.open(env={"API_KEY": "hunter2"}) for _ in range(4)))
    await asyncio.gather(*(window.call("charge") for window in windows))
    await windows[0].call("get_printed")
    status = await desk.status()
    processes = [status.pid, *children_of(status.pid)]

    assert (len(status.windows), len(desk.calls("charge"))) == (4, 1)
    assert not [child for window in windows for child in children_of(window.process.pid)]
    assert [await window.close() for window in windows] == [0] * 4
    await until_gone(*processes)
    assert not gateways.socket_path(desk.file).exists()
    files = [path for folder in (state_folder, desk.folder) for path in folder.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == ["book"]


@pytest.mark.parametrize("modern", [False, True], ids=["legacy", "modern"])
async def test_killing_each_process_in_a_write_doubles_nothing_and_the_next_call_works(desk, modern):
    window, states = await desk.open(modern=modern), {}
    for victim in ("gateway", "reaper", "server", "connect"):
        write = {"name": f"hold_{victim}"}
        first = window.begin("tools/call", write, modern=modern)
        (held,) = await until(partial(desk.calls, write["name"]))
        gateway = (await desk.status()).pid
        (reaper,) = await until(partial(reapers_of, gateway))
        pids = {"gateway": gateway, "reaper": reaper, "server": held["pid"], "connect": window.process.pid}

        os.kill(pids[victim], signal.SIGKILL)

        if victim == "connect":
            window = await desk.open(modern=modern)
        elif victim == "server":
            await window.answer(first)
        retry = window.begin("tools/call", write, modern=modern)
        assert value(await window.call("get_released", modern=modern)) == "ok"
        if victim == "connect":
            # Its server lives on for the write's sake, until this lets it finish.
            os.kill(held["pid"], signal.SIGUSR1)
        else:
            await window.answer(first)
        states[victim] = receipt(await window.answer(retry))["state"], len(desk.calls(write["name"]))
        if victim != "reaper":
            await until_gone(held["pid"])

    unknown, succeeded = ("unknown", 1), ("succeeded", 1)
    assert states == {"gateway": unknown, "reaper": succeeded, "server": unknown, "connect": succeeded}


async def test_gateway_that_is_told_to_stop_finishes_its_write_and_leaves_new_calls_to_the_next(desk, state_folder):
    desk.write(stop_grace="1m")
    window = await desk.open()
    first = window.begin("tools/call", {"name": "hold"})
    (held,) = await until(partial(desk.calls, "hold"))

    os.kill((await desk.status()).pid, signal.SIGTERM)
    await until(lambda: '"stopping"' in (state_folder / gateways.LOG_NAME).read_text())
    second = window.begin("tools/call", {"name": "charge"})
    os.kill(held["pid"], signal.SIGUSR1)

    assert [receipt(await window.answer(sent))["state"] for sent in (first, second)] == ["succeeded"] * 2


async def test_call_that_a_killed_gateway_took_is_not_sent_again_even_as_a_read(desk, upstream):
    desk.write({"shop": {"url": upstream.url, "default": "read"}})
    gate, window = upstream.next("charge", Gate()), await desk.open("shop")
    sent = window.begin("tools/call", {"name": "charge"})
    await gate.reached.wait()

    os.kill((await desk.status()).pid, signal.SIGKILL)

    assert "stopped before it answered" in (await window.answer(sent))["error"]["message"]
    assert "result" in await window.ask("tools/list")
    assert (len(upstream.requests("charge")), len(upstream.requests("initialize"))) == (1, 2)


async def test_upgrade_gives_new_windows_a_new_gateway_and_stop_ends_both(desk):
    root = desk.folder / "installed"
    for part in ("gateway", "migrations", "policies"):
        shutil.copytree(ROOT / part, root / part)
    older = await desk.open(root=root)
    await older.call("charge")
    old_gateway = (await desk.status()).pid
    (root / "gateway" / "__init__.py").write_text('__version__ = "99.0.0"\n')

    newer = await desk.open(root=root)

    assert receipt(await newer.call("charge"))["state"] == "succeeded"
    servers = [value(await window.call("get_environment"))["pid"] for window in (older, newer)]
    assert ([server in children_of(old_gateway) for server in servers], len(desk.calls("charge"))) == ([True, False], 1)
    assert await asyncio.to_thread(gateways.stop, desk.file)
    assert [await window.ended() for window in (older, newer)] == [2, 2]
    assert (await desk.status(), [pid for pid in servers if is_running(pid)]) == (None, [])


async def test_bad_file_is_explained_to_each_window(desk):
    desk.file.write_text("upstreams:\n  shop:\n    from_client: true\n    tols: {}\n")
    windows = [await desk.start() for _ in range(2)]
    assert [await window.ended() for window in windows] == [2, 2]
    assert all("onceward.yaml:4: upstreams.shop.tols: unknown field" in window.printed for window in windows)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_official_client_and_server_with_a_hand_written_file(desk, mode):
    command = [sys.executable, str(ROOT / "tests" / "upstreams" / "children" / "sdk.py")]
    desk.write({"shop": {"command": command}})
    environment = {"PYTHONPATH": str(ROOT), "XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
    entry = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "gateway", "connect", "shop"], cwd=desk.folder, env=environment
    )
    async with mcp.Client(mcp.stdio_client(entry, errlog=sys.__stderr__), mode=mode) as client:
        answers = [await client.call_tool("charge", {"amount": 5}, meta={"onceward/key": "k"}) for _ in range(2)]
    assert [answer.content[0].text for answer in answers] == ["charge 1"] * 2


def test_clients_wait_for_no_slow_import():
    def imported(module):
        script = f"import json, sys, {module}; print(json.dumps(list(sys.modules)))"
        return set(
            json.loads(subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True).stdout)
        )

    assert not {"argparse", "asyncio", "typer", "platformdirs", "pydantic", "hashlib"} & imported(
        "gateway.connect.command"
    )
    slow = {"mcp", "mcp_types", "aiohttp", "httpx", "httpx2", "jinja2", "jsonschema", "jwt", "google.protobuf", "typer"}
    assert not slow & imported("gateway.connect.shared_gateway")
