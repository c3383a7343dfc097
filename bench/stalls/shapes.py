"""JSON values of a given size that are hard on a parser in different ways."""

from collections.abc import Callable

MIB = 1024 * 1024


def _array(item: bytes) -> Callable[[int], bytes]:
    return lambda size: b"[" + (item + b",") * (size // (len(item) + 1)) + item + b"]"


def _string(piece: bytes) -> Callable[[int], bytes]:
    return lambda size: b'"' + piece * (size // len(piece)) + b'"'


SHAPES: dict[str, Callable[[int], bytes]] = {
    "decimals": _array(b"1.5"),
    "integers": _array(b"7"),
    "objects": _array(b"{}"),
    "keys": lambda size: b"{" + b",".join(b'"%x":1' % (n * 2654435761 % 2**32) for n in range(size // 13)) + b"}",
    "text": _string(b"abcdefgh"),
    "escapes": _string('\\n\\u00e9\\"😀'.encode()),
    "nesting": _array(b"[" * 150 + b"]" * 150),
}
