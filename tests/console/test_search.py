"""Search, in the console and in the API."""

from gateway.runs import search
from tests.console.visitor import LINKS, signed_in

TOOLS = "refund: {key: [order]}\nseat: {key: [flight, row]}"


async def found_by(agent, text):
    return [operation["id"] for operation in await agent.operations(q=text)]


async def test_names_and_business_keys_are_found_in_any_case(gateways):
    agent = await gateways.start(TOOLS)
    refund = (await agent.call("refund", {"order": "Ab-Öl7"}, run="Straße", key="mYkey", group="NightJob")).operation
    seat = (await agent.call("seat", {"flight": "LH1", "row": 12}, step="pIck")).operation

    for text, expected in [(" aB-öL7 ", refund), ("MyKEY", refund), ("REFUND", refund), ("12", seat), ("PiCK", seat)]:
        assert (text, await found_by(agent, text)) == (text, [expected])
    assert (await found_by(agent, "Ab"), await found_by(agent, "%")) == ([], [])
    assert (await agent.api("GET", "/v1/operations", token=None, q="12")).status_code == 403

    visitor = await signed_in(agent)
    for text in ("STRASS", "nightjob"):
        assert LINKS.run("Straße", "anonymous") in (await visitor.open(LINKS.to("search", q=text))).links
    assert (await visitor.open(LINKS.to("search", q=seat.swapcase()))).response.url.path == LINKS.operation(seat)
    assert LINKS.operation(seat) in (await visitor.open(LINKS.to("operations", q="lh1"))).links


async def test_older_entries_are_found_by_index_and_the_page_says_so(gateways, monkeypatch):
    for name in ("NAMES_READ", "ARGUMENTS_READ"):
        monkeypatch.setattr(search, name, 1)
    agent = await gateways.start(TOOLS)
    refund = (await agent.call("refund", {"order": 1002}, run="old", key="K1")).operation
    seat = (await agent.call("seat", {"flight": "LH1", "row": 12})).operation
    await agent.call("pay", run="new")

    assert [await found_by(agent, text) for text in ("1002", "k1", "lh1 12")] == [[refund], [refund], [seat]]
    text = (await (await signed_in(agent)).open(LINKS.to("search", q="OL"))).text
    assert "starts with it: 1 or more" in text and "too large to read through" in text


async def test_erased_subject_is_not_found_by_its_business_key(gateways):
    agent = await gateways.start("refund: {key: [email], subject: args.email}")
    refund = (await agent.call("refund", {"email": "ann@example.com"})).operation
    assert await found_by(agent, "ann@example.com") == [refund]
    await agent.act("/v1/erasures", subject="ann@example.com", note="She asked.")
    assert await found_by(agent, "ann@example.com") == []
    assert "Its subject was erased" in (await (await signed_in(agent)).open(LINKS.operation(refund))).text
