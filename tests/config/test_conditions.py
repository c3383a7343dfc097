import pytest

from gateway.config.conditions import ON_CALL, CannotEvaluate, compile_expression
from gateway.protocol import jsonvalue


def holds(source, arguments):
    variables = {"args": jsonvalue.decode(arguments.encode()), "principal": "p", "run": "r"}
    return compile_expression(source, ON_CALL).holds(variables)


@pytest.mark.parametrize(
    "source",
    [
        "args.whole == 2",
        "args.half + 1 == 1.5",
        "2 * args.half <= 1",
        "args.half < args.whole",
        "principal + run == 'pr'",
    ],
)
def test_whole_and_decimal_numbers_mix(source):
    assert holds(source, '{"whole": 2.0, "half": 0.5, "huge": 1e30}')


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("args.to == 'me'", r'{"to": "me\u0000@evil"}'),
        ("args.to == 'me'", r'{"to": "\ud800"}'),
        ("args.to == 'me'", r'{"to": "you", "to\u0000": "me"}'),
        ("args.n <= 5", '{"n": 1e999}'),
        ("args.n <= 5", '{"n": "4"}'),
        ("args.n <= 5", "{}"),
        ("args.n", '{"n": 1}'),
        ("1 / args.n > 0.5", '{"n": 0}'),
    ],
)
def test_doubtful_value_gives_no_verdict(source, arguments):
    with pytest.raises(CannotEvaluate):
        holds(source, arguments)
