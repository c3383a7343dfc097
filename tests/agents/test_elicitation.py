"""The person at a real client decides a repeat and an approval, and a client with no person decides neither."""

import pytest

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

ORDER = {"order": "1042", "dollars": 40}


class Person:
    """Sends each form back with its box ticked or not, in the order given."""

    def __init__(self, *choices):
        self.questions = []
        self._choices = list(choices)

    def __call__(self, question, schema):
        self.questions.append(question)
        return {"action": "accept", "content": dict.fromkeys(schema["required"], self._choices.pop(0) == "yes")}


@pytest.fixture
async def approving_gateway(gateways, workshop, client):
    workshop.may_answer.set()
    gateway = await gateways.start("charge: {effect: once, approval: true}", url=workshop.url, top="elicit: true")
    client.add_server(f"{gateway.url}/mcp")
    return gateway


async def approvers(gateway):
    events = [event for it in await gateway.operations() for event in (await gateway.operation(it["id"]))["events"]]
    return {event["actor"] for event in events if event["kind"] == "approved"}


async def test_person_decides_a_repeat(client, gateway, workshop):
    workshop.may_answer.set()
    person = Person("no", "yes")
    async with client.attended_window(person) as model:
        assert "Charged as payment 1" in await model.call("charge", **ORDER)

        declined = await model.call("charge", **ORDER)
        assert ("[onceward:declined]" in declined, len(workshop.charges)) == (True, 1)

        repeated = await model.call("charge", **ORDER)
        assert ("Charged as payment 2" in repeated, "onceward" in repeated) == (True, False)

    assert workshop.charges == [("1042", 40)] * 2
    assert ["Do it again?" in it and "Charged as payment 1" in it for it in person.questions] == [True, True]


async def test_person_decides_an_approval(client, approving_gateway, workshop):
    person = Person("no", "yes")
    async with client.attended_window(person) as model:
        declined = await model.call("charge", **ORDER)
        assert ("[onceward:approval_required]" in declined, workshop.charges) == (True, [])

        approved = await model.call("charge", **ORDER)
        assert ("Charged as payment 1" in approved, "onceward" in approved) == (True, False)

    assert workshop.charges == [("1042", 40)]
    assert ["needs approval" in it and "1042" in it for it in person.questions] == [True, True]
    assert await approvers(approving_gateway) == {"the user of anonymous (by elicitation)"}


async def test_headless_client_approves_nothing(client, approving_gateway, workshop):
    async with client.window() as model:
        assert "[onceward:approval_required]" in await model.call("charge", **ORDER)

    assert (workshop.charges, await approvers(approving_gateway)) == ([], set())
