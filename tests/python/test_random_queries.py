"""Random stacks of joins, groupings, windows and subqueries over NULLs give DuckDB's rows, in DuckDB's order."""

import random

import duckdb
import pytest
from clients import ok, post

TABLE = """
    CREATE TABLE t (a INT, b INT, c INT);
    INSERT INTO t VALUES (3,3,1), (1,1,2), (2,2,3), (2,NULL,4), (1,1,2), (NULL,2,1), (5,7,NULL), (NULL,NULL,3)
"""
CONDITIONS = ["{x} = 2", "{x} = {y}", "{x} > {y}", "{x} IS NULL", "{x} IS NULL OR {y} < 3", "coalesce({x}, 1) = {y}"]
VALUES = ["{x}", "{x}", "{y}", "2", "-{x}", "coalesce({x}, {y})", "CASE WHEN {x} IS NULL THEN 1 END", "{x} + {y}"]
STEPS = [
    "SELECT * FROM {l} l WHERE {condition}",
    "SELECT {value} AS a, {other} AS b, {z} AS c FROM {l} l",
    "SELECT l.{x} AS a, r.{y} AS b, r.{z} AS c FROM {l} l {join} JOIN {r} r ON l.{y} {compare} r.{z}",
    "SELECT r.{x} AS a, l.{y} AS b, r.{z} AS c FROM {l} l {join} JOIN {r} r ON l.a = r.a AND l.{x} {compare} 2",
    "SELECT a, b, {total}({x})::INT AS c FROM {l} l GROUP BY {grouping}",
    "SELECT count({x})::INT AS a, min({y}) AS b, count(DISTINCT {z})::INT AS c FROM {l} l",
    "SELECT DISTINCT * FROM {l} l",
    "SELECT * FROM {l} l {combine} SELECT * FROM {r} r",
    "SELECT a, b, ({total}({z}) OVER (PARTITION BY {x} ORDER BY {y}))::INT AS c FROM {l} l",
    "SELECT a, (rank() OVER (ORDER BY {x} DESC NULLS LAST))::INT AS b, c FROM {l} l",
    "SELECT * FROM {l} l ORDER BY {x}, {y}, {z} LIMIT 4",
    "SELECT * FROM {l} l WHERE {x} {negation} IN (SELECT {y} FROM {r} r)",
    "SELECT * FROM {l} l WHERE {negation} EXISTS (SELECT 1 FROM {r} r WHERE r.{x} = l.{y})",
    "SELECT a, b, (SELECT {total}(r.{x}) FROM {r} r WHERE r.{y} = l.{z})::INT AS c FROM {l} l",
]


def relation(chance, depth):
    if depth <= 0:
        return "t"
    x, y, z = chance.sample("abc", 3)
    step = chance.choice(STEPS).format(
        l=relation(chance, depth - 1),
        r=relation(chance, depth - chance.randint(1, 2)),
        x=x,
        y=y,
        z=z,
        condition=chance.choice(CONDITIONS).format(x=x, y=y),
        value=chance.choice(VALUES).format(x=x, y=y),
        other=chance.choice(VALUES).format(x=y, y=x),
        join=chance.choice(["", "LEFT", "RIGHT", "FULL"]),
        compare=chance.choice(["=", "=", "<", "<>"]),
        total=chance.choice(["sum", "count", "max"]),
        grouping=chance.choice(["a, b", "ROLLUP (a, b)", "CUBE (a, b)"]),
        combine=chance.choice(["UNION", "UNION ALL", "EXCEPT", "INTERSECT"]),
        negation=chance.choice(["", "NOT"]),
    )
    return f"({step})"


@pytest.mark.parametrize("seed", range(2))
def test_answers_are_duckdbs_or_errors(cr, serve, seed):
    cr("sql", f"{TABLE}; CREATE USER ana PASSWORD 'correct horse'; GRANT SELECT ON t TO ana")
    chance, gateway, answered = random.Random(seed), serve(), 0
    with duckdb.connect() as peer:
        peer.execute(TABLE)
        for _ in range(50):
            order = ", ".join(chance.sample("abc", 3))
            sql = f"SELECT * FROM {relation(chance, chance.randint(2, 3))} s ORDER BY {order}"
            answer = post(gateway, "ana", "/v1/sql", {"sql": sql})
            if answer.status_code != 400:
                answered += 1
                assert [tuple(row.values()) for row in ok(answer)["rows"]] == peer.execute(sql).fetchall(), sql
    assert answered >= 45
