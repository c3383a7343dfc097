"""A span as plain values. The SDK's own would cost as much as the rest of a read."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

from opentelemetry.trace import SpanKind

SAMPLED = 1


class Link(NamedTuple):
    trace_id: str
    span_id: str
    relation: str | None = None


class Span:
    """Its ids are in hex."""

    __slots__ = (
        "_began",
        "_on_end",
        "attributes",
        "error",
        "flags",
        "id",
        "kind",
        "links",
        "name",
        "nanoseconds",
        "parent_id",
        "started_at",
        "trace_id",
    )

    def __init__(
        self,
        name: str,
        kind: SpanKind,
        trace_id: str,
        parent_id: str | None,
        flags: int,
        attributes: dict[str, str],
        on_end: Callable[["Span"], None],
    ) -> None:
        self.name = name
        self.kind = kind
        self.trace_id = trace_id
        self.id = f"{random.getrandbits(64) or 1:016x}"
        self.parent_id = parent_id
        self.flags = flags
        self.attributes = attributes
        self.links: tuple[Link, ...] = ()
        self.error: str | None = None
        """Its `error.type`."""
        self.started_at = time.time_ns()
        self.nanoseconds = 0
        self._began = time.perf_counter_ns()
        self._on_end = on_end

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.id}-{self.flags:02x}"

    def end(self) -> None:
        self.nanoseconds = time.perf_counter_ns() - self._began
        self._on_end(self)


def new_trace_id() -> str:
    return f"{random.getrandbits(128) or 1:032x}"
