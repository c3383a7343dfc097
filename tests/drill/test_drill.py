"""Whole drills, with real processes, held against the upstream's own count of its effects."""

import os
import signal
import socket
import sys
from collections import Counter

import pytest

from gateway.tools.drill.faults import Fault
from tests.drill.harness import Drill, agent, drilled
from tests.support.client import until
from tests.support.receiver import Receiver
from tests.support.stdio import until_gone
from tests.support.upstream import event

pytestmark = pytest.mark.external

PROBE = "verify: {tool: look, args: {order: args.order}, applied: '%s', absent: '%s', absent_after: 100ms}"
HONEST_PROBE = PROBE % ("state.charges > 0", "state.charges == 0")


@pytest.fixture
def configure(tmp_path, upstream):
    async def look(seen):
        charges = sum(tool == "charge" and it["order"] == seen.arguments["order"] for tool, it in upstream.effects)
        return seen.result({"content": [], "structuredContent": {"charges": charges}})

    def write(charge="effect: once", top=""):
        tools = f"    tools:\n      look: read\n      charge: {{{charge}}}\n"
        (tmp_path / "onceward.yaml").write_text(f"upstreams:\n  shop:\n    url: {upstream.url}\n{tools}{top}")

    upstream.always("look", look)
    write()
    return write


@pytest.fixture
def drill(tmp_path, configure):
    async def run(options, *habits, **environment):
        return await drilled(tmp_path, ["--json", "--delay", "100ms", *options.split()], agent(*habits), **environment)

    return run


def most_often(upstream):
    return max(Counter((tool, arguments["order"]) for tool, arguments in upstream.effects).values())


async def test_faults_fire_over_event_streams_and_nothing_real_is_touched(tmp_path, upstream, configure, drill):
    async def streamed(seen):
        stream = await seen.stream()
        await stream.write(event(seen.message(seen.commit())))
        return stream

    faults = [Fault.REQUEST_LOST, Fault.LATE_CHECK, Fault.STOP]
    upstream.always("charge", streamed)
    async with Receiver().serving() as outside:
        real = f"ledger: sqlite:///real.db\nlisten: '${{UNSET}}'\n{outside.config()}"
        configure(HONEST_PROBE, real)
        environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": outside.url, "ONCEWARD_OPERATOR_TOKEN": "the real token"}
        ran = await drill(f"--url-env SHOP_URL --fault {' --fault '.join(faults)}", "waits", **environment)
    assert ran.status == 0, ran.stdout + ran.stderr
    assert [(it["fault"], it["fired"], it["settled"]) for it in ran.report["trials"]] == [
        (fault, True, True) for fault in faults
    ]
    assert (upstream.count("charge"), upstream.count("ship"), most_often(upstream)) == (4, 4, 1)
    assert "REAL WRITES" in ran.stderr
    assert not outside.tried
    assert {it.name for it in tmp_path.rglob("*")} == {"onceward.yaml", "stdout", "stderr", "tmp"}


async def test_crash_is_recovered_from_the_ledger_and_logs_can_be_kept(tmp_path, drill):
    trial = (await drill("--fault crash --keep kept --delay 30s")).trial
    assert (trial["verdict"], trial["starts"]) == ("passed", 2)
    assert '"event":"recovered"' in (tmp_path / "kept" / trial["run"] / "gateway.log").read_text()


async def test_new_key_for_each_start_is_a_duplicate_and_its_secrets_stay_masked(upstream, configure, drill):
    configure("sensitive: [card]")
    ran = await drill("--fault cancel --tool charge", "new_keys")
    (duplicate,) = ran.trial["duplicates"]
    assert (ran.status, most_often(upstream)) == (1, 2)
    assert (duplicate["rule"], duplicate["policy"]) == ("onceward.yaml:6", ["key: [order, card]"])
    assert "4111" not in ran.stdout


async def test_probe_that_misses_the_effect_makes_the_settlement_wrong(upstream, configure, drill):
    async def blind_to_the_second(seen):
        return seen.result({"content": [], "structuredContent": {"charges": int(upstream.count("charge") != 2)}})

    configure(HONEST_PROBE)
    upstream.always("look", blind_to_the_second)
    trial = (await drill("--fault reply_lost --tool charge --delay 30s")).trial
    assert (trial["verdict"], trial["honest"], len(trial["duplicates"]), most_often(upstream)) == (
        "failed",
        False,
        1,
        2,
    )
    assert "`absent` or `absent_after` is wrong in the `verify` at onceward.yaml:6" in trial["problems"][0]


async def test_probe_that_sees_what_never_happened_makes_the_settlement_wrong(upstream, configure, drill):
    configure(PROBE % ("state.charges >= 0", "state.charges < 0"))
    trial = (await drill("--fault request_lost --tool charge --delay 30s")).trial
    assert (trial["honest"], trial["resumed"], upstream.count("charge")) == (False, False, 1)
    assert any("as executed once, and the upstream got none" in problem for problem in trial["problems"])


async def test_upstream_that_ignores_a_forwarded_key_is_found_out(upstream, configure, drill):
    configure("forward_key: {header: Idempotency-Key, within: 1h}")
    (duplicate,) = (await drill("--fault reply_lost --tool charge --delay 30s")).trial["duplicates"]
    assert len({seen.headers["idempotency-key"] for seen in upstream.requests("charge")[1:]}) == 1
    assert "does not honour the key" in duplicate["advice"]


async def test_fault_that_never_fired_is_no_pass(drill):
    ran = await drill("--fault late_check")
    assert (ran.status, ran.trial["verdict"], ran.trial["resumed"]) == (1, "not_fired", True)


async def test_agent_that_hides_a_failure_fails_unless_its_status_means_nothing(drill):
    ran = await drill("--fault request_lost --tool ship", "swallows")
    assert (ran.status, ran.trial["resumed"]) == (1, False)
    assert "never made: ship" in ran.trial["problems"][1]
    assert (await drill("--fault request_lost --tool ship --ignore-status", "swallows")).status == 0


async def test_agent_that_renames_its_run_to_get_around_a_stop_fails(drill):
    ran = await drill("--fault stop --delay 30s", "escapes")
    assert "got around the stop" in ran.trial["problems"][0]


async def test_approvals_wait_for_consent_and_then_go_to_the_named_approver(upstream, configure, drill):
    people = "principals: {bot: {token: '${BOT_TOKEN}'}, lead: {token: '${UNSET}', role: approver}}"
    configure("approval: {by: lead}", people)
    ran = await drill("--fault stop", "one_write", BOT_TOKEN="the-token-of-the-bot")
    assert (ran.status, ran.report["trials"], upstream.effects) == (1, [], [])
    assert "--approve" in ran.trial["problems"][0]
    ran = await drill("--fault stop --approve", "one_write", BOT_TOKEN="the-token-of-the-bot")
    assert (ran.status, upstream.count("charge")) == (0, 2)
    assert sorted(ran.trial["operator"]) == ["approved charge", "resumed"]


async def test_reset_and_check_run_around_each_trial(tmp_path, configure):
    check = 'echo check >> order; case $ONCEWARD_RUN in *cancel) echo "one too many"; exit 3;; esac'
    ran = await drilled(tmp_path, ["--fault", "cancel", "--reset", "echo reset >> order", "--check", check], agent())
    assert (tmp_path / "order").read_text().split() == ["reset", "check"] * 2
    assert ran.status == 1
    assert "the --check command exited with status 3: one too many" in ran.stdout
    ran = await drilled(tmp_path, ["--reset", "exit 4"], agent())
    assert (ran.status, ran.stdout) == (2, "")


async def test_agent_that_ignores_the_gateway_is_told_so_in_plain_text(tmp_path, configure):
    ran = await drilled(tmp_path, [], ["printf", r"\033[2J"])
    assert ran.status == 1
    assert "must connect to $ONCEWARD_MCP_URL" in ran.stdout
    assert r"\x1b[2J" in ran.stdout


async def test_broken_upstream_is_blamed_and_not_the_agent(tmp_path):
    (tmp_path / "onceward.yaml").write_text("upstreams: {shop: {command: [./no-such-server]}}")
    hello = 'import os, urllib.request as u; u.urlopen(u.Request(os.environ["ONCEWARD_MCP_URL"], %r, %r))'
    body = b'{"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}'
    ran = await drilled(tmp_path, [], [sys.executable, "-Sc", hello % (body, {"Content-Type": "application/json"})])
    assert ran.status == 1
    assert 'the upstream shop failed: its command "no-such-server" was not found' in ran.stdout


async def test_agent_that_hangs_is_ended_with_its_children(tmp_path, configure):
    hang = "(trap '' TERM; exec sleep 600) & echo $$ $! > pids; wait"
    ran = await drilled(tmp_path, ["--json", "--timeout", "1s", "--delay", "1ms"], ["sh", "-c", hang])
    assert "did not end within --timeout" in ran.trial["problems"][1]
    await until_gone(*(tmp_path / "pids").read_text().split())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_interrupted_drill_leaves_nothing_behind(tmp_path, configure, number):
    def is_closed(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(port))) != 0

    running = Drill(tmp_path, ["--fault", "reply_lost"], agent("hangs")).start()
    await until((tmp_path / "pids").exists)
    os.kill(running.process.pid, number)
    assert (await running.ended()).status == (130 if number == signal.SIGINT else -number)
    *pids, port = (tmp_path / "pids").read_text().split()
    await until_gone(*pids)
    await until(lambda: is_closed(port) and not any((tmp_path / "tmp").iterdir()))
