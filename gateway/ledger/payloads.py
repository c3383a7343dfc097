"""Stores and fetches what an operation carries: its arguments, its result, and what was seen of its state."""

from enum import StrEnum

from sqlalchemy import bindparam, delete, select

from gateway.ledger import large_payloads
from gateway.ledger.encryption import Keyring
from gateway.ledger.sql import Statement, Transaction, inserting
from gateway.ledger.tables.of_operations import payloads
from gateway.operations.states import Operation
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs

_ONE = (payloads.c.operation == bindparam("operation"), payloads.c.kind == bindparam("kind"))
_GET = Statement(select(payloads.c.sealed_by, payloads.c.data).where(*_ONE))
_ALL = Statement(
    select(payloads.c.kind, payloads.c.sealed_by, payloads.c.data).where(_ONE[0], large_payloads.IS_NO_SEGMENT)
)
_DELETE = Statement(delete(payloads).where(*_ONE))
_INSERT = inserting(payloads)


class Payload(StrEnum):
    ARGUMENTS = "arguments"
    RESULT = "result"
    """The upstream's whole JSON-RPC response."""
    HANDLE = "handle"
    BEFORE = "before"
    """The `state` just ahead of sending."""
    PLANNED = "planned"
    SEEN = "seen"
    """The `state` at the latest look, and the real `change`."""
    REMEDY = "remedy"
    HEADERS = "headers"
    """The caller's headers that its probes and its undo must carry too."""


def to_stored(data: bytes, operation: str) -> bytes:
    return large_payloads.packed(data, operation) if isinstance(data, jsonvalue.Document) else data


def from_stored(data: bytes, operation: str, tx: Transaction | None) -> JsonObject | None:
    if data[:1] == large_payloads.MARK:
        return large_payloads.unpacked(data, operation, tx)
    return jsonvalue.as_object(jsonvalue.decode(data, lenient=True))


def add(tx: Transaction, operation: Operation, kind: Payload, data: bytes) -> None:
    sealed_by, stored = tx.keys.seal(to_stored(data, operation.id), f"{operation.id}/{kind}")
    tx.append(_INSERT, operation=operation.id, kind=kind, sealed_by=sealed_by, data=stored)


def put(tx: Transaction, operation: Operation, kind: Payload, data: bytes) -> None:
    tx.run(_DELETE, operation=operation.id, kind=kind)
    add(tx, operation, kind, data)


def put_json(tx: Transaction, operation: Operation, kind: Payload, value: JsonObject) -> None:
    put(tx, operation, kind, jsonvalue.encode(value))


def get(tx: Transaction, operation: Operation, kind: Payload) -> JsonObject | None:
    """None if it was pruned, or its key has been retired."""
    row = tx.row(_GET, operation=operation.id, kind=kind)
    return opened(tx.keys, operation, kind, row[0], row[1], tx) if row else None


def all_of(tx: Transaction, operation: Operation) -> dict[Payload, JsonObject | None]:
    return {
        Payload(kind): opened(tx.keys, operation, Payload(kind), sealed_by, stored, tx)
        for kind, sealed_by, stored in tx.rows(_ALL, operation=operation.id)
    }


def opened(
    keys: Keyring,
    operation: Operation,
    kind: Payload,
    sealed_by: str | None,
    stored: bytes | None,
    tx: Transaction | None = None,
) -> JsonObject | None:
    """Without `tx`, None for a result of many megabytes."""
    data = None if stored is None else keys.open(sealed_by, stored, f"{operation.id}/{kind}")
    if data is None and stored is not None:
        cause = "it was changed" if sealed_by in keys.names else "its key is not here"
        logs.warning("payload_unreadable", operation=operation.id, payload=kind, cause=cause)
    return None if data is None else from_stored(data, operation.id, tx)
