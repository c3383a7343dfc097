from gateway.bounded import BoundedDict


def test_entry_that_was_put_longest_ago_is_dropped():
    kept = BoundedDict(2)
    for number, key in enumerate("abac"):
        assert kept.put(key, number) == number

    assert list(kept.items()) == [("a", 2), ("c", 3)]
