"""A caller's HTTP headers: which pick an account, which change with each try, and which never leave."""

import pytest

from tests.support.client import until
from tests.support.shop import VERIFY, decide, giving, rules, until_it
from tests.support.upstream import lose_reply, lose_request

CHARGE = {"order": 7}
ACCOUNT = {"Stripe-Account": "acct_a"}


@pytest.mark.parametrize("header", ["Stripe-Account", "X-Azure-Tenant-Id", "Mcp-Project-Id", "X-Auth-Org-Id"])
@pytest.mark.parametrize("names", [{}, {"key": "k"}, {"run": "r", "step": "s"}])
async def test_each_account_gets_its_own_write(gateways, upstream, header, names):
    agent = await gateways.start("charge: {key: order}")
    accounts = [{header: "a"}, {header: "b"}, {}] * 2

    results = [(await agent.call("charge", CHARGE, headers=it, **names)).texts[0] for it in accounts]
    assert results == ["done 1", "done 2", "done 3"] * 2
    assert [seen.headers.get(header) for seen in upstream.requests("charge")] == ["a", "b", None]


async def test_headers_that_change_with_each_try_still_replay(gateways, upstream):
    agent = await gateways.start(upstream="default: once")
    names = """X-Request-Id X-Correlation-ID Request-Id X-Amzn-Trace-Id X-Cloud-Trace-Context sentry-trace b3 CF-Ray
        X-B3-SpanId X-Datadog-Parent-Id X-Forwarded-For X-Real-IP User-Agent X-Stainless-Retry-Count Date tracestate
        X-Envoy-Attempt-Count x-ms-client-request-id X-Request-Start uber-trace-id X-Account-Request-Id""".split()

    answers = [await agent.call("charge", CHARGE, headers=dict.fromkeys(names, it) | ACCOUNT) for it in "12"]
    assert [it.verdict for it in answers] == ["executed", "replayed"]
    assert upstream.requests("charge")[0].headers["X-Request-Id"] == "1"


@pytest.mark.parametrize(
    ("setting", "second"), [("account_headers: X-Shop", "done 2"), ("ignore_headers: ['x-sh*']", "done 1")]
)
async def test_unfamiliar_header_is_refused_until_the_policy_says_what_it_is(gateways, upstream, setting, second):
    unsure = await gateways.start()
    a, b = ({"X-Shop": it} | ACCOUNT for it in "ab")
    await unsure.call("charge", CHARGE, key="k", headers=a)

    refused = await unsure.call("charge", CHARGE, key="k", headers=b)
    assert (refused.verdict, refused.operation, upstream.count("charge")) == ("key_conflict", None, 1)
    assert ("x-shop" in refused.text, "account_headers" in refused.text, "done" in refused.text) == (True, True, False)

    told = await gateways.start(upstream=setting)
    results = [(await told.call("charge", CHARGE, key="k", headers=it)).texts[0] for it in (b, a, b)]
    assert results == [second, "done 1", second]


async def test_one_accounts_doubt_does_not_hold_anothers_write(gateways, upstream):
    agent = await gateways.start()
    upstream.next("charge", lose_reply)
    await agent.call("charge", CHARGE, headers=ACCOUNT)

    assert (await agent.call("charge", CHARGE, headers={"Stripe-Account": "b"})).verdict == "executed"
    assert (await agent.call("charge", {"order": 8}, headers=ACCOUNT)).verdict == "outcome_unknown"


@pytest.mark.parametrize("headers", [ACCOUNT, {"X-Shop": "a"}])
async def test_background_probe_reads_the_writes_account(gateways, upstream, headers):
    async def get_order(seen):
        theirs = headers.items() <= {name: seen.headers.get(name) for name in headers}.items()
        return giving(seen, {"status": "refunded" if theirs else "paid"})

    first = await gateways.start(rules(VERIFY))
    upstream.always("get_order", lose_request), upstream.next("refund", lose_reply)
    lost = await first.call("refund", {"id": 1}, headers=headers)
    await first.stop()

    upstream.always("get_order", get_order)
    gateways.clock.skip("2m")
    later = await gateways.start(rules(VERIFY))
    await until_it(later, lost.operation, state="succeeded")
    await later.call("refund", {"id": 1}, headers=headers)
    assert upstream.count("refund") == 1


async def test_undo_and_approved_call_carry_the_writes_headers(gateways, upstream):
    agent = await gateways.start("book: {approval: {then: send}, undo: {tool: cancel, args: {id: result.id}}}")
    held = await agent.call("book", CHARGE, run="r", headers=ACCOUNT | {"X-Request-Id": "1"})
    await decide(agent, held.operation)
    await until_it(agent, held.operation, state="succeeded")
    await agent.act("/v1/runs/r/compensate")

    sent = [await until(lambda tool=tool: upstream.requests(tool)) for tool in ("book", "cancel")]
    assert [(it.headers.get("Stripe-Account"), it.headers.get("X-Request-Id")) for (it,) in sent] == [
        ("acct_a", None)
    ] * 2


CREDENTIALS = """Authorization Cookie Cf-Access-Jwt-Assertion X-Forwarded-Access-Token X-Auth-Request-Access-Token
    X-Amzn-Oidc-Data X-Amzn-Oidc-Accesstoken X-Goog-Iap-Jwt-Assertion X-Ms-Token-Aad-Id-Token X-Ms-Client-Principal
    X-Pomerium-Jwt-Assertion CF-Access-Client-Secret X-Api-Key Ocp-Apim-Subscription-Key Private-Token X-Vault-Token
    X-Amz-Security-Token X-Forwarded-Client-Cert X-Original-Authorization X-Auth apikey
    Teleport-Jwt-Assertion Mcp-Api-Key Mcp-Authorization X-SecretKey X-GitHub-PAT X-SSL-ClientCert X-Api-Keys""".split()


async def test_no_credential_goes_upstream_whatever_the_request(gateways, upstream):
    agent = await gateways.start(rules(VERIFY))
    headers = dict.fromkeys(CREDENTIALS, "s3cret") | {"X-Who": "Bearer s3cret", "X-Me": "eyJs3cret.e30.c2ln"}

    await agent.ask("initialize", headers=headers)
    for tool in ("get_order", "refund"):
        await agent.call(tool, {"id": 1}, headers=headers)

    assert len(upstream.seen) >= 4
    assert [name for seen in upstream.seen for name, value in seen.headers.items() if "s3cret" in value] == []


async def test_credential_that_the_policy_names_is_passed_on_and_tells_callers_apart(gateways, upstream):
    agent = await gateways.start("charge: once", upstream="pass_headers: X-Forwarded-Access-Token")
    calls = [{"X-Forwarded-Access-Token": it, "Cookie": "c"} for it in "aab"]

    verdicts = [(await agent.call("charge", CHARGE, headers=it)).verdict for it in calls]
    (seen,) = upstream.requests("charge")
    assert verdicts == ["executed", "replayed", "key_conflict"]
    assert (seen.headers["X-Forwarded-Access-Token"], "Cookie" in seen.headers) == ("a", False)


@pytest.mark.parametrize(
    ("setting", "verdicts", "sent"),
    [
        ("", ["denied"] * 2, []),
        ("account_headers: X-Project-Key", ["executed"] * 2, ["a", "b"]),
        ("ignore_headers: X-Project-Key", ["executed", "replayed"], [None]),
    ],
)
async def test_header_that_may_be_a_credential_or_an_account_needs_the_policy(
    gateways, upstream, setting, verdicts, sent
):
    agent = await gateways.start("charge: once", upstream=setting)
    found = [(await agent.call("charge", CHARGE, headers={"X-Project-Key": it})).verdict for it in "ab"]
    assert (found, [seen.headers.get("X-Project-Key") for seen in upstream.seen]) == (verdicts, sent)


@pytest.mark.parametrize("header", ["X-ProjectKey", "X-ShardKey", "X-Partition-Key", "X-Routing-Keys", "X-Shop-Token"])
async def test_withheld_header_that_may_route_the_write_is_never_ignored_silently(gateways, upstream, header):
    agent = await gateways.start()

    answers = [await agent.call("charge", CHARGE, headers={header: it}) for it in "ab"]
    assert ([it.verdict for it in answers], upstream.count("charge")) == (["denied"] * 2, 0)
    assert header.lower() in answers[0].text


@pytest.mark.parametrize(("retried_with", "effects"), [(ACCOUNT, 1), ({}, 2)])
async def test_observed_write_that_would_be_refused_keeps_its_account(gateways, upstream, retried_with, effects):
    observing = await gateways.start("charge: {effect: once, require_key: true}", upstream="mode: observe")
    await observing.call("charge", CHARGE, run="r", headers=ACCOUNT | {"X-Project-Key": "k"})
    await observing.stop()

    enforcing = await gateways.start("charge: once")
    await enforcing.call("charge", CHARGE, run="r", headers=retried_with)
    assert upstream.count("charge") == effects
