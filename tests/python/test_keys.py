"""The keyring as an operator sees it: listing keys, rotating and destroying them, and never showing one."""

import re

import pytest
from clients import ARROW, eventually, from_arrow
from homes import CSV, ROWS, RULES, add_people, contents, converted, elsewhere, key_states, people, said
from teams import open_file

FORMATS = ["parquet", "avro", "orc", "csv", "jsonl"]


def test_keys_are_listed_with_what_needs_them_for_administrators_only(db):
    db("CREATE ELEMENT brief AS digits; DROP ELEMENT brief")
    listed = db.cr.query("SHOW KEYS")
    assert listed.column_names == ["key", "version", "created", "state", "needed_by"]
    keys = {row["key"]: row for row in listed.to_pylist()}
    assert keys.keys() >= {"files", "catalog", "shift", "subjects", "element/ssn", "element/brief"}
    assert all(row["created"] and row["version"] == "1" for row in keys.values())
    assert all("people" in str(keys[key]["needed_by"]) for key in ["files", "element/ssn"])
    assert not keys["element/card"]["needed_by"]
    assert all(key in said(db.cr("keys", "list")) for key in keys)
    db.clear.denied("SHOW KEYS")
    db.user("ADMIN ON ELEMENT ssn").denied("SHOW KEYS")
    assert db.user("ADMIN")("SHOW KEYS") == db("SHOW KEYS")


def test_rotating_files_encrypts_each_anew_and_keeps_the_tokens(db):
    db("UPDATE people SET _acl = ['legal'] WHERE id = 3; CREATE MATERIALIZED VIEW one AS SELECT 1 AS n")
    before, tokens = db.files("*.parquet"), db("SELECT *, _acl FROM people")
    db.cr("keys", "rotate", "--files")
    assert key_states(db.cr, "files") == {1: "old", 2: "current"}
    eventually(lambda: not db.files() & before)
    eventually(lambda: db.cr.attempt("keys", "destroy", "files", 1).returncode == 0)
    assert key_states(db.cr, "files") == {1: "destroyed", 2: "current"}
    assert (db("SELECT *, _acl FROM people"), db("SELECT * FROM one"), db.clear.ids()) == (tokens, [(1,)], [1, 2, 4])
    db.cr("verify")


def test_a_table_keeps_no_data_key_through_a_rotation_of_files(cr):
    [old] = [cr("keys", "file-key", path).stdout for path in add_people(cr).stored_files()]
    cr("keys", "rotate", "--files")
    [new] = [cr("keys", "file-key", path).stdout for path in cr.stored_files()]
    assert old != new


def test_only_an_old_version_of_a_key_for_data_can_be_destroyed(cr):
    add_people(cr)("keys", "rotate", "--element", "name")
    before = cr.rows("SHOW KEYS")
    for key, version in [("files", 1), ("element/ssn", 1), ("element/name", 2)]:
        assert "current" in cr.fails("keys", "destroy", key, version, "--abandon-copies")
    for key, version in [("catalog", 1), ("subjects", 1), ("shift", 1), ("nothing", 1), ("element/name", 3)]:
        assert key in cr.fails("keys", "destroy", key, version, "--abandon-copies")
    assert cr.rows("SHOW KEYS") == before


@pytest.mark.parametrize(("key", "rotation"), [("files", "--files"), ("element/ssn", "--element=ssn")])
def test_a_key_that_copies_need_goes_only_when_they_are_abandoned_and_lives_on_in_a_backup(cr, key, rotation):
    add_people(cr)("protect", "people.csv", "--out", "safe.orc", *RULES)
    cr("backup", "before")
    cr("keys", "rotate", rotation)
    assert "--abandon-copies" in cr.fails("keys", "destroy", key, 1)
    assert cr("unprotect", "safe.orc", "--out", "-").stdout.decode() == CSV
    cr("keys", "destroy", key, 1, "--abandon-copies")
    assert "destroyed" in cr.fails("unprotect", "safe.orc", "--out", "-")
    cr("keys", "rotate", rotation)
    assert (key_states(cr, key), people(cr)) == ({1: "destroyed", 2: "old", 3: "current"}, ROWS)
    restored = elsewhere(cr)
    restored("restore", cr.folder / "before")
    assert restored("unprotect", cr.folder / "safe.orc", "--out", "-").stdout.decode() == CSV


def test_tokens_of_a_destroyed_version_are_an_error(cr):
    [token] = converted(add_people(cr), "tokenize", "ssn", "900-11-1111")
    cr("keys", "rotate", "--element", "ssn")
    assert "--abandon-copies" in cr.fails("keys", "destroy", "element/ssn", 1)
    cr("keys", "destroy", "element/ssn", 1, "--abandon-copies")
    assert "destroyed" in cr.fails("detokenize", "ssn@1", stdin=token)
    assert "version" in cr.fails("detokenize", "ssn", stdin=token)


@pytest.mark.parametrize(("key", "rotation"), [("files", "--files"), ("element/ssn", "--element=ssn")])
def test_a_key_that_an_attached_file_needs_cannot_be_destroyed(cr, key, rotation):
    add_people(cr)("protect", "people.csv", "--out", "safe.parquet", *RULES)
    cr("attach", "legacy", "safe.parquet")
    cr("keys", "rotate", rotation)
    assert "legacy" in cr.fails("keys", "destroy", key, 1, "--abandon-copies")
    cr("sql", "DROP TABLE legacy")
    cr("keys", "destroy", key, 1, "--abandon-copies")


@pytest.mark.parametrize(("key", "rotation"), [("files", "--files"), ("element/ssn", "--element=ssn")])
def test_a_reader_outlives_a_rotation_and_keeps_its_key_from_being_destroyed(db, key, rotation):
    db("CREATE TABLE wide (ssn TEXT PROTECTED WITH ssn); GRANT SELECT ON wide TO clear")
    db("INSERT INTO wide SELECT CAST(800000000 + value AS TEXT) FROM range(50000)")
    body, destroy = {"sql": "SELECT ssn, repeat('x', 1000) FROM wide"}, ["keys", "destroy", key, 1, "--abandon-copies"]
    with db.clear.client.stream("POST", "/v1/sql", json=body, headers={"Accept": ARROW}) as answer:
        pieces = answer.iter_bytes()
        first = next(pieces)
        db.cr("keys", "rotate", rotation)
        assert "needed by" in db.cr.fails(*destroy)
        ssns = from_arrow(b"".join([first, *pieces]))["ssn"].to_pylist()
    assert sorted(ssns) == [str(800_000_000 + number) for number in range(50_000)]
    eventually(lambda: db.cr.attempt(*destroy).returncode == 0)


# Faults that other products shipped


@pytest.mark.parametrize("extension", FORMATS)
def test_neither_a_columns_maximum_nor_its_token_is_in_an_encrypted_file(cr, extension):
    source = cr.write("in.csv", "secret_column,open_column\naaa,aaa\nzzzmarkerzzz,zzzmarkerzzz\n")
    rules = ["--no-scan", "--column=secret_column=shape"]
    cr("protect", source, "--out", f"safe.{extension}", "--codec=none", *rules)
    cr("protect", source, "--table", "t", *rules)
    [token] = converted(cr, "tokenize", "secret_column", "zzzmarkerzzz")
    assert token in open_file(cr, cr.stored_files()[0])["secret_column"].to_pylist()
    stored = (cr.folder / f"safe.{extension}").read_bytes() + cr.stored_bytes()
    assert [text for text in ["zzzmarkerzzz", token, "_column"] if text.encode() in stored] == []


def test_no_cache_answers_a_denied_user_after_a_permitted_one(db):
    stranger, denied = db.user(), db.user("SELECT ON people")
    queries = ["SELECT count(*) FROM people", "SELECT max(y) FROM people", "SELECT * FROM people"]
    assert all(denied.may(sql) for sql in queries)
    db(f"DENY SELECT ON people TO {denied.name}")
    for sql in queries:
        assert [user.may(sql) for user in [db.clear, stranger, denied]] == [True, False, False]


def test_no_listing_shows_a_key(cr):
    imported = "2b7e151628aed2a6abf7158809cf4f3c"
    add_people(cr)("sql", stdin=f"CREATE ELEMENT legacy AS digits (key = '{imported}')")
    shown = "".join(
        said(cr(*command))
        for command in [
            *(["keys", "rotate", option] for option in ["--root", "--files", "--element=legacy"]),
            *(["sql", f"SHOW {what}"] for what in ["KEYS", "ELEMENTS", "TABLES", "GRANTS", "USERS", "POLICY"]),
            ["sql", "EXPLAIN ANALYZE VERBOSE SELECT detokenize('ssn', ssn), tokenize('legacy', '1') FROM people"],
            ["keys", "list"],
            ["init"],
            ["verify"],
            ["audit", "--output=json"],
        ]
    )
    assert imported not in shown.lower()
    # Every key has 32 bytes, in whatever spelling.
    assert re.findall(r"[0-9a-fA-F]{64}|[\w+/-]{43}=|(?:\d{1,3}, ){31}", shown) == []
    assert imported.encode() not in b"".join(contents(cr.home).values())
