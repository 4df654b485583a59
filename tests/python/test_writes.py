"""Tables and writes: who may change what, and what may go into a column."""

from datetime import date
from decimal import Decimal

import duckdb
import pytest
from clients import PASSWORD, eventually, flight, postgres
from teams import COLUMNS, NORTH, PEOPLE, TOKENIZE, WRITE, in_order

CLEAR, MASK = "REVEAL ON people", "REVEAL ON people (ssn) MASKED WITH last(4)"
MERGE = "MERGE INTO people p USING (VALUES (1), (9)) s(id) ON p.id = s.id"


def test_creators_manage_their_own_and_administrators_everything(db):
    reader, creator, rival, admin = db.user(), db.user(*TOKENIZE), db.user("CREATE"), db.user("ADMIN")
    for sql in ["CREATE TABLE t (a INT)", "CREATE TABLE t AS SELECT 1 AS a", "CREATE VIEW t AS SELECT 1 AS a"]:
        creator.denied(sql)
    rival.denied(f"GRANT CREATE TO {creator.name}")
    admin(f"GRANT CREATE TO {creator.name}")
    creator(f"CREATE TABLE t ({COLUMNS}); INSERT INTO t (id, ssn) VALUES (1, '900-11-1111'), (2, NULL)")
    assert creator("SELECT ssn FROM t WHERE id = 1") == db("SELECT ssn FROM people WHERE id = 1") != [("900-11-1111",)]
    creator(f"GRANT SELECT ON t TO {reader.name} WHERE id = 2")
    assert reader.ids("t") == [2]
    for other in [reader, rival]:
        for sql in ["DROP TABLE t", "ALTER TABLE t ADD COLUMN z INT", f"GRANT SELECT ON t TO {rival.name}"]:
            other.refused(sql)
    for what in [
        "REVEAL ON t (ssn) TO {}",
        "REVEAL ON t TO {} MASKED WITH redact",
        "LOOKUP ON t (ssn) TO {}",
        "TOKENIZE ON ELEMENT ssn TO {}",
        "SELECT ON t TO {} WHERE ssn LIKE '9%'",
        "SELECT ON people TO {}",
        "legal TO {}",
        "ADMIN TO {}",
    ]:
        creator.denied(f"GRANT {what.format(creator.name)}")
    creator(f"GRANT ALTER, DROP ON t TO {rival.name}")
    rival("ALTER TABLE t ADD COLUMN z INT")
    admin("ALTER TABLE t DROP COLUMN z")
    admin.denied("SELECT * FROM t")
    admin(f"REVOKE SELECT ON t FROM {creator.name}")
    creator.denied("SELECT * FROM t")
    rival("DROP TABLE t; CREATE TABLE t (id INT)")
    reader.denied("SELECT * FROM t")
    creator.refused("DROP TABLE t")


def test_a_new_user_does_not_inherit_the_tables_of_a_dropped_namesake(db):
    db.user("CREATE", name="kim")("CREATE TABLE t (id INT)")
    if db.may("DROP USER kim"):
        assert not db.user("CREATE", name="kim").may("GRANT SELECT ON t TO kim")
    assert db.ids("t") == []


@pytest.mark.parametrize(
    ("sql", "needs"),
    [
        ("INSERT INTO people (id) SELECT 9 WHERE false", "INSERT"),
        ("INSERT OVERWRITE people (id) VALUES (9)", "INSERT DELETE SELECT"),
        ("UPDATE people SET y = 0 WHERE false", "UPDATE SELECT"),
        ("DELETE FROM people WHERE false", "DELETE SELECT"),
        (f"{MERGE} WHEN MATCHED THEN UPDATE SET y = 0", "UPDATE SELECT"),
        (f"{MERGE} WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT (id) VALUES (s.id)", "DELETE INSERT SELECT"),
        ("ALTER TABLE people ADD COLUMN z INT", "ALTER"),
        ("VACUUM people", "ALTER"),
        ("DROP TABLE people", "DROP"),
    ],
)
def test_each_statement_needs_its_own_privileges(db, sql, needs):
    for missing in needs.split():
        others = ", ".join({"SELECT", "INSERT", "UPDATE", "DELETE", "ALTER", "DROP"} - {missing})
        db.user(f"{others} ON people", "CREATE").denied(sql)
        db.user(f"{others}, {missing} ON people", f"DENY {missing} ON people").denied(sql)
    assert db.people() == PEOPLE
    db.user(f"{', '.join(needs.split())} ON people")(sql)


def test_a_table_that_a_user_may_not_use_looks_like_one_that_is_missing(same_db):
    stranger = same_db.user("CREATE")
    for sql in [
        "INSERT INTO {} (nothing) VALUES (1)",
        "INSERT OVERWRITE {} VALUES (1)",
        "UPDATE {} SET nothing = 1",
        "DELETE FROM {}",
        "MERGE INTO {} t USING (VALUES (1)) s(a) ON true WHEN MATCHED THEN DELETE",
        "ALTER TABLE {} DROP COLUMN nothing",
        "CREATE TABLE copy AS SELECT * FROM {}",
        "CREATE VIEW copy AS SELECT * FROM {}",
        "GRANT SELECT ON {} TO legal",
        "VACUUM {}",
        "DROP TABLE {}",
    ]:
        there, missing = (stranger.refused(sql.format(name)).replace(name, "?") for name in ["people", "nowhere"])
        assert there == missing, sql


def test_columns_keep_their_types(db):
    columns = {
        "INT": ("-7", -7),
        "TEXT": ("'Zoë''s'", "Zoë's"),
        "BOOLEAN": ("true", True),
        "DOUBLE": ("1.5", 1.5),
        "DECIMAL(20, 2)": ("123456789012345678.91", Decimal("123456789012345678.91")),
        "DATE": ("'1990-05-06'", date(1990, 5, 6)),
        "INT[]": ("[1, NULL]", [1, None]),
        "INT PROTECTED WITH integer": ("-7", -7),
        "DATE PROTECTED WITH date": ("'1990-05-06'", date(1990, 5, 6)),
        "DECIMAL(9, 2) PROTECTED WITH decimal": ("12.5", Decimal("12.50")),
        "TEXT PROTECTED WITH gcm": ("''", ""),
        "BIGINT PROTECTED WITH ssn": ("123456789", 123456789),
    }
    db(f"CREATE TABLE t ({', '.join(f'c{n} {kind}' for n, kind in enumerate(columns))})")
    for cells in [[text for text, _ in columns.values()], ["NULL"] * len(columns)]:
        assert db(f"INSERT INTO t VALUES ({', '.join(cells)})") == 1
    assert db("UPDATE t SET c0 = c0") == 2
    assert [
        list(row.values()) for row in sorted(db.cr.revealed("t").to_pylist(), key=lambda row: row["c0"] is None)
    ] == [
        [value for _, value in columns.values()],
        [None] * len(columns),
    ]


def test_an_insert_may_select_one_expression_twice(db):
    assert db("INSERT INTO people (id, region, y) SELECT 9, NULL, NULL") == 1
    assert db("INSERT INTO people (id, y) SELECT (SELECT max(id) + 1 FROM people), (SELECT max(y) FROM people)") == 1
    assert db("SELECT id, y FROM people WHERE id > 4") == [(9, None), (10, 20)]


@pytest.mark.parametrize(
    ("sql", "ids", "stored"),
    [
        ("DELETE FROM t WHERE id = 9 OR id NOT IN (SELECT other FROM t)", [1, 2], []),
        ("INSERT INTO t (id, code) VALUES (3, '007'), (4, 8)", [1, 2, 3, 4], [("007",), ("8",)]),
        ("UPDATE t SET amount = 1234567890123456.71 WHERE id = 1", [1, 2], [("1234567890123456.71",)]),
    ],
)
def test_a_write_neither_loses_rows_nor_changes_values(db, sql, ids, stored):
    """The engine alone gets these wrong."""
    db("CREATE TABLE t (id INT, other INT, code TEXT, amount DECIMAL(20, 2))")
    db("INSERT INTO t (id, other) VALUES (1, 1), (2, NULL)")
    db(sql)
    cells = db("SELECT coalesce(code, CAST(amount AS TEXT)) FROM t WHERE code IS NOT NULL OR amount IS NOT NULL")
    assert (db.ids("t"), cells) == (ids, stored)


def test_if_not_exists_and_a_key_of_several_columns(db):
    db("CREATE TABLE IF NOT EXISTS people (z INT); CREATE TABLE IF NOT EXISTS people AS SELECT 1 AS z")
    assert db.people() == PEOPLE
    db("CREATE TABLE t (a INT, b TEXT PROTECTED WITH name, c TEXT NOT NULL, PRIMARY KEY (a, b))")
    assert db("INSERT INTO t VALUES (1, 'x', ''), (1, 'y', ''), (2, 'x', '')") == 3
    assert "Marker" not in db.refused("INSERT INTO t VALUES (1, 'Marker', ''), (1, 'Marker', '')")
    for row in ["1, 'y', ''", "3, NULL, ''", "3, 'x', NULL"]:
        db.refused(f"INSERT INTO t VALUES ({row})")
    db.refused("UPDATE t SET a = 1")
    db.refused("UPDATE t SET c = NULL")
    assert db("UPDATE t SET a = 3 - a") == 3
    assert db("SELECT a, detokenize('name', b) FROM t") == [(1, "x"), (2, "x"), (2, "y")]


def test_a_key_can_be_added_once_the_rows_allow_it(db):
    db("CREATE TABLE t AS SELECT id % 3 AS id, ssn FROM people")
    db.refused("ALTER TABLE t ADD PRIMARY KEY (id)")
    db.refused("ALTER TABLE t ADD PRIMARY KEY (ssn)")
    db("DELETE FROM t WHERE ssn IS NULL; ALTER TABLE t ADD PRIMARY KEY (id)")
    db.refused("INSERT INTO t (id) VALUES (1)")
    db.refused("INSERT INTO t (id) VALUES (NULL)")
    assert db.ids("t") == [0, 1, 2]


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE people (a INT)",
        "CREATE TABLE audit_log (a INT)",
        "CREATE TABLE t ()",
        "CREATE TABLE t (a INT, a INT)",
        "CREATE TABLE t (a INT PRIMARY KEY, _acl TEXT)",
        "CREATE TABLE t (a INT, PRIMARY KEY (b))",
        "CREATE TABLE t (a INT PRIMARY KEY, b INT PRIMARY KEY)",
        "CREATE TABLE t (a TEXT PROTECTED WITH snn)",
        "CREATE TABLE t (a TEXT PROTECTED WITH gcm PRIMARY KEY)",
        "CREATE TABLE t (a BOOLEAN PROTECTED WITH date)",
        "CREATE TABLE t (a INT CHECK (a > 0))",
        "CREATE TABLE t (a INT UNIQUE)",
        "CREATE TABLE t AS SELECT 1 / (y - 20) AS a FROM people",
        "INSERT INTO people VALUES (9)",
        "INSERT INTO people (id, y) VALUES (9)",
        "INSERT INTO people (id, id) VALUES (8, 9)",
        "INSERT INTO people (id, nothing) VALUES (9, 1)",
        "INSERT INTO people (y) VALUES (9)",
        "INSERT INTO people (id) VALUES (9), (4)",
        "INSERT INTO people (id) VALUES (9), (9)",
        "INSERT INTO people (id) VALUES (9), (9.5)",
        "INSERT INTO people (id, y) VALUES (9, 'MARKER')",
        "INSERT INTO people (id, ssn) VALUES (9, repeat('MARKER', 1000))",
        "INSERT INTO people (id) VALUES (1) ON CONFLICT DO NOTHING",
        "INSERT OVERWRITE people (id) SELECT 100 / (y - 20) FROM people",
        "INSERT OVERWRITE people (id) VALUES (1), (1)",
        "UPDATE people SET y = 1 / (y - 20)",
        "UPDATE people SET y = y / 2.0",
        "UPDATE people SET y = 1, y = 2",
        "UPDATE people SET y = count(*)",
        "UPDATE people SET id = 4 WHERE id = 1",
        "UPDATE people SET id = NULL WHERE id = 1",
        "UPDATE people SET y = s.y FROM (VALUES (1, 5), (1, 6)) s(id, y) WHERE people.id = s.id",
        "UPDATE people SET y = 0 LIMIT 1",
        "DELETE FROM people LIMIT 1",
        "DELETE FROM people RETURNING id",
        "DELETE FROM people WHERE ssn = '900-11-1111'",
        "DELETE FROM people WHERE 1 / (y - 20) <= 0",
        "MERGE INTO people p USING (VALUES (1), (1)) s(id) ON p.id = s.id WHEN MATCHED THEN UPDATE SET y = 0",
        f"{MERGE} WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT (id) VALUES (2)",
        "EXPLAIN ANALYZE DELETE FROM people",
        "ALTER TABLE people ADD COLUMN y INT",
        "ALTER TABLE people ADD COLUMN z INT NOT NULL",
        "ALTER TABLE people RENAME COLUMN y TO region",
        "ALTER TABLE people DROP COLUMN id",
        "ALTER TABLE people ALTER COLUMN ssn PROTECTED WITH phone",
        "ALTER TABLE people ALTER COLUMN region PROTECTED WITH integer",
        "ALTER TABLE people ADD PRIMARY KEY (y)",
        "INSERT INTO audit_log (sequence) VALUES (0)",
        "UPDATE audit_log SET rows = 0",
        "ALTER TABLE audit_log DROP COLUMN rows",
    ],
)
def test_a_bad_statement_changes_nothing(same_db, sql):
    before = same_db.files(), same_db("SHOW TABLES"), same_db("SHOW ELEMENTS")
    assert "MARKER" not in same_db.refused(sql)
    eventually(lambda: (same_db.files(), same_db("SHOW TABLES"), same_db("SHOW ELEMENTS")) == before)


@pytest.mark.parametrize(
    "condition",
    ["false", "NULL", "1 = 0", "id IN (SELECT 9)", "id <> id", "EXISTS (SELECT 1 WHERE false)", "id > 2 AND id < 2"],
)
def test_a_condition_that_is_never_true_touches_nothing(same_db, condition):
    before = same_db.files()
    assert same_db(f"DELETE FROM people WHERE {condition}") == 0
    assert same_db(f"UPDATE people SET y = 0 WHERE {condition}") == 0
    assert same_db(f"INSERT INTO people SELECT * FROM people WHERE {condition}") == 0
    assert same_db.files() == before


def test_only_an_administrator_makes_an_element_by_naming_a_scheme(db):
    sql = "CREATE TABLE t (age INT PROTECTED WITH integer)"
    db.user("CREATE").refused(sql)
    db.user("ADMIN")(sql)
    assert "age" in [row[0] for row in db("SHOW ELEMENTS")]
    db.refused("DROP ELEMENT age")


def test_attached_files_are_never_written(db):
    source = db.cr.write("lake/a.csv", "id,ssn\n1,900-11-1111\n")
    db.cr("attach", "lake", source.parent)
    for sql in ["INSERT INTO lake (id) VALUES (2)", "DELETE FROM lake", "ALTER TABLE lake DROP COLUMN ssn"]:
        db.refused(sql)
    db("VACUUM")
    assert [path.read_text() for path in source.parent.iterdir()] == ["id,ssn\n1,900-11-1111\n"]


# What may go into a column


def target(db, *grants):
    """A writer with these grants, and a table of their own to write to."""
    writer = db.user("SELECT ON people", "CREATE", *grants)
    writer(
        f"CREATE TABLE {writer.name} (id INT, ssn TEXT PROTECTED WITH ssn, phone TEXT PROTECTED WITH phone, open TEXT)"
    )
    db(f"GRANT SELECT ON {writer.name} TO clear; GRANT REVEAL ON {writer.name} TO clear")
    return writer


WAYS = {
    "insert": "INSERT INTO {t} (id, {column}) SELECT 1, {value} FROM people WHERE id = 1",
    "overwrite": "INSERT OVERWRITE {t} (id, {column}) SELECT 1, {value} FROM people WHERE id = 1",
    "update": "UPDATE {t} SET id = 1, {column} = v FROM (SELECT {value} AS v FROM people WHERE id = 1) s",
    "subquery": "UPDATE {t} SET id = 1, {column} = (SELECT {value} FROM people WHERE id = 1)",
    "merge": "MERGE INTO {t} USING (SELECT {value} AS v FROM people WHERE id = 1) s ON true "
    "WHEN MATCHED THEN UPDATE SET id = 1, {column} = v",
    "merge insert": "MERGE INTO {t} USING (SELECT {value} AS v FROM people WHERE id = 1) s ON false "
    "WHEN NOT MATCHED THEN INSERT (id, {column}) VALUES (1, v)",
}
SSN, PHONE, ELEMENT = "TOKENIZE ON ELEMENT ssn", "TOKENIZE ON ELEMENT phone", "REVEAL ON ELEMENT ssn"


@pytest.mark.parametrize(
    ("grants", "value", "column", "stored"),
    [
        ([], "'123'", "open", "123"),
        ([], "'123'", "ssn", None),
        ([SSN], "'123'", "ssn", "123"),
        ([], "region", "ssn", None),
        ([SSN], "region", "ssn", "north"),
        ([CLEAR], "ssn", "ssn", "900-11-1111"),
        ([CLEAR], "ssn", "phone", None),
        ([CLEAR, PHONE], "ssn", "phone", "900-11-1111"),
        ([CLEAR, SSN], "ssn", "open", None),
        ([CLEAR], "left(ssn, 3)", "ssn", None),
        ([CLEAR], "coalesce(nullif(ssn, ssn), '123')", "ssn", None),
        ([CLEAR], "lag(ssn, 1, '123') OVER (ORDER BY id)", "ssn", None),
        ([CLEAR], "(SELECT ssn FROM people WHERE false UNION ALL SELECT '123')", "ssn", None),
        ([CLEAR, SSN], "left(ssn, 3)", "ssn", "900"),
        ([CLEAR], "left(ssn, 3)", "open", None),
        ([CLEAR], "ssn IS NULL", "open", "false"),
        ([CLEAR], "count(ssn)", "open", "1"),
        ([ELEMENT], "detokenize('ssn', token(ssn))", "open", None),
        ([ELEMENT], "detokenize('ssn', token(ssn))", "ssn", None),
        ([ELEMENT, PHONE], "detokenize('ssn', token(ssn))", "phone", "900-11-1111"),
        ([], "ssn", "ssn", "900-11-1111"),
        ([PHONE], "ssn", "phone", None),
        ([], "ssn", "open", None),
        ([SSN], "token(ssn)", "ssn", None),
        ([SSN], "token(ssn) || ''", "ssn", None),
        ([], "length(token(ssn))", "open", "11"),
        ([MASK, SSN], "ssn", "ssn", None),
        ([MASK], "ssn", "open", None),
        ([MASK], "right(ssn, 4)", "open", None),
        ([MASK, SSN], "right(ssn, 4)", "ssn", None),
        (["REVEAL ON people (ssn) MASKED WITH token", SSN], "ssn", "ssn", "900-11-1111"),
    ],
)
def test_what_may_go_into_a_column(same_db, grants, value, column, stored):
    writer = target(same_db, *grants)
    for way, template in WAYS.items():
        writer(f"INSERT OVERWRITE {writer.name} (id) VALUES (0)")
        sql = template.format(t=writer.name, column=column, value=value)
        answer = writer.post(sql)
        assert "1111" not in answer.text
        assert answer.is_success == (stored is not None), f"{sql}\n{answer.text}"
        assert same_db.clear(f"SELECT {column} FROM {writer.name} WHERE id = 1") == [(stored,)] * bool(stored), way


@pytest.mark.parametrize(
    "query",
    [
        "SELECT max(ssn) FROM people",
        "SELECT length(name) FROM people",
        "SELECT CASE WHEN ssn LIKE '900-1%' THEN 'yes' END FROM people",
        "SELECT string_agg(ssn, ',') FROM people",
        "SELECT lag(ssn) OVER (ORDER BY id) FROM people",
        "SELECT ssn FROM people GROUP BY ROLLUP (ssn)",
        "SELECT DISTINCT ON (id) ssn FROM people",
        "SELECT unnest([ssn]) FROM people",
        "SELECT named_struct('a', ssn)['a'] FROM people",
        "SELECT region FROM people UNION ALL SELECT ssn FROM people",
        "SELECT (SELECT max(b.ssn) FROM people b WHERE b.id = a.id) FROM people a",
        "SELECT x FROM people p, LATERAL (SELECT p.ssn AS x) s",
        "SELECT ssn IN (SELECT '900-11-1111') FROM people",
        "VALUES ((SELECT max(ssn) FROM people))",
        "WITH a AS (SELECT ssn AS region FROM people) SELECT region FROM a",
        "WITH RECURSIVE r AS (SELECT '' AS a, '' AS b, 0 AS n UNION ALL "
        "SELECT b, ssn, n + 1 FROM r, people WHERE n < 2) SELECT a FROM r",
    ],
)
def test_no_shape_of_query_stores_a_revealed_value_unprotected(same_db, query):
    writer = target(same_db, CLEAR)
    writer.refused(f"INSERT INTO {writer.name} (open) {query}")
    for kind in ["TABLE", "MATERIALIZED VIEW"]:
        name = f"{writer.name}_{kind[0]}"
        if writer.may(f"CREATE {kind} {name} AS SELECT * FROM ({query}) q(v)"):
            [(_, _, element, *_)] = same_db(f"DESCRIBE {name}")
            assert element == "ssn"


@pytest.mark.parametrize(
    "there",
    [
        "REVEAL ON {} (ssn)",
        "REVEAL ON {} (ssn) MASKED WITH last(4)",
        "LOOKUP ON {} (ssn)",
        "SELECT ON {} WHERE ssn LIKE '900-1%'",
    ],
)
@pytest.mark.parametrize("way", WAYS)
def test_tokens_are_not_copied_to_where_their_writer_would_learn_more(same_db, there, way):
    writer = target(same_db, SSN)
    t = writer.name
    writer(f"INSERT INTO {t} (id, ssn) VALUES (0, '900-1')")
    same_db(f"REVOKE SELECT ON {t} FROM {t}" if there.startswith("SELECT") else "SELECT 1")
    same_db.user(there.format(t), name=t)
    writer.refused(WAYS[way].format(t=t, column="ssn", value="ssn"))
    assert same_db.clear(f"SELECT ssn FROM {t}") == [("900-1",)]


def test_tokens_are_not_moved_between_columns_or_rows_to_reveal_them(db):
    db("ALTER TABLE people ADD COLUMN spouse TEXT PROTECTED WITH ssn")
    db.user(WRITE, "REVEAL ON people (spouse)").refused("UPDATE people SET spouse = ssn")
    db("CREATE ROLE desk; GRANT SELECT ON people TO desk WHERE region = 'north'; GRANT REVEAL ON people TO desk")
    writer = db.user(WRITE, "desk", *TOKENIZE)
    writer.refused("UPDATE people SET region = 'north'")
    writer.refused(f"{MERGE} WHEN MATCHED THEN UPDATE SET region = 'north'")
    writer.post("INSERT INTO people (id, ssn, region) SELECT id + 10, ssn, 'north' FROM people")
    assert "3333" not in str(writer("SELECT * FROM people"))
    assert writer("UPDATE people SET y = 7 WHERE id < 5") == 4
    assert [row[:4] for row in db.people()[:4]] == [row[:4] for row in PEOPLE]


def test_the_column_by_which_a_shift_goes_cannot_be_updated_by_its_viewer_or_dropped(db):
    db("CREATE TABLE t (id INT, who TEXT PROTECTED WITH ssn, day DATE PROTECTED WITH date)")
    db("INSERT INTO t VALUES (1, '900-11-1111', '2020-01-01')")
    writer = db.user("SELECT, UPDATE ON t", "REVEAL ON t (day) MASKED WITH shift(30, BY who)", SSN)
    before = writer("SELECT day FROM t")
    writer.refused("UPDATE t SET who = '1'")
    db.refused("ALTER TABLE t DROP COLUMN who")
    db("ALTER TABLE t RENAME COLUMN who TO person")
    assert writer("UPDATE t SET id = 2") == 1
    assert writer("SELECT day FROM t") == before


def test_a_writer_cannot_learn_a_shift_from_a_date_of_their_choice(db):
    db("CREATE ELEMENT day AS date; CREATE TABLE t (who TEXT PROTECTED WITH ssn, day DATE PROTECTED WITH day)")
    db("INSERT INTO t VALUES ('900-11-1111', '2020-01-01')")
    shifted = "REVEAL ON t (day) MASKED WITH shift(30, BY who)"
    writer = db.user("SELECT, INSERT, UPDATE ON t", shifted, "TOKENIZE ON ELEMENT day")
    assert not writer.may("UPDATE t SET day = '2000-01-01'")
    assert not writer.may("INSERT INTO t SELECT who, DATE '2000-01-01' FROM t")


def test_nested_columns_are_written_leaf_by_leaf(db):
    source = db.cr.write("t.jsonl", '{"n": 1, "buyer": {"id": "900-11-1111", "tier": "a"}, "phones": ["555-867-5309"]}')
    db.cr("protect", source, "--table=t", "--no-scan", "--column=buyer.id=ssn", "--column=phones=phone")
    copier = db.user("SELECT, INSERT ON t")
    writer = db.user("SELECT, UPDATE, REVEAL ON t", SSN, PHONE)
    assert copier("INSERT INTO t SELECT n + 1, buyer, phones FROM t") == 1
    writer.refused("UPDATE t SET buyer = named_struct('id', buyer.id, 'tier', buyer.id)")
    writer("UPDATE t SET buyer = named_struct('tier', 'b', 'id', '123'), phones = ['4', NULL] WHERE n = 1")
    assert writer("SELECT * FROM t ORDER BY n") == [
        (1, {"id": "123", "tier": "b"}, ["4", None]),
        (2, {"id": "900-11-1111", "tier": "a"}, ["555-867-5309"]),
    ]


def test_the_result_of_tokenize_is_not_tokenized_again(db):
    if db.may("INSERT INTO people (id, ssn) VALUES (9, tokenize('ssn', '123-45-6789'))"):
        assert db.people()[-1][1] == "123-45-6789"
    assert db.people()[:4] == PEOPLE


@pytest.mark.parametrize("grants", [[], [CLEAR]])
def test_create_table_as_keeps_protection_and_reveals_nothing(same_db, grants):
    creator = same_db.user(NORTH, "CREATE", *grants)
    creator(f"CREATE TABLE {creator.name} AS SELECT id, ssn AS number, name FROM people")
    assert creator(f"SELECT * FROM {creator.name}") == same_db("SELECT id, ssn, name FROM people WHERE id < 3")
    assert [row[2] for row in creator(f"DESCRIBE {creator.name}")] == [None, "ssn", "name"]


def test_written_values_count_against_the_quota_and_copied_tokens_do_not(db):
    writer = db.user(WRITE, SSN)
    db(f"ALTER USER {writer.name} QUOTA TOKENIZE 3")
    assert writer("INSERT INTO people (id, ssn) VALUES (5, '1'), (6, '2')") == 2
    assert writer.post("UPDATE people SET ssn = '3' WHERE id < 3").status_code == 429
    assert writer("INSERT INTO people (id, ssn) SELECT id + 10, ssn FROM people") == 6
    assert writer("UPDATE people SET y = 0") == 12
    assert writer("UPDATE people SET ssn = '3' WHERE id = 1") == 1


# Hidden rows and cells


@pytest.mark.parametrize(
    ("sql", "count", "north"),
    [
        ("UPDATE people SET y = 19 / (y - 20)", 2, [(*row[:4], -1) for row in PEOPLE[:2]]),
        ("DELETE FROM people WHERE 1 / (y - 20) <= 0", 2, []),
        ("DELETE FROM people WHERE id = 3", 0, PEOPLE[:2]),
        ("DELETE FROM people", 2, []),
        ("INSERT OVERWRITE people (id, region) VALUES (1, 'north')", 1, [(1, None, None, "north", None)]),
        (f"{MERGE} WHEN NOT MATCHED BY SOURCE THEN DELETE", 1, PEOPLE[:1]),
    ],
)
def test_a_write_leaves_hidden_rows_and_cells_as_they_were(db, sql, count, north):
    writer = db.user(NORTH, "INSERT, UPDATE, DELETE ON people", MASK, "DENY SELECT ON people (name)")
    assert writer(sql) == count
    assert db.people() == north + PEOPLE[2:]


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO people (id, region) VALUES (8, 'north'), (9, 'south')",
        "INSERT INTO people (id) VALUES (9)",
        "INSERT INTO people (id, region) VALUES (3, 'north')",
        "INSERT OVERWRITE people (id, region) VALUES (3, 'north')",
        "UPDATE people SET region = 'south'",
        "UPDATE people SET id = 3 WHERE id = 1",
        f"{MERGE} WHEN NOT MATCHED THEN INSERT (id, region) VALUES (s.id, 'south')",
        "UPDATE people SET y = 0",
        "UPDATE people SET id = y",
        "DELETE FROM people WHERE y = 1",
        "INSERT INTO people (id, region, y) VALUES (9, 'north', 1)",
        "ALTER TABLE people RENAME COLUMN y TO z",
        "ALTER TABLE people DROP COLUMN y",
    ],
)
def test_a_writer_stays_within_their_rows_and_columns(same_db, sql):
    writer = same_db.user(NORTH, "INSERT, UPDATE, DELETE, ALTER ON people", "DENY SELECT ON people (y)")
    assert writer.refused(sql)


@pytest.mark.parametrize("hidden", [["DENY SELECT ON people (ssn)"], []])
def test_the_check_of_a_row_filter_is_no_test_of_a_hidden_value(db, hidden):
    writer = db.user("SELECT ON people WHERE y < CAST(right(ssn, 4) AS INT)", "UPDATE ON people", *hidden)
    assert len({writer.may(f"UPDATE people SET y = 2000 WHERE id = {row}") for row in [1, 2]}) == 1


# ALTER TABLE


def test_adding_and_renaming_rewrite_nothing_and_grants_follow(db):
    desk = db.user(NORTH, MASK, "DENY SELECT ON people (y)")
    before, seen = db.files(), desk("SELECT * FROM people")
    for old, new in [("region", '"Sales Area"'), ("ssn", "number"), ("y", "region"), ("id", "ssn")]:
        db(f"ALTER TABLE people RENAME COLUMN {old} TO {new}")
    db("ALTER TABLE people ADD COLUMN y INT; ALTER TABLE people ADD COLUMN email TEXT PROTECTED WITH email")
    assert db.files() == before
    assert desk.columns("people") == ["ssn", "number", "name", "Sales Area", "y", "email"]
    assert desk("SELECT * FROM people") == [(*row, None, None) for row in seen]
    assert db("SELECT ssn FROM people WHERE region = 20 AND y IS NULL") == [(3,)]
    db.refused("INSERT INTO people (ssn) VALUES (1)")
    db("UPDATE people SET email = 'a@x.org', y = 7 WHERE ssn = 1")
    assert min(db.cr.revealed("people").to_pylist(), key=lambda row: row["ssn"] or "none") == dict(
        zip(db.columns("people"), [*PEOPLE[0], 7, "a@x.org"], strict=True)
    )


def test_a_dropped_column_leaves_the_disk_and_takes_its_grants(db):
    viewer, before = db.user("SELECT ON people", "REVEAL ON people (ssn)"), db.files()
    db("ALTER TABLE people DROP COLUMN ssn")
    eventually(lambda: not db.files() & before)
    assert {table.num_columns for table in db.on_disk() if "ssn" in table.column_names} == set()
    db("ALTER TABLE people ADD COLUMN ssn TEXT PROTECTED WITH ssn; UPDATE people SET ssn = '900-11-1111' WHERE id = 2")
    assert [row[-1] for row in db.people()] == [None, "900-11-1111", None, None]
    assert viewer("SELECT ssn FROM people") == db("SELECT ssn FROM people")
    db.user(NORTH)
    assert "region" in db.refused("ALTER TABLE people DROP COLUMN region")


def test_protecting_a_column_purges_its_clear_values(db):
    sql, before = "ALTER TABLE people ALTER COLUMN region PROTECTED WITH address", db.files()
    desk = db.user(NORTH, "ALTER ON people")
    desk.denied(sql)
    db.user("ALTER ON people", "TOKENIZE ON ELEMENT address").denied(sql)
    db.user("ALTER ON people", "TOKENIZE ON ELEMENT address", "ADMIN ON ELEMENT address")(sql)
    eventually(lambda: not db.files() & before)
    assert sum(table.num_rows for table in db.on_disk()) == 4
    assert "north" not in str([table.to_pylist() for table in db.on_disk()]) + str(desk("SELECT * FROM people"))
    assert desk.ids() == [1, 2]
    db("GRANT REVEAL ON people (region) TO clear")
    assert db.people() == PEOPLE


# Front ends


def test_parameters_are_clear_input_in_every_protocol(db, connect):
    db(f"ALTER USER {db.user(WRITE, *TOKENIZE, name='kim').name} PASSWORD '{PASSWORD}'")
    client = connect(db.gateway, "kim")
    client.rows("INSERT INTO people (id, ssn, region) VALUES ($1, $2, $3)", 9, "900-99-9999", "west")
    client.rows("UPDATE people SET name = $1 WHERE id = $2", "Marker", 9)
    client.rows("DELETE FROM people WHERE id < $1", 4)
    assert db.people() == [PEOPLE[3], (9, "900-99-9999", "Marker", "west", None)]


def test_postgres_and_flight_give_the_count(db):
    db(f"ALTER USER {db.user(WRITE, name='kim').name} PASSWORD '{PASSWORD}'")
    with postgres(db.gateway, "kim") as connection:
        for sql, tag in [
            ("INSERT INTO people (id) VALUES (5), (6)", "INSERT 0 2"),
            ("UPDATE people SET y = 0 WHERE id > 3", "UPDATE 3"),
            (f"{MERGE} WHEN MATCHED THEN DELETE", "MERGE 1"),
            ("DELETE FROM people WHERE false", "DELETE 0"),
        ]:
            assert connection.execute(sql).statusmessage == tag
    with flight(db.gateway, "kim") as connection, connection.cursor() as cursor:
        cursor.adbc_statement.set_sql_query("DELETE FROM people WHERE y = 0")
        assert cursor.adbc_statement.execute_update() == 3
        cursor.executemany("INSERT INTO people (id) VALUES (?)", [[7], [8]])
    assert db.ids() == [2, 3, 7, 8]


def test_describing_or_planning_a_write_does_not_run_it(same_db):
    for path in ["/v1/describe", "/v1/plan"]:
        assert same_db.client.post(path, json={"sql": "DELETE FROM people"}).status_code != 500


def test_writes_are_audited_without_their_values(db):
    writer = db.user(WRITE, CLEAR, *TOKENIZE)
    writer("INSERT INTO people (id, name) VALUES (8, 'Marker'), (9, 'Marker')")
    writer("DELETE FROM people WHERE name LIKE 'Marker%' AND id = 9")
    mine = f"FROM audit_log WHERE \"user\" = '{writer.name}'"
    assert db(f"SELECT rows, tables {mine} AND action = 'change' ORDER BY sequence") == [
        (2, ["people"]),
        (1, ["people"]),
    ]
    assert eventually(lambda: db(f"SELECT 1 {mine} AND array_has(revealed, 'people.name')"))
    assert eventually(lambda: db(f"SELECT 1 {mine} AND tokenized = 2"))
    assert "Marker" not in str(db("SELECT statement FROM audit_log"))
    assert b"Marker" not in db.cr.stored_bytes()


@pytest.mark.parametrize(
    "subquery",
    [
        "SELECT b FROM n",
        "SELECT b FROM n WHERE b > 0",
        "SELECT b FROM n WHERE false",
        "SELECT b FROM n m WHERE m.g = n.g",
    ],
)
def test_in_with_a_subquery_has_three_values(same_db, subquery):
    rows = "n(a, b, g) AS (VALUES (1, 1, 1), (2, NULL, 1), (NULL, 3, 2), (4, 3, 2), (NULL, NULL, 3))"
    for test in [
        "a NOT IN ({})",
        "g = 9 OR a NOT IN ({})",
        "NOT (g = 9 OR a IN ({}))",
        "(a IN ({})) IS NULL",
        "g = 3 OR a IN ({})",
    ]:
        sql = f"WITH {rows} SELECT a, g FROM n WHERE {test.format(subquery)}"
        assert same_db(sql) == in_order(duckdb.sql(sql).fetchall()), sql
