import sqlite3

import pytest

from gateway.config.sql_reads import is_sql_read

READS = [
    "select 1",
    "  SELECT * FROM orders WHERE note = 'drop; it''s an update(' ;\r\n",
    "-- the latest orders; delete nothing\nSELECT id /* not into */ FROM orders ORDER BY created_at DESC LIMIT 5",
    "WITH paid AS (SELECT COUNT(*) AS n, round(avg(total), 2) FROM orders WHERE id IN (1, 2)) SELECT * FROM paid",
    "SELECT \"update\", [total], replace(note, 'a', 'b') FROM `orders`",
    "EXPLAIN QUERY PLAN SELECT rank() OVER (ORDER BY total) FROM orders",
    "PRAGMA table_info(orders);",
    "SELECT 'caf\xe9', note LIKE 'a\\_b' FROM orders",
]
OTHER_DIALECTS = ["SHOW TABLES", "DESCRIBE orders", "(SELECT $1::date) UNION (SELECT now())", "SELECT 1 # a note"]
NOT_READS = [
    *["", ";", "selection", "INSERT INTO t VALUES (1)", "REPLACE t VALUES (1)", "PRAGMA user_version(3)", None, 7],
    # Several statements
    *["SELECT 1; DROP TABLE t", "SELECT 1;; ", "SELECT 1 DELETE FROM t", "SELECT 1EXEC pay", "SELECT 1.DELETE t"],
    "PRAGMA table_info(t); DROP TABLE t",
    # A write inside a read
    "WITH x AS (SELECT 1) INSERT INTO t SELECT * FROM x",
    "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone",
    *["SELECT * INTO copied FROM t", "SELECT 1 INTO OUTFILE '/tmp/a'", "SELECT * FROM t FOR UPDATE", "SELECT @n := 1"],
    *["EXPLAIN ANALYZE SELECT 1", "EXPLAIN (ANALYSE) SELECT 1", 'EXPLAIN ("analyze") SELECT 1'],
    # Functions with effects
    *["SELECT nextval('s')", "SELECT s.NEXTVAL FROM dual", "SELECT NEXT VALUE FOR s", "SELECT pay (1)"],
    *["SELECT mine.count(1)", 'SELECT "pay"(1)', "SELECT `pay`(1)", "SELECT [pay](1)", "SELECT count(pay(1))"],
    *[
        "SELECT pay/**/(1)",
        "SELECT pay -- in\n(1)",
        "SELECT pay # in\n(1)",
        "SELECT pay --in\n(1)",
        "SELECT a$count(1)",
    ],
    "SELECT * FROM dblink('a', 'DELETE FROM t') AS x",
    # Text that dialects split differently
    *["-- SELECT\nDELETE FROM t", "/* SELECT */ DELETE FROM t", "SELECT 1 -- a\r; DELETE FROM t", "SELECT 1 /* a"],
    *["SELECT 1 /*! ; DELETE FROM t */", "SELECT 1 /* /* */ ' */ ; DELETE FROM t -- '", "SELECT 1--1; DELETE FROM t"],
    *["SELECT '\\'' ; DELETE FROM t -- '", "SELECT '\\' ; DELETE FROM t -- '", "SELECT $$'$$; DELETE FROM t -- '"],
    *["SELECT 1 # '\n; DELETE FROM t -- '", "SELECT [']; DELETE FROM t -- ']", "SELECT `'`; DELETE FROM t -- '"],
    *["SELECT '''a'b'''; DELETE FROM t -- '", "SELECT q'[']', pay(1) -- '", "SELECT 1 // '\n; DELETE FROM t -- '"],
    "SELECT 1 -- \0\n",
]


@pytest.mark.parametrize("text", READS)
def test_plain_read_is_one_and_runs_on_a_database_that_refuses_writes(text):
    database = sqlite3.connect(":memory:")
    database.executescript('CREATE TABLE orders (id, total, note, created_at, "update"); PRAGMA query_only = ON')
    database.execute(text)
    database.close()
    assert is_sql_read(text)


def test_reads_of_other_dialects_are_reads():
    assert [text for text in OTHER_DIALECTS if not is_sql_read(text)] == []


def test_nothing_that_any_dialect_could_write_with_is_a_read():
    assert [text for text in NOT_READS if is_sql_read(text)] == []
