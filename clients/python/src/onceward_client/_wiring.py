"""What every framework's wiring does around a model call and a tool call."""

import contextlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onceward_client.client import Run
from onceward_client.errors import ENDINGS, ApprovalPending, GatewayError, OncewardError
from onceward_client.values import Receipt, Usage

_CHARACTERS_PER_TOKEN = 4
_REPEAT_TOOL = "onceward_repeat"


class Wiring:
    def __init__(self, run: Run, upstreams: Sequence[str]) -> None:
        self.run = run
        self.upstreams = upstreams
        self.http_timeout = run.gateway.timeout + 30
        """A call's own timeout must come first. One of HTTP would end the MCP session, and the run with it."""
        self._turn: str | None = None
        self._offered_by: dict[str, str] = {}

    def offers(self, upstream: str, tool: str) -> bool:
        """Whether the model gets the tool from this upstream. Each lists the gateway's own. Raises ValueError."""
        first = self._offered_by.setdefault(tool, upstream)
        if first != upstream and tool != _REPEAT_TOOL:
            # A framework would send the calls of both to one of them.
            raise ValueError(f"the upstreams {first} and {upstream} both have a tool {tool}: deny it in one of them")
        return first == upstream

    async def upstream_for(self, tool: str, arguments: Mapping[str, Any]) -> str:
        """A repeat goes to the upstream that gave its token, which begins with the operation's id."""
        token = arguments.get("confirm") if tool == _REPEAT_TOOL and len(self.upstreams) > 1 else None
        if isinstance(token, str) and (operation := token.strip().partition(".")[0]):
            # The gateway tells the model what is wrong with a token.
            with contextlib.suppress(GatewayError):
                if (upstream := (await self.run.gateway.operation(operation)).upstream) in self.upstreams:
                    return upstream
        return self._offered_by[tool]

    async def before_model_call(self) -> None:
        """Raises RunEnded."""
        self._turn = await self.run.begin_turn(upstreams=self.upstreams)

    async def after_model_call(self, usage: Usage, prompt: object, answer: object) -> None:
        """An answer that passes the limit is paid for, so it is kept. The next model call or tool call is refused."""
        if not (usage.input_tokens or usage.output_tokens):
            # Some providers report nothing, as when they stream. Such calls must not be free.
            usage = replace(usage, input_tokens=_estimate(prompt), output_tokens=_estimate(answer))
        await self.run.report_usage(usage)

    def call_meta(self, saved_id: str | None = None) -> dict[str, Any]:
        """The `_meta` for all the tries of one tool call, with an id by which the gateway knows them to be the same.

        `saved_id` is one that the agent's saved state gives again at each resume. The gateway keeps it for good.
        """
        named = {"onceward/call": saved_id} if saved_id else {"callId": uuid.uuid4().hex}
        return self.run.meta(turn=self._turn) | named

    def raise_for_refusal(self, meta: Mapping[str, Any] | None, content: Sequence[object]) -> None:
        """Raises RunEnded or ApprovalPending. Any other refusal is for the model to read.

        This goes by the receipt, since a server can write any text.
        """
        receipt = Receipt.of({"_meta": meta})
        if receipt is None or receipt.decision != "refused":
            return
        if receipt.reason == "approval_required" and receipt.operation:
            self.run.held_calls.add(receipt.operation)
            raise ApprovalPending(_text_of(content), receipt)
        if receipt.reason in ENDINGS:
            raise ENDINGS[receipt.reason](_text_of(content), receipt)


def _text_of(content: Sequence[object]) -> str:
    return " ".join(it.get("text", "") if isinstance(it, dict) else getattr(it, "text", "") for it in content)


def _estimate(text: object) -> int:
    return len(str(text)) // _CHARACTERS_PER_TOKEN + 1


def interruption_of(pending: ApprovalPending) -> dict[str, Any]:
    """What a framework's interruption carries: plain JSON, which `Receipt.of` reads as it does a result."""
    return {
        "message": str(pending),
        "_meta": {"onceward/receipt": dict(pending.receipt.raw if pending.receipt else {})},
    }


def also_a(base: type[Exception], error: OncewardError) -> OncewardError:
    """The same error, made an instance of `base` too. A framework wraps or retries any errors but its own."""
    kind, arguments = type(error), (str(error), error.receipt)
    # Pickle cannot find a class that is made here, so the error is pickled as its plain kind.
    members = {"__module__": kind.__module__, "__reduce__": lambda _: (kind, arguments)}
    both: type[OncewardError] = type(kind.__name__, (kind, base), members)
    return both(*arguments)
