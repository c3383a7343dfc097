"""Where the upstream can be asked, or honours a key, lost requests and replies leave nothing for an operator."""

import asyncio
import itertools
from collections import Counter
from random import Random

import pytest

from tests.support.shop import VERIFY, open_shop, rules

pytestmark = pytest.mark.external

WRITES, CALLERS, MOST_TRIES = 1020, 8, 20
LOST_REQUEST, LOST_REPLY, ANSWERED = FATES = ("request lost", "reply lost", "answered")


class LossyShop:
    """The fate of a request depends only on its order and on how many came before it for that order."""

    def __init__(self, upstream, *, honours_keys):
        self.fates = Counter()
        self._honours_keys = honours_keys
        self._arrivals = Counter()
        self._results = {}
        open_shop(upstream)
        upstream.always("refund", self._refund)

    async def _refund(self, seen):
        order = seen.arguments["id"]
        self._arrivals[order] += 1
        (fate,) = Random(f"{order}/{self._arrivals[order]}").choices(FATES, (15, 15, 70))
        self.fates[fate] += 1
        if fate == LOST_REQUEST:
            return seen.drop()
        key = seen.arguments.get("idempotency_key")
        if not (self._honours_keys and key in self._results):
            self._results[key] = seen.commit()
        return seen.drop() if fate == LOST_REPLY else seen.result(self._results[key])


def naming(order):
    """Each kind of identity in turn. A run has one write, so that one doubt does not hold back another."""
    return {"run": f"run-{order}"} | ({"key": f"key-{order}"}, {"step": "refund"}, {})[order % 3]


async def call_each(replicas, orders):
    answers, waiting, doors = {}, iter(orders), itertools.cycle(replicas)

    async def caller():
        for order in waiting:
            answers[order] = await next(doors).call("refund", {"id": order}, **naming(order))

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return answers


async def pursue(replicas, clock):
    """Each order's last answer. The clock moves between rounds, when no request is on its way."""
    answers, retrying = {}, range(WRITES)
    for _ in range(MOST_TRIES):
        answers |= await call_each(replicas, retrying)
        retrying = [order for order in retrying if answers[order].receipt.get("retry") == "later"]
        if not retrying:
            break
        clock.skip("35s")
    return answers


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("rule", "endings"),
    [
        # A probe that is slow to answer leaves its verdict to the retry.
        (VERIFY, {"executed", "replayed"}),
        ("forward_key: {arg: idempotency_key, within: 24h}", {"executed"}),
    ],
    ids=["verify", "forward_key"],
)
async def test_each_effect_happens_exactly_once_and_none_is_left_unknown(gateways, upstream, rule, endings):
    shop = LossyShop(upstream, honours_keys=rule != VERIFY)
    replicas = [await gateways.start(rules(rule)) for _ in range(2)]

    answers = await pursue(replicas, gateways.clock)

    assert min(shop.fates[fate] for fate in FATES) > WRITES // 10
    assert sorted(arguments["id"] for _, arguments in upstream.effects) == list(range(WRITES))
    assert {(it.verdict, it.state) for it in answers.values()} <= {(ending, "succeeded") for ending in endings}
    assert [await replicas[0].operations(state=state) for state in ("unknown", "sent")] == [[], []]
