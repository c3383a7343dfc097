"""A stdio server of both eras. Each call is a line in the file that its first argument names."""

import json
import os
import signal
import sys

BOOK, ERAS = sys.argv[1], sys.argv[2]
held, asking = [], {}


def say(**message):
    print(json.dumps({**message, "jsonrpc": "2.0"}), flush=True)


def answer(request, value):
    say(result={"content": [{"type": "text", "text": json.dumps(value)}]}, id=request["id"])


def note(**entry):
    with open(BOOK, "a") as file:
        print(json.dumps(entry | {"folder": os.getcwd(), "pid": os.getpid(), "key": os.getenv("API_KEY")}), file=file)


def release(*_):
    while held:
        answer(held.pop(), "released")


def call(request, tool, arguments):
    note(tool=tool, id=request["id"])
    match tool:
        case _ if tool.startswith(("hold", "get_slowly")):
            held.append(request)
        case "get_released":
            release()
            answer(request, "ok")
        case _ if tool.startswith("crash"):
            os._exit(3)
        case "get_asked":
            asking[arguments["method"]] = request
            say(id=arguments["method"], method=arguments["method"], params={})
        case "get_told":
            say(method="notifications/progress", params={"progressToken": request["params"]["_meta"]["progressToken"]})
            answer(request, "ok")
            say(method="notifications/tools/list_changed")
        case "get_printed":
            print(f"my key is {os.environ['API_KEY']}", file=sys.stderr, flush=True)
            answer(request, "ok")
        case "get_effects":
            with open(BOOK) as file:
                made = [it for it in map(json.loads, file) if it["tool"] == "crash" and it["folder"] == os.getcwd()]
            answer(request, {"count": len(made)})
        case "get_environment":
            os.umask(umask := os.umask(0))
            answer(request, {"env": dict(os.environ), "folder": os.getcwd(), "umask": umask, "pid": os.getpid()})
        case _:
            answer(request, arguments)


signal.signal(signal.SIGUSR1, release)
note(tool="(start)")
for line in sys.stdin:
    message = json.loads(line)
    params = message.get("params", {})
    match message.get("method"):
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "server", "version": "1"}}
            say(id=message["id"], result={"protocolVersion": params["protocolVersion"], **about})
        case "server/discover" if ERAS == "both":
            say(id=message["id"], result={"supportedVersions": ["2026-07-28"], "capabilities": {}})
        case "tools/list":
            say(id=message["id"], result={"tools": [{"name": "charge", "inputSchema": {"type": "object"}}]})
        case "tools/call":
            call(message, params["name"], params.get("arguments"))
        case "notifications/cancelled":
            note(tool="(cancelled)", id=params["requestId"])
        case None:
            answer(asking.pop(message["id"]), message.get("result"))
        case _ if "id" in message:
            say(id=message["id"], error={"code": -32601, "message": "Never heard of it"})
