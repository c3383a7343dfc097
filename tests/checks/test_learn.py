"""`learn` gathers evidence, shows it on a doubt, and decides nothing."""

import pytest

from gateway.background.retention import prune_all
from gateway.features.probes import observation_store
from tests.support.client import until
from tests.support.faults import query
from tests.support.store import Store, comparing
from tests.support.upstream import Gate, commit_then_fail, lose_reply, lose_request

ORDER = {"order_id": "o-1"}
LEARN = "get_order: read\ncancel: {learn: {tool: get_order, args: [order_id]}}"


@pytest.fixture(autouse=True)
def store(upstream):
    return Store(upstream)


async def summaries(agent, tool="cancel"):
    gateway = agent.gateway
    return await gateway.ledger.read(lambda tx: observation_store.summaries(tx, gateway.config, "shop", tool))


async def test_each_success_leaves_what_it_changed_for_each_read(gateways, upstream, store):
    store.extra = lambda: {"updated_at": f"2027-01-01T10:00:0{len(upstream.effects)}Z"}
    reads = "[{tool: get_order, args: [order_id]}, {tool: get_order, args: {order_id: \"'other'\"}}]"
    agent = await gateways.start(f"get_order: read\ncancel: {{learn: {reads}}}")

    answers = [await agent.call("cancel", {"order_id": f"o-{number}"}) for number in range(3)]

    own, other = await summaries(agent)
    assert (own.successes, own.changed, own.unstable, own.within >= 0) == (3, {"status": 3}, ["updated_at"], True)
    assert (other.changed, other.pending) == ({}, 3)
    assert [(it.text, "check" in it.receipt) for it in answers] == [(f"done {n}", False) for n in (1, 2, 3)]


async def test_change_that_shows_late_is_timed(gateways, store):
    agent = await gateways.start(LEARN)
    store.shown = 0
    await agent.call("cancel", ORDER)

    gateways.clock.skip("4s")
    store.shown = None

    async def seen():
        return (await summaries(agent))[0].within

    assert await until(seen) >= 4000


async def test_quick_writes_that_show_together_count_only_by_their_own_rows(gateways, store):
    agent = await gateways.start(LEARN + "\nnote: {learn: {tool: get_order, args: [order_id]}}")
    store.shown = 0
    for tool, text in (("note", "one"), ("cancel", "late"), ("note", "two")):
        await agent.call(tool, ORDER | {"text": text})

    store.shown = None

    async def all_seen():
        (notes,), (cancels,) = await summaries(agent, "note"), await summaries(agent)
        return (notes.changed, cancels.changed) if (notes.successes, cancels.unclear) == (2, 1) else None

    assert await until(all_seen) == ({"notes": 2}, {})


@pytest.mark.parametrize(
    ("fault", "state", "words"),
    [
        (lose_reply, "unknown", '"to":"cancelled"'),
        (commit_then_fail, "errored", '"to":"cancelled"'),
        (lose_request, "unknown", "Nothing has changed"),
    ],
)
async def test_doubt_is_shown_with_the_evidence_and_never_settled(gateways, upstream, fault, state, words):
    agent = await gateways.start(LEARN)
    await agent.call("cancel", {"order_id": "o-2"})
    upstream.next("cancel", fault)

    first = await agent.call("cancel", ORDER)
    gateways.clock.skip("10m")
    retry = await agent.call("cancel", ORDER)

    assert [(it.state, words in it.text, it.receipt.get("retry") != "later") for it in (first, retry)] == [
        (state, True, True)
    ] * 2
    shown = await agent.operation(first.operation)
    assert (shown["check"], shown["looks"][-1]["probe"], shown["seen"]["order_id"]) == ("unchecked", "learn", "o-1")
    assert len(upstream.requests("cancel")) == 2


@pytest.mark.parametrize("read", [lose_request, "hang", "denied"])
async def test_read_that_fails_or_hangs_stops_nothing(gateways, upstream, read):
    upstream.always("get_order", Gate() if read == "hang" else read)
    agent = await gateways.start(LEARN.replace("read", "deny") if read == "denied" else LEARN)

    assert (await agent.call("cancel", ORDER)).text == "done 1"
    assert (await summaries(agent))[0].unclear == 1


async def test_what_was_learned_counts_once_the_probe_compares(gateways, upstream, store):
    learning = await gateways.start(LEARN)
    await learning.call("cancel", {"order_id": "o-2"})
    await learning.stop()
    agent = await gateways.start(comparing(args="{order_id: args.order_id}"))

    async def someone_else(seen):
        store.extra = lambda: {"owner": "bob"}
        return seen.drop()

    upstream.next("cancel", someone_else)

    assert "earlier successes changed other fields" in (await agent.call("cancel", ORDER)).text


async def test_evidence_is_masked_encrypted_and_pruned(gateways, upstream, store, ledger_url):
    store.extra = lambda: {"secrets": {"hunter": len(upstream.effects)}}
    top = "sensitive: [secrets]"
    agent = await gateways.start(LEARN, top=top, environment={"ONCEWARD_LEDGER_KEY": "k" * 43})
    await agent.call("cancel", ORDER)

    stored = dict(query(ledger_url, "SELECT kind, data FROM payloads"))
    assert not any(b"hunter" in bytes(stored[kind]) for kind in ("baselines", "observed"))
    assert (await summaries(agent))[0].changed == {"secrets": 1, "status": 1}

    gateways.clock.skip("400d")
    await prune_all(agent.gateway.ledger, agent.gateway.config.retention)
    assert query(ledger_url, "SELECT kind FROM payloads") == []
