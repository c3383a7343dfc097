"""A retry meets its operation wherever the gateway is started and whatever the upstream is called, and only then."""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.commands import onceward
from tests.support.shop import VERIFY, open_shop, rules, until_it
from tests.support.upstream import ScriptedUpstream, lose_reply, lose_request

CHARGE = {"order": 7}


@pytest.fixture
async def other():
    async with ScriptedUpstream().serving() as serving:
        yield serving


@pytest.fixture
def serve(gateways, tmp_path):
    """`onceward serve` with default settings, in a project's folder: for a URL, or for these upstreams in a file."""

    async def start(folder, url=None, *more, **upstreams):
        (project := tmp_path / folder).mkdir(exist_ok=True)
        if upstreams:
            entries = (f"  {name}: {it if it.startswith('{') else {'url': it}}" for name, it in upstreams.items())
            (project / "onceward.yaml").write_text("\n".join(["upstreams:", *entries]))
        arguments = ["--listen", "127.0.0.1:0", *(["--upstream", url] if url else []), *more]
        return await gateways.spawn(arguments=arguments, folder=project)

    return start


async def stop(gateway):
    gateway.process.terminate()
    await gateway.process.wait()


async def write_both_kinds(gateway, upstream):
    upstream.next("mail", lose_reply)
    return await retry_both_kinds(gateway)


async def retry_both_kinds(gateway, **options):
    keyed = await gateway.call("charge", CHARGE, key="k", **options)
    return keyed.verdict, (await gateway.call("mail", CHARGE, **options)).verdict


@pytest.mark.sqlite
async def test_staging_and_then_production_each_get_their_write(serve, upstream, other):
    for server in (upstream, other):
        gateway = await serve("project", server.url)
        assert (await gateway.call("charge", CHARGE, key="k")).verdict == "executed"
        await stop(gateway)

    assert (await (await serve("project", upstream.url)).call("charge", CHARGE, key="k")).verdict == "replayed"
    assert (upstream.count("charge"), other.count("charge")) == (1, 1)


@pytest.mark.sqlite
async def test_retry_is_met_from_another_folder_and_after_moving_to_a_file(serve, upstream, tmp_path):
    await write_both_kinds(first := await serve("one", upstream.url), upstream)
    await stop(first)

    respelt = upstream.url.replace("127.0.0.1", "localhost") + "/"
    with_a_token = f"{{url: '{upstream.url}', headers: {{Authorization: Bearer x}}}}"
    for later in (serve("two", respelt), serve("one", shop=with_a_token), serve("three", store=with_a_token)):
        gateway = await later
        assert await retry_both_kinds(gateway) == ("replayed", "outcome_unknown")
        await stop(gateway)

    assert len(upstream.effects) == 2
    assert {path.name for path in tmp_path.glob("*/*")} == {"onceward.yaml"}


@pytest.mark.sqlite
async def test_projects_that_use_one_name_for_different_servers_or_accounts_stay_apart(serve, upstream, other):
    test_mode, live = (f"{{url: '{upstream.url}', headers: {{Authorization: Bearer {it}}}}}" for it in ("test", "live"))
    gateways = [await serve(name, shop=it) for name, it in (("a", test_mode), ("b", live), ("c", other.url))]

    assert [(await it.call("charge", CHARGE, key="k")).verdict for it in gateways] == ["executed"] * 3
    assert (upstream.count("charge"), other.count("charge")) == (2, 1)


@pytest.mark.sqlite
async def test_ledger_in_a_project_stays_in_use_and_is_found_from_elsewhere(serve, upstream, tmp_path):
    await write_both_kinds(first := await serve("old", upstream.url, "--ledger", "sqlite:///onceward.db"), upstream)
    await stop(first)

    for folder in ("old", "elsewhere"):
        gateway = await serve(folder, upstream.url)
        assert await retry_both_kinds(gateway) == ("replayed", "outcome_unknown")
        await stop(gateway)
    assert len(upstream.effects) == 2


@pytest.mark.sqlite
async def test_moved_project_keeps_the_operations_of_its_stdio_server(serve, tmp_path):
    server = Path(__file__).parents[1] / "upstreams/children/sdk.py"
    gateway = await serve("here", shop=f"{{command: ['{sys.executable}', '{server}']}}")
    assert (await gateway.call("charge", {"amount": 1}, key="k", modern=True)).verdict == "executed"
    await stop(gateway)
    shutil.move(tmp_path / "here", tmp_path / "there")

    assert (await (await serve("there")).call("charge", {"amount": 1}, key="k", modern=True)).verdict == "replayed"


def configured(gateways, name, tools="", url=None):
    file = gateways.write_config(tools, url=url)
    file.write_text(file.read_text().replace("  shop:", f"  {name}:"))
    return file


async def test_renamed_and_then_moved_upstream_keeps_its_operations(gateways, upstream, other):
    await write_both_kinds(await gateways.start(), upstream)

    for url in (upstream.url, other.url):
        later = await gateways.start(file=configured(gateways, "store", url=url))
        assert await retry_both_kinds(later) == ("replayed", "outcome_unknown")
    assert (len(upstream.effects), other.effects) == (2, [])


async def test_rename_is_followed_while_the_gateway_runs(gateways, upstream):
    await write_both_kinds(agent := await gateways.start(), upstream)

    agent.file.write_text(agent.file.read_text().replace("  shop:", "  store:"))
    while (await agent.ask("ping", path="/mcp/store")).status == 404:
        await asyncio.sleep(0.05)

    assert await retry_both_kinds(agent, path="/mcp/store") == ("replayed", "outcome_unknown")


async def test_two_upstreams_at_one_address_stay_apart_through_a_rename(gateways, upstream):
    async def verdicts(*names):
        file = configured(gateways, names[0])
        file.write_text(file.read_text() + f"  {names[1]}: {{url: '{upstream.url}'}}\n")
        agent = await gateways.start(file=file)
        return [(await agent.call("charge", CHARGE, key="k", path=f"/mcp/{name}")).texts for name in names]

    assert await verdicts("eu", "us") == [["done 1"], ["done 2"]]
    assert [texts[0] for texts in await verdicts("europe", "america")] == ["done 1", "done 2"]
    assert [texts[0] for texts in await verdicts("america", "europa")] == ["done 2", "done 1"]


async def test_stop_of_an_upstreams_writes_outlasts_its_rename(gateways, upstream):
    await onceward("writes", "stop", "--upstream", "shop", gateway=await gateways.start())
    renamed = await gateways.start(file=configured(gateways, "store"))
    assert ((await renamed.call("charge")).verdict, upstream.effects) == ("run_stopped", [])


async def test_doubt_is_probed_only_at_its_own_server_under_whatever_name(gateways, upstream, other):
    open_shop(upstream), open_shop(other)
    upstream.always("get_order", lose_request)
    upstream.next("refund", lose_reply)
    first = await gateways.start(rules(VERIFY))
    lost = await first.call("refund", {"id": 1})
    await first.stop()
    assert lost.state == "unknown"

    stranger = await gateways.start(file=configured(gateways, "mail", rules(VERIFY), other.url))
    gateways.clock.skip("5m")
    await stranger.act(f"/v1/operations/{lost.operation}/check")
    assert (other.requests("get_order"), (await stranger.operation(lost.operation))["state"]) == ([], "unknown")

    open_shop(upstream)
    renamed = await gateways.start(file=configured(gateways, "store", rules(VERIFY)))
    await until_it(renamed, lost.operation, state="succeeded")


@pytest.mark.sqlite
async def test_project_keeps_its_ledger_when_another_has_one_for_the_same_server(serve, upstream, other):
    await stop(await serve("old", other.url, "--ledger", "sqlite:///onceward.db"))
    await write_both_kinds(first := await serve("new", shop=upstream.url), upstream)
    await stop(first)
    for url in (upstream.url, other.url):
        await stop(await serve("old", url))

    grown = await serve("new", mail=other.url, shop=upstream.url)
    assert await retry_both_kinds(grown, path="/mcp/shop") == ("replayed", "outcome_unknown")


@pytest.mark.sqlite
async def test_ledger_whose_project_has_gone_is_named_and_not_made_again(serve, upstream, tmp_path):
    await stop(await serve("old", upstream.url, "--ledger", "sqlite:///onceward.db"))
    await write_both_kinds(first := await serve("old", upstream.url), upstream)
    await stop(first)
    shutil.move(tmp_path / "old", tmp_path / "moved")

    with pytest.raises(AssertionError, match="whose folder has gone"):
        await serve("elsewhere", upstream.url)
    await stop(await serve("moved", upstream.url))
    assert await retry_both_kinds(await serve("elsewhere", upstream.url)) == ("replayed", "outcome_unknown")
    assert not (tmp_path / "old").exists()


@pytest.mark.sqlite
async def test_moved_upstream_does_not_join_its_old_address_to_the_new_one(serve, upstream, other):
    async def charge(gateway, key):
        verdict = (await gateway.call("charge", CHARGE, key=key)).verdict
        await stop(gateway)
        return verdict

    await charge(await serve("project", upstream.url), "before")
    await charge(await serve("project", shop=upstream.url), "before")
    assert await charge(await serve("project", shop=other.url), "before") == "replayed"

    await charge(await serve("project", upstream.url), "after")
    assert await charge(await serve("project", shop=other.url), "after") == "executed"
    assert await charge(await serve("project", other.url), "after") == "replayed"
    assert (upstream.count("charge"), other.count("charge")) == (2, 1)


@pytest.mark.sqlite
async def test_upstream_that_moves_to_a_known_address_meets_the_operations_of_both(serve, upstream, other):
    gateways = [await serve("a", shop=upstream.url), await serve("b", other.url)]
    for key, gateway in enumerate(gateways):
        await gateway.call("charge", CHARGE, key=key)
        await stop(gateway)

    moved = await serve("a", shop=other.url)
    assert [(await moved.call("charge", CHARGE, key=key)).verdict for key in (0, 1)] == ["replayed"] * 2


@pytest.mark.sqlite
async def test_deleted_projects_results_do_not_go_to_another_account(serve, upstream, tmp_path):
    for account in "ab":
        gateway = await serve(account, shop=f"{{url: '{upstream.url}', headers: {{Authorization: Bearer {account}}}}}")
        assert (await gateway.call("charge", CHARGE, key="k")).verdict == "executed"
        await stop(gateway)
        shutil.rmtree(tmp_path / account)
