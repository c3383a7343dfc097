"""Reads and changes an operation, with its place in runs, its payloads, and its holds on other calls.

Every change of state goes through `move`. A `once` operation holds calls back while it is in doubt or missed.
"""

import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable, Iterator
from enum import StrEnum
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from sqlalchemy import bindparam, delete, exists, select, union_all, update

from gateway.config.config import Topic
from gateway.config.rules import Effect, OnUnknown
from gateway.core.identity import Call, digest
from gateway.core.operation import MOVES, PROBED, Operation, State
from gateway.db.database import LedgerUnavailable
from gateway.db.keyring import Keyring
from gateway.db.sql import Raced, Row, Statement, Transaction, inserting
from gateway.db.tables.operations import SERVER, events, holds, memberships, operations, payloads, waiters
from gateway.db.tables.runs import runs as runs_table
from gateway.ledger import identity_transfer, meters, outbox, runs, schedule
from gateway.protocol import jsonvalue, packing
from gateway.protocol.jsonvalue import JsonDocument, JsonObject
from gateway.protocol.large import LargeObject
from gateway.telemetry import logs
from gateway.times import SECOND

TOOL_PART = 12
WAITING = exists().where(waiters.c.operation == operations.c.id)
COLUMNS = [*(SERVER if name == "server" else operations.c[name] for name in Operation.__struct_fields__[:-1]), WAITING]

# The sender probes at once. After this delay the reconciler does, in case the sender could not.
_RECONCILER_DELAY = SECOND
_NO_EFFECT_LEFT = (State.NOT_APPLIED, State.RELEASED)
_AMENDABLE = ("gate", "checked", "accepted_by", "due_at", "looks", "has_result")
_GET = Statement(select(*COLUMNS).where(operations.c.id == bindparam("id")))
_INSERT = inserting(operations)
_AMEND = Statement(
    update(operations).where(operations.c.id == bindparam("id")).values({name: bindparam(name) for name in _AMENDABLE})
)
_EVENT = inserting(events, without="id")
_RECOUNT = Statement(
    update(runs_table)
    .where(runs_table.c.id == bindparam("run"))
    .values(writes=runs_table.c.writes + bindparam("change"))
)


def from_row(row: Row) -> Operation:
    return msgspec.convert(row[: len(COLUMNS)], Operation, strict=False)


def get(tx: Transaction, operation_id: str) -> Operation | None:
    row = tx.row(_GET, id=operation_id)
    return from_row(row) if row else None


def require(tx: Transaction, operation_id: str) -> Operation:
    """Like `get`, for an id that came from the ledger and so must exist."""
    return from_row(tx.rows(_GET, id=operation_id)[0])


def reread(tx: Transaction, operation: Operation) -> Operation:
    """Locks the operation, and returns its current row."""
    tx.lock([operation.content])
    return require(tx, operation.id)


def open_columns(operation: Operation) -> dict[str, bytes | None]:
    """Returns the columns that are set only while the operation is open, which keeps their indexes small."""
    if not operation.open:
        return {"open_content": None, "open_shape": None}
    outlives = operation.outlives_its_rule
    return {
        "open_content": operation.content,
        "open_shape": shape_key(operation.server, operation.tool, operation.shape) if outlives else None,
    }


@functools.lru_cache(4096)
def shape_key(server: str, tool: str, shape: str) -> bytes:
    """A tool's shapes sort together, because the first TOOL_PART bytes are the tool's."""
    return digest(server, tool)[:TOOL_PART] + digest(shape)[:TOOL_PART]


def create(tx: Transaction, operation: Operation) -> None:
    row = msgspec.structs.asdict(operation)
    row.update(open_columns(operation))
    tx.queue(_INSERT, operation.content, row)
    add_event(tx, operation, operation.state, actor=operation.principal, run=operation.run, note=operation.detail)


def move(
    tx: Transaction,
    old: Operation,
    state: State,
    event: str,
    *,
    actor: str | None = None,
    note: str | None = None,
    **changes: Any,
) -> Operation:
    """Changes the operation's state, records the event, and updates its holds and its share of the budget.

    Raises Raced if the revision is no longer `old`'s. The revision rises with each new state, attempt or owner.
    """
    if state not in MOVES[old.state]:
        raise ValueError(f"an operation cannot go from {old.state} to {state}")
    due_at = tx.now + _RECONCILER_DELAY if old.probed and state in PROBED else None
    gate = old.gate and state not in _NO_EFFECT_LEFT
    changes = {"heard": False, "detail": None, "due_at": due_at, "looks": 0, "gate": gate} | changes
    changes |= {"state": state, "revision": old.revision + 1, "changed_at": tx.now}
    new = msgspec.structs.replace(old, **changes)
    # A sent operation is already indexed as open, and usually stays open until its answer is delivered.
    changes |= {} if old.state is State.SENT and new.open else open_columns(new)
    guard = {"id": old.id, "old_state": old.state, "old_revision": old.revision}
    if not tx.likely_changes(_guarded_update(*changes), old.content, **guard, **changes):
        raise Raced
    if old.state is not State.SENT:
        # It may have become open, and calls with other content may then have to find it.
        tx.flush()
    add_event(tx, new, event, actor=actor, note=note or new.detail)
    if new.in_doubt:
        hold_for_unknown(tx, new)
    elif state in _NO_EFFECT_LEFT:
        lift_holds(tx, new)
    if state is State.NOT_APPLIED and old.state is not State.HELD:
        tx.run(_RECOUNT, run=new.run, change=-1)
        meters.refund(tx, new.id)
        identity_transfer.transfer(tx, new)
    elif old.state is State.NOT_APPLIED:
        tx.run(_RECOUNT, run=new.run, change=1)
    if new.undoes or state in _NO_EFFECT_LEFT:
        schedule.wake_undo(tx, new.undoes or new.id)
    was_unknown = old.state is State.UNKNOWN or (old.state is State.SENT and old.fallback is State.UNKNOWN)
    if state is State.UNKNOWN and not was_unknown:
        outbox.about_operation(tx, Topic.UNKNOWN, new, cause=new.detail)
    elif was_unknown and state not in (State.UNKNOWN, State.SENT):
        outbox.about_operation(tx, Topic.SETTLED, new, by=actor)
    return new


@functools.cache
def _guarded_update(*columns: str) -> Statement:
    """Sets only the given columns, since setting a column rewrites its indexes even if the value is the same."""
    return Statement(
        update(operations)
        .where(operations.c.id == bindparam("id"))
        .where(operations.c.state == bindparam("old_state"), operations.c.revision == bindparam("old_revision"))
        .values({name: bindparam(name) for name in columns})
    )


def amend(tx: Transaction, locked: Operation, **changes: Any) -> Operation:
    """Changes the fields in `_AMENDABLE`. The state stays as it is."""
    new = msgspec.structs.replace(locked, **changes)
    tx.run(_AMEND, id=new.id, **{name: getattr(new, name) for name in _AMENDABLE})
    if new.undoes and (new.checked, new.accepted_by) != (locked.checked, locked.accepted_by):
        schedule.wake_undo(tx, new.undoes)
    return new


def add_event(
    tx: Transaction,
    operation: Operation,
    kind: str,
    *,
    actor: str | None = None,
    run: str | None = None,
    note: str | None = None,
) -> None:
    event = {
        "operation": operation.id,
        "at": tx.now,
        "kind": kind,
        "state": operation.state,
        "actor": actor,
        "run": run,
        "note": note,
    }
    tx.queue(_EVENT, None, event)


_IN_RUN = memberships.c.run == bindparam("run")
_MEMBERSHIP = (_IN_RUN, memberships.c.operation == bindparam("operation"))
_MEMBERS = select(*COLUMNS).select_from(memberships.join(operations)).where(_IN_RUN)
_AT_STEP = memberships.c.step == bindparam("step")

_ADD_MEMBER = inserting(memberships)
_STEP_IN_RUN = Statement(select(memberships.c.step).where(*_MEMBERSHIP))
_ANY_IN_RUN = Statement(select(memberships.c.operation).where(_IN_RUN).limit(1))
_ALL_IN_RUN = Statement(_MEMBERS.add_columns(memberships.c.step).order_by(memberships.c.operation))
_RUNS_OF = Statement(select(memberships.c.run).where(memberships.c.operation == bindparam("operation")))
_STATES = Statement(
    select(operations.c.state).select_from(memberships.join(operations)).where(_IN_RUN, _AT_STEP).distinct()
)
_STEP_STATES = Statement(
    select(memberships.c.step, operations.c.state)
    .select_from(memberships.join(operations))
    .where(_IN_RUN, memberships.c.step.is_not(None))
)
_SET_STEP = Statement(update(memberships).where(*_MEMBERSHIP).values(step=bindparam("step")))
_FENCE = Statement(update(memberships).where(*_MEMBERSHIP).values(fence=bindparam("content")))
_MAY_HAVE_EFFECT = _MEMBERS.where(operations.c.state != State.NOT_APPLIED.value)
_FENCED = Statement(
    union_all(
        _MAY_HAVE_EFFECT.where(memberships.c.fence == bindparam("content")),
        _MAY_HAVE_EFFECT.where(_AT_STEP, memberships.c.fence.is_not(None)),
    ).limit(1)
)


def add_to_run(tx: Transaction, operation: Operation, run: str, step: str | None, *, new: bool = False) -> bool:
    """Adds the operation to the run. Returns False if the run had it already."""
    if not new and is_in_run(tx, run, operation):
        return False
    tx.queue(_ADD_MEMBER, operation.content, {"run": run, "operation": operation.id, "step": step, "fence": None})
    if operation.in_doubt:
        hold_for_unknown(tx, operation)
    return True


def set_step(tx: Transaction, operation: Operation, run: str, step: str | None) -> None:
    tx.run(_SET_STEP, run=run, operation=operation.id, step=step)


def any_in_run(tx: Transaction, run: str) -> bool:
    return tx.row(_ANY_IN_RUN, run=run) is not None


def of_run(tx: Transaction, run: str) -> list[tuple[Operation, str | None]]:
    """Returns the run's operations in the order of sending, each with its step."""
    found = [(from_row(row), row[-1]) for row in tx.rows(_ALL_IN_RUN, run=run)]
    return sorted(found, key=lambda member: member[0].first_sent_at)


def runs_of(tx: Transaction, operation: Operation) -> list[str]:
    return [run for (run,) in tx.rows(_RUNS_OF, operation=operation.id)]


def states_at(tx: Transaction, run: str, step: str) -> set[State]:
    return {State(state) for (state,) in tx.rows(_STATES, run=run, step=step)}


def step_states(tx: Transaction, run: str) -> list[tuple[str, str]]:
    return [(step, state) for step, state in tx.rows(_STEP_STATES, run=run)]


def is_in_run(tx: Transaction, run: str, operation: Operation) -> bool:
    return tx.row(_STEP_IN_RUN, run=run, operation=operation.id) is not None


def fence(tx: Transaction, operation: Operation, run: str) -> None:
    """Bars the run from sending this content or step again, once a certificate has listed the operation."""
    tx.run(_FENCE, run=run, operation=operation.id, content=operation.content)


def fenced(tx: Transaction, run: str, content: bytes, step: str | None) -> Operation | None:
    """Returns the certified operation that bars this content or step. An operation with no effect bars nothing."""
    row = tx.row(_FENCED, run=run, content=content, step=step)
    return from_row(row) if row else None


PACKED_MARK = b"\0"
"""The first byte of a packed payload. No JSON starts with it."""
IS_NO_SEGMENT = payloads.c.kind.not_like("segment.%")

_SEGMENT_BYTES = 2 * 1024 * 1024
_LARGEST_QUEUED = 32 * 1024
_ONE_PAYLOAD = (payloads.c.operation == bindparam("operation"), payloads.c.kind == bindparam("kind"))
_GET_PAYLOAD = Statement(select(payloads.c.sealed_by, payloads.c.data).where(*_ONE_PAYLOAD))
_ALL_PAYLOADS = Statement(
    select(payloads.c.kind, payloads.c.sealed_by, payloads.c.data).where(_ONE_PAYLOAD[0], IS_NO_SEGMENT)
)
_DELETE_PAYLOAD = Statement(delete(payloads).where(*_ONE_PAYLOAD))
_DELETE_PAYLOADS = Statement(delete(payloads).where(_ONE_PAYLOAD[0]))
_INSERT_PAYLOAD = inserting(payloads)

_large_results: WeakValueDictionary[str, JsonObject] = WeakValueDictionary()
"""Large results in memory, by the name of their first segment, so that concurrent replays share one copy."""


class _Packed(msgspec.Struct, array_like=True):
    """A large payload, stored with its outline so that reading it needs no parsing."""

    outline: packing.Outline
    texts: list[bytes] = []
    segments: list[str] = []
    """The kinds of the rows that hold the texts, if `texts` does not."""


def _pack(data: JsonDocument, operation: str) -> bytes:
    """Returns what a large payload's main row holds."""
    if data.stored_ahead and data.stored_ahead[0] == operation:
        return data.stored_ahead[1]
    texts: list[bytes] = []
    return _encode_packed(_Packed(packing.take_apart(data.value, texts), texts))


def _encode_packed(payload: _Packed) -> bytes:
    row = bytearray(PACKED_MARK)
    msgspec.msgpack.Encoder().encode_into(payload, row, len(PACKED_MARK))
    return bytes(row)


async def store_segments(write: Callable[..., Awaitable[None]], operation: str, data: bytes) -> None:
    """Commits the segments of a very large result, before the transaction that records the outcome.

    One transaction of 60 MiB would keep every other write waiting for the disk.
    `write` is `Ledger.write`. If the ledger is down, the result is later recorded in one piece.
    """
    if not isinstance(data, JsonDocument) or len(data) <= 2 * _SEGMENT_BYTES:
        return
    texts: list[bytes] = []
    payload, name = _Packed(packing.take_apart(data.value, texts)), secrets.token_hex(8)
    with contextlib.suppress(LedgerUnavailable):
        for number, segment in enumerate(_segments(texts)):
            payload.segments.append(kind := f"segment.{name}.{number}")
            await write(partial(_add_segment, operation=operation, kind=kind, texts=segment), brief=True)
        data.stored_ahead = operation, _encode_packed(payload)
        _share_result(payload, data.value)


def _share_result(payload: _Packed, value: JsonObject) -> None:
    if payload.segments and isinstance(value, LargeObject):
        _large_results[payload.segments[0]] = value


def _segments(texts: list[bytes]) -> Iterator[list[bytes]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        if (size := size + len(text)) >= _SEGMENT_BYTES or end == len(texts):
            yield texts[start:end]
            start, size = end, 0


def _add_segment(tx: Transaction, operation: str, kind: str, texts: list[bytes]) -> None:
    if runs.is_erased(tx, operation):
        return
    sealed_by, data = tx.keys.seal(msgspec.msgpack.encode(texts), f"{operation}/{kind}")
    tx.run(_INSERT_PAYLOAD, operation=operation, kind=kind, sealed_by=sealed_by, data=data)


def _unpack(row: bytes, operation: str, tx: Transaction | None) -> JsonObject | None:
    """Returns None if a segment cannot be read. Reading segments needs `tx`."""
    payload = msgspec.msgpack.decode(memoryview(row)[len(PACKED_MARK) :], type=_Packed)
    if payload.segments and tx and (shared := _large_results.get(payload.segments[0])) is not None:
        return shared
    for kind in payload.segments:
        found = tx.row(_GET_PAYLOAD, operation=operation, kind=kind) if tx else None
        data = tx.keys.open(found[0], found[1], f"{operation}/{kind}") if tx and found else None
        if data is None:
            return None
        payload.texts += msgspec.msgpack.decode(data, type=list[bytes])
    value: JsonObject = packing.put_together(payload.outline, iter(payload.texts))
    _share_result(payload, value)
    return value


class Payload(StrEnum):
    ARGUMENTS = "arguments"
    RESULT = "result"
    """The upstream's whole JSON-RPC response."""
    HANDLE = "handle"
    BEFORE = "before"
    """What the `state` probe saw just before the write was sent."""
    PLANNED = "planned"
    SEEN = "seen"
    """What the `state` probe saw last, and the real `change`."""
    BASELINES = "baselines"
    """What each comparing read saw just before the write was sent."""
    OBSERVED = "observed"
    """What each of them saw a success change."""
    UNDO_ACTION = "remedy"
    HEADERS = "headers"
    """The caller's headers, which the operation's probes and undo must carry too."""


def pack_payload(data: bytes, operation: str) -> bytes:
    return _pack(data, operation) if isinstance(data, jsonvalue.JsonDocument) else data


def unpack_payload(data: bytes, operation: str, tx: Transaction | None) -> JsonObject | None:
    if data[:1] == PACKED_MARK:
        return _unpack(data, operation, tx)
    return jsonvalue.as_object(jsonvalue.decode(data, lenient=True))


def add_payload(tx: Transaction, operation: Operation, kind: Payload, data: bytes) -> None:
    sealed_by, stored = tx.keys.seal(pack_payload(data, operation.id), f"{operation.id}/{kind}")
    row = {"operation": operation.id, "kind": kind, "sealed_by": sealed_by, "data": stored}
    if len(stored) <= _LARGEST_QUEUED:
        tx.queue(_INSERT_PAYLOAD, (operation.id, kind), row)
    else:
        tx.execute(_INSERT_PAYLOAD, row)


def put_payload(tx: Transaction, operation: Operation, kind: Payload, data: bytes) -> None:
    """Stores nothing for an erased operation, even if `operation` was read before the erasure."""
    tx.lock([operation.content])
    if not runs.is_erased(tx, operation.id):
        tx.run(_DELETE_PAYLOAD, operation=operation.id, kind=kind)
        add_payload(tx, operation, kind, data)


def drop_payloads(tx: Transaction, operation: Operation) -> None:
    tx.run(_DELETE_PAYLOADS, operation=operation.id)


def put_json_payload(tx: Transaction, operation: Operation, kind: Payload, value: JsonObject) -> None:
    put_payload(tx, operation, kind, jsonvalue.encode(value))


def get_payload(tx: Transaction, operation: Operation, kind: Payload) -> JsonObject | None:
    """Returns None if the payload is missing or pruned, or its key has been retired."""
    row = tx.row(_GET_PAYLOAD, operation=operation.id, kind=kind)
    return decode_payload(tx.keys, operation, kind, row[0], row[1], tx) if row else None


def all_payloads(tx: Transaction, operation: Operation) -> dict[Payload, JsonObject | None]:
    return {
        Payload(kind): decode_payload(tx.keys, operation, Payload(kind), sealed_by, stored, tx)
        for kind, sealed_by, stored in tx.rows(_ALL_PAYLOADS, operation=operation.id)
    }


def decode_payload(
    keys: Keyring,
    operation: Operation,
    kind: Payload,
    sealed_by: str | None,
    stored: bytes | None,
    tx: Transaction | None = None,
) -> JsonObject | None:
    """Decrypts and decodes a payload's row. Without `tx`, returns None for a result that is stored in segments."""
    data = None if stored is None else keys.open(sealed_by, stored, f"{operation.id}/{kind}")
    if data is None and stored is not None:
        cause = "it was changed" if sealed_by in keys.names else "its key is not here"
        logs.warning("payload_unreadable", operation=operation.id, payload=kind, cause=cause)
    return None if data is None else unpack_payload(data, operation.id, tx)


HOLD_SCOPES = ("content", "whole_run", "tool_in_run")

_HOLDS_OF = Statement(select(holds.c.scope).where(holds.c.operation == bindparam("operation")))
_ADD_HOLD = inserting(holds)
_LIFT_HOLDS = Statement(delete(holds).where(holds.c.operation == bindparam("operation")))


def _run_scope(run: str) -> bytes:
    return run.encode()


def _tool_scope(run: str, server: str, tool: str) -> bytes:
    return f"{run}/{server}/{tool}".encode()


def hold_scopes_covering(call: Call, run: str) -> dict[str, bytes | None]:
    """The scopes in which a hold stops this call. A key of any kind shows that it is not a reworded retry."""
    if call.intent.undoes:
        # A doubt about one write must not keep the others from being undone.
        return {"content": call.content, "whole_run": None, "tool_in_run": None}
    keyless = call.inferred and call.business is None
    tool = _tool_scope(run, call.intent.server_id, call.intent.tool) if keyless else None
    return {"content": call.content, "whole_run": _run_scope(run), "tool_in_run": tool}


def hold_for_unknown(tx: Transaction, operation: Operation) -> None:
    if operation.effect is not Effect.ONCE:
        return
    lift_holds(tx, operation)
    tx.run(_ADD_HOLD, scope=operation.content, operation=operation.id)
    for run in runs_of(tx, operation):
        if operation.on_unknown is OnUnknown.HOLD_RUN:
            tx.run(_ADD_HOLD, scope=_run_scope(run), operation=operation.id)
        elif operation.on_unknown is OnUnknown.HOLD_TOOL:
            tx.run(_ADD_HOLD, scope=_tool_scope(run, operation.server, operation.tool), operation=operation.id)


def hold_for_missed(tx: Transaction, operation: Operation) -> None:
    """Holds the tool in the operation's runs, since a caller that gave up may send the call again in other words."""
    if operation.effect is not Effect.ONCE or operation.undoes or operation.on_unknown is OnUnknown.CONTINUE:
        return
    raised = {bytes(scope) for (scope,) in tx.rows(_HOLDS_OF, operation=operation.id)}
    for run in runs_of(tx, operation):
        if (scope := _tool_scope(run, operation.server, operation.tool)) not in raised:
            tx.run(_ADD_HOLD, scope=scope, operation=operation.id)


def lift_holds(tx: Transaction, operation: Operation) -> None:
    tx.run(_LIFT_HOLDS, operation=operation.id)
