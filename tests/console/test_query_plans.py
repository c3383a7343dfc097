"""No question of the inbox or of a list reads a whole table, or sorts one."""

import itertools
import re

import pytest

from gateway.db.ledger import database_at
from gateway.db.sql import Transaction
from gateway.ledger import inbox, queries
from gateway.ledger.queries import Page
from tests.support.faults import connect

pytestmark = pytest.mark.sqlite

# These hold only what is waiting, and the count's own subquery has a limit.
SMALL = r"SCAN (anon_1|\w+ USING (COVERING )?INDEX (approvals_waiting|operations_contradicted))$"


def test_each_question_starts_from_an_index(ledger_url, lay_out):
    lay_out(ledger_url)
    dialect, steps = database_at(ledger_url).dialect, set()
    with connect(ledger_url) as connection:

        class Explaining(Transaction):
            def execute(self, statement, parameters):
                sql, values = statement.bind(dialect, parameters)
                steps.update(row[-1] for row in connection.execute(f"EXPLAIN QUERY PLAN {sql}", values))
                return super().execute(statement, parameters)

        tx = Explaining(connection.cursor(), dialect, 0, None)
        inbox.counts(tx)
        inbox.oldest(tx, inbox.ItemKind, {}, 25)
        inbox.skip_answered_stops(tx)
        for names in itertools.combinations_with_replacement(
            ("state", "tool", "principal", "upstream", "key", "step"), 2
        ):
            for run in (None, "run_1"):
                queries.search_operations(tx, dict.fromkeys(names, "x"), run, Page(25, "op_1"))
        for names in itertools.combinations_with_replacement(("principal", "group_name"), 2):
            queries.search_runs(tx, dict.fromkeys(names, "x"), Page(25, "run_1"))

    assert any("stops_by_cause" in step for step in steps)
    assert [step for step in steps if re.match("SCAN|USE TEMP", step) and not re.match(SMALL, step)] == []
