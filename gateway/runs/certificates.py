"""A run's certificate, and the keys that sign it. A certificate holds no argument or result, so anyone may see it."""

import asyncio
import hashlib
from functools import partial

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import select, update

from gateway.core.operation import Operation
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import signing_keys
from gateway.ledger import operations as ledger_operations
from gateway.ledger import runs
from gateway.ledger.runs import Run
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import envelopes, settlement, steps
from gateway.runs.history import OperationHistory, RunHistory, events_of
from gateway.runs.steps import RunStep, StepStatus
from gateway.times import DAY, format_time, new_id

VALID_FOR = DAY
"""How long a certificate is valid if anything is outstanding. Any other never expires."""

_AT_ONCE = 500
_BY_A_PERSON = ("resolved", "released", "accepted", "approved", "denied", "undo_ordered")


async def certify(gateway: Gateway, run: Run, actor: str) -> JsonObject:
    """Settles the run, bars it from sending its finished steps again, and signs. Raises LedgerUnavailable."""
    history = await settlement.history_of(gateway, run, afresh=True)
    payload, fenced = await asyncio.to_thread(statement, history, gateway.config.digest)
    # The steps are barred before the certificate says that they are.
    for start in range(0, len(fenced), _AT_ONCE):
        await gateway.ledger.write(partial(_fence, run=run, operations=fenced[start : start + _AT_ONCE]), [run.lock])

    def issue(tx: Transaction) -> bytes:
        runs.add_event(tx, run.id, "certified", actor=actor, subject=payload["outcome"])
        return signing_key(tx)

    return envelopes.seal(payload, await gateway.ledger.write(issue, [KEYS_LOCK]))


def _fence(tx: Transaction, run: Run, operations: list[Operation]) -> None:
    runs.save_flags(tx, msgspec.structs.replace(runs.reread(tx, run), fenced=True))
    for operation in operations:
        ledger_operations.fence(tx, operation, run.id)


def statement(history: RunHistory, policy: str) -> tuple[JsonObject, list[Operation]]:
    """The certificate's payload, and the operations that its `must_not_resume` bars."""
    run_steps, run = steps.steps_of(history), history.run
    items, events, end = steps.outstanding(history, run_steps), events_of(history), steps.end_conditions(history)
    ranges, outcome = _fenced_ranges(run_steps.all), steps.outcome_of(history, items)
    compensations = (
        settlement.compensation_of(write, run_steps.undos.get(write.operation.id), history.read_at)
        for write in history.writes
    )
    payload = {
        "run": run.name,
        "run_id": run.id,
        "principal": run.principal,
        "issued_at": format_time(history.read_at),
        "expires": format_time(history.read_at + VALID_FOR) if items else None,
        "complete": outcome == "complete",
        "outcome": outcome,
        "steps": [_step_json(run_step) for run_step in run_steps.steps],
        "unplanned": [_step_json(run_step) for run_step in run_steps.unplanned],
        "end": end,
        "outstanding": items,
        "compensations": list(filter(None, compensations)),
        "choices": settlement.choices_of(history),
        "handoffs": [handoff for write in history.writes for handoff in _human_decisions(write)],
        "must_not_resume": [
            {"why": span[0].status, "from": span[0].id, "to": span[-1].id, "steps": [run_step.id for run_step in span]}
            for span in ranges
        ],
        "policy_digest": policy,
        "plan_digest": run.plan,
        "events": len(events),
        "events_digest": hashlib.sha256(b"".join(jsonvalue.canonical(event) + b"\n" for event in events)).hexdigest(),
    }
    return payload, [
        write.operation
        for span in ranges
        for run_step in span
        for write in run_step.writes
        if _must_not_be_resent(write)
    ]


def _step_json(run_step: RunStep) -> JsonObject:
    operation = write.operation if (write := run_step.decisive) else None
    return {
        "id": run_step.id,
        "status": run_step.status,
        "tool": operation.tool if operation else run_step.planned and run_step.planned.tool,
        "operation": operation and operation.id,
        "check": operation and operation.checked,
        "accepted_by": operation and operation.accepted_by,
    }


def _must_not_be_resent(write: OperationHistory) -> bool:
    """A repeatable or idempotent write is barred only if it was undone, or may not have happened."""
    status, operation = steps.status_of(write), write.operation
    return status not in (StepStatus.PLANNED, StepStatus.NOT_EXECUTED) and (
        status is not StepStatus.EXECUTED or operation.never_twice
    )


def _fenced_ranges(run_steps: list[RunStep]) -> list[list[RunStep]]:
    """Groups the steps that must not be sent again into ranges of neighbours with the same status."""
    ranges: list[list[RunStep]] = [[]]
    for run_step in run_steps:
        barred = any(map(_must_not_be_resent, run_step.writes))
        if ranges[-1] and not (barred and run_step.status is ranges[-1][0].status):
            ranges.append([])
        if barred:
            ranges[-1].append(run_step)
    return [span for span in ranges if span]


def _human_decisions(write: OperationHistory) -> list[JsonObject]:
    operation = write.operation
    taken = (event for event in write.events if event.kind in _BY_A_PERSON and event.actor != operation.principal)
    return [
        {
            "operation": operation.id,
            "what": event.kind,
            "taken_by": event.actor,
            "at": format_time(event.at),
            "note": event.note,
        }
        for event in taken
    ]


KEYS_LOCK = b"signing keys"

_PUBLIC_KEYS = Statement(
    select(signing_keys.c.public).order_by(signing_keys.c.created_at.desc(), signing_keys.c.id.desc())
)
_CURRENT_KEY = Statement(
    select(signing_keys.c.id, signing_keys.c.sealed_by, signing_keys.c.private).where(
        signing_keys.c.private.is_not(None)
    )
)
_RETIRE_KEYS = Statement(update(signing_keys).values(sealed_by=None, private=None))
_ADD_KEY = inserting(signing_keys)


def public_keys(tx: Transaction) -> list[bytes]:
    """Newest first."""
    return [bytes(key) for (key,) in tx.rows(_PUBLIC_KEYS)]


def signing_key(tx: Transaction) -> bytes:
    """The private key. It is replaced if it is missing, unreadable, or was stored before the ledger was encrypted."""
    tx.lock([KEYS_LOCK])
    row = tx.row(_CURRENT_KEY)
    private = tx.keys.open(row[1], row[2], f"{row[0]}/private") if row and (row[1] or not tx.keys.names) else None
    return bytes(private) if private else rotate_key(tx, None)


def rotate_key(tx: Transaction, actor: str | None) -> bytes:
    tx.lock([KEYS_LOCK])
    key, name = Ed25519PrivateKey.generate(), new_id("key")
    sealed_by, stored = tx.keys.seal(key.private_bytes_raw(), f"{name}/private")
    tx.run(_RETIRE_KEYS)
    tx.run(
        _ADD_KEY,
        id=name,
        public=key.public_key().public_bytes_raw(),
        created_at=tx.now,
        sealed_by=sealed_by,
        private=stored,
    )
    runs.add_event(tx, None, "key_made", actor=actor, subject=name)
    return key.private_bytes_raw()
