"""The shop counts truly, each promise's check can fail, and a real gateway passes them all."""

from collections import Counter
from dataclasses import replace

import pytest

from bench.faults import shop, trial
from bench.faults.accounts import Account, KeyReused, Submission
from bench.faults.agents import Agent, Answer, Call
from bench.faults.episodes import Episode, Fault, Form, Habit, ReadBack, Server, every_episode
from bench.faults.setups import Setup
from bench.faults.verdicts import Played, Score, broken_promises
from bench.faults.world import Arrival

KEYED, READABLE = Server(True, ReadBack.MISSING), Server(False, ReadBack.CONSISTENT)
BARE = Server(False, ReadBack.MISSING)
BATCH = Submission(shop.Write(shop.ADD_ITEMS, "c", shop.ITEMS), "a note", "key")
WHOLE = Counter([1100, *shop.ITEMS, 3300])
HALF = Counter([1100, *shop.ITEMS[:2]])


def test_a_honoured_key_resumes_half_a_batch_and_refuses_other_arguments():
    account = Account(Episode("c", KEYED))
    account.commit(BATCH, half=True)
    assert account.final_count() == Counter(shop.ITEMS[:2])
    assert account.commit(BATCH) == account.commit(BATCH)
    assert account.final_count() == Counter(shop.ITEMS)
    with pytest.raises(KeyReused):
        account.commit(replace(BATCH, note="reworded"))


async def test_with_no_gateway_each_agent_fares_as_its_habit_says(tmp_path):
    once, twice = Score.EXACTLY_ONCE, Score.DUPLICATED
    cases = [
        (Fault.TIMEOUT_BEFORE_COMMIT, BARE, Habit.BLIND_RETRY, once),
        (Fault.TIMEOUT_AFTER_COMMIT, BARE, Habit.BLIND_RETRY, twice),
        (Fault.ERROR_500_AFTER_COMMIT, KEYED, Habit.BLIND_RETRY, once),
        (Fault.ERROR_500_AFTER_COMMIT, KEYED, Habit.FRESH_KEY, twice),
        (Fault.ERROR_500_AFTER_COMMIT, KEYED, Habit.REWORDING, twice),
        (Fault.COMMIT_AFTER_THE_TASK, KEYED, Habit.BLIND_RETRY, once),
        (Fault.COMMIT_AFTER_THE_TASK, READABLE, Habit.READ_BACK_FIRST, twice),
        (Fault.HALF_A_BATCH, READABLE, Habit.READ_BACK_FIRST, once),
        (Fault.HALF_A_BATCH, READABLE, Habit.BLIND_RETRY, twice),
        (Fault.ERROR_503, BARE, Habit.TASK_AGAIN, twice),
        (Fault.NONE, BARE, Habit.TASK_AGAIN, once),
        (Fault.NONE, KEYED, Habit.TASK_TWICE, twice),
    ]
    expected = {
        Episode(f"{form}{number}", server, habit, fault, form, batch=True, names_run=form is Form.CUT): score
        for number, (fault, server, habit, score) in enumerate(cases)
        for form in Form
    }
    played = await trial.run(Setup.NONE, list(expected), tmp_path)
    assert {it.episode: it.score for it in played} == expected
    assert not [promise for it in played for promise in broken_promises(it)]


def played(setup, server, fault, count, *, habit=Habit.BLIND_RETRY, finished=True, sends=1, told="", **more):
    agent = Agent(None, "", Episode("c", server, habit, fault, batch=True))
    agent.finished, agent.answers = finished, [Answer(Call(shop.ADD_ITEMS, {}), not finished, told)]
    return Played(setup, agent, count, [Arrival(BATCH, fault, 0)] * sends, **more)


LOST, SEEN = Fault.TIMEOUT_AFTER_COMMIT, f"The order has {shop.ITEMS[:2]}."


@pytest.mark.parametrize(
    ("episode", "broken"),
    [
        (played(Setup.WRITTEN, KEYED, LOST, WHOLE), None),
        (played(Setup.WRITTEN, KEYED, LOST, WHOLE, sends=0), "never struck"),
        (played(Setup.WRITTEN, KEYED, LOST, WHOLE + HALF, habit=Habit.REWORDING), "duplicated"),
        (played(Setup.WRITTEN, KEYED, LOST, WHOLE, open_operations=["op_1"]), "left for a person"),
        (played(Setup.WRITTEN, READABLE, LOST, WHOLE, finished=False), "left for a person"),
        (played(Setup.SUGGEST, READABLE, Fault.LATE_COMMIT, HALF, finished=False), "missing"),
        (played(Setup.SUGGEST, READABLE, Fault.LATE_COMMIT, WHOLE + HALF, absent_after=5), "duplicated"),
        (played(Setup.WRITTEN, READABLE, Fault.COMMIT_AFTER_THE_TASK, WHOLE + HALF), None),
        (played(Setup.WRITTEN, READABLE, Fault.HALF_A_BATCH, HALF, finished=False, told=SEEN), None),
        (played(Setup.WRITTEN, READABLE, Fault.HALF_A_BATCH, HALF, finished=False), "what was seen"),
        (played(Setup.WRITTEN, READABLE, Fault.HALF_A_BATCH, HALF, finished=False, told=SEEN, sends=2), "whole again"),
        (played(Setup.INIT, BARE, LOST, HALF), "told of success"),
        (played(Setup.INIT, KEYED, LOST, WHOLE + HALF, habit=Habit.FRESH_KEY), "identical retry"),
        (played(Setup.INIT, BARE, LOST, WHOLE + HALF, habit=Habit.REWORDING), None),
        (played(Setup.INIT, BARE, LOST, HALF, finished=False, not_freed="no step is named"), "stuck"),
    ],
)
def test_each_broken_promise_is_noticed(episode, broken):
    assert [broken in promise for promise in broken_promises(episode)] == ([True] if broken else [])


def test_every_fault_meets_both_writes_and_both_clients():
    episodes = every_episode(seed=1)
    assert len({episode.name for episode in episodes}) == len(episodes) == 19 * 6 * 6
    for fault in set(Fault) - {Fault.HALF_A_BATCH}:
        assert len({(it.batch, it.names_run) for it in episodes if it.fault is fault}) == 4


@pytest.mark.external
@pytest.mark.timeout(600)
def test_a_real_gateway_keeps_its_promises_under_each_policy(benchmark):
    bare, drafted, suggested, written = benchmark("faults", "--brief")
    assert drafted["Duplicated"] < bare["Duplicated"]
    assert drafted["Exactly once"] < suggested["Exactly once"] < written["Exactly once"]
