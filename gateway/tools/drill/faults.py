"""The faults, and which write each trial aims one at."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Fault(StrEnum):
    REPLY_LOST = "reply_lost"
    REQUEST_LOST = "request_lost"
    LATE_ANSWER = "late_answer"
    LATE_CHECK = "late_check"
    CRASH = "crash"
    STOP = "stop"
    CANCEL = "cancel"
    HANDOFF = "handoff"


@dataclass(frozen=True)
class Target:
    """One of the clean run's writes."""

    upstream: str
    tool: str
    nth: int
    """How many writes of this tool had taken effect before it."""
    verified: bool
    last: bool


@dataclass(frozen=True)
class Aim:
    fault: Fault
    target: Target | None
    """None for a stop that is there before the agent starts."""


def schedule(faults: Sequence[Fault], targets: Sequence[Target], rounds: int, seed: int) -> Iterator[Aim]:
    """Aims each fault at every target before any target again. A fault's order does not depend on other faults."""
    orders = {fault: _order(fault, targets, seed) for fault in faults}
    for number in range(rounds):
        for fault, order in orders.items():
            yield Aim(fault, order[number % len(order)])


def _order(fault: Fault, targets: Sequence[Target], seed: int) -> list[Target | None]:
    order: list[Target | None] = list(targets)
    if fault is Fault.LATE_CHECK:
        order = [target for target in targets if target.verified] or order
    elif fault is Fault.STOP:
        # An agent that has nothing left to do would never meet the stop.
        order = [target for target in targets if not target.last] or [None]
    random.Random(f"{seed} {fault}").shuffle(order)
    return order
