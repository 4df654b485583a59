"""Rows with their own access and expiry."""

import time
from random import Random

import pyarrow as pa
import pytest
from clients import CLIENTS, PASSWORD, eventually, from_arrow
from teams import FUTURE, NORTH, PAST, PEOPLE, TOKENIZE, WRITE, literal

import cloakroom

HEADER = "id,ssn,name,region,y\n"


def overrides(db):
    return db("SELECT id, _acl, CAST(extract(year FROM _expires) AS INT) FROM people ORDER BY id")


def test_an_acl_narrows_the_grants_and_never_widens_them(db):
    db("CREATE ROLE counsel; GRANT legal TO counsel; CREATE ROLE other")
    for row, acl in [(1, ["LEGAL", "other"]), (2, []), (3, ["legal"])]:
        assert db(f"UPDATE people SET _acl = {literal(acl)} WHERE id = {row}") == 1
    assert db.clear.ids() == [4]
    assert db.clear("SELECT count(*), min(id), max(y) FROM people") == [(1, 4, 4)]
    assert db.user("SELECT ON people", "other").ids() == [1, 4]
    assert db.user(NORTH, "legal").ids() == [1]
    db.user("legal").denied("SELECT * FROM people")
    lawyer = db.user("SELECT ON people", "counsel")
    assert lawyer.ids() == [1, 3, 4]
    db("REVOKE legal FROM counsel")
    assert lawyer.ids() == [4]
    assert db.ids() == [1, 2, 3, 4]
    db("UPDATE people SET _acl = NULL")
    assert db.people() == PEOPLE


def test_an_administrator_sees_past_an_acl_only_by_naming_a_system_column(db):
    db("UPDATE people SET _acl = ['legal'] WHERE id IN (1, 3)")
    db.user("ADMIN").denied("SELECT _acl FROM people")
    admin = db.user("ADMIN", NORTH, "UPDATE ON people")
    assert admin.ids() == [2]
    assert admin.columns("people") == db.columns("people") == ["id", "ssn", "name", "region", "y"]
    assert admin("SELECT id, _acl FROM people") == [(1, ["legal"]), (2, None)]
    assert admin("UPDATE people SET _acl = NULL WHERE id IN (1, 3)") == 1
    assert db.clear.ids() == [1, 2, 4]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT _acl FROM {t}",
        'SELECT t."_EXPIRES" FROM {t} t',
        "SELECT id FROM {t} WHERE _acl IS NULL",
        "SELECT id FROM {t} ORDER BY _expires",
        "UPDATE {t} SET _acl = NULL",
        f"UPDATE {{t}} SET _expires = {PAST}",
        "DELETE FROM {t} WHERE _acl IS NOT NULL",
        "INSERT INTO {t} (id, _acl) VALUES (9, ['legal'])",
        "MERGE INTO {t} t USING (VALUES (1)) s(id) ON t.id = s.id WHEN MATCHED THEN UPDATE SET _acl = NULL",
        "CREATE VIEW v AS SELECT _acl FROM {t}",
        "ALTER TABLE {t} SET TTL '1 day'",
        "GRANT SELECT ON {t} TO {t} WHERE _acl IS NULL",
    ],
)
def test_not_even_an_owner_names_the_system_columns(same_db, sql):
    owner = same_db.user("CREATE")
    owner(f"CREATE TABLE {owner.name} (id INT PRIMARY KEY); INSERT INTO {owner.name} VALUES (1), (2)")
    same_db(f"UPDATE {owner.name} SET _acl = ['legal'] WHERE id = 1")
    assert "legal" not in owner.refused(sql.format(t=owner.name))
    assert owner(f"SELECT id AS _acl FROM {owner.name}") == [(2,)]


@pytest.mark.parametrize(
    "sql",
    [
        "ALTER TABLE people DROP COLUMN _acl",
        "ALTER TABLE people RENAME COLUMN _expires TO ends",
        "ALTER TABLE people RENAME COLUMN y TO _acl",
        "ALTER TABLE people ADD COLUMN _EXPIRES INT",
        "ALTER TABLE people ALTER COLUMN _acl PROTECTED WITH name",
        "ALTER TABLE people SET TTL 'soon'",
        "ALTER TABLE people SET TTL '-1 day'",
        "UPDATE people SET _acl = ['leegal']",
        "UPDATE people SET _acl = ['legal', NULL]",
        "UPDATE people SET _acl = [1]",
        "UPDATE people SET _acl = [detokenize('name', name)]",
        "UPDATE people SET _expires = 'soon'",
    ],
)
def test_a_bad_override_changes_nothing(same_db, sql):
    assert "Omar" not in same_db.refused(sql)
    assert overrides(same_db) == [(row[0], None, None) for row in PEOPLE]


def test_overrides_need_a_primary_key(db):
    db("CREATE TABLE t AS SELECT id FROM people")
    for sql in ["SELECT _acl FROM t", "UPDATE t SET _acl = ['legal']", "ALTER TABLE t SET TTL '1 day'"]:
        db.refused(sql)
    db("ALTER TABLE t ADD PRIMARY KEY (id); UPDATE t SET _acl = ['legal'] WHERE id > 1")
    assert db.user("SELECT ON t").ids("t") == [1]


def test_a_role_that_an_acl_names_cannot_be_dropped(db):
    db("UPDATE people SET _acl = ['legal'] WHERE id IN (1, 3)")
    db.refused("DROP ROLE legal")
    db.refused("APPLY POLICY 'CREATE USER clear'")
    db("UPDATE people SET _acl = NULL WHERE id = 1; DELETE FROM people WHERE id = 3; DROP ROLE legal")
    assert db("SHOW ROLES") == []


def test_overrides_are_sparse_encrypted_and_rewrite_no_data(db):
    before = db.files()
    db("CREATE ROLE marker_role; ALTER TABLE people SET TTL '90 days'")
    assert db.files() == before
    db(f"UPDATE people SET _acl = ['marker_role'] WHERE id = 1; UPDATE people SET _expires = {FUTURE} WHERE id = 2")
    eventually(lambda: len(db.files() - before) == 1)
    assert db.files() > before
    assert b"marker_role" not in db.cr.stored_bytes()
    db("UPDATE people SET _acl = NULL, _expires = NULL")
    eventually(lambda: db.files() == before)


@pytest.mark.parametrize("damage", ["remove", "cut", "swap", "older"])
def test_a_damaged_file_of_overrides_shows_no_hidden_row(db, damage):
    def set_acl(row):
        before = db.files()
        db(f"UPDATE people SET _acl = ['legal'] WHERE id = {row}")
        [path] = db.files() - before
        return path, path.read_bytes()

    (_, other), (_, older), (path, content) = set_acl(3), set_acl(1), set_acl(2)
    path.unlink()
    if damage != "remove":
        path.write_bytes({"cut": content[:-1], "swap": other, "older": older}[damage])
    for sql in ["SELECT id FROM people", "SELECT count(*) FROM people"]:
        assert db.cr.fails("sql", "--as", "clear", sql)


def test_overrides_follow_their_rows_through_random_writes(db):
    chance, writer, lawyer = Random(1), db.user(WRITE, *TOKENIZE), db.user(WRITE, "legal")
    model = dict.fromkeys([1, 2, 3, 4], (None, None))
    for step in range(1, 70):
        ids, fresh = chance.sample(sorted(model), min(len(model), 3)), [step * 10 + n for n in range(3)]
        where, session = f"WHERE id IN ({', '.join(map(str, [0, *ids]))})", chance.choice([writer, lawyer])
        reached = [row for row in ids if model[row][0] in [None, ["legal"] if session is lawyer else None]]
        kind = chance.choice(["acl", "acl", "expires", "insert", "update", "delete", "rekey", "merge", "load", "tidy"])
        match kind if len(model) > 3 else "insert":
            case "acl":
                acl = chance.choice([["legal"], ["legal"], [], None])
                db(f"UPDATE people SET _acl = {literal(acl)}{chance.choice(['', ', y = 5'])} {where}")
                model |= {row: (acl, model[row][1]) for row in ids}
            case "expires":
                db(f"UPDATE people SET _expires = '{2100 + step}-01-01' {where}")
                model |= {row: (model[row][0], 2100 + step) for row in ids}
            case "insert":
                writer(f"INSERT INTO people (id) SELECT unnest({fresh})")
                model |= dict.fromkeys(fresh, (None, None))
            case "update":
                assert session(f"UPDATE people SET y = {step} {where}") == len(reached)
            case "delete":
                assert session(f"DELETE FROM people {where}") == len(reached)
                model = {row: model[row] for row in model.keys() - reached}
            case "rekey":
                session(f"UPDATE people SET id = id + {step * 100_000} {where}")
                model = {row + step * 100_000 * (row in reached): model[row] for row in model}
            case "merge":
                clauses = "WHEN MATCHED THEN UPDATE SET y = 0 WHEN NOT MATCHED THEN INSERT (id) VALUES (s.id)"
                session(
                    f"MERGE INTO people p USING (SELECT unnest({reached + fresh}) AS id) s ON p.id = s.id {clauses}"
                )
                model |= dict.fromkeys(fresh, (None, None))
            case "load":
                source = db.cr.write("night.csv", HEADER + "".join(f"{row},,Al,west,0\n" for row in fresh + ids))
                db.cr("protect", source, "--table", "people", "--merge-on", "id")
                model |= dict.fromkeys(fresh, (None, None))
            case "tidy":
                db(chance.choice(["VACUUM", "ALTER TABLE people ADD COLUMN z INT; ALTER TABLE people DROP COLUMN z"]))
        assert overrides(db) == [(row, *model[row]) for row in sorted(model)], (step, kind)
        assert writer.ids() == [row for row in sorted(model) if model[row][0] is None], (step, kind)


@pytest.mark.parametrize("way", ["replace", "overwrite", "load"])
def test_overrides_go_to_the_row_with_the_same_key_when_the_rows_are_replaced(db, way):
    db(f"UPDATE people SET _acl = ['legal'] WHERE id < 3; UPDATE people SET _expires = {FUTURE} WHERE id IN (1, 3)")
    loader = db.user(WRITE, "legal", *TOKENIZE)
    if way == "replace":
        source = db.cr.write("night.csv", HEADER + "9,,Al,west,0\n3,,Al,west,0\n1,,Al,west,0\n")
        db.cr("protect", source, "--table", "people", "--replace")
    elif way == "overwrite":
        loader("INSERT OVERWRITE people (id) VALUES (9), (3), (1)")
    else:
        rows = pa.table({"id": [9, 3, 1], "y": [0] * 3} | {name: ["1"] * 3 for name in ["ssn", "name", "region"]})
        with cloakroom.connect(db.gateway.url, api_key=db.key) as connection:
            connection.write("people", rows, mode="overwrite")
    assert overrides(db) == [(1, ["legal"], 2999), (3, None, 2999), (9, None, None)]


@pytest.mark.parametrize("mode", [["--replace"], ["--merge-on", "id"]])
def test_a_row_does_not_inherit_the_end_of_an_earlier_one_with_its_key(db, mode):
    db(f"UPDATE people SET _expires = {PAST} WHERE id = 3; INSERT INTO people (id) VALUES (3)")
    db.cr("protect", db.cr.write("night.csv", HEADER + "3,,Al,west,0\n"), "--table", "people", *mode)
    assert (3, None, "Al", "west", 0) in db.people()


def test_a_load_over_http_keeps_the_key_unique_and_hidden_rows_in_place(db):
    db("CREATE TABLE t (id BIGINT PRIMARY KEY); INSERT INTO t VALUES (1), (2); UPDATE t SET _acl = [] WHERE id = 1")
    with cloakroom.connect(db.gateway.url, api_key=db.user("SELECT, INSERT, DELETE ON t").key) as connection:
        for ids, mode in [([2], "append"), ([3, 3], "append"), ([None, 3], "append"), ([5], "overwrite")]:
            with pytest.raises(cloakroom.Error):
                connection.write("t", pa.table({"id": ids}), mode=mode)
        assert db.ids("t") == [1, 2]
        assert db.user("SELECT, INSERT, DELETE ON t")("INSERT OVERWRITE t VALUES (4)") == 1
        assert db.ids("t") == [1, 4]


def test_an_expired_row_vanishes_at_once_in_every_interface(db):
    db(f"ALTER USER clear PASSWORD '{PASSWORD}'; CREATE VIEW v AS SELECT id FROM people; GRANT SELECT ON v TO clear")
    db("UPDATE people SET _expires = now() + INTERVAL '1 second' WHERE id = 3")
    tickets = db.clear.tickets("SELECT id FROM people")
    eventually(lambda: db.ids() == [1, 2, 4])
    left = [(1,), (2,), (4,)]
    assert db.clear.read(tickets) == left
    for client in CLIENTS.values():
        with client(db.gateway, "clear") as connection:
            assert sorted(connection.rows("SELECT id FROM v")) == left
            assert connection.rows("SELECT count(*), max(y) FROM people") == [(3, 4)]
    assert sorted(db.cr.rows("SELECT id FROM people", "clear")) == left
    with cloakroom.connect(db.gateway.url, api_key=db.clear.key) as connection:
        assert connection.table("people").to_arrow().num_rows == 3
    assert db("UPDATE people SET _expires = NULL WHERE id = 3") == 0
    assert db("INSERT INTO people (id) VALUES (3)") == 1
    assert db.people()[2] == (3, None, None, None, None)


@pytest.mark.parametrize("override", ["_acl = ['legal']", f"_expires = {PAST}"])
def test_an_older_ticket_does_not_show_a_row_that_has_since_been_hidden(db, override):
    [ticket, *_] = db.clear.tickets("SELECT id FROM people")
    db(f"UPDATE people SET {override} WHERE id = 1")
    answer = db.client.post(
        "/v1/read", json={"ticket": ticket}, headers={"Accept": "application/vnd.apache.arrow.stream"}
    )
    assert answer.is_client_error or 1 not in from_arrow(answer.content)["id"].to_pylist()


def test_vacuum_removes_expired_rows_from_disk(db):
    db(f"UPDATE people SET _expires = {PAST} WHERE id IN (1, 3, 4)")
    db.cr("sql", "VACUUM people")
    eventually(lambda: len(db.files("*.parquet")) == 1)
    assert [table["id"].to_pylist() for table in db.on_disk()] == [[2]]


def test_a_ttl_counts_from_each_rows_insert_and_an_expired_row_never_comes_back(db):
    db(f"UPDATE people SET _expires = {FUTURE} WHERE id = 1")
    time.sleep(3)
    db("INSERT INTO people (id) VALUES (5); UPDATE people SET y = 0 WHERE id IN (2, 5); VACUUM")
    db("ALTER TABLE people SET TTL '3 seconds'; ALTER TABLE people SET TTL '90 days'")
    assert [row for row in db.ids() if row != 5] == [1]
    db("INSERT INTO people (id) VALUES (2); ALTER TABLE people SET TTL NULL; VACUUM")
    assert [row for row in db.ids() if row != 5] == [1, 2]
    assert db("UPDATE people SET _expires = NULL WHERE id = 1") == 1
    db("ALTER TABLE people SET TTL '1 second'")
    eventually(lambda: db.clear.ids() == [])
    db("VACUUM")
    eventually(lambda: not db.files())
