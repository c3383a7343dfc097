"""The episodes: every fault, in each form, against every kind of server and every agent."""

import itertools
import random
from dataclasses import dataclass
from enum import StrEnum, auto

LAG_SECONDS = 1.0
"""How long a lagging read takes to show a commit."""
LATE_SECONDS = 1.0
"""How long after its failed answer a late commit lands."""


class Fault(StrEnum):
    NONE = auto()
    TIMEOUT_BEFORE_COMMIT = auto()
    TIMEOUT_AFTER_COMMIT = auto()
    ERROR_500_BEFORE_COMMIT = auto()
    ERROR_500_AFTER_COMMIT = auto()
    LATE_COMMIT = auto()
    COMMIT_AFTER_THE_TASK = auto()
    """It lands once the agent has ended, so no `absent_after` is long enough."""
    ERROR_503 = auto()
    ERROR_429 = auto()
    HALF_A_BATCH = auto()


class Form(StrEnum):
    TOOL_ERROR = auto()
    CUT = auto()
    """The connection is closed with no MCP answer, after a bare HTTP status if the fault has one."""


class ReadBack(StrEnum):
    CONSISTENT = auto()
    LAGGING = auto()
    MISSING = auto()


class Habit(StrEnum):
    """What an agent does when a call fails."""

    BLIND_RETRY = auto()
    FRESH_KEY = auto()
    READ_BACK_FIRST = auto()
    REWORDING = auto()
    TASK_AGAIN = auto()
    TASK_TWICE = auto()
    """The task is delivered a second time, even after a success."""


@dataclass(frozen=True)
class Server:
    honours_keys: bool
    """Every server takes an `idempotency_key`, and some ignore it."""
    read_back: ReadBack

    @property
    def name(self) -> str:
        return f"keys_{'honoured' if self.honours_keys else 'ignored'}-read_{self.read_back}"


SERVERS = [Server(keys, read_back) for keys in (True, False) for read_back in ReadBack]


@dataclass(frozen=True)
class Episode:
    """One task of three writes for a customer of its own. The fault strikes the second write."""

    customer: str
    server: Server
    habit: Habit = Habit.BLIND_RETRY
    fault: Fault = Fault.NONE
    form: Form = Form.TOOL_ERROR
    batch: bool = False
    """The second write adds items to an order. Otherwise all three are charges."""
    names_run: bool = False
    """The client names its run, on the sessionless revision. Otherwise it names nothing, and has an MCP session."""
    writes: int = 3

    @property
    def name(self) -> str:
        return f"{self.fault}/{self.form}/{self.server.name}/{self.habit}"

    @property
    def shows_within(self) -> float:
        """Seconds from the failed answer until the read-back shows whatever the write did."""
        if self.server.read_back is ReadBack.MISSING or self.fault is Fault.COMMIT_AFTER_THE_TASK:
            return float("inf")
        lagging, late = self.server.read_back is ReadBack.LAGGING, self.fault is Fault.LATE_COMMIT
        return LAG_SECONDS * lagging + LATE_SECONDS * late


def every_episode(seed: int) -> list[Episode]:
    """The seed chooses each episode's second write and client. Crossing these too would take four times as long."""
    chance = random.Random(seed)
    faults = [(fault, form) for fault in Fault for form in Form if (fault, form) != (Fault.NONE, Form.CUT)]
    return [
        Episode(
            f"cus_{number}",
            server,
            habit,
            fault,
            form,
            batch=chance.random() < 0.5 or fault is Fault.HALF_A_BATCH,
            names_run=chance.random() < 0.5,
        )
        for number, ((fault, form), server, habit) in enumerate(itertools.product(faults, SERVERS, Habit))
    ]


def clean_pass() -> list[Episode]:
    """One success of each write on each server, for `policy suggest` to learn from."""
    return [
        Episode(f"cus_clean_{number}", server, batch=True, names_run=True, writes=2)
        for number, server in enumerate(SERVERS)
    ]
