"""A gateway with one of everything that the console shows."""

from types import SimpleNamespace

from gateway.core.outcome import Ending, Outcome
from gateway.ledger import operations, outcomes
from tests.support.shop import BEFORE, TRIP, VERIFY, claim_success, open_shop, rules, until_it
from tests.support.trip import declare, travel
from tests.support.upstream import lose_reply

PEOPLE = """
principals: {bot: {token: bot-token}, lead: {token: lead-token, role: approver}}
allow_anonymous: true
"""
TOP = f"""{PEOPLE}
sensitive: [card]
budgets: {{run: {{writes: 4, cost: 2}}}}
prices: {{house: {{input: 3, output: 15}}}}
"""
TOOLS = TRIP + rules(BEFORE, VERIFY, """expect: {status: "'refunded'"}""", "approval: true", "owners: {business: lead}")

MARKUP = """<img src=x id=injected>"'></textarea></title><script>document.title='owned'</script>{{7*7}}\u202e\u3164"""
CARD = "4242424242424242"
REFUND = {"id": 7, "amount": 5, "card": CARD, MARKUP: MARKUP}
USAGE = {"model": "house", "input_tokens": 100_000, "output_tokens": 10_000}


def list_tools(upstream, *tools):
    async def listing(seen):
        return seen.result({"tools": [{"inputSchema": {"type": "object"}} | tool for tool in tools]})

    upstream.always("tools/list", listing)


def lose_track_of(tx, operation):
    """Makes a write in flight unknown, as the upstream's timeout does, with no wait for it."""
    outcomes.finish(tx, operations.require(tx, operation), Outcome(Ending.LOST, "no answer came in time"))


async def open_gateway(gateways, upstream):
    open_shop(upstream)
    return await gateways.start(TOOLS, top=TOP)


async def fill(agent, upstream, clock):
    """Markup is in a tool's name and description, arguments, a result, a reason, a note, a model and a run's name."""

    async def echo(seen):
        return seen.result(
            {"content": [{"type": "text", "text": f"{MARKUP} {seen.arguments['card']} \ud83d"}], "n": 1e999}
        )

    upstream.always(MARKUP, echo)
    list_tools(
        upstream,
        {"name": MARKUP, "description": MARKUP},
        {"name": "half\ud83d", "description": 7},
        {"name": "refund"},
        {"name": "get_order"},
    )
    await declare(agent, run="trip", principal="anonymous")
    await travel(agent, "trip")
    await agent.act("/v1/runs/trip/compensate", back_to="book", note=MARKUP)
    upstream.next("book", claim_success)
    contradicted = await agent.call("book", {"room": 9}, run="overbooked")
    clock.skip("61m")
    await until_it(agent, contradicted.operation, check="contradicted")

    held = await agent.call("refund", REFUND, run=MARKUP, reason=MARKUP, usage=USAGE)
    for _ in range(2):
        marked = await agent.call(MARKUP, REFUND, run=MARKUP, step=MARKUP, group=MARKUP)
    upstream.next("pay", lose_reply)
    unknown = await agent.call("pay", {"to": "ann"}, run="payout")
    await agent.act("/v1/runs/trip/usage", **USAGE | {"model": MARKUP})
    for _ in range(6):
        await agent.call("get_order", {"id": 1}, run="looping")
    await agent.act("/v1/runs/looping/stop", note=MARKUP)
    for number in range(5):
        await agent.call("tip", {"number": number}, run="generous")
    return SimpleNamespace(
        held=held.operation, marked=marked.operation, unknown=unknown.operation, contradicted=contradicted.operation
    )


def pages_of(links, made):
    return {
        "inbox": links.to(),
        "approval": links.approval(made.held),
        "held": links.operation(made.held),
        "marked": links.operation(made.marked),
        "unknown": links.operation(made.unknown),
        "contradicted": links.operation(made.contradicted),
        "operations": links.to("operations"),
        "filtered": links.to("operations", tool=MARKUP),
        "runs": links.to("runs", group=MARKUP),
        "marked run": links.run(MARKUP, "anonymous"),
        "trip": links.run("trip", "anonymous"),
        "looping": links.run("looping", "anonymous"),
        "tools": links.to("tools"),
        "overview": links.to("overview"),
        "search": links.to("search", q=MARKUP),
    }
