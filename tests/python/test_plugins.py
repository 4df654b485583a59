"""DuckDB and Polars over a gateway. An engine's own answer on a copy of the rows is the oracle."""

import functools
import operator
import re
from datetime import date
from random import Random

import duckdb
import polars as pl
import pyarrow as pa
import pytest
from lake import ODD, ROWS, login, people, protect, random_filter
from polars.testing import assert_frame_equal

import cloakroom
from cloakroom._filters import quote

pytest_plugins = ["lake", "servers"]

FILTERS = 200
COMPARISONS = {"=": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


@pytest.fixture
def duck():
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        yield database


def test_duckdb_pushes_columns_and_filters(lake, duck, plans):
    protected, clear = login(lake, "cleo").table("people"), people()  # noqa: F841 (DuckDB finds them by name)
    for query in [
        "SELECT sum(income) FROM {0} WHERE region = 'north' AND name LIKE '%9'",
        "SELECT id FROM {0} WHERE ssn = '901-00-0000'",
        "SELECT count(*) FROM {0}",
        "SELECT region, min(born), count(ssn) FROM {0} GROUP BY ALL ORDER BY ALL",
        "SELECT a.id, b.id FROM {0} a JOIN {0} b USING (name) WHERE a.id = 1 AND b.id < 9000 ORDER BY ALL",
        "SELECT * FROM {0} LIMIT 3",
        "SELECT * FROM {0} ORDER BY income DESC, id LIMIT 3",
    ]:
        assert duck.sql(query.format("protected")).fetchall() == duck.sql(query.format("clear")).fetchall()
    assert plans[:2] == [
        ('SELECT "name", "income" FROM "people" WHERE "region" = $1', ["north"]),
        ('SELECT "id" FROM "people" WHERE "ssn" = $1', ["901-00-0000"]),
    ]


def test_polars_pushes_columns_filters_and_limits(lake, plans, relay):
    link = relay(lake)
    protected, clear = login(link, "cleo").table("people").to_polars(), pl.LazyFrame(people())
    for engine in ["in-memory", "streaming"]:
        for query in [
            lambda f: f.filter(pl.col.region == "north", pl.col.name.str.ends_with("9")).select(pl.col.income.sum()),
            lambda f: f.head(10).filter(pl.col.region == "south"),
            lambda f: f.filter(pl.col.region == "south").head(10),
            lambda f: f.filter(pl.col.id > 5).sort("income", "id").head(3).select("ssn"),
            lambda f: f.filter(pl.col.id.map_batches(lambda ids: ids < 3, pl.Boolean, is_elementwise=True)),
            lambda f: f.filter(pl.col.id < 0),
            lambda f: f.select(pl.len()),
            lambda f: f.slice(ROWS // 3 - 2, 5),
            lambda f: f.tail(2),
            lambda f: f.head(0),
            lambda f: f.join(f.filter(pl.col.id == 1), on="name").sort("id"),
        ]:
            assert_frame_equal(query(protected).collect(engine=engine), query(clear).collect(engine=engine))
    assert plans[0][1] == ["north"]
    assert '"ssn"' not in plans[0][0]
    sharded, before = login(link, "nora").table("people").to_polars(), link.paths.count("/v1/read")
    assert sharded.head(2).collect()["id"].to_list() == [0, 3]
    assert link.paths.count("/v1/read") - before < 8


def test_each_user_gets_what_their_policy_allows(lake, duck, plans):
    token = login(lake, "cleo").tokenize("ssn", ["903-00-0000"])[0]
    for user, ssn, rows in [("cleo", "903-00-0000", ROWS), ("ana", token, ROWS), ("nora", "***-**-0000", ROWS // 3)]:
        table = login(lake, user).table("people")
        duck.register("seen", table)
        assert duck.execute("SELECT ssn FROM seen WHERE ssn = ? AND id = 3", [ssn]).fetchall() == [(ssn,)]
        assert ssn in plans[-1][1]
        assert duck.sql("SELECT count(*) FROM seen").fetchall()[0][0] == len(table.to_pandas()) == rows
    with pytest.raises(cloakroom.Denied):
        login(lake, "lee").table("people")


def test_an_engine_cannot_do_arithmetic_on_tokens(lake, duck):
    table = login(lake, "ana").table("people")
    duck.register("seen", table)
    with pytest.raises(duckdb.BinderException):
        duck.sql("SELECT avg(income) FROM seen")
    assert table.to_polars().collect_schema()["born"] == pl.String


def test_a_failed_scan_fails_the_engines_query(lake, duck):
    conn = login(lake, "ana")
    table = conn.table("people", where=f"1 / (id - {ROWS - 1}) < 5")
    for source in [table, conn.sql(f"SELECT *, 1 / (id - {ROWS - 1}) AS x FROM people")]:
        duck.register("failing", source)
        with pytest.raises(duckdb.Error, match="division by zero"):
            duck.sql("SELECT max(name) FROM failing").fetchall()
    with pytest.raises(Exception, match="division by zero"):
        table.to_polars().collect()


def duckdb_leaf(column, test, constants):
    # DuckDB would otherwise widen these columns, and offer no filter on them.
    slot = {"single": "?::FLOAT", "milli": "?::TIMESTAMP_MS"}.get(column, "?")
    slots = {"IN": "(?, ?, ?)", "BETWEEN": "? AND ?", "IS NULL": ""}.get(test, "?").replace("?", slot)
    return f"{quote(column)} {test} {slots}", constants


def duckdb_combine(word, terms):
    sql = f"NOT ({terms[0][0]})" if word == "NOT" else f" {word} ".join(f"({sql})" for sql, _ in terms)
    return sql, [constant for _, constants in terms for constant in constants]


def polars_leaf(schema, column, test, constants):
    # Polars refuses to compare across zones.
    constants = [pl.Series([value]).cast(schema[column])[0] if column == "zoned" else value for value in constants]
    if test == "IN":
        return pl.col(column).is_in(pl.Series(constants).cast(schema[column], strict=False).implode())
    method = COMPARISONS.get(test) or {"BETWEEN": "is_between", "IS NULL": "is_null"}[test]
    return getattr(pl.col(column), method)(*map(pl.lit, constants))


def polars_combine(word, terms):
    return ~terms[0] if word == "NOT" else functools.reduce(operator.and_ if word == "AND" else operator.or_, terms)


@pytest.mark.parametrize(("engine", "as_text"), [("duckdb", True), ("duckdb", False), ("polars", True)])
def test_a_pushed_filter_keeps_the_rows_that_the_engine_would(lake, duck, plans, engine, as_text):
    table = login(lake, "ana").table("odd", tokens_as_text=as_text)
    rows, random, lazy = table.to_arrow(), Random(f"{engine} {as_text}"), table.to_polars()
    duck.register("pushed", table)
    duck.execute("CREATE TABLE copied AS FROM rows")
    frame = pl.DataFrame(rows).cast(dict(lazy.collect_schema()))
    for _ in range(FILTERS):
        if engine == "duckdb":
            sql, constants = tree = random_filter(random, rows, duckdb_leaf, duckdb_combine)
            got, expected = (
                duck.execute(f"SELECT list(id ORDER BY id) FROM {source} WHERE {sql}", constants).fetchall()
                for source in ["pushed", "copied"]
            )
        else:
            tree = random_filter(random, rows, functools.partial(polars_leaf, frame.schema), polars_combine)
            got, expected = (
                source.filter(tree).select("id").collect()["id"].to_list() for source in [lazy, frame.lazy()]
            )
        assert got == expected, (str(tree), plans[-1])
    conditions = "".join(sql.partition(" WHERE ")[2] for sql, _ in plans)
    # Polars compares a dictionary as categories.
    left_to_the_engine = {"number", "bare"} if as_text else set()
    left_to_the_engine |= {"kind"} if engine == "polars" else set()
    compared = {column for column in ODD if re.search(rf"{re.escape(quote(column))}\)? ([<=>!]|IN|NOT IN)", conditions)}
    assert ODD.keys() - compared == left_to_the_engine | ({"nano"} if engine == "duckdb" else set())


def test_filters_that_the_gateway_would_read_otherwise(lake, duck):
    table = login(lake, "ana").table("odd")
    duck.register("pushed", table)
    duck.execute("CREATE TABLE copied AS FROM pushed")
    text, number = quote('odd "name".x'), int(table.to_arrow()["number"][0].as_py())
    conditions = [
        f"{text} COLLATE nocase = 'a'",
        f"{text} IN ('a', NULL)",
        f"{text} NOT IN ('a', NULL)",
        f"{text} = 'a' || chr(0)",
        f"number = '{number:+021}' OR bare = '{number:+021}'",
        "tiny NOT IN (1, 5, 7) OR tiny NOT IN (0, -5, 9)",
        "NOT (tiny IN (1, 5, 7) AND tiny IN (0, -5, 9))",
        "day < 'infinity' AND milli > '-infinity'",
        "nano > '1970-01-01 00:00:00.000000999'::TIMESTAMP_NS",
        f"id IN ({', '.join(map(str, range(0, 9000, 3)))})",
        " OR ".join(f"(id = {n} AND tiny > {n % 5})" for n in range(150)),
    ]
    for setting in ["RESET default_collation", "SET default_collation = nocase"]:
        duck.execute(setting)
        for condition in [*conditions, f"{text} = 'a'", f"{text} > 'B'", "kind IN ('b', 'x', 'z')"]:
            got, expected = (
                duck.sql(f"SELECT id FROM {source} WHERE {condition} ORDER BY id").fetchall()
                for source in ["pushed", "copied"]
            )
            assert got == expected, (setting, condition)
    lazy, tiny = table.to_polars(), pl.col.tiny
    zeros = [getattr(pl.col(column), test)(0.0) for column in ["single", "double"] for test in COMPARISONS.values()]
    for tree in [~tiny.is_in([1, 5, 7, 8]) | ~tiny.is_in([0, 9, 10, 11]), *zeros]:
        assert lazy.filter(tree).collect()["id"].equals(lazy.collect().filter(tree)["id"]), str(tree)


def test_nested_columns_and_awkward_names(own_lake, serve, duck):
    contact = [{"ssn": "900-12-3456", "visits": [date(2020, 1, 2)]}, None]
    rows = pa.table({"a": [1, 2], "A": [3, 4], "?": ["x", "y"], "contact": contact})
    protect(own_lake, "select", rows, {"contact.ssn": "ssn", "contact.visits": "born"})
    own_lake("sql", 'GRANT SELECT ON "select" TO reader')
    gateway = serve()
    table = login(gateway, "cleo").table("select")
    assert table.to_arrow().to_pylist() == table.to_polars().collect().to_dicts() == rows.to_pylist()
    assert table.to_polars().filter(pl.col("A") == 4, pl.col("?") == "y").select("a").collect().item() == 2
    duck.register("seen", table)
    assert duck.sql("SELECT #2 FROM seen WHERE contact.ssn = '900-12-3456' AND \"?\" = 'x'").fetchall() == [(3,)]
    visit = login(gateway, "ana").table("select").to_arrow().schema.field("contact").type.field("visits").type.field(0)
    assert (visit.type, visit.metadata[b"cloakroom.shown_as"]) == (pa.string(), b"token")


def test_duckdb_functions_give_the_tables_tokens(lake, duck):
    login(lake, "cleo").register_udfs(duck)
    duck.register("clear", people(0, 10_000))
    duck.register("tokens", login(lake, "ana").table("people", where="id < 10000"))
    converted = "tokenize('ssn', ssn), tokenize('name', name), tokenize('born', born), tokenize('income', income)"
    stored = duck.sql("SELECT ssn, name, born, income FROM tokens").fetchall()
    assert duck.sql(f"SELECT {converted} FROM clear").fetchall() == stored
    back = "detokenize('ssn', ssn), detokenize('born', born)::DATE, detokenize('income', income)::BIGINT"
    assert (
        duck.sql(f"SELECT {back} FROM tokens").fetchall() == duck.sql("SELECT ssn, born, income FROM clear").fetchall()
    )
    assert duck.sql("SELECT tokenize('ssn', NULL)").fetchall() == [(None,)]
    with pytest.raises(duckdb.Error, match="element's name"):
        duck.sql("SELECT tokenize(if(id = 5, 'name', 'ssn'), ssn) FROM clear").fetchall()
    login(lake, "ana").register_udfs(duck)
    with pytest.raises(duckdb.Error, match="Denied"):
        duck.sql("SELECT detokenize('ssn', '900-12-3456')").fetchall()
