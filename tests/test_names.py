import re

from gateway import times


def test_id_is_a_ulid_of_its_moment(monkeypatch):
    # Ten digits of Crockford's base 32 give the time.
    monkeypatch.setattr(times, "system_clock", lambda: 1469918176385)
    made = {times.new_id("op") for _ in range(200)}

    assert len(made) == 200 and all(re.fullmatch("op_01ARYZ6S41[0-9A-HJKMNP-TV-Z]{16}", it) for it in made)
    assert len({digit for it in made for digit in it[13:]}) == 32
