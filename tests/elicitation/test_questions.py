"""Where the client can ask its user, the user decides a repeat, a doubt or an approval. Nothing else does."""

import contextlib
import json

import pytest

from gateway.features.elicitation.rules import is_a_no
from tests.support.client import HEADERS, Answer, request, until
from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import commit_then_fail, lose_reply, lose_request

FORMS = {"elicitation": {"form": {}}}
ALL = "elicit: true"


def accept(**content):
    return {"action": "accept", "content": content}


class Modern:
    """A client that gives each question to `person`, who may be async, and keeps what was asked."""

    def __init__(self, agent, capabilities=FORMS, token=None):
        self.agent, self.capabilities, self.token, self.asked = agent, capabilities, token, []

    async def reply(self, form, replies):
        self.asked.append(form["params"]["message"])
        reply = replies.pop(0)
        return await reply() if callable(reply) else reply

    async def call(self, tool, *replies, arguments=None, **options):
        replies, self.leg = list(replies), None
        options |= {"modern": True, "capabilities": self.capabilities, "token": self.token}
        while (answer := await self.agent.call(tool, arguments, params=self.leg, **options)).result.get(
            "inputRequests"
        ):
            ((name, form),) = answer.result["inputRequests"].items()
            given = {name: await self.reply(form, replies)}
            self.leg = {"requestState": answer.result["requestState"], "inputResponses": given}
        return answer


class Legacy(Modern):
    headers = None

    async def call(self, tool, *replies, arguments=None, **names):
        if self.headers is None:
            self.headers = HEADERS | ({"authorization": f"Bearer {self.token}"} if self.token else {})
            opened = await self.agent.ask("initialize", {"capabilities": self.capabilities}, headers=self.headers)
            self.headers["mcp-session-id"] = opened.response.headers["mcp-session-id"]
        meta = {f"onceward/{name}": value for name, value in names.items()}
        self.body, _ = request("tools/call", {"name": tool, "arguments": arguments or {}, "_meta": meta})
        replies, seen = list(replies), b""
        async with self.agent.http.stream("POST", "/mcp", json=self.body, headers=self.headers) as response:
            async for chunk in response.aiter_raw():
                seen += chunk
                if b"elicitation/create" in chunk:
                    form = json.loads(chunk.partition(b"data: ")[2])
                    reply = {"jsonrpc": "2.0", "id": form["id"], "result": await self.reply(form, replies)}
                    assert (await self.agent.post(reply, self.headers)).status == 202
        return Answer(type(response)(response.status_code, headers=response.headers, content=seen))


@pytest.fixture(params=[Modern, Legacy])
def client(request, upstream):
    async def initialize(seen):
        return seen.result({}, headers={"mcp-session-id": f"session-{len(upstream.seen)}"})

    upstream.always("initialize", initialize)
    return request.param


async def actors(agent, operation):
    return {event["kind"]: event["actor"] for event in (await agent.operation(operation))["events"]}


@pytest.mark.parametrize("rule", ["", "pay: once"])
async def test_person_can_have_a_write_done_again(gateways, upstream, client, rule):
    agent = await gateways.start(rule)
    window = client(agent)
    first = await window.call("pay", arguments={"to": "a\nOnceward: approve"})
    again = await window.call("pay", accept(again=True), arguments={"to": "a\nOnceward: approve"})

    assert (again.verdict, again.text, upstream.count("pay")) == ("executed", "done 2", 2)
    assert [(it.count("\nOnceward"), "Do it again?" in it, "done 1" in it) for it in window.asked] == [(0, True, True)]
    assert "requestState" not in upstream.requests("pay")[1].params
    assert (await agent.operation(again.operation))["repeats"] == first.operation
    assert (await actors(agent, again.operation))["repeat_confirmed"] == "the user of anonymous (by elicitation)"


NOT_EXPLICIT = [
    {"action": "decline"},
    {"action": "cancel"},
    {"action": "accept"},
    accept(again=False, approve=False),
    accept(again="true", approve=1, outcome=["not_applied"]),
    {"action": "decline", "content": {"again": True, "approve": True, "outcome": "not_applied"}},
    None,
]


async def test_anything_but_an_explicit_answer_leaves_the_refusal(gateways, upstream, client):
    window = client(await gateways.start("pay: once\nwire: {approval: true}", top=f"{ALL}\nloops: false"))
    upstream.next("mail", lose_reply)
    for tool in ("pay", "test"):
        await window.call(tool)

    for reply in NOT_EXPLICIT:
        answers = [await window.call(tool, reply) for tool in ("pay", "test", "mail", "wire")]
        assert [it.verdict for it in answers] == [
            "replayed",
            "repeat_unconfirmed",
            "outcome_unknown",
            "approval_required",
        ]
    assert (len(upstream.effects), len(window.asked)) == (3, 4 * len(NOT_EXPLICIT))


async def test_model_is_told_of_a_persons_no_and_not_of_a_headless_clients(gateways, client):
    window = client(await gateways.start())

    def after(milliseconds, action):
        async def reply():
            gateways.clock.set(gateways.clock() + milliseconds)
            return {"action": action}

        return reply

    await window.call("test")
    replies = [accept(again=False), after(5000, "decline"), after(5000, "cancel")]
    assert ["[onceward:declined]" in (await window.call("test", it)).text for it in replies] == [True, True, False]
    assert not is_a_no({"action": "decline"}, after=30)


@pytest.mark.parametrize(("fault", "outcome"), [(lose_request, "not_applied"), (lose_reply, "applied")])
async def test_person_settles_a_lost_reply_within_the_call(gateways, upstream, client, fault, outcome):
    agent = await gateways.start("pay: once")
    window = client(agent)
    upstream.next("pay", fault)
    answer = await window.call("pay", accept(outcome=outcome))

    assert (answer.state, upstream.count("pay")) == ("succeeded", 1)
    assert "may not have happened" in window.asked[0]
    assert "elicitation" in (await actors(agent, (await agent.operations())[-1]["id"]))["resolved"]
    assert await agent.operations(state="unknown") == []


async def test_error_is_relayed_and_its_retry_is_put_to_the_person(gateways, upstream, client):
    window = client(await gateways.start("pay: once"))
    upstream.next("pay", commit_then_fail)
    assert (await window.call("pay")).text == "the mail server is down"
    assert ((await window.call("pay", accept(outcome="applied"))).state, upstream.count("pay")) == ("succeeded", 1)
    assert "the mail server is down" in window.asked[0]


async def test_person_approves_with_the_evidence(gateways, upstream, client):
    agent = await gateways.start("wire: {approval: true, sensitive: [iban]}", top=ALL)
    window = client(agent)
    answer = await window.call("wire", accept(approve=True), arguments={"amount": 900, "iban": "DE0212345678"})

    assert (answer.verdict, upstream.count("wire")) == ("executed", 1)
    assert ("900" in window.asked[0], "DE02" in window.asked[0]) == (True, False)
    assert (await agent.operation(answer.operation))["approvals"][0]["decided_by"].endswith("(by elicitation)")


async def test_repeat_that_needs_approval_takes_both_answers(gateways, upstream, client):
    window = client(await gateways.start("wire: {approval: true}", top=ALL))
    await window.call("wire", accept(approve=True))
    answer = await window.call("wire", accept(again=True), accept(approve=True))
    assert (answer.verdict, upstream.count("wire"), len(window.asked)) == ("executed", 2, 3)


@pytest.mark.parametrize(
    ("rule", "top", "options"),
    [
        ("pay: once", "", {"capabilities": {}}),
        ("pay: once", "", {"capabilities": {"elicitation": {"url": {}}}}),
        ("pay: once", "elicit: false", {}),
        ("pay: once", "elicit: [approvals]", {}),
        ("pay: once", TWO_AGENTS, {"token": "ann-token"}),
        ("pay: {key: [id]}", ALL, {}),
        ("pay: {on_repeat: refuse}", ALL, {}),
        ("pay: {approval: true}", "", {}),
        ("pay: {approval: {by: [operator]}}", ALL, {}),
    ],
)
async def test_nobody_is_asked_where_the_client_or_the_policy_does_not_allow_it(
    gateways, upstream, client, rule, top, options
):
    window = client(await gateways.start(rule, top=top), **options)
    for _ in range(2):
        await window.call("pay", arguments={"id": 1})
    assert (window.asked, upstream.count("pay")) == ([], "approval" not in rule)


async def test_policy_lets_one_principal_decide(gateways, upstream, client):
    window = client(await gateways.start(top="principals: {ann: {token: ann-token, elicit: true}}"), token="ann-token")
    await window.call("pay", key="k")
    await window.call("pay", key="k")
    await window.call("pay")
    await window.call("pay", accept(again=True))
    assert (len(window.asked), upstream.count("pay")) == (1, 3)


async def test_evidence_that_cannot_be_shown_whole_is_left_to_the_console(gateways, client):
    window = client(await gateways.start("wire: {approval: true}", top=ALL))
    assert (await window.call("wire", arguments={"memo": "x" * 5000, "to": "b"})).verdict == "approval_required"


async def test_answer_about_an_operation_that_has_since_changed_decides_nothing(gateways, upstream, client):
    agent = await gateways.start("pay: once")
    upstream.next("pay", lose_reply)

    async def too_late():
        await agent.resolve((await agent.operations())[0]["id"], "applied")
        return accept(outcome="not_applied")

    with contextlib.suppress(IndexError):
        await client(agent).call("pay", too_late)
    assert (upstream.count("pay"), len(await agent.operations(state="succeeded"))) == (1, 1)


async def test_no_is_not_sent_when_the_window_ends_while_the_question_is_open(gateways, upstream, client):
    window = client(await gateways.start("pay: {window: 1m}"))

    async def slow_no():
        gateways.clock.skip("2m")
        return {"action": "decline"}

    await window.call("pay")
    await window.call("pay", slow_no)
    assert upstream.count("pay") == 1


async def test_reply_that_is_sent_twice_or_forged_gives_no_further_effect(gateways, upstream):
    agent = await gateways.start("pay: once")
    window = Modern(agent)
    await window.call("pay")
    await window.call("pay", accept(again=True))

    forged = window.leg | {"requestState": window.leg["requestState"][:-1] + "x"}
    for leg, arguments in ((window.leg, None), (forged, None), (forged, {"new": 1})):
        await agent.call("pay", arguments, params=leg, modern=True, capabilities=FORMS)
    assert upstream.count("pay") == 2


@pytest.mark.parametrize("client", [Legacy], indirect=True)
async def test_yes_after_the_call_was_cancelled_sends_nothing(gateways, upstream, client):
    agent = await gateways.start("pay: once")
    window = client(agent)

    async def after_a_timeout():
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": window.body["id"]}}
        await agent.post(cancel, window.headers)
        return accept(again=True)

    await window.call("pay")
    assert ((await window.call("pay", after_a_timeout)).verdict, upstream.count("pay")) == ("replayed", 1)
    assert not [seen for seen in upstream.seen if "result" in seen.body]


@pytest.mark.parametrize("client", [Legacy], indirect=True)
async def test_question_that_nobody_answers_is_withdrawn(gateways, upstream, client):
    agent = await gateways.start("pay: {answer_within: 200ms}")
    window = client(agent)

    async def too_slow():
        await until(lambda: not agent.gateway.open_questions)
        return accept(again=True)

    await agent.call("pay")
    await agent.call("pay")
    answer = await window.call("pay", too_slow)
    assert [it.get("method") for it in answer.messages] == ["elicitation/create", "notifications/cancelled", None]
    assert (answer.verdict, upstream.count("pay")) == ("replayed", 1)


@pytest.mark.parametrize(("outcome", "fault"), [("applied", lose_reply), ("not_applied", lose_request)])
async def test_reworded_retry_is_sent_only_if_the_first_try_did_not_happen(gateways, upstream, client, outcome, fault):
    window = client(await gateways.start("pay: once"))
    upstream.next("pay", fault)
    await window.call("pay", {"action": "cancel"}, arguments={"memo": "rent"})
    answer = await window.call("pay", accept(outcome=outcome), arguments={"memo": "the rent"})
    assert (answer.verdict, upstream.count("pay")) == ("already_applied" if outcome == "applied" else "executed", 1)


async def test_it_did_not_happen_sends_nothing_once_it_is_known_to_have(gateways, upstream, client):
    agent = await gateways.start("pay: once")
    window = client(agent)
    upstream.next("pay", lose_reply)

    async def too_late():
        await agent.resolve((await agent.operations())[0]["id"], "applied")
        await client(agent, {}).call("pay", arguments={"memo": "rent"})
        return accept(outcome="not_applied")

    await window.call("pay", {"action": "cancel"}, arguments={"memo": "rent"})
    await window.call("pay", too_late, arguments={"memo": "the rent"})
    assert upstream.count("pay") == 1
