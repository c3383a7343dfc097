"""Keeps what comparing reads saw of each write, as payloads, so that it is encrypted and pruned with the write."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from sqlalchemy import bindparam, select

from gateway.config.config import Config
from gateway.core.operation import Operation, State
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import SERVER, payloads
from gateway.db.tables.operations import operations as operations_table
from gateway.features.probes.comparison_rules import ObservedChange, Sign, Summary, summarize
from gateway.features.probes.rules import Baseline
from gateway.features.probes.settings import Comparison
from gateway.ledger import operations
from gateway.ledger.operations import Payload
from gateway.protocol.jsonvalue import Json, JsonObject, as_object

MOST_SUCCESSES = 100
"""How many of a tool's latest successes count as its earlier ones."""

_OBSERVED = (payloads.c.operation == operations_table.c.id) & (payloads.c.kind == Payload.OBSERVED.value)
_LATEST_SUCCESSES = Statement(
    select(*operations.COLUMNS, payloads.c.sealed_by, payloads.c.data)
    .select_from(operations_table.outerjoin(payloads, _OBSERVED))
    .where(operations_table.c.tool == bindparam("tool"), operations_table.c.state == State.SUCCEEDED.value)
    .where(bindparam("server") == SERVER)
    .order_by(operations_table.c.id.desc())
    .limit(MOST_SUCCESSES)
)


def baselines_of(tx: Transaction, operation: Operation) -> dict[str, Baseline]:
    """By the name of each read."""
    stored = operations.get_payload(tx, operation, Payload.BASELINES) or {}
    return {name: Baseline(**baseline) for name, baseline in stored.items()}


def put_baselines(tx: Transaction, operation: Operation, baselines: dict[str, Baseline]) -> None:
    operations.put_json_payload(tx, operation, Payload.BASELINES, {name: vars(it) for name, it in baselines.items()})


def observed_of(tx: Transaction, operation: Operation) -> dict[str, ObservedChange]:
    """By the name of each read. Only a success that its server answered has any."""
    stored = operations.get_payload(tx, operation, Payload.OBSERVED) or {}
    return {name: ObservedChange(**observed) for name, observed in stored.items()}


@dataclass(frozen=True, slots=True)
class Reading:
    """What one read found after a write."""

    name: str
    state: Json
    changed: bool
    observed: ObservedChange | None = None


def record(tx: Transaction, probed: Operation, reading: Reading) -> None:
    """What has been concluded of a success stands, since a later read would show later writes too."""
    if (locked := operations.reread(tx, probed)).revision != probed.revision:
        return
    baselines, observed = baselines_of(tx, locked), observed_of(tx, locked)
    earlier = observed.get(reading.name, ObservedChange())
    if reading.name not in baselines or earlier.status != Sign.PENDING:
        return
    if reading.changed:
        baselines[reading.name] = replace(baselines[reading.name], changed=True, after=reading.state)
        put_baselines(tx, locked, baselines)
    if new := reading.observed:
        observed[reading.name] = replace(new, hidden_for=earlier.hidden_for) if new.hidden_for is None else new
        operations.put_json_payload(tx, locked, Payload.OBSERVED, {name: asdict(it) for name, it in observed.items()})


def _successes(
    tx: Transaction, server: str, tool: str, probe: Comparison
) -> Iterator[tuple[Operation, ObservedChange]]:
    name = probe.name
    for row in tx.rows(_LATEST_SUCCESSES, server=server, tool=tool):
        operation = operations.from_row(row)
        stored = operations.decode_payload(tx.keys, operation, Payload.OBSERVED, row[-2], row[-1], tx) or {}
        if name in stored:
            yield operation, ObservedChange(**stored[name]).ignoring(probe.ignore)


def earlier_successes(tx: Transaction, server: str, tool: str, probe: Comparison) -> list[ObservedChange]:
    """Newest first."""
    return [observed for _, observed in _successes(tx, server, tool, probe)]


def summaries(tx: Transaction, config: Config, upstream: str, tool: str) -> list[Summary]:
    """What each read that the tool's rule compares has shown."""
    server, sensitive = config.upstreams[upstream], config.sensitive_in(upstream, tool)
    probes = {it.name: it for rule in server.policy.rule_for(tool).variants for it in rule.comparisons}
    return [summarize(it, earlier_successes(tx, server.id, tool, it), sensitive) for it in probes.values()]


@dataclass(frozen=True, slots=True)
class Sample:
    """One success with its states. Nothing in it is masked."""

    arguments: JsonObject
    before: Json
    after: Json
    observed: ObservedChange
    result: Json
    """The write's structured content."""


def samples(tx: Transaction, server: str, tool: str, probe: Comparison) -> list[Sample]:
    """Newest first."""
    found = []
    for operation, observed in _successes(tx, server, tool, probe):
        arguments = operations.get_payload(tx, operation, Payload.ARGUMENTS)
        if arguments is not None and (it := baselines_of(tx, operation).get(probe.name)):
            answer = as_object(as_object(operations.get_payload(tx, operation, Payload.RESULT)).get("result"))
            after = it.after if it.changed else it.state
            found.append(Sample(arguments, it.state, after, observed, answer.get("structuredContent")))
    return found
