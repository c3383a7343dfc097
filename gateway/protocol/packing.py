"""Takes a large value apart into an outline and its texts, so that a stored one can be used without another scan."""

from collections.abc import Iterator
from typing import Any

from gateway.protocol import jsontext
from gateway.protocol.jsontext import HoldsLargeValue, Json
from gateway.protocol.large import Batch, Large, LargeArray, LargeObject, LargeScalar, Part, Single

Outline = list[Any]
"""Ledgers store these. Each starts with one of the tags below."""

_PLAIN, _SCALAR, _ARRAY, _OBJECT, _LIST, _DICT = range(6)


def take_apart(value: Json, texts: list[bytes]) -> Outline:
    """Appends the value's texts to `texts`."""
    if isinstance(value, LargeScalar):
        texts += value.parts
        return [_SCALAR, value.digest, value.is_digest_canonical, len(value.parts)]
    if isinstance(value, Large):
        parts, head = (
            value.parts,
            [_OBJECT if isinstance(value, dict) else _ARRAY, value.digest, value.is_digest_canonical],
        )
    else:
        try:
            texts.append(jsontext.encode(value))
            return [_PLAIN]
        except HoldsLargeValue:
            members = value.items() if isinstance(value, dict) else ((None, item) for item in value)
            parts = [Single(key, item) for key, item in members]
            head = [_DICT if isinstance(value, dict) else _LIST, None, False]
    outlines: list[Any] = []
    for part in parts:
        if isinstance(part, Batch):
            texts.append(part.text)
            outlines.append([part.count, part.keys])
        else:
            outlines.append([jsontext.encode(part.key), take_apart(part.value, texts)])
    return [*head, outlines]


def put_together(outline: Outline, texts: Iterator[bytes]) -> Json:
    if outline[0] == _PLAIN:
        return jsontext.decode(next(texts), lenient=True)
    tag, digest, is_canonical, contents = outline
    if tag == _LIST:
        return [put_together(item, texts) for _, item in contents]
    if tag == _DICT:
        return {jsontext.decode(key): put_together(item, texts) for key, item in contents}
    value: Large
    if tag == _SCALAR:
        value = LargeScalar([next(texts) for _ in range(contents)])
    else:
        parts: list[Part] = [
            Batch(next(texts), first, tuple(second))
            if isinstance(first, int)
            else Single(jsontext.decode(first), put_together(second, texts))
            for first, second in contents
        ]
        value = LargeObject(parts) if tag == _OBJECT else LargeArray(parts)
    value.digest, value.is_digest_canonical = digest, is_canonical
    return value
