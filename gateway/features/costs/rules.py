"""Spans that report usage, and which of them only repeat what others report."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from gateway.core.identity import as_named
from gateway.features.costs.otlp import ExportedSpan
from gateway.features.costs.settings import Prices, Usage
from gateway.protocol.messages import checked_name
from gateway.slices import Sliced

DEEPEST = 32
ROOT = ""
"""Stands for the parent of a span that has none."""


class UsageSpanKind(StrEnum):
    CALL = "call"
    AGENT = "agent"
    UNSURE = "unsure"
    """The span names a model and no operation. In older conventions, both model calls and their sums did."""


class UsageSpan(Struct, frozen=True, gc=False):
    trace: str
    id: str
    ancestors: tuple[str, ...]
    """The span's parent first, and then as many further ancestors as its batch showed."""
    kind: UsageSpanKind
    started: int
    ended: int
    named: str | None
    """The run that the span's own attributes name."""
    conversation: str | None
    provider: str | None
    usage: Usage


def parts_of(spans: Sequence[UsageSpan]) -> dict[str, list[UsageSpan]]:
    """For each span of one trace that sums up others, the spans that it sums. The innermost sum comes first."""
    parents = {
        child: parent
        for span in spans
        for child, parent in zip((span.id, *span.ancestors), span.ancestors, strict=False)
    }
    lines = {span.id: ancestors_of(span.id, parents) for span in spans}
    by_id, found = {span.id: span for span in spans}, dict[str, list[UsageSpan]]()
    agents = [span for span in spans if span.kind is UsageSpanKind.AGENT]
    for part in spans:
        line = lines[part.id]
        wholes = [by_id[above] for above in line if above in by_id and _sums(by_id[above], part)]
        if agents and not wholes and part.kind is not UsageSpanKind.AGENT:
            wholes = [agent for agent in agents if _seems_above(agent, lines[agent.id], part, line)]
        for whole in wholes:
            found.setdefault(whole.id, []).append(part)
    return dict(sorted(found.items(), key=lambda item: len(item[1])))


def ancestors_of(span: str, parents: Mapping[str, str]) -> tuple[str, ...]:
    """A span's ancestors, up to ROOT or the first whose parent is not known. Spans in a circle have none."""
    line, above = list[str](), span
    while above in parents and len(line) < DEEPEST:
        above = parents[above]
        line.append(above)
    return (ROOT,) if span in line else tuple(line)


def _sums(ancestor: UsageSpan, part: UsageSpan) -> bool:
    if ancestor.kind is not UsageSpanKind.CALL:
        return True
    # A framework and the provider's client may each make a span of one call.
    return part.ancestors[0] == ancestor.id and part.usage.tokens == ancestor.usage.tokens


def _seems_above(agent: UsageSpan, agents_line: tuple[str, ...], part: UsageSpan, line: tuple[str, ...]) -> bool:
    """Whether one span seems to contain another, by their times, where a span between them is missing."""
    broken = line[-1] != ROOT and line[-1] not in agents_line
    return broken and agent.started <= part.started and part.ended <= agent.ended


# Pydantic AI gives an agent's sum under the second.
_OWN, _SUMMED = "gen_ai.usage.", "gen_ai.aggregated_usage."
_COUNTS = {
    "input_tokens": ("input_tokens", "prompt_tokens"),
    "output_tokens": ("output_tokens", "completion_tokens"),
    "cache_read_tokens": ("cache_read.input_tokens", "cache_read_input_tokens", "details.cache_read_tokens"),
    "cache_creation_tokens": (
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "cache_creation_input_tokens",
        "details.cache_write_tokens",
    ),
    "reasoning_tokens": ("reasoning.output_tokens", "reasoning_tokens", "details.reasoning_tokens"),
}
_RUN, _CONVERSATION, _OPERATION = "onceward.run", "gen_ai.conversation.id", "gen_ai.operation.name"
_ANSWERED, _REQUESTED = "gen_ai.response.model", "gen_ai.request.model"
_PROVIDER = ("gen_ai.provider.name", "gen_ai.system")
_KEYS = {
    prefix: {field: [prefix + name for name in names] for field, names in _COUNTS.items()} for prefix in (_OWN, _SUMMED)
}
_USAGE = {key for by_field in _KEYS.values() for keys in by_field.values() for key in keys}
ATTRIBUTES = {_RUN, _CONVERSATION, _OPERATION, _ANSWERED, _REQUESTED, *_PROVIDER, *_USAGE}

_MODEL_CALLS = ("chat", "text_completion", "generate_content", "embeddings")
_OWN_SCOPE = "onceward"
_TRACE_ID, _SPAN_ID = re.compile("(?!0{32})[0-9a-f]{32}"), re.compile("(?!0{16})[0-9a-f]{16}")
_LATEST = 2**63 - 1


def spans_with_usage(batch: Sequence[ExportedSpan], prices: Prices) -> Sliced[tuple[list[UsageSpan], Counter[str]]]:
    """The spans that report usage, parts ahead of their sums, and how many were rejected for each cause."""
    traces: dict[str, dict[str, ExportedSpan]] = {}
    for exported in batch:
        traces.setdefault(exported.trace, {})[exported.id] = exported
    found, rejected = list[UsageSpan](), Counter[str]()
    for by_id in traces.values():
        parents = {it.id: it.parent if _SPAN_ID.fullmatch(it.parent) else ROOT for it in by_id.values()}
        for exported in sorted(by_id.values(), key=lambda it: it.ended):
            yield
            if exported.scope == _OWN_SCOPE or _USAGE.isdisjoint(exported.attributes):
                continue
            try:
                span = _read(exported, ancestors_of(exported.id, parents), by_id, prices)
            except ValueError as error:
                rejected[str(error)] += 1
            else:
                found += [span] if span.usage.tokens else []
    return found, rejected


def _read(
    exported: ExportedSpan, line: tuple[str, ...], by_id: Mapping[str, ExportedSpan], prices: Prices
) -> UsageSpan:
    if not (_TRACE_ID.fullmatch(exported.trace) and _SPAN_ID.fullmatch(exported.id)):
        raise ValueError("a trace id must be 16 bytes and a span id 8, not all zero, and in JSON written in hex")
    own = exported.attributes
    inherited = [own, *(by_id[above].attributes for above in line if above in by_id), exported.of_resource]
    prefix = _OWN if any(key.startswith(_OWN) for key in own) else _SUMMED
    provider = _name([own], _PROVIDER[0]) or _name([own], _PROVIDER[1])
    model = prices.model_to_bill(_name([own], _ANSWERED), _name([own], _REQUESTED), provider)
    counts = {field: _count(own, keys) for field, keys in _KEYS[prefix].items()}
    return UsageSpan(
        trace=exported.trace,
        id=exported.id,
        ancestors=line,
        kind=UsageSpanKind.AGENT if prefix == _SUMMED else _kind(own.get(_OPERATION), model),
        started=min(max(exported.started, 0), _LATEST),
        ended=min(max(exported.ended, 0), _LATEST),
        named=as_named(_name(inherited, _RUN)),
        conversation=as_named(_name(inherited, _CONVERSATION)),
        provider=provider,
        usage=Usage.model_validate(counts | {"model": model}).consistent(),
    )


def _kind(operation: object, model: str | None) -> UsageSpanKind:
    if operation in _MODEL_CALLS:
        return UsageSpanKind.CALL
    return (
        UsageSpanKind.AGENT
        if model is None or operation in ("invoke_agent", "invoke_workflow")
        else UsageSpanKind.UNSURE
    )


def _name(sources: Sequence[Mapping[str, object]], key: str) -> str | None:
    for source in sources:
        if (value := source.get(key, "")) != "":
            return checked_name(value, key)
    return None


def _count(attributes: Mapping[str, object], keys: Sequence[str]) -> int:
    key = next(filter(attributes.__contains__, keys), None)
    if key is None:
        return 0
    value = attributes[key]
    if isinstance(value, str) and re.fullmatch("[0-9]{1,13}", value):
        value = int(value)
    if not (isinstance(value, int | float) and 0 <= value <= 10**12 and value == int(value)):
        raise ValueError(f"{key} must be a whole number from 0 to 10^12")
    return int(value)
