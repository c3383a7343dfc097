"""Times an export of spans to a new gateway, while another caller makes small writes."""

import argparse
import asyncio
import base64
import contextlib
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
from google.protobuf import json_format  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from bench import command, gateways, processes
from bench.checks import Invalid
from bench.postgres import PostgresServer

# From a span's number: the number of its trace, and the name of its run.
_SPREADS: dict[str, Callable[[int], tuple[int, str | None]]] = {
    "one-trace": lambda number: (0, "run"),
    "one-run": lambda number: (number, "run"),
    "many-runs": lambda number: (number // 10, f"run-{number // 10}"),
    "run-each": lambda number: (number, f"run-{number}"),
    "waiting": lambda number: (0, None),
}
_MEDIA_TYPES = {"protobuf": "application/x-protobuf", "json": "application/json"}
_TOKENS = 100


def _span(number: int, spread: str, spell_id: Callable[[bytes], str]) -> dict[str, Any]:
    trace, run = _SPREADS[spread](number)
    texts = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "onceward.run": run}
    counts = {"gen_ai.usage.input_tokens": _TOKENS, "gen_ai.usage.output_tokens": number % 500}
    return {
        "traceId": spell_id((trace + 1).to_bytes(16)),
        "spanId": spell_id((number + 1).to_bytes(8)),
        "startTimeUnixNano": str(number),
        "endTimeUnixNano": str(number + 1),
        "attributes": [{"key": key, "value": {"stringValue": text}} for key, text in texts.items() if text]
        + [{"key": key, "value": {"intValue": str(count)}} for key, count in counts.items()],
    }


def _export(count: int, spread: str, form: str) -> bytes:
    spell_id = bytes.hex if form == "json" else lambda raw: base64.b64encode(raw).decode()
    export = {"resourceSpans": [{"scopeSpans": [{"spans": [_span(n, spread, spell_id) for n in range(count)]}]}]}
    if form == "json":
        return json.dumps(export).encode()
    return bytes(json_format.ParseDict(export, ExportTraceServiceRequest()).SerializeToString())


async def _measure(folder: Path, ledger: str, count: int, spread: str, form: str) -> str:
    settings = {"ledger": ledger, "upstreams": {"unused": {"url": "http://127.0.0.1:9/mcp", "tools": {"*": "read"}}}}
    body = _export(count, spread, form)
    async with (
        gateways.serving(settings, folder, "gateway", gateways.keeping_bytecode(folder.parent)) as gateway,
        aiohttp.ClientSession(gateway.origin, headers=gateway.operator, raise_for_status=True) as http,
    ):

        async def timed(path: str, data: bytes, media_type: str) -> float:
            began, payload = time.monotonic(), aiohttp.BytesPayload(data, content_type=media_type)
            async with http.post(path, data=payload) as response:
                await response.read()
            return time.monotonic() - began

        await timed("/v1/runs/other/turns", b"{}", "application/json")
        used, waits = await processes.cpu_seconds_at_rest([gateway.process.pid]), []
        exporting = asyncio.create_task(timed("/v1/traces", body, _MEDIA_TYPES[form]))
        while not exporting.done():
            waits.append(await timed("/v1/runs/other/turns", b"{}", "application/json"))
            await asyncio.wait([exporting], timeout=0.05)
        used = processes.cpu_seconds(gateway.process.pid) - used
        async with http.get("/v1/costs") as response:
            counted = (await response.json())["total"]["input_tokens"]
    if counted != (0 if spread == "waiting" else count * _TOKENS):
        raise Invalid(f"{count} spans of {_TOKENS} input tokens were counted as {counted}")
    return f"{exporting.result():.2f} | {used:.2f} | {max(waits) * 1000:.0f}"


async def _measure_all(scratch: Path, options: argparse.Namespace) -> None:
    print("| Ledger | Spread | Form | Seconds | The gateway's CPU, s | Slowest other write, ms |")
    print("|---|---|---|--:|--:|--:|")
    with PostgresServer() if "postgres" in options.ledgers else contextlib.nullcontext() as server:
        for case in itertools.product(options.ledgers, options.spreads, options.forms):
            (folder := scratch / "-".join(case)).mkdir()
            url = server.new_schema() if server and case[0] == "postgres" else f"sqlite:///{folder}/ledger.db"
            print(f"| {' | '.join(case)} | {await _measure(folder, url, options.spans, *case[1:])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=10_000)
    for name, choices in (("ledgers", ["sqlite", "postgres"]), ("spreads", [*_SPREADS]), ("forms", [*_MEDIA_TYPES])):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    options = parser.parse_args()
    command.run(lambda scratch: _measure_all(scratch, options))


if __name__ == "__main__":
    main()
