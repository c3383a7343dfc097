"""A shop of fourteen writes. The server makes the ids of five, and its reads have fields that change by themselves."""

import collections
import datetime
import itertools
import uuid


class Shop:
    def __init__(self):
        self._ids = itertools.count(1000)
        self._orders = collections.defaultdict(lambda: {"status": "open", "total": 90, "refunded": 0, "items": []})
        self._customers = collections.defaultdict(lambda: {"tier": "basic", "credit": 0})
        self._stock = collections.defaultdict(lambda: 5)
        self._rows = collections.defaultdict(list)
        self._coupons = {}

    def tools(self):
        return [getattr(self, name) for name in vars(Shop) if name != "tools" and not name.startswith("_")]

    def _add(self, table, **row):
        self._rows[table].append({"id": f"{table}_{next(self._ids)}", **row})
        return self._rows[table][-1]

    def _change(self, order_id, **fields):
        self._orders[order_id] |= fields | {"updated_at": datetime.datetime.now(datetime.UTC).isoformat()}
        return {"ok": True}

    def get_order(self, id: str):
        return {"id": id, **self._orders[id], "request_id": str(uuid.uuid4())}

    def get_customer(self, customer_id: str):
        return {"id": customer_id, **self._customers[customer_id]}

    def get_product(self, sku: str):
        return {"sku": sku, "stock": self._stock[sku], "fetched_at": f"{datetime.datetime.now(datetime.UTC):%FT%TZ}"}

    def get_coupon(self, code: str):
        return self._coupons[code]

    def list_orders(self, customer_id: str, limit: int = 50):
        return {"orders": [row for row in self._rows["order"] if row["customer_id"] == customer_id][:limit]}

    def list_payments(self, customer_id: str):
        return [row for row in self._rows["payment"] if row["customer_id"] == customer_id]

    def list_notes(self, order_id: str):
        return "\n".join(f"{row['id']}: {row['text']}" for row in self._rows["note"] if row["order_id"] == order_id)

    def list_tickets(self):
        return {"tickets": self._rows["ticket"], "count": len(self._rows["ticket"])}

    def list_sent_emails(self):
        return self._rows["email"]

    def create_order(self, customer_id: str, sku: str, quantity: int):
        return self._add("order", customer_id=customer_id, sku=sku, quantity=quantity)

    def charge_card(self, customer_id: str, amount: int):
        return self._add("payment", customer_id=customer_id, amount=amount)

    def add_order_note(self, order_id: str, text: str):
        return self._add("note", order_id=order_id, text=text)

    def open_ticket(self, subject: str):
        return self._add("ticket", subject=subject)

    def send_email(self, to: str, subject: str):
        return self._add("email", to=to, subject=subject)

    def create_coupon(self, code: str, percent: int):
        self._coupons[code] = {"code": code, "percent": percent}
        return self._coupons[code]

    def add_item(self, order_id: str, sku: str):
        return self._change(order_id, items=[*self._orders[order_id]["items"], sku])

    def apply_coupon(self, order_id: str, code: str):
        return self._change(order_id, coupon=code, total=self._orders[order_id]["total"] - 9)

    def pay_order(self, order_id: str):
        return self._change(order_id, status="paid")

    def ship_order(self, order_id: str, carrier: str):
        return self._change(order_id, status="shipped", carrier=carrier, tracking=f"T{next(self._ids)}")

    def refund(self, order_id: str, amount: int):
        return self._change(order_id, refunded=self._orders[order_id]["refunded"] + amount)

    def cancel_order(self, id: str):
        return self._change(id, status="cancelled")

    def add_store_credit(self, customer_id: str, amount: int):
        self._customers[customer_id]["credit"] += amount
        return "Credited."

    def adjust_stock(self, sku: str, delta: int):
        self._stock[sku] += delta
        return {"stock": self._stock[sku]}


def each_write(n):
    """One call of each write, for the nth customer. Most are on one order, as an agent's would be."""
    customer, order = {"customer_id": f"C{n}"}, {"order_id": f"O{n}"}
    return [
        ("create_order", customer | {"sku": f"S{n}", "quantity": 2}),
        ("charge_card", customer | {"amount": 40 + n}),
        ("add_order_note", order | {"text": f"Ring {n} times"}),
        ("open_ticket", {"subject": f"Parcel {n} is late"}),
        ("send_email", {"to": f"c{n}@example.com", "subject": "Thanks"}),
        ("create_coupon", {"code": f"SAVE{n}", "percent": 10}),
        ("add_item", order | {"sku": f"S{n}"}),
        ("apply_coupon", order | {"code": f"SAVE{n}"}),
        ("pay_order", order),
        ("ship_order", order | {"carrier": "post"}),
        ("refund", order | {"amount": 5 + n}),
        ("cancel_order", {"id": f"O{n}"}),
        ("add_store_credit", customer | {"amount": 3}),
        ("adjust_stock", {"sku": f"S{n}", "delta": -2}),
    ]
