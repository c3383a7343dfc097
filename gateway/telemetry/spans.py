"""A span as plain values. The SDK's own would cost as much as the rest of a read."""

import random
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

from msgspec import Struct, field
from opentelemetry.trace import SpanKind

SAMPLED = 1


class Link(NamedTuple):
    trace_id: str
    span_id: str
    relation: str | None = None


class Span(Struct, eq=False):
    """Its ids are in hex."""

    name: str
    kind: SpanKind
    trace_id: str
    parent_id: str | None
    flags: int
    attributes: dict[str, str]
    on_end: Callable[["Span"], None]
    id: str = field(default_factory=lambda: f"{random.getrandbits(64) or 1:016x}")
    links: tuple[Link, ...] = ()
    error: str | None = None
    """Its `error.type`."""
    started_at: int = field(default_factory=time.time_ns)
    began: int = field(default_factory=time.perf_counter_ns)
    nanoseconds: int = 0

    context: ClassVar[object] = SimpleNamespace(trace_flags=SimpleNamespace(sampled=True))
    """All that the SDK's queue looks at. Only sampled spans are put in it."""

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.id}-{self.flags:02x}"

    def end(self) -> None:
        self.nanoseconds = time.perf_counter_ns() - self.began
        self.on_end(self)


def new_trace_id() -> str:
    return f"{random.getrandbits(128) or 1:032x}"
