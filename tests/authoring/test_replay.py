import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support.commands import onceward
from tests.support.upstream import commit_then_fail, lose_reply, saying

TOOLS = """
look: read
drop: deny
click: repeatable
mail: once
send: {learn: {tool: look}}
refund: {key: order, no_effect: "text.contains('later')"}
book: {released_by: {cancel: "args.id == earlier.result.id"}}
"""
STORY = [
    ({"tool": "book", "result": {"id": 1}}, "executed"),
    ({"tool": "cancel", "args": {"id": 9}}, "executed"),
    ({"tool": "book"}, "replayed"),
    ({"tool": "cancel", "args": {"id": 1}}, "executed"),
    ({"tool": "book"}, "executed"),
    ({"tool": "look"}, "forwarded"),
    ({"tool": "drop"}, "denied"),
    ({"tool": "click"}, "executed"),
    ({"tool": "click"}, "executed"),
    ({"tool": "refund"}, "key_required"),
    ({"tool": "mail", "key": "k", "err": True}, "executed"),
    ({"tool": "mail", "key": "k"}, "replayed"),
    ({"tool": "mail", "key": "k", "args": {"to": "bo"}}, "key_conflict"),
    ({"tool": "pay", "args": {"memo": "rent"}, "lost": True}, "executed"),
    ({"tool": "pay", "args": {"memo": "the rent"}}, "outcome_unknown"),
]


@pytest.fixture
def replay(write):
    async def replay(calls, *options, policy=None):
        write("p.yaml", policy or "tools:" + TOOLS.replace("\n", "\n  "))
        write("calls.jsonl", calls if isinstance(calls, str) else "\n".join(map(json.dumps, calls)))
        return await onceward("policy", "replay", "p.yaml", "calls.jsonl", *options)

    return replay


async def test_replay_decides_as_a_running_gateway_does(replay, gateways, upstream):
    result = await replay([call | {"run": "r", "expect": decision} for call, decision in STORY])
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "15 of 15 expectations met.")

    gateway = await gateways.start(TOOLS)
    upstream.next("mail", commit_then_fail)
    upstream.next("pay", lose_reply)
    for call, decision in STORY:
        before = len(upstream.effects)
        answer = await gateway.call(call["tool"], call.get("args"), run="r", key=call.get("key"))
        if decision in ("executed", "forwarded"):
            assert len(upstream.effects) == before + 1, call
        else:
            assert (answer.verdict, len(upstream.effects)) == (decision, before)


def said(tool, text, arguments=None, **more):
    return {"tool": tool, "args": arguments or {}, "result": text, "run": "r"} | more


REPEATS = [
    (said("frob", "one"), "executed"),
    (said("frob", "two"), "repeat_unconfirmed"),
    (said("frob", "two", confirmed=True), "executed"),
    (said("frob", "three"), "repeat_unconfirmed"),
    (said("mail", "Error: too many requests"), "executed"),
    (said("mail", "sent"), "repeat_unconfirmed"),
    (said("mail", "sent", confirmed=True), "executed"),
    (said("mail", "sent"), "replayed"),
    (said("refund", "Error: try later", {"order": 1}), "executed"),
    (said("refund", "done", {"order": 1, "fee": 0}), "executed"),
]
POLLS = [(said("look", "running"), "forwarded")] * 5 + [(said("look", "running"), "loop_detected")] * 2
FAILURES = [(said("mail", "Error: down", {"n": n}), "executed") for n in range(5)]


@pytest.mark.parametrize(
    "story",
    [
        REPEATS,
        [*POLLS, (said("look", "done"), "forwarded")],
        [*FAILURES, (said("mail", "Error: down", {"n": 5}), "loop_detected")],
    ],
    ids=["repeats", "polls", "failures"],
)
async def test_replay_agrees_with_a_running_gateway_on_repeats_errors_and_loops(replay, gateways, upstream, story):
    result = await replay([call | {"expect": decision} for call, decision in story])
    assert result.exit_code == 0, result.output

    gateway, token, verdicts = await gateways.start(TOOLS), None, []
    for call, _ in story:
        upstream.always(call["tool"], saying(call["result"]))
        asked = ("onceward_repeat", {"confirm": token}) if call.get("confirmed") else (call["tool"], call["args"])
        answer = await gateway.call(*asked, run="r")
        token = answer.receipt.get("confirm")
        verdicts.append(answer.verdict if answer.receipt else "forwarded")
    assert verdicts == [decision for _, decision in story]


async def test_record_of_a_confirmed_repeat_replays_as_one(replay):
    decisions = [{"decision": "executed"}, {"decision": "refused", "reason": "repeat_unconfirmed"}] * 2
    result = await replay([{"type": "call", "tool": "frob", "content": "c0"} | it for it in decisions], "--json")
    assert json.loads(result.stdout)["decisions"] == {"executed": 2, "repeat_unconfirmed": 2}


async def test_rule_that_learns_is_replayed_without_its_probe(replay):
    result = await replay([{"tool": "send"}] * 2, "--json")
    assert json.loads(result.stdout)["decisions"] == {"executed": 1, "replayed": 1}


async def test_error_with_no_effect_lets_the_retry_through(replay):
    refund = {"tool": "refund", "args": {"order": 1}}
    result = await replay([refund | {"err": True, "result": "try later"}, refund, refund], "--json")
    (stopped,) = json.loads(result.stdout)["stopped"]
    assert (stopped["call"], stopped["earlier"]["call"]) == (2, 1)


async def test_budget_of_a_config_applies(replay):
    config = "budgets: {run: {calls: 1}}\nupstreams: {a: {command: x, tools: {look: read}}}"
    result = await replay([{"tool": "look"}] * 2, "--json", policy=config)
    assert json.loads(result.stdout)["decisions"] == {"forwarded": 1, "budget_exhausted": 1}


async def test_each_episode_is_a_run_and_a_missed_expectation_fails(replay, write):
    episodes = [{"id": name, "calls": [{"tool": "mail", "hash": "x"}, {"tool": "mail"}]} for name in "ab"]
    write("e.jsonl", '{"id": "a", "repeat": 1, "label": "accidental"}\n{"run": "b", "call": 0, "expect": "sent"}')
    assert (await replay(episodes, "--expect", "e.jsonl")).exit_code == 0
    strict = await replay(episodes, "--expect", "e.jsonl", "--strict")
    assert strict.exit_code == 1
    assert "calls.jsonl:2: calls[1]: mail: expected sent, and got replayed" in strict.stdout
    assert (await replay(episodes, "--expect", "e.jsonl", policy="default: repeatable")).exit_code == 1


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("", "calls.jsonl: there are no calls"),
        ('{"tool": "a"}\n\n{"tool": ', "calls.jsonl:3: not valid JSON"),
        ('{"tool": "a", "expected": "sent"}', 'did you mean "expect"?'),
        ('{"tool": "a", "expect": "replay"}', 'did you mean "replayed"?'),
        ('{"tool": "a", "err": "false"}', "must be true or false"),
        ('{"tool": "a", "args": [1]}', '"args" must be an object'),
        ('{"tool": "a"}', "e.jsonl:1: the recording has no call 1"),
    ],
)
async def test_bad_recording_names_the_place_and_the_cause(replay, write, calls, message):
    result = await replay(calls, "--expect", write("e.jsonl", '{"call": 1, "expect": "sent"}'))
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.fixture
def recorded(write, recordings):
    """The calls, the labels of their repeats, and a policy for them."""
    calls, labels = recordings / "trajectories.jsonl", recordings / "duplicates.jsonl"
    kinds = {
        call["tool"]: call["kind"] for line in calls.read_bytes().splitlines() for call in json.loads(line)["calls"]
    }
    rules = {tool: "once" if kind == "w" else "read" for tool, kind in kinds.items()}
    # The recordings hold no results, so a booking's id cannot be matched to the one that is cancelled.
    rules["book_reservation"] = {"effect": "once", "released_by": {"cancel_reservation": True}}
    return calls, labels, write("p.yaml", json.dumps({"tools": rules}))


@pytest.mark.external
async def test_recorded_agents_lose_only_their_accidental_repeats(recorded):
    calls, labels, policy = recorded

    result = await onceward("policy", "replay", policy, calls, "--expect", labels, "--json")

    report, repeats = json.loads(result.stdout), list(map(json.loads, labels.read_bytes().splitlines()))
    accidental = {(it["id"], it["repeat"]) for it in repeats if it["label"] == "accidental"}
    assert (len(accidental), len(repeats)) == (23, 24)
    rules = json.loads(Path(policy).read_text())["tools"]
    writes = [it for it in report["stopped"] if rules[it["tool"]] != "read"]
    assert {(it["run"], it["call"]) for it in writes if it["recorded"] == "succeeded"} == accidental
    assert sum(it["recorded"] == "errored" for it in writes) == 25
    assert (result.exit_code, report["mismatches"]) == (0, [])


@pytest.mark.external
async def test_default_loop_rule_blocks_failed_episodes_and_spares_successful_ones(recorded):
    calls, _, policy = recorded
    rewards = {episode["id"]: episode["reward"] for episode in map(json.loads, calls.read_bytes().splitlines())}

    report = json.loads((await onceward("policy", "replay", policy, calls, "--json")).stdout)

    blocked = Counter(
        rewards[run] for run in {it["run"] for it in report["stopped"] if it["decision"] == "loop_detected"}
    )
    assert (blocked, Counter(rewards.values())) == ({0: 11, 1: 2}, {0: 922, 1: 1305})
