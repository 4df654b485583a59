"""ROLLUP, CUBE and outer joins put NULL into columns that were constant or equal. The plain engine missorts these."""

import duckdb
import pytest

TABLE = (
    "CREATE TABLE t (a INT, b INT, c INT); INSERT INTO t VALUES (3,3,1), (1,1,2), (2,2,3), (2,2,4), (1,1,5), (5,7,6)"
)
SOURCES = [
    "(SELECT a, a AS b, c FROM t)",
    "(SELECT * FROM t WHERE a = b)",
    "(SELECT * FROM t WHERE a = 2)",
    "(SELECT * FROM t WHERE coalesce(a, 0) = b)",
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


PADDINGS = [
    *(f"SELECT a, b, sum(c) AS n FROM {{}} s GROUP BY {sets}" for sets in ["ROLLUP (a, b)", "CUBE (a, b)"]),
    "SELECT a, b, sum(c) AS n FROM {} s GROUP BY GROUPING SETS ((a), (b), (a))",
    "SELECT s.a, s.b, t.c AS n FROM t LEFT JOIN {} s ON t.c = s.c + 2",
    "SELECT s.a, s.b, t.c AS n FROM {} s RIGHT JOIN t ON t.c > s.c + 1",
    "SELECT s.a, s.b, t.c AS n FROM t FULL JOIN {} s ON t.c = s.c - 2",
    "SELECT (SELECT max(a) FROM {0} s WHERE s.c = t.c + 1) AS a, b, c AS n FROM t",
]


@pytest.mark.parametrize("padding", PADDINGS)
def test_answers_are_duckdbs(cr, padding):
    cr("sql", TABLE)
    with duckdb.connect() as peer:
        peer.execute(TABLE)
        for source in SOURCES:
            for ending in ENDINGS:
                sql = f"WITH g AS ({padding.format(source)}) {ending}"
                assert cr.rows(sql) == peer.execute(sql).fetchall(), sql


def test_a_column_of_one_value_and_nulls_is_not_taken_for_constant(cr):
    cr("sql", "CREATE TABLE t (k INT, n INT); INSERT INTO t VALUES (4, 1), (NULL, 2), (4, 3)")
    assert cr.rows("SELECT n FROM t WHERE k IS NULL OR k > n ORDER BY k, n") == [(1,), (3,), (2,)]
