"""Says what became of a tools/call: in the run's record, the log, the metrics and its span."""

from gateway.policy.rules import Effect
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.proxy.exchange import Exchange
from gateway.telemetry import logs

_IN_SPAN = [(key, f"onceward.{key}") for key in ("decision", "reason", "would", "operation", "run", "loop")]


def report(exchange: Exchange, effect: Effect | None) -> None:
    if exchange.watch:
        exchange.watch.close(exchange.receipt)
    entry = exchange.watch.entry if exchange.watch else None
    decided: JsonObject = {"decision": "rejected", "run": exchange.run, "would": exchange.would} | exchange.receipt
    decided.pop("url", None)
    decided["loop"] = entry.loop if entry else None
    logs.info(
        "decision",
        **decided,
        principal=exchange.principal,
        upstream=exchange.upstream.name,
        tool=exchange.message.params["name"][:255],
        effect=effect,
        hung_up=exchange.caller.gone or None,
        trace_id=exchange.trace.id if exchange.trace else None,
    )
    exchange.gateway.metrics.decided(
        exchange.upstream.name, decided["decision"], decided.get("reason"), decided["loop"]
    )
    if exchange.trace and exchange.trace.exported:
        # Nothing is shown of another principal's operation.
        earlier = exchange.earlier
        if earlier and earlier.principal == exchange.principal and earlier.trace_id and earlier.span_id:
            exchange.trace.link(earlier.trace_id, earlier.span_id)
        attributes = exchange.trace.span.attributes
        attributes.update({name: decided[key] for key, name in _IN_SPAN if decided.get(key)})
        for name, value in (entry.captured or {}).items() if entry else ():
            attributes[f"gen_ai.tool.call.{name}"] = jsonvalue.encode(value).decode()
