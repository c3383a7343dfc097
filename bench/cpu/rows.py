"""What is measured: each row is a kind of call through one set-up at some number of connections. Some have targets."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum

from bench.cpu.scenarios import READ, REPLAY, WRITE, Scenario

ONE, FEW, MANY = 1, 32, 256


class Setup(StrEnum):
    HTTP = "Onceward, HTTP"
    STDIO = "Onceward, stdio"
    CONNECT = "Onceward, connect"
    POSTGRES = "Onceward, PostgreSQL"
    DISTANT = "Onceward, PostgreSQL 1 ms away"
    COLLECTOR = "Onceward, collector"
    PROBE = "Onceward, probe"
    BUDGET = "Onceward, budget"
    LARGE = "Onceward, large"
    SUPERGATEWAY = "supergateway"
    FASTMCP_TUNED = "FastMCP, tuned"
    FASTMCP = "FastMCP, as it comes"
    NGINX = "nginx, bytes only"
    DIRECT = "No proxy"


PEERS = (Setup.SUPERGATEWAY, Setup.FASTMCP_TUNED, Setup.FASTMCP)
"""The other proxies that speak MCP."""
OTHERS = (*PEERS, Setup.NGINX)
_NEED_PROGRAMS = (*OTHERS, Setup.POSTGRES, Setup.DISTANT)


@dataclass(frozen=True)
class Row:
    setup: Setup
    scenario: Scenario
    connections: int

    def __str__(self) -> str:
        return f"{self.setup}: {self.scenario.name} at {self.connections}"

    @property
    def baseline(self) -> "Row":
        """The row whose latency is taken off this one's."""
        return Row(Setup.DIRECT, self.scenario.on_the_wire, self.connections)


@dataclass(frozen=True)
class Goal:
    """Bounds on a row's figures, as multiples of its peer's."""

    row: Row
    peer_setup: Setup
    most_cpu: float
    least_rate: float | None = None

    @property
    def peer(self) -> Row:
        """A peer does the same for a write as for a read, so it is given only reads."""
        return Row(self.peer_setup, _in_session(READ) if self.row.scenario.legacy else READ, self.row.connections)


def _in_session(scenario: Scenario) -> Scenario:
    """supergateway starts a server for each call that is in no session, so it and its rivals are called in one."""
    return replace(scenario, name=f"{scenario.name}, in a session", legacy=True)


def _unnamed(scenario: Scenario) -> Scenario:
    return replace(scenario, name=f"{scenario.name}, unnamed run", named=False)


GOALS = (
    Goal(Row(Setup.STDIO, _in_session(READ), FEW), Setup.SUPERGATEWAY, 0.4),
    Goal(Row(Setup.STDIO, _in_session(_unnamed(READ)), FEW), Setup.SUPERGATEWAY, 0.4),
    Goal(Row(Setup.STDIO, _in_session(WRITE), FEW), Setup.SUPERGATEWAY, 1.0),
    Goal(Row(Setup.STDIO, _in_session(READ), ONE), Setup.SUPERGATEWAY, 0.6),
    Goal(Row(Setup.STDIO, _in_session(WRITE), ONE), Setup.SUPERGATEWAY, 2.5),
    Goal(Row(Setup.HTTP, READ, FEW), Setup.FASTMCP_TUNED, 0.125),
    Goal(Row(Setup.HTTP, WRITE, FEW), Setup.FASTMCP_TUNED, 0.25),
    Goal(Row(Setup.HTTP, WRITE, ONE), Setup.FASTMCP_TUNED, 0.5),
    Goal(Row(Setup.POSTGRES, WRITE, FEW), Setup.FASTMCP_TUNED, 0.33, least_rate=2),
)

_WITHOUT_GOALS = (
    *(Row(Setup.HTTP, READ, connections) for connections in (ONE, MANY)),
    Row(Setup.HTTP, WRITE, MANY),
    *(Row(Setup.HTTP, it, FEW) for it in (_unnamed(READ), _unnamed(WRITE), REPLAY)),
    Row(Setup.HTTP, replace(READ, name="read, SSE answer", stream=True), FEW),
    Row(Setup.HTTP, _in_session(replace(WRITE, name="durable write, SSE answer", stream=True)), FEW),
    *(Row(Setup.STDIO, it, FEW) for it in (READ, _unnamed(READ), WRITE)),
    *(Row(Setup.CONNECT, _in_session(_unnamed(it)), count) for it in (READ, WRITE) for count in (ONE, FEW)),
    Row(Setup.POSTGRES, READ, FEW),
    Row(Setup.POSTGRES, WRITE, ONE),
    *(Row(setup, WRITE, connections) for setup in (Setup.DISTANT, Setup.PROBE) for connections in (ONE, FEW)),
    *(Row(Setup.COLLECTOR, it, FEW) for it in (READ, WRITE)),
    Row(Setup.BUDGET, READ, FEW),
    # In a process of its own, so that the memory which it takes shows in no other row.
    Row(Setup.LARGE, replace(READ, name="read, 1 MiB result", result_size=1 << 20), FEW),
    Row(Setup.FASTMCP, READ, FEW),
    Row(Setup.NGINX, READ, FEW),
)


def pick(only: re.Pattern[str] | None = None, *, brief: bool = False, alone: bool = False) -> list[Row]:
    """The rows, in the order in which they are measured. A row with a target brings its peer's row."""
    peers = {goal.row: goal.peer for goal in GOALS}
    rows = [it for pair in peers.items() for it in pair] + ([] if brief else list(_WITHOUT_GOALS))
    wanted = {row for row in rows if not only or only.search(str(row))}
    wanted |= {peers[row] for row in wanted & peers.keys()}
    rows = [row for row in rows if row in wanted and not (alone and row.setup in _NEED_PROGRAMS)]
    return list(dict.fromkeys([*rows, *(row.baseline for row in rows)]))
