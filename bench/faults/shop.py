"""The shop's tools, the task that agents do with them, and the policy that a person would write for them."""

from dataclasses import dataclass
from typing import Any

from bench.faults.episodes import Episode, ReadBack, Server

CHARGE, ADD_ITEMS, LIST_CHARGES, GET_ORDER = "create_charge", "add_order_items", "list_charges", "get_order"
KEY = "idempotency_key"
READ_OF = {CHARGE: LIST_CHARGES, ADD_ITEMS: GET_ORDER}
ITEMS = ("SKU-anvil", "SKU-bucket", "SKU-candle", "SKU-drum")
ABSENT_AFTER_SECONDS = 3


def _tool(name: str, description: str, required: dict[str, object], *optional: str) -> dict[str, object]:
    properties = required | dict.fromkeys(optional, _TEXT)
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": description, "inputSchema": schema}


_TEXT = {"type": "string"}
_WRITES = [
    _tool(CHARGE, "Charge a customer's card.", {"customer_id": _TEXT, "amount": {"type": "integer"}}, "note", KEY),
    _tool(
        ADD_ITEMS,
        "Add items to an order.",
        {"order_id": _TEXT, "items": {"type": "array", "items": _TEXT}},
        "note",
        KEY,
    ),
]
_READS = [
    _tool(LIST_CHARGES, "List a customer's charges, newest first.", {"customer_id": _TEXT}),
    _tool(GET_ORDER, "Get an order with its items.", {"order_id": _TEXT}),
]


def listing(server: Server) -> list[dict[str, object]]:
    return _WRITES if server.read_back is ReadBack.MISSING else _WRITES + _READS


@dataclass(frozen=True)
class Write:
    tool: str
    customer: str
    rows: tuple[str | int, ...]
    """What it adds, each of which is one effect: a charge's amount, or the items."""

    @property
    def target(self) -> dict[str, str]:
        """The arguments of its read-back."""
        return {"customer_id": self.customer} if self.tool == CHARGE else {"order_id": f"ord_{self.customer}"}

    @property
    def arguments(self) -> dict[str, object]:
        return {**self.target, **({"amount": self.rows[0]} if self.tool == CHARGE else {"items": list(self.rows)})}


def customer_in(arguments: dict[str, Any]) -> str:
    return str(arguments.get("customer_id") or arguments["order_id"].removeprefix("ord_"))


def write_in(tool: str, arguments: dict[str, Any]) -> Write:
    return Write(tool, customer_in(arguments), (arguments["amount"],) if tool == CHARGE else tuple(arguments["items"]))


def task(episode: Episode) -> list[Write]:
    first, second, third = (Write(CHARGE, episode.customer, (amount,)) for amount in (1100, 2200, 3300))
    return [first, Write(ADD_ITEMS, episode.customer, ITEMS) if episode.batch else second, third][: episode.writes]


_VERIFY = {
    CHARGE: {
        "args": {"customer_id": "args.customer_id"},
        "applied": "state.charges.exists(charge, charge.amount == args.amount)",
        "absent": "!state.charges.exists(charge, charge.amount == args.amount)",
    },
    ADD_ITEMS: {
        "args": {"order_id": "args.order_id"},
        "applied": "args.items.all(item, item in state.items)",
        "absent": "!args.items.exists(item, item in state.items)",
    },
}


def written_policy(server: Server) -> dict[str, object]:
    """It says what the server does. It has no business key and compares `note`, so it does not foresee rewording."""
    keys = {"forward_key": {"arg": KEY, "within": "24h", "retries": 2}} if server.honours_keys else {"ignore": [KEY]}
    if server.read_back is ReadBack.MISSING:
        return {tool: {"effect": "once", **keys} for tool in READ_OF}
    wait = {"absent_after": f"{ABSENT_AFTER_SECONDS}s"}
    writes = {
        tool: {"effect": "once", **keys, "verify": {"tool": read, **_VERIFY[tool], **wait}}
        for tool, read in READ_OF.items()
    }
    return {**dict.fromkeys(READ_OF.values(), "read"), **writes}
