"""Data on S3, and the catalog on each database with several gateways."""

import contextlib
import io
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT
from lake import PASSWORD, RULES, login, people, protect
from servers import DATABASE_PASSWORD, SECRET_KEY, Bucket, free_ports, share_catalog

import cloakroom

pytest_plugins = ["lake", "servers"]

COLUMNS = ["--no-scan", *(f"--column={column}={rule}" for column, rule in RULES.items())]
CASES = ROOT / "tests" / "gateway" / "cases"


@pytest.fixture
def bucket(cr, s3_server):
    return Bucket(s3_server, cr)


@pytest.fixture(params=["sqlite", "postgres"])
def catalog(request, cr):
    """Gives `cr` a catalog, and runs SQL behind its back."""
    if request.param == "postgres":
        share_catalog(cr, request.getfixturevalue("postgres_server"), cr.folder / "tables")
        database = psycopg.connect(cr.extra_environment["CLOAKROOM_CATALOG"], autocommit=True)
    else:
        cr("init")
        database = sqlite3.connect(cr.home / "catalog.db", isolation_level=None, timeout=60)
    with contextlib.closing(database):
        yield database.execute


def parquet(table):
    file = io.BytesIO()
    pq.write_table(table, file, row_group_size=100)
    return file.getvalue()


def by_id(table):
    return sorted(table.to_pylist(), key=lambda row: row["id"])


def add_loader(cr):
    protect(cr, "people", people(0, 10), RULES)
    cr("sql", f"CREATE USER lee PASSWORD '{PASSWORD}'; GRANT SELECT, INSERT, DELETE ON people TO lee")
    cr("sql", "".join(f"GRANT TOKENIZE ON ELEMENT {element} TO lee;" for element in RULES))


def test_objects_prefixes_globs_and_partitions_are_inputs(cr, bucket):
    keys = ["in/year=2025/a b+é.parquet", "in/year=2026/b.parquet", "in/year=2026/c.parquet", "inner/d.parquet"]
    for number, key in enumerate(keys):
        bucket.put(key, parquet(people(number * 300, number * 300 + 300)))
    bucket.put("in/_SUCCESS", b"")
    bucket.put("people.csv", "id,ssn\n1,900-12-3456\n")
    assert b'"ssn"' in cr("scan", f"{bucket.url}/people.csv").stdout
    for name, location, start, stop in [
        ("one", keys[0], 0, 300),
        ("prefix", "in/", 0, 900),
        ("bare", "in", 0, 900),
        ("glob", "in/*/[bc].parquet", 300, 900),
    ]:
        cr("protect", f"{bucket.url}/{location}", "--table", name, *COLUMNS)
        assert by_id(cr.revealed(name).select(range(6))) == people(start, stop).to_pylist()
    assert cr.rows("SELECT year, count(*) FROM prefix GROUP BY 1 ORDER BY 1") == [(2025, 300), (2026, 600)]
    for missing in ["in/none.parquet", "none/", "in/*.orc"]:
        assert missing.rstrip("/") in cr.fails("protect", f"{bucket.url}/{missing}", "--table", "none")


@pytest.mark.parametrize("out", ["safe.parquet", "safe.avro", "safe.orc", "safe.csv", "safe.jsonl", "safe/"])
def test_outputs_come_back_and_show_nothing(cr, bucket, out):
    source, target = cr.write("people.parquet", parquet(people(0, 1000))), f"{bucket.url}/{out}"
    cr("protect", source, "--out", target, *COLUMNS)
    assert not any(b"901-00-0000" in bucket.get(key) for key in bucket.names())
    assert all(key.startswith(out) for key in bucket.names())
    cr("unprotect", target, "--out", f"{bucket.url}/clear.parquet")
    assert pq.read_table(io.BytesIO(bucket.get("clear.parquet"))).to_pylist() == people(0, 1000).to_pylist()
    before = {key: bucket.get(key) for key in bucket.names()}
    assert out.rstrip("/") in cr.fails("protect", source, "--out", target, *COLUMNS)
    assert {key: bucket.get(key) for key in bucket.names()} == before


def test_a_large_output_appears_whole_or_not_at_all(cr, bucket):
    lines = "id,note\n" + "".join(f"{n},{n:x>2000}\n" for n in range(10_000))
    options = ["--out", f"{bucket.url}/big.csv", "--no-scan", "--no-encrypt", "--column=id=small"]
    cr("sql", "CREATE ELEMENT small AS integer (min = 0, max = 2000000)")
    assert "id" in cr.fails("protect", cr.write("bad.csv", lines + "-1,late\n"), *options)
    assert bucket.names() == []
    assert bucket.unfinished_uploads() == []
    cr("protect", cr.write("good.csv", lines), *options)
    assert cr("unprotect", f"{bucket.url}/big.csv", "--out", "-").stdout.decode() == lines
    cr("protect", cr.write("short.csv", "id,note\n1,x\n"), *options, "--overwrite")
    assert cr("unprotect", f"{bucket.url}/big.csv", "--out", "-").stdout == b"id,note\n1,x\n"


def test_an_attached_prefix_follows_its_objects(cr, bucket, serve):
    bucket.put("lake/day=1/a.parquet", parquet(people(0, 300)))
    cr("attach", "legacy", f"{bucket.url}/lake/", *COLUMNS)
    cr("sql", f"CREATE USER ana PASSWORD '{PASSWORD}'; GRANT SELECT ON legacy TO ana")
    table = login(serve(), "ana").table("legacy", ["day", "ssn"])
    assert table.to_arrow()["ssn"][0].as_py() == cr("tokenize", "ssn", stdin="900-00-0000").stdout.decode().strip()
    bucket.put("lake/day=2/b.parquet", parquet(people(300, 400)))
    bucket.put("lake/day=1/a.parquet", parquet(people(0, 200)))
    assert table.to_arrow()["day"].to_pylist() == [1] * 200 + [2] * 100
    cr("sql", "DROP TABLE legacy")
    assert len(bucket.names()) == 2


@pytest.mark.parametrize("harm", ["changed", "cut", "swapped", "missing"])
def test_a_harmed_object_of_a_table_gives_an_error(cr, bucket, postgres_server, harm):
    share_catalog(cr, postgres_server, f"{bucket.url}/tables")
    protect(cr, "people", people(0, 500), RULES)
    protect(cr, "people", people(500, 1000))
    assert by_id(cr.revealed("people")) == people(0, 1000).to_pylist()
    first, second = stored = [name for name in bucket.names("tables/") if name.endswith(".parquet")]
    content = bucket.get(first)
    assert b"north" not in content
    assert not cr.home.exists()
    harmed = {"changed": content[:99] + bytes([content[99] ^ 1]) + content[100:], "cut": content[:-9]}
    if harm == "missing":
        bucket.delete(first)
    else:
        bucket.put(first, harmed.get(harm) or bucket.get(second))
    assert SECRET_KEY not in cr.fails("sql", "SELECT * FROM people")
    cr("sql", "DROP TABLE people")
    assert set(stored).isdisjoint(bucket.names())


def test_wrong_settings_are_errors_that_show_no_secret(cr, bucket, postgres_server):
    bucket.put("people.csv", "id\n1\n")
    share_catalog(cr, postgres_server, f"{bucket.url}/tables")
    working, [closed] = dict(cr.extra_environment), free_ports(1)
    url = working["CLOAKROOM_CATALOG"]
    for change, cause in [
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET_KEY}-wrong"}, "refused the credentials"),
        ({"CLOAKROOM_TABLES": None}, "CLOAKROOM_TABLES"),
        ({"CLOAKROOM_ROOT_KEY": cr.folder / "missing.key"}, "key"),
        ({"CLOAKROOM_CATALOG": url.replace("@", "-wrong@")}, "password"),
        ({"CLOAKROOM_CATALOG": f"postgres://keeper:{DATABASE_PASSWORD}@127.0.0.1:{closed}/none"}, "catalog"),
    ]:
        cr.extra_environment = working | change
        message = cr.fails("protect", f"{bucket.url}/people.csv", "--table", "people")
        assert cause in message
        assert SECRET_KEY not in message
        assert DATABASE_PASSWORD not in message


def test_a_gateway_outlives_its_database_connections(cr, serve, postgres_server):
    share_catalog(cr, postgres_server, cr.folder / "tables")
    add_loader(cr)
    conn = login(serve(), "lee")
    with psycopg.connect(cr.extra_environment["CLOAKROOM_CATALOG"], autocommit=True) as database:
        others = "datname = current_database() AND pid != pg_backend_pid()"
        assert database.execute(
            f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE {others}"
        ).rowcount
    assert conn.write("people", people(10, 20)) == 10
    assert conn.table("people").to_arrow().num_rows == 20
    cr("audit", "--verify")


def test_concurrent_appends_and_grants_all_land(cr, catalog, serve):
    add_loader(cr)
    cr("sql", "GRANT ADMIN TO lee")
    gateways = [serve(), serve()]
    connections = [login(gateway, "lee") for gateway in gateways]

    def work(number):
        conn = connections[number % 2]
        conn.write("people", people(number * 10, number * 10 + 10))
        conn.sql(f"CREATE USER user{number}; GRANT SELECT ON people TO user{number} WHERE id < {number}")

    with ThreadPoolExecutor(8) as pool:
        command = pool.submit(protect, cr, "people", people(170, 180))
        list(pool.map(work, range(1, 17)))
        command.result()
    for conn in connections:
        assert sorted(conn.table("people", ["id"]).to_arrow()["id"].to_pylist()) == list(range(180))
        assert sum("user" in str(row.values()) for row in conn.sql("SHOW GRANTS").to_arrow().to_pylist()) == 16
    assert [gateway.stop() for gateway in gateways] == [0, 0]
    cr("audit", "--verify")
    [(count, last)] = cr.rows("SELECT count(*), max(sequence) FROM audit_log")
    assert count == last > 48


def test_a_change_at_one_gateway_holds_at_the_other(cr, catalog, serve):
    add_loader(cr)
    cr("sql", f"CREATE USER boss PASSWORD '{PASSWORD}'; GRANT ADMIN TO boss")
    boss, lee = login(serve(), "boss"), login(serve(), "lee")
    scan = lee.table("people")._scan
    tickets = scan.plan(["id"])

    def redeem():
        return sum(map(len, cloakroom._tickets.read_all(boss._client.gateways, tickets, 0)))

    lee.write("people", people(0, 3), mode="overwrite")
    assert redeem() == 10
    boss.sql("REVOKE SELECT ON people FROM lee")
    with pytest.raises(cloakroom.Denied):
        lee.sql("SELECT count(*) FROM people")
    with pytest.raises(cloakroom.Denied):
        redeem()


def test_a_quota_holds_across_gateways(cr, catalog, serve):
    add_loader(cr)
    cr("sql", "ALTER USER lee QUOTA TOKENIZE 1000")
    connections = [login(serve(), "lee") for _ in range(2)]

    def granted(number):
        with contextlib.suppress(cloakroom.Throttled):
            return len(connections[number % 2].tokenize("ssn", ["900-12-3456"] * 50))
        return 0

    with ThreadPoolExecutor(4) as pool:
        assert 900 <= sum(pool.map(granted, range(40))) <= 1000
    with pytest.raises(cloakroom.Throttled):
        connections[0].write("people", people(10, 200))
    assert cr.rows("SELECT count(*) FROM people") == [(10,)]


def test_a_tampered_catalog_is_not_trusted(cr, catalog, serve):
    add_loader(cr)
    for table in ["records", "head"]:
        catalog(f"CREATE TABLE old_{table} AS SELECT * FROM {table}")
    cr("sql", "REVOKE SELECT ON people FROM lee")
    for table in ["records", "head"]:
        catalog(f"CREATE TABLE new_{table} AS SELECT * FROM {table}")
    first = "(SELECT min(id) FROM records)"
    for edits in [
        [f"DELETE FROM records WHERE id = {first}"],
        [f"UPDATE records SET body = (SELECT body FROM records ORDER BY id DESC LIMIT 1) WHERE id = {first}"],
        ["DELETE FROM records", "INSERT INTO records SELECT * FROM old_records"],
        ["UPDATE head SET seal = (SELECT seal FROM old_head)"],
        ["INSERT INTO head SELECT * FROM old_head"],
    ]:
        for edit in edits:
            catalog(edit)
        assert "changed outside" in cr.fails("sql", "--as", "lee", "SELECT * FROM people")
        for table in ["records", "head"]:
            catalog(f"DELETE FROM {table}")
            catalog(f"INSERT INTO {table} SELECT * FROM new_{table}")
    assert "permission denied" in cr.fails("sql", "--as", "lee", "SELECT * FROM people")


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM audit WHERE first = (SELECT min(first) FROM audit)",
        "DELETE FROM audit WHERE first = (SELECT max(first) FROM audit)",
        "UPDATE audit SET body = (SELECT body FROM audit ORDER BY first DESC LIMIT 1)",
    ],
    ids=["first", "last", "replaced"],
)
def test_a_tampered_audit_log_fails_its_check(cr, catalog, edit):
    cr("sql", "CREATE ROLE a; CREATE ROLE b; CREATE ROLE c")
    cr("audit", "--verify")
    catalog(edit)
    assert "audit" in cr.fails("audit", "--verify")


@pytest.mark.parametrize("case", sorted({path.name for path in CASES.iterdir()} - {"setup.slt"}))
def test_the_policy_cases_hold_through_a_gateway(cr, catalog, case, monkeypatch):
    """tests/gateway/cases.rs describes these files."""
    for name, setting in cr.environment.items():
        monkeypatch.setenv(name, setting)
    connections = {}

    def run(user, sql):
        """Whether it ran, and its rows or its error."""
        try:
            if user not in connections:
                connections[user] = running.enter_context(cloakroom.local(user=None if user == "operator" else user))
            rows = connections[user].sql(sql, tokens_as_text=False).to_arrow()
        except cloakroom.Error as error:
            return False, [str(error)]
        return True, [" | ".join(map(spell, row)) for row in zip(*rows.columns, strict=True)]

    with contextlib.ExitStack() as running:
        for record in "\n".join((CASES / name).read_text() for name in ["setup.slt", case]).split("\n\n"):
            header, *body = [line for line in record.splitlines() if line and not line.startswith("#")] or ["as  "]
            verb, subject, detail = [*header.split(" ", 2), ""][:3]
            if verb == "load":
                table, file = subject.partition(".")[0], cr.write(subject, "\n".join(body))
                options = ["--append"] if run("operator", f"DESCRIBE {table}")[0] else []
                options += [f"--column={rule}" for rule in detail.split(", ") if "=" in rule]
                cr("protect", file, "--table", table, "--no-scan", *options)
                continue
            check, _, text = detail.partition(" ")
            for user in filter(None, subject.split(",")):
                for sql in body if check else []:
                    ran, lines = run(user, sql)
                    shown = text in "\n".join(lines)
                    assert shown and not ran if check == "error" else not shown, (header, sql, lines)
                if not check:
                    sql, dashes, expected = "\n".join(body).partition("\n----")
                    ran, lines = run(user, sql)
                    order = list if "ORDER BY" in sql else sorted
                    assert ran, (header, sql, lines)
                    assert not dashes or order(lines) == order(expected.splitlines()[1:]), (header, sql)


def spell(cell):
    """As Arrow's Rust library prints it."""
    if not cell.is_valid:
        return "NULL"
    if isinstance(cell, pa.StructScalar):
        return "{" + ", ".join(f"{name}: {spell(member)}" for name, member in cell.items()) + "}"
    if isinstance(cell, pa.ListScalar):
        return f"[{', '.join(map(spell, cell))}]"
    return str(cell).lower() if isinstance(cell, pa.BooleanScalar) else str(cell)
