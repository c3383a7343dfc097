"""Mutated JSON-RPC and SSE never crash the parsers, and what they accept means the same to the official SDK.

ONCEWARD_FUZZ_CASES sets how many inputs each test makes. Each has a seed of its own, which a failure names.
"""

import base64
import contextlib
import json
import os
import random
import re
from collections import Counter

import httpx2
import pydantic_core
from mcp.shared.inbound import decode_header_value
from mcp_types import CallToolRequestParams, JSONRPCError, JSONRPCRequest, JSONRPCResponse, jsonrpc_message_adapter

from gateway.protocol import headers, messages, sse
from gateway.protocol.excerpts import Excerpt
from gateway.protocol.jsonvalue import Number
from tests.support.client import MODERN, request

CASES = int(os.environ.get("ONCEWARD_FUZZ_CASES", 2500))

TOOLS = ["charge", "get_order", "Charge", "charge ", "ch\u00e4rge", "charge\0", "\U0001f4b8", "=?base64?eA==?=", ""]
METHODS = ["tools/call", "tools/list", "notifications/cancelled", "ping", "Tools/Call", "tools/call\0", "prompts/get"]
KEYS = "jsonrpc id method params name arguments _meta meta result error isError idempotencyKey onceward/receipt".split()
NUMBERS = [*b"1 0 -0 1.0 1e0 0.1 -1E-400 1e999 9007199254740993 01 +1 1. NaN -Infinity".split(), b"9" * 45]
VALUES = [*TOOLS, *METHODS, *NUMBERS, None, True, False, "2.0", "1", "\ud83d", "\u2028\x85", [], {}, {"name": "refund"}]
ERROR = {"code": -32603, "message": "failed", "data": {"onceward/receipt": 1}}
NOISE = [
    *(bytes([byte]) for byte in b'"\\,:{}[]\0\r\n \x0b\xff\xc3'),
    b"\xef\xbb\xbf",
    b"\\u",
    b"/**/",
    b"\xed\xa0\x80",
]
LINES = [
    *b"data|data:|data:  x|data : x|Data: x| data: x|:|: ping|event|event: message|event: other|event:message ".split(
        b"|"
    ),
    *b"id|id: 7|id:8|id: a\0b|retry: 50|retry: x|unknown: x|data: \xe2\x80\xa8\x0b\x0c\xc2\x85|data: \xff||".split(
        b"|"
    ),
]


class Pairs(list):
    """A JSON object that may repeat a key. In the same trees, bytes stand for themselves."""


def tree(value):
    if isinstance(value, dict):
        return Pairs((key, tree(item)) for key, item in value.items())
    return [tree(item) for item in value] if isinstance(value, list) else value


def objects_in(value):
    if isinstance(value, Pairs):
        yield value
    for item in value if isinstance(value, list | tuple) else ():
        yield from objects_in(item)


def mutate(rng, root):
    pairs = rng.choice([root, *objects_in(root)])
    place = rng.randrange(len(pairs) or 1)
    key, old = pairs[place] if pairs else ("name", None)
    new = tree(rng.choice(VALUES))
    lookalike = rng.choice([key.upper(), key.title(), f"{key} ", f"{key}\0x", key.replace("s", "\u017f")])
    levels = rng.choice([1, 1, 1, 150, 197, 200, 400, 2000])
    replacements = [
        [],
        [(key, new)],
        [(key, new)],
        [(key, [old])],
        [(key, b"[" * levels + b"]" * levels)],
        [(lookalike, old)],
        [(key, old), (key, new)],
        [(key, old), (lookalike, new)],
        [(key, old), (rng.choice(KEYS), new)],
        [(key, old), rng.choice([("error", tree(ERROR)), ("result", Pairs()), ("method", "ping"), ("id", None)])],
    ]
    pairs[place : place + 1] = rng.choice(replacements)
    if rng.random() < 0.3:
        rng.shuffle(pairs)


def spell(rng, value, odd):
    """`odd` is the chance of an unusual, but equal, spelling at each place."""
    gap = rng.choice([b" ", b"\t", b"\n", b"\r\n"]) if rng.random() < odd else b""
    if isinstance(value, Pairs):
        return b"{%b}" % b",".join(spell(rng, key, odd) + b":" + gap + spell(rng, item, odd) for key, item in value)
    if isinstance(value, list):
        return b"[%b]" % b",".join(gap + spell(rng, item, odd) for item in value)
    if isinstance(value, str) and len(value) < 100 and rng.random() < odd:
        units = value.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        return ('"' + "".join("\\u" + rng.choice([unit, unit.upper()]) for unit in units) + '"').encode()
    if isinstance(value, bytes):
        return value
    return json.dumps(value, ensure_ascii=rng.random() < 0.5).encode(errors="backslashreplace") + gap


def damage(rng, raw):
    place = rng.choice([0, len(raw), rng.randrange(len(raw) + 1), rng.randrange(len(raw) + 1)])
    return raw[:place] + rng.choice([*NOISE, b"", raw[:place]]) + raw[place + rng.choice([0, 0, 1, len(raw)]) :]


def mutated(rng, message):
    root = tree(message)
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 3])):
        mutate(rng, root)
    raw = spell(rng, root, rng.choice([0, 0.1]))
    return damage(rng, raw) if rng.random() < 0.1 else raw


def a_request(rng):
    """A body, and routing headers that were right before either was mutated."""
    meta = rng.choice([{}, {"onceward/run": "r"}, {"onceward/key": "k", "progressToken": 1}])
    arguments = {"amount": rng.choice(NUMBERS[:9]), "to": [rng.choice(TOOLS)], "name": "refund"}
    params = {"name": rng.choice(TOOLS), "arguments": arguments, "_meta": meta}
    method = rng.choice(["tools/call", "tools/call", *METHODS[:4]])
    body, routing = request(method, params, request_id=rng.choice([1, "1"]), modern=rng.random() < 0.5)
    if method.startswith("notifications/"):
        body = {"jsonrpc": "2.0", "method": method} | rng.choice([{}, {"params": body["params"]}])
    if rng.random() < 0.2:
        name = rng.choice([params["name"], rng.choice(TOOLS)])
        wrapped = f"=?base64?{base64.b64encode(name.encode()).decode()}?="
        changes = [("mcp-name", value) for value in (name, wrapped, "=?base64?!?=", "=?base64?/w==?=")]
        routing.update([rng.choice([*changes, ("mcp-method", rng.choice(METHODS)), (headers.VERSION, MODERN[:4])])])
    return mutated(rng, body), routing


def an_answer(rng, text="done"):
    result = {"content": [{"type": "text", "text": text}], "_meta": {"onceward/receipt": 1, "cost": b"0.10"}}
    kinds = [
        {"id": 1, "result": result},
        {"id": 1, "result": result | {"isError": True}},
        {"id": 1, "error": ERROR | {"message": text}},
        {"id": 1, "method": "elicitation/create", "params": {"message": text}},
        {"method": "notifications/progress", "params": {"progress": b"0.5", "message": text}},
    ]
    return {"jsonrpc": "2.0"} | rng.choice(kinds)


def a_stream(rng):
    lines = []
    for _ in range(rng.randint(1, 3)):
        data = [b"data:" + rng.choice([b"", b" "]) + line for line in mutated(rng, an_answer(rng)).splitlines()]
        for line in rng.choices(LINES, k=rng.choice([0, 1, 3])):
            data.insert(rng.randint(0, len(data)), line)
        lines += [*data, b""]
    endings = rng.choice([[b"\n"], [b"\r\n"], [b"\r"], [b"\n", b"\r\n", b"\r"]])
    raw = b"".join(line + rng.choice(endings) for line in lines)
    return damage(rng, raw) if rng.random() < 0.3 else raw


def in_chunks(rng, raw):
    after_returns = [found.end() for found in re.finditer(b"\r", raw)]
    cuts = sorted(rng.choices(range(len(raw) + 1), k=rng.randint(0, 6)) + rng.choice([[], after_returns]))
    return [raw[start:end] for start, end in zip([0, *cuts], [*cuts, len(raw)], strict=True)]


def fuzz(check, **least):
    """`check` yields a word for each thing that it got to compare. `least` is the share of inputs that must."""
    seen = Counter()
    for seed in range(CASES):
        try:
            seen.update(set(check(random.Random(seed))))
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    print(f"{CASES} inputs: {dict(seen)}")
    assert {word: seen[word] / CASES for word, share in least.items() if seen[word] < share * CASES} == {}


def plain(value):
    """Comparable text, with numbers rounded as the SDK rounds them."""
    return json.dumps(value, sort_keys=True, default=lambda it: json.loads(it.text) if isinstance(it, Number) else it)


def sdk_readings(raw):
    """As the SDK's client and stdio server, its legacy HTTP server and its modern one parse it, where they do."""
    readers = [
        lambda: jsonrpc_message_adapter.validate_json(raw, by_name=False),
        lambda: jsonrpc_message_adapter.validate_python(pydantic_core.from_json(raw), by_name=False),
        lambda: JSONRPCRequest.model_validate(pydantic_core.from_json(raw)),
    ]
    readings = []
    for reader in readers:
        with contextlib.suppress(ValueError):
            readings.append(reader())
    return readings


def sdk_call(reading):
    with contextlib.suppress(ValueError):
        return CallToolRequestParams.model_validate(reading.params or {}, by_name=False)


def check_request(rng):
    raw, routing = a_request(rng)
    try:
        message = messages.parse(raw)
        headers.check_routing(message, routing)
    except messages.Rejected:
        yield "refused"
        return
    yield "accepted"
    forwarded = messages.for_upstream(message, rng.choice([{}, {"traceparent": "00-1-2-01"}]))
    assert sdk_readings(forwarded) or not sdk_readings(raw), raw
    for sent in {raw, forwarded}:
        for reading in sdk_readings(sent):
            method = getattr(reading, "method", None)
            assert method == message.method == routing.get("mcp-method", method), sent
            if method == "tools/call" and (call := sdk_call(reading)):
                assert call.name == message.params["name"], sent
                assert "mcp-name" not in routing or call.name == decode_header_value(routing["mcp-name"]), sent
                assert plain(call.arguments) == plain(message.params.get("arguments")), sent
                assert sent != forwarded or not [key for key in call.meta or {} if key.startswith("onceward/")], sent
                yield "same_call" if sent == raw else "same_rewritten_call"


def test_accepted_request_is_the_same_call_to_the_sdk_as_received_and_as_forwarded():
    fuzz(check_request, accepted=0.3, refused=0.3, same_call=0.1, same_rewritten_call=0.1)


def check_received(received, raw):
    """The client reads `received.raw`, and would have read `raw` with no gateway between."""
    body = received.body
    for reading in sdk_readings(received.raw)[:1]:
        is_response = isinstance(reading, JSONRPCResponse | JSONRPCError)
        # Or a client would be given an outcome that the gateway took for a notification, and did not record.
        assert received.is_response or not is_response, raw
        if not received.is_response:
            assert (reading.method, plain(reading.params)) == (body["method"], plain(body.get("params"))), raw
            yield "same_request"
        elif received.answers(1):
            assert is_response and reading.id in (1, "1"), raw
            if isinstance(reading, JSONRPCError):
                assert messages.failed(body) and reading.error.message == messages.text_of(body), raw
                carrier = reading.error.data
            else:
                assert plain(reading.result) == plain(body["result"]), raw
                carrier = reading.result.get("_meta")
            assert not (isinstance(carrier, dict) and "onceward/receipt" in carrier), raw
            yield "same_answer"
        for direct in sdk_readings(raw)[:1]:
            assert (type(direct), getattr(direct, "method", None)) == (type(reading), getattr(reading, "method", None))


def check_answer(rng):
    raw = mutated(rng, an_answer(rng))
    received = messages.receive(raw)
    yield from check_received(received, raw) if received else ["refused"]
    texts = messages.split_batch(rng.choice([raw, b"[%b]" % raw, b" [%b,1,%b]" % (raw, raw)]))
    for item in filter(None, map(messages.receive, texts)):
        yield from check_received(item, raw)


def test_accepted_answer_is_the_same_message_to_the_sdk():
    fuzz(check_answer, same_answer=0.2, same_request=0.15, refused=0.05)


def sdk_events(raw):
    sent = httpx2.Request("GET", "http://127.0.0.1/")
    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=raw, request=sent)
    return [(event.event, event.data, event.id) for event in httpx2.EventSource(response) if event.data]


def as_the_sdk_gives(events):
    last_id = b""
    for event in events:
        last_id = last_id if event.id is None else event.id
        if event.data:
            yield tuple(part.decode(errors="replace") for part in (event.name or b"message", event.data, last_id))


def check_stream(rng):
    raw = a_stream(rng)
    chunks, parser = in_chunks(rng, raw), sse.Parser(1 << 20)
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    ours = list(as_the_sdk_gives(events))
    # The standard drops a BOM at the start, and the SDK does not. The SDK also takes a stream's last CR for two line
    # endings, and so gives an unfinished event, unless something follows. Neither can happen with what is forwarded.
    assert ours == sdk_events(raw.removeprefix(b"\xef\xbb\xbf") + b":"), raw
    assert ours == sdk_events(b"".join(event.encode() for event in events)), raw
    yield "same_events" if ours else "no_events"

    tight, kept = sse.Parser(rng.randint(1, 400)), []
    try:
        for chunk in chunks:
            kept += tight.feed(chunk)
    except sse.EventTooLarge:
        yield "too_large"
    assert kept == events[: len(kept)], raw


def test_stream_gives_the_same_events_as_the_sdk_however_it_is_cut():
    fuzz(check_stream, same_events=0.8, too_large=0.1)


def check_excerpt(rng):
    answer = an_answer(rng, "x" * rng.choice([1, 4000, 9000]) + rng.choice(["", '"isError":true', "}"]))
    intact = rng.random() < 0.3
    raw = spell(rng, tree(answer), 0) if intact else mutated(rng, answer)
    first, *rest = in_chunks(rng, raw)
    excerpt, whole = Excerpt(first), Excerpt(raw)
    for chunk in rest:
        excerpt.add(chunk)
    assert (excerpt.is_answer, excerpt.failed) == (whole.is_answer, whole.failed), raw
    received = messages.receive(raw)
    if intact:
        assert (excerpt.is_answer, excerpt.failed) == (received.answers(1), messages.failed(received.body)), raw
        yield "same_verdict"
    elif excerpt.is_answer and received:
        assert received.is_response, raw
        yield "mutated_answer"


def test_excerpt_judges_an_answer_by_its_ends_however_it_is_cut():
    fuzz(check_excerpt, same_verdict=0.2, mutated_answer=0.1)
