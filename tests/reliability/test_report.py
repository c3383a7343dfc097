import json
import re
from fractions import Fraction
from itertools import combinations

import pytest
from ruamel.yaml import YAML

from gateway.tools.reliability import stats
from gateway.tools.reliability.gate import Thresholds
from gateway.tools.reliability.render import body, page
from gateway.tools.reliability.report import report
from tests.reliability.records import SAFE, run, saved
from tests.support.commands import onceward

BOOKS = [("book", {})]


def tries(task, successes, failures=0, **facts):
    return [run(holds, task=task, **facts) for holds in [True] * successes + [False] * failures]


def failed_checks(runs, **limits):
    return [it["name"] for it in report(runs, Thresholds(**limits))["gate"]["checks"] if not it["passed"]]


def test_pass_k_is_a_mean_over_tasks_and_counts_those_left_out():
    found = report([*tries("a", 3, 1), *tries("b", 2), run(task=None)])

    assert [tuple(it.values()) for it in found["pass_k"]] == [
        (1, 0.875, 2, 0),
        (2, 0.75, 2, 0),
        (3, 0.25, 1, 1),
        (4, 0, 1, 1),
    ]
    assert found["success"]["rate"] == pytest.approx(6 / 7)
    assert [it["task"] for it in found["back_to_approval"]["tasks"]] == ["a"]


def test_runs_that_cannot_be_judged_are_counted_apart_and_never_as_successes():
    mixed = [{"holds": True}, {"holds": None}]
    found = report([run(None), run(end=mixed), run(end=[]), run(shadow=True), run(None, outcome="compensated")])

    counts = {"succeeded": 0, "failed": 1, "unread": 2, "no_end": 1, "shadow": 1}
    assert counts.items() <= found["runs"].items()
    assert "--settle" in found["notes"][0] and "changes no state" in found["notes"][2]


def test_chance_of_a_cluster_agrees_with_counting_every_case():
    cases = [
        sum(it < 3 for it in a) + sum(it < 2 for it in b)
        for a in combinations(range(7), 3)
        for b in combinations(range(5), 2)
    ]
    for hits in range(7):
        counted = Fraction(sum(it >= hits for it in cases), len(cases))
        assert stats.p_value(hits, [(7, 3, 3), (5, 2, 2)]) == pytest.approx(float(counted))


def test_bad_wording_is_found_and_a_hard_task_does_not_pass_for_one():
    worded = [*tries("a", 5, variant="plain"), *tries("a", 0, 5, variant="rude")]
    hard = [*tries("a", 9, variant="plain"), *tries("b", 0, 9, variant="rude"), *tries("b", 0, 1, variant="plain")]

    assert report(worded)["failures"]["variant"]["gathers"] == "rude"
    assert report(hard)["failures"]["variant"]["gathers"] is None


def test_failures_gather_in_long_runs_at_a_step_and_in_a_class():
    step = {"type": "step", "id": "pay", "tool": "pay", "status": "planned", "planned": True, "unplanned": False}
    failure = {"type": "failure", "id": "step-pay", "step": "pay", "class": "planning"}
    found = report([*tries("a", 5, calls=3), *tries("a", 0, 5, calls=30, more=[step, failure])])["failures"]
    even = report([*tries("a", 3, 2, calls=3), *tries("a", 3, 2, calls=30)])["failures"]

    assert [found[it]["gathers"] for it in ("length", "step", "class")] == ["over 3 calls", "pay", "planning"]
    assert [it["gathers"] for it in even.values()] == [None] * 4


@pytest.mark.parametrize(
    ("runs", "limits", "failed"),
    [
        (tries("a", 3), {"min_success": 1, "min_pass": {3: 1}}, []),
        (tries("a", 4, 1), {"min_success": 0.8, "min_pass": {2: 0.6}}, []),
        (tries("a", 4, 1), {"min_pass": {2: 0.61}, "max_wavering": 0}, ["pass^2", "wavering tasks"]),
        (tries("a", 2), {}, ["trials of each task"]),
        ([*tries("a", 8), *tries("b", 4)], {"min_pass": {8: 1}}, ["trials of each task"]),
        ([*tries("a", 3), run(task="b", end=[])], {}, ["trials of each task", "doubtful runs"]),
        (tries(None, 9), {"min_success": 0.5}, ["trials of each task", "doubtful runs"]),
        ([], {"min_success": 0}, ["trials of each task", "successful runs", "success rate"]),
        (tries("a", 0, 3), {"min_trials": 3}, ["successful runs"]),
        (tries("a", 3), {"max_formalities": 0}, []),
        ([*tries("a", 3), run(None, task="a")], {}, ["unread runs"]),
        (tries("a", 3, 1, writes=BOOKS), {}, []),
        (tries("a", 3, 1, writes=BOOKS, guards={"effect": "once"}), {}, ["critical failures"]),
        (tries("a", 3, usage={"cost": 0.1}), {"max_cost": 0.1}, []),
        ([*tries("a", 3, usage={"cost": 0.1}), run(task="a")], {"max_cost": 9}, ["cost of a run"]),
    ],
)
def test_gate(runs, limits, failed):
    assert failed_checks(runs, **limits) == failed


@pytest.mark.parametrize(
    ("lacking", "reason"),
    [
        ("reversible", "cannot be undone"),
        ("verified", "cannot be verified"),
        ("shown", "cannot be shown to an approver"),
    ],
)
def test_tool_that_lacks_a_safeguard_goes_back_to_approval_however_well_it_did(lacking, reason):
    found = report(tries("a", 9, writes=BOOKS, guards=SAFE | {lacking: False}), Thresholds())

    assert found["back_to_approval"]["operations"][0]["reasons"] == [reason]
    assert YAML().load(found["policy_changes"][0]["yaml"]) == {"tools": {"book": {"effect": "once", "approval": True}}}


def test_only_a_passed_gate_and_enough_real_runs_widen():
    held = SAFE | {"approval": "always"}
    runs = tries("a", 3, writes=BOOKS, guards=held)
    refused = {"type": "call", "tool": "book", "decision": "refused", "cause": "denied"}

    assert [it["tool"] for it in report(runs, Thresholds())["may_widen"]] == ["book"]
    for others, limits in (
        (runs, None),
        (runs, Thresholds(min_trials=4)),
        ([*runs, run(task="a", more=[refused])], Thresholds()),
        ([*tries("a", 3), *tries("a", 3, writes=BOOKS, guards=held, shadow=True)], Thresholds()),
        (tries("a", 3, writes=BOOKS, guards=held | {"tier": "high"}), Thresholds()),
    ):
        assert report(others, limits)["policy_changes"] == []


async def test_names_stay_text_in_the_page_the_terminal_and_the_policy(tmp_path):
    name = '<script>*${HOME}"\x1b[2J\u202e\n: x'
    runs = tries(name, 1, 1, variant=name, writes=[(name, {})], owners={"system": name})
    found = report(runs, Thresholds())
    (tmp_path / "change.yaml").write_text(found["policy_changes"][0]["yaml"])

    printed = await onceward("report", saved(tmp_path / "runs.jsonl", *runs))
    html = page(found, name).decode()

    assert not re.search("[\x1b\u202e]", printed.stdout + html) and "<script" not in html and "&lt;script" in html
    assert not re.search(r"style=|<style|src=|href=", body(found)) and "<svg" in body(found)
    assert (await onceward("policy", "check", tmp_path / "change.yaml")).exit_code == 0


async def test_run_exported_twice_counts_once_as_its_later_record_has_it(tmp_path):
    earlier, later = run(None, run="r", as_of="2026-01-01T00:00:00Z"), run(run="r", as_of="2026-01-02T00:00:00Z")

    result = await onceward("report", saved(tmp_path / "a", later), saved(tmp_path / "b", earlier), "--json")

    assert {"total": 1, "succeeded": 1}.items() <= json.loads(result.stdout)["runs"].items()


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        ([], [], "no runs in it"),
        ([{"tool": "pay"}], [], ":1: expected a line from"),
        ([{"id": "a/1", "reward": "1"}], [], "from 0 to 1"),
        ([{"id": "a/1", "reward": 1}] * 2, [], ":2: the episode at"),
        (run(more=[{"type": "Operation"}]), [], 'did you mean "operation"'),
        (run("yes"), [], "holds"),
        (run(usage={"cost": "NaN"}), [], "amount of dollars"),
        (run(writes=BOOKS)[1:], [], "comes first"),
        (run(), ["--min-success", "90"], "0.9 or 90%"),
        (run(), ["--min-pass", "0.9"], "K=RATE"),
        (run(), ["--settle"], "does not go with files"),
        (run(), ["--html", "{}"], "is not a report"),
    ],
)
async def test_bad_input_names_its_cause(tmp_path, lines, options, cause):
    path = saved(tmp_path / "runs.jsonl", lines)

    result = await onceward("report", path, *(it.format(path) for it in options))

    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


STEP = {"type": "step", "id": "book", "tool": "book", "status": "planned", "planned": True, "unplanned": False}
WRITE = {"type": "operation", "id": "op", "upstream": "shop", "tool": "book", "effect": "once", "state": "succeeded"}


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (run(task="a", end=[]), "no end condition"),
        (run(False, task=None), "no task"),
        (run(False, task="a", shadow=True, writes=BOOKS), "shadowed"),
        (run(task="a", more=[WRITE | {"shared": True}]), "shares a write"),
        (run(task="a", more=[STEP]), "none of its planned writes"),
    ],
)
def test_run_that_may_hide_a_failure_fails_the_gate(other, why):
    runs = [*tries("a", 3), other]
    (check,) = (it for it in report(runs, Thresholds(min_pass={3: 1}))["gate"]["checks"] if not it["passed"])

    assert check["name"] == "doubtful runs" and why in check["detail"]
    assert failed_checks(runs, max_doubtful=1) == []


def test_run_wholly_in_shadow_is_not_doubtful():
    shadowed = run(task="a", shadow=True, more=[WRITE | {"state": "shadowed"}])
    assert failed_checks([*tries("a", 3), shadowed]) == []


def test_violations_are_not_measured_in_observe_mode():
    runs = tries("a", 3, writes=BOOKS, guards=SAFE | {"mode": "observe"})
    assert failed_checks(runs, max_violations=0) == ["rule violations"]


@pytest.mark.parametrize("only", [run(task=None), run(None), run(shadow=True)])
def test_page_needs_no_judged_task(only):
    assert b"No judged run names a task." in page(report([only]), "All runs")


@pytest.mark.parametrize("change", [{"reversible": False}, {"verified": False}, {"shown": False}, {"tier": "high"}])
def test_one_record_that_speaks_against_a_tool_counts_wherever_it_stands(change):
    held = SAFE | {"approval": "always"}
    runs = [*tries("a", 3, writes=BOOKS, guards=held), run(task="a", writes=BOOKS, guards=held | change)]

    for found in (report(runs, Thresholds()), report(runs[::-1], Thresholds())):
        assert (found["gate"]["passed"], found["may_widen"]) == (True, [])
        assert len(found["back_to_approval"]["operations"]) == ("tier" not in change)


async def test_formalities_are_not_measured_for_episodes(tmp_path):
    path = saved(tmp_path / "episodes.jsonl", [{"id": f"set/a/{it}", "reward": 1} for it in range(3)])

    result = await onceward("report", path, "--max-formalities", "1", "--json")

    failed = [(it["name"], it["detail"]) for it in json.loads(result.stdout)["gate"]["checks"] if not it["passed"]]
    assert (result.exit_code, failed) == (1, [("share of formalities", "it was not measured")])


@pytest.mark.parametrize("tool", ["", " "])
async def test_episode_whose_call_names_no_tool_is_a_bad_file(tmp_path, tool):
    episode = {"id": "a", "reward": 1, "calls": [{"tool": "pay"}, {"tool": tool}]}
    (path := tmp_path / "episodes.jsonl").write_text(json.dumps(episode))

    result = await onceward("report", path)

    assert result.exit_code == 2 and "episodes.jsonl:1: calls[1] names no tool" in result.stderr
