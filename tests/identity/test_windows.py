"""Each window of a client that names no run is a run, and a client that only reconnects keeps its own."""

import asyncio
import itertools

import pytest

from gateway.protocol.headers import WINDOW
from tests.support.client import HEADERS, until
from tests.support.faults import locked, query
from tests.support.rejections import session_not_found
from tests.support.upstream import Gate, lose_reply, saying

ANN, REWORDED, BOB = {"to": "ann"}, {"to": "Ann"}, {"to": "bob"}
_numbers = itertools.count()


class Session:
    """One MCP session. The scripted upstream takes any id."""

    def __init__(self, agent, program="editor", path=None):
        self.agent, self.path = agent, path or agent.path
        self.headers = {"mcp-session-id": f"session-{next(_numbers)}", "user-agent": program}

    async def listing(self):
        await self.agent.ask("tools/list", headers=self.headers, path=self.path)
        return self

    async def call(self, tool, arguments=None):
        return await self.agent.call(tool, arguments, headers=self.headers, path=self.path)

    async def run(self):
        return (await self.call("note", {"n": next(_numbers)})).receipt["run"]

    async def close(self):
        await self.agent.http.delete(self.path, headers=self.headers)

    async def hang_up(self, gateways, upstream):
        async def quiet(seen):
            await seen.stream()
            await asyncio.Event().wait()

        upstream.next("GET", quiet)
        async with self.agent.http.stream("GET", self.path, headers=HEADERS | self.headers):
            pass
        await until(lambda: query(gateways.ledger_url, "SELECT 1 FROM mcp_sessions WHERE state = 'left'"))


async def window(agent, **options):
    return await Session(agent, **options).listing()


async def in_its_own_session(agent, tool, arguments=None):
    session = Session(agent)
    answer = await session.call(tool, arguments)
    await session.close()
    return answer


@pytest.fixture
async def agent(gateways):
    return await gateways.start("look: read")


async def test_unknown_in_one_window_holds_its_own_calls_and_only_the_same_call_in_another(agent, upstream):
    one, two = await window(agent), await window(agent)
    upstream.next("pay", lose_reply)
    await one.call("pay", ANN)

    verdicts = [(await it.call("pay", to)).verdict for it, to in ((one, REWORDED), (two, BOB), (two, ANN))]

    assert verdicts == ["outcome_unknown", "executed", "outcome_unknown"]
    assert upstream.effects == [("pay", ANN), ("pay", BOB)]


async def test_same_call_from_a_new_window_meets_its_first_operation(agent, upstream):
    answers = [await (await window(agent)).call("pay", ANN) for _ in range(2)]
    assert ([answer.verdict for answer in answers], upstream.count("pay")) == (["executed", "repeat_unconfirmed"], 1)
    assert answers[0].receipt["run"] != answers[1].receipt["run"]


async def test_client_that_is_told_404_keeps_its_run_on_any_replica(agent, gateways, upstream):
    one, other = await window(agent), await window(agent)
    upstream.next("pay", lose_reply)
    await one.call("pay", ANN)
    upstream.next("look", session_not_found)
    assert (await one.call("look")).status == 404
    await agent.gateway.ledger.flush()

    again = await window(await gateways.start("look: read"))

    assert (await again.call("pay", REWORDED)).verdict == "outcome_unknown"
    assert (await other.call("pay", BOB)).verdict == "executed"
    assert (await (await window(agent)).call("pay", {"to": "cy"})).verdict == "executed"


async def test_session_keeps_its_run_across_a_restart(agent, gateways):
    one, two = await window(agent), await window(agent)
    before = await one.run()
    await two.close()
    await agent.stop()
    one.agent = await gateways.start()
    assert await one.run() == before


async def test_window_that_opens_while_the_ledger_is_locked_can_read(agent, gateways, monkeypatch):
    monkeypatch.setattr("gateway.features.windows.actions._WAIT_SECONDS", 0.01)
    async with locked(gateways.ledger_url):
        opened = await window(agent)
        assert (await opened.call("look")).text == "done 1"
    assert (await opened.call("pay")).verdict == "executed"


async def test_reworded_retry_is_held_for_a_client_with_a_session_for_each_call(agent, upstream):
    upstream.next("pay", lose_reply)
    verdicts = [(await in_its_own_session(agent, "pay", to)).verdict for to in (ANN, REWORDED, ANN)]
    assert (verdicts, upstream.count("pay")) == (["outcome_unknown"] * 3, 1)


async def test_parallel_calls_of_such_a_client_share_its_run(agent, upstream):
    first = await in_its_own_session(agent, "pay", ANN)
    gate = upstream.next("mail", Gate())
    slow = asyncio.create_task(in_its_own_session(agent, "mail"))
    await gate.reached.wait()

    meanwhile = await in_its_own_session(agent, "pay", BOB)
    gate.open()

    assert len({answer.receipt["run"] for answer in (first, meanwhile, await slow)}) == 1


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize(
    ("top", "reason"),
    [("budgets: {run: {calls: 5}}", "budget_exhausted"), ("loops: {unnamed_runs: true}", "loop_detected")],
)
async def test_reconnecting_escapes_no_budget_and_no_loop(gateways, upstream, top, reason, lists):
    upstream.always("click", saying("the same"))
    agent, verdicts = await gateways.start("click: repeatable", top=top), []
    for _ in range(6):
        session = await window(agent) if lists else Session(agent)
        verdicts.append((await session.call("click")).verdict)
        await session.close()
    assert verdicts == ["executed"] * 5 + [reason]


async def test_client_that_never_closes_its_sessions_gets_only_a_few_runs(agent):
    assert len({await Session(agent).run() for _ in range(8)}) == 4
    assert len({await (await window(agent)).run() for _ in range(8)}) == 8


@pytest.mark.parametrize(("lists", "verdict"), [(True, "executed"), (False, "outcome_unknown")])
async def test_after_a_hang_up_only_a_client_that_lists_the_tools_anew_is_a_new_window(
    agent, gateways, upstream, lists, verdict
):
    first = await window(agent)
    upstream.next("pay", lose_reply)
    await first.call("pay", ANN)
    await first.hang_up(gateways, upstream)

    second = await window(agent) if lists else Session(agent)

    assert (await second.call("pay", BOB)).verdict == verdict


async def test_another_program_does_not_take_over_a_closed_session(agent):
    closed = await in_its_own_session(agent, "pay")
    assert await Session(agent, program="other").run() != closed.receipt["run"]


async def test_run_of_a_window_spans_its_servers(gateways, upstream):
    file = gateways.write_config()
    file.write_text(f"{file.read_text()}  bank:\n    url: {upstream.url}/bank\n")
    agent = await gateways.start(file=file)

    sessions = [await window(agent, path=f"/mcp/{name}") for name in ("shop", "bank", "bank", "shop")]

    runs = [await session.run() for session in sessions]
    assert runs[0] == runs[1] != runs[2] == runs[3]


@pytest.mark.parametrize("modern", [False, True])
async def test_window_that_connect_names_is_one_run_in_either_era(agent, modern):
    async def run_of(window):
        answer = await agent.call("note", {"n": next(_numbers)}, headers={WINDOW: window}, modern=modern)
        return answer.receipt["run"]

    assert await run_of("one/a") == await run_of("one/b") != await run_of("two/a")


async def test_with_no_sessions_one_kind_of_client_is_told_from_another(agent, upstream):
    async def pay(client, to):
        meta = {"io.modelcontextprotocol/clientInfo": {"name": client, "version": "1"}}
        return (await agent.call("pay", to, meta=meta, modern=True)).verdict

    upstream.next("pay", lose_reply)
    await pay("editor", ANN)

    assert [await pay("editor", REWORDED), await pay("bot", BOB)] == ["outcome_unknown", "executed"]


async def test_calls_of_one_codex_turn_are_one_turn(agent):
    for number, metadata in enumerate([{"turn_id": "a"}, {"turn_id": "a"}, {"turn_id": "b"}, {"turn_id": ""}, "b"]):
        meta = {"threadId": "chat", "x-codex-turn-metadata": metadata}
        assert (await agent.call("pay", {"n": number}, meta=meta)).verdict == "executed"
    assert (await agent.usage("chat"))["turns"] == 4
