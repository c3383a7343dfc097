"""An entry that is edited after `install` is brought up to date by the next."""

import json

import pytest

from tests.install.test_commands import book, entries, run, till, window


@pytest.mark.external
async def test_variable_that_was_added_to_an_entry_picks_the_account_after_the_next_install(write, tmp_path):
    async def pay():
        async with window(entries(path)["till"]) as client:
            await client.call_tool("send_payment", {"to": "ann"})

    path = write(".cursor/mcp.json", till=(direct := till(tmp_path / "book")))
    await run("install", "--yes")
    await pay()
    edited = entries(path)
    edited["till"]["env"]["BRANCH"] = direct["env"]["BRANCH"] = "north"
    path.write_text(json.dumps({"mcpServers": edited}))

    await run("install", "--yes")
    await pay()

    assert len(book(tmp_path, "book")) == 2
    assert "Nothing was changed" in await run("install", "--yes")
    await run("uninstall", "--yes")
    assert entries(path)["till"] == direct
