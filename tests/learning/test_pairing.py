"""A `once` tool is paired with the reads whose arguments it supplies, whatever a server calls them."""

import re

import pytest

from gateway.tools.authoring.learning.pairing import pair_reads


def tool(signature):
    """As in `get_order(id, fields?) Gives an order.`, where ? marks an optional argument."""
    name, arguments, description = re.fullmatch(r"(\S+?)\((.*?)\) ?(.*)", signature).groups()
    names = arguments.replace(",", " ").split()
    schema = {"properties": {it.rstrip("?"): {} for it in names}, "required": [it for it in names if "?" not in it]}
    return {"name": name, "description": description, "inputSchema": schema}


def paired(write, *reads):
    tools = {it["name"]: [it] for it in map(tool, (write, *reads))}
    name, *others = tools
    calls = pair_reads(tools, [name], others)[name]
    return [f"{it.tool}({', '.join(f'{to}={source[5:]}' for to, source in it.args.items())})" for it in calls]


OTHERS = ("get_customer(customer_id)", "get_product(product_id)", "search_help(query)", "list_countries()")


@pytest.mark.parametrize(
    ("write", "reads", "best"),
    [
        ("cancel_order(order_id)", ["list_orders()", "get_order(order_id)"], "get_order(order_id=order_id)"),
        ("cancel_order(id)", ["get_order(order_id)"], "get_order(order_id=id)"),
        ("refund(order_id, amount)", ["get_user(id)", "get_order(id)"], "get_order(id=order_id)"),
        ("cancelOrder(orderId)", ["fetchOrderDetails(order)"], "fetchOrderDetails(order=orderId)"),
        ("void(id) Voids an invoice.", ["get_user(id)", "get_invoice(id)"], "get_invoice(id=id)"),
        (
            "create_order(customer_id)",
            ["get_order(id)", "list_orders(customer_id)"],
            "list_orders(customer_id=customer_id)",
        ),
        ("create_order(customer_id)", ["list_orders(customer_id?, status?)"], "list_orders(customer_id=customer_id)"),
        ("create_order(customer_id?, sku)", ["list_orders(customer_id?)"], "list_orders()"),
        ("create_ticket(subject, status)", ["get_ticket(id)", "list_tickets(status?, limit?)"], "list_tickets()"),
        ("create_coupon(code)", ["list_coupons()", "get_coupon(code)"], "get_coupon(code=code)"),
        ("ship(order_id)", ["get_order(order_id)", "list_shipments(order_id)"], "list_shipments(order_id=order_id)"),
        (
            "add_note_to_order(order_id)",
            ["get_order(order_id)", "list_notes(order_id)"],
            "list_notes(order_id=order_id)",
        ),
        ("book_room(guest, night)", ["list_rooms_for_sale(city)", "list_reservations()"], "list_reservations()"),
        ("send_email(to, body)", ["get_outbox()"], "get_outbox()"),
        ("send_sms(to, body)", ["list_messages(recipient)"], "list_messages(recipient=to)"),
        ("transfer(from_account, to_account)", ["get_balance(account_id)"], "get_balance(account_id=from_account)"),
        ("transfer(source, target)", ["get_account(account_id)"], "get_account(account_id=source)"),
        ("post_review(isbn, stars)", ["get_reviews(book)"], "get_reviews(book=isbn)"),
        ("restock(sku, quantity)", [], "get_product(product_id=sku)"),
    ],
)
def test_the_likeliest_read_comes_first(write, reads, best):
    assert paired(write, *OTHERS, *reads)[0] == best


@pytest.mark.parametrize(
    ("write", "read"),
    [
        ("cancel_order(order_id)", "get_user(id)"),
        ("create_user(name)", "get_user(user_id)"),
        ("create_order(sku)", "get_order(order_id?)"),
        ("page_operator(summary)", "list_countries()"),
        ("start_job(job_id)", "wait_for_job(job_id)"),
        ("write_table(table, sql)", "describe_table(table)"),
    ],
)
def test_a_read_that_cannot_show_the_write_is_not_paired(write, read):
    assert paired(write, read) == []


def test_an_id_is_found_inside_an_argument():
    order = {"type": "object", "properties": {"customer_id": {}}, "required": ["customer_id"]}
    schema = {"properties": {"order": {"$ref": "#/$defs/Order"}}, "required": ["order"], "$defs": {"Order": order}}
    tools = {"place": [{"name": "place", "inputSchema": schema}], "list_orders": [tool("list_orders(customer_id)")]}
    (read,) = pair_reads(tools, ["place"], ["list_orders"])["place"]
    assert read.setting == {"tool": "list_orders", "args": {"customer_id": "args.order.customer_id"}}
