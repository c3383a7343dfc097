"""Stores an operation's arguments, result and other JSON, encrypted if the ledger has a key."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from enum import StrEnum
from functools import partial
from weakref import WeakValueDictionary

import msgspec
from sqlalchemy import bindparam, delete, select

from gateway.core.operation import Operation
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Keyring, Statement, Transaction, inserting
from gateway.db.tables.operations import payloads
from gateway.protocol import jsonvalue, packing
from gateway.protocol.jsonvalue import Document, JsonObject
from gateway.protocol.large import LargeObject
from gateway.telemetry import logs

MARK = b"\0"
"""The first byte of a packed payload. No JSON starts with it."""
IS_NO_SEGMENT = payloads.c.kind.not_like("segment.%")

_SEGMENT_BYTES = 2 * 1024 * 1024
_ONE_PAYLOAD = (payloads.c.operation == bindparam("operation"), payloads.c.kind == bindparam("kind"))
_GET_PAYLOAD = Statement(select(payloads.c.sealed_by, payloads.c.data).where(*_ONE_PAYLOAD))
_ALL_PAYLOADS = Statement(
    select(payloads.c.kind, payloads.c.sealed_by, payloads.c.data).where(_ONE_PAYLOAD[0], IS_NO_SEGMENT)
)
_DELETE_PAYLOAD = Statement(delete(payloads).where(*_ONE_PAYLOAD))
_INSERT_PAYLOAD = inserting(payloads)

_large_results: WeakValueDictionary[str, JsonObject] = WeakValueDictionary()
"""Large results in memory, by the name of their first segment, so that concurrent replays share one copy."""


class _Packed(msgspec.Struct, array_like=True):
    """A large payload, stored with its outline so that reading it needs no parsing."""

    outline: packing.Outline
    texts: list[bytes] = []
    segments: list[str] = []
    """The kinds of the rows that hold the texts, if `texts` does not."""


def _pack(data: Document, operation: str) -> bytes:
    """Returns what a large payload's main row holds."""
    if data.stored_ahead and data.stored_ahead[0] == operation:
        return data.stored_ahead[1]
    texts: list[bytes] = []
    return _encode_packed(_Packed(packing.take_apart(data.value, texts), texts))


def _encode_packed(payload: _Packed) -> bytes:
    row = bytearray(MARK)
    msgspec.msgpack.Encoder().encode_into(payload, row, len(MARK))
    return bytes(row)


async def store_ahead(write: Callable[..., Awaitable[None]], operation: str, data: bytes) -> None:
    """Commits the segments of a very large result, before the transaction that records the outcome.

    One transaction of 60 MiB would keep every other write waiting for the disk.
    `write` is `Ledger.write`. If the ledger is down, the result is later recorded in one piece.
    """
    if not isinstance(data, Document) or len(data) <= 2 * _SEGMENT_BYTES:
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
    sealed_by, data = tx.keys.seal(msgspec.msgpack.encode(texts), f"{operation}/{kind}")
    tx.run(_INSERT_PAYLOAD, operation=operation, kind=kind, sealed_by=sealed_by, data=data)


def _unpack(row: bytes, operation: str, tx: Transaction | None) -> JsonObject | None:
    """Returns None if a segment cannot be read. Reading segments needs `tx`."""
    payload = msgspec.msgpack.decode(memoryview(row)[len(MARK) :], type=_Packed)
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
    REMEDY = "remedy"
    HEADERS = "headers"
    """The caller's headers, which the operation's probes and undo must carry too."""


def to_stored(data: bytes, operation: str) -> bytes:
    return _pack(data, operation) if isinstance(data, jsonvalue.Document) else data


def from_stored(data: bytes, operation: str, tx: Transaction | None) -> JsonObject | None:
    if data[:1] == MARK:
        return _unpack(data, operation, tx)
    return jsonvalue.as_object(jsonvalue.decode(data, lenient=True))


def add(tx: Transaction, operation: Operation, kind: Payload, data: bytes) -> None:
    sealed_by, stored = tx.keys.seal(to_stored(data, operation.id), f"{operation.id}/{kind}")
    tx.run(_INSERT_PAYLOAD, operation=operation.id, kind=kind, sealed_by=sealed_by, data=stored)


def put(tx: Transaction, operation: Operation, kind: Payload, data: bytes) -> None:
    tx.run(_DELETE_PAYLOAD, operation=operation.id, kind=kind)
    add(tx, operation, kind, data)


def put_json(tx: Transaction, operation: Operation, kind: Payload, value: JsonObject) -> None:
    put(tx, operation, kind, jsonvalue.encode(value))


def get(tx: Transaction, operation: Operation, kind: Payload) -> JsonObject | None:
    """Returns None if the payload is missing or pruned, or its key has been retired."""
    row = tx.row(_GET_PAYLOAD, operation=operation.id, kind=kind)
    return opened(tx.keys, operation, kind, row[0], row[1], tx) if row else None


def all_of(tx: Transaction, operation: Operation) -> dict[Payload, JsonObject | None]:
    return {
        Payload(kind): opened(tx.keys, operation, Payload(kind), sealed_by, stored, tx)
        for kind, sealed_by, stored in tx.rows(_ALL_PAYLOADS, operation=operation.id)
    }


def opened(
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
    return None if data is None else from_stored(data, operation.id, tx)
