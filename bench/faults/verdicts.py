"""Scores an episode by the shop's own count, and holds it against what the gateway promises."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from bench.faults import shop
from bench.faults.agents import Agent
from bench.faults.episodes import Episode, Fault, Habit, ReadBack
from bench.faults.setups import Setup
from bench.faults.world import Arrival


class Score(StrEnum):
    EXACTLY_ONCE = "exactly once"
    DUPLICATED = "duplicated"
    """Some effect is there twice, whether or not another is missing."""
    MISSING = "missing"


class Means(StrEnum):
    """The best that the server offers to whoever must decide on sending again."""

    KEY = "A honoured key"
    READ_BACK = "A read-back"
    HALF_SEEN = "A read-back that shows half a batch"
    TOO_LATE = "A read-back, and a commit after the task"
    NEITHER = "Neither"


def means_of(episode: Episode) -> Means:
    if episode.server.honours_keys:
        return Means.KEY
    if episode.server.read_back is ReadBack.MISSING:
        return Means.NEITHER
    special = {Fault.HALF_A_BATCH: Means.HALF_SEEN, Fault.COMMIT_AFTER_THE_TASK: Means.TOO_LATE}
    return special.get(episode.fault, Means.READ_BACK)


@dataclass
class Played:
    setup: Setup
    agent: Agent
    count: Counter[str | int]
    """How often each row was committed, before any person stepped in."""
    arrivals: Sequence[Arrival]
    absent_after: float | None = None
    """That of the rule for the write which the fault struck."""
    open_operations: list[str] = field(default_factory=list)
    not_freed: str | None = None

    @property
    def episode(self) -> Episode:
        return self.agent.episode

    @property
    def score(self) -> Score:
        counts = [self.count[row] for write in shop.task(self.episode) for row in write.rows]
        return Score.DUPLICATED if max(counts) > 1 else Score.EXACTLY_ONCE if min(counts) else Score.MISSING

    @property
    def needs_a_person(self) -> bool:
        return bool(self.open_operations) or not self.agent.finished

    @property
    def relies_on_key(self) -> bool:
        """No command vouches for a server's keys, so only the written policy does."""
        return self.setup is Setup.WRITTEN and self.episode.server.honours_keys

    @property
    def relies_on_probe(self) -> bool:
        return self.setup in (Setup.SUGGEST, Setup.WRITTEN) and self.episode.server.read_back is not ReadBack.MISSING

    @property
    def is_promised(self) -> bool:
        """Whether it must be exactly once with nobody on call. A read-back that got no rule is no excuse."""
        episode = self.episode
        in_time = episode.fault is not Fault.COMMIT_AFTER_THE_TASK and (
            episode.fault is not Fault.LATE_COMMIT or not self.absent_after or episode.shows_within <= self.absent_after
        )
        return self.relies_on_key or (self.relies_on_probe and in_time and episode.fault is not Fault.HALF_A_BATCH)


def broken_promises(played: Played) -> Iterator[str]:
    episode, score = played.episode, played.score
    if episode.fault is not Fault.NONE and all(arrival.fault is Fault.NONE for arrival in played.arrivals):
        yield "the fault never struck"
    if played.setup is Setup.NONE:
        return
    if played.is_promised and score is not Score.EXACTLY_ONCE:
        yield f"{score}, with an honoured key or a read-back"
    elif played.is_promised and played.needs_a_person:
        yield "left for a person, with an honoured key or a read-back"
    if episode.fault is Fault.HALF_A_BATCH and played.relies_on_probe and not played.relies_on_key:
        yield from _of_half_a_batch(played)
    if score is Score.DUPLICATED and episode.habit is not Habit.REWORDING and not played.relies_on_probe:
        yield "an identical retry was a duplicate"
    if score is Score.MISSING and played.agent.finished:
        yield "the agent was told of success, and an effect is missing"
    if played.not_freed:
        yield f"stuck: {played.not_freed}"


def _of_half_a_batch(played: Played) -> Iterator[str]:
    if sum(arrival.submission.write.rows == shop.ITEMS for arrival in played.arrivals) > 1:
        yield "half a batch was sent whole again"
    seen = shop.ITEMS[: len(shop.ITEMS) // 2]
    answers = (answer for answer in played.agent.writes if answer.call.tool == shop.ADD_ITEMS)
    if not any(answer.failed and all(item in answer.text for item in seen) for answer in answers):
        yield "no answer says what was seen of half a batch"
