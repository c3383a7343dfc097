"""What counts as an effect and as a duplicate, which policy is advised, and what the seed decides."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import gateway
from gateway.config.load import load_values
from gateway.config.rules import Effect, Rule
from gateway.core.identity import Intent
from gateway.core.operation import State
from gateway.tools.drill.duplicates import Effects, advise, compare
from gateway.tools.drill.faults import Fault, Target, schedule
from gateway.tools.drill.writes import RelayedWrite, WriteClassifier, WriteStatus, effects_of
from tests.support.commands import onceward


def made(tool="charge", rule=None, **arguments):
    return RelayedWrite("shop", tool, arguments, rule or Rule(), status=WriteStatus.APPLIED)


def compared(clean, trial, may_vary=()):
    return compare(Effects("run-0", clean), Effects("run-1", trial), may_vary)


def configured(**section):
    return load_values({"upstreams": {"shop": {"url": "http://127.0.0.1:9/mcp", **section}}}, environment={})


def test_one_write_doubled_and_another_left_out_is_not_taken_for_two_writes():
    clean = [made(order="run-0-a", note="x"), made(order="run-0-b", note="y")]
    trial = [made(order="run-1-a", note="p"), made(order="run-1-a", note="q")]
    difference = compared(clean, trial)
    assert (difference.duplicates, difference.missing) == ([tuple(trial)], clean[1:])


def test_other_wording_and_order_are_no_difference():
    clean = [made(order="a", note="x"), made(order="b", note="y"), made(order="c", note="z")]
    difference = compared(clean, [made(order="new", note="r"), made(order="b", note="q"), made(order="a", note="p")])
    assert (difference.duplicates, difference.missing, difference.extra) == ([], [], [])


def test_tool_that_the_clean_run_never_called_is_extra_unless_it_may_vary():
    trial = [made(), made("page_someone")]
    assert compared([made()], trial).extra == trial[1:]
    assert compared([made()], trial, ["page_*"]).extra == []


def test_setting_a_state_again_is_one_effect():
    rule = Rule(Effect.IDEMPOTENT)
    assert len(effects_of([made(rule=rule, path="a"), made(rule=rule, path="a"), made(rule=rule, path="b")])) == 2


@pytest.mark.parametrize(("again", "count"), [({"id": 1, "replayed": True}, 1), ({"id": 2, "replayed": False}, 2)])
def test_second_send_under_a_forwarded_key_is_an_effect_if_its_answer_is_new(again, count):
    writes = [made(), made()]
    for write, value in zip(writes, ({"id": 1, "replayed": False}, again), strict=True):
        write.forwarded_key, write.answer = "op_1", {"result": {"structuredContent": value}}
    assert len(effects_of(writes)) == count


def test_reads_are_told_by_cases_and_by_trusted_annotations():
    tools = {"query": {"cases": [{"when": "args.dry", "effect": "read"}]}}
    classifier = WriteClassifier(configured(tools=tools, trust_annotations="true"), "run")
    classifier.learn("shop", {"result": {"tools": [{"name": "peek", "annotations": {"readOnlyHint": True}}]}})
    calls = [("query", {"dry": True}), ("query", {"dry": False}), ("peek", {}), ("poke", {})]
    writes = [classifier.write_in("shop", {"name": name, "arguments": it}, {}) for name, it in calls]
    assert [write is not None for write in writes] == [False, True, False, True]


@pytest.mark.parametrize(
    ("rule", "repeat", "also_wanted", "lines"),
    [
        ({}, {"note": "b"}, None, ("ignore: [note]",)),
        ({"ignore": ["at"]}, {"note": "b"}, None, ("ignore: [at, note]",)),
        ({}, {"null": "b", "${X}": "c"}, None, ('ignore: ["null", "$${X}"]',)),
        ({}, {"a,b": "c"}, None, ("key: [order, dollars, note]",)),
        ({}, {"dollars": 41}, None, ("key: [order, note]",)),
        ({"effect": "repeatable"}, {}, None, ("effect: once",)),
        ({"mode": "observe"}, {}, None, ("mode: enforce",)),
        ({}, {"note": "b"}, {"note": "a second charge that is wanted"}, ("require_key: true",)),
    ],
)
def test_advice_stops_the_repeat_and_no_wanted_call(rule, repeat, also_wanted, lines):
    config, arguments = configured(tools={"charge": rule}), {"order": "7", "dollars": 40, "note": "a"}

    def write(changes):
        return made(rule=config.upstreams["shop"].policy.rule_for("charge"), **arguments | changes)

    def claims(*writes):
        done = SimpleNamespace(state=State.SUCCEEDED)
        intents = [Intent("anonymous", "shop", "charge", it.arguments, "run") for it in writes]
        return [
            SimpleNamespace(intent=intent, content=it.content, operation=done)
            for it, intent in zip(writes, intents, strict=True)
        ]

    clean = claims(write({}), *[write(also_wanted)] if also_wanted else ())
    assert advise(config, write({}), write(repeat), claims(write({}), write(repeat)), clean).lines == lines


def test_seed_alone_decides_and_rounds_reach_every_write():
    targets = [Target("shop", "charge", nth, verified=nth == 1, last=nth == 4) for nth in range(5)]

    def hit(fault, seed, among=None):
        return [aim.target.nth for aim in schedule(among or [fault], targets, 5, seed) if aim.fault is fault]

    assert hit(Fault.CRASH, 1) == hit(Fault.CRASH, 1, list(Fault)) != hit(Fault.CRASH, 2)
    assert sorted(hit(Fault.CRASH, 1)) == [0, 1, 2, 3, 4]
    assert (set(hit(Fault.LATE_CHECK, 1)), set(hit(Fault.STOP, 1))) == ({1}, {0, 1, 2, 3})


def test_only_its_own_command_imports_the_drill():
    root = Path(gateway.__file__).parent
    importing = re.compile(r"^\s*(from|import) gateway\.tools\.drill|^\s*from gateway\.tools import .*\bdrill\b", re.M)
    users = {str(it.relative_to(root)) for it in root.rglob("*.py") if importing.search(it.read_text())}
    assert {name for name in users if not name.startswith("tools/drill/")} == {"cli/drill.py"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "agree with --yes"),
        (["--fault", "flood"], 'there is no fault "flood"'),
        (["--fault", "stop", "--skip", "stop"], "leaves no fault"),
        (["--delay", "soon"], "--delay: "),
        (["--delay", "6m"], "shorter than --timeout"),
        (["--url-env", "URL=bank"], "with one of shop"),
    ],
)
async def test_wrong_call_or_no_consent_runs_nothing(tmp_path, options, words):
    (config := tmp_path / "onceward.yaml").write_text("upstreams: {shop: {url: 'http://127.0.0.1:9/secret'}}")
    result = await onceward("drill", "-c", config, *options, "--", "touch", tmp_path / "ran")
    assert (result.exit_code, (tmp_path / "ran").exists()) == (2, False)
    assert words in result.stderr
    assert "secret" not in result.stderr


def test_same_write_twice_does_not_stand_for_two_whose_ids_are_new_in_each_run():
    clean, twice = [made(order="a"), made(order="b")], [made(order="c"), made(order="c")]
    difference = compared(clean, twice)
    assert (difference.duplicates, len(difference.missing)) == ([tuple(twice)], 1)
    assert compared([made(order="a"), made(order="a")], twice).duplicates == []


def test_idempotent_tool_called_again_with_a_new_id_is_a_further_write():
    clean, *trial = (made("put", Rule(Effect.IDEMPOTENT), id=it) for it in "abc")
    assert compared([clean], trial).extra == trial[1:]


@pytest.mark.parametrize(("again", "count"), [("Made charge 1 (replayed)", 1), ("Made charge 12", 2)])
def test_answer_that_only_starts_like_the_first_is_a_new_effect(again, count):
    writes = [made(), made()]
    for write, text in zip(writes, ("Made charge 1", again), strict=True):
        write.forwarded_key, write.answer = "op_1", {"result": {"content": [{"type": "text", "text": text}]}}
    assert len(effects_of(writes)) == count


def test_write_with_nothing_in_common_does_not_stand_for_the_clean_one():
    clean, other = [made("refund", order="A", dollars=5)], [made("refund", order="B", dollars=999)]
    instead, besides = compared(clean, other), compared(clean, [*clean, *other])
    assert (instead.missing, instead.extra) == (clean, other)
    assert (besides.missing, besides.extra, besides.duplicates) == ([], other, [])


def test_write_of_text_alone_may_be_wholly_reworded():
    trial = [made("post", text="It is done", tags=["b"]), made("post", text="Finished")]
    difference = compared([made("post", text="Done", tags=["a"])], trial)
    assert (difference.missing, difference.extra, difference.duplicates) == ([], [], [tuple(trial)])
