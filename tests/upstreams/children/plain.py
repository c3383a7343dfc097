"""A stdio server of both eras that misbehaves on request. It keeps its books in its working folder."""

import json
import os
import signal
import subprocess
import sys

EARLY = sys.argv[1]
"""What it does with server/discover: answer, refuse, crash or ignore."""
SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"
held, asking, subscriptions = [], [], []


def say(**message):
    print(json.dumps({**message, "jsonrpc": "2.0"}), flush=True)


def answer(request, text, **more):
    say(result={"content": [{"type": "text", "text": str(text)}], **more}, id=request["id"])


def record(book, entry):
    with open(book, "a") as file:
        print(json.dumps(entry), file=file)


def progress(request):
    if (token := request["params"].get("_meta", {}).get("progressToken")) is not None:
        note = request["params"]["arguments"].get("name")
        say(method="notifications/progress", params={"progressToken": token, "progress": 1, "message": note})


def call(request, tool, arguments):
    record("calls", {"tool": tool, "id": request["id"], "pid": os.getpid()})
    match tool:
        case "hold":
            return held.append(request)
        case "release":
            for waiting in held:
                progress(waiting)
            while held:
                answer(held[-1], held.pop()["params"]["arguments"].get("name"))
        case "die":
            os._exit(3)
        case "environment":
            return answer(request, json.dumps({"env": dict(os.environ), "argv": sys.argv[2:]}))
        case "noise":
            os.write(1, b'Listening!\n\xff\xfe\n\n[1]\n{"id": %d, "error": {"a": "log"}}\nwait...' % request["id"])
        case "complain":
            print(arguments["text"], file=sys.stderr, flush=True)
        case "large":
            return answer(request, "x" * arguments["size"])
        case "flood":
            for number in range(arguments["count"]):
                say(method="notifications/resources/updated", params={"uri": f"file:///{number}"})
        case "announce":
            for subscription in subscriptions:
                say(method="notifications/tools/list_changed", params={"_meta": {SUBSCRIPTION: subscription}})
        case "ask":
            asking.append(request)
            return say(id="question", method="elicitation/create", params={"message": "Sure?"})
        case "sloppy":
            line = (
                b'\xef\xbb\xbf{"jsonrpc":"2.0","id":"%d","result":{"content":[{"type":"text","text":"caf\xe9"}]}}\r\n'
            )
            return os.write(1, line % request["id"])
        case "entrench":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return answer(request, f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        case "deafen":
            os.close(0)
            answer(request, os.getpid())
            signal.pause()
    return answer(request, os.getpid())


for line in sys.stdin:
    message = json.loads(line)
    params = message.get("params", {})
    match message.get("method"):
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "plain", "version": "1"}}
            say(id=message["id"], result={"protocolVersion": params["protocolVersion"], **about})
        case "server/discover" if EARLY == "answer":
            say(id=message["id"], result={"supportedVersions": ["2026-07-28"], "capabilities": {}})
        case "server/discover" if EARLY == "refuse":
            say(id=message["id"], error={"code": -32601, "message": "Never heard of it"})
        case "server/discover" if EARLY == "crash":
            sys.exit("received a request before initialize")
        case "tools/list":
            say(id=message["id"], result={"tools": [{"name": "pid", "inputSchema": {"type": "object"}}]})
        case "tools/call":
            call(message, params["name"], params.get("arguments"))
        case "subscriptions/listen":
            subscriptions.append(message["id"])
            say(method="notifications/subscriptions/acknowledged", params={"_meta": {SUBSCRIPTION: message["id"]}})
        case "notifications/cancelled":
            record("cancelled", params["requestId"])
        case None:
            answer(asking.pop(), json.dumps(message.get("result")))
