"""Orders whose state follows from the scripted upstream's effects, for probes that compare."""

from tests.support.shop import giving


def comparing(*tools, args="[order_id]", more=""):
    verify = f"{{tool: get_order, args: {args}, compare: true, absent_after: 1m, {more}}}"
    return "\n".join(["get_order: read", *(f"{tool}: {{verify: {verify}}}" for tool in tools or ["cancel"])])


class Store:
    def __init__(self, upstream):
        self.extra = dict
        """Gives fields to lay over each order."""
        self.shown = None
        """How many effects the read has caught up with. None for all."""
        self._upstream = upstream
        upstream.always("get_order", self.get_order)

    async def get_order(self, seen):
        name = seen.arguments["order_id"]
        made = [it for it in self._upstream.effects[: self.shown] if it[1].get("order_id") == name]
        items = [item for tool, arguments in made if tool == "add" for item in arguments["items"]]
        order = {
            "order_id": name,
            "payment": f"pay-{name}",
            "status": "cancelled" if any(tool == "cancel" for tool, _ in made) else "paid",
            "notes": [arguments["text"] for tool, arguments in made if tool == "note"],
            "items": items,
            "count": len(items),
        }
        return giving(seen, order | self.extra())
