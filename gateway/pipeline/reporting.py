"""Says what became of a tools/call: in the run's record, the log, the metrics and its span."""

from gateway.config.rules import Effect
from gateway.pipeline.exchange import Exchange
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs
from gateway.telemetry.tracing import Trace

_IN_SPAN = [(key, f"onceward.{key}") for key in ("decision", "reason", "would", "operation", "run", "loop")]


def report(exchange: Exchange, effect: Effect | None) -> None:
    watch, trace, upstream = exchange.watch, exchange.trace, exchange.upstream.name
    if watch:
        watch.close(exchange.receipt)
    entry = watch.entry if watch else None
    decided: JsonObject = {
        "decision": "rejected",
        "run": exchange.run,
        "would": exchange.would,
        **exchange.receipt,
        "url": None,
        "loop": entry.loop if entry else None,
        "principal": exchange.agent.name,
        "upstream": upstream,
        "tool": exchange.message.params["name"][:255],
        "effect": effect,
        "hung_up": exchange.caller.gone or None,
        "trace_id": trace.id if trace else None,
    }
    logs.routine("decision", decided)
    exchange.gateway.metrics.decided(upstream, decided["decision"], decided.get("reason"), decided["loop"])
    if trace and trace.exported:
        _describe(exchange, trace, decided, entry.captured if entry else None)


def _describe(exchange: Exchange, trace: Trace, decided: JsonObject, captured: JsonObject | None) -> None:
    earlier, attributes = exchange.earlier, trace.span.attributes
    # Nothing is shown of another principal's operation.
    if earlier and earlier.principal == exchange.principal and earlier.trace_id and earlier.span_id:
        trace.link(earlier.trace_id, earlier.span_id)
    for key, name in _IN_SPAN:
        if value := decided.get(key):
            attributes[name] = value
    for name, value in captured.items() if captured else ():
        attributes[f"gen_ai.tool.call.{name}"] = jsonvalue.encode(value).decode()
