"""What counts as an error, what its words say, and what a forwarded key makes of it."""

import pytest

from gateway.core.errors import kind_of
from tests.repeats.test_confirming import confirm, failing
from tests.support.upstream import lose_reply, lose_request, saying

KEYED = "pay: {forward_key: {header: Idempotency-Key, within: 1h%s}, no_effect: text == 'declined'}"

KINDS = {
    "turned_away": [
        "429 Too Many Requests",
        "Error: rate limit exceeded, retry after 20s",
        '{"ok":false,"success":false,"error":{"status":429,"retry_after_seconds":20}}',
        "RateLimitError",
        "ThrottlingException: Rate exceeded",
        "Request failed with status code 401",
        "The issue could not be created: 403 Forbidden",
        "EACCES: permission denied, open '/etc/x'",
        "Validation Failed: title is required",
        "Invalid parameter: amount",
        "Error: no such table: orders",
        'relation "orders" does not exist',
        "Table 'shop.orders' doesn't exist",
        "channel_not_found",
        "Error: user not found",
        "Rate limit exceeded. Please try again after a few seconds.",
        "429 Too Many Requests: https://api.example/send?timeout=30",
        "POST https://api.example/repos/a/b/issues: 403 Resource not accessible by integration []",
        "An API error occurred: missing_scope",
        "An API error occurred: invalid_auth",
        "Could not find page with ID: 1",
        "Error: no such table: sent_messages",
        'column "created_at" of relation "booked_rooms" does not exist',
        "Unknown column 'total' in 'field list'",
        "1 validation error for create_orderArguments\namount\n  Field required",
        "1 validation error for call[create_order]\namount\n  Field required",
    ],
    "in_doubt": [
        "Request timed out",
        "httpx.ReadTimeout",
        "context deadline exceeded",
        "HTTP 502",
        "500 Internal Server Error",
        "read ECONNRESET",
        "503: rate limit service unavailable",
        "Timed out waiting for the order: not found",
        "POST https://api.example/repos/a/b/issues: 502 No such upstream []",
        "Remote end closed connection without response",
        "TypeError: fetch failed",
        'Post "https://api.example/pay": EOF',
        "httpx.ReadError",
        "Lost connection to MySQL server during query",
        "Connection terminated unexpectedly",
        "This operation was aborted",
        "AxiosError: Network Error",
        "context canceled",
        "upstream connect error or disconnect/reset before headers. reset reason: rate limited",
    ],
    "other": [
        "insufficient funds",
        "order 404 is closed",
        "the mail server is down",
        "Payment captured; receipt email: 429 Too Many Requests",
        "The order was created, but the customer was not found",
        "404 while reading the record after saving",
        "Inserted 3 of 5 rows: rate limit",
        "Output validation error: 'id' is required",
        "1 validation error for Order\nid\n  Field required",
        'Invalid input: [{"code":"invalid_type","expected":"string","received":"null","path":["user"]}]',
        'Invalid tools/call result: [{"message":"Invalid input"}]',
        "SyntaxError: Unexpected end of JSON input",
        "Invalid response from server: id is required",
        "Transaction with hash: '0xabc' not found.",
        "Error while polling job 12: 429 Too Many Requests",
        "Failed to fetch the new issue: 404 Not Found",
        "Added the comment. Failed to add label: 404 Not Found",
        "Transferred $50. Could not notify the payee: 429 Too Many Requests",
        "Table created; permission denied for the grant",
        "Row 4: email is required",
        '{"results":[{"ok":true},{"ok":false,"error":"not_found"}]}',
        '{"id":7,"created_at":"2026-01-01","error":"rate limit"}',
        "not found " + "x" * 5000,
        "",
    ],
}


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in KINDS.items() for text in texts])
def test_kind_of_an_error(kind, text):
    assert kind_of(text) == kind


def committing_then(text):
    async def fail(seen):
        seen.commit()
        return seen.tool_error(text)

    return fail


async def test_answer_that_the_server_could_not_read_is_no_reason_to_pay_again(gateways, upstream):
    agent = await gateways.start("pay: once")
    upstream.next(
        "pay", committing_then("Error executing tool pay: 1 validation error for Charge\nid\n  Field required")
    )
    await agent.call("pay")
    if "confirm" in (again := await agent.call("pay")).receipt:
        await confirm(agent, again)
    assert upstream.count("pay") == 1


async def test_arguments_that_an_error_quotes_are_not_the_servers_words(gateways, upstream):
    agent, issue = await gateways.start("file: once"), {"title": "Page not found"}
    upstream.next("file", committing_then('Command failed: gh issue create --title "Page not found"'))
    await agent.call("file", issue)
    if "confirm" in (again := await agent.call("file", issue)).receipt:
        await confirm(agent, again)
    assert upstream.count("file") == 1


async def test_broken_connection_behind_the_server_holds_a_restarted_agents_retry(gateways, upstream):
    agent = await gateways.start("pay: once")
    upstream.next("pay", committing_then("Remote end closed connection without response"))
    for run in "ab":
        await agent.call("pay", run=run)
    assert upstream.count("pay") == 1


async def test_table_whose_name_sounds_like_an_effect_can_be_made_and_inserted_into(gateways, upstream):
    agent = await gateways.start("insert: once")
    upstream.next("insert", failing("no such table: sent_messages"))
    await agent.call("insert")
    await confirm(agent, await agent.call("insert"))
    assert upstream.count("insert") == 1


@pytest.mark.parametrize(
    ("rule", "config", "text", "state"),
    [
        ("book: once", "", "Error: not enough seats", "errored"),
        ("", "", "Error", "errored"),
        ("book: once", "", "Errors: 0", "succeeded"),
        ("book: repeatable", "", "Error: 1 failed", "succeeded"),
        ("book: {error_when: false}", "", "Error report filed", "succeeded"),
        ("book: {error_when: result.ok == false}", "", '{"ok": false}', "errored"),
        ("book: {error_when: result.ok == false}", "", "no JSON", "succeeded"),
        ("book: once", "error_when: text == 'no'", "no", "errored"),
        ("", "error_when: text == 'no'", "no", "errored"),
        ("book: {error_when: false}", "error_when: text == 'no'", "no", "succeeded"),
    ],
)
async def test_error_when_makes_an_answer_a_failure_and_relays_it_unchanged(
    gateways, upstream, rule, config, text, state
):
    agent = await gateways.start(rule, upstream=config)
    upstream.next("book", saying(text))
    answer = await agent.call("book")
    assert (answer.state, answer.texts, answer.result.get("isError")) == (state, [text], None)
    assert (await agent.call("book", {"other": 1})).verdict == "executed"


async def test_corrected_booking_goes_through_after_an_error_without_is_error(gateways, upstream):
    agent = await gateways.start("book: {key: [user], no_effect: text.startsWith('Error')}")
    upstream.next("book", saying("Error: not enough seats"))
    assert (await agent.call("book", {"user": 1, "flight": "a"})).state == "not_applied"
    assert (await agent.call("book", {"user": 1, "flight": "b"})).verdict == "executed"


def keys(upstream):
    return [seen.headers["idempotency-key"] for seen in upstream.requests("pay")]


@pytest.mark.parametrize("text", ["timed out", "429 Too Many Requests", "something odd"])
async def test_retry_after_an_error_is_sent_again_under_the_same_key(gateways, upstream, text):
    agent = await gateways.start(KEYED % "")
    upstream.next("pay", failing(text))
    first, retry, replay = [await agent.call("pay") for _ in range(3)]
    assert (first.state, retry.state, replay.verdict) == ("errored", "succeeded", "replayed")
    assert keys(upstream) == [first.operation] * 2


async def test_error_is_not_sent_again_once_the_server_may_have_forgotten_the_key(gateways, upstream):
    agent = await gateways.start(KEYED % "")
    upstream.next("pay", failing("timed out"))
    await agent.call("pay", key="k")
    gateways.clock.skip("61m")
    assert ((await agent.call("pay", key="k")).verdict, len(keys(upstream))) == ("replayed", 1)


async def test_second_send_that_is_turned_away_gives_no_token(gateways, upstream):
    agent = await gateways.start(KEYED % "")
    upstream.next("pay", lose_reply)
    upstream.next("pay", failing("429 Too Many Requests"))
    await agent.call("pay", key="k")
    await agent.call("pay", key="k")
    gateways.clock.skip("61m")
    assert "confirm" not in (await agent.call("pay", key="k")).receipt


async def test_timeout_error_holds_its_content_in_any_run_and_under_any_key(gateways, upstream):
    agent = await gateways.start("pay: once")
    upstream.next("pay", failing("timed out"))
    await agent.call("pay", run="a")

    assert (await agent.call("pay", run="b")).verdict == "replayed"
    held = await agent.call("pay", key="fresh")
    assert (held.verdict, held.receipt["url"] in held.text, upstream.count("pay")) == ("outcome_unknown", True, 0)
    assert (await agent.call("pay", {"other": 1}, run="a")).verdict == "executed"
    gateways.clock.skip("25h")
    assert (await agent.call("pay", key="fresh")).verdict == "executed"


async def test_reworded_retry_waits_for_the_keyed_doubt_and_is_told_how_to_settle_it(gateways, upstream):
    agent = await gateways.start(KEYED % "")
    upstream.next("pay", failing("timed out"))
    await agent.call("pay", {"note": "a"})

    held = await agent.call("pay", {"note": "b"})
    assert (held.verdict, held.receipt["retry"]) == ("outcome_unknown", "later")
    assert [(await agent.call("pay", {"note": note})).state for note in "ab"] == ["succeeded"] * 2


@pytest.mark.parametrize("names", [{"run": "b"}, {"key": "k"}])
@pytest.mark.parametrize(
    ("first", "more", "same"),
    [
        (lose_request, "", True),
        (failing("declined"), "", True),
        (failing("timed out"), "", True),
        (lose_request, ", replays_errors: true", True),
        (failing("declined"), ", replays_errors: true", False),
        (failing("timed out"), ", replays_errors: true", False),
    ],
)
async def test_key_outlasts_a_try_that_had_no_effect(gateways, upstream, names, first, more, same):
    agent = await gateways.start(KEYED % more)
    upstream.next("pay", first)
    tried = await agent.call("pay", **{"run": "a"} | ({"key": "k"} if "key" in names else {}))
    if tried.state != "not_applied":
        await agent.resolve(tried.operation, "not_applied")

    retry = await agent.call("pay", **names)
    assert retry.operation != tried.operation
    assert keys(upstream) == [tried.operation, tried.operation if same else retry.operation]


async def test_key_is_never_shared_by_two_intents(gateways, upstream):
    agent = await gateways.start(KEYED % "")
    upstream.next("pay", failing("declined"))
    await agent.call("pay", run="a")
    for names in ({"key": "k"}, {"run": "b"}, {"run": "c"}, {"run": "a"}):
        await agent.call("pay", **names)
    assert [keys(upstream).index(key) for key in keys(upstream)] == [0, 1, 0, 3, 4]


async def test_within_counts_from_the_first_send_of_an_inherited_key(gateways, upstream):
    agent = await gateways.start(KEYED % "")
    upstream.next("pay", failing("declined"))
    upstream.next("pay", lose_reply)
    await agent.call("pay", key="k")
    gateways.clock.skip("50m")
    await agent.call("pay", key="k")
    gateways.clock.skip("20m")
    assert ((await agent.call("pay", key="k")).verdict, upstream.count("pay")) == ("outcome_unknown", 1)


@pytest.mark.parametrize(("first", "same"), [(failing("429 Too Many Requests"), True), (saying("paid"), False)])
async def test_confirmed_repeat_keeps_the_key_only_if_it_was_turned_away(gateways, upstream, first, same):
    agent = await gateways.start("pay: {forward_key: {header: Idempotency-Key}, on_repeat: confirm}")
    upstream.next("pay", first)
    await agent.call("pay")
    await confirm(agent, await agent.call("pay"))
    assert len(set(keys(upstream))) == (1 if same else 2)


@pytest.mark.parametrize(
    ("faults", "verdict", "sends"),
    [
        ([lose_reply], "executed", 2),
        ([failing("HTTP 503"), lose_request], "executed", 3),
        ([lose_request] * 3, "outcome_unknown", 3),
        ([failing("insufficient funds")], "executed", 1),
    ],
)
async def test_retries_settle_a_doubt_within_the_call(gateways, upstream, faults, verdict, sends):
    agent = await gateways.start(KEYED % ", retries: 2")
    for fault in faults:
        upstream.next("pay", fault)
    answer = await agent.call("pay", run="r")
    assert (answer.verdict, keys(upstream)) == (verdict, [answer.operation] * sends)
    assert (await agent.usage("r"))["calls"] == 1


async def test_resend_that_a_stop_refuses_does_not_say_that_nothing_was_sent(gateways, upstream):
    agent = await gateways.start(KEYED % ", retries: 2")

    async def stop_and_lose_reply(seen):
        await agent.act("/v1/runs/r/stop")
        return await lose_reply(seen)

    upstream.next("pay", stop_and_lose_reply)
    assert ((await agent.call("pay", run="r")).verdict, len(keys(upstream))) == ("outcome_unknown", 1)
