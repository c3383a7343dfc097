import asyncio

from gateway.alarms import Alarms


async def test_each_rings_once_in_its_turn_unless_it_was_cleared():
    alarms, rung, last = Alarms(), [], asyncio.Event()

    def first():
        rung.append("first")
        alarms.clear(cleared_by_first)
        alarms.set(0.05, last.set)

    alarms.set(3600, lambda: rung.append("never"))
    alarms.set(0.04, lambda: rung.append("second"))
    alarms.clear(alarms.set(0.001, lambda: rung.append("cleared")))
    alarms.set(0, first)
    cleared_by_first = alarms.set(0, lambda: rung.append("cleared by first"))
    await last.wait()

    assert sorted(rung) == ["first", "second"]
