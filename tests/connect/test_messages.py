"""What a client and its server say to each other gets through `connect`."""

import pytest
from aiohttp import web

from tests.support.client import until
from tests.support.stdio import until_gone
from tests.support.upstream import Gate, event
from tests.support.windows import receipt, value

ERAS = pytest.mark.parametrize("modern", [False, True], ids=["legacy", "modern"])


async def test_server_gets_the_clients_folder_environment_and_stderr_and_the_log_gets_no_secret(
    desk, caplog, monkeypatch
):
    monkeypatch.setenv("TZ", "the gateway's")
    await desk.serve()
    window = await desk.open(env={"API_KEY": "hunter2", "ODD": "a\nb \udcff"}, umask=0o027)

    seen = value(await window.call("get_environment"))
    await window.call("get_printed")

    assert (seen["folder"], seen["umask"]) == (str(desk.folder / "a"), 0o027)
    assert (seen["env"]["ODD"], seen["env"].get("TZ")) == ("a\nb \udcff", None)
    await until(lambda: "my key is hunter2" in window.printed)
    assert "hunter2" not in repr([getattr(record, "fields", record.args) for record in caplog.records])
    assert await window.close() == 0
    await until_gone(seen["pid"])


async def test_servers_requests_and_notifications_reach_the_client(desk):
    await desk.serve()
    window = await desk.open()
    for method in ("roots/list", "sampling/createMessage", "elicitation/create", "ping"):
        window.results[method] = {"for": method}
        assert value(await window.call("get_asked", {"method": method})) == {"for": method}

    await window.ask("tools/call", {"name": "get_told", "_meta": {"progressToken": "p"}})

    await until(lambda: any(it.get("method") == "notifications/tools/list_changed" for it in window.received))
    assert [it["params"] for it in window.received if it.get("method") == "notifications/progress"] == [
        {"progressToken": "p"}
    ]


@ERAS
async def test_timed_out_write_goes_on_and_a_timed_out_read_is_cancelled(desk, modern):
    await desk.serve()
    window = await desk.open(modern=modern)
    given_up = [window.begin("tools/call", {"name": tool}, modern=modern) for tool in ("hold", "get_slowly")]
    await until(lambda: desk.calls("hold") and desk.calls("get_slowly"))
    for request_id in given_up:
        window.send({"method": "notifications/cancelled", "params": {"requestId": request_id, "reason": "timeout"}})
    await until(lambda: desk.calls("(cancelled)"))

    await window.call("get_released", modern=modern)
    retry = await window.call("hold", modern=modern)

    assert (value(retry), receipt(retry)["decision"], len(desk.calls("hold"))) == ("released", "replayed", 1)
    assert [it["id"] for it in desk.calls("(cancelled)")] == [desk.calls("get_slowly")[0]["id"]]
    assert [window.answers(request_id) for request_id in given_up] == [[], []]


async def test_large_messages_pass_and_bad_lines_are_answered(desk):
    desk.write(limits={"request_size": "2MiB"})
    await desk.serve()
    window = await desk.open()
    window.process.stdin.write(b"\r\nnot json\n[]\n")

    too_large = await window.call("charge", {"text": "x" * (3 << 20)})
    echoed = await window.call("charge", {"text": "é\n" * (200 << 10)})

    assert "limits.request_size" in too_large["error"]["message"]
    assert value(echoed) == {"text": "é\n" * (200 << 10)}
    assert [it["error"]["code"] for it in window.answers(None)] == [-32700, -32600]


async def test_client_that_falls_back_to_initialize_keeps_its_one_process(desk):
    await desk.serve()
    window = await desk.start("shop", "--", *desk.command("legacy"))
    assert "error" in await window.ask("server/discover", modern=True)
    await window.initialize()
    assert (value(await window.call("charge", {"n": 1})), len(desk.calls("(start)"))) == ({"n": 1}, 1)


@ERAS
async def test_server_that_crashes_is_started_again_and_its_write_is_not_sent_again(desk, modern):
    await desk.serve()
    window = await desk.open(modern=modern)
    answers = [await window.call("crash", modern=modern) for _ in range(2)]
    assert ([receipt(answer)["state"] for answer in answers], len(desk.calls("crash"))) == (["unknown"] * 2, 1)
    assert value(await window.call("charge", {"n": 1}, modern=modern)) == {"n": 1}


async def test_answer_that_comes_after_the_clients_last_line_is_given_and_kept_for_a_retry(desk, upstream):
    desk.write({"shop": {"url": upstream.url, "tools": {"charge": "repeatable"}}})
    await desk.serve()
    gate, first = upstream.next("charge", Gate()), await desk.open("shop")
    sent = first.begin("tools/call", {"name": "charge", "arguments": {}})
    await gate.reached.wait()
    first.process.stdin.close()
    await until(desk.has_no_window)
    gate.open()

    assert (receipt(await first.answer(sent))["decision"], await first.ended()) == ("executed", 0)
    assert (receipt(await (await desk.open("shop")).call("charge"))["decision"], upstream.count("charge")) == (
        "replayed",
        1,
    )


async def test_http_server_gets_a_session_a_stream_and_a_new_session_after_a_404(desk, upstream):
    sessions = iter(["first", "second"])

    async def begin(seen):
        return seen.result({"protocolVersion": "2025-06-18"}, headers={"mcp-session-id": next(sessions)})

    async def announce(seen):
        stream = await seen.stream()
        await stream.write(event({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
        return stream

    async def forget(seen):
        return web.Response(status=404)

    upstream.always("initialize", begin)
    upstream.next("GET", announce)
    upstream.next("tools/list", forget)
    desk.write({"shop": {"url": upstream.url}})
    await desk.serve()
    window = await desk.open("shop", "--bearer-from", "KEY", "--header-from", "X-Shop=UNSET", env={"KEY": "hunter2"})
    await until(lambda: any("method" in it for it in window.received))

    assert "result" in await window.ask("tools/list")
    await window.close()

    await until(lambda: upstream.requests("DELETE"))
    assert [it.headers["mcp-session-id"] for it in upstream.requests("tools/list")] == ["first", "second"]
    headers = upstream.requests("DELETE")[0].headers
    assert (headers["authorization"], headers["mcp-protocol-version"]) == ("Bearer hunter2", "2025-06-18")
    assert not [name for name in headers if name.lower().startswith(("x-onceward", "x-shop"))]


async def test_http_stream_that_ends_early_is_resumed_and_an_http_error_is_an_answer(desk, upstream):
    async def pause(seen):
        stream = await seen.stream()
        await stream.write(b"id: 1\nretry: 1\ndata:\n\n")
        return stream

    async def rest(seen):
        if "last-event-id" not in seen.headers:
            return web.Response(status=405)
        stream = await seen.stream()
        await stream.write(event(upstream.requests("resources/read")[0].message({"contents": []})))
        return stream

    async def refuse(seen):
        return web.Response(status=400, text="<html>No</html>")

    async def refuse_with_no_id(seen):
        return seen.rpc_error(-32600, "No session", 400, id="server-error")

    for name, behaviour in {
        "resources/read": pause,
        "GET": rest,
        "ping": refuse,
        "server/discover": refuse_with_no_id,
    }.items():
        upstream.always(name, behaviour)
    desk.write({"shop": {"url": upstream.url}})
    await desk.serve()
    window = await desk.start("shop")

    assert (await window.ask("server/discover", modern=True))["error"]["message"] == "No session"
    await window.initialize()
    assert (await window.ask("resources/read", {"uri": "file:///a"}))["result"] == {"contents": []}
    assert "HTTP 400" in (await window.ask("ping"))["error"]["message"]


async def test_modern_http_server_gets_the_headers_that_repeat_the_body(desk, upstream):
    async def list_tools(seen):
        schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
        return seen.result({"tools": [{"name": "charge", "inputSchema": schema}]})

    upstream.always("tools/list", list_tools)
    desk.write({"shop": {"from_client": True}})
    await desk.serve()
    window = await desk.start("shop", "--url-from", "URL", env={"URL": upstream.url})

    await window.call("charge", {"region": "eu"}, modern=True)

    headers = upstream.requests("charge")[0].headers
    names = ("protocol-version", "method", "name", "param-region")
    assert [headers[f"mcp-{name}"] for name in names] == ["2026-07-28", "tools/call", "charge", "eu"]


async def test_person_at_the_window_decides_a_repeat(desk):
    await desk.serve()
    window = await desk.start()
    await window.initialize(elicitation={"form": {}})
    window.results["elicitation/create"] = {"action": "decline"}
    for _ in range(2):
        await window.call("charge")
    asked = [it for it in window.received if it.get("method") == "elicitation/create"]
    assert (len(asked), len(desk.calls("charge"))) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["shpo"], 'has no upstream "shpo" (did you mean "shop"?)'),
        (["shop"], "the entry must give -- COMMAND or --url-from"),
        (["mail"], "upstreams.mail.env.API_KEY: the variable MAIL_KEY is not set"),
    ],
)
async def test_entry_that_names_no_server_says_why(desk, arguments, cause):
    desk.write({"shop": {"from_client": True}, "mail": {"command": ["mail"], "env": {"API_KEY": "${MAIL_KEY}"}}})
    await desk.serve()
    window = await desk.start(*arguments)
    assert (await window.ended(), cause in window.printed) == (2, True), window.printed


async def test_upstream_that_was_just_added_is_served_and_a_missing_command_is_named(desk):
    await desk.serve()
    desk.write({"mail": {"from_client": True}})
    window = await desk.start("mail", "--", "no-such-program", "--password=hunter2")
    text = (await window.initialize())["error"]["message"]
    assert ('"no-such-program" was not found' in text, "hunter2" in text) == (True, False)
