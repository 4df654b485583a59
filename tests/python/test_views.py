"""Views and materialized views."""

import pytest
from clients import PASSWORD, eventually, postgres
from teams import FUTURE, NORTH, PEOPLE, WRITE

BY_REGION = "CREATE MATERIALIZED VIEW m AS SELECT region, count(*) AS n FROM people GROUP BY region"
NESTED = [
    "SELECT id, ssn FROM v",
    "SELECT id, ssn FROM w",
    "WITH c AS (SELECT * FROM w) SELECT id, ssn FROM c",
    "SELECT id, (SELECT first_value(ssn) FROM v WHERE v.id = w.id) FROM w",
    "SELECT a.id, b.ssn FROM v a JOIN w b ON a.id = b.id",
]


@pytest.mark.parametrize("reveal", [[], ["REVEAL ON people"], ["REVEAL ON ELEMENT ssn MASKED WITH last(4)"]])
def test_a_view_is_granted_without_its_table_and_column_rights_stay_the_callers(db, reveal):
    owner, caller = db.user("CREATE", "SELECT, REVEAL ON people"), db.user(*reveal)
    owner("CREATE VIEW v AS SELECT id, ssn, y FROM people WHERE region = 'north'; CREATE VIEW w AS SELECT * FROM v")
    caller.denied("SELECT * FROM v")
    owner(f"GRANT SELECT ON w TO {caller.name}")
    assert caller.ids("w") == [1, 2]
    assert [row[0] for row in caller("SHOW TABLES")] == ["w"]
    for name in ["people", "v"]:
        caller.denied(f"SELECT * FROM w, {name}")
    owner(f"GRANT SELECT ON v TO {caller.name}")
    expected = db.user(NORTH, *reveal)("SELECT id, ssn FROM people")
    for sql in NESTED:
        assert caller(sql) == expected, sql
    assert caller.read(caller.tickets(NESTED[1])) == expected


def test_a_view_never_computes_on_values_that_its_caller_may_not_see(db):
    owner, caller = db.user("CREATE", "SELECT, REVEAL ON people", "REVEAL ON ELEMENT ssn"), db.user()
    for query in [
        "SELECT ssn || '' AS a FROM people",
        "SELECT id FROM people WHERE ssn LIKE '900-1%'",
        "SELECT detokenize('ssn', token(ssn)) AS a FROM people",
        "SELECT id FROM people WHERE ssn = lookup('900-11-1111')",
    ]:
        owner(f"CREATE OR REPLACE VIEW v AS {query}; GRANT SELECT ON v TO {caller.name}")
        assert owner("SELECT * FROM v")
        assert "900-1" not in caller.refused("SELECT * FROM v")


def test_rows_are_those_of_the_owner_and_of_the_caller(db):
    owner = db.user("CREATE", "SELECT ON people WHERE id < 4")
    owner("CREATE VIEW v AS SELECT id FROM people; GRANT SELECT ON v TO legal")
    plain, south = db.user("legal"), db.user("legal", "SELECT ON people WHERE region = 'south'")
    assert (plain.ids("v"), south.ids("v"), db.user("legal", "SELECT ON people").ids("v")) == (
        [1, 2, 3],
        [3],
        [1, 2, 3],
    )
    db.user("legal", "DENY SELECT ON people").denied("SELECT * FROM v")
    db.user("legal", "DENY SELECT ON v").denied("SELECT * FROM v")
    db(f"CREATE ROLE board; GRANT board TO {owner.name}; UPDATE people SET _acl = ['board'] WHERE id = 1")
    assert plain.ids("v") == [2, 3]
    db(f"REVOKE SELECT ON people FROM {owner.name}")
    plain.denied("SELECT * FROM v")


def test_an_owners_filter_goes_by_the_owner_and_a_views_query_by_the_caller(db):
    owner = db.user("CREATE", "SELECT ON people WHERE region = user_attr('region')")
    caller = db.user("legal")
    db(f"ALTER USER {owner.name} SET region = 'north'; ALTER USER {caller.name} SET region = 'south'")
    owner("CREATE VIEW v AS SELECT id, current_user AS who FROM people; GRANT SELECT ON v TO legal")
    assert caller("SELECT * FROM v") == [(1, caller.name), (2, caller.name)]


def test_a_reveal_for_some_rows_does_not_spread_through_a_view(db):
    db("CREATE ROLE desk; GRANT SELECT ON people TO desk WHERE region = 'north'; GRANT REVEAL ON people TO desk")
    db("CREATE VIEW v AS SELECT id, name FROM people; GRANT SELECT ON v TO legal")
    assert db.user("desk", "legal")("SELECT * FROM v") == [(1, "Ana Bel"), (2, "Li")]
    assert db.user("desk", "legal", "SELECT ON people")("SELECT count(name), count(*) FROM v") == [(2, 4)]


def test_a_denied_column_is_not_in_the_view_or_makes_it_refused(same_db):
    caller, db = same_db.user("DENY SELECT ON people (y)"), same_db
    for query, columns in {
        "SELECT * FROM people": ["id", "ssn", "name", "region"],
        "SELECT id, y + 1 AS z FROM people": ["id"],
        "SELECT id, rank() OVER (ORDER BY y) AS z FROM people": ["id"],
        "SELECT id, (SELECT max(y) FROM people) AS z FROM people": ["id"],
        "SELECT region, sum(y) AS z FROM people GROUP BY region": ["region"],
        "SELECT id, id AS z FROM people UNION ALL SELECT id, y FROM people": ["id"],
        "SELECT id FROM people WHERE y > 2": None,
        "SELECT id FROM people ORDER BY y LIMIT 1": None,
        "SELECT count(*) AS n FROM people GROUP BY y": None,
        "SELECT DISTINCT region, y FROM people": None,
        "SELECT id, unnest(range(y)) AS z FROM people": None,
        "SELECT a.id FROM people a JOIN people b USING (y)": None,
        "SELECT id FROM people WHERE id IN (SELECT y FROM people)": None,
    }.items():
        db(f"CREATE OR REPLACE VIEW v AS {query}; GRANT SELECT ON v TO {caller.name}")
        answer = caller.post("SELECT * FROM v")
        assert answer.json().get("columns") == columns, f"{query}\n{answer.text}"


def test_an_owner_cannot_pass_on_a_column_that_is_denied_to_them(db):
    owner, caller = db.user("CREATE", "SELECT ON people"), db.user("legal")
    owner("CREATE VIEW v AS SELECT id, y FROM people; GRANT SELECT ON v TO legal")
    db(f"DENY SELECT ON people (y) TO {owner.name}")
    caller.refused("SELECT y FROM v")
    owner.refused("CREATE VIEW w AS SELECT y FROM people")


@pytest.mark.parametrize(
    "view",
    [
        "SELECT * FROM people WHERE lower(region) = 'north'",
        "SELECT p.* FROM people p JOIN (VALUES (1), (2)) s(id) ON p.id = s.id",
        "SELECT * FROM people WHERE id IN (SELECT id FROM people WHERE y < 3)",
        "SELECT id, y, region FROM people GROUP BY id, y, region HAVING max(id) < 3",
    ],
)
def test_a_callers_expressions_never_run_on_rows_that_the_view_leaves_out(same_db, view):
    caller = same_db.user("REVEAL ON people")
    same_db(f"CREATE OR REPLACE VIEW v AS {view}; GRANT SELECT ON v TO {caller.name}")
    assert caller.ids("v WHERE 1 / (y - 20) <= 0") == [1, 2]
    assert caller.ids("v WHERE CAST(replace(region, 'north', '1') AS INT) > 0") == [1, 2]
    assert caller("SELECT a.id FROM v a JOIN v b ON 1 / (b.y - 20) <= 0 AND a.id = b.id") == [(1,), (2,)]
    plans = [caller(f"EXPLAIN ANALYZE SELECT id FROM v WHERE id = {row}") for row in [3, 9]]
    assert ["output_rows=1" in str(plan) for plan in plans] == [False, False]
    assert "rows=4" not in str(caller("EXPLAIN ANALYZE VERBOSE SELECT id FROM v"))


def test_replacing_keeps_grants_and_dropping_removes_them(db):
    owner, rival, caller = db.user("CREATE", "SELECT ON people"), db.user("CREATE"), db.user("legal")
    owner("CREATE VIEW v (id) AS SELECT y FROM people WHERE id = 3; GRANT SELECT ON v TO legal")
    assert caller.ids("v") == [20]
    for sql in ["CREATE OR REPLACE VIEW v AS SELECT 7 AS id", "DROP VIEW v", "CREATE VIEW w AS SELECT * FROM v"]:
        rival.refused(sql)
    owner("CREATE OR REPLACE VIEW v AS SELECT id FROM people WHERE id = 2")
    assert caller.ids("v") == [2]
    owner("DROP VIEW v; DROP VIEW IF EXISTS v; CREATE VIEW v AS SELECT 1 AS id")
    caller.denied("SELECT * FROM v")


def test_replacing_anothers_view_does_not_borrow_their_rights(db):
    db("CREATE VIEW v AS SELECT 0 AS id")
    editor = db.user("CREATE", NORTH, "SELECT, ALTER, DROP ON v")
    editor.post("CREATE OR REPLACE VIEW v AS SELECT id FROM people")
    db(f"REVOKE SELECT ON people FROM {editor.name}")
    assert not editor.may("SELECT * FROM v") or editor.ids("v") == [0]


def test_what_a_view_uses_stays_and_a_view_keeps_its_columns(db):
    db("CREATE VIEW v AS SELECT id FROM people WHERE y > 2; CREATE VIEW w AS SELECT * FROM v")
    for sql in ["DROP TABLE people", "ALTER TABLE people DROP COLUMN y", "DROP VIEW v"]:
        db.refused(sql)
    db("ALTER TABLE people DROP COLUMN name; CREATE VIEW every AS SELECT * FROM people")
    columns = db.columns("every")
    db("ALTER TABLE people ADD COLUMN secret INT")
    assert db.columns("every") == columns
    db.post("ALTER TABLE people RENAME COLUMN y TO z; ALTER TABLE people RENAME COLUMN secret TO y")
    assert db.ids("w") == [3, 4]
    db("DROP VIEW every; DROP VIEW w; DROP VIEW v; DROP TABLE people")


@pytest.mark.parametrize(
    "view", ["(a, b, c, d, e) AS SELECT * FROM people", "AS SELECT 0 a, 0 e UNION ALL SELECT * FROM t"]
)
def test_a_star_in_a_view_goes_on_meaning_the_same_columns(db, view):
    db(f"CREATE TABLE t AS SELECT id, y FROM people; CREATE VIEW v {view}")
    before = db("SELECT * FROM v")
    for change in ["ADD COLUMN secret BIGINT", "DROP COLUMN y"]:
        for table in ["people", "t"]:
            db.post(f"ALTER TABLE {table} {change}")
        assert db("SELECT * FROM v") == before


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO {} (id) VALUES (9)",
        "UPDATE {} SET id = 0",
        "DELETE FROM {}",
        "ALTER TABLE {} ADD COLUMN z INT",
        "DROP TABLE {}",
        "CREATE TABLE {} (a INT)",
    ],
)
@pytest.mark.parametrize("kind", ["VIEW", "MATERIALIZED VIEW"])
def test_a_view_cannot_be_written_to(same_db, kind, sql):
    name = f"view{next(same_db.numbers)}"
    same_db(f"CREATE TABLE {name}_ids AS SELECT id FROM people; CREATE {kind} {name} AS SELECT id FROM {name}_ids")
    same_db.refused(sql.format(name))
    assert same_db(f"SELECT * FROM {name}") == [(1,), (2,), (3,), (4,)]


def test_bad_views_are_refused(db):
    db("CREATE VIEW v1 AS SELECT id, ssn FROM people")
    for depth in range(2, 17):
        db(f"CREATE VIEW v{depth} AS SELECT * FROM v{depth - 1}")
    for sql in [
        "CREATE VIEW v17 AS SELECT * FROM v16",
        "CREATE OR REPLACE VIEW v1 AS SELECT * FROM v2",
        "CREATE OR REPLACE VIEW people AS SELECT 1 AS id",
        "CREATE VIEW v AS SELECT id, y AS id FROM people",
        "CREATE VIEW v AS SELECT nothing FROM people",
        "CREATE VIEW v AS SELECT input_file_name() FROM people",
        "GRANT SELECT ON v1 TO legal WHERE id = 1",
        "GRANT REVEAL ON v1 (ssn) TO legal",
        "GRANT INSERT ON v1 TO legal",
        "DROP VIEW people",
        "REFRESH MATERIALIZED VIEW v1",
    ]:
        db.refused(sql)
    assert db.ids("v16") == [1, 2, 3, 4]


def test_a_callers_names_do_not_reach_into_a_view(same_db):
    caller = same_db.user()
    same_db(f"CREATE OR REPLACE VIEW v AS SELECT id FROM people WHERE y < 3; GRANT SELECT ON v TO {caller.name}")
    assert caller("WITH people AS (SELECT 9 AS id, 0 AS y) SELECT id FROM v") == [(1,), (2,)]


def test_a_write_reads_a_view_with_the_writers_rights(db):
    db("CREATE VIEW v AS SELECT id, ssn AS open FROM people WHERE id = 1")
    writer = db.user(WRITE, "SELECT ON v", "REVEAL ON people", "CREATE")
    writer.refused("UPDATE people SET region = (SELECT open FROM v)")
    assert writer("UPDATE people SET ssn = v.open FROM v WHERE people.id = v.id + 3") == 1
    assert db.people()[3][1] == PEOPLE[0][1]
    writer("CREATE TABLE t AS SELECT * FROM v")
    assert db("SELECT * FROM t") == db("SELECT * FROM v")


def test_views_are_listed_and_their_reveals_audited(db):
    db("CREATE VIEW v AS SELECT id, ssn AS number FROM people")
    caller = db.user("SELECT ON v", "REVEAL ON people")
    assert caller("DESCRIBE v")[1][2:] == ("ssn", "clear")
    assert caller("SELECT number FROM v WHERE id = 1") == [(PEOPLE[0][1],)]
    assert db(f"SELECT 1 FROM audit_log WHERE \"user\" = '{caller.name}' AND array_has(revealed, 'people.ssn')")
    db(f"ALTER USER {caller.name} PASSWORD '{PASSWORD}'")
    with postgres(db.gateway, caller.name) as connection:
        listed = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'public'"
        assert connection.execute(listed).fetchall() == [("v", "id"), ("v", "number")]


# Materialized views


def test_a_materialized_view_changes_only_when_it_is_refreshed(db):
    owner, reader, others = db.user("CREATE", "SELECT ON people"), db.user("legal"), db.files()
    owner(f"{BY_REGION}; GRANT SELECT ON m TO legal")
    db("UPDATE people SET region = 'north' WHERE id = 3")
    assert reader("SELECT * FROM m") == [("north", 2), ("south", 2)]
    reader.denied("REFRESH MATERIALIZED VIEW m")
    owner("REFRESH MATERIALIZED VIEW m")
    assert reader("SELECT * FROM m") == [("north", 3), ("south", 1)]
    db(f"REVOKE SELECT ON people FROM {owner.name}")
    db.refused("REFRESH MATERIALIZED VIEW m")
    owner("DROP MATERIALIZED VIEW m")
    eventually(lambda: len(db.files()) == len(others))


def test_a_materialized_view_is_stored_under_both_layers(db):
    owner, others = db.user("CREATE", "SELECT, REVEAL ON people"), db.files()
    owner("CREATE MATERIALIZED VIEW m AS SELECT ssn, 'Marker' AS note FROM people WHERE name = 'Li'")
    assert len(db.files() - others) == 1
    assert b"Marker" not in db.cr.stored_bytes()
    [(token,)] = db("SELECT ssn FROM people WHERE id = 2")
    assert [{"ssn": token, "note": "Marker"}] in [table.to_pylist() for table in db.on_disk()]
    assert db.user("SELECT ON m")("SELECT ssn FROM m") == [(token,)]
    assert db.user("SELECT ON m", "REVEAL ON ELEMENT ssn")("SELECT ssn FROM m") == [(PEOPLE[1][1],)]


POLICIES = [
    "GRANT SELECT ON people TO legal WHERE region = 'north'",
    "DENY SELECT ON people (region) TO legal",
    "UPDATE people SET _acl = [] WHERE id = 1",
    f"UPDATE people SET _expires = {FUTURE} WHERE id = 1",
    "ALTER TABLE people SET TTL '90 days'",
]


@pytest.mark.parametrize("policy", [*POLICIES, "DENY SELECT ON people TO legal", "DENY REVEAL ON people TO legal"])
def test_a_materialized_view_never_gets_round_a_sources_policy(db, policy):
    db("CREATE VIEW v AS SELECT * FROM people; CREATE MATERIALIZED VIEW m AS SELECT region, ssn FROM v")
    db("CREATE MATERIALIZED VIEW mm AS SELECT * FROM m; CREATE VIEW over AS SELECT * FROM m")
    reader = db.user("legal", "SELECT ON m", "SELECT ON mm", "SELECT ON over")
    assert len(reader("SELECT * FROM mm")) == 4
    db(policy)
    for name in ["m", "mm", "over"]:
        reader.refused(f"SELECT count(*) FROM {name}")
    if policy in POLICIES:
        db.refused("REFRESH MATERIALIZED VIEW m")
        db.refused("CREATE MATERIALIZED VIEW another AS SELECT (SELECT count(*) FROM v) AS n")


@pytest.mark.parametrize("call", ["current_user", "user_attr('region')"])
def test_a_materialized_view_does_not_depend_on_who_asks(same_db, call):
    same_db(f"CREATE OR REPLACE VIEW v AS SELECT id FROM people WHERE region = {call}")
    for query in [f"SELECT {call} AS a", "SELECT * FROM v"]:
        assert same_db.refused(f"CREATE MATERIALIZED VIEW m AS {query}")


def test_protecting_a_column_leaves_no_clear_copy_in_a_materialized_view(db):
    db(BY_REGION)
    assert "the view m" in db.refused("ALTER TABLE people ALTER COLUMN region PROTECTED WITH address")
    assert db.people() == PEOPLE
