"""Reads a write's target before the write and after it, for `verify` with `compare` and for `learn`."""

import asyncio
import contextlib
from dataclasses import dataclass, replace

from gateway.config.conditions import CannotEvaluate
from gateway.config.rules import Rule
from gateway.core.identity import Intent
from gateway.core.operation import Operation, State
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.features.probes import observation_store, rival_store
from gateway.features.probes.comparison_rules import (
    UNSTABLE,
    ObservedChange,
    Sign,
    StateDifference,
    cannot_tell,
    judge_doubt,
    judge_success,
    shows_at_once,
)
from gateway.features.probes.observation_store import Reading
from gateway.features.probes.read_actions import ask
from gateway.features.probes.rival_rules import Overlap, ReadTarget
from gateway.features.probes.rules import DOUBTS, Baseline, Finding, ProbeAnswer, ProbeReading, ProbeResult
from gateway.features.probes.settings import Comparison, Verify
from gateway.features.probes.state_rules import changes_between, error_in, is_comparable, says_not_found, unwrapped
from gateway.ledger.details import OperationDetails
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.times import SECOND
from gateway.upstreams.sessions import UpstreamSession

LONGEST_HOLD = 20 * SECOND
"""How long a call may wait for a probe, where its rule has no `answer_within`."""
LEARNING_SECONDS = 1
"""How long a write, or its answer, waits for a read that only gathers evidence."""
LONGEST_LAG = 30 * SECOND
"""How long a change is looked for, where no `absent_after` says."""

_SHORT_WAIT = 3 * SECOND
_POLL_SECONDS = 0.1
_CLOCK_TICK_SECONDS = 1.1


async def read_state(
    gateway: Gateway, intent: Intent, probe: Comparison, session: UpstreamSession | None
) -> ProbeReading:
    """A record that is not found is a state too, which is None."""
    reading = await ask(gateway, intent, probe, intent.variables, session)
    if reading.failure:
        return ProbeReading(process=reading.process) if reading.not_found else reading
    if reading.blocks is not None:
        # The Python SDK gives a list with no declared type as one text block for each record.
        rows = [unwrapped(as_object(block).get("text")) for block in reading.blocks]
        reading = replace(reading, state=rows) if all(isinstance(row, dict) for row in rows) else reading
    if not is_comparable(reading.state):
        return ProbeReading(failure=f"{probe.tool} gave too much to compare")
    if error := error_in(reading.state):
        failure = None if says_not_found(error) else f"{probe.tool} answered with an error"
        return replace(reading, state=None, failure=failure)
    return replace(reading, state=unwrapped(reading.state))


def _lag(probe: Comparison) -> int:
    return (probe.absent_after if isinstance(probe, Verify) else None) or LONGEST_LAG


def _target_of(probe: Comparison, intent: Intent) -> JsonObject:
    target = {}
    for name, expression in probe.args:
        if "args" in expression.variables:
            with contextlib.suppress(CannotEvaluate):
                target[name] = target[expression.source.rpartition(".")[2]] = expression.json_value(intent.variables)
    return target


def search_for(gateway: Gateway, intent: Intent, probe: Comparison, baseline: Baseline) -> rival_store.RivalSearch:
    read_on = gateway.config.upstreams.get(probe.upstream or intent.upstream)
    servers = (intent.server_id, read_on.id if read_on else intent.server_id)
    target = ReadTarget(baseline.target, baseline.state)
    return rival_store.RivalSearch(gateway.config, intent.tool, servers, target, baseline.read_at)


async def read_baselines(gateway: Gateway, intent: Intent, rule: Rule, session: UpstreamSession) -> dict[str, Baseline]:
    """A read that fails costs the verdict, and never the write."""
    if intent.shadow or not rule.comparisons:
        return {}
    if rule.verify:
        most = rule.answer_within // 2 if rule.answer_within else LONGEST_HOLD
        return {rule.verify.name: await _settled_baseline(gateway, intent, rule.verify, session, most)}

    async def briefly(probe: Comparison) -> Baseline:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LEARNING_SECONDS):
                return await _baseline(gateway, intent, probe, session)
        return Baseline(failure=f"{probe.tool} did not answer in time")

    baselines = await asyncio.gather(*map(briefly, rule.learn))
    return {probe.name: baseline for probe, baseline in zip(rule.learn, baselines, strict=True)}


async def _baseline(gateway: Gateway, intent: Intent, probe: Comparison, session: UpstreamSession) -> Baseline:
    try:
        now = await gateway.ledger.read_inline(lambda tx: tx.now)
    except LedgerUnavailable:
        return Baseline(failure="the ledger did not answer")
    one, other = await asyncio.gather(*(read_state(gateway, intent, probe, session) for _ in range(2)))
    if one.failure and other.failure:
        return Baseline(now, failure=one.failure)
    one, other = other if one.failure else one, one if other.failure else other
    unstable = {it.field(intent.arguments) for it in changes_between(one.state, other.state, probe.ignore)}
    return Baseline(now, one.state, target=_target_of(probe, intent), unstable=sorted(unstable), process=one.process)


async def _settled_baseline(
    gateway: Gateway, intent: Intent, probe: Verify, session: UpstreamSession, most: int
) -> Baseline:
    """Waits for the target's earlier successes to show, since one that showed later would pass for this write."""
    baseline, lag = await _baseline(gateway, intent, probe, session), _lag(probe)
    search, waited = search_for(gateway, intent, probe, baseline), False

    def worth_waiting(tx: Transaction) -> bool:
        earlier = observation_store.earlier_successes(tx, intent.server_id, intent.tool, probe)
        at = tx.now if waited else baseline.read_at
        unshown = rival_store.not_yet_shown(
            tx, replace(search, read_at=at), lag, read_may_lag=not shows_at_once(earlier)
        )
        if not unshown or any(it.state in DOUBTS or it.landed_late for it in unshown):
            return False
        in_time = max(it.changed_at for it in unshown) + lag <= baseline.read_at + most
        watched = all(observation_store.baselines_of(tx, it) or it.due_at for it in unshown)
        return in_time or (watched and tx.now < baseline.read_at + min(most, _SHORT_WAIT))

    with contextlib.suppress(LedgerUnavailable):
        while not (baseline.failure or gateway.stopping) and await gateway.ledger.read(worth_waiting):
            waited = True
            await asyncio.sleep(_POLL_SECONDS)
    return await _baseline(gateway, intent, probe, session) if waited else baseline


@dataclass(frozen=True, slots=True)
class Compared:
    result: ProbeResult
    seen: JsonObject | None = None
    reading: Reading | None = None
    baseline: Baseline | None = None
    is_first: bool = False
    """No earlier success of the tool has been seen to change anything."""


async def compare(
    gateway: Gateway, stored: OperationDetails, intent: Intent, probe: Comparison, session: UpstreamSession | None
) -> Compared | None:
    """Reads the target once, and holds that against the baseline. None if there is no more to learn of the write."""
    operation, name = stored.operation, probe.name
    baseline, so_far = await gateway.ledger.read_inline(
        lambda tx: (
            observation_store.baselines_of(tx, operation).get(name),
            observation_store.observed_of(tx, operation).get(name, ObservedChange()),
        )
    )
    answered = operation.state is State.SUCCEEDED and operation.owner is not None
    if not (operation.state in DOUBTS or (answered and so_far.status == Sign.PENDING)):
        return None
    age = stored.read_at - stored.overcount - operation.changed_at
    ripe, unclear = age >= _lag(probe), Reading(name, None, False, ObservedChange(Sign.UNCLEAR)) if answered else None
    if baseline is None or baseline.failure:
        why = f", because {baseline.failure}" if baseline else ""
        return Compared(cannot_tell(f"the state was not read before the write{why}"), reading=unclear)
    after = await read_state(gateway, intent, probe, session)
    if after.failure:
        return Compared(cannot_tell(after.failure, final=answered and ripe), reading=unclear if ripe else None)

    difference = StateDifference(probe, intent, baseline, after.state)
    seen = {"state": after.state, "change": difference.as_json()}
    reading = Reading(name, after.state, bool(difference.changes))
    search = replace(search_for(gateway, intent, probe, baseline), own=operation.id)
    # A server that keeps its state in memory starts afresh in another process, which is a change too.
    restarted = bool(difference.changes) and after.process != baseline.process
    if restarted and answered:
        return Compared(cannot_tell(_RESTARTED), reading=unclear)

    def judge_answered(tx: Transaction) -> Compared:
        rivals = rival_store.during(tx, search, for_verdict=False) if difference.changes else Overlap.ELSEWHERE
        if difference.changes and so_far.hidden_for is not None:
            rivals = max(rivals, _earlier_rivals(tx, search, probe, read_may_lag=True))
        if crowded := rivals >= Overlap.RELATED:
            # Where the read lags, quick writes show together. A row with values that no other had is still this one's.
            own, since = difference.narrow_to_own_rows(), baseline.read_at - _lag(probe)
            crowded = not own or rival_store.any_with(tx, replace(search, read_at=since), own)
        observed = replace(judge_success(difference, crowded=crowded, ripe=ripe), ended_at=operation.changed_at)
        if observed.status == Sign.CHANGED:
            observed = replace(observed, within=tx.now - operation.changed_at)
        elif not difference.changes and (so_far.hidden_for is not None or not crowded):
            observed = replace(observed, hidden_for=max(age, 0))
        result = _OF_SUCCESS[Sign.UNCLEAR if crowded else Sign(observed.status)]
        return Compared(replace(result, final=ripe), seen, replace(reading, observed=observed))

    def judge_unanswered(tx: Transaction) -> Compared:
        earlier = _earlier_successes(tx, operation, probe)
        rivals = max(
            rival_store.during(tx, search, for_verdict=True),
            _earlier_rivals(tx, search, probe, read_may_lag=not shows_at_once(earlier)),
        )
        result = judge_doubt(difference, rivals, earlier, ever_changed=baseline.changed, ripe=ripe)
        is_first = all(it.status != Sign.CHANGED for it in earlier)
        if restarted and result.answer is ProbeAnswer.APPLIED and not difference.is_this_writes(earlier):
            result = cannot_tell(_RESTARTED)
        return Compared(result, seen, reading, baseline, is_first)

    return await gateway.ledger.read(judge_answered if answered else judge_unanswered)


_RESTARTED = "the state was read from another process of the server"
# A success may rightly change nothing, so a comparison never contradicts one.
_OF_SUCCESS = {
    Sign.CHANGED: ProbeResult(ProbeAnswer.APPLIED),
    Sign.PENDING: ProbeResult(ProbeAnswer.UNCHANGED),
    Sign.UNCHANGED: ProbeResult(ProbeAnswer.UNCHANGED),
    Sign.UNCLEAR: cannot_tell("another write may have touched the same target"),
}


def _earlier_rivals(
    tx: Transaction, search: rival_store.RivalSearch, probe: Comparison, *, read_may_lag: bool
) -> Overlap:
    unshown = rival_store.not_yet_shown(tx, search, _lag(probe), read_may_lag=read_may_lag)
    return Overlap.ELSEWHERE if unshown == [] else Overlap.SAME


def _earlier_successes(tx: Transaction, doubt: Operation, probe: Comparison) -> list[ObservedChange]:
    """One that stayed hidden for longer than the probe waits counts as one that changed nothing."""
    found = observation_store.earlier_successes(tx, doubt.server, doubt.tool, probe)
    return [
        ObservedChange(Sign.UNCHANGED) if (it.hidden_for or 0) >= _lag(probe) and not it.crowded else it
        for it in found
        if it.status != Sign.PENDING or it.ended_at <= doubt.changed_at
    ]


async def find(
    gateway: Gateway,
    stored: OperationDetails,
    intent: Intent,
    probe: Verify,
    finding: Finding,
    session: UpstreamSession | None,
) -> tuple[Finding, Reading | None]:
    """The finding with a comparing probe's verdict, and the reading to keep."""
    if (compared := await compare(gateway, stored, intent, probe, session)) is None:
        return finding, None
    result, baseline, reading = compared.result, compared.baseline, compared.reading
    if baseline and reading and result.answer is ProbeAnswer.ABSENT:
        result = _absence(probe, stored.variables | {"before": baseline.state, "state": reading.state})
    elif baseline and reading and result.answer is ProbeAnswer.APPLIED:
        # With no success to hold the change against, a field that ticks each second could be all of it.
        await asyncio.sleep(_CLOCK_TICK_SECONDS if compared.is_first else 0)
        again = await read_state(gateway, intent, probe, session)
        moved = again.failure or StateDifference(probe, intent, Baseline(state=reading.state), again.state).changes
        result = cannot_tell(again.failure or UNSTABLE, final=False) if moved else result
    return replace(finding, verify=result, seen=compared.seen, lag=_lag(probe)), reading


def _absence(probe: Verify, variables: JsonObject) -> ProbeResult:
    """What an unchanged state means under this rule."""
    if probe.absent_after is None:
        return ProbeResult(ProbeAnswer.UNCHANGED)
    try:
        if probe.absent and not probe.absent.holds(variables):
            return ProbeResult(ProbeAnswer.NEITHER, f"nothing has changed, but `{probe.absent.source}` is false")
    except CannotEvaluate as error:
        return cannot_tell(str(error), final=False)
    return ProbeResult(ProbeAnswer.ABSENT)
