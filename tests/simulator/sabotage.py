"""Safety rules of the real code, each broken on purpose, to show that the simulator would notice."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

from msgspec.structs import replace
from sqlalchemy import delete, select

from gateway.background import retention
from gateway.core import decide, identity, outcome
from gateway.core.decide import Cell
from gateway.core.operation import MOVES, Operation, State
from gateway.core.outcome import Ending, Outcome
from gateway.db.sql import Statement
from gateway.db.tables.operations import identities, operations
from gateway.features.approvals import checks as approval_checks
from gateway.features.budgets import store as budget_store
from gateway.features.probes import actions as probe_actions
from gateway.features.probes import rival_store
from gateway.features.probes import store as probe_store
from gateway.features.probes.rival_rules import Overlap
from gateway.features.probes.rules import ProbeAnswer, ProbeResult
from gateway.features.repeats import rules as repeat_rules
from gateway.ledger import forwarded_keys, matching, outcomes, replicas, schedule
from gateway.ledger import operations as ledger_operations
from gateway.ledger.replicas import Replica
from gateway.pipeline import send
from gateway.pipeline.send import RecordedResult
from gateway.times import new_id
from tests.simulator import oracle
from tests.simulator.tools import KEY

_PRUNED = select(operations.c.id).where(operations.c.pruned)
_FORGET_PRUNED = Statement(delete(identities).where(identities.c.operation.in_(_PRUNED)))


@dataclass(frozen=True)
class Sabotage:
    breaks: str
    patch: Callable


def _setting(owner, name, value):
    return lambda: mock.patch.object(owner, name, value)


def _wrapping(owner, name, wrapper):
    def patch():
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **options: wrapper(real, *args, **options))

    return patch


def _row(state, cell):
    return lambda: mock.patch.dict(decide.TABLE, {state: (cell,) * 4})


def _finish_unfenced(finish, tx, sent, outcome, *more, **options):
    current = ledger_operations.reread(tx, sent)
    state = outcome.state_of(current)
    if current.owner is None and state is not current.state:
        with mock.patch.dict(MOVES, {current.state: set(State)}):
            return ledger_operations.move(tx, current, state, state.value, owner=sent.owner)
    return finish(tx, sent, outcome, *more, **options)


def _without_open_operations(look_up, *args):
    return replace(look_up(*args), open=())


def _error_is_no_effect(judge, answer):
    outcome = judge(answer)
    return replace(outcome, ending=Ending.NO_EFFECT) if outcome.ending is Ending.ERRORED else outcome


def _any_content_fits(by_table, call, found, known):
    ours = next((own for own in call.exclusive_identities if own.digest == found.identity.digest), found.identity)
    return by_table(call, replace(found, identity=replace(found.identity, fingerprint=ours.fingerprint)), known)


async def _answer_first(land, self, arrival):
    unsaved = replace(self._operation, state=arrival.outcome.state_of(self._operation))
    self.feed.finish(RecordedResult(unsaved, arrival))
    await land(self, arrival)


def _prune_identities(prune, tx, retention):
    pruned = prune(tx, retention)
    tx.run(_FORGET_PRUNED)
    return pruned


def _absent_at_once(conclude, operation, finding, now):
    return conclude(operation, dataclasses.replace(finding, lag=0), now)


def _dated_by_its_answer(conclude, operation, finding, now):
    return conclude(operation, dataclasses.replace(finding, began_at=now), now)


def _failure_is_absence(look, verify, variables, reading, **options):
    return ProbeResult(ProbeAnswer.ABSENT) if reading.failure else look(verify, variables, reading, **options)


async def _fresh_key_on_resend(with_own_arguments, self):
    request = await with_own_arguments(self)
    if self._operation.forwarded and self._operation.fallback is State.UNKNOWN:
        return request.with_params({"arguments": self._call.intent.arguments | {KEY: new_id("op")}})
    return request


def _timeless(may_resend, call, operation, now):
    return may_resend(call, operation, operation.first_sent_at)


def _anyones_seal(seal, secret, principal, upstream):
    return seal(secret, "", upstream)


def _in_state(state):
    return property(lambda operation: operation.state is state)


def _nothing(*args, **options):
    return None


SABOTAGE = {
    "unknown-is-sent-again": Sabotage(oracle.NEVER_TWICE, _row(State.UNKNOWN, Cell.SEND)),
    "unknown-holds-nothing-back": Sabotage(
        oracle.NEVER_TWICE, _setting(ledger_operations, "hold_for_unknown", _nothing)
    ),
    "released-key-is-sent-again": Sabotage(oracle.NEVER_TWICE, _row(State.RELEASED, Cell.SEND)),
    "missed-is-not-collected": Sabotage(oracle.NEVER_TWICE, _wrapping(matching, "look_up", _without_open_operations)),
    "pruning-leaves-no-tombstone": Sabotage(oracle.NEVER_TWICE, _wrapping(retention, "prune", _prune_identities)),
    "recovery-says-not-applied": Sabotage(oracle.LEDGER_TRUE, _setting(replicas, "_LOST", Outcome(Ending.NO_EFFECT))),
    "error-means-not-applied": Sabotage(oracle.LEDGER_TRUE, _wrapping(outcome, "judge_final", _error_is_no_effect)),
    "stale-owner-overwrites": Sabotage(oracle.OUTCOMES_STAND, _wrapping(outcomes, "finish", _finish_unfenced)),
    "lease-is-not-checked": Sabotage(oracle.WRITTEN_FIRST, _setting(Replica, "holds", lambda self, term: True)),
    "answer-before-commit": Sabotage(oracle.WRITTEN_FIRST, _wrapping(send._Sender, "_record_outcome", _answer_first)),
    "key-ignores-content": Sabotage(oracle.NEVER_ZERO, _wrapping(decide, "by_table", _any_content_fits)),
    "budget-is-not-checked": Sabotage(oracle.BUDGETS_EXACT, _setting(budget_store, "shortfall", _nothing)),
    "doubtful-claim-is-kept": Sabotage(oracle.EVERYTHING_ENDS, _setting(outcomes, "withdraw", _nothing)),
    "waiter-never-leaves": Sabotage(oracle.EVERYTHING_ENDS, _setting(outcomes, "remove_waiter", _nothing)),
    "absent-is-trusted-at-once": Sabotage(oracle.LEDGER_TRUE, _wrapping(probe_store, "conclude", _absent_at_once)),
    "stale-probe-is-trusted": Sabotage(oracle.LEDGER_TRUE, _wrapping(probe_store, "conclude", _dated_by_its_answer)),
    "failed-probe-means-absent": Sabotage(
        oracle.LEDGER_TRUE, _wrapping(probe_actions, "judge_verify", _failure_is_absence)
    ),
    "nothing-is-reconciled": Sabotage(oracle.EVERYTHING_ENDS, _setting(schedule, "take_operation", _nothing)),
    "resend-has-a-fresh-key": Sabotage(
        oracle.NEVER_TWICE, _wrapping(send._Sender, "_with_own_arguments", _fresh_key_on_resend)
    ),
    "resend-ignores-within": Sabotage(oracle.NEVER_TWICE, _wrapping(decide, "may_resend", _timeless)),
    "error-is-sent-again": Sabotage(oracle.NEVER_TWICE, _row(State.ERRORED, Cell.SEND)),
    "error-holds-nothing-back": Sabotage(oracle.NEVER_TWICE, _setting(Operation, "in_doubt", _in_state(State.UNKNOWN))),
    "key-changes-after-absent": Sabotage(oracle.NEVER_TWICE, _setting(forwarded_keys, "inherited", _nothing)),
    "any-error-can-be-confirmed": Sabotage(
        oracle.NEVER_TWICE, _setting(Operation, "was_turned_away", _in_state(State.ERRORED))
    ),
    "token-works-twice": Sabotage(oracle.NEVER_TWICE, _setting(identity, "by_token", _nothing)),
    "token-works-for-anyone": Sabotage(oracle.NEVER_TWICE, _wrapping(repeat_rules, "Seal", _anyones_seal)),
    "compare-ignores-other-writes": Sabotage(
        oracle.LEDGER_TRUE, _setting(rival_store, "during", lambda *args, **options: Overlap.ELSEWHERE)
    ),
    "compare-ignores-a-lagging-write": Sabotage(
        oracle.LEDGER_TRUE, _setting(rival_store, "not_yet_shown", lambda *args, **options: [])
    ),
    "approval-is-not-awaited": Sabotage(oracle.APPROVED_FIRST, _setting(approval_checks, "need_of", _nothing)),
}
