"""A read that stays the same though the write happened, or changes though it failed, settles nothing."""

import pytest

from tests.support.shop import giving
from tests.support.upstream import lose_reply, lose_request, saying

pytestmark = pytest.mark.external

RULES = "look: read\nwrite: {verify: {tool: look, args: [id], compare: true, absent_after: 1m}}"


@pytest.fixture
def showing(upstream):
    """Makes `look` give what a function makes of a record's id and the writes to it."""

    def show(view):
        async def look(seen):
            record = seen.arguments["id"]
            state = view(record, [it for _, it in upstream.effects if it["id"] == record])
            return giving(seen, state) if isinstance(state, dict) else await saying(state)(seen)

        upstream.always("look", look)

    return show


@pytest.fixture
def tried(gateways, upstream):
    """After some successes, a write meets a fault and is retried past `absent_after`. Gives its state and its sends."""

    async def attempt(fault, arguments, successes=()):
        agent = await gateways.start(RULES)
        for earlier in successes:
            await agent.call("write", earlier)
        upstream.next("write", fault)
        await agent.call("write", arguments)
        gateways.clock.skip("61s")
        retry = await agent.call("write", arguments)
        return retry.state, len(upstream.requests("write")) - len(successes)

    return attempt


def rows(writes, filler):
    return [{"text": f"old {n}"} for n in range(filler)] + [{"text": it["text"]} for it in writes]


PAGES = {
    "cut without a word": (20, lambda page, more: {"rows": page}),
    "text": (20, lambda page, more: "\n".join(["Rows:", *(it["text"] for it in page)])),
    "cursor": (3, lambda page, more: {"rows": page} | ({"nextCursor": "abc"} if more else {})),
    "nested flag": (3, lambda page, more: {"rows": page, "pageInfo": {"hasNextPage": more}}),
}


@pytest.mark.parametrize(("size", "view"), PAGES.values(), ids=PAGES)
async def test_write_beyond_a_full_page_is_not_sent_twice(showing, tried, size, view):
    showing(lambda record, writes: view(rows(writes, 30 * (record == "big"))[:size], record == "big"))

    assert await tried(lose_reply, {"id": "big", "text": "b"}, [{"id": "small", "text": "a"}]) == ("unknown", 1)


@pytest.mark.parametrize(("filler", "first"), [(13, "small"), (20, "big")])
async def test_long_list_that_has_room_still_frees_a_lost_request(showing, tried, filler, first):
    showing(lambda record, writes: {"rows": rows(writes, 0 if record == "small" else filler)})

    assert await tried(lose_request, {"id": "other", "text": "b"}, [{"id": first, "text": "a"}]) == ("succeeded", 2)


MARKS = {
    "status": lambda record, writes: {"status": "refunded" if writes else "paid"},
    "id": lambda record, writes: {"first_refund": f"re_{sum(map(ord, record))}" if writes else None},
    "date": lambda record, writes: {"reminded_on": "2027-01-02" if writes else None},
    "text": lambda record, writes: f"Order {record} of 90 EUR is {'refunded' if writes else 'paid'}",
    "row": lambda record, writes: {"orders": [{"id": "z", "paid": False}, {"id": record, "paid": not writes}]},
}


@pytest.mark.parametrize("view", MARKS.values(), ids=MARKS)
@pytest.mark.parametrize(
    ("fault", "record", "outcome"), [(lose_reply, "o-1", ("unknown", 1)), (lose_request, "o-2", ("succeeded", 2))]
)
async def test_state_that_a_success_leaves_cannot_show_a_second_write(showing, tried, view, fault, record, outcome):
    showing(view)

    assert await tried(fault, {"id": record, "amount": 7}, [{"id": "o-1", "amount": 5}]) == outcome


async def test_total_in_a_text_can_show_a_second_write(showing, tried):
    showing(lambda record, writes: f"Refunded: {sum(it['amount'] for it in writes)}.00")

    assert await tried(lose_request, {"id": "o-1", "amount": 7}, [{"id": "o-1", "amount": 5}]) == ("succeeded", 2)


@pytest.mark.parametrize(
    "failure",
    [
        {"status": "error", "message": "the database is down"},
        {"data": None, "errors": [{"message": "boom"}]},
        {"statusCode": 503, "message": "Try later"},
        {"detail": "Service Unavailable"},
    ],
)
async def test_read_that_fails_in_an_ordinary_result_is_no_state(showing, tried, failure):
    showing(lambda record, writes: {"count": len(writes)} if record == "o-1" else failure)

    assert await tried(lose_reply, {"id": "o-2"}, [{"id": "o-1"}]) == ("unknown", 1)


async def test_record_that_speaks_of_something_not_found_is_still_a_record(showing, tried):
    titles = {"t-1": "Slow login", "t-2": "Page not found"}
    showing(lambda record, writes: f"{titles[record]} ({len(writes)} comments)")

    assert await tried(lose_reply, {"id": "t-2"}, [{"id": "t-1"}]) == ("succeeded", 1)


@pytest.mark.parametrize("successes", [[], [{"id": "c-1", "amount": 5}]])
@pytest.mark.parametrize("shape", ["row", "field", "line"])
async def test_record_of_a_declined_charge_is_no_success(showing, tried, shape, successes):
    declined = []

    def view(record, writes):
        paid = [{"amount": it["amount"], "status": "succeeded"} for it in writes] + declined
        lines = "\n".join(["Payments:", *(f"{it['amount']} EUR, {it['status']}" for it in paid)])
        return {"row": {"payments": paid}, "field": {"payment": paid[-1] if paid else None}, "line": lines}[shape]

    async def decline(seen):
        declined.append({"amount": seen.arguments["amount"], "status": "declined"})
        return seen.tool_error("Your card has insufficient funds")

    showing(view)

    assert await tried(decline, {"id": "c-2", "amount": 7}, successes) == ("errored", 1)


async def test_new_row_with_a_status_that_no_success_had_is_no_success(showing, tried):
    stalled = []

    async def stall(seen):
        stalled.append({"amount": 7, "status": "requires_payment_method"})
        return seen.drop()

    showing(lambda _, writes: {"payments": [{"amount": it["amount"], "status": "paid"} for it in writes] + stalled})

    assert await tried(stall, {"id": "c-2", "amount": 7}, [{"id": "c-1", "amount": 5}]) == ("unknown", 1)


async def test_half_a_batch_is_no_success_where_an_earlier_batch_had_the_other_half(upstream, showing, tried):
    async def half(seen):
        upstream.effects.append(("write", seen.arguments | {"to": ["ann"]}))
        return seen.drop()

    showing(lambda _, writes: {"sent": [{"to": to, "text": it["text"]} for it in writes for to in it["to"]]})
    earlier = {"id": "box", "to": ["bob", "cy"], "text": "Hello"}

    assert await tried(half, {"id": "box", "to": ["ann", "bob"], "text": "Bye"}, [earlier]) == ("unknown", 1)


async def test_set_that_was_seen_to_skip_what_it_holds_shows_a_whole_batch(showing, tried):
    showing(lambda _, writes: {"tags": sorted({"bug", *(tag for it in writes for tag in it["tags"])})})
    earlier = {"id": "t-1", "tags": ["bug", "easy"]}

    assert await tried(lose_reply, {"id": "t-2", "tags": ["bug", "urgent"]}, [earlier]) == ("succeeded", 1)


@pytest.mark.parametrize(("made", "state"), [({"S-3": 1}, "unknown"), ({"S-3": 1, "S-4": 2}, "succeeded")])
async def test_batch_that_is_a_map_must_show_whole(upstream, showing, tried, made, state):
    async def make(seen):
        upstream.effects.append(("write", seen.arguments | {"add": made}))
        return seen.drop()

    skus = [f"S-{n}" for n in range(1, 5)]
    showing(lambda _, writes: {"stock": {sku: sum(it["add"].get(sku, 0) for it in writes) for sku in skus}})
    earlier = {"id": "w", "add": {"S-1": 4, "S-2": 5}}

    assert await tried(make, {"id": "w", "add": {"S-3": 1, "S-4": 2}}, [earlier]) == (state, 1)


@pytest.mark.parametrize("listed", [False, True])
async def test_half_a_shipment_is_no_success_though_the_order_has_every_item(upstream, showing, tried, listed):
    async def half(seen):
        upstream.effects.append(("write", seen.arguments | {"items": ["cup"]}))
        return seen.drop()

    def view(record, writes):
        order = {"id": record, "items": ["cup", "pot"], "shipped": [item for it in writes for item in it["items"]]}
        return {"orders": [order]} if listed else order

    showing(view)
    batch = {"items": ["cup", "pot"]}

    assert await tried(half, {"id": "o-2"} | batch, [{"id": "o-1"} | batch]) == ("unknown", 1)
