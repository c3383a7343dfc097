"""With no line written by hand, a shop's lost replies and lost requests settle themselves."""

import pytest

from tests.learning.shop import Shop, each_write

pytestmark = pytest.mark.external


async def test_init_one_clean_pass_and_suggest_settle_every_lost_reply_and_request(trial):
    trial.serve(*Shop().tools())
    await trial.init()
    await trial.learn_from(*each_write(0))
    await trial.suggest("--write")

    async with trial.gateway() as agent:
        outcomes = {
            (tool, fault.__name__): await trial.outcome(agent, fault, tool, arguments)
            for n, fault in enumerate((trial.lose_reply, trial.lose_request), 1)
            for tool, arguments in each_write(n)
        }
        assert {case: outcome for case, outcome in outcomes.items() if outcome != "right"} == {}
        assert len(outcomes) == 28 and not await agent.operations(state="unknown")
