"""Reads usage out of spans, by the GenAI conventions and their older spellings."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from gateway.budgets.prices import Prices
from gateway.budgets.spans import ROOT, Kind, Span, line_of
from gateway.budgets.usage import Usage
from gateway.budgets.visits import as_named
from gateway.names import checked_name
from gateway.telemetry.otlp import Exported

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
_USAGE = {prefix + name for prefix in (_OWN, _SUMMED) for names in _COUNTS.values() for name in names}
ATTRIBUTES = {_RUN, _CONVERSATION, _OPERATION, _ANSWERED, _REQUESTED, *_PROVIDER, *_USAGE}

_MODEL_CALLS = ("chat", "text_completion", "generate_content", "embeddings")
_OWN_SCOPE = "onceward"
_TRACE_ID, _SPAN_ID = re.compile("(?!0{32})[0-9a-f]{32}"), re.compile("(?!0{16})[0-9a-f]{16}")
_LATEST = 2**63 - 1


def spans_with_usage(batch: Sequence[Exported], prices: Prices) -> tuple[list[Span], Counter[str]]:
    """Parts ahead of their sums, and how many spans were rejected for each cause."""
    traces: dict[str, dict[str, Exported]] = {}
    for exported in batch:
        traces.setdefault(exported.trace, {})[exported.id] = exported
    found, rejected = list[Span](), Counter[str]()
    for by_id in traces.values():
        parents = {it.id: it.parent if _SPAN_ID.fullmatch(it.parent) else ROOT for it in by_id.values()}
        for exported in sorted(by_id.values(), key=lambda it: it.ended):
            if exported.scope == _OWN_SCOPE or _USAGE.isdisjoint(exported.attributes):
                continue
            try:
                span = _read(exported, line_of(exported.id, parents), by_id, prices)
            except ValueError as error:
                rejected[str(error)] += 1
            else:
                found += [span] if span.usage.tokens else []
    return found, rejected


def _read(exported: Exported, line: tuple[str, ...], by_id: Mapping[str, Exported], prices: Prices) -> Span:
    if not (_TRACE_ID.fullmatch(exported.trace) and _SPAN_ID.fullmatch(exported.id)):
        raise ValueError("a trace id must be 16 bytes and a span id 8, not all zero, and in JSON written in hex")
    own = exported.attributes
    inherited = [own, *(by_id[above].attributes for above in line if above in by_id), exported.of_resource]
    prefix = _OWN if any(key.startswith(_OWN) for key in own) else _SUMMED
    provider = _name([own], _PROVIDER[0]) or _name([own], _PROVIDER[1])
    model = prices.model_to_bill(_name([own], _ANSWERED), _name([own], _REQUESTED), provider)
    counts = {field: _count(own, [prefix + name for name in names]) for field, names in _COUNTS.items()}
    return Span(
        trace=exported.trace,
        id=exported.id,
        ancestors=line,
        kind=Kind.AGENT if prefix == _SUMMED else _kind(own.get(_OPERATION), model),
        started=min(max(exported.started, 0), _LATEST),
        ended=min(max(exported.ended, 0), _LATEST),
        named=as_named(_name(inherited, _RUN)),
        conversation=as_named(_name(inherited, _CONVERSATION)),
        provider=provider,
        usage=Usage.model_validate(counts | {"model": model} if model else counts).consistent(),
    )


def _kind(operation: object, model: str | None) -> Kind:
    if operation in _MODEL_CALLS:
        return Kind.CALL
    return Kind.AGENT if model is None or operation in ("invoke_agent", "invoke_workflow") else Kind.UNSURE


def _name(sources: Sequence[Mapping[str, object]], key: str) -> str | None:
    return next((checked_name(source[key], key) for source in sources if source.get(key, "") != ""), None)


def _count(attributes: Mapping[str, object], keys: Sequence[str]) -> int:
    key = next((key for key in keys if key in attributes), None)
    if key is None:
        return 0
    value = attributes[key]
    if isinstance(value, str) and re.fullmatch("[0-9]{1,13}", value):
        value = int(value)
    if not (isinstance(value, int | float) and 0 <= value <= 10**12 and value == int(value)):
        raise ValueError(f"{key} must be a whole number from 0 to 10^12")
    return int(value)
