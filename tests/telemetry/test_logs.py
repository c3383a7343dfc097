import json
import logging

import pytest

from gateway.telemetry.logs import JsonLines


@pytest.mark.parametrize("text", ["a\nb\r", "\x1b[2J", "\x7f", "\x9b2J", "\u202e", "\ud800", '"\\'])
def test_any_text_stays_inside_one_printable_line(text):
    record = logging.makeLogRecord({"msg": "event", "levelno": logging.INFO, "fields": {"tool": text}})
    line = JsonLines().format(record)
    assert line.isascii() and line.isprintable() and json.loads(line)["tool"] == text
