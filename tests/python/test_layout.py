"""`protect --cluster-by` sorts a load by a column as it is stored, so that a lookup reads few splits."""

import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import Cloakroom

ROWS = 150_000
RULES = ["--no-scan", "--column=ssn=ssn", "--column=name=name", "--column=account=integer"]
READER = "CREATE USER clear; GRANT SELECT, REVEAL ON t TO clear"


def people(first, rows=ROWS):
    """In no order, with some NULLs, and wide enough to fill several splits."""
    ids = random.Random(first).sample(range(first, first + rows), rows)
    columns = {
        "id": ids,
        "ssn": [ssn(n) if n % 1000 else None for n in ids],
        "name": [f"Quillfeather {n}" for n in ids],
        "account": [n * 7 for n in ids],
        "filler": ["Lorem ipsum " * 40] * rows,
    }
    return pa.table(columns)


def ssn(number):
    return f"900-{number // 10_000:02}-{number % 10_000:04}"


def load(cr, table, *options, name="people.parquet"):
    pq.write_table(table, cr.folder / name, row_group_size=20_000)
    cr("protect", name, "--table", "t", *options)


def splits(cr, condition, user=None):
    """How many are read, of how many."""
    [counts] = re.findall(r"splits=(\d+)/(\d+)", str(cr.rows(f"EXPLAIN SELECT id FROM t WHERE {condition}", user)))
    return tuple(map(int, counts))


def assert_prunes(cr, condition, loads=1, user=None):
    read, every = splits(cr, condition, user)
    assert every >= 3 * loads, "the table is too small to show pruning"
    assert 1 <= read <= loads, f"{read} of {every}"


def assert_holds(cr, *tables):
    expected = pa.concat_tables(tables).drop_columns("filler").sort_by("id")
    got = cr.query("SELECT id, ssn, name, account FROM t ORDER BY id", "clear")
    assert got.cast(expected.schema) == expected


@pytest.fixture(scope="module")
def by_ssn(tmp_path_factory):
    cr = Cloakroom(tmp_path_factory.mktemp("clustered"))
    load(cr, people(0), "--cluster-by", "SSN", *RULES)
    cr("sql", READER)
    return cr


@pytest.fixture
def copy(cr, by_ssn):
    return cr.copy_home(by_ssn)


def test_without_the_option_a_lookup_reads_every_split(cr):
    load(cr, people(0), *RULES)
    read, every = splits(cr, "id = 75001")
    assert read == every >= 3


def test_a_lookup_of_an_open_column_reads_one_split(cr):
    load(cr, people(0), "--cluster-by", "id", *RULES)
    cr("sql", READER)
    for number in [0, 75_001, ROWS - 1]:
        assert_prunes(cr, f"id = {number}", user="clear")
        assert cr.rows(f"SELECT name FROM t WHERE id = {number}", "clear") == [(f"Quillfeather {number}",)]
    assert splits(cr, "id = -1", "clear")[0] == 0
    assert_holds(cr, people(0))


@pytest.mark.parametrize(("column", "value"), [("name", "'Quillfeather 75001'"), ("account", 75_001 * 7)])
def test_long_and_numeric_tokens_prune_too(cr, column, value):
    load(cr, people(0), "--cluster-by", column, *RULES)
    cr("sql", READER)
    assert_prunes(cr, f"{column} = lookup({value})")
    assert cr.rows(f"SELECT id FROM t WHERE {column} = {value}", "clear") == [(75_001,)]


@pytest.mark.parametrize("number", [1, 75_001, ROWS - 1])
def test_a_lookup_of_a_protected_column_reads_one_split(by_ssn, number):
    assert_prunes(by_ssn, f"ssn = lookup('{ssn(number)}')")
    assert by_ssn.rows(f"SELECT id FROM t WHERE ssn = lookup('{ssn(number)}')") == [(number,)]
    assert by_ssn.rows(f"SELECT id FROM t WHERE ssn = '{ssn(number)}'", "clear") == [(number,)]


def test_only_the_operator_is_told_where_a_guess_would_lie(by_ssn):
    for explain in ["EXPLAIN", "EXPLAIN VERBOSE", "EXPLAIN ANALYZE"]:
        assert "splits=" not in str(by_ssn.rows(f"{explain} SELECT id FROM t WHERE ssn = '111-11-1111'", "clear"))


def test_no_row_is_lost_and_tests_of_clear_values_ignore_the_order_of_tokens(by_ssn):
    assert_holds(by_ssn, people(0))
    wanted = range(1, ROWS, 10_000)
    for condition, count in [
        ("ssn IS NULL", ROWS // 1000),
        (f"ssn < '{ssn(1000)}'", 999),
        (f"ssn >= '{ssn(ROWS - 10)}'", 10),
        (f"ssn IN {tuple(map(ssn, wanted))}", len(wanted)),
        (f"ssn <> '{ssn(1)}'", ROWS - ROWS // 1000 - 1),
    ]:
        assert by_ssn.rows(f"SELECT count(*) FROM t WHERE {condition}", "clear") == [(count,)], condition
    assert by_ssn.rows("SELECT min(ssn), max(ssn) FROM t", "clear") == [(ssn(1), ssn(ROWS - 1))]
    assert by_ssn.rows("SELECT id FROM t ORDER BY ssn LIMIT 3", "clear") == [(1,), (2,), (3,)]


def test_the_order_is_that_of_the_tokens_and_tells_nothing_of_the_values(by_ssn):
    [(least, most)] = by_ssn.rows("SELECT min(id), max(id) FROM (SELECT id FROM t WHERE ssn IS NOT NULL LIMIT 500)")
    assert most - least > ROWS * 0.9


def test_no_clear_value_is_left_on_disk(by_ssn):
    assert not list((by_ssn.folder / "tmp").iterdir())
    stored = by_ssn.stored_bytes()
    assert b"Quillfeather" not in stored
    assert b"Lorem ipsum" not in stored
    assert not re.search(rb"900-\d\d-\d{4}", stored)


def test_an_append_is_clustered_without_being_asked(copy):
    load(copy, people(ROWS), "--append", name="night.parquet")
    for number in [1, ROWS + 1]:
        assert_prunes(copy, f"ssn = lookup('{ssn(number)}')", loads=2)
    assert_holds(copy, people(0), people(ROWS))


def test_a_replacement_is_clustered_without_being_asked(copy):
    load(copy, people(ROWS), "--replace")
    assert_prunes(copy, f"ssn = lookup('{ssn(ROWS + 1)}')")
    assert_holds(copy, people(ROWS))


def test_the_clustering_follows_a_new_name(copy):
    copy("sql", "ALTER TABLE t RENAME COLUMN ssn TO tin")
    load(copy, people(ROWS).rename_columns({"ssn": "tin"}), "--replace")
    assert_prunes(copy, f"tin = lookup('{ssn(ROWS + 1)}')")


def test_rows_written_out_of_order_are_still_found(copy):
    copy("sql", "UPDATE t SET ssn = '111-11-1111' WHERE id = 5; INSERT INTO t (id, ssn) VALUES (-1, '222-22-2222')")
    load(copy, people(7, 1).set_column(1, "ssn", [["333-33-3333"]]), "--merge-on", "id")
    found = "SELECT id FROM t WHERE ssn IN ('111-11-1111', '222-22-2222', '333-33-3333', '{}', '{}') ORDER BY id"
    assert copy.rows(found.format(ssn(5), ssn(7)), "clear") == [(-1,), (5,), (7,)]


@pytest.mark.parametrize("rows", [0, 1, 50])
def test_small_loads_and_columns_of_one_value(cr, rows):
    table = people(0, 50).slice(0, rows)
    load(cr, table, "--cluster-by", "filler", *RULES)
    cr("sql", READER)
    assert_holds(cr, table)


@pytest.mark.parametrize("options", [["--cluster-by=snn"], ["--cluster-by=filler", "--column=filler=drop"]])
def test_a_column_that_will_not_be_in_the_table_is_an_error(cr, options):
    pq.write_table(people(0, 10), cr.folder / "people.parquet")
    assert options[0].partition("=")[2] in cr.fails("protect", "people.parquet", "--table", "t", *options, *RULES)
    cr("protect", "people.parquet", "--table", "t", *RULES)
