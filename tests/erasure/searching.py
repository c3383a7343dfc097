"""Gathers all that a gateway shows and all that its ledger holds, for a test to search."""

import base64
import itertools
import re
import subprocess
from pathlib import Path
from urllib.parse import quote

from gateway.db.tables import metadata
from tests.console.visitor import signed_in
from tests.support.commands import onceward
from tests.support.faults import query

ANN, BOB = "ann-7f3k@example.org", "bob-2c8d@example.org"
ANNS, BOBS = "zq9annsecret", "zq9bobsecret"


def places_with(everything, *values):
    return sorted(place for place, text in everything.items() if any(value in text for value in values))


def in_tables(gateways):
    def text(cell):
        return bytes(cell).decode("latin-1") if isinstance(cell, bytes | memoryview) else str(cell)

    rows = {table: query(gateways.ledger_url, f"SELECT * FROM {table}") for table in metadata.tables}
    return {f"table {table}": " ".join(map(text, itertools.chain(*found))) for table, found in rows.items()}


def in_files(gateways):
    """Another process reads them, since closing a file here would drop the gateway's locks on it."""
    files = gateways.folder.glob("ledger.db*") if gateways.ledger_url.startswith("sqlite") else ()
    read = {file.name: subprocess.run(["cat", file], capture_output=True).stdout for file in files if file.is_file()}
    return {f"file {name}": data.decode("latin-1") for name, data in read.items()}


async def in_backup(gateways, target: Path):
    result = await onceward("ledger", "backup", target, "--ledger", gateways.ledger_url)
    assert result.exit_code == 0, result.stderr
    if gateways.ledger_url.startswith("sqlite"):
        return {"backup": target.read_bytes().decode("latin-1")}
    script = subprocess.run(["pg_restore", "--file=-", target], capture_output=True, text=True, check=True).stdout
    return {"backup": re.sub(r"\\\\x([0-9a-f]+)", lambda found: bytes.fromhex(found[1]).decode("latin-1"), script)}


async def in_routes(agent):
    """Every GET route of the OpenAPI document for every operation and run, with each export and a new certificate."""
    ids = [operation["id"] for operation in await agent.operations()]
    runs = [run["run"] for run in (await agent.api("GET", "/v1/runs")).json()["items"]]
    fillings = {"id": ids, "operation": ids, "run": runs, "group": ["g"]}
    found = {}
    for route, methods in (await agent.api("GET", "/v1/openapi.json")).json()["paths"].items():
        takes = {parameter["name"] for parameter in methods.get("get", {}).get("parameters", ())}
        named = re.search(r"{(\w+)}", route)
        for value in (fillings[named[1]] if named else [""]) if "get" in methods else ():
            path = re.sub(r"{\w+}", quote(value, safe=""), route)
            response = await agent.api("GET", path, **{"contents": "true"} if "contents" in takes else {})
            assert response.status_code in (200, 404), (path, response.text)
            found[path] = response.text
    for run in runs:
        found[f"certificate {run}"] = base64.b64decode(
            (await agent.act(f"/v1/runs/{run}/certificate"))["payload"]
        ).decode()
    return found | {"/metrics": (await agent.api("GET", "/metrics")).text}


async def in_pages(agent):
    """Every page of the console that links lead to, but for the filters on lists."""
    visitor, found, pending = await signed_in(agent), {}, ["/console"]
    while pending:
        if (address := pending.pop()) not in found:
            page = await visitor.open(address)
            assert page.status == 200, address
            found[address] = page.response.text
            links = (link.partition("#")[0] for link in page.links if link.startswith("/console"))
            pending += [link for link in links if not re.search(r"/(operations|runs|overview|console/?)\?", link)]
    return found
