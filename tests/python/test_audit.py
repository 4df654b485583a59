"""What the audit log records, when, and how it shows tampering."""

import contextlib
import json
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from clients import (
    ENDLESS_ROWS,
    PASSWORD,
    SSNS,
    Refused,
    api_key,
    eventually,
    from_arrow,
    new_user,
    ok,
    post,
    problem,
)

TWO_SSNS = {"element": "ssn", "values": SSNS[:2]}
REVEAL = {"sql": "SELECT ssn FROM people"}


def records(cr, *options):
    return from_arrow(cr("audit", "--output", "arrow", *options).stdout).to_pylist()


def awaited(cr, count, *options):
    """The records that match, once there are that many."""
    return eventually(lambda: len(found := records(cr, *options)) >= count and found)


def picked(found, *names):
    return [tuple(record[name] for name in names) for record in found]


def edit(cr, script):
    with contextlib.closing(sqlite3.connect(cr.home / "catalog.db", timeout=60)) as database:
        database.executescript(script)


def test_logins_statements_reveals_and_denials_are_recorded(gateway, connect, protocol):
    user = new_user(gateway, "SELECT ON people", "REVEAL ON people (ssn)", "LOOKUP ON people (name)")
    start = datetime.now(UTC)
    with pytest.raises(Refused):
        connect(gateway, user, "wrong")
    client = connect(gateway, user)
    client.rows("SELECT id FROM people WHERE name = lookup('Li Wick')")
    client.rows("SELECT ssn, name FROM people WHERE id < $1", 3)
    for sql in ["SELECT * FROM crowd", "SELECT 1 / (id - 1) FROM people"]:
        with pytest.raises(Refused):
            client.rows(sql)

    awaited(gateway.cr, 1, "--user", user, "--action", "statement", "--outcome", "failed")
    found = records(gateway.cr, "--user", user)
    assert all(re.fullmatch(rf"{protocol} 127\.0\.0\.1:\d+", record["client"]) for record in found)
    assert all(start <= record["time"] <= datetime.now(UTC) for record in found)
    wrong, right, lookup, started, finished, denied, failed = (
        record for record in found if record["outcome"] != "ok" or record["rows"] or record["action"] == "login"
    )
    assert picked([wrong, right, lookup, started, finished, denied, failed], "action", "outcome") == [
        ("login", "denied"),
        ("login", "ok"),
        ("statement", "ok"),
        ("reveal", "started"),
        ("statement", "ok"),
        ("statement", "denied"),
        ("statement", "failed"),
    ]
    assert picked([lookup], "tables", "elements", "looked_up", "rows") == [(["people"], ["name"], 1, 1)]
    assert started["request"] == finished["request"] != lookup["request"]
    assert started["revealed"] == finished["revealed"] == ["people.ssn"]
    assert (sorted(finished["columns"]), finished["rows"]) == (["people.id", "people.name", "people.ssn"], 2)


def test_calls_and_changes_are_recorded_with_their_counts(gateway):
    user = new_user(gateway, "TOKENIZE, REVEAL ON ELEMENT ssn", "ADMIN")
    key = api_key(gateway, user)
    ok(post(gateway, key, "/v1/tokenize", TWO_SSNS))
    problem(post(gateway, key, "/v1/tokenize", TWO_SSNS | {"element": "name"}), 403)
    ok(post(gateway, key, "/v1/detokenize", TWO_SSNS))
    ok(post(gateway, key, "/v1/sql", {"sql": "GRANT SELECT ON people TO eve WHERE id < 0"}))
    found = [record for record in awaited(gateway.cr, 4, "--user", user) if record["action"] != "login"]
    assert [(r["action"], r["outcome"], r["tokenized"] or 0, r["detokenized"] or 0) for r in found] == [
        ("tokenize", "ok", 2, 0),
        ("tokenize", "denied", 0, 0),
        ("detokenize", "ok", 0, 2),
        ("change", "ok", 0, 0),
    ]
    assert {record["credential"] for record in found} == {f"api key key_of_{user}"}
    assert found[0]["elements"] == found[2]["elements"] == ["ssn"]
    assert found[3]["statement"] == "GRANT SELECT ON people TO eve WHERE id < ?"


def test_a_result_that_is_abandoned_is_recorded_as_cancelled(gateway, connect):
    user = new_user(gateway)
    with contextlib.closing(connect(gateway, user).pieces(ENDLESS_ROWS)) as pieces:
        next(pieces)
    [record] = awaited(gateway.cr, 1, "--user", user, "--outcome", "cancelled")
    assert record["rows"] > 0


def test_the_local_command_is_recorded_too(cr):
    source = cr.write("a.csv", "id,ssn\n1,900-12-3456\n2,900-98-7654\n")
    cr("protect", source, "--table", "a")
    cr("protect", source, "--out", "safe.parquet")
    cr("unprotect", "safe.parquet", "--out", "-")
    cr("attach", "b", source)
    cr("keys", "file-key", "safe.parquet")
    cr("detokenize", "ssn", stdin=cr("tokenize", "ssn", stdin=SSNS[0]).stdout)
    cr("sql", "CREATE USER ana")
    cr.fails("sql", "--as", "ana", "SELECT * FROM a")
    found = records(cr)
    assert [record["sequence"] for record in found] == list(range(1, len(found) + 1))
    assert set(picked(found, "client", "credential")) == {("cli", "root key")}
    done = {record["action"]: record for record in found if picked([record], "user", "outcome") == [("operator", "ok")]}
    assert done.keys() >= {"protect", "unprotect", "attach", "file_key", "tokenize", "detokenize", "change"}
    assert (done["protect"]["rows"], done["unprotect"]["rows"], done["tokenize"]["tokenized"]) == (2, 2, 1)
    started = [record["request"] for record in records(cr, "--action", "reveal", "--outcome", "started")]
    assert started == [done["unprotect"]["request"], done["detokenize"]["request"]]
    assert picked(records(cr, "--user", "ana"), "action", "outcome") == [("statement", "denied")]


def test_no_record_holds_a_value_a_parameter_or_a_password(stocked, serve):
    stocked("sql", "GRANT ADMIN TO otto")
    gateway = serve()
    statements = [
        "SELECT ssn FROM people WHERE ssn = 'MARKER' OR id = 7654321 OR name = $$MARKER$$ /* MARKER */ -- MARKER",
        "SELECT E'MARKER', N'MARKER', X'7654321a', 7654321.5, 1 AS marker FROM people",
        'SELECT * FROM people WHERE name = "MARKER"',
        "SELECT * FROM marker",
        "SELECT marker(id), CAST(ssn AS INT) FROM people",
        "SELECT CAST(ssn AS INT) FROM people",
        "SELECT 'MARKER",
        "MARKER",
        "CREATE USER kim PASSWORD 'MARKER' WITH (region = 'MARKER')",
        "ALTER USER kim PASSWORD MARKER",
    ]
    for sql in statements:
        post(gateway, "otto", "/v1/sql", {"sql": sql})
    ok(post(gateway, "otto", "/v1/sql", {"sql": "SELECT $1", "params": ["MARKER"]}))
    for name in ["MARKER", "sam"]:
        problem(post(gateway, (name, "MARKER"), "/v1/login"), 401)
    ok(post(gateway, "loader", "/v1/tokenize", {"element": "name", "values": ["MARKER"]}))
    problem(post(gateway, "loader", "/v1/tokenize", {"element": "MARKER", "values": ["MARKER"]}), 403)
    problem(post(gateway, "loader", "/v1/loads", {"table": "MARKER", "mode": "append"}), 403)
    assert gateway.stop() == 0

    found = records(stocked)
    assert len({r["request"] for r in found if r["user"] == "otto" and r["action"] != "login"}) == len(statements) + 1
    assert picked(records(stocked, "--action", "login", "--outcome", "denied"), "user") == [(None,), ("sam",)]
    text = str([record | {"request": None} for record in found]) + gateway.log
    assert re.findall(f"marker|7654321|900-12|{PASSWORD}", text, re.IGNORECASE) == []
    assert not re.search(b"otto|people|SELECT", stocked.stored_bytes())


def test_a_reveals_record_is_on_disk_before_its_data_leaves(stocked, serve, connect):
    gateway = serve()
    pieces = connect(gateway, "otto").pieces("SELECT ssn FROM people, range(1000000000000)")
    next(pieces)
    gateway.kill()
    with pytest.raises(Refused):
        list(pieces)
    assert picked(records(stocked, "--action", "reveal"), "user", "outcome", "revealed") == [
        ("otto", "started", ["people.ssn"])
    ]
    stocked("audit", "--verify")


def test_every_answered_detokenize_call_survives_kill_9(stocked, serve):
    gateway = serve()
    key = api_key(gateway, "loader")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: ok(post(gateway, key, "/v1/detokenize", TWO_SSNS)), range(100)))
        gateway.kill()
    assert [record["detokenized"] for record in records(stocked, "--action", "detokenize")] == [2] * 100


def test_nothing_is_revealed_or_changed_while_the_log_cannot_be_written(stocked, serve):
    gateway, plain = serve(), {"sql": "SELECT 1"}
    ok(post(gateway, "otto", "/v1/sql", plain))
    edit(stocked, "CREATE TRIGGER broken BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'no room'); END")
    problem(post(gateway, "otto", "/v1/sql", REVEAL), 503)
    problem(post(gateway, "loader", "/v1/detokenize", TWO_SSNS), 503)
    problem(post(gateway, "otto", "/v1/sql", plain), 503)
    for command in [["sql", "--as", "otto", REVEAL["sql"]], ["detokenize", "ssn"], ["sql", "GRANT ADMIN TO eve"]]:
        done = stocked.attempt(*command, stdin=SSNS[0])
        assert (done.returncode, done.stdout) == (1, b"")
    edit(stocked, "DROP TRIGGER broken")
    eventually(lambda: post(gateway, "otto", "/v1/sql", REVEAL).is_success)
    assert stocked.rows("SHOW GRANTS FOR eve") == []
    stocked("audit", "--verify")


def test_gateways_and_commands_at_once_keep_one_chain(stocked, serve):
    gateways = [serve(), serve()]
    with ThreadPoolExecutor(8) as pool:
        commands = [pool.submit(stocked, "sql", f"CREATE ROLE role{number}") for number in range(4)]
        list(pool.map(lambda n: ok(post(gateways[n % 2], "loader", "/v1/tokenize", TWO_SSNS)), range(60)))
    assert [command.result().returncode for command in commands] + [each.stop() for each in gateways] == [0] * 6
    found = records(stocked)
    assert [record["sequence"] for record in found] == list(range(1, len(found) + 1))
    assert sum(record["action"] == "tokenize" for record in found) == 60
    assert re.search(r"\d+ records.*[0-9a-f]{64}", stocked("audit", "--verify").stdout.decode(), re.DOTALL)


@pytest.mark.parametrize(
    ("script", "block"),
    [
        ("UPDATE audit SET body = (SELECT body FROM audit WHERE first = {b}) WHERE first = {a}", "a"),
        ("UPDATE audit SET body = substr(body, 2) WHERE first = {a}", "a"),
        ("UPDATE audit SET link = zeroblob(32) WHERE first = {a}", "a"),
        ("UPDATE audit SET at = at - 1 WHERE first = {a}", "a"),
        ("UPDATE audit SET count = count + 1 WHERE first = {a}", "a"),
        ("DELETE FROM audit WHERE first = {a}", "a"),
        ("DELETE FROM audit WHERE first = {start}", "start"),
        ("DELETE FROM audit WHERE first >= {b}", "b"),
        ("DELETE FROM audit", "start"),
        (
            "UPDATE audit SET first = first - {a} - {b} WHERE first IN ({a}, {b}); UPDATE audit SET first = abs(first)",
            "a",
        ),
        ("DELETE FROM audit WHERE first >= {b}; DELETE FROM audit_head", None),
        ("DELETE FROM audit; DELETE FROM audit_head", None),
    ],
)
def test_an_edited_log_fails_verification_at_the_first_bad_record(stocked, script, block):
    with contextlib.closing(sqlite3.connect(stocked.home / "catalog.db")) as database:
        firsts = [first for (first,) in database.execute("SELECT first FROM audit ORDER BY first")]
    blocks = {"start": firsts[0], "a": firsts[10], "b": firsts[11]}
    edit(stocked, script.format(**blocks))
    cause = rf"record {blocks[block]}\b" if block else "audit"
    assert re.search(cause, stocked.fails("audit", "--verify"))
    stocked.attempt("sql", "CREATE ROLE later")
    assert re.search(cause, stocked.fails("audit", "--verify"))
    assert "audit" in stocked.fails("sql", "SELECT count(*) FROM audit_log")


def test_the_log_is_searched_by_each_option(stocked):
    for user, table in [("ana", "people"), ("ana", "crowd"), ("eve", "people"), ("sam", "people")]:
        stocked.attempt("sql", "--as", user, f"SELECT ssn FROM {table} LIMIT 1")
    searches = {
        "--user ana": ["ana", "ana"],
        "--user ANA --table crowd": ["ana"],
        "--action reveal --since 1h": ["sam"],
        "--outcome denied --since 2001-01-01 --until 2999-01-01T00:00:00Z": ["eve"],
        "--table people --outcome ok --last 2": ["ana", "sam"],
        "--until 2001-01-01": [],
        "--since 2999-01-01": [],
        "--user x'--": [],
    }
    assert {words: [r["user"] for r in records(stocked, *words.split())] for words in searches} == searches
    assert stocked("audit", "--last", 1, "--output", "csv").stdout.startswith(b"sequence,time,request,user,credential,")
    assert stocked.attempt("audit", "--action", "revael").returncode != 0


@pytest.mark.parametrize("where", ["local", "remote"])
def test_following_prints_each_record_once_as_it_arrives(gateway, where):
    user, cr = new_user(gateway, "TOKENIZE ON ELEMENT ssn", "SELECT ON audit_log"), gateway.cr
    if where == "remote":
        cr = cr.remote(gateway.url, user=user, password=PASSWORD)
    with cr.start("audit", "--follow", "--user", user, "--action", "tokenize", "--output", "json") as follower:
        try:
            for count in [1, 2, 3]:
                ok(post(gateway, user, "/v1/tokenize", {"element": "ssn", "values": ["1"] * count}))
                assert json.loads(follower.stdout.readline())["tokenized"] == count
        finally:
            follower.kill()


def test_auditors_query_the_log_under_ordinary_grants_and_nobody_writes_to_it(gateway):
    cr, auditor, subject = gateway.cr, new_user(gateway), new_user(gateway, "SELECT, REVEAL ON people")
    sql = """SELECT "user", count(*) FROM audit_log
        WHERE action = 'reveal' AND array_has(revealed, 'people.ssn') GROUP BY 1"""
    problem(post(gateway, auditor, "/v1/sql", {"sql": sql}), 403)
    cr("sql", f"""GRANT SELECT ON audit_log TO {auditor} WHERE "user" = '{subject}'""")
    cr("sql", f"DENY SELECT ON audit_log (client) TO {auditor}")
    for user in ["otto", subject]:
        cr.rows(REVEAL["sql"], user)
    assert cr.rows(sql, auditor) == [(subject, 1)]
    assert "client" not in cr.query("SELECT * FROM audit_log", auditor).column_names

    source = cr.write("forged.csv", "sequence\n1\n")
    writes = [["sql", "DROP TABLE audit_log"], ["sql", "DELETE FROM audit_log"], ["attach", "audit_log", source]]
    writes += [["protect", source, "--table", "audit_log", *mode] for mode in [[], ["--append"]]]
    assert [cr.attempt(*write).returncode for write in writes] == [1] * 5
    cr.attempt("sql", f"GRANT INSERT ON audit_log TO {auditor}")
    assert post(gateway, auditor, "/v1/loads", {"table": "audit_log", "mode": "append"}).status_code in [400, 403]
