"""What the gateway is told and what it answers, as typed values."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

State = Literal[
    "held", "denied", "shadowed", "sent", "awaiting_input", "succeeded", "errored", "unknown", "not_applied", "released"
]


@dataclass(frozen=True, kw_only=True)
class _Answer:
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The gateway's JSON, which also has the fields that this class does not name."""

    @classmethod
    def from_json(cls, raw: Mapping[str, Any], **parsed: Any) -> Self:
        named = {it.name: raw[it.name] for it in fields(cls) if it.name in raw}
        return cls(**named | parsed | {"raw": raw})


@dataclass(frozen=True, kw_only=True)
class Receipt(_Answer):
    """What the gateway did with a call."""

    decision: Literal["executed", "replayed", "refused", "shadowed", "asked"]
    operation: str | None = None
    state: State | None = None
    check: Literal["confirmed", "contradicted", "unchecked"] | None = None
    run: str | None = None
    protected_until: str | None = None
    url: str | None = None
    reason: str | None = None
    retry: Literal["later", "confirm", "after_operator", "never"] | None = None
    confirm: str | None = None
    retry_after: int | None = None
    mode: str | None = None
    would: str | None = None

    @classmethod
    def of(cls, result: object) -> Self | None:
        """The receipt on a tool's result, from an MCP SDK or as JSON. A read that was answered has none."""
        meta = result.get("_meta") if isinstance(result, Mapping) else getattr(result, "meta", None)
        raw = (meta or {}).get("onceward/receipt")
        return cls.from_json(raw) if raw else None


@dataclass(frozen=True, kw_only=True)
class Operation(_Answer):
    """One intended side effect, however many calls ask for it."""

    id: str
    upstream: str
    tool: str
    state: State
    approved: bool
    run: str | None = None
    step: str | None = None
    detail: str | None = None

    @property
    def undecided(self) -> bool:
        return self.state == "held" and not self.approved


@dataclass(frozen=True, kw_only=True)
class SheetStep(_Answer):
    id: str | None
    status: Literal["planned", "executed", "not_executed", "unknown", "pending_cancel", "compensated"]
    tool: str | None = None
    operation: str | None = None
    duplicates: int = 0


@dataclass(frozen=True, kw_only=True)
class Outstanding(_Answer):
    kind: str
    step: str | None = None
    operation: str | None = None
    detail: str | None = None


@dataclass(frozen=True, kw_only=True)
class Settlement(_Answer):
    """What a run did. `settled` says that nothing is in doubt, and only `outcome` says that the run succeeded."""

    run: str
    settled: bool
    outcome: Literal["complete", "incomplete", "compensated"]
    steps: tuple[SheetStep, ...]
    unplanned: tuple[SheetStep, ...]
    outstanding: tuple[Outstanding, ...]


@dataclass(frozen=True)
class Certificate:
    """A run's signed outcome. Reading it checks no signature: `onceward certificate verify` does."""

    envelope: Mapping[str, Any]

    @property
    def payload(self) -> dict[str, Any]:
        return dict(json.loads(base64.b64decode(self.envelope["payload"])))

    @property
    def complete(self) -> bool:
        return bool(self.payload["complete"])

    def to_json(self) -> str:
        """The text of the file that `onceward certificate verify` takes."""
        return json.dumps(self.envelope)


@dataclass(frozen=True, kw_only=True)
class Usage:
    """One model call's tokens. Cached tokens are part of the input, and reasoning is part of the output."""

    model: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_creation_tokens: int = 0
    reasoning_tokens: int = 0
