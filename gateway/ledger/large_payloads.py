"""Stores a large payload with its outline, and a very large result in segments that are committed one by one.

One transaction of 60 MiB would keep every other write waiting for the disk.
"""

import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from weakref import WeakValueDictionary

import msgspec
from sqlalchemy import bindparam, select

from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.sql import Statement, Transaction, inserting
from gateway.ledger.tables.of_operations import payloads
from gateway.protocol import packing
from gateway.protocol.jsonvalue import Document, JsonObject
from gateway.protocol.large import LargeObject

MARK = b"\0"
"""The first byte of a packed payload. No JSON starts with it."""
IS_NO_SEGMENT = payloads.c.kind.not_like("segment.%")

_SEGMENT_BYTES = 2 * 1024 * 1024
_INSERT = inserting(payloads)
_SEGMENT = Statement(
    select(payloads.c.sealed_by, payloads.c.data).where(
        payloads.c.operation == bindparam("operation"), payloads.c.kind == bindparam("kind")
    )
)

_in_use: WeakValueDictionary[str, JsonObject] = WeakValueDictionary()
"""By the name of the first segment, so that any number of replays at once share one copy."""


class _Packed(msgspec.Struct, array_like=True):
    outline: packing.Outline
    texts: list[bytes] = []
    segments: list[str] = []
    """The kinds of the rows that hold the texts, if `texts` does not."""


def packed(data: Document, operation: str) -> bytes:
    """What the payload's own row holds."""
    if data.stored_ahead and data.stored_ahead[0] == operation:
        return data.stored_ahead[1]
    texts: list[bytes] = []
    return _row(_Packed(packing.take_apart(data.value, texts), texts))


def _row(payload: _Packed) -> bytes:
    row = bytearray(MARK)
    msgspec.msgpack.Encoder().encode_into(payload, row, len(MARK))
    return bytes(row)


async def store_ahead(write: Callable[..., Awaitable[None]], operation: str, data: bytes) -> None:
    """For a result that is about to be recorded. If the ledger is down, it is recorded in one piece when that ends.

    `write` is the ledger's.
    """
    if not isinstance(data, Document) or len(data) <= 2 * _SEGMENT_BYTES:
        return
    texts: list[bytes] = []
    payload, name = _Packed(packing.take_apart(data.value, texts)), secrets.token_hex(8)
    with contextlib.suppress(LedgerUnavailable):
        for number, segment in enumerate(_segments(texts)):
            payload.segments.append(kind := f"segment.{name}.{number}")
            await write(partial(_add_segment, operation=operation, kind=kind, texts=segment), brief=True)
        data.stored_ahead = operation, _row(payload)
        _share(payload, data.value)


def _share(payload: _Packed, value: JsonObject) -> None:
    if payload.segments and isinstance(value, LargeObject):
        _in_use[payload.segments[0]] = value


def _segments(texts: list[bytes]) -> Iterator[list[bytes]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        if (size := size + len(text)) >= _SEGMENT_BYTES or end == len(texts):
            yield texts[start:end]
            start, size = end, 0


def _add_segment(tx: Transaction, operation: str, kind: str, texts: list[bytes]) -> None:
    sealed_by, data = tx.keys.seal(msgspec.msgpack.encode(texts), f"{operation}/{kind}")
    tx.run(_INSERT, operation=operation, kind=kind, sealed_by=sealed_by, data=data)


def unpacked(row: bytes, operation: str, tx: Transaction | None) -> JsonObject | None:
    """None if a segment cannot be read, as none can without `tx`."""
    payload = msgspec.msgpack.decode(memoryview(row)[len(MARK) :], type=_Packed)
    if payload.segments and tx and (shared := _in_use.get(payload.segments[0])) is not None:
        return shared
    for kind in payload.segments:
        found = tx.row(_SEGMENT, operation=operation, kind=kind) if tx else None
        data = tx.keys.open(found[0], found[1], f"{operation}/{kind}") if tx and found else None
        if data is None:
            return None
        payload.texts += msgspec.msgpack.decode(data, type=list[bytes])
    value: JsonObject = packing.put_together(payload.outline, iter(payload.texts))
    _share(payload, value)
    return value
