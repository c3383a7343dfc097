"""The shortcuts over patterns find all that trying each pattern, or each pair, would."""

import fnmatch
import itertools
import random

from gateway.config import tool_patterns
from gateway.config.load import load_values
from gateway.config.tool_patterns import PatternIndex
from gateway.tools.authoring.policy_check import check_files

PARTS = ["a", "b", "ab", "_", "*", "*", "?", "[ab]", "[!a]", "[]a]", "[*]", "[", "]"]


def some_names(count):
    chance = random.Random(1)
    return list(dict.fromkeys("".join(chance.choices(PARTS, k=chance.randint(1, 4))) for _ in range(count)))


def test_index_finds_every_pattern_that_matches_or_covers():
    names = some_names(120)
    index, patterns = PatternIndex(names), list(filter(tool_patterns.is_pattern, names))
    for name in ["", *names]:
        assert index.matching(name) == [pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)]
        assert index.covering(name) == [pattern for pattern in patterns if tool_patterns.covers(pattern, name)]


def test_no_pair_that_shares_a_name_is_passed_over():
    names = some_names(60)
    found = tool_patterns.possible_overlaps({name: name for name in names})
    offered = {(first, second) for second, rivals in found for first in rivals}
    assert {pair for pair in itertools.combinations(names, 2) if tool_patterns.common_name(*pair)} <= offered


def test_check_compares_no_patterns_that_cannot_meet_and_each_of_many_that_tie_about_once(monkeypatch):
    compared, common_name = [], tool_patterns.common_name
    monkeypatch.setattr(tool_patterns, "common_name", lambda *pair: compared.append(pair) or common_name(*pair))

    def check(shape):
        tools = {shape.format(number): ("read", "once")[number % 2] for number in range(200)}
        return check_files(load_values({"upstreams": {"shop": {"url": "http://127.0.0.1:1", "tools": tools}}}))

    assert ([check(shape) for shape in ("a{:03}_*", "*_{:03}", "a_*_{:03}_?")], compared) == ([[], [], []], [])
    assert len({finding.tool for finding in check("*_{:03}_*")}) == 199
    assert len(compared) < 300
