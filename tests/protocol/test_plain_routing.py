"""Plain routing headers are handled without the SDK, and must come out as the SDK would have them."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from mcp.shared.inbound import encode_header_value

from gateway.protocol import headers, messages
from gateway.protocol.constants import CLIENT_CAPABILITIES_META_KEY, PROTOCOL_VERSION_META_KEY

NAMES = ["charge", "file:///a?b=c", "", " a", "a b", "é", "a\n", "=?base64?YQ==?=", "=x"]
METHODS = ["tools/call", "resources/read", "prompts/get", "tasks/get", "tools/list"]
MODERN = {PROTOCOL_VERSION_META_KEY: "2026-07-28", CLIENT_CAPABILITIES_META_KEY: {}}


def test_request_that_skips_the_check_would_pass_it():
    skipped = 0
    for method, field, name, meta in itertools.product(METHODS, ["name", "uri", "taskId"], NAMES, [{}, MODERN]):
        params = {"name": "other", field: name, "_meta": meta}
        try:
            message = messages.parse(
                json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
            )
        except messages.Rejected:
            continue
        for said in itertools.product([None, method, "ping"], [None, name, "other"], [None, "2026-07-28", "1"]):
            given = zip(("mcp-method", "mcp-name", headers.VERSION), said, strict=True)
            routing = {header: value for header, value in given if value is not None}
            if headers.is_plainly_routed(message, routing):
                headers.check_routing(message, routing)
                skipped += 1
    assert skipped > 500


async def test_names_are_written_as_the_sdk_writes_them():
    written = [(await headers.routing_headers("tools/call", {"name": name}))["mcp-name"] for name in NAMES]
    assert written == [encode_header_value(name) for name in NAMES]


@pytest.mark.external
def test_sdk_is_not_imported_on_the_event_loop():
    script = """
import asyncio, sys, threading
from gateway.protocol import headers

def note(event, arguments):
    if event == "import" and arguments[0].startswith("mcp."):
        on_the_loop.add(threading.current_thread() is threading.main_thread())

on_the_loop = set()
sys.addaudithook(note)
asyncio.run(headers.routing_headers("tools/call", {"name": "a b"}))
print(on_the_loop)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)

    assert printed == "{False}\n"
