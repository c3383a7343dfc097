"""Takes a large value apart into an outline and its texts, so that the ledger can read it back without a scan.

The ledger reads payloads inside transactions, where a scan of some seconds would hold up other writes.
"""

from collections.abc import Iterator
from typing import Any

from gateway.protocol import jsonvalue, large
from gateway.protocol.jsonvalue import Json
from gateway.protocol.large import Batch, Large, LargeArray, LargeObject, LargeScalar, Part, Single

Outline = list[Any]
"""Ledgers store this: the keys that the batches were indexed for, and a tree whose nodes start with a tag."""

_PLAIN, _SCALAR, _ARRAY, _OBJECT, _LIST, _DICT = range(6)


def take_apart(value: Json, texts: list[bytes]) -> Outline:
    """Returns the outline, and appends the value's texts to `texts`."""
    return [sorted(large.PROTOCOL_KEYS), _to_node(value, texts)]


def put_together(outline: Outline, texts: Iterator[bytes]) -> Json:
    indexed_keys, root = outline
    # An index from a release with other PROTOCOL_KEYS would hide the keys that have been added since.
    return _from_node(root, texts, reindex=not large.PROTOCOL_KEYS.issubset(indexed_keys))


def _to_node(value: Json, texts: list[bytes]) -> list[Any]:
    if isinstance(value, LargeScalar):
        texts += value.parts
        return [_SCALAR, len(value.parts), value.digest, value.is_digest_canonical]
    if isinstance(value, Large):
        parts = [_part_to_node(part, texts) for part in value.parts]
        return [_OBJECT if isinstance(value, dict) else _ARRAY, parts, value.digest, value.is_digest_canonical]
    if isinstance(pieces := jsonvalue.pieces(value), list):
        texts += pieces
        return [_PLAIN, None]
    # An ordinary dict or list, with a large value somewhere inside.
    members = value.items() if isinstance(value, dict) else ((None, item) for item in value)
    return [_DICT if isinstance(value, dict) else _LIST, [_part_to_node(Single(*member), texts) for member in members]]


def _part_to_node(part: Part, texts: list[bytes]) -> list[Any]:
    if isinstance(part, Single):
        return [jsonvalue.encode(part.key), _to_node(part.value, texts)]
    texts.append(part.text)
    return [part.count, part.keys]


def _from_node(node: list[Any], texts: Iterator[bytes], *, reindex: bool) -> Json:
    tag, contents, *digest = node
    if tag == _PLAIN:
        return jsonvalue.decode(next(texts), lenient=True)
    value: Large
    if tag == _SCALAR:
        value = LargeScalar([next(texts) for _ in range(contents)])
    else:
        parts: list[Any] = []
        for first, second in contents:
            if isinstance(first, int):
                batch = Batch(next(texts), first, tuple(second))
                parts.append(large.batch_of(large.members_of(batch)) if reindex and tag == _OBJECT else batch)
            else:
                parts.append(Single(jsonvalue.decode(first), _from_node(second, texts, reindex=reindex)))
        if tag in (_LIST, _DICT):
            return {part.key: part.value for part in parts} if tag == _DICT else [part.value for part in parts]
        value = LargeObject(parts) if tag == _OBJECT else LargeArray(parts)
    value.digest, value.is_digest_canonical = digest
    return value
