import asyncio
from functools import partial
from unittest.mock import Mock

import pytest

from gateway.alarms import Alarms


async def test_each_rings_once_in_its_turn_unless_it_was_cleared():
    alarms, rung, last = Alarms(), [], asyncio.Event()

    def first():
        rung.append("first")
        alarms.clear(cleared_by_first)
        alarms.set(0.05, last.set)

    alarms.set(3600, lambda: rung.append("never"))
    alarms.clear(alarms.set(0.001, lambda: rung.append("cleared")))
    alarms.set(0, first)
    cleared_by_first = alarms.set(0, lambda: rung.append("cleared by first"))
    alarms.set(0.04, lambda: rung.append("second"))
    await last.wait()

    assert rung == ["first", "second"]


async def test_those_that_are_overdue_together_ring_in_the_order_they_fell_due():
    alarms, rung, last = Alarms(), [], asyncio.Event()

    alarms.set(-1, lambda: rung.append("second"))
    alarms.set(-60, lambda: rung.append("first"))
    alarms.set(0, last.set)
    await last.wait()

    assert rung == ["first", "second"]


@pytest.mark.parametrize(("waiting", "next_waking"), [(10, 0.01), (5000, 0.05)])
def test_the_more_there_are_the_less_often_they_are_gone_through(waiting, next_waking):
    alarms = Alarms(loop := Mock(time=lambda: 0))
    alarms.set(0, list)
    for _ in range(waiting):
        alarms.set(0.001, partial(list))

    loop.call_at.call_args.args[1]()

    assert loop.call_at.call_args.args[0] == pytest.approx(next_waking)
