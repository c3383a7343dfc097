"""Which windows' calls are the same write, and where that write's probes and undo run."""

import asyncio
import json
import os

import httpx
import pytest

from gateway.connect import gateways as shared
from gateway.connect.places import sort_variables
from tests.support.client import Client, until
from tests.support.stdio import write_config
from tests.support.upstream import Gate
from tests.support.windows import receipt, value

ANOTHER_START = {"TERM_SESSION_ID": "2", "SSH_AUTH_SOCK": "/tmp/2", "CLAUDE_CODE_SSE_PORT": "2", "SHLVL": "2"}
PROBED = {
    "crash": {
        "verify": {
            "tool": "get_effects",
            "applied": "state.count > 0",
            "absent": "state.count == 0",
            "absent_after": "1ms",
        }
    }
}


async def decisions(desk, arguments, *windows):
    """What becomes of one call in each of these windows."""
    opened = [await desk.open(*arguments, **window) for window in windows]
    receipts = [receipt(await window.call("charge")) for window in opened]
    return [it.get("reason", it["decision"]) for it in receipts]


async def test_installed_entry_is_told_apart_by_folder_credentials_and_first_root(desk):
    await desk.serve()
    first = {"env": {"API_KEY": "1"}}
    windows = {
        "first": (first, "executed"),
        "restarted": ({"env": {"API_KEY": "1", "ANYTHING": "2"} | ANOTHER_START}, "repeat_unconfirmed"),
        "with its folder as its root": (
            first | {"roots": [(desk.folder / "a").as_uri(), "file:///more"]},
            "repeat_unconfirmed",
        ),
        "another folder": (first | {"project": "b"}, "executed"),
        "another key": ({"env": {"API_KEY": "2"}}, "executed"),
        "another root": (first | {"roots": ["file:///other"]}, "executed"),
        "a token from the shell": ({"env": {"API_KEY": "1", "SOME_TOKEN": "2"}}, "key_conflict"),
    }
    found = await decisions(desk, (), *(window for window, _ in windows.values()))
    assert dict(zip(windows, found, strict=True)) == {name: decision for name, (_, decision) in windows.items()}
    made = [(it["folder"][-1], it["key"]) for it in desk.calls("charge")]
    assert made == [("a", "1"), ("b", "1"), ("a", "2"), ("a", "1")]


@pytest.mark.external
async def test_hand_written_file_takes_each_clients_variables(desk, upstream):
    shop = {"command": desk.command(), "env": {"API_KEY": "${WHO}"}}
    desk.write({"shop": shop, "mail": {"url": upstream.url, "headers": {"Authorization": "${WHO}"}}})
    await desk.serve()
    ann, bob = {"env": {"WHO": "ann"}}, {"env": {"WHO": "bob"}}

    assert await decisions(desk, ["shop"], ann, bob, {"env": {"WHO": "ann", "SHOP": "2"}}) == [
        "executed",
        "executed",
        "key_conflict",
    ]
    assert await decisions(desk, ["mail"], ann, bob, ann | {"project": "b"}) == [
        "executed",
        "executed",
        "repeat_unconfirmed",
    ]
    assert [it["key"] for it in desk.calls("charge")] == ["ann", "bob"]
    assert [it.headers["authorization"] for it in upstream.requests("charge")] == ["ann", "bob"]


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("STRIPE_SECRET_KEY", "1", "account"),
        ("AWS_PROFILE", "1", "account"),
        ("MONGO", "mongodb://ann:hunter2@db/shop", "account"),
        ("HTTPS_PROXY", "http://ann:hunter2@proxy", "doubt"),
        ("MEMORY_FILE_PATH", "/a", "doubt"),
        *((name, "1", None) for name in ("PWD", "_", "TMUX_PANE", "VSCODE_GIT_IPC_AUTH_TOKEN", "APP_SESSION_ID")),
    ],
)
def test_variables_of_an_entry_that_names_none(name, text, kind):
    account, doubt = sort_variables({name: text}, (), all_own_known=False)
    assert ("account" if account else "doubt" if doubt else None) == kind


@pytest.mark.external
async def test_write_outlives_its_window_and_the_next_window_collects_it(desk, upstream):
    desk.write({"shop": {"url": upstream.url}})
    await desk.serve()
    gate, first = upstream.next("charge", Gate()), await desk.open("shop")
    first.begin("tools/call", {"name": "charge", "arguments": {}})
    await gate.reached.wait()
    await first.kill()
    second = await desk.open("shop")
    retry = second.begin("tools/call", {"name": "charge", "arguments": {}})
    gate.open()
    assert (receipt(await second.answer(retry))["state"], upstream.count("charge")) == ("succeeded", 1)


async def test_probe_runs_in_the_writers_folder_and_environment(desk):
    desk.write(tools=PROBED)
    await desk.serve()
    writer = await desk.open(env={"API_KEY": "1"})
    await desk.open(project="b", env={"API_KEY": "2"})

    assert receipt(await writer.call("crash"))["state"] == "succeeded"
    assert {(it["folder"][-1], it["key"]) for it in desk.calls("get_effects")} == {("a", "1")}


@pytest.mark.external
async def test_probe_on_another_upstream_runs_in_the_writers_folder(desk):
    elsewhere = {"crash": {"verify": PROBED["crash"]["verify"] | {"upstream": "books"}}}
    books = {"command": desk.command(), "tools": {"get_*": "read"}}
    desk.write({"shop": {"from_client": True, "tools": elsewhere}, "books": books})
    await desk.serve()
    await desk.open("books", project="b")

    assert receipt(await (await desk.open()).call("crash"))["state"] == "succeeded"
    assert {it["folder"][-1] for it in desk.calls("get_effects")} == {"a"}


@pytest.mark.external
async def test_probe_in_a_process_of_its_own_gets_the_writers_roots(desk):
    asking = {"tool": "get_asked", "args": {"method": "'roots/list'"}, "applied": "state.roots[0].uri == 'file:///p'"}
    desk.write(tools={"crash": {"verify": asking}})
    await desk.serve()
    assert receipt(await (await desk.open(roots=["file:///p"])).call("crash"))["state"] == "succeeded"


@pytest.mark.external
async def test_gateway_that_has_not_seen_the_writers_place_does_not_probe(desk, gateways):
    unanswered = {"crash": {"verify": {"tool": "get_nothing", "applied": "false"}}}
    desk.write({"shop": {"command": desk.command(), "tools": {"get_*": "read"} | unanswered}})
    stop = await desk.serve()
    operation = receipt(await (await desk.open("shop")).call("crash"))["operation"]
    await stop()
    shop = {"command": desk.command(), "tools": {"get_*": "read"} | PROBED}
    other = await gateways.start(file=write_config(gateways, {"shop": shop}))
    gateways.clock.skip("1m")

    async def tried():
        return "folder and environment of the client" in str(await other.operation(operation))

    await until(tried)
    assert ((await other.operation(operation))["state"], desk.calls("get_effects")) == ("unknown", [])


@pytest.mark.external
async def test_undo_runs_in_the_writers_folder_after_its_window_has_closed(desk):
    desk.write(tools={"charge": {"undo": {"tool": "refund"}}})
    await desk.serve()
    writer = await desk.open(env={"API_KEY": "1"})
    await writer.ask("tools/call", {"name": "charge", "_meta": {"onceward/run": "trip"}})
    await writer.close()
    await desk.open(project="b", env={"API_KEY": "2"})
    status = await desk.status()

    async with (operator := Client(status.url)).http:
        response = await operator.api("POST", "/v1/runs/trip/compensate", {}, token=status.token)

    assert response.is_success, response.text
    await until(lambda: desk.calls("refund"))
    assert [(it["folder"][-1], it["key"]) for it in desk.calls("refund")] == [("a", "1")]


@pytest.mark.external
async def test_each_window_has_its_own_process_and_run(desk):
    await desk.serve()
    windows = [await desk.open(modern=True) for _ in range(2)]
    pids = {value(await window.call("get_environment", modern=True))["pid"] for window in windows}
    runs = {receipt(await it.call("charge", {"n": n}, modern=True))["run"] for n, it in enumerate(windows)}
    assert (len(pids), len(runs)) == (2, 2)


async def test_port_gives_other_users_nothing(desk):
    desk.write({"shop": {"command": desk.command()}}, listen="0.0.0.0:1")
    await desk.serve()
    status = await desk.status()
    call = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}
    async with httpx.AsyncClient(base_url=status.url, trust_env=False) as http:
        answers = [
            await http.post("/mcp/shop", json=call),
            await http.get("/v1/operations"),
            await http.get("/metrics"),
        ]
        answers += [await http.get("/console/../v1/operations"), await http.get("/console%2F..%2Fv1/operations")]
        with_token = await http.post("/mcp/shop", json=call, headers={"authorization": f"Bearer {status.token}"})
        console = await http.get("/console/operations")

    assert status.url.startswith("http://127.0.0.1:")
    assert ([it.is_success for it in answers], with_token.status_code) == ([False] * 5, 404)
    assert ("sign-in" in console.headers["location"], desk.calls("(start)")) == (True, [])


async def test_configuration_with_agents_needs_a_token_which_the_server_does_not_get(desk):
    desk.write(principals={"ann": {"token": "ann-token"}})
    await desk.serve()
    assert "ONCEWARD_TOKEN" in (await (await desk.start()).initialize())["error"]["message"]
    window = await desk.open(env={"ONCEWARD_TOKEN": "ann-token"})
    assert "ONCEWARD_TOKEN" not in value(await window.call("get_environment"))["env"]


@pytest.mark.parametrize("fault", ["open to others", "another user's", "a link"])
def test_folder_of_the_sockets_must_be_the_users_alone(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(shared, "SOCKETS_IN", tmp_path)
    if fault == "another user's":
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    folder = tmp_path / f"onceward-{os.getuid()}"
    if fault == "a link":
        folder.symlink_to(tmp_path)
    else:
        folder.mkdir()
        folder.chmod(0o755 if fault == "open to others" else 0o700)
    with pytest.raises(shared.NoGateway, match="no other user can enter"):
        shared.start(tmp_path / "onceward.yaml")


@pytest.mark.external
async def test_tools_are_listed_where_a_client_last_ran_the_server(desk):
    await desk.serve()
    with pytest.raises(shared.NoGateway, match="no client has it open"):
        await asyncio.to_thread(shared.tools_of, desk.file, "shop")
    await desk.open(project="b")
    eras = json.loads(await asyncio.to_thread(shared.tools_of, desk.file, "shop"))
    assert ([tool["name"] for tool in eras[0]], {it["folder"][-1] for it in desk.calls("(start)")}) == (
        ["charge"],
        {"b"},
    )
