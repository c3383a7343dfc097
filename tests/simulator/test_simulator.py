import functools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulator.faults import CHANCES
from tests.simulator.sabotage import SABOTAGE
from tests.simulator.world import simulate

QUICK = range(100)
SEARCHED = range(1000)
# Only to save time: when a change moves what a seed does, the search goes on from there.
LAST_CAUGHT_AT = {
    "unknown-is-sent-again": 27,
    "unknown-holds-nothing-back": 17,
    "released-key-is-sent-again": 1,
    "missed-is-not-collected": 2,
    "pruning-leaves-no-tombstone": 1,
    "recovery-says-not-applied": 1,
    "stale-owner-overwrites": 8,
    "lease-is-not-checked": 2,
    "budget-is-not-checked": 2,
    "doubtful-claim-is-kept": 15,
    "waiter-never-leaves": 2,
    "absent-is-trusted-at-once": 7,
    "stale-probe-is-trusted": 7,
    "failed-probe-means-absent": 25,
    "nothing-is-reconciled": 3,
    "resend-has-a-fresh-key": 11,
    "resend-ignores-within": 5,
    "error-holds-nothing-back": 72,
    "key-changes-after-absent": 11,
    "any-error-can-be-confirmed": 5,
    "token-works-twice": 19,
    "token-works-for-anyone": 19,
    "compare-ignores-other-writes": 28,
    "compare-ignores-a-lagging-write": 137,
    "approval-is-not-awaited": 25,
}

run_once = functools.cache(simulate)


def test_promises_hold_under_every_fault_at_every_named_step():
    reports = [run_once(seed) for seed in QUICK]
    broken = {report.seed: report.transcript[-1] for report in reports if report.broken}
    assert not broken, "replay one with: python -m tests.simulator --seed N"

    assert set(sum((report.faults for report in reports), Counter())) == set(CHANCES)
    events = (
        "sent sent_again continued joined replayed late_answer resolved released errored unknown not_applied "
        "confirmed held approved denied repeat_confirmed"
    )
    answers = (
        "executed replayed in_progress outcome_unknown already_applied key_conflict released result_expired "
        "budget_exhausted ledger_unavailable upstream_unavailable approval_required approval_denied repeat_unconfirmed"
    )
    expected = {"pruned", *(f"event {kind}" for kind in events.split()), *(f"answer {to}" for to in answers.split())}
    expected |= {"event settled as succeeded", "event settled as not_applied"}
    expected |= {"compared as succeeded", "compared as not_applied"}
    expected |= {"deduplicated by the upstream", "effect hidden from a probe"}
    assert expected <= set(sum((report.seen for report in reports), Counter()))


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1433, id="an earlier write that nobody has looked for shows late"),
        pytest.param(1680, id="a repeat takes over the key of a call that was turned away"),
        pytest.param(1798, id="a call is held back as the verdict comes"),
        pytest.param(2131, id="the gateway's second try joins another caller's resend"),
        pytest.param(4473, id="an idempotent write is settled by an identical one"),
        pytest.param(6138, id="a call joins another run's write, and its own first try had no effect"),
        pytest.param(8472, id="the answer comes just before the gateway's second try"),
    ],
)
def test_promises_hold_in_a_rare_order_of_events(seed):
    assert simulate(seed).broken is None


@pytest.mark.external
def test_a_seed_replays_line_for_line_in_another_process():
    simulate(1)
    here = simulate(2).transcript
    there = subprocess.run(
        [sys.executable, "-m", "tests.simulator", "--seed", "2"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert there.stdout.splitlines()[:-1] == here
    assert here != simulate(1).transcript


@pytest.mark.external
@pytest.mark.parametrize("rule", SABOTAGE)
def test_a_rule_broken_on_purpose_is_caught(rule):
    sabotage = SABOTAGE[rule]
    with sabotage.patch():
        seeds = (LAST_CAUGHT_AT.get(rule, 0) + offset for offset in SEARCHED)
        seed = next((seed for seed in seeds if simulate(seed).broken == sabotage.breaks), None)
    assert seed is not None
    assert run_once(seed).broken is None
