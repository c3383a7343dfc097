"""Real clients get right answers through a gateway that has only what `init` writes."""

import pytest

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


async def test_timed_out_charge_and_its_retry_are_one_effect(client, gateway, workshop):
    client.timeout = 5
    async with client.window() as model:
        assert "timed out" in await model.call("charge", order="1042", dollars=40)
        workshop.may_answer.set()
        assert "Charged as payment 1" in await model.call("charge", order="1042", dollars=40)

    assert workshop.charges == [("1042", 40)]
