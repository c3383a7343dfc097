"""Signing in to a hosted server, and what becomes of the tokens."""

import asyncio
import html
import re
import webbrowser

import pytest
from mcp import Client, MCPError
from mcp.shared.auth import OAuthClientInformationFull
from mcp_types import ElicitResult
from starlette.responses import JSONResponse, Response

from tests.console.visitor import signed_in
from tests.support.client import until
from tests.support.commands import onceward
from tests.support.faults import query
from tests.support.gateways import TWO_AGENTS
from tests.support.hosted import Hosted, allow, browser_of, new_browser
from tests.support.windows import desk_in, receipt

RULES = """
get_order: read
refund: once
charge: {effect: once, undo: {tool: refund, args: {order: args.order}}}
"""
VERIFIED = RULES.replace("effect: once", "verify: {tool: get_order, args: {order: args.order}, applied: state.charged}")
URL_MODE = {"elicitation": {"url": {}}}
slow = pytest.mark.external


@pytest.fixture
async def hosted(request):
    async with Hosted().serving(**getattr(request, "param", {})) as serving:
        yield serving


@pytest.fixture
def login(monkeypatch):
    async def run(file, user, *options, command="login", name="shop", **environment):
        monkeypatch.setattr(webbrowser, "open", browser_of(user))
        return await onceward(command, name, *(["-c", file] if file else []), *options, **environment)

    return run


@pytest.fixture
async def agent(gateways, hosted, login):
    """A gateway whose user has signed in as Una."""
    agent = await gateways.start(RULES, url=hosted.url)
    assert (await charge(agent, 0)).verdict == "sign_in_required"
    assert (await login(agent.file, "una")).exit_code == 0
    return agent


async def charge(agent, order, tool="charge", **options):
    return await agent.call(tool, {"order": order}, modern=True, **options)


def refusing(status, challenge, method="tools/call", body=""):
    answer = Response(body, status, {"www-authenticate": challenge} if challenge else {})
    return lambda path, message: answer if message.get("method") == method else None


async def test_caller_is_told_to_sign_in_and_then_gets_through(gateways, hosted, login, state_folder, caplog):
    agent = await gateways.start(RULES, url=hosted.url)
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    refused = [await charge(agent, 1), await charge(agent, 1, "get_order"), await agent.ask("initialize", hello)]

    assert [(it.status, it.verdict, it.receipt["retry"]) for it in refused] == [
        (200, "sign_in_required", "after_operator")
    ] * 3
    assert all("`onceward login shop`" in it.response.text and "later" not in it.response.text for it in refused)
    assert hosted.sent("charge") == []

    done = await login(agent.file, "una")
    assert (done.exit_code, "code_challenge_method=S256" in done.stdout) == (0, True)
    answers = [await charge(agent, 1), await charge(agent, 1)]
    assert [it.verdict for it in answers] == ["executed", "replayed"]
    assert hosted.books == [("charge", "una", 1)]

    stored = str(query(gateways.ledger_url, "SELECT * FROM settings"))
    shown = str([vars(record) for record in caplog.records]) + done.output + answers[0].response.text
    assert not [token for token in hosted.issuer.issued if token in stored + shown]
    assert "YWNjZXNzX3Rva2Vu" not in stored and "FjY2Vzc190b2tlb" not in stored and "hY2Nlc3NfdG9rZW" not in stored
    assert (state_folder / "sign-in.key").stat().st_mode & 0o777 == 0o600


async def test_console_shows_who_must_sign_in_and_who_has(gateways, hosted, login):
    agent = await gateways.start(RULES, url=hosted.url)
    visitor = await signed_in(agent)
    await charge(agent, 0)
    assert "anonymous must sign in" in (await visitor.open("/console/tools")).text
    await login(agent.file, "una")
    assert "anonymous is signed in" in (await visitor.open("/console/tools")).text


async def test_replicas_refresh_an_expired_token_once_and_send_each_write_once(gateways, hosted, agent):
    replicas = [agent, await gateways.start(RULES, url=hosted.url)]
    for replica in replicas:
        await charge(replica, 0, "get_order")
    hosted.issuer.expire()
    # Long enough for both replicas to have been turned away.
    hosted.issuer.before_refresh = lambda: asyncio.sleep(0.2)

    answers = await asyncio.gather(*(charge(replicas[order % 2], order) for order in range(6)))

    assert [it.verdict for it in answers] == ["executed"] * 6
    assert sorted(call["order"] for call in hosted.sent("charge")) == list(range(6))
    assert (hosted.issuer.refreshed, hosted.issuer.reused) == (["una"], [])


async def test_each_principal_has_its_own_token_for_writes_probes_and_undos(gateways, hosted, login):
    agent = await gateways.start(VERIFIED, url=hosted.url, top=TWO_AGENTS)
    unnamed = await login(agent.file, "una")
    assert (unnamed.exit_code, "--principal ann, bob" in unnamed.stderr) == (2, True)

    await login(agent.file, "Ann", "--principal", "ann")
    assert (await charge(agent, 1, token="ann-token", run="a")).verdict == "executed"
    refused = await charge(agent, 2, token="bob-token", run="b")
    assert "`onceward login shop --principal bob`" in refused.text
    await login(agent.file, "Bob", "--principal", "bob")
    assert (await charge(agent, 2, token="bob-token", run="b")).verdict == "executed"
    hosted.issuer.expire()
    for run in "ab":
        await agent.act(f"/v1/runs/{run}/compensate")
    await until(lambda: len(hosted.sent("refund")) == 2 == sum(tool == "refund" for tool, _, _ in hosted.books))

    tools = ("charge", "get_order", "refund")
    assert set(hosted.books) == {(tool, *whose) for tool in tools for whose in (("Ann", 1), ("Bob", 2))}


@slow
async def test_write_that_is_itself_turned_away_is_not_sent_again_by_the_gateway(hosted, agent):
    hosted.intercept = refusing(401, 'Bearer error="invalid_token"')
    refused = await charge(agent, 1)
    hosted.intercept = None

    assert ("same call again now" in refused.text, len(hosted.sent("charge"))) == (True, 1)
    assert ((await charge(agent, 1)).verdict, hosted.issuer.refreshed) == ("executed", ["una"])


@slow
async def test_401_that_a_proxy_could_have_made_frees_no_write(hosted, agent):
    hosted.intercept = refusing(401, "Bearer", body="<h1>Sign in</h1>")
    assert [(await charge(agent, 1)).verdict for _ in range(2)] == ["outcome_unknown"] * 2
    assert len(hosted.sent("charge")) == 1


@slow
async def test_read_is_sent_again_with_a_new_token_and_has_nothing_ahead_of_it(hosted, agent):
    methods = []
    hosted.intercept = lambda path, message: methods.append(message.get("method") or path)
    hosted.issuer.expire()
    assert not (await charge(agent, 1, "get_order")).result.get("isError")
    assert methods == ["tools/call", "/token", "tools/call"]


@slow
async def test_token_that_is_known_to_expire_is_refreshed_first(gateways, hosted, login):
    agent = await gateways.start(RULES, url=hosted.url)
    hosted.issuer.lifetime = 1
    await login(agent.file, "una")
    hosted.issuer.lifetime = 3600
    # Past half of its life, and the server would still take it.
    await asyncio.sleep(0.5)
    assert [(await charge(agent, order)).verdict for order in (1, 2)] == ["executed"] * 2
    assert hosted.issuer.refreshed == ["una"]


@slow
async def test_tokens_that_keep_ending_early_are_refreshed_and_useless_ones_are_not_for_ever(hosted, agent):
    for order in range(1, 7):
        hosted.issuer.expire()
        assert (await charge(agent, order)).verdict == "executed"

    hosted.intercept = refusing(401, "Bearer", "server/discover")
    assert {(await charge(agent, order)).verdict for order in range(10, 20)} == {"sign_in_required"}
    assert len(hosted.issuer.refreshed) <= 6 + 4


@slow
async def test_refresh_outlives_its_caller_and_the_gateway_that_stops(gateways, hosted, agent):
    reached, may_finish = asyncio.Event(), asyncio.Event()
    hosted.issuer.before_refresh = lambda: reached.set() or may_finish.wait()
    hosted.issuer.expire()
    reading = asyncio.create_task(charge(agent, 1, "get_order"))
    await reached.wait()
    reading.cancel()
    stopping = asyncio.create_task(agent.stop())
    await asyncio.wait([stopping], timeout=1)
    may_finish.set()
    await stopping

    assert (await charge(await gateways.start(RULES, url=hosted.url), 1)).verdict == "executed"
    assert (hosted.issuer.refreshed, hosted.issuer.reused) == (["una"], [])


@slow
@pytest.mark.parametrize("how", ["revoked", "logout"])
async def test_sign_in_that_has_ended_is_asked_for_again(hosted, agent, login, how):
    assert (await charge(agent, 1)).verdict == "executed"
    if how == "logout":
        assert (await login(agent.file, "", command="logout")).stdout == "Signed out of shop.\n"
    else:
        hosted.issuer.revoke()

    assert [(await charge(agent, order)).verdict for order in (1, 2, 2)] == ["replayed", *["sign_in_required"] * 2]
    await login(agent.file, "una")
    assert ((await charge(agent, 2)).verdict, len(hosted.sent("charge"))) == ("executed", 2)


@slow
async def test_issuer_that_is_down_is_an_outage_and_ends_no_sign_in(hosted, agent):
    hosted.issuer.expire()
    hosted.intercept = lambda path, message: Response(status_code=503) if path == "/token" else None
    assert ((await charge(agent, 1)).verdict, hosted.sent("charge")) == ("upstream_unavailable", [])


@slow
async def test_next_sign_in_asks_for_the_scope_that_a_tool_lacked(hosted, agent, login):
    hosted.intercept = refusing(403, 'Bearer error="insufficient_scope", scope="refunds"')
    assert (await charge(agent, 1, "refund")).verdict == "sign_in_required"
    hosted.intercept = None
    assert (await charge(agent, 1)).verdict == "executed"
    assert "scope=shop+refunds" in (await login(agent.file, "una")).stdout


@slow
async def test_check_before_a_write_says_to_sign_in_too(gateways, hosted):
    rules = "get_order: read\ncharge: {before: {tool: get_order, args: {order: args.order}, require: '!state.charged'}}"
    assert (await charge(await gateways.start(rules, url=hosted.url), 1)).verdict == "sign_in_required"


@slow
async def test_token_goes_to_no_other_url_and_needs_its_key(gateways, hosted, agent, upstream, state_folder, caplog):
    moved = await gateways.start(RULES)
    await charge(moved, 1)
    assert "authorization" not in upstream.requests("charge")[0].headers

    (state_folder / "sign-in.key").write_text("another key")
    assert (await charge(await gateways.start(RULES, url=hosted.url), 2)).verdict == "sign_in_required"
    assert "sign_in_unreadable" in caplog.messages


@slow
async def test_ledger_key_encrypts_tokens_and_login_must_have_it(gateways, hosted, login, state_folder):
    key = {"ONCEWARD_LEDGER_KEY": "k" * 32}
    agent = await gateways.start(RULES, url=hosted.url, environment=key)
    assert "ONCEWARD_LEDGER_KEY is not set" in (await login(agent.file, "una")).stderr
    await login(agent.file, "una", **key)
    assert ((await charge(agent, 1)).verdict, (state_folder / "sign-in.key").exists()) == ("executed", False)


@slow
@pytest.mark.parametrize("hosted", [{}, {"sse": True}], indirect=True)
async def test_login_needs_no_gateway_and_commands_list_tools_with_it(gateways, hosted, login):
    file = gateways.write_config(RULES, url=hosted.url)
    assert "sign in" in (await onceward("policy", "pin", "-c", file)).output
    assert (await login(file, "una")).exit_code == 0
    assert (await onceward("policy", "pin", "-c", file)).exit_code == 0

    async with Client(f"{(await gateways.start(file=file)).url}/mcp") as client:
        await client.call_tool("charge", {"order": 1})
        hosted.issuer.expire()
        await client.call_tool("charge", {"order": 2})
    assert (hosted.sent("charge"), len(hosted.books)) == ([{"order": 1}, {"order": 2}], 2)


@slow
@pytest.mark.parametrize("hosted", [{"registers": False}], indirect=True)
async def test_issuer_that_registers_no_clients_takes_a_configured_one(gateways, hosted, login):
    failed = await login(gateways.write_config(url=hosted.url), "una")
    assert (failed.exit_code, "client_id" in failed.stderr, "ServerSettings" in failed.stderr) == (1, True, False)

    class AnyPort(OAuthClientInformationFull):
        def validate_redirect_uri(self, redirect_uri):
            return redirect_uri

    hosted.issuer.clients["ours"] = AnyPort(client_id="ours", scope="shop", token_endpoint_auth_method="none")
    agent = await gateways.start(RULES, url=hosted.url, upstream="sign_in: {client_id: ours}")
    assert (await login(agent.file, "una")).exit_code == 0
    hosted.issuer.expire()
    assert (await charge(agent, 1)).verdict == "executed"


@slow
@pytest.mark.parametrize(
    ("path", "changes", "cause"),
    [
        ("authorization-server", {"authorization_endpoint": "javascript:void(0)"}, "http or https URL"),
        ("authorization-server", {"authorization_endpoint": "{origin}/a\x1b[2Jb"}, "http or https URL"),
        ("authorization-server", {"issuer": "{origin}/other"}, "different issuer"),
        ("authorization-server", {"code_challenge_methods_supported": ["plain"]}, "S256"),
        ("protected-resource/mcp", {"resource": "{origin}/other"}, "another resource"),
    ],
)
async def test_bad_metadata_opens_no_browser(gateways, hosted, login, path, changes, cause):
    path = f"/.well-known/oauth-{path}"
    async with new_browser() as browser:
        metadata = (await browser.get(hosted.origin + path)).json()
    metadata |= {name: it.format(origin=hosted.origin) if isinstance(it, str) else it for name, it in changes.items()}
    hosted.intercept = lambda asked, message: JSONResponse(metadata) if asked == path else None

    failed = await login(gateways.write_config(url=hosted.url), "una")
    assert (failed.exit_code, failed.stdout, hosted.issuer.asked) == (1, "", {})
    assert cause in failed.stderr


@slow
async def test_login_names_what_is_wrong(gateways, hosted, upstream, login, tmp_path):
    (stdio := tmp_path / "stdio.yaml").write_text("upstreams: {shop: {command: [cat]}}")
    (other := tmp_path / "other.yaml").write_text(f"upstreams: {{shops: {{url: '{hosted.url}'}}}}")
    cases = {
        "denied in the browser": gateways.write_config(url=hosted.url),
        "did not ask for authorization": gateways.write_config(),
        "gives it a token already": gateways.write_config(upstream="headers: {Authorization: Bearer a}"),
        "needs client_id and issuer": gateways.write_config(upstream="sign_in: {client_id: a, client_secret: b}"),
        "is a stdio server": stdio,
        'did you mean "shops"': other,
    }
    for cause, file in cases.items():
        failed = await login(file, "")
        assert (failed.exit_code != 0, cause in failed.stderr) == (True, True), failed.stderr


@slow
async def test_client_of_2026_is_asked_to_open_a_link_and_its_call_then_goes_through(gateways, hosted, agent):
    visits = []

    async def open_link(context, params):
        visits.append(asyncio.create_task(allow(params.url, "una")))
        return ElicitResult(action="accept")

    async with Client(f"{agent.url}/mcp", elicitation_callback=open_link) as client:
        hosted.issuer.revoke()
        # The old tokens must be older than the question, which counts in seconds.
        await asyncio.sleep(1)
        assert not (await client.call_tool("charge", {"order": 1})).is_error

    assert ["Signed in to shop" in (await visit).text for visit in visits] == [True]
    assert [set(call) - {"_meta"} for call in hosted.arrived] == [{"name", "arguments"}]


@slow
async def test_link_that_is_declined_leaves_the_refusal(gateways, hosted):
    agent = await gateways.start(RULES, url=hosted.url)
    asked = (await charge(agent, 1, capabilities=URL_MODE)).result
    reply = {name: {"action": "decline"} for name in asked["inputRequests"]}
    params = {"requestState": asked["requestState"], "inputResponses": reply}
    refused = await charge(agent, 1, capabilities=URL_MODE, params=params)
    assert (refused.verdict, refused.result["isError"], hosted.arrived) == ("sign_in_required", True, [])


@slow
async def test_older_client_gets_the_link_as_an_error(hosted, agent):
    async def never(context, params):
        raise AssertionError

    async with Client(f"{agent.url}/mcp", mode="legacy", elicitation_callback=never) as client:
        hosted.issuer.revoke()
        with pytest.raises(MCPError) as raised:
            await client.call_tool("charge", {"order": 1})
    (elicitation,) = raised.value.data["elicitations"]
    assert (raised.value.code, elicitation["mode"]) == (-32042, "url")

    await allow(elicitation["url"], "una")
    assert ((await charge(agent, 1)).verdict, len(hosted.sent("charge"))) == ("executed", 1)


@slow
async def test_link_or_url_that_is_passed_on_takes_nobody_s_account(gateways, hosted):
    agent = await gateways.start(RULES, url=hosted.url, top=TWO_AGENTS)
    link = (await charge(agent, 1, token="ann-token")).receipt["url"]

    async def enter(browser, token):
        csrf = re.search(r'name="csrf" value="(\w+)"', (await browser.get(link)).text)[1]
        page = await browser.post(link, data={"csrf": csrf, "token": token})
        return page, html.unescape(found[1]) if (found := re.search(r'href="(.*?)" rel="noref', page.text)) else None

    async with new_browser() as anns, new_browser() as bobs:
        assert (await bobs.get(link.replace("=ann.", "=bob."))).status_code == 404
        page, url = await enter(bobs, "bob-token")
        assert (page.status_code, url) == (403, None)
        assert (await allow((await enter(anns, "ann-token"))[1], "Bob", bobs)).status_code == 400
        assert (await charge(agent, 1, token="ann-token")).verdict == "sign_in_required"
        assert (await allow((await enter(anns, "ann-token"))[1], "Ann", anns)).status_code == 200

    verdicts = [(await charge(agent, 1, token=token)).verdict for token in ("ann-token", "bob-token")]
    assert (verdicts, hosted.books) == (["executed", "sign_in_required"], [("charge", "Ann", 1)])


@slow
@pytest.mark.parametrize(("hosted", "in_file"), [({}, True), ({"sse": True}, False)], indirect=["hosted"])
async def test_sign_in_serves_the_windows_of_connect(hosted, login, tmp_path, ledger_url, in_file):
    async with desk_in(tmp_path, ledger_url) as desk:
        desk.write({"shop": {"url": hosted.url} if in_file else {"from_client": True}})
        window = await desk.start("shop", "--url-from", "SHOP", env={"SHOP": hosted.url})
        refused = (await window.initialize(**URL_MODE))["error"]
        if in_file:
            await allow(refused["data"]["elicitations"][0]["url"], "una")
        else:
            assert "`onceward login shop --url SERVER_URL`" in refused["message"]
            assert (await login(desk.file, "una", "--url", hosted.url)).exit_code == 0

        assert "result" in await window.initialize()
        hosted.issuer.expire()
        assert receipt(await window.call("charge", {"order": 1}))["decision"] == "executed"
    assert (hosted.books, len(hosted.arrived)) == ([("charge", "una", 1)], 1)


@slow
@pytest.mark.sqlite
async def test_gateway_with_no_file_and_the_user_s_own_ledger_takes_a_sign_in(gateways, hosted, login):
    assert (await login(None, "una", "--url", hosted.url, name="default")).exit_code == 0
    agent = await gateways.spawn(
        arguments=("--upstream", hosted.url, "--listen", "127.0.0.1:0"), folder=gateways.folder
    )
    assert (await charge(agent, 1)).verdict == "executed"
