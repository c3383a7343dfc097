"""Reads what a caller says about a call: its key, run, step, group, turn and usage."""

from urllib.parse import parse_qs, unquote

from msgspec.structs import replace

from gateway.core.call import RunContext, as_named
from gateway.core.identity import Intent
from gateway.features.costs.settings import parse_usage
from gateway.names import checked_name
from gateway.pipeline.exchange import Exchange
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import Json

_MOST_BAGGAGE_MEMBERS = 10_000
_LONGEST_REASON = 4000
_SOURCES = {what: (f"onceward/{what}", f"onceward-{what}") for what in ("run", "step", "group", "turn")}
_CHAT_KEYS = ("threadId", "vscode.conversationId", "openai/session")


def visit_of(exchange: Exchange) -> RunContext:
    """Raises Rejected."""
    message, config = exchange.message, exchange.gateway.config
    usage = message.meta.get("onceward/usage")
    try:
        run = exchange.agent.run or as_named(_named_run(exchange) or _chat(exchange))
        own_lane = run is None and config.run_per_session and SESSION in exchange.headers
        return RunContext(
            principal=exchange.principal,
            run=run,
            group=_named(exchange, "group"),
            turn=_named(exchange, "turn"),
            usage=None if usage is None else parse_usage(usage),
            traffic=len(message.raw),
            lane=exchange.session.hex() if own_lane else "",
            trace=exchange.trace.id if exchange.trace and exchange.trace.continued else None,
            allowance=config.allowance_of(exchange.principal),
        )
    except ValueError as error:
        raise message.invalid(str(error)) from None


def intent_of(exchange: Exchange, run: str | None) -> Intent:
    """Raises Rejected."""
    message = exchange.message
    try:
        tool = checked_name(message.params["name"], "the tool's name")
    except ValueError as error:
        raise message.invalid(str(error)) from None
    upstream, arguments = exchange.upstream.config, message.params.get("arguments") or {}
    return Intent(exchange.principal, upstream.name, tool, arguments, run, server=upstream.id)


def with_keys(exchange: Exchange, intent: Intent) -> Intent:
    """Adds what identifies a write. Raises Rejected. A read needs none of it, and so is not refused for a bad key."""
    try:
        in_chat = intent.run is not None and not (exchange.agent.run or _named_run(exchange))
        thread = exchange.message.meta.get("threadId") if in_chat else None
        return replace(
            intent,
            key=_key(exchange),
            step=_named(exchange, "step"),
            headers=exchange.upstream.config.caller_headers.of(exchange.upstream_headers),
            former_names=exchange.gateway.config.former_names_of(intent.principal),
            in_chat=in_chat,
            thread=thread if isinstance(thread, str) and thread != intent.run else None,
        )
    except ValueError as error:
        raise exchange.message.invalid(str(error)) from None


def reason_of(exchange: Exchange) -> str | None:
    """The agent's own words, for an approver. They are never a cause for refusing the call."""
    reason = exchange.message.meta.get("onceward/reason")
    return reason[:_LONGEST_REASON] if isinstance(reason, str) else None


def is_further_leg(exchange: Exchange) -> bool:
    params = exchange.message.params
    return params.get("requestState") is not None or params.get("inputResponses") is not None


def _first(*sources: tuple[str, Json]) -> str | None:
    for where, value in sources:
        if value is not None:
            return checked_name(value, where)
    return None


def _named(exchange: Exchange, what: str) -> str | None:
    key, header_name = _SOURCES[what]
    if (value := exchange.message.meta.get(key)) is not None:
        return checked_name(value, key)
    # Templated configs leave a header empty where its variable is not set.
    header = exchange.headers.get(header_name)
    return checked_name(header, f"the Onceward-{what.title()} header") if header else None


def _key(exchange: Exchange) -> str | None:
    header = exchange.headers.get("idempotency-key") or None
    if header and len(header) > 2 and header[0] == header[-1] == '"':
        header = header[1:-1]
    return _first(
        ("onceward/key", exchange.message.meta.get("onceward/key")),
        ("the Idempotency-Key header", header),
        ("params.idempotencyKey", exchange.message.params.get("idempotencyKey")),
    )


def _chat(exchange: Exchange) -> str | None:
    """The client's conversation. A Codex subagent has a `threadId` of its own, and its parent's `sessionId`."""
    meta = exchange.message.meta
    keys = ("sessionId", *_CHAT_KEYS) if "threadId" in meta else _CHAT_KEYS
    return _first(*((key, meta[key]) for key in keys if isinstance(meta.get(key), str) and meta[key]))


def _named_run(exchange: Exchange) -> str | None:
    if run := _named(exchange, "run"):
        return run
    meta = exchange.message.meta
    query = parse_qs(exchange.query.decode("latin-1")) if exchange.query else {}
    baggage = _in_baggage(meta.get("baggage")) or _in_baggage(exchange.headers.get("baggage"))
    return _first(
        ("?run=", query["run"][0] if "run" in query else None),
        ("onceward.run in baggage", baggage),
    )


def _in_baggage(baggage: Json) -> str | None:
    if not isinstance(baggage, str) or "onceward.run" not in baggage:
        return None
    for member in baggage.split(",", _MOST_BAGGAGE_MEMBERS):
        name, _, value = member.partition(";")[0].partition("=")
        if name.strip() == "onceward.run":
            return unquote(value.strip()) or None
    return None
