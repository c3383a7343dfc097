"""Writes a ledger that is in the middle of its work, on both databases, for later releases to open.

It holds a plan, held approvals, an unknown write, a missed answer and a signing key. Never change an old one.
"""

import asyncio
import contextlib
import json
import re
import tempfile
from pathlib import Path

from gateway.config.fields import SQLITE_PREFIX
from gateway.db.migrate import latest_format
from tests.support.client import until
from tests.support.faults import connect
from tests.support.gateways import Gateways
from tests.support.shop import BEFORE, TRIP, VERIFY, decide, open_shop, rules
from tests.support.trip import PLAN, declare, travel
from tests.support.upstream import Gate, ScriptedUpstream, lose_reply

FOLDER = Path(__file__).parent / "specimens" / "busy"
RULES = TRIP + "wire: {approval: true}\nprint: repeatable\n" + rules("approval: true", "key: id", BEFORE, VERIFY)
# With these settings a copy knows that it is one, and refuses writes.
_OF_THE_FILE = re.compile("'ledger/(generation|origin)'")
# By name: the tool, its arguments, and how the call is named.
CALLS = {
    "planned": ("book", {"room": 7}, {"run": "planned", "step": "book"}),
    "keyed": ("charge", {"amount": 1.5}, {"run": "r", "key": "charge 1"}),
    "unnamed": ("charge", {"amount": 2}, {}),
    "held": ("wire", {"to": "ann"}, {"run": "r"}),
    "approved": ("wire", {"to": "bob"}, {"run": "r"}),
    "held with probes": ("refund", {"id": 1}, {"run": "r", "key": "refund 1"}),
    "approved with probes": ("refund", {"id": 2}, {"run": "r", "key": "refund 2"}),
    "unknown": ("ship", {"order": 1}, {"run": "lost"}),
    "unknown keyed": ("ship", {"order": 2}, {"run": "lost", "key": "ship 2"}),
    "missed": ("send", {"to": "ann"}, {"run": "impatient"}),
    "missed repeatable": ("print", {"page": 1}, {"run": "impatient too"}),
}


async def call(agent, name, **changes):
    tool, arguments, naming = CALLS[name]
    return await agent.call(tool, arguments, **naming | changes)


async def _miss(agent, upstream, name):
    slow = upstream.next(CALLS[name][0], Gate())
    impatient = asyncio.create_task(call(agent, name))
    await slow.reached.wait()
    impatient.cancel()
    await until(lambda: not agent.gateway.clients_in_tool_call)
    slow.open()
    return (await agent.until_state("succeeded", tool=CALLS[name][0]))["id"]


async def _fill(ledger_url, folder):
    """Gives what the tests must know of the ledger."""
    async with ScriptedUpstream().serving() as upstream, contextlib.AsyncExitStack() as stack:
        open_shop(upstream)
        upstream.always("ship", lose_reply)
        gateways = Gateways(folder, ledger_url, upstream.url, stack)
        agent = await gateways.start(RULES)
        await declare(agent, PLAN | {"strict": True}, run="planned")
        operations = {}
        for name in CALLS:
            missed = name.startswith("missed")
            operations[name] = await _miss(agent, upstream, name) if missed else (await call(agent, name)).operation
            if name.startswith("approved"):
                (await decide(agent, operations[name])).raise_for_status()
        await declare(agent, run="certified"), await travel(agent, run="certified")
        return {
            "operations": operations,
            "certificate": await agent.act("/v1/runs/certified/certificate"),
            "keys": (await agent.api("GET", "/v1/keys")).json(),
            "effects": upstream.effects,
            "written_at": gateways.clock(),
        }


async def write(target):
    from bench.postgres import PostgresServer

    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder, PostgresServer() as server:
        sqlite_url, postgres_url = f"{SQLITE_PREFIX}{folder}/ledger.db", server.new_schema()
        for database, url in (("sqlite", sqlite_url), ("postgres", postgres_url)):
            (target / f"{database}.json").write_text(json.dumps(await _fill(url, Path(folder)), indent=1) + "\n")
        with connect(sqlite_url) as connection:
            dumps = {"sqlite": list(connection.iterdump()), "postgres": server.dump_schema(postgres_url).split("\n")}
        for database, lines in dumps.items():
            kept = (line for line in lines if line and not line.startswith("--") and not _OF_THE_FILE.search(line))
            (target / f"{database}.sql").write_text("".join(f"{line}\n" for line in kept).replace(f"{folder}/", ""))


if __name__ == "__main__":
    asyncio.run(write(FOLDER / latest_format()))
