"""A stdio server that starts at once: `till.py BOOK [TOOL...]`. It writes each payment in BOOK, and needs TILL_KEY."""

import json
import os
import sys

book, *more = sys.argv[1:]
if not os.environ.get("TILL_KEY"):
    sys.exit("TILL_KEY is not set")

for request in map(json.loads, sys.stdin):
    method, params = request.get("method"), request.get("params", {})
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "till", "version": "1"}}
        answer = {"result": about | {"protocolVersion": params["protocolVersion"]}}
    elif method == "tools/list":
        reads = [{"name": name, "inputSchema": {"type": "object"}} for name in ("get_balance", *more)]
        pay = {"name": "send_payment", "inputSchema": {"type": "object", "properties": {"to": {"type": "string"}}}}
        answer = {"result": {"tools": [pay, *reads]}}
    elif method == "tools/call" and params["name"] != "send_payment":
        answer = {"result": {"content": [{"type": "text", "text": "Nothing"}]}}
    elif method == "tools/call":
        with open(book, "a") as file:
            call = {"to": params["arguments"].get("to"), "key": os.environ["TILL_KEY"], "folder": os.getcwd()}
            print(json.dumps(call), file=file)
        answer = {"result": {"content": [{"type": "text", "text": "Paid"}]}}
    else:
        answer = {"error": {"code": -32601, "message": "no such method"}}
    if method and "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
