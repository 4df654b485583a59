"""ROLLUP and CUBE put NULL into columns that were constant or equal. The plain engine then sorts these wrongly."""

import duckdb
import pytest

TABLE = (
    "CREATE TABLE t (a INT, b INT, c INT); INSERT INTO t VALUES (3,3,1), (1,1,2), (2,2,3), (2,2,4), (1,1,5), (5,7,6)"
)
SOURCES = [
    "(SELECT a, a AS b, c FROM t)",
    "(SELECT * FROM t WHERE a = b)",
    "(SELECT * FROM t WHERE a = 2)",
    "(SELECT 7 AS a, b, c FROM t)",
    "(SELECT x.a, y.a AS b, y.c FROM t x JOIN t y ON x.a = y.a)",
    "(SELECT * FROM t ORDER BY a, b, c LIMIT 5)",
]
ENDINGS = [
    "SELECT * FROM g ORDER BY a, b, n",
    "SELECT * FROM g ORDER BY b, n, a LIMIT 4",
    "SELECT * FROM g WHERE a IS NULL ORDER BY b, n",
    "SELECT a, b, count(*) OVER (PARTITION BY b) AS m FROM g ORDER BY m, a, b",
    "SELECT a, count(*) FROM g GROUP BY a ORDER BY a",
    "SELECT DISTINCT a, b FROM g ORDER BY b, a",
    "SELECT x.a, y.b, count(*) FROM g x JOIN g y ON x.a = y.b GROUP BY x.a, y.b ORDER BY 1",
]


@pytest.mark.parametrize("sets", ["ROLLUP (a, b)", "CUBE (a, b)", "GROUPING SETS ((a), (b), (a))"])
def test_answers_are_duckdbs(cr, sets):
    cr("sql", TABLE)
    with duckdb.connect() as peer:
        peer.execute(TABLE)
        for source in SOURCES:
            for ending in ENDINGS:
                sql = f"WITH g AS (SELECT a, b, sum(c) AS n FROM {source} s GROUP BY {sets}) {ending}"
                assert cr.rows(sql) == peer.execute(sql).fetchall(), sql
