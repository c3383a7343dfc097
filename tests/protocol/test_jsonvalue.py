import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.protocol import jsonvalue

numbers = st.from_regex(r"-?(0|[1-9][0-9]{0,45})(\.[0-9]{1,4})?([eE][-+]?[0-9]{1,2})?", fullmatch=True)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def canonical(text):
    return jsonvalue.canonical(jsonvalue.decode(text.encode()))


@given(numbers)
def test_canonical_number_keeps_its_value_and_is_the_same_for_another_spelling(text):
    sign, digits, exponent = Decimal(text).as_tuple()
    respelled = f"{'-' * sign}0.{''.join(map(str, digits))}00e{exponent + len(digits)}"

    assert Decimal(canonical(text).decode()) == Decimal(text)
    assert canonical(respelled) == canonical(text)


@given(values)
def test_decoding_and_encoding_keeps_any_value(value):
    text = json.dumps(value)
    assert json.loads(jsonvalue.encode(jsonvalue.decode(text.encode()))) == json.loads(text)


def test_canonical_spelling_is_the_one_that_ledgers_were_written_with():
    text = r'{"z":[1.50,1e2,1e60,-0.0,true,null],"\u00e9":"\u2028\n\u0001\/\"","a":{"\ud83d\ude00":1,"\uffff":2,"B":3}}'
    expected = '{"a":{"B":3,"\uffff":2,"😀":1},"z":[15e-1,100,1e60,0,true,null],"é":"\u2028\\n\\u0001/\\""}'
    assert canonical(text) == expected.encode()


def reading(text):
    try:
        return typed(jsonvalue.decode(text))
    except jsonvalue.BadJson:
        return "refused"


def typed(value):
    if isinstance(value, dict | list):
        return type(value), [typed(item) for item in (value.items() if isinstance(value, dict) else value)]
    return [typed(item) for item in value] if isinstance(value, tuple) else (type(value), repr(value))


@pytest.mark.parametrize("comma", [",", " ,\n"])
def test_short_text_is_read_as_a_long_one_is(comma):
    keys = ['"a"', '"\\u0061"', '"a "', '"1"', '"2"', '"\\""', '"\\u0022"']
    scalars = ["-0", "-0.0", "1E2", "1.50", "1e999", "NaN", "01", "null", '"\\ud800"', '"\t"', '"é"', '"\\/"']
    scalars += [sign + "1" + "0" * zeros for sign in ("", "-") for zeros in (19, 38, 39, 40)] + ['{"a":1,"a":1}']
    texts = [f"{{{one}:1{comma}{other}:{value}}}".encode() for one in keys for other in keys for value in scalars]
    texts += [b'"\xff"', b'"\xed\xa0\x80"', b"\xef\xbb\xbf{}", b"{} {}", b"{}\x0c", b"[1,]", b"", b"null", b"[" * 2000]

    assert [reading(text) for text in texts] == [reading(text + b" " * 5000) for text in texts]
