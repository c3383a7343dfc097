"""A person who is called to a stuck agent, takes the step that its last answer names, and lets it go on."""

import re

import aiohttp

from bench.faults import shop
from bench.faults.accounts import Account, Submission
from bench.faults.agents import Agent, Answer, Call
from bench.gateways import Gateway

_RESOLVE = re.compile(r"A person must check.*? at (\S+/console/operations/op_\w+) whether it happened")
_REPEAT = "onceward_repeat"


async def free(agent: Agent, account: Account, gateway: Gateway, http: aiohttp.ClientSession) -> str | None:
    """None if that one step lets the task end with each effect there once. Otherwise, what went wrong."""
    # An agent that keeps trying is told in the end to stop and report what was in its way.
    stuck = [answer for answer in agent.writes if answer.receipt.get("reason") != "loop_detected"][-1]
    if "`onceward " in stuck.text:
        return "the last answer gives the model an operator's command"
    named, token = set(_RESOLVE.findall(stuck.text)), stuck.receipt.get("confirm")
    if token and _REPEAT in stuck.text and token in stuck.text:
        answer = await agent.call(Call(_REPEAT, {"confirm": token}))
    elif len(named) == 1:
        if (link := named.pop()) != stuck.receipt.get("url"):
            return "the last answer's receipt lacks the link that its text gives"
        outcome = "applied" if _look_and_complete(account) else "not_applied"
        # This is the route behind that page's two buttons.
        url = f"{gateway.origin}/v1/operations/{link.rpartition('/')[2]}/resolve"
        async with http.post(url, json={"outcome": outcome}, headers=gateway.operator) as reply:
            if not reply.ok:
                return f"the step that was named got HTTP {reply.status}"
        answer = await agent.call(stuck.call)
    else:
        return "the last answer names no one step"
    if not _says_done(answer):
        return "the step that was named did not free the call"
    return await _go_on(agent, account)


def _look_and_complete(account: Account) -> bool:
    """Whether the write has happened. Neither outcome is true of half a batch, so the person adds the rest by hand."""
    write, count = shop.task(account.episode)[1], account.final_count()
    left = tuple(row for row in write.rows if not count[row])
    if left and left != write.rows:
        account.commit(Submission(shop.Write(write.tool, write.customer, left), None, None))
    return left != write.rows


async def _go_on(agent: Agent, account: Account) -> str | None:
    task = shop.task(agent.episode)
    if not _says_done(await agent.call(agent.new_call(task[-1]))):
        return "the next write was stuck too"
    count = account.final_count()
    return (
        None if all(count[row] == 1 for write in task for row in write.rows) else "it was freed, and not exactly once"
    )


def _says_done(answer: Answer) -> bool:
    return not answer.failed or answer.receipt.get("reason") == "already_applied"
