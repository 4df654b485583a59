"""Rotating an element: its tokens change, and nothing else does."""

import itertools
import signal

import pyarrow as pa
import pytest
from clients import ARROW, bearer, eventually, ok, post, post_arrow, problem
from conftest import Cloakroom
from homes import CSV, ROWS, RULES, add_filler, add_people, converted, key_states, meanwhile, people, said
from teams import NORTH, PEOPLE, TOKENIZE, WRITE, Warehouse, in_order

SSN = PEOPLE[0][1]
REVEAL = "GRANT REVEAL ON ELEMENT {} TO clear"
VALUES = {
    "digits": ("TEXT", "'900-11-1111'"),
    "shape (keep_last = 2)": ("TEXT", "'Zoë 测试 T5K'"),
    "digits (key = '2B7E151628AED2A6ABF7158809CF4F3C')": ("BIGINT", "123456789"),
    "card": ("TEXT", "'4111 1111 1111 1111'"),
    "iban": ("TEXT", "'GB82WEST12345698765432'"),
    "uuid": ("TEXT", "'f47ac10b-58cc-4372-a567-0e02b2c3d479'"),
    "siv": ("DOUBLE", "-1.5"),
    "email": ("TEXT", "'Zoe@example.org'"),
    "gcm": ("TEXT", "'a note'"),
    "integer": ("INT", "-2147483648"),
    "decimal": ("DECIMAL(9, 2)", "12.50"),
    "date": ("DATE", "DATE '1990-05-06'"),
    "timestamp": ("TIMESTAMP(6)", "TIMESTAMP '2004-05-24 14:58:37.000001'"),
}


def rotate(cr, element="ssn"):
    return cr("keys", "rotate", "--element", element)


def convert(session, direction, element, *values, **members):
    return session.client.post(f"/v1/{direction}", json={"element": element, "values": values, **members})


def test_only_that_elements_tokens_and_tables_change(db):
    db("CREATE TABLE names AS SELECT name FROM people")
    db("CREATE TABLE empty (ssn TEXT PROTECTED WITH ssn)")
    [(ssns, names)], files = db("SELECT array_agg(token(ssn)), array_agg(token(name)) FROM people"), db.files()
    rotate(db.cr)
    assert key_states(db.cr, "element/ssn") == {1: "old", 2: "current"}
    assert {ssn for (ssn,) in db("SELECT ssn FROM people")} & set(ssns) == {None}
    assert {name for (name,) in db("SELECT name FROM people")} == set(names)
    assert db.people() == PEOPLE
    eventually(lambda: len(db.files() & files) == 1)
    db(f"INSERT INTO empty VALUES ('{SSN}')")
    assert db("SELECT id FROM people JOIN empty USING (ssn)") == [(1,)]
    assert "not ended" not in said(db.cr("verify"))


@pytest.mark.parametrize("scheme", VALUES)
def test_every_reversible_scheme_keeps_its_values(same_db, scheme):
    (kind, value), name = VALUES[scheme], f"e{list(VALUES).index(scheme)}"
    same_db(f"CREATE ELEMENT {name} AS {scheme}; CREATE TABLE {name} (v {kind} PROTECTED WITH {name})")
    same_db(f"INSERT INTO {name} VALUES ({value}), (NULL); GRANT SELECT ON {name} TO clear; {REVEAL.format(name)}")
    tokens, values = (user(f"SELECT v FROM {name}") for user in [same_db, same_db.clear])
    rotate(same_db.cr, name.upper())
    assert same_db(f"SELECT v FROM {name}") != tokens
    assert same_db.clear(f"SELECT v FROM {name}") == values


def test_what_cannot_be_rotated_gets_no_new_key(same_db):
    same_db("CREATE ELEMENT digest AS hash")
    before = same_db("SHOW KEYS")
    assert "one-way" in same_db.cr.fails("keys", "rotate", "--element", "digest")
    assert "snn" in same_db.cr.fails("keys", "rotate", "--element", "snn")
    assert same_db.cr.attempt("keys", "rotate").returncode == 2
    assert same_db("SHOW KEYS") == before


def test_nested_members_views_keys_filters_and_lookups_follow(db):
    family = f'{{"id": 1, "head": {{"ssn": "{SSN}"}}, "kin": ["{PEOPLE[1][1]}", null]}}\n{{"id": 2}}\n'
    rules = ["--no-scan", "--column=head.ssn=ssn", "--column=kin=ssn"]
    db.cr("protect", db.cr.write("family.jsonl", family), "--table", "family", *rules)
    db(f"CREATE TABLE keyed (ssn TEXT PROTECTED WITH ssn PRIMARY KEY); INSERT INTO keyed VALUES ('{SSN}')")
    db("CREATE MATERIALIZED VIEW copy AS SELECT id, ssn FROM people; CREATE VIEW live AS SELECT id, ssn FROM people")
    db("GRANT SELECT ON family TO clear; GRANT SELECT ON copy TO clear; GRANT SELECT ON live TO clear")
    db("ALTER TABLE people RENAME COLUMN y TO z; ALTER TABLE people ADD COLUMN spouse TEXT PROTECTED WITH ssn")
    filtered, helpdesk = db.user(f"SELECT ON people WHERE ssn = '{SSN}'"), db.user(NORTH, "LOOKUP ON people (ssn)")
    queries = [f"SELECT * FROM {table} ORDER BY id" for table in ["family", "copy", "live", "people"]]
    before = [db.clear(sql) for sql in queries]
    rotate(db.cr)
    assert [db.clear(sql) for sql in queries] == before
    assert db("SELECT count(*) FROM people JOIN copy USING (ssn)") == [(3,)]
    assert db("SELECT p.id FROM people p JOIN family f ON p.ssn = f.head.ssn") == [(1,)]
    assert filtered.ids() == helpdesk.ids(f"people WHERE ssn = lookup('{SSN}')") == [1]
    assert "key" in db.refused(f"INSERT INTO keyed VALUES ('{SSN}')")


@pytest.mark.parametrize("rotation", ["--element=ssn", "--files"])
def test_overrides_stay_with_their_rows_even_where_the_key_is_rotated(db, rotation):
    db("CREATE TABLE t (ssn TEXT PROTECTED WITH ssn PRIMARY KEY, id INT); GRANT SELECT ON t TO clear")
    db("INSERT INTO t SELECT CAST(900000000 + value AS TEXT), value FROM range(5)")
    db("UPDATE t SET _acl = ['legal'] WHERE id = 1; UPDATE t SET _expires = '2001-01-01' WHERE id = 2")
    db("UPDATE t SET _expires = '2200-01-01' WHERE id = 3; ALTER TABLE t SET TTL '90 days'")
    before = db("SELECT id, _acl, _expires FROM t")
    db.cr("keys", "rotate", rotation)
    assert (db("SELECT id, _acl, _expires FROM t"), db.clear.ids("t")) == (before, [0, 3, 4])
    db("INSERT OVERWRITE t VALUES ('900000001', 11), ('900000004', 14)")
    assert db.clear.ids("t") == [14]


def test_a_clustered_table_still_finds_every_row(cr):
    rows = "".join(f"{n},{900_000_000 + n}\n" for n in range(20_000))
    cr("protect", cr.write("t.csv", "id,ssn\n" + rows), "--table=t", "--column=ssn=ssn", "--cluster-by=ssn")
    rotate(cr)
    wanted = range(0, 20_000, 1999)
    lookups = ", ".join(f"lookup('{900_000_000 + n}')" for n in wanted)
    assert cr.rows(f"SELECT id FROM t WHERE ssn IN ({lookups}) ORDER BY id") == [(n,) for n in wanted]


def test_protect_rotate_and_protect_again(cr):
    """Each command is a restart."""
    outputs = [[f"old.{extension}"] for extension in ["parquet", "avro", "csv"]] + [["tokens.orc", "--no-encrypt"]]
    add_people(cr)
    for output in outputs:
        cr("protect", "people.csv", "--out", *output, *RULES)
    for rotation in ["--element=ssn", "--element=name", "--files", "--root", "--element=ssn"]:
        cr("keys", "rotate", rotation)
    cr("protect", "people.csv", "--table", "later", *RULES)
    assert [cr("unprotect", name, "--out", "-").stdout.decode() for name, *_ in outputs] == [CSV] * 4
    assert people(cr) == ROWS
    assert cr.rows("SELECT count(*) FROM people JOIN later USING (ssn, name)") == [(2,)]
    singly = [token for _, ssn, _ in ROWS for token in converted(cr, "tokenize", "ssn", ssn)]
    assert cr.query("SELECT ssn FROM later ORDER BY id")["ssn"].to_pylist() == singly


def test_attached_files_stay_as_they_are_and_join_whatever_version_they_have(db):
    cr = db.cr
    (cr.folder / "lake").mkdir()
    cr("protect", cr.write("clear/people.csv", CSV), "--out", "lake/a.parquet", *RULES)
    cr("attach", "sealed", "lake")
    cr("attach", "open", "clear", *RULES)
    db("GRANT SELECT ON sealed TO clear; GRANT SELECT ON open TO clear")
    assert db.clear("SELECT * FROM sealed") == db.clear("SELECT * FROM open") == ROWS
    before = (cr.folder / "lake/a.parquet").read_bytes()
    rotate(cr)
    cr("protect", "clear/people.csv", "--out", "lake/b.parquet", *RULES)
    rotate(cr)
    cr("attach", "late", "lake/a.parquet")
    assert (cr.folder / "lake/a.parquet").read_bytes() == before
    for table, copies in [("sealed", 2), ("open", 1), ("late", 1)]:
        assert db(f"SELECT p.id FROM people p JOIN {table} USING (ssn)") == sorted([(1,), (2,)] * copies)
        assert db.ids(f"{table} WHERE ssn = lookup('{SSN}')") == [1] * copies
    assert db.clear("SELECT * FROM sealed") == sorted(ROWS * 2)
    assert db.clear.ids(f"sealed WHERE ssn = '{SSN}'") == [1, 1]
    cr("unprotect", "lake", "--out", "both.csv")
    assert (cr.folder / "both.csv").read_text().count(SSN) == 2
    cr("verify")


def test_joins_are_right_and_no_write_is_lost_while_it_runs(db):
    db("CREATE TABLE a (id BIGINT, ssn TEXT PROTECTED WITH ssn, n BIGINT)")
    db("INSERT INTO a SELECT value, CAST(800000000 + value AS TEXT), 0 FROM range(3000)")
    db("CREATE TABLE b AS SELECT id, ssn FROM a")
    reader = db.user("SELECT ON a", "SELECT ON b", "REVEAL ON a")
    inserter, updater = db.user(WRITE, *TOKENIZE), db.user("SELECT, UPDATE ON a")
    numbers, tables, updates = itertools.count(100), itertools.count(), []

    def join():
        assert reader("SELECT count(*), max(a.ssn) FROM a JOIN b ON a.ssn = b.ssn AND a.id = b.id") == [
            (3000, "800002999")
        ]

    def insert():
        number = next(numbers)
        inserter(f"INSERT INTO people (id, ssn) VALUES ({number}, '{800_000_000 + number}')")

    def copy():
        name = f"copy{next(tables)}"
        db(f"CREATE TABLE {name} AS SELECT id, ssn FROM b WHERE id < 3")
        assert db(f"SELECT count(*) FROM {name} JOIN a USING (ssn)") == [(3,)]
        db(f"DROP TABLE {name}")

    with meanwhile(join, insert, copy, lambda: updates.append(updater("UPDATE a SET n = n + 1 WHERE id = 7"))):
        for rotation in ["--element=ssn", "--files", "--element=ssn"]:
            db.cr("keys", "rotate", rotation)
    added = range(100, next(numbers))
    assert db.clear("SELECT id, ssn FROM people WHERE id >= 100") == [(n, str(800_000_000 + n)) for n in added]
    assert db("SELECT count(*) FROM people JOIN b USING (ssn)") == [(len(added),)]
    assert db("SELECT sum(n) FROM a") == [(len(updates),)]
    assert key_states(db.cr, "element/ssn") == {1: "old", 2: "old", 3: "current"}
    db.cr("verify")


def test_an_old_ticket_gives_no_wrong_row_and_an_overlapping_load_is_a_conflict(db):
    tickets = db.clear.tickets("SELECT * FROM people")
    load = {"Cloakroom-Load": ok(db.client.post("/v1/loads", json={"table": "people", "mode": "append"}))["load"]}
    rows = pa.table({"id": [9], "ssn": [SSN], "name": ["Al"], "region": ["west"], "y": [0]})
    part = ok(post_arrow(db.gateway, load, "/v1/loads/parts", rows))["part"]
    rotate(db.cr)
    answers = [post(db.gateway, {}, "/v1/read", {"ticket": ticket}) for ticket in tickets]
    assert all("plan it again" in answer.text for answer in answers) or db.clear.read(tickets) == PEOPLE
    problem(db.client.post("/v1/loads/commit", json={"parts": [part]}, headers=load), 409)
    assert db.people() == PEOPLE


def test_two_rotations_at_once_leave_one_state(db):
    options = ["--element=ssn", "--element=ssn", "--element=name", "--files", "--root", "--root"]
    for command in [db.cr.start("keys", "rotate", option) for option in options]:
        error = command.communicate()[1].decode()
        assert command.returncode in [0, 1]
        assert "internal error" not in error
    assert db.people() == db.cr.rows("SELECT * FROM people ORDER BY id", "clear") == PEOPLE
    db.cr("verify")


def test_a_killed_rotation_goes_on_where_it_stopped_and_takes_in_later_writes(db):
    for number in range(8):
        db(f"CREATE TABLE t{number} (id BIGINT, ssn TEXT PROTECTED WITH ssn, filler TEXT)")
        add_filler(db.cr, f"t{number}", 3)
    old, tokens = db.files("[!.]*.parquet"), db("SELECT ssn FROM people")
    rotation = db.cr.start("keys", "rotate", "--element=ssn")
    while len(db.files("[!.]*.parquet") - old) < 6:
        assert rotation.poll() is None
    rotation.kill()
    rotation.communicate()
    assert rotation.returncode == -signal.SIGKILL
    begun = db.files("[!.]*.parquet") - old
    assert key_states(db.cr, "element/ssn") == {1: "current", 2: "next"}
    assert "keys rotate --element ssn" in said(db.cr("verify"))
    assert db("SELECT ssn FROM people") == tokens
    assert ok(convert(db, "tokenize", "ssn", SSN))["key_version"] == 1
    db.cr.fails("keys", "destroy", "element/ssn", 2, "--abandon-copies")

    db("DELETE FROM people WHERE id = 2; INSERT INTO people (id, ssn) VALUES (5, '800000005'); DROP TABLE t0; VACUUM")
    rotate(db.cr)
    assert key_states(db.cr, "element/ssn") == {1: "old", 2: "current"}
    assert db.clear("SELECT id, ssn FROM people") == [(1, SSN), PEOPLE[2][:2], (4, None), (5, "800000005")]
    assert [db(f"SELECT p.id FROM people p JOIN t{number} USING (ssn)") for number in range(1, 8)] == [[(5,)]] * 7
    assert "not ended" not in said(db.cr("verify"))
    for path in begun:
        path.unlink(missing_ok=True)
    assert any(path.name in said(db.cr.attempt("verify")) for path in begun), "no file of the first run was kept"


# Tokens outside


@pytest.fixture(scope="module")
def rotated(tmp_path_factory):
    """A warehouse whose `ssn` and `name` are at version 2."""
    with Warehouse(Cloakroom(tmp_path_factory.mktemp("rotated"))) as db:
        db.old = {element: ok(convert(db, "tokenize", element, SSN))["values"][0] for element in ["ssn", "name"]}
        rotate(db.add_people().cr, "ssn")
        rotate(db.cr, "name")
        db.new = {element: ok(convert(db, "tokenize", element, SSN))["values"][0] for element in ["ssn", "name"]}
        yield db


def test_the_api_reports_and_accepts_a_version(rotated):
    for version, token in [(1, rotated.old["ssn"]), (2, rotated.new["ssn"])]:
        for direction, given, wanted in [("tokenize", SSN, token), ("detokenize", token, SSN)]:
            for element, members in [(f"ssn@{version}", {}), ("ssn", {"key_version": version})]:
                answer = convert(rotated, direction, element, given, None, **members)
                assert ok(answer) == {"values": [wanted, None], "key_version": version}
                assert answer.headers["Cloakroom-Key-Version"] == f"ssn={version}"


def test_records_and_arrow_columns_have_versions_too(rotated):
    body = {"columns": {"a": "ssn", "b": "card"}, "records": [{"a": SSN, "b": "4111111111111111"}]}
    answer = rotated.client.post("/v1/tokenize", json=body)
    assert set(answer.headers["Cloakroom-Key-Version"].split(", ")) == {"ssn=2", "card=1"}
    tokens = pa.table({"a": [rotated.old["ssn"]], "b": [rotated.new["ssn"]]})
    who = bearer(rotated.key)
    clear = ok(post_arrow(rotated.gateway, who, "/v1/detokenize", tokens, column=["a=ssn@1", "b=ssn@2"]))
    assert clear.to_pylist() == [{"a": SSN, "b": SSN}]
    assert (
        ok(post_arrow(rotated.gateway, who, "/v1/tokenize", clear, element="ssn"))
        .schema[0]
        .metadata[b"cloakroom.key_version"]
        == b"2"
    )
    selected = ok(rotated.client.post("/v1/sql", json={"sql": "SELECT ssn FROM people"}, headers={"Accept": ARROW}))
    assert selected.schema[0].metadata[b"cloakroom.key_version"] == b"2"


def test_with_no_version_nobody_gets_a_wrong_value(rotated):
    for tokens in [rotated.old, rotated.new]:
        assert "version" in problem(convert(rotated, "detokenize", "ssn", tokens["ssn"]), 400)
        assert "version" in rotated.refused(f"SELECT detokenize('ssn', '{tokens['ssn']}')")
        assert "version" in rotated.cr.fails("detokenize", "ssn", stdin=tokens["ssn"])
        found = ok(convert(rotated, "detokenize", "name", tokens["name"]))
        assert found == {"values": [SSN], "key_version": 1 if tokens is rotated.old else 2}
        assert rotated(f"SELECT detokenize('name', '{tokens['name']}')") == [(SSN,)]
    problem(convert(rotated, "detokenize", "name", rotated.old["name"], rotated.new["name"]), 400)
    assert rotated("SELECT detokenize('ssn', ssn) FROM people") == in_order((row[1],) for row in PEOPLE)


def test_sql_and_the_command_take_a_version(rotated):
    old, remote = rotated.old["ssn"], rotated.cr.remote(rotated.gateway.url, api_key=rotated.key)
    assert rotated(f"SELECT token(tokenize('ssn@1', '{SSN}')), detokenize('SSN@1', '{old}')") == [(old, SSN)]
    for command in [rotated.cr, remote]:
        assert converted(command, "tokenize", "ssn@1", SSN) == [old]
        assert converted(command, "detokenize", "ssn@1", old) == [SSN]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT detokenize('ssn@1', ssn) FROM people",
        f"SELECT detokenize('ssn@2', tokenize('ssn@1', '{SSN}'))",
        f"SELECT id FROM people WHERE ssn = tokenize('ssn@1', '{SSN}')",
        f"INSERT INTO people (id, ssn) VALUES (9, tokenize('ssn@1', '{SSN}'))",
        f"CREATE TABLE old AS SELECT tokenize('ssn@1', '{SSN}') AS ssn",
    ],
)
def test_tokens_of_two_versions_never_mix(rotated, sql):
    assert rotated.refused(sql)
    assert rotated.people() == PEOPLE


def test_a_version_must_exist_and_gets_round_no_policy(rotated):
    for element, members in [("ssn@3", {}), ("ssn@0", {}), ("ssn@", {}), ("ssn@1", {"key_version": 2})]:
        assert convert(rotated, "tokenize", element, SSN, **members).is_client_error
    stranger, limited = rotated.user(), rotated.user("TOKENIZE ON ELEMENT ssn")
    for direction, element in itertools.product(["tokenize", "detokenize"], ["ssn@1", "ssn@9"]):
        problem(convert(stranger, direction, element, SSN), 403)
    rotated(f"ALTER USER {limited.name} QUOTA TOKENIZE 1")
    ok(convert(limited, "tokenize", "ssn@1", SSN))
    problem(convert(limited, "tokenize", "ssn@2", SSN), 429)
