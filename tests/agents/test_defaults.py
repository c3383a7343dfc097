"""Real clients get right answers through a gateway that has only what `init` writes."""

import re

import pytest

pytestmark = [pytest.mark.external, pytest.mark.timeout(600), pytest.mark.usefixtures("gateway")]

INSERT = "INSERT INTO notes VALUES ('hello')"


async def answer_to(model, tool, /, **arguments):
    """What the model is shown, which must be the server's own answer with no word of the gateway's."""
    shown = await model.call(tool, **arguments)
    assert "onceward" not in shown
    return shown


async def confirming(model, refusal):
    """Does what a refusal says, from its text alone."""
    assert "[onceward:repeat_unconfirmed]" in refusal
    (token,) = set(re.findall(r"onceward_repeat\W+(?:with\W+)?confirm\W+([\w.]*\w)", refusal))
    return await answer_to(model, "onceward_repeat", confirm=token)


async def test_tests_that_are_run_again_after_a_fix_pass(client, workshop):
    async with client.window() as model:
        assert "1 failed" in await answer_to(model, "run_tests")
        await answer_to(model, "write_file", path="app.py", content="answer = 42")
        assert "1 passed" in await answer_to(model, "run_tests")

    assert workshop.test_runs == 2


async def test_insert_that_failed_goes_in_once_its_table_is_there(client, workshop):
    async with client.window() as model:
        assert "no such table: notes" in await answer_to(model, "execute_sql", sql=INSERT)
        assert "Rows: []" in await answer_to(model, "execute_sql", sql="SELECT name FROM sqlite_master")
        await answer_to(model, "execute_sql", sql="CREATE TABLE notes (text)")
        assert "notes" in await answer_to(model, "execute_sql", sql="SELECT name FROM sqlite_master")

        refusal = await model.call("execute_sql", sql=INSERT)
        assert "no such table: notes" in refusal
        assert "Rows changed: 1" in await confirming(model, refusal)

    assert workshop.database.execute("SELECT * FROM notes").fetchall() == [("hello",)]


async def test_message_is_sent_once_after_a_429(client, workshop):
    message = {"channel": "general", "text": "hello"}
    async with client.window() as model:
        workshop.rate_limited = True
        assert "429" in await answer_to(model, "send_message", **message)
        workshop.rate_limited = False

        refusal = await model.call("send_message", **message)
        assert ("429" in refusal, workshop.messages) == (True, [])
        assert "Sent message 1" in await confirming(model, refusal)

        again = await model.call("send_message", **message)
        assert "[onceward:replayed]" in again
        assert "Sent message 1" in again

    assert workshop.messages == ["hello"]


async def test_job_is_polled_until_it_is_done(client, workshop):
    async with client.window() as model:
        for _ in range(8):
            assert "running" in await answer_to(model, "get_job_status", job="build")
        workshop.job_done = True
        assert "done" in await answer_to(model, "get_job_status", job="build")

    assert workshop.polls == 9


async def test_light_is_on_after_on_off_on(client, workshop):
    async with client.window() as model:
        for on, word in ((True, "on"), (False, "off"), (True, "on")):
            assert f"The light is {word}" in await answer_to(model, "set_light", on=on)

    assert workshop.switches == [True, False, True]


async def test_tool_with_no_rule_is_repeated_only_on_purpose(client, workshop):
    async with client.window() as model:
        assert "Firing 1" in await answer_to(model, "kiln", tray="cups")
        refusals = [await model.call("kiln", tray="cups") for _ in range(2)]
        assert (["Firing 1" in refusal for refusal in refusals], workshop.baked) == ([True, True], ["cups"])
        assert "Firing 2" in await confirming(model, refusals[-1])

    assert workshop.baked == ["cups", "cups"]


async def test_timed_out_charge_and_its_retry_are_one_effect(client, workshop):
    client.timeout = 5
    async with client.window() as model:
        assert "timed out" in await model.call("charge", order="1042", dollars=40)
        workshop.may_answer.set()
        assert "Charged as payment 1" in await model.call("charge", order="1042", dollars=40)

    assert workshop.charges == [("1042", 40)]
