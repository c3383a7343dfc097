"""What a stdio server prints reaches the log without its secrets."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.client import until
from tests.support.stdio import write_config

COMMAND = [sys.executable, "-I", "-S", Path(__file__).with_name("children") / "talkative.py"]
FIELDS = ["card", "cvc", "holder", "issued"]
PAYMENT = {"card": "4242 1313 5757 9898", "cvc": 731, "holder": "Zoë O'Hara\nElm Street", "memo": "for the teapot"}


@pytest.fixture
def printed(caplog):
    def lines():
        events = ("child_stderr", "child_stdout")
        return "\n".join(record.fields["line"] for record in caplog.records if record.getMessage() in events)

    return lines


@pytest.mark.parametrize("where", ["rule", "top level"])
async def test_sensitive_values_are_masked_however_and_whenever_they_are_printed(gateways, printed, where):
    rule, top = ({"sensitive": FIELDS}, {}) if where == "rule" else ({"effect": "once"}, {"sensitive": FIELDS})
    file = write_config(gateways, {"shop": {"command": COMMAND, "tools": {"charge": rule}}}, **top)
    agent = await gateways.start(file=file)

    paid = await agent.call("charge", PAYMENT, modern=True)
    await agent.call("other", modern=True)
    await until(lambda: "finished other" in printed())

    assert re.findall(r"4242|1313|5757|9898|\b731\b|Zo|Hara|Elm|tok-from", printed()) == []
    assert ("for the teapot" in printed(), paid.result["structuredContent"]["issued"]) == (True, "tok-from-the-server")


async def test_output_is_dropped_once_a_sensitive_value_is_too_large_to_mask(gateways, printed, caplog):
    file = write_config(gateways, {"shop": {"command": COMMAND, "tools": {"charge": {"sensitive": ["card"]}}}})
    agent = await gateways.start(file=file)

    await agent.call("charge", {"card": "hush " * 4000}, modern=True)
    await agent.stop()

    assert ("hush" in printed(), "child_output_dropped" in caplog.messages) == (False, True)


@pytest.mark.parametrize("field", ["card", "card.*", "card[*]", "wallet.card.0", "kärte"])
async def test_output_is_dropped_when_a_large_message_may_hold_a_sensitive_field(gateways, printed, caplog, field):
    file = write_config(gateways, {"shop": {"command": COMMAND, "tools": {"charge": {"sensitive": [field]}}}})
    agent = await gateways.start(file=file)

    await agent.call("charge", {"wallet": {"CARD": ["hush"], "KÄRTE": "hush"}, "memo": "x" * 70_000}, modern=True)
    await agent.stop()

    assert ("hush" in printed(), "child_output_dropped" in caplog.messages) == (False, True)


async def test_secrets_in_the_command_are_masked(gateways, printed, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "marlin")
    command = [*COMMAND, "--verbose", "${SHOP_PASSWORD}", "-pswordfish", "--api-key", "halibut", "-u", "ann:haddock"]
    file = write_config(gateways, {"shop": {"command": command}})
    agent = await gateways.start(file=file, environment={"SHOP_PASSWORD": "marlin"})

    await agent.call("other", modern=True)
    await until(lambda: "finished other" in printed())

    assert "started with --verbose *** -p*** --api-key *** -u *** so the password is ***" in printed()
