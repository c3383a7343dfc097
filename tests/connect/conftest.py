import logging

import pytest

from tests.support.windows import desk_in


@pytest.fixture
async def desk(tmp_path, ledger_url, lay_out, caplog):
    caplog.set_level(logging.INFO, "onceward")
    lay_out(ledger_url)
    async with desk_in(tmp_path, ledger_url) as desk:
        yield desk
    faults = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not [(record.getMessage(), getattr(record, "fields", record.exc_info)) for record in faults]
