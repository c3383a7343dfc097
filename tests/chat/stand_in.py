"""Slack on loopback, written from its documentation and without its SDK: the Web API, its limits, and signed clicks."""

import hashlib
import hmac
import itertools
import json
import time
from urllib.parse import urlencode

from aiohttp import web

from tests.support.client import until
from tests.support.upstream import ScriptedUpstream

TOKEN, SIGNING_SECRET = "xoxb-for-tests", "8f742231b10e8888abcd99yyyzzz85a5"
CHANNEL, CHANNEL_ID = "#approvals", "C0APPROVALS"
_LONGEST = {
    "button": {"text": 75, "value": 2000, "action_id": 255},
    "section": {"text": 3000},
    "input": {"label": 2000},
}
_LONGEST_IN_A_DIALOG = {"title": 100, "text": 300, "confirm": 30, "deny": 30}


def within(value):
    """Every JSON object in a value."""
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from within(inner)


def fault_in(blocks):
    if len(json.dumps(blocks, ensure_ascii=False)) > 13_000:
        return "msg_blocks_too_long"
    for part in within(blocks):
        limits = _LONGEST_IN_A_DIALOG if "deny" in part else _LONGEST.get(part.get("type"), {})
        texts = {name: part[name]["text"] if isinstance(part[name], dict) else part[name] for name in limits}
        if part.get("text") == "" or any(len(texts[name]) > most for name, most in limits.items()):
            return "invalid_blocks"
    return "invalid_blocks" if len(blocks) > 50 else None


def signed(body, secret=SIGNING_SECRET, age=0):
    """The keyword arguments of a POST."""
    at = str(int(time.time()) - age)
    signature = hmac.new(secret.encode(), f"v0:{at}:{body}".encode(), hashlib.sha256).hexdigest()
    headers = {"x-slack-request-timestamp": at, "x-slack-signature": f"v0={signature}"}
    return {"content": body, "headers": headers | {"content-type": "application/x-www-form-urlencoded"}}


class Message:
    _clicks = itertools.count()

    def __init__(self, ts, body):
        self.ts, self.body = ts, body
        parts = list(within(body))
        self.text = "\n".join(part["text"] for part in parts if isinstance(part.get("text"), str))
        self.buttons = {part["text"]["text"]: part for part in parts if part.get("type") == "button"}

    def click(self, label, member, note=None):
        """The body that Slack sends for it."""
        pressed = self.buttons[label] | {"block_id": "x1", "action_ts": f"{time.time():.0f}.{next(self._clicks):06}"}
        inputs = (part for part in within(self.body) if part.get("type") == "input")
        typed = {"type": "plain_text_input", "value": note}
        payload = {
            "type": "block_actions",
            "team": {"id": "T0TEAM", "domain": "example"},
            "user": {"id": member, "username": "lead", "team_id": "T0TEAM"},
            "container": {"type": "message", "message_ts": self.ts, "channel_id": CHANNEL_ID, "is_ephemeral": False},
            "channel": {"id": CHANNEL_ID, "name": CHANNEL[1:]},
            "message": self.body | {"ts": self.ts},
            "state": {"values": {it["block_id"]: {it["element"]["action_id"]: typed} for it in inputs}},
            "actions": [pressed],
        }
        return urlencode({"payload": json.dumps(payload)})


class Slack(ScriptedUpstream):
    def __init__(self):
        super().__init__()
        self.messages = {}
        self.whispers = []
        """Each ephemeral message, as (member, text)."""
        self.calls = []
        self.answers = []
        """Responses for the next calls, in place of the usual."""
        self._numbers = itertools.count(1)

    def section(self):
        api = self.url.replace("/mcp", "/api")
        return f"slack: {{token: {TOKEN}, signing_secret: {SIGNING_SECRET}, channel: '{CHANNEL}', api_url: '{api}'}}\n"

    async def showing(self, text):
        return await until(lambda: next((it for it in reversed(self.messages.values()) if text in it.text), None))

    async def told(self, member, text):
        await until(lambda: any(to == member and text in said for to, said in self.whispers))

    async def _handle(self, request):
        method, body = request.path.removeprefix("/api/"), await request.json()
        self.calls.append(method)
        if self.answers:
            return self.answers.pop(0)
        if error := self._refusal(request, method, body):
            return web.json_response({"ok": False, "error": error})
        if method == "chat.postEphemeral":
            self.whispers.append((body["user"], body["text"]))
            return web.json_response({"ok": True, "message_ts": "1.0"})
        ts = body["ts"] if method == "chat.update" else f"1700000000.{next(self._numbers):06}"
        self.messages[ts] = Message(ts, body)
        return web.json_response({"ok": True, "channel": CHANNEL_ID, "ts": ts})

    def _refusal(self, request, method, body):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return "invalid_auth"
        if method not in ("chat.postMessage", "chat.update", "chat.postEphemeral"):
            return "unknown_method"
        if body["channel"] != CHANNEL_ID and (body["channel"], method) != (CHANNEL, "chat.postMessage"):
            return "channel_not_found"
        if method == "chat.update" and body["ts"] not in self.messages:
            return "message_not_found"
        return fault_in(body.get("blocks", []))
