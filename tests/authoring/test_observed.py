import json

from tests.support.client import until
from tests.support.commands import onceward


async def test_summary_says_what_enforcing_would_have_stopped(gateways):
    gateway = await gateways.start("drop: deny\npay: once", top="mode: observe")
    assert "stopped nothing" in (await onceward("policy", "observed", gateway=gateway)).stdout
    for tool in ("pay", "pay", "pay", "drop"):
        await gateway.call(tool, run="r")

    async def all_counted():
        items = json.loads((await onceward("policy", "observed", "--json", gateway=gateway)).stdout)["items"]
        return [(it["tool"], it["would"], it["count"]) for it in items] == [
            ("pay", "replayed", 2),
            ("drop", "denied", 1),
        ]

    await until(all_counted, 10)
    assert "stopped 3 calls: 2 replayed, 1 refused" in (await onceward("policy", "observed", gateway=gateway)).stdout
