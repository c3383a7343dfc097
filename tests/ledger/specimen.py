"""Writes a small ledger of the latest format as SQL, for every later release to open. Never change an old one."""

import asyncio
from pathlib import Path

from gateway.db.migrate import latest_format
from tests.support.faults import connect
from tests.support.gateways import scratch_gateways
from tests.support.upstream import commit_then_fail, lose_reply, succeed

ENVIRONMENT = {"ONCEWARD_LEDGER_KEY": "the key of the specimens which guards nothing"}
RULES = "refund: {key: order}"
ARGUMENTS = {"order": 7, "amount": 1.5, "note": "é"}
# The tool, how the call is named, what the upstream does, and what a retry must get.
CALLS = [
    ("plain", {"key": "before encryption"}, succeed, "replayed"),
    ("keyed", {"key": "k", "usage": {"id": "u", "input_tokens": 10, "output_tokens": 20}}, succeed, "replayed"),
    ("stepped", {"step": "s", "turn": "1"}, succeed, "replayed"),
    ("inferred", {}, succeed, "replayed"),
    ("refund", {}, succeed, "replayed"),
    ("errored", {}, commit_then_fail, "replayed"),
    ("lost", {}, lose_reply, "outcome_unknown"),
    ("released", {"key": "released"}, succeed, "released"),
]


async def write(path):
    async with scratch_gateways() as (gateways, upstream):
        plain, encrypting = await gateways.start(RULES), await gateways.start(RULES, environment=ENVIRONMENT)
        for tool, naming, behaviour, _ in CALLS:
            upstream.next(tool, behaviour)
            answer = await (plain if tool == "plain" else encrypting).call(tool, ARGUMENTS, run="r", **naming)
        await encrypting.release(answer.operation)
        await encrypting.stop(), await plain.stop()
        with connect(gateways.ledger_url) as connection, path.open("x") as file:
            file.writelines(f"{line}\n".replace(f"{gateways.folder}/", "") for line in connection.iterdump())


if __name__ == "__main__":
    asyncio.run(write(Path(__file__).parent / "specimens" / f"{latest_format()}.sql"))
