"""Files and commits: what a write touches, snapshots, races, compaction and nightly loads."""

import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clients import ARROW, eventually, from_arrow
from teams import NORTH, PEOPLE, Warehouse

HEADER = "id,ssn,name,region,y\n"


def load(db, text, *options, name="night.csv"):
    return db.cr.attempt("protect", db.cr.write(name, HEADER + text), "--table", "people", *options)


def add_wide(db, rows, *options):
    """A kilobyte in each row."""
    chance = random.Random(rows)
    table = pa.table({"id": range(rows), "filler": [chance.randbytes(500).hex() for _ in range(rows)]})
    pq.write_table(table, db.cr.folder / "wide.parquet", row_group_size=2000)
    db.cr("protect", "wide.parquet", "--table", "wide", *(options or ["--no-scan"]))


@pytest.mark.parametrize(
    ("sql", "removed", "added"),
    [
        ("INSERT INTO people (id) VALUES (9)", 0, 1),
        ("UPDATE people SET y = 0 WHERE id = 3", 1, 1),
        ("UPDATE people SET y = 0 WHERE id IN (SELECT min(id) FROM people)", 1, 1),
        ("DELETE FROM people WHERE y = 20", 1, 1),
        ("DELETE FROM people WHERE region = 'south'", 1, 0),
        ("MERGE INTO people p USING (VALUES (1)) s(id) ON p.id = s.id WHEN MATCHED THEN UPDATE SET y = 0", 1, 1),
        ("DELETE FROM people", 2, 0),
        ("DROP TABLE people", 2, 0),
    ],
)
def test_a_write_replaces_only_the_files_whose_rows_it_changes(db, sql, removed, added):
    before = db.files()
    db.cr("sql", sql)
    eventually(lambda: (len(before - db.files()), len(db.files() - before)) == (removed, added))


def test_a_load_is_cut_into_files_so_that_an_update_rewrites_little(db):
    others = db.files()
    add_wide(db, 50_000)
    before = db.files() - others
    assert 3 <= len(before) <= 4
    db.cr("sql", "UPDATE wide SET filler = 'new' WHERE id = 25000; VACUUM")
    assert len(before - db.files()) == 1
    assert db("SELECT count(DISTINCT id), sum(length(filler)) FROM wide") == [(50_000, 49_999_003)]
    assert db("SELECT id FROM wide WHERE filler = 'new'") == [(25_000,)]


def test_small_files_are_merged_after_a_write_and_by_vacuum(db):
    for number in range(5, 45):
        db(f"INSERT INTO people (id, ssn) VALUES ({number}, '{number}')")
    eventually(lambda: 1 < len(db.files("*.parquet")) <= 16)
    before = db.people()
    assert [row[:2] for row in before[4:]] == [(number, str(number)) for number in range(5, 45)]
    db("VACUUM people")
    eventually(lambda: len(db.files("*.parquet")) == 1)
    assert db.people() == before


def test_vacuum_deletes_only_old_files_that_no_table_has(db):
    db("VACUUM")
    [kept] = eventually(lambda: len(db.files("*.parquet")) == 1 and db.files("*.parquet"))
    old, young = (kept.with_stem(kept.stem[:-8] + digit * 8) for digit in "01")
    for path in [old, young]:
        path.write_bytes(kept.read_bytes())
    for path in [old, kept]:
        os.utime(path, (0, time.time() - 3 * 86_400))
    db.cr("sql", "VACUUM")
    assert db.files("*.parquet") == {kept, young}
    assert db.people() == PEOPLE


@pytest.mark.parametrize(
    "sql", ["DELETE FROM people", "UPDATE people SET y = 0", "INSERT OVERWRITE people (id) VALUES (9)", "VACUUM"]
)
def test_a_ticket_keeps_its_snapshot_from_a_writer_in_another_process(db, sql):
    tickets = db.clear.tickets("SELECT * FROM people")
    db.cr("sql", f"{sql}; VACUUM")
    assert db.clear.read(tickets) == PEOPLE


@pytest.mark.parametrize(
    ("writer", "sql"),
    [("gateway", "DELETE FROM wide; VACUUM"), ("command", "DELETE FROM wide; VACUUM"), ("gateway", "DROP TABLE wide")],
)
def test_a_running_reader_keeps_its_snapshot_and_then_its_files_go(db, writer, sql):
    others = db.files()
    add_wide(db, 50_000)
    before = db.files() - others
    with db.client.stream("POST", "/v1/sql", json={"sql": "SELECT * FROM wide"}, headers={"Accept": ARROW}) as answer:
        pieces = answer.iter_bytes()
        first = next(pieces)
        (db if writer == "gateway" else lambda sql: db.cr("sql", sql))(sql)
        table = from_arrow(b"".join([first, *pieces]))
    assert sorted(table["id"].to_pylist()) == list(range(50_000))
    eventually(lambda: not db.files() & before)


def test_writers_in_several_processes_each_land_or_get_a_conflict(db):
    def through(session, sql):
        answer = session.post(sql)
        assert answer.is_success or answer.status_code == 409, answer.text
        return answer.is_success

    def command(sql):
        done = db.cr.attempt("sql", sql)
        assert not done.returncode or "changed" in done.stderr or "conflict" in done.stderr, done.stderr
        return not done.returncode

    def work(number):
        run = [lambda sql: through(db, sql), lambda sql: through(other, sql), command][number % 3]
        assert run(f"INSERT INTO log VALUES ({number})"), "appends never conflict"
        moved = run("UPDATE people SET y = y + CASE id WHEN 1 THEN 1 ELSE -1 END WHERE id IN (1, 3)")
        assert db("SELECT sum(y), count(*) FROM people WHERE id < 5") == [(27, 4)]
        return moved, run(f"INSERT INTO people (id) VALUES ({100 + number})")

    db("CREATE TABLE log (id INT)")
    with Warehouse(db.cr) as other, ThreadPoolExecutor(6) as pool:
        moved, added = zip(*pool.map(work, range(36)), strict=True)
    assert db("SELECT y FROM people WHERE id = 1") == [(1 + sum(moved),)]
    assert any(moved)
    assert db.ids() == [1, 2, 3, 4, *itertools.compress(range(100, 136), added)]
    assert db.ids("log") == list(range(36))


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO people (id, y) VALUES ({key}, {number})",
        "MERGE INTO people p USING (VALUES ({key})) s(id) ON p.id = s.id "
        "WHEN NOT MATCHED THEN INSERT (id) VALUES (s.id)",
    ],
)
def test_racing_writers_never_store_one_key_twice(db, sql):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(db.post, [sql.format(key=5 + number // 4, number=number) for number in range(32)]))
    assert db.ids() == list(range(1, 13))


def test_an_insert_that_races_with_protecting_a_column_is_never_stored_clear(db):
    def insert(number):
        if number == 8:
            while not db.may("ALTER TABLE people ALTER COLUMN region PROTECTED WITH address"):
                time.sleep(0.05)
        return db.may(f"INSERT INTO people (id, region) VALUES ({5 + number}, 'west')")

    with ThreadPoolExecutor(3) as pool:
        landed = sum(pool.map(insert, range(24)))
    assert db("SELECT detokenize('address', region), count(*) FROM people WHERE id > 4 GROUP BY 1") == [
        ("west", landed)
    ]


def test_kill_9_leaves_a_write_whole_or_undone(db):
    db("CREATE TABLE t (id BIGINT, n BIGINT)")
    for _ in range(3):
        db("INSERT INTO t SELECT value, 0 FROM range(20000)")
    start = time.monotonic()
    db.cr("sql", "UPDATE t SET n = n + 1")
    duration = time.monotonic() - start
    for tenth in range(2, 11):
        writer = db.cr.start("sql", "UPDATE t SET n = n + 1")
        time.sleep(duration * tenth / 10)
        writer.kill()
        writer.communicate()
        assert db("SELECT count(*), count(DISTINCT n) FROM t") == [(60_000, 1)]


# Nightly loads


def test_a_retried_append_does_not_double_its_rows(cr):
    def append(name, *options):
        cr("protect", name, "--table", "t", "--append", *options)
        return cr.rows("SELECT count(*) FROM t")[0][0]

    for name, row in [("first.csv", 1), ("a.csv", 2), ("b.csv", 2), ("lake/a.csv", 3), ("lake/b.csv", 4)]:
        cr.write(name, f"id,ssn\n{row},900-11-1111\n")
    cr("protect", "first.csv", "--table", "t")
    assert [append("a.csv"), append("a.csv"), append("b.csv"), append("a.csv", "--again")] == [2, 2, 3, 4]
    cr.write("a.csv", "id,ssn\n5,900-11-1111\n")
    assert [append("a.csv"), append("lake"), append("lake")] == [5, 7, 7]
    cr.write("lake/c.csv", "id,ssn\n6,900-11-1111\n")
    assert append("lake") == 8
    cr("sql", "UPDATE t SET id = 0; VACUUM")
    assert append("a.csv") == 8
    cr.write("race.csv", "id,ssn\n7,900-11-1111\n")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(append, ["race.csv"] * 4)) == [9] * 4


def test_an_append_keeps_the_key_unique_and_a_failed_one_is_not_remembered(db):
    assert load(db, "9,,Al,west,0\n4,,Al,west,0\n", "--append").returncode == 1
    assert db.people() == PEOPLE
    db("DELETE FROM people WHERE id = 4")
    assert load(db, "9,,Al,west,0\n4,,Al,west,0\n", "--append").returncode == 0
    assert db.ids() == [1, 2, 3, 4, 9]


def test_replace_keeps_the_rules_grants_and_key(db):
    desk, before = db.user(NORTH, "REVEAL ON people (ssn) MASKED WITH last(4)"), db.files()
    for bad in ["7,,Al,north,0\n7,,Al,north,0\n", "7,,Al,north,many\n"]:
        assert load(db, bad, "--replace").returncode == 1
    assert db.people() == PEOPLE
    assert load(db, "7,900-77-7777,Al,north,0\n8,,Jo,south,0\n", "--replace").returncode == 0
    assert desk("SELECT id, ssn FROM people") == [(7, "***-**-7777")]
    assert db.people() == [(7, "900-77-7777", "Al", "north", 0), (8, None, "Jo", "south", 0)]
    db.refused("INSERT INTO people (id) VALUES (7)")
    eventually(lambda: not db.files() & before)
    db.cr("protect", "night.csv", "--table", "fresh", "--replace")
    assert db("SELECT ssn FROM fresh") == db("SELECT ssn FROM people")


def test_a_file_can_be_appended_again_once_a_replace_has_removed_its_rows(db):
    for text, mode in [("9,,Al,west,0\n", "--append"), ("1,,Jo,west,0\n", "--replace"), ("9,,Al,west,0\n", "--append")]:
        assert load(db, text, mode).returncode == 0
    assert db.ids() == [1, 9]


@pytest.mark.parametrize("key", [["id"], ["name"], ["ID", "region"]])
def test_merge_on_replaces_matching_rows_and_adds_the_others(db, key):
    before, options = db.files(), itertools.chain(*(["--merge-on", column] for column in key))
    done = load(db, "2,900-00-0000,Li,north,7\n9,,Al,west,0\n", *options)
    assert done.returncode == 0, done.stderr
    assert db.people() == [PEOPLE[0], (2, "900-00-0000", "Li", "north", 7), *PEOPLE[2:], (9, None, "Al", "west", 0)]
    eventually(lambda: len(before & db.files()) == 1)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("8,900-88-8888,Al,west,0\n9,900-88-8888,Jo,west,0\n", ["--merge-on", "ssn"]),
        ("9,,Al,west,0\n", ["--merge-on", "ssn"]),
        ("1,900-88-8888,Al,west,0\n", ["--merge-on", "ssn"]),
        ("9,,Al,west,0\n", ["--merge-on", "nothing"]),
        ("9,,Al,west,0\n", ["--merge-on", "id", "--replace"]),
        ("9,,Al,west,0\n", ["--replace", "--column", "ssn=clear"]),
    ],
)
def test_a_bad_load_changes_nothing(same_db, text, options):
    before, done = same_db.files(), load(same_db, text, *options)
    assert done.returncode in [1, 2]
    assert "8888" not in done.stderr
    assert same_db.files() == before
