"""A stdio server that prints what it is given and what it answers, as servers under development do."""

import json
import sys
from urllib.parse import quote

print("started with", *sys.argv[1:], "so the password is", sys.argv[-1].partition(":")[2], file=sys.stderr, flush=True)
earlier = None
for line in sys.stdin:
    request = json.loads(line)
    arguments = request["params"].get("arguments", {})
    result = {"content": [], "structuredContent": {"issued": "tok-from-the-server"}}
    if request["method"] == "tools/call":
        card = str(arguments.get("card", ""))
        said = [line[:4000], arguments, json.dumps(arguments, indent=1), *arguments.values(), quote(card), earlier]
        print(*said, f"cut: {card[:7]}...{card[-7:]}", "issuing tok-from-the-server", sep="\n", file=sys.stderr)
        print("charging", card, flush=True)
        print("finished", request["params"]["name"], file=sys.stderr, flush=True)
        earlier = card
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
