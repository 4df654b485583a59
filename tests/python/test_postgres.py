"""The Postgres wire protocol, through psql, psycopg, asyncpg, SQLAlchemy and pandas."""

import asyncio
import contextlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import asyncpg
import pandas as pd
import psycopg
import pytest
import sqlalchemy as sa
from clients import CROWD, ENDLESS_WORK, FAILS_LATE, PASSWORD, SSNS, new_user, postgres, raw, read_to_end
from conftest import need_program
from psycopg import errors

NORAS_COLUMNS = {"id": "bigint", "ssn": "text", "name": "text", "born": "date", "region": "text"}
both_encodings = pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])


@pytest.fixture(scope="module")
def otto(gateway):
    with postgres(gateway, "otto") as connection:
        yield connection


def psql(gateway, user, command):
    target = f"host=127.0.0.1 port={gateway.postgres_port} user={user} gssencmode=disable"
    arguments = [need_program("psql"), "-XAt", target, "-c", command]
    environment = os.environ | {"PGPASSWORD": PASSWORD, "PGCLIENTENCODING": "UTF8", "LC_ALL": "C"}
    return subprocess.run(arguments, env=environment, capture_output=True, encoding="utf-8", timeout=120)


@pytest.mark.parametrize(
    ("command", "starts"),
    [
        ("SELECT * FROM people WHERE id = 1; SELECT 2", ["1|900-12-3456|Zoë Marlun|1990-05-06|north", "2"]),
        (r"\d", ["public|crowd|table|", "public|people|table|"]),
        (r"\d+", ["public|crowd|table|", "public|people|table|"]),
        (r"\dt", ["public|crowd|table|", "public|people|table|"]),
        (r"\dt peo*", ["public|people|table|"]),
        (r"\d people", [f"{name}|{kind}|" for name, kind in NORAS_COLUMNS.items()]),
        (r"\d+ public.people", [f"{name}|{kind}|" for name, kind in NORAS_COLUMNS.items()]),
        (r"\dn", ["public|"]),
        (r"\l", [""]),
        (r"\echo :SERVER_VERSION_NUM", ["15"]),
    ],
)
def test_psql_queries_and_describes(gateway, command, starts):
    done = psql(gateway, "nora", command)
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    assert len(lines) == len(starts), lines
    assert all(map(str.startswith, lines, starts)), lines


@pytest.mark.parametrize("command", [r"\dv", r"\di", r"\ds"])
def test_psql_finds_no_other_kind_of_relation(gateway, command):
    assert psql(gateway, "nora", command).stderr.startswith("Did not find any")


def test_psql_shows_nothing_of_a_table_that_the_user_may_not_select(gateway):
    assert psql(gateway, "eve", r"\dt").stdout == ""
    hidden, missing = (psql(gateway, "eve", rf"\d {table}") for table in ["people", "peeple"])
    assert (hidden.returncode, hidden.stderr) == (1, missing.stderr.replace("peeple", "people"))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT table_name FROM information_schema.tables WHERE table_schema = 'public'", ["crowd", "people"]),
        ("SELECT column_name FROM information_schema.columns WHERE table_name = 'people'", NORAS_COLUMNS),
        ("SELECT tablename FROM pg_catalog.pg_tables WHERE schemaname = 'public'", ["crowd", "people"]),
        (
            "SELECT attname FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid AND relname = 'people'",
            NORAS_COLUMNS,
        ),
    ],
)
def test_the_catalogs_list_only_what_the_user_may_select(gateway, sql, expected):
    with postgres(gateway, "nora") as nora, postgres(gateway, "eve") as eve:
        assert sorted(name for (name,) in nora.execute(sql)) == sorted(expected)
        assert eve.execute(sql).fetchall() == []


def test_a_catalog_query_is_no_way_around_the_policy(gateway):
    with postgres(gateway, "eve") as eve, pytest.raises(psycopg.ProgrammingError):
        eve.execute("SELECT (SELECT max(id) FROM people) FROM pg_catalog.pg_namespace")


TYPES = [
    ("true", "bool", True),
    ("CAST(-7 AS TINYINT)", "int2", -7),
    ("CAST(-7 AS SMALLINT)", "int2", -7),
    ("CAST(7 AS INT)", "int4", 7),
    ("9223372036854775807", "int8", 2**63 - 1),
    ("arrow_cast(4294967295, 'UInt32')", "int8", 2**32 - 1),
    ("18446744073709551615", "numeric", 2**64 - 1),
    ("CAST(1.5 AS REAL)", "float4", 1.5),
    ("CAST('-inf' AS DOUBLE)", "float8", float("-inf")),
    ("CAST('-10000.0500' AS DECIMAL(12, 4))", "numeric", Decimal("-10000.0500")),
    ("CAST('0.00001' AS DECIMAL(6, 5))", "numeric", Decimal("0.00001")),
    (f"CAST('{'9' * 38}' AS DECIMAL(38, 0))", "numeric", 10**38 - 1),
    ("'Zoë 测试'", "text", "Zoë 测试"),
    ("arrow_cast('a', 'Dictionary(Int32, Utf8)')", "text", "a"),
    ("CAST(NULL AS INT)", "int4", None),
    ("X'00ff5c'", "bytea", b"\x00\xff\\"),
    ("DATE '1950-12-31'", "date", date(1950, 12, 31)),
    ("TIME '23:59:58.123456'", "time", time(23, 59, 58, 123456)),
    ("TIMESTAMP '1969-12-31 23:59:59.5'", "timestamp", datetime(1969, 12, 31, 23, 59, 59, 500_000)),
    ("TIMESTAMP '2020-01-01 02:00:00' AT TIME ZONE '+02:00'", "timestamptz", datetime(2020, 1, 1, tzinfo=UTC)),
    ("INTERVAL '3 days 4 hours 0.5 seconds'", "interval", timedelta(3, hours=4, seconds=0.5)),
    ("TIMESTAMP '2020-01-01' - TIMESTAMP '2020-01-02 00:00:01'", "interval", -timedelta(1, 1)),
    ("[1, NULL]", "int8[]", [1, None]),
    ("""['a,"b"', 'NULL', '', '{\\}', NULL]""", "text[]", ['a,"b"', "NULL", "", "{\\}", None]),
    ("[DATE '2020-01-01']", "date[]", [date(2020, 1, 1)]),
    ("array_remove([1], 1)", "int8[]", []),
    ("named_struct('a', 1, 'b', ['x'])", "json", {"a": 1, "b": ["x"]}),
    ("[[1], [2, 3]]", "json", [[1], [2, 3]]),
]
EVERY_TYPE = "SELECT " + ", ".join(f"{sql} AS c{number}" for number, (sql, _, _) in enumerate(TYPES))


@both_encodings
def test_every_type_arrives_as_its_postgres_type(otto, binary):
    cursor = otto.execute(EVERY_TYPE, binary=binary)
    seen = [(column.type_display, value) for column, value in zip(cursor.description, cursor.fetchone(), strict=True)]
    assert [(re.sub(r"\(.*\)", "", kind), value) for kind, value in seen] == [row[1:] for row in TYPES]


@pytest.mark.parametrize("placeholder", ["%t", "%b"], ids=["text", "binary"])
def test_parameters_of_every_type_come_back(otto, placeholder):
    values = [value for _, kind, value in TYPES if kind != "json" and value != [] and kind != "text[]"]
    values += ["it's; -- $1", "", 2**15, 0.1]
    assert [otto.execute(f"SELECT {placeholder}", [value]).fetchone()[0] for value in values] == values


@both_encodings
@pytest.mark.parametrize(
    ("condition", "parameter"),
    [
        ("id = %s", 2),
        ("id = %s", "2"),
        ("id = ANY(%s)", [2, 9]),
        ("ssn = %s", SSNS[1]),
        ("ssn = lookup(%s)", SSNS[1]),
        ("born < %s", date(1960, 1, 1)),
        ("born < %s", "1960-01-01"),
        ("income > %s", Decimal("60000.5")),
        ("name LIKE %s", "Li%"),
    ],
)
def test_a_prepared_statement_takes_parameters(otto, binary, condition, parameter):
    sql = f"SELECT id, name FROM people WHERE {condition}"
    for _ in range(2):
        assert otto.execute(sql, [parameter], prepare=True, binary=binary).fetchall() == [(2, "Li Wick")]


def test_a_driver_may_deallocate_its_prepared_statements(gateway):
    with postgres(gateway, "ana", prepare_threshold=0) as ana:
        ana.prepared_max = 2
        assert [ana.execute(f"SELECT {n} + %s", [1]).fetchone() for n in range(5)] == [(n + 1,) for n in range(5)]


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        ("SELEC 1", psycopg.ProgrammingError),
        ("SELECT * FROM audit_log", errors.InsufficientPrivilege),
        ("SELECT CAST(ssn AS INT) FROM people", psycopg.DatabaseError),
        ("SET search_path = elsewhere", psycopg.DatabaseError),
        ("SET client_encoding = 'LATIN1'", psycopg.DatabaseError),
        ("SET ROLE loader", psycopg.DatabaseError),
        ("COPY people TO STDOUT", psycopg.DatabaseError),
        (FAILS_LATE, psycopg.DatabaseError),
    ],
)
@both_encodings
def test_a_connection_outlives_an_error(otto, sql, kind, binary):
    with pytest.raises(kind) as raised:
        otto.execute(sql, binary=binary)
    assert raised.value.sqlstate
    assert "3456" not in str(raised.value)
    assert otto.execute("SELECT current_user").fetchall() == [("otto",)]


def test_the_settings_that_drivers_send_are_taken(otto):
    settings = "application_name = 'app'", "extra_float_digits = 3", "client_encoding TO 'UTF8'", "TIME ZONE 'UTC'"
    assert {otto.execute(f"SET {setting}").statusmessage for setting in settings} == {"SET"}
    assert otto.execute("SELECT version()").fetchone()[0].startswith("PostgreSQL 15")
    assert otto.execute("SHOW server_version").fetchone()[0].startswith("15")
    assert otto.execute("-- nothing").pgresult.status == psycopg.pq.ExecStatus.EMPTY_QUERY


def test_an_error_skips_the_rest_of_a_pipeline(gateway):
    def run():
        with admin.pipeline():
            admin.execute("SELECT 1 / 0")
            admin.execute("CREATE ROLE skipped")

    with postgres(gateway, new_user(gateway, "ADMIN")) as admin:
        with pytest.raises(psycopg.DatabaseError, match="division by zero"):
            run()
        assert "skipped" not in [row[0] for row in admin.execute("SHOW ROLES")]


def test_a_rollback_is_an_error_only_after_a_change(gateway):
    with postgres(gateway, new_user(gateway, "ADMIN"), autocommit=False) as admin:
        admin.execute("SELECT 1")
        assert admin.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS
        admin.rollback()
        admin.execute("CREATE ROLE committed")
        admin.commit()
        admin.execute("CREATE ROLE not_undone")
        with pytest.raises(psycopg.DatabaseError):
            admin.rollback()
        assert {"committed", "not_undone"} <= {row[0] for row in admin.execute("SHOW ROLES")}


@both_encodings
def test_a_cancel_needs_the_connections_secret_and_stops_only_its_statement(gateway, binary):
    with ThreadPoolExecutor() as pool, postgres(gateway, "ana") as ana:
        ana.execute("SET statement_timeout = '60s'")
        running = pool.submit(ana.execute, ENDLESS_WORK, binary=binary)
        assert not wait([running], 0.3).done
        with raw(gateway.postgres_port) as stranger:
            stranger.sendall(b"".join(number.to_bytes(4) for number in [16, 80877102, ana.info.backend_pid, 0]))
            read_to_end(stranger)
        assert not wait([running], 0.3).done
        for _ in range(20):
            ana.cancel_safe()
            if wait([running], 1).done:
                break
        assert isinstance(running.exception(0), errors.QueryCanceled)
        ana.cancel_safe()
        assert ana.execute("SELECT 1").fetchall() == [(1,)]


def test_a_connection_sets_its_own_statement_timeout(gateway):
    with postgres(gateway, "ana") as ana:
        ana.execute("SET statement_timeout = 200")
        with pytest.raises(errors.QueryCanceled):
            ana.execute(ENDLESS_WORK)


def with_asyncpg(gateway, user, work):
    async def run():
        connection = await asyncpg.connect(host="127.0.0.1", port=gateway.postgres_port, user=user, password=PASSWORD)
        try:
            return await work(connection)
        finally:
            await connection.close()

    return asyncio.run(run())


def test_asyncpg_learns_the_types_of_parameters_and_results(gateway):
    async def work(otto):
        statement = await otto.prepare(
            "SELECT name, born FROM people WHERE id > $1 AND born < $2 AND ssn = $3 LIMIT $4"
        )
        assert [kind.name for kind in statement.get_parameters()] == ["int8", "date", "text", "int8"]
        assert [column.type.name for column in statement.get_attributes()] == ["text", "date"]
        assert tuple(await statement.fetchrow(0, date(1960, 1, 1), SSNS[1], 1)) == ("Li Wick", date(1950, 12, 31))
        assert await otto.fetchval("SELECT id FROM people WHERE ssn = lookup($1)", SSNS[0]) == 1
        assert await otto.fetchval("SELECT $1::int + 1", 1) == 2

    with_asyncpg(gateway, "otto", work)


def test_asyncpg_sends_and_receives_arrays_of_text(gateway):
    async def work(otto):
        assert await otto.fetchval("SELECT ['a', 'b']") == ["a", "b"]
        assert await otto.fetchval("SELECT min(id) FROM people WHERE region = ANY($1::text[])", ["north", "x"]) == 1

    with_asyncpg(gateway, "otto", work)


def test_asyncpg_reads_two_portals_in_turns(gateway):
    async def work(ana):
        async with ana.transaction():
            first, second = [await ana.cursor("SELECT id FROM crowd ORDER BY id") for _ in range(2)]
            assert [row[0] for cursor in [first, second, first] for row in await cursor.fetch(2)] == [0, 1, 0, 1, 2, 3]
            assert [row[0] for row in await second.fetch(CROWD)] == list(range(2, CROWD))

    with_asyncpg(gateway, "ana", work)


def test_a_user_has_at_most_256_running_statements(gateway):
    async def work(connection):
        async with connection.transaction():
            started = 0
            with contextlib.suppress(asyncpg.PostgresError):
                while started < 300:
                    await (await connection.cursor("SELECT * FROM range(100000000)")).fetch(1)
                    started += 1
            with postgres(gateway, "ana") as ana:
                assert (started, ana.execute("SELECT 1").fetchall()) == (256, [(1,)])
        assert await connection.fetchval("SELECT 1") == 1

    with_asyncpg(gateway, new_user(gateway), work)


@pytest.mark.parametrize(("padding", "most"), [(0, 1000), (1_000_000, 67)], ids=["count", "bytes"])
def test_a_connections_prepared_statements_are_limited(gateway, padding, most):
    sql = b"SELECT '%s'" % (b"x" * padding)
    with postgres(gateway, "ana") as ana:
        results = (ana.pgconn.prepare(b"s%d" % number, sql) for number in range(most + 1))
        taken = sum(result.status == psycopg.pq.ExecStatus.COMMAND_OK for result in results)
        assert most - 1 <= taken <= most
        ana.execute("DEALLOCATE ALL")
        assert ana.execute("SELECT 1", prepare=True).fetchall() == [(1,)]


def test_sqlalchemy_reflects_and_pandas_reads(gateway):
    engine = sa.create_engine(f"postgresql+psycopg://nora:{PASSWORD}@127.0.0.1:{gateway.postgres_port}/any")
    inspector, tables = sa.inspect(engine), sa.MetaData()
    assert (inspector.default_schema_name, inspector.get_view_names()) == ("public", [])
    assert "public" in inspector.get_schema_names()
    assert [inspector.has_table(name) for name in ["people", "audit_log"]] == [True, False]
    tables.reflect(engine)
    people = tables.tables["people"]
    assert sorted(tables.tables) == ["crowd", "people"]
    assert [(column.name, str(column.type).lower()) for column in people.columns] == list(NORAS_COLUMNS.items())

    chosen = sa.select(people.c.name).where(people.c.born > date(1986, 1, 1), people.c.id.in_([1, 2, 3])).limit(5)
    assert pd.read_sql(chosen, engine).to_dict("list") == {"name": ["Zoë Marlun"]}
    assert pd.read_sql("people", engine)["name"].tolist() == ["Zoë Marlun", "Omar Fen"]
    assert pd.read_sql("SELECT count(*) AS n FROM crowd", engine).to_dict("list") == {"n": [CROWD // 3]}
    engine.dispose()
