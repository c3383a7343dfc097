"""JSON values of a given size that are hard on a parser in different ways."""

import itertools
import random
from collections.abc import Callable

MIB = 1024 * 1024


def _array(item: bytes) -> Callable[[int], bytes]:
    return lambda size: b"[" + (item + b",") * (size // (len(item) + 1)) + item + b"]"


def _varied(item: Callable[[random.Random], str]) -> Callable[[int], bytes]:
    """The items differ, so that remembering some of them is no help."""

    def make(size: int) -> bytes:
        dice = random.Random(0)
        items = [item(dice).encode() for _ in range(20_000)]
        count = size * len(items) // len(b",".join(items))
        return b"[%b]" % b",".join(itertools.islice(itertools.cycle(items), count))

    return make


def _string(piece: bytes) -> Callable[[int], bytes]:
    return lambda size: b'"' + piece * (size // len(piece)) + b'"'


SHAPES: dict[str, Callable[[int], bytes]] = {
    "decimals": _array(b"1.5"),
    "integers": _array(b"7"),
    "prices": _varied(lambda dice: f"{dice.uniform(0, 1000):.2f}"),
    "floats": _varied(lambda dice: repr(dice.gauss(0, 1))),
    "exponents": _varied(lambda dice: f"{dice.random() * 10 ** dice.randint(-50, 50):e}"),
    "long": _varied(lambda dice: f"{dice.getrandbits(40)}.{dice.getrandbits(160)}"),
    "points": _varied(lambda dice: f"[{dice.uniform(-180, 180):.6f}, {dice.uniform(-90, 90):.6f}]"),
    "rows": _varied(lambda dice: f'{{"id": {dice.getrandbits(20)}, "amount": {dice.uniform(0, 1000):.2f}}}'),
    "objects": _array(b"{}"),
    "keys": lambda size: b"{" + b",".join(b'"%x":1' % (n * 2654435761 % 2**32) for n in range(size // 13)) + b"}",
    "text": _string(b"abcdefgh"),
    "escapes": _string('\\n\\u00e9\\"😀'.encode()),
    "nesting": _array(b"[" * 150 + b"]" * 150),
}
