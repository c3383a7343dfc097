"""What a caller asks for, what became of each request, and what it was answered."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.simulator.tools import KEY, TOOLS
from tests.support import client

_RECEIPT = "onceward/receipt"


@dataclass(frozen=True)
class Errand:
    principal: str
    tool: str
    item: str
    wording: int = 0
    run: str | None = None
    key: str | None = None
    step: str | None = None
    request_state: str | None = None
    token: str | None = None
    """It is asked for through the gateway's own tool, with this token."""
    repeats: object = field(default=None, repr=False)
    """The operation that the token was given for."""

    @property
    def rule(self):
        return TOOLS[self.tool]

    @property
    def effect(self):
        return self.rule["effect"]

    @property
    def verified(self):
        return "verify" in self.rule

    @property
    def compared(self):
        """Its probe sees only that the item's count has changed, and not who changed it."""
        return "compare" in self.rule.get("verify", ())

    @property
    def deduplicated(self):
        """The upstream acts once for each forwarded key."""
        return "within" in self.rule.get("forward_key", ())

    @property
    def content(self):
        return self.principal, self.tool, self.item, self.wording

    @property
    def inferred(self):
        return self.key is None and self.step is None

    def __str__(self):
        names = "".join(
            f" {name}={value}" for name in ("run", "key", "step", "request_state") if (value := getattr(self, name))
        )
        repeat = f" to repeat {self.repeats.id}" if self.token else ""
        return f"{self.principal} {self.tool}({self.item}, wording {self.wording}){names}{repeat}"


@dataclass(eq=False)
class Request:
    """One tools/call, with the truth about it, which the gateway can only infer."""

    id: int
    errand: Errand
    made_at: int
    attempts: list = field(default_factory=list)
    """The gateway may claim it again while its caller waits."""
    forwarded: bool = False
    """For a read."""
    disowned: bool = False
    """The caller was told that the request changed nothing."""
    hung_up: bool = False
    """The gateway has seen the caller hang up."""
    heard_before: list = field(default_factory=list)

    def __str__(self):
        return f"call {self.id}"

    @property
    def operation(self):
        """The latest that the request was claimed for, if any."""
        return self.attempts[-1].operation if self.attempts else None

    @property
    def arguments(self):
        if self.errand.token:
            return self.errand.repeats.first.arguments
        return {"item": self.errand.item, "wording": self.errand.wording, "reason": f"try {self.id}"}

    def on_the_wire(self):
        errand = self.errand
        meta = {f"onceward/{name}": value for name in ("run", "key", "step") if (value := getattr(errand, name))}
        arguments = self.arguments | ({KEY: f"made up {self.id}"} if "forward_key" in errand.rule else {})
        params = {"name": errand.tool, "arguments": arguments, "_meta": meta}
        if errand.token:
            params |= {"name": "onceward_repeat", "arguments": {"confirm": errand.token}}
        if errand.request_state:
            params |= {"requestState": errand.request_state, "inputResponses": {}}
        return client.request("tools/call", params, request_id=self.id, modern=errand.tool == "order")


@dataclass(eq=False)
class Attempt:
    """One claim of a request, which lets the gateway send it once."""

    id: str
    request: Request
    operation: object
    claimed_at: int
    """On the database's clock."""
    overdue: Callable = lambda: False
    """Whether `absent_after` has passed since the attempt ended. By then the effect shows, or never will."""
    objection: tuple | None = None
    """The earlier operation that should have held the request back, and why."""
    sent: bool = False
    key: str | None = None
    """The forwarded key that it was sent with."""
    in_transit: bool = False
    applied: bool = False
    cleared: bool = False
    """The gateway has been given evidence that the attempt had no effect."""
    reply: dict | None = None

    @property
    def errand(self):
        return self.request.errand

    @property
    def may_have_applied(self):
        return self.sent and not self.cleared

    def was_told(self, words):
        return self.reply is not None and text_of(self.reply).startswith(words)

    def __str__(self):
        return f"call {self.id}"


class Answer:
    def __init__(self, status, body):
        message = json.loads(body) if body.startswith(b"{") else {}
        self.status = status
        self.error = message.get("error")
        self.result = message.get("result", {})
        carrier = self.error.get("data", {}) if self.error else self.result.get("_meta", {})
        self.receipt = carrier.get(_RECEIPT, {})
        self.verdict = self.receipt.get("reason") or self.receipt.get("decision")
        self.text = text_of(message)
        self.request_state = self.result.get("requestState")
        self.made = self.result.get("structuredContent", {}).get("id")
        self.seen_applied = self.text.startswith("[onceward:confirmed]") and not self.result.get("isError")
        """A success that rests on a probe, and not on the upstream's reply."""

    def __str__(self):
        about = " ".join(self.receipt[name] for name in ("operation", "state") if name in self.receipt)
        return f"{self.verdict or f'HTTP {self.status}'} {about}: {self.text[:110]!r}"


def text_of(message):
    if "error" in message:
        return message["error"]["message"]
    result = message.get("result", {})
    return "\n".join(block["text"] for block in result.get("content", [])) or result.get("requestState", "")
