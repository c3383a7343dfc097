"""A large message is read in batches. These hold that against reading it in one go, with batches of a few bytes."""

import json
import operator
import random
import re

import pytest

from gateway.protocol import bulk, jsonvalue, large, messages, packing, scanning
from gateway.protocol.jsonvalue import BadJson

NUMBERS = "0 -0 7 -12 1.0 1.50 -0.0 0.001 -0.25 10.01 1e3 1E-2 12e39 1e40 0e5 123.456e+7".split()
NUMBERS += ["9" * 41, "0." + "1" * 90, "1e" + "9" * 31, "1.5e" + "9" * 31]
CHARACTERS = [
    *"ab ,:[]{}é€😀",
    "\\\\",
    '\\"',
    "\\n",
    "\\/",
    "\\u0041",
    "\\u0000",
    "\\u00e9",
    "\\ud83d\\ude00",
    "\uffff",
]
KEYS = ["id", "_meta", "onceward/receipt", "\\u006fnceward/x", "onceward_note", "structuredContent", "result", "error"]
KEYS += ["data"]


def a_string(dice):
    return "".join(dice.choices(CHARACTERS, k=dice.choice([0, 1, 3, 10, 60])))


def a_text(dice, levels):
    def space():
        return dice.choice(["", "", "", " ", "\n", " \t\r\n" * dice.choice([1, 20])])

    kind = dice.randrange(6 if levels else 3)
    if kind < 3:
        return [dice.choice(NUMBERS), f'"{a_string(dice)}"', dice.choice(["true", "false", "null"])][kind]
    count = dice.choice([0, 1, 1, 2, 3, 8] if levels < 4 else [1, 2])
    items = [space() + a_text(dice, levels - 1) + space() for _ in range(count)]
    if kind == 3:
        return f"[{','.join(items) or space()}]"
    keys = {json.loads(f'"{key}"'): key for key in (dice.choice([a_string(dice), *KEYS]) for _ in items)}
    return (
        "{"
        + ",".join(f'{space()}"{key}"{space()}:{item}' for key, item in zip(keys.values(), items, strict=False))
        + "}"
    )


def a_message(dice):
    return f'{{"result":{a_text(dice, dice.choice([2, 3, 12]))},"error":{a_text(dice, 3)}}}'.encode()


class Spelled(str):
    pass


def reference_number(text):
    found = re.fullmatch(r"(-?)(\d+)(?:\.(\d+))?(?:[eE]([-+]?\d{1,30}))?", text)
    if not found:
        return Spelled(text)
    sign, whole, fraction, exponent = found.groups("")
    digits, power = int(whole + fraction), int(exponent or 0) - len(fraction)
    while digits and digits % 10 == 0:
        digits, power = digits // 10, power + 1
    if digits == 0:
        return Spelled(0)
    return Spelled(f"{sign}{digits * 10**power}" if 0 <= power <= 40 - len(str(digits)) else f"{sign}{digits}e{power}")


def reference(text):
    """The canonical spelling of the first release, with nothing from the gateway."""

    def spell(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{spell(key)}:{spell(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(spell, value)) + "]"
        return value if isinstance(value, Spelled) else json.dumps(value, ensure_ascii=False)

    return spell(json.loads(text, parse_int=reference_number, parse_float=reference_number)).encode()


def as_written(text):
    return json.loads(
        text, parse_int=lambda it: ("number", it), parse_float=lambda it: ("number", it), object_pairs_hook=list
    )


def scanned(text, deepest=200, **options):
    work = scanning.Scan(text, deepest, **options).value()
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


@pytest.fixture(params=[8, 40, 300])
def dice(request, monkeypatch):
    monkeypatch.setattr(scanning, "BATCH_BYTES", request.param)
    monkeypatch.setattr(scanning, "_STRING_BYTES", 16 + request.param)
    return random.Random(request.param)


def test_the_canonical_spelling_is_that_of_the_first_release_and_numbers_pass_through_exactly(dice):
    for _ in range(300):
        text = a_message(dice)
        value = scanned(text, is_request=True)
        assert jsonvalue.canonical(value) == jsonvalue.canonical(jsonvalue.decode(text)) == reference(text)
        assert as_written(jsonvalue.encode(value)) == as_written(text)
        assert b"\n" not in jsonvalue.encode(value)


def a_number(dice):
    def digits(*lengths):
        return "".join(dice.choices(dice.choice(["0123456789", "01", "0001", "0"]), k=dice.choice(lengths)))

    whole = dice.choice(["", "-"]) + (digits(1, 2, 5, 19, 20, 39, 40, 41, 42).lstrip("0") or "0")
    fraction = "." + digits(1, 2, 3, 4, 5, 17, 40, 45)
    exponent = dice.choice("eE") + dice.choice(["", "+", "-"]) + dice.choice([digits(1, 2, 3, 30), "39", "40", "41"])
    return whole + dice.choice(["", fraction, fraction, exponent, fraction + exponent])


@pytest.mark.parametrize("item", ["%s", " [%s, true,false]", '{"b":%s,"a":"-0.10e1"}'])
def test_numbers_respelled_in_bulk_are_spelled_as_each_is_alone(item):
    dice, in_bulk = random.Random(item), 0
    for _ in range(700):
        numbers = dice.choices([a_number(dice) for _ in range(dice.choice([1, 2, 5]))], k=dice.choice([1, 9]))
        text = f"[{','.join(item % number for number in numbers)}]".encode()
        if (spelled := bulk.canonical(text)) is not None:
            in_bulk += 1
            assert spelled == reference(text)
    assert in_bulk > 500


@pytest.mark.parametrize("number", ["1E" + "0" * 31, "1.50e-" + "1" * 31, "0." + "1" * 1000, "1" * 1000 + "0"])
def test_a_number_too_long_for_bulk_work_keeps_its_spelling(number):
    for text in (f"[{number}]".encode(), f'[{{"a":{number}}}]'.encode()):
        assert jsonvalue.canonical(scanned(text, is_request=True)) == reference(text)


@pytest.mark.parametrize("twice", [b'{"a":1,"a":2}', b'{"a":1,"\\u0061":2}', b'{"a":1,"a":"\\u003a"}'])
def test_a_repeated_key_is_found_inside_a_batch(twice):
    with pytest.raises(BadJson, match="appears twice"):
        scanned(b"[1.5,%b]" % twice, is_request=True)
    assert jsonvalue.encode(scanned(b"[1.5,%b]" % twice)).count(b'"a"') == 1


def test_a_stored_value_is_the_same_value(dice):
    for _ in range(100):
        text, texts = a_message(dice), []
        outline = packing.take_apart({"in": [scanned(text, is_request=True)]}, texts)
        (stored,) = packing.put_together(outline, iter(texts))["in"]
        assert as_written(jsonvalue.encode(stored)) == as_written(text)
        assert jsonvalue.canonical(stored) == reference(text)
        assert jsonvalue.same(stored, jsonvalue.decode(text))


def test_an_edited_object_is_spelled_as_an_ordinary_one_is(dice):
    for _ in range(150):
        text = a_message(dice)
        for kept, plain in zip(scanned(text, is_request=True).values(), jsonvalue.decode(text).values(), strict=True):
            if isinstance(plain, dict) and plain:
                gone, changed = dice.choice(list(plain)), dice.choice([*plain, "new"])
                edited = [jsonvalue.without(it, [gone]) | {changed: [1]} for it in (kept, plain)]
                assert jsonvalue.canonical(edited[0]) == jsonvalue.canonical(edited[1])
                assert as_written(jsonvalue.encode(edited[0])) == as_written(jsonvalue.encode(edited[1]))


def test_a_damaged_request_is_refused_exactly_when_a_small_one_would_be(dice):
    for _ in range(600):
        text = a_message(dice)
        at = dice.randrange(len(text))
        damage = dice.choice([b"", b",", b'"', b"]", b"}", b"\\", b"\xff", b"\\ud800", b'"error":1,', b"NaN", b"\n"])
        text, deepest = text[:at] + damage + text[at + dice.randrange(2) :], dice.choice([4, 200])
        try:
            value = jsonvalue.decode(text)
            expected = (
                None if jsonvalue.has_lone_surrogate(value) or jsonvalue.depth(value) > deepest else reference(text)
            )
        except BadJson:
            expected = None
        try:
            assert jsonvalue.canonical(scanned(text, deepest, is_request=True)) == expected
        except BadJson:
            assert expected is None


async def test_an_answer_is_read_and_cleaned_as_a_small_one_is(dice):
    for _ in range(300):
        text = a_message(dice)
        at = dice.randrange(len(text))
        text = text[:at] + dice.choice([b"", b"", b"\xff", b"\\ud800", b'"error":NaN,', b'"id":1,"id":2,']) + text[at:]
        small, big = messages.receive(text), messages.receive(await messages.scan_answer(text))
        assert (small is None) == (big is None)
        if small:
            expected = json.loads(small.raw, parse_constant=str)
            assert json.loads(big.raw, parse_constant=str) == expected
            assert json.loads(jsonvalue.encode(big.body), parse_constant=str) == expected


def test_a_stored_value_keeps_a_key_that_a_later_release_indexes(monkeypatch):
    texts = []
    outline = packing.take_apart(scanned(b'{"id":1,"novel":2}'), texts)
    monkeypatch.setattr(large, "PROTOCOL_KEYS", large.PROTOCOL_KEYS | {"novel"})
    assert packing.put_together(outline, iter(texts))["novel"] == 2


@pytest.mark.parametrize(
    ("plain", "read"),
    [
        ([3, 1, 3], lambda value: (value.index(1), value.count(3), value * 2, 2 * value, [*reversed(value)])),
        ([3, 1, 3], lambda value: (value < [4], operator.lt([2], value), sorted(value), value.copy())),
        ({"b": 1, "a": 2}, lambda value: ([*reversed(value)], {**value}, [*value.items()], [*value.values()])),
    ],
)
def test_a_large_value_reads_as_an_ordinary_one_does(plain, read):
    assert read(scanned(json.dumps(plain).encode())) == read(plain)


async def test_a_large_batch_gives_the_messages_that_a_small_one_would(dice, monkeypatch):
    monkeypatch.setattr(jsonvalue, "needs_scan", lambda text: True)
    for _ in range(60):
        text = b" [%b,1,%b]" % (a_message(dice), a_message(dice))
        small = [json.loads(messages.receive(part).raw) for part in messages.split_batch(text) if part != b"null"]
        assert [json.loads(received.raw) async for received in messages.receive_each(text)] == small
