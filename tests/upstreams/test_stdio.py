"""Stdio servers behind the gateway, as real child processes."""

import asyncio
import gc
import json
import os
import sys
from pathlib import Path

import mcp
import pytest

from gateway.upstreams.stdio import eras, output, responses
from gateway.upstreams.stdio.child import INHERITED, Child
from tests.support.client import HEADERS, MODERN, request, until
from tests.support.stdio import HELLO, book, is_running, open_session, until_gone, write_config

CHILDREN = Path(__file__).with_name("children")
READS = {"pid": "read", "release": "read", "flood": "read", "announce": "read"}
AGENTS = {"ann": {"token": "ann-token"}, "bob": {"token": "bob-token"}}
both_eras = pytest.mark.parametrize("era", ["legacy", "modern"])


def plain(early="answer", *more):
    return [sys.executable, "-I", "-S", CHILDREN / "plain.py", early, *more]


@pytest.fixture
def start(gateways):
    async def started(command=None, *, top=None, spawn=False, **upstream):
        file = write_config(gateways, {"shop": {"command": command or plain(), "tools": READS} | upstream}, **top or {})
        return await (gateways.spawn(arguments=["-c", str(file)]) if spawn else gateways.start(file=file))

    return started


@pytest.fixture
def logged(caplog):
    return lambda event: [record.fields for record in caplog.records if record.getMessage() == event]


@pytest.fixture
def until_held(tmp_path):
    def held():
        return [call for call in book(tmp_path, "calls") if call["tool"] == "hold"]

    return lambda count=1: until(lambda: len(held()) >= count and held())


async def enter(gateway, era):
    return {"modern": True} if era == "modern" else {"session": await open_session(gateway)}


async def next_message(lines):
    async for line in lines:
        if line.startswith("data: "):
            return json.loads(line[6:])
    raise AssertionError("the stream ended")


@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", MODERN)])
async def test_official_client_and_server_charge_once(start, monkeypatch, mode, version):
    monkeypatch.setattr(eras, "DISCOVER_SECONDS", 60)
    monkeypatch.setattr(mcp.client.session, "DISCOVER_TIMEOUT_SECONDS", 60)
    gateway = await start([sys.executable, CHILDREN / "sdk.py"])
    progress = []

    async def note(done, total, message):
        progress.append((done, total))

    async with mcp.Client(f"{gateway.url}/mcp", mode=mode) as client:
        assert client.protocol_version == version
        results = [await client.call_tool("charge", {"amount": 40}, progress_callback=note) for _ in range(2)]

    assert [result.content[0].text[-8:] for result in results] == ["charge 1", "charge 1"]
    assert results[1].meta["onceward/receipt"]["reason"] == "repeat_unconfirmed"
    assert progress == [(1, 2)]


@pytest.mark.parametrize("early", ["refuse", "crash", "ignore"])
async def test_modern_client_falls_back_for_a_legacy_server(start, monkeypatch, early):
    monkeypatch.setattr(eras, "DISCOVER_SECONDS", 0 if early == "ignore" else 60)
    gateway = await start(plain(early))

    error = (await gateway.ask("server/discover", modern=True)).error
    cause = {"refuse": "Never heard of it", "crash": "exited with status 1", "ignore": "said nothing"}[early]
    assert (error["code"], cause in error["message"]) == (-32601, True)
    async with mcp.Client(f"{gateway.url}/mcp") as client:
        assert client.protocol_version == "2025-11-25"
        assert not (await client.call_tool("pid")).is_error


async def test_each_session_has_its_own_child_until_delete(start):
    gateway = await start()
    sessions = [await open_session(gateway) for _ in range(2)]
    first, second = [(await gateway.call("pid", session=session)).text for session in sessions]

    assert (await gateway.http.delete("/mcp", headers={"mcp-session-id": sessions[0]})).status_code == 200
    await until_gone(first)

    assert (await gateway.call("charge", session=sessions[0])).status == 404
    assert (await gateway.call("charge")).status == 400
    assert {operation["state"] for operation in await gateway.operations()} == {"not_applied"}
    assert (await gateway.call("charge", session=sessions[1])).text == second


async def test_modern_child_is_shared_within_a_principal_only(start):
    gateway = await start(top={"principals": AGENTS})
    tokens = ["ann-token", "ann-token", "bob-token"]
    ann, again, bob = await asyncio.gather(*(gateway.call("pid", modern=True, token=token) for token in tokens))

    assert int(ann.text) == int(again.text) != int(bob.text)


async def test_callers_with_the_same_id_and_progress_token_get_their_own_messages(start, until_held):
    gateway = await start()
    same = {"modern": True, "request_id": "one", "meta": {"progressToken": "token"}}
    calls = [asyncio.create_task(gateway.call("hold", {"name": name}, **same)) for name in "ab"]
    await until_held(2)
    await gateway.call("release", modern=True)

    for name, answer in zip("ab", await asyncio.gather(*calls), strict=True):
        assert answer.messages[0]["params"] == {"progressToken": "token", "progress": 1, "message": name}
        assert (len(answer.messages), answer.message["id"], answer.text) == (2, "one", name)


async def test_id_used_again_in_a_session_does_not_take_a_writes_answer(start, until_held):
    gateway = await start()
    same = {"session": await open_session(gateway), "request_id": 7}
    write = asyncio.create_task(gateway.call("hold", {"name": "mine"}, **same))
    await until_held()

    assert (await gateway.call("release", **same)).text.isdigit()
    assert (await write).text == "mine"


@both_eras
async def test_abandoned_read_is_cancelled_under_the_id_that_the_child_knows(start, until_held, tmp_path, era):
    gateway = await start(default="read")
    where = await enter(gateway, era)
    read = asyncio.create_task(gateway.call("hold", request_id="mine", **where))
    (held,) = await until_held()
    read.cancel()
    if era == "legacy":
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "mine"}}
        await gateway.post(cancel, {"mcp-session-id": where["session"]})

    assert await until(lambda: book(tmp_path, "cancelled")) == [held["id"]]


@both_eras
async def test_write_outlives_its_caller_and_the_retry_collects_it(start, until_held, tmp_path, era):
    gateway = await start()
    where = await enter(gateway, era)
    write = asyncio.create_task(gateway.call("hold", {"name": "paid"}, **where))
    await until_held()
    write.cancel()
    await gateway.call("release", **where)
    retry = await gateway.call("hold", {"name": "paid"}, **await enter(gateway, era))

    assert (retry.verdict, retry.texts[0]) == ("replayed", "paid")
    assert (len(await until_held()), book(tmp_path, "cancelled")) == (1, [])


async def test_server_asks_the_client_in_the_middle_of_a_write(start):
    gateway = await start()
    session = {"mcp-session-id": await open_session(gateway)}
    body, _ = request("tools/call", {"name": "ask"})
    async with gateway.http.stream("POST", "/mcp", json=body, headers=HEADERS | session) as response:
        lines = response.aiter_lines()
        question = await next_message(lines)
        await gateway.post({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "accept"}}, session)

        assert (await next_message(lines))["result"]["content"][0]["text"] == '{"action": "accept"}'


async def test_notifications_of_no_request_go_to_the_get_stream(start):
    gateway = await start()
    session = await open_session(gateway)
    async with gateway.http.stream("GET", "/mcp", headers=HEADERS | {"mcp-session-id": session}) as response:
        assert len((await gateway.call("flood", {"count": 1}, session=session)).messages) == 1
        assert (await next_message(response.aiter_lines()))["params"] == {"uri": "file:///0"}


async def test_subscription_keeps_its_callers_id(start):
    gateway = await start()
    body, headers = request("subscriptions/listen", {"notifications": {}}, request_id="ears", modern=True)
    async with gateway.http.stream("POST", "/mcp", json=body, headers=HEADERS | headers) as response:
        lines = response.aiter_lines()
        await gateway.call("announce", modern=True)
        heard = [await next_message(lines) for _ in range(2)]

    assert [message["params"]["_meta"] for message in heard] == [{"io.modelcontextprotocol/subscriptionId": "ears"}] * 2


async def test_flood_of_notifications_is_cut_short_and_the_answer_still_comes(start, monkeypatch):
    monkeypatch.setattr(responses, "MAX_MESSAGES", 5)
    gateway = await start()
    answer = await gateway.call("flood", {"count": 3000}, modern=True)

    assert answer.text.isdigit()
    assert 5 < len(answer.messages) < 3000


@both_eras
async def test_child_that_dies_in_a_write_leaves_it_unknown(start, tmp_path, era):
    gateway = await start()
    first = await gateway.call("die", **await enter(gateway, era))
    retry = await gateway.call("die", **await enter(gateway, era))

    assert (first.verdict, retry.verdict, retry.state) == ("outcome_unknown", "outcome_unknown", "unknown")
    assert "exited with status 3" in first.text
    assert len(book(tmp_path, "calls")) == 1


async def test_write_to_a_child_that_closed_its_input_is_not_applied(start):
    gateway = await start()
    session = await open_session(gateway)
    pid = (await gateway.call("deafen", session=session)).text

    assert (await gateway.call("charge", session=session)).state == "not_applied"
    await until_gone(pid)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-server"], '"no-such-server" was not found'),
        ([CHILDREN / "plain.py"], "Permission denied"),
        (["sh", "-c", "read line; exit 9"], "exited with status 9"),
    ],
)
async def test_command_that_cannot_start_says_why_and_applies_nothing(start, command, cause):
    gateway = await start(command)
    write = await gateway.call("charge", modern=True)

    assert (write.verdict, write.state) == ("upstream_unavailable", "not_applied")
    assert cause in write.text
    assert cause in (await gateway.ask("initialize", HELLO)).error["message"]


async def test_child_gets_no_shell_and_none_of_the_gateways_secrets(start, monkeypatch):
    monkeypatch.setenv("ONCEWARD_LEDGER_KEY", "not-for-children")
    gateway = await start(plain("answer", "$HOME; *"), env={"SHOP_TOKEN": "for-the-child"})
    seen = json.loads((await gateway.call("environment", modern=True)).text)

    assert seen["argv"] == ["$HOME; *"]
    # Python and macOS each add a variable of their own.
    assert set(seen["env"]) - {*INHERITED, "LC_CTYPE", "__CF_USER_TEXT_ENCODING"} == {"SHOP_TOKEN"}


async def test_noise_on_stdout_is_logged_and_breaks_nothing(start, logged):
    gateway = await start()

    assert (await gateway.call("noise", modern=True)).state == "succeeded"
    assert logged("child_stdout")[0]["line"] == "Listening!"


async def test_stderr_is_logged_with_secrets_masked_even_where_a_line_is_cut(start, logged):
    gateway = await start(env={"TOKEN": "sk-very-secret"})
    padding = "x" * (output.MAX_LOGGED_BYTES - 9)
    text = f"bad token sk-very-secret\n{padding}sk-very-secret{'y' * 200_000}"
    await gateway.call("complain", {"text": text}, modern=True)
    await until(lambda: len(logged("child_stderr")) == 2)

    assert [entry["line"] for entry in logged("child_stderr")] == ["bad token ***", f"{padding}***..."]


async def test_write_whose_answer_is_too_large_is_done_and_the_child_carries_on(start):
    gateway = await start(top={"limits": {"result_size": "1MiB"}})
    session = await open_session(gateway)

    assert len((await gateway.call("large", {"size": 1_000_000}, session=session)).text) == 1_000_000
    assert (await gateway.call("large", {"size": 3_000_000}, session=session)).state == "succeeded"
    assert (await gateway.call("pid", session=session)).text.isdigit()


async def test_longest_idle_child_makes_room_and_a_busy_one_never_does(start, until_held):
    gateway = await start(max_children=2)
    older, newer = [await open_session(gateway) for _ in range(2)]
    await gateway.call("pid", session=older)
    third = await open_session(gateway)
    assert (await gateway.call("pid", session=newer)).status == 404

    writes = [asyncio.create_task(gateway.call("hold", {"name": name}, session=name)) for name in (older, third)]
    await until_held(2)
    refused = await gateway.call("charge", modern=True)
    assert (refused.state, "max_children is 2" in refused.text) == ("not_applied", True)

    for session in (older, third):
        await gateway.call("release", session=session)
    assert [write.state for write in await asyncio.gather(*writes)] == ["succeeded"] * 2


async def test_one_principals_new_sessions_do_not_end_anothers_only_one(start):
    gateway = await start(max_children=2, top={"principals": AGENTS})
    anns = await open_session(gateway, headers={"authorization": "Bearer ann-token"})
    for _ in range(3):
        await open_session(gateway, headers={"authorization": "Bearer bob-token"})
    assert (await gateway.call("pid", session=anns, token="ann-token")).status == 200


async def test_write_that_cannot_begin_in_time_never_does(start):
    gateway = await start([sys.executable, "-c", "import time; time.sleep(600)"], timeout="900ms")
    assert (await gateway.call("charge", modern=True)).state == "not_applied"


async def test_idle_child_is_reaped_and_one_with_a_write_in_flight_is_not(start, until_held):
    gateway = await start(idle_timeout="300ms")
    write = asyncio.create_task(gateway.call("hold", modern=True))
    (held,) = await until_held()
    idle = await open_session(gateway)
    await until_gone((await gateway.call("pid", session=idle)).text)

    assert (await gateway.call("pid", session=idle)).status == 404
    await gateway.call("release", modern=True)
    assert (await write).state == "succeeded"
    await until_gone(held["pid"])


@pytest.mark.external
@pytest.mark.parametrize("ending", ["stopped", "killed"])
async def test_grandchild_that_ignores_sigterm_does_not_outlive_the_gateway(start, ending):
    # A gateway in its own process runs on uvloop, and the others here on asyncio's loop.
    gateway = await start(spawn=ending == "killed")
    child, grandchild = (await gateway.call("entrench", {"padding": "x" * 500_000}, modern=True)).text.split()
    assert is_running(grandchild)

    if ending == "killed":
        gateway.process.kill()
    else:
        await gateway.stop()

    await until_gone(child, grandchild)


@pytest.mark.external
async def test_client_that_vanishes_a_thousand_times_leaves_nothing(start, logged):
    script = """read hello; echo '{"jsonrpc": "2.0", "id": 1, "result": {}}'; read never"""
    gateway = await start(["sh", "-c", script], max_children=8, idle_timeout="300ms")
    host, port = gateway.url.removeprefix("http://").split(":")
    body = json.dumps(request("initialize", HELLO)[0])
    head = {"host": f"{host}:{port}", "content-length": len(body)} | HEADERS
    hello = "\r\n".join(["POST /mcp HTTP/1.1", *(f"{name}: {value}" for name, value in head.items()), "", body])

    async def vanish(times):
        for _ in range(times):
            reader, writer = await asyncio.open_connection(host, port)
            writer.write(hello.encode())
            assert b"mcp-session-id" in await reader.readuntil(b"\r\n\r\n")
            writer.transport.abort()

    def descriptors():
        return len(os.listdir("/dev/fd"))

    def children_in_memory():
        gc.collect()
        return sum(type(thing) is Child for thing in gc.get_objects())

    remembered, before = children_in_memory(), descriptors()
    await asyncio.gather(*(vanish(250) for _ in range(4)))
    await until(lambda: len(logged("child_ended")) == len(logged("child_started")))

    # The ledger's pool opens a few connections whenever its reads overlap. A leak would leave hundreds.
    await until(lambda: descriptors() <= before + 20)
    await until(lambda: children_in_memory() <= remembered)
    assert len(logged("child_started")) == 1000
    for started in logged("child_started")[-50:]:
        with pytest.raises(ProcessLookupError):
            os.kill(started["pid"], 0)
