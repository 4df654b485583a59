"""Erasing people, exporting pseudonyms, and finding who was shown a value."""

import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clients import ARROW, bearer, eventually, from_arrow, ok, post_arrow, problem
from homes import CSV, ROWS, RULES, add_people, converted, elsewhere, meanwhile, people, said
from others import read_avro, read_csv
from teams import NORTH, PEOPLE, TOKENIZE, WRITE

ANA, LI, OMAR = (row[1] for row in PEOPLE[:3])
HEADER = "id,ssn,name,region,y\n"


def erase(cr, element, *values, options=()):
    return said(cr("erase", element, *options, stdin="".join(f"{value}\n" for value in values)))


def line_of(text, name):
    [line] = [line for line in text.splitlines() if name in line.replace(":", " ").split()]
    return line


# Erasure


def test_a_person_leaves_every_table_and_the_disk(db):
    cr, [(token,)] = db.cr, db("SELECT ssn FROM people WHERE id = 1")
    family = [{"id": 1, "head": {"ssn": ANA}}, {"id": 2, "kin": [LI, None, ANA]}, {"id": 3, "kin": [LI]}, {"id": 4}]
    source = cr.write("family.jsonl", "\n".join(map(json.dumps, family)))
    cr("protect", source, "--table=family", "--no-scan", "--column=head.ssn=ssn", "--column=kin=ssn")
    db("CREATE MATERIALIZED VIEW copy AS SELECT id, ssn FROM people")
    db("CREATE TABLE pairs (id INT PRIMARY KEY, a TEXT PROTECTED WITH ssn, b BIGINT PROTECTED WITH ssn)")
    db(f"INSERT INTO pairs VALUES (1, '{ANA}', NULL), (2, NULL, 900111111), (3, '{LI}', NULL), (4, '{LI}', NULL)")
    db("UPDATE pairs SET _acl = ['legal'] WHERE id IN (1, 3); UPDATE pairs SET _expires = '2001-01-01' WHERE id = 2")
    db(f"CREATE TABLE phones (id INT, phone TEXT PROTECTED WITH phone); INSERT INTO phones VALUES (1, '{ANA}')")
    db("GRANT SELECT ON pairs TO clear")

    report = erase(cr, "ssn", ANA, "900-99-9999", ANA)
    counts = {"people": "1", "family": "2", "copy": "1", "pairs": "2"}
    assert all(count in line_of(report, table).split() for table, count in counts.items())
    assert ANA not in report + said(cr("audit"))
    left = [db.ids(table) for table in ["people", "family", "copy", "pairs", "phones"]]
    assert left == [[2, 3, 4], [3, 4], [2, 3, 4], [3, 4], [1]]
    assert db.clear.ids("pairs") == [4]
    on_disk = str([table.to_pylist() for table in db.on_disk()])
    assert token not in on_disk
    assert token.replace("-", "") not in on_disk
    assert "not ended" not in said(cr("verify"))


@pytest.mark.parametrize(
    ("scheme", "kind", "stored", "other", "asked"),
    [
        ("digits", "TEXT", "'900 11.1111'", "'900-11-1112'", "900111111"),
        ("shape (keep_last = 2)", "TEXT", "'AB-12 34'", "'ab-12 34'", "A B 1234"),
        ("card", "TEXT", "'4111111111111111'", "'4111111111111112'", "4111 1111 1111 1111"),
        ("iban", "TEXT", "'gb82 west 1234 5698 7654 32'", "'GB82WEST12345698765433'", "GB82WEST12345698765432"),
        ("uuid", "TEXT", "'F47AC10B-58CC-4372-A567-0E02B2C3D479'", "'x'", "f47ac10b58cc4372a5670e02b2c3d479"),
        ("email", "TEXT", "'Zoe@Example.org'", "'z.oe@example.org'", "zoe@example.ORG"),
        ("siv", "TEXT", "' Zoë Marlun '", "'ZoëMarlun'", "Zoë Marlun\r"),
        ("siv", "BIGINT", "-42", "42", "-42"),
        ("gcm", "TEXT", "'positive'", "'Positive'", "positive"),
        ("hash", "TEXT", "'900-11-1111'", "'900111111'", "900-11-1111"),
        ("integer", "INT", "42", "-42", " 42"),
        ("decimal", "DECIMAL(9, 2)", "12.50", "1.25", "12.5"),
        ("date", "DATE", "DATE '1990-05-06'", "DATE '1990-06-05'", "1990-05-06"),
    ],
)
def test_two_spellings_are_one_person_and_two_people_are_not(same_db, request, scheme, kind, stored, other, asked):
    name = f"e{request.node.callspec.indices['scheme']}"
    same_db(f"CREATE ELEMENT {name} AS {scheme}; CREATE TABLE {name} (id INT, v {kind} PROTECTED WITH {name})")
    same_db(f"INSERT INTO {name} VALUES (1, {stored}), (2, {other}), (3, NULL)")
    erase(same_db.cr, name, asked)
    assert same_db.ids(name) == [2, 3]
    assert "erased" in same_db.refused(f"INSERT INTO {name} VALUES (4, {stored})")
    assert same_db(f"INSERT INTO {name} VALUES (5, {other})") == 1


def test_a_blank_line_erases_nobody_and_a_bad_one_stops_everything(db):
    db("INSERT INTO people (id, ssn) VALUES (5, ''), (6, '-'), (7, ' '); CREATE ELEMENT age AS integer")
    db("CREATE TABLE ages (id INT, age INT PROTECTED WITH age); INSERT INTO ages VALUES (1, 30)")
    for blank in ["", "\n", " \n", "--\n"]:
        assert db.cr.attempt("erase", "ssn", stdin=blank).returncode in [0, 1]
    error = db.cr.fails("erase", "age", stdin="30\nthirty\n")
    assert "2" in error
    assert "thirty" not in error
    assert "snn" in db.cr.fails("erase", "snn", stdin=ANA)
    assert "100,000" in db.cr.fails("erase", "ssn", stdin=ANA + "".join(f"\n{n}" for n in range(100_000)))
    assert db.cr.attempt("erase", "ssn", ANA).returncode == 2
    assert (db.ids(), db.ids("ages")) == ([1, 2, 3, 4, 5, 6, 7], [1])


def test_a_dry_run_only_counts(db):
    files = db.files()
    assert "2" in line_of(erase(db.cr, "ssn", ANA, OMAR, options=["--dry-run"]), "people").split()
    assert (db.files(), db.people()) == (files, PEOPLE)
    assert db(f"INSERT INTO people (id, ssn) VALUES (9, '{ANA}')") == 1


def test_what_it_cannot_reach_is_listed(cr):
    add_people(cr)("protect", "people.csv", "--out", "safe.avro", *RULES)
    cr("protect", "people.csv", "--out", "names.avro", "--no-scan", "--column=name=name", "--column=ssn=drop")
    cr("attach", "legacy", "people.csv", *RULES)
    cr("export", "SELECT ssn FROM people", "--recipient=acme", "--out=acme.csv")
    cr("export", "SELECT name FROM people", "--recipient=zeta", "--out=zeta.csv")
    today = datetime.now(UTC).date()
    cr("backup", "monday")
    lines = erase(cr, "ssn", ANA).splitlines()
    for place in ["safe.avro", "acme.csv", "monday"]:
        [line] = [line for line in lines if str(cr.folder / place) in line]
        assert str(today) in line or str(datetime.now(UTC).date()) in line
    assert [name for name in ["legacy", "names.avro", "zeta.csv"] if name in str(lines)] == ["legacy"]
    restored = elsewhere(cr)
    restored("restore", cr.folder / "monday")
    assert (people(cr), people(restored)) == (ROWS[1:], ROWS)


def test_tables_that_know_the_person_by_another_element_are_listed(cr):
    add_people(cr)("sql", "CREATE TABLE visits AS SELECT name FROM people")
    assert "Not reached: rows of visits, which share the element name" in erase(cr, "ssn", ANA)
    assert "visits" not in erase(cr, "ssn", ANA)


@pytest.mark.parametrize(
    "arguments", [["erase", "ssn", ANA], ["tokenize", "ssn", ANA], ["sql", f"-- a\nSELECT '{ANA}'"]]
)
def test_a_value_given_as_an_argument_is_not_echoed(cr, arguments):
    refused = cr.attempt(*arguments)
    assert refused.returncode == 2
    assert "standard input" in refused.stderr
    assert ANA not in refused.stderr


def test_an_erased_person_stays_out_of_loads_whatever_is_rotated_until_readmitted(db):
    cr, load = db.cr, ["protect", "night.csv", "--table=people"]
    erase(cr, "ssn", ANA)
    cr("keys", "rotate", "--element=ssn")
    cr.write("night.csv", f"{HEADER}8,900111111,Al,west,0\n9,{LI},Bo,west,0\n")
    for mode, ids in [("--append", [2, 3, 4, 9]), ("--merge-on=id", [2, 3, 4, 9]), ("--replace", [9])]:
        assert "erased" in said(cr(*load, mode))
        assert db.ids() == ids
    cr("protect", "night.csv", "--table=fresh", *RULES)
    cr("protect", "night.csv", "--out=safe.parquet", *RULES)
    assert db.ids("fresh") == [9]
    assert b"900111111" not in cr("unprotect", "safe.parquet", "--out=-").stdout

    started = ok(db.client.post("/v1/loads", json={"table": "people", "mode": "append"}))
    header, rows = {"Cloakroom-Load": started["load"]}, {"id": [10, 11], "ssn": [ANA, LI], "y": [0, 0]}
    rows = pa.table(rows | {"name": ["Al", "Bo"], "region": ["west", "west"]})
    part = ok(post_arrow(db.gateway, header, "/v1/loads/parts", rows))["part"]
    assert ok(db.client.post("/v1/loads/commit", json={"parts": [part]}, headers=header)) == {"rows": 1}
    assert db.ids() == [9, 11]

    erase(cr, "ssn", "900 11 1111", options=["--readmit"])
    cr(*load, "--replace")
    assert db.ids() == [8, 9]


def test_no_statement_stores_an_erased_person(db):
    db.cr("attach", "legacy", db.cr.write("people.csv", CSV), *RULES)
    db(f"CREATE TABLE open (ssn TEXT); INSERT INTO open VALUES ('{ANA}')")
    erase(db.cr, "ssn", ANA)
    for sql in [
        f"INSERT INTO people (id, ssn) VALUES (8, '{LI}'), (9, '{ANA}')",
        "INSERT INTO people (id, ssn) SELECT 9, ssn FROM legacy WHERE id = 1",
        f"UPDATE people SET ssn = '{ANA}' WHERE id = 2",
        f"MERGE INTO people p USING (VALUES (9)) s(id) ON p.id = s.id WHEN NOT MATCHED THEN INSERT (id, ssn) "
        f"VALUES (9, '{ANA}')",
        "CREATE TABLE back AS SELECT * FROM legacy",
        "CREATE MATERIALIZED VIEW back AS SELECT * FROM legacy",
        "ALTER TABLE open ALTER COLUMN ssn PROTECTED WITH ssn",
    ]:
        error = db.refused(sql)
        assert "erased" in error
        assert ANA not in error
    assert db.people() == PEOPLE[1:]


def test_a_load_that_began_before_an_erasure_does_not_bring_the_person_back(db):
    header = {"Cloakroom-Load": ok(db.client.post("/v1/loads", json={"table": "people", "mode": "append"}))["load"]}
    rows = pa.table({"id": [9], "ssn": [ANA], "name": ["Al"], "region": ["west"], "y": [0]})
    part = ok(post_arrow(db.gateway, header, "/v1/loads/parts", rows))["part"]
    erase(db.cr, "ssn", ANA)
    assert db.client.post("/v1/loads/commit", json={"parts": [part]}, headers=header).status_code in [200, 409]
    assert db.people() == PEOPLE[1:]


def test_writers_that_race_with_an_erasure_leave_nobody_behind(db):
    db("CREATE TABLE visits (ssn TEXT PROTECTED WITH ssn)")
    writer = db.user("INSERT ON visits", WRITE, *TOKENIZE)
    steps = [f"INSERT INTO visits VALUES ('{ANA}')", "UPDATE people SET y = y"]
    with meanwhile(*(lambda sql=sql: writer.post(sql) for sql in steps)):
        erase(db.cr, "ssn", ANA)
    assert (db("SELECT * FROM visits"), db.people()) == ([], PEOPLE[1:])


def test_a_file_that_is_still_being_read_goes_when_its_reader_ends(db):
    db("CREATE TABLE wide (ssn TEXT PROTECTED WITH ssn, filler TEXT)")
    others = db.files()
    db("INSERT INTO wide SELECT CAST(900110000 + value AS TEXT), repeat('x', 1000) FROM range(50000)")
    before = db.files() - others
    with db.client.stream("POST", "/v1/sql", json={"sql": "SELECT * FROM wide"}, headers={"Accept": ARROW}) as answer:
        pieces = answer.iter_bytes()
        first = next(pieces)
        assert "read" in erase(db.cr, "ssn", ANA)
        assert db("SELECT count(*) FROM wide") == [(49_999,)]
        assert from_arrow(b"".join([first, *pieces])).num_rows == 50_000
    eventually(lambda: before - db.files())


# Exports


def export(db, sql, recipient="acme"):
    db.cr("export", sql, "--recipient", recipient, "--out=out.parquet", "--overwrite")
    return pq.read_table(db.cr.folder / "out.parquet").to_pydict()


def test_pseudonyms_are_stable_join_and_link_to_nothing(db):
    db("CREATE TABLE other AS SELECT id, ssn AS tin FROM people")
    db("ALTER TABLE other ADD COLUMN phone TEXT PROTECTED WITH phone")
    db(f"UPDATE other SET phone = '{ANA}'")
    sql = "SELECT ssn, name, region FROM people ORDER BY id"
    first, tokens = export(db, sql), db.cr.query(sql).to_pydict()
    assert first["region"] == tokens["region"]
    assert first["ssn"][3] is None
    assert len({len(text) for text in first["ssn"][:3] + first["name"]}) == 1
    other = export(db, "SELECT tin, phone FROM other ORDER BY id")
    assert other["tin"] == first["ssn"]
    assert other["phone"][0] != first["ssn"][0]
    for unrelated in [export(db, sql, "zeta"), tokens]:
        assert {*unrelated["ssn"], *unrelated["name"]} & {*first["ssn"], *first["name"]} == {None}
    for rotation in ["--element=ssn", "--element=name", "--files", "--root"]:
        db.cr("keys", "rotate", rotation)
    eventually(lambda: db.cr.attempt("keys", "destroy", "element/ssn", 1, "--abandon-copies").returncode == 0)
    assert export(db, sql, "ACME") == first
    assert converted(db.cr, "detokenize", "ssn@acme", *first["ssn"][:3]) == [ANA, LI, OMAR]
    db.cr.fails("detokenize", "ssn@zeta", stdin=first["ssn"][0])


def test_every_kind_of_column_is_exported_as_text_without_its_shape(cr):
    rules = {"n": "integer", "born": "date", "note": "gcm", "digest": "hash", "home.mail": "email", "kin": "ssn"}
    row = {"n": 7, "born": "1990-05-06", "note": "x", "digest": "x", "home": {"mail": "a@b.org", "floor": 2}}
    source = cr.write("t.jsonl", (json.dumps(row | {"kin": [ANA, None]}) + "\n") * 2)
    cr("protect", source, "--table=t", "--no-scan", *(f"--column={path}={rule}" for path, rule in rules.items()))
    cr("export", "SELECT * FROM t", "--recipient=acme", "--out=out.avro", "--codec=gzip")
    first, second = read_avro(cr.folder / "out.avro")
    assert first.pop("note") != second["note"]
    assert first.items() <= second.items()
    assert (first["home"]["floor"], first["kin"][1]) == (2, None)
    assert all(text.startswith("s1") for text in [first["n"], first["born"], first["home"]["mail"], first["kin"][0]])
    assert first["digest"] != cr.rows("SELECT digest FROM t")[0][0]
    for element, value in [("n", "7"), ("born", "1990-05-06"), ("note", "x")]:
        assert converted(cr, "detokenize", f"{element}@acme", second[element]) == [value]


def test_pseudonyms_survive_groups_joins_views_and_unions(same_db):
    same_db("CREATE VIEW ssns AS SELECT ssn AS s FROM people")
    wanted = set(export(same_db, "SELECT ssn FROM people")["ssn"])
    for sql in [
        "SELECT ssn AS s, count(*) FROM people GROUP BY ssn",
        "SELECT b.ssn AS s FROM people a JOIN people b USING (id)",
        "SELECT * FROM ssns UNION SELECT ssn FROM people",
    ]:
        assert set(export(same_db, sql)["s"]) == wanted


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT token(ssn) FROM people",
        "SELECT upper(token(name)) FROM people",
        "SELECT array_agg(token(ssn)) FROM people",
        "SELECT s FROM (SELECT token(ssn) AS s FROM people UNION ALL SELECT 'x')",
        "SELECT detokenize('ssn', ssn) FROM people",
        "SELECT length(detokenize('ssn', ssn)) FROM people",
        "DELETE FROM people",
        "SELECT 1; DELETE FROM people",
        "SELECT ssn, 1 / (y - 20) FROM people",
    ],
)
def test_a_refused_export_leaves_no_file(same_db, sql):
    same_db.cr.fails("export", sql, "--recipient=acme", "--out=refused.csv")
    assert list(same_db.cr.folder.glob("*refused*")) == []


def test_an_export_keeps_an_existing_file_and_needs_a_name_that_is_no_version(same_db):
    cr, command = same_db.cr, ["export", "SELECT id, ssn FROM people WHERE id = 4", "--out=taken.txt"]
    taken = cr.write("taken.txt", "precious")
    assert "--overwrite" in cr.fails(*command, "--recipient=acme")
    for name in ["1", ""]:
        assert cr.attempt(*command, "--overwrite", f"--recipient={name}").returncode in [1, 2]
    assert taken.read_text() == "precious"
    cr(*command, "--recipient=acme", "--overwrite", "--format=csv")
    assert read_csv(taken) == [{"id": "4", "ssn": None}]


def test_only_an_elements_administrator_who_may_reveal_maps_pseudonyms_back(same_db):
    [pseudonym] = export(same_db, "SELECT ssn FROM people WHERE id = 1")["ssn"]
    body, sql = {"element": "ssn@acme", "values": [pseudonym]}, f"SELECT detokenize('ssn@acme', '{pseudonym}')"
    admin, reveal = "ADMIN ON ELEMENT ssn", "REVEAL ON ELEMENT ssn"
    for grants in [[admin], [reveal], [reveal, "ADMIN ON ELEMENT name"]]:
        user = same_db.user(*grants)
        problem(user.client.post("/v1/detokenize", json=body), 403)
        user.denied(sql)
    officer = same_db.user(admin, reveal)
    assert (ok(officer.client.post("/v1/detokenize", json=body))["values"], officer(sql)) == ([ANA], [(ANA,)])
    guesser = same_db.user("TOKENIZE ON ELEMENT ssn")
    assert guesser.client.post("/v1/tokenize", json=body | {"values": [ANA]}).is_client_error
    assert guesser.refused(f"SELECT tokenize('ssn@acme', '{ANA}')")


# Who was shown a value


def shown(cr, *values, options=()):
    out = cr("audit", "--value=ssn", "--output=arrow", *options, stdin="\n".join(values)).stdout
    return from_arrow(out).to_pylist()


def who_saw(cr, *values):
    return {record["user"] for record in shown(cr, *values)}


def test_each_way_of_being_shown_a_value_is_found_and_no_other(db):
    [(token,)] = db("SELECT ssn FROM people WHERE id = 1")
    db.clear("SELECT * FROM people")
    db("ALTER ELEMENT ssn AUDIT VALUES; CREATE VIEW ssns AS SELECT id, ssn FROM people")
    every, reveal = "SELECT ON people", "REVEAL ON ELEMENT ssn"
    db.user(every, reveal, name="plain")("SELECT ssn FROM people WHERE id = 1")
    db.user(every, f"{reveal} MASKED WITH last(4)", name="masked")("SELECT ssn FROM people WHERE id = 1")
    db.user(every, reveal, name="computed")("SELECT length(ssn) FROM people WHERE id = 1")
    db.user("SELECT ON ssns", reveal, name="viewed")("SELECT ssn FROM ssns WHERE id = 1")
    db.user(reveal, name="function")(f"SELECT detokenize('ssn', '{token}')")
    ok(db.user(reveal, name="api").client.post("/v1/detokenize", json={"element": "ssn", "values": [token]}))
    ok(
        post_arrow(
            db.gateway,
            bearer(db.user(reveal, name="arrow").key),
            "/v1/detokenize",
            pa.table({"t": [token]}),
            element="ssn",
        )
    )
    engine = db.user(every, reveal, name="engine")
    engine.read(engine.tickets("SELECT ssn FROM people WHERE id = 1"))
    db.user(every, reveal, name="sweeper")("SELECT count(*) FROM people WHERE ssn LIKE '1%'")
    db.user(NORTH, reveal, name="northern")("SELECT ssn FROM people")
    db.user(every, name="tokens")("SELECT * FROM people")
    db.user(every, reveal, "REVEAL ON ELEMENT name", name="names")("SELECT name FROM people")
    db.user(f"SELECT ON people WHERE ssn = '{ANA}'", name="filtered")("SELECT id FROM people")

    ways = {"plain", "masked", "computed", "viewed", "function", "api", "arrow", "engine", "sweeper", "northern"}
    assert who_saw(db.cr, "900 11 1111") == ways
    assert who_saw(db.cr, OMAR) == {"sweeper"}
    assert who_saw(db.cr, "900-99-9999", LI) == {"sweeper", "northern"}
    assert who_saw(db.cr, "900-99-9999") == set()
    [record] = shown(db.cr, ANA, options=["--user=plain", "--since=1h"])
    assert record["client"].startswith("http 127.0.0.1")
    assert record["statement"] == "SELECT ssn FROM people WHERE id = ?"
    assert len(shown(db.cr, ANA, options=["--last=2"])) == 2
    assert ANA not in said(db.cr("audit", "--output=json"))
    assert not any("fingerprint" in name or "values" in name for name in db.columns("audit_log"))
    db.cr("verify")


def test_files_and_the_command_count_and_a_rotation_neither_counts_nor_forgets(cr):
    cr("sql", "CREATE ELEMENT tin AS digits AUDIT VALUES")
    rows = "".join(f"{n},{900_000_000 + n}\n" for n in range(20_000))
    cr("protect", cr.write("t.csv", "id,tin\n" + rows), "--table=t", "--column=tin=tin")
    cr("protect", "t.csv", "--out=safe.parquet", "--column=tin=tin")

    def actions(number):
        return from_arrow(cr("audit", "--value=tin", "--output=arrow", stdin=str(900_000_000 + number)).stdout).num_rows

    assert actions(5) == 0
    converted(cr, "detokenize", "tin", *converted(cr, "tokenize", "tin", "900000005"))
    cr("keys", "rotate", "--element=tin")
    assert (actions(5), actions(6)) == (1, 0)
    cr("export", "SELECT tin FROM t WHERE id = 6", "--recipient=acme", "--out=acme.csv")
    cr("unprotect", "safe.parquet", "--out=clear.csv")
    assert [actions(number) for number in [0, 5, 6, 19_999, 20_000]] == [1, 2, 2, 1, 0]


def test_it_is_switched_by_administrators_and_holds_from_the_next_statement(db):
    db.clear.denied("ALTER ELEMENT ssn AUDIT VALUES")
    db.cr("sql", "ALTER ELEMENT ssn AUDIT VALUES")
    db.clear("SELECT ssn FROM people WHERE id = 1")
    db.clear.denied("ALTER ELEMENT ssn AUDIT VALUES OFF")
    db.cr("sql", "ALTER ELEMENT ssn AUDIT VALUES OFF")
    db.clear("SELECT ssn FROM people WHERE id = 2")
    assert (who_saw(db.cr, ANA), who_saw(db.cr, LI)) == ({"clear"}, set())
    db.cr.remote(db.gateway.url, api_key=db.key).fails("audit", "--value=ssn", stdin=ANA)


def test_a_value_that_has_left_is_on_record_after_kill_9(db):
    db("ALTER ELEMENT ssn AUDIT VALUES; CREATE TABLE wide (ssn TEXT PROTECTED WITH ssn); GRANT SELECT ON wide TO clear")
    db("INSERT INTO wide SELECT CAST(800000000 + value AS TEXT) FROM range(40000)")
    body = {"sql": "SELECT ssn, repeat('x', 1000) FROM wide"}
    with db.clear.client.stream("POST", "/v1/sql", json=body, headers={"Accept": "text/csv"}) as answer:
        lines = answer.iter_lines()
        last = [next(lines) for _ in range(10_000)][-1]
        db.gateway.kill()
    assert who_saw(db.cr, last.partition(",")[0]) == {"clear"}
