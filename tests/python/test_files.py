"""Every format in and out, folders and partitions, and attached files."""

import datetime
import decimal
import gzip
import json
import os
import shutil

import duckdb
import others
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.orc
import pyarrow.parquet as pq
import pyorc
import pytest

CONTACT = pa.struct([("email", pa.string()), ("kind", pa.string())])
FLAT = pa.table(
    {
        "id": pa.array([1, 2, 3], pa.int32()),
        "ssn": ["123-45-6789", None, ""],
        "born": [datetime.date(1990, 5, 6), datetime.date(9999, 12, 31), None],
        "pay": pa.array([decimal.Decimal("-12.50"), None, decimal.Decimal("99999.99")], pa.decimal128(7, 2)),
        "note": ['=1+1, "so"\nthere', "", None],
        "ratio": [0.1 + 0.2, 2.0, None],
        "seen": pa.array([-1_500_000, 253_402_300_799_000_000, None], pa.timestamp("us", "UTC")),
    }
)
NESTED = FLAT.append_column(
    "contact", pa.array([{"email": "zoe@example.org", "kind": "home"}, None, {"email": None, "kind": ""}], CONTACT)
).append_column("phones", pa.array([["555-867-5309", None], [], None]))
NESTED = NESTED.append_column("ids", pa.array([[("tax", 7)], None, []], pa.map_(pa.string(), pa.int64())))
RULES = ["--no-scan", "--column=ssn=ssn", "--column=born=date", "--column=pay=decimal", "--column=id=integer"]
NESTED_RULES = [*RULES, "--column=contact.email=email", "--column=phones=phone", "--column=ids.value=integer"]


@pytest.mark.parametrize("encryption", [[], ["--no-encrypt"]], ids=["encrypted", "plain"])
@pytest.mark.parametrize("name", ["parquet", "avro", "orc", "jsonl", "jsonl.zst", "csv", "tsv", "csv.gz"])
def test_types_nullability_and_order_survive_every_format(cr, name, encryption):
    table, rules = (FLAT, RULES) if "sv" in name else (NESTED, NESTED_RULES)
    table = table.cast(table.schema.set(0, table.schema[0].with_nullable(False)))
    pq.write_table(table, cr.folder / "in.parquet")
    cr("protect", "in.parquet", "--out", f"safe.{name}", *rules, *encryption)
    safe = (cr.folder / f"safe.{name}").read_bytes()
    assert not any(value in safe for value in [b"123-45-6789", b"zoe@example", b"867-5309"])
    assert encryption or b"there" not in safe
    cr("unprotect", f"safe.{name}", "--out", "back.parquet")
    assert pq.read_table(cr.folder / "back.parquet").equals(pq.read_table(cr.folder / "in.parquet"))


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd"])
def test_unencrypted_output_opens_in_other_tools(cr, codec):
    pq.write_table(
        NESTED.set_column(6, "seen", pa.array([-1_500_000, 5, None], "timestamp[us]")), cr.folder / "in.parquet"
    )
    for extension in ["parquet", "avro", "orc"]:
        cr("protect", "in.parquet", "--out", f"a.{extension}", "--no-encrypt", "--codec", codec, *NESTED_RULES)
    cr("protect", "in.parquet", "--table", "t", *NESTED_RULES)
    tokens = cr.query("SELECT * FROM t").to_pylist()
    with_dicts = [row | {"ids": row["ids"] if row["ids"] is None else dict(row["ids"])} for row in tokens]

    assert pq.read_table(cr.folder / "a.parquet").to_pylist() == tokens
    assert pyarrow.orc.read_table(cr.folder / "a.orc").to_pylist() == tokens
    assert duckdb.read_parquet(str(cr.folder / "a.parquet")).fetchall() == [tuple(r.values()) for r in with_dicts]
    assert others.read_avro(cr.folder / "a.avro") == with_dicts
    with open(cr.folder / "a.orc", "rb") as file:
        rows = list(pyorc.Reader(file, struct_repr=pyorc.StructRepr.DICT))
    assert [row | {"seen": row["seen"] and row["seen"].replace(tzinfo=None)} for row in rows] == with_dicts


def test_unencrypted_text_opens_in_other_tools(cr):
    pq.write_table(FLAT.select(["id", "ssn", "born", "pay", "note"]), cr.folder / "in.parquet")
    cr("protect", "in.parquet", "--table", "t", *RULES)
    tokens = cr.rows("SELECT id, ssn, born, note FROM t")
    for name, options in [
        ("a.csv", ", allow_quoted_nulls = false"),
        ("a.tsv.gz", ", allow_quoted_nulls = false"),
        ("a.jsonl.zst", ""),
    ]:
        cr("protect", "in.parquet", "--out", name, "--no-encrypt", *RULES)
        reader = "read_json" if "json" in name else "read_csv"
        assert (
            duckdb.sql(f"SELECT id, ssn, born, note FROM {reader}('{cr.folder / name}'{options})").fetchall() == tokens
        )
    assert pyarrow.csv.read_csv(cr.folder / "a.csv")["id"].to_pylist() == [row[0] for row in tokens]


@pytest.mark.parametrize(
    ("column", "extension", "cause"),
    [
        (pa.array([1], pa.time32("ms")), "orc", "cannot hold the type"),
        (pa.array([[1]]), "csv", "cannot hold the type"),
        (pa.array([b"\xff"]), "jsonl", "cannot hold the type"),
        (pa.array([float("nan")]), "jsonl", "NaN"),
        (pa.array([-500], pa.timestamp("ms")), "orc", "last second of 1969"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(cr, column, extension, cause):
    pq.write_table(pa.table({"odd": column}), cr.folder / "in.parquet")
    error = cr.fails("protect", "in.parquet", "--out", f"a.{extension}")
    assert cause in error
    assert '"odd"' in error
    assert not (cr.folder / f"a.{extension}").exists()


def test_sparks_far_timestamps_do_not_wrap_around(cr):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 2, 3, 4, 5, 6)]
    pq.write_table(
        pa.table({"t": times}), cr.folder / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    cr("protect", "a.parquet", "--table", "a")
    assert cr.query("SELECT t FROM a")["t"].to_pylist() == times


def test_a_page_that_fails_its_checksum_is_an_error(cr):
    path = cr.folder / "a.parquet"
    pq.write_table(
        pa.table({"t": ["marker" * 999]}), path, write_page_checksum=True, compression="none", write_statistics=False
    )
    path.write_bytes(path.read_bytes().replace(b"marker", b"Marker", 1))
    assert "checksum" in cr.fails("protect", path, "--table", "a")


def test_text_goes_through_pipes_and_comes_back_exactly(cr):
    text = 'id,ssn,zip,paid,born,f,note\n1,123-45-6789,07001,TRUE,18.05.1992,2,=A1\n2,,"",FALSE,,0.5,"a,""b""\nc"\n'
    safe = cr("protect", "-", "--out", "-", stdin=gzip.compress(text.encode())).stdout
    assert b"=A1" not in safe
    assert cr("unprotect", "-", "--out", "-", stdin=safe).stdout.decode() == text
    tokens = cr(
        "protect", "-", "--out", "-", "--no-encrypt", "--format", "jsonl", stdin='{"ssn": "123-45-6789"}'
    ).stdout
    assert json.loads(tokens)["ssn"] + "\n" == cr("tokenize", "ssn", stdin="123-45-6789").stdout.decode()
    assert list((cr.folder / "tmp").iterdir()) == []


@pytest.fixture
def lake(cr):
    partitions = [("north", "111-11-1111"), ("north", "222-22-2222"), ("far%2Fsouth", "__HIVE_DEFAULT_PARTITION__")]
    for number, (region, ssn) in enumerate(partitions):
        others.write(pa.table({"id": [number]}), cr.folder / f"lake/region={region}/ssn={ssn}/part.parquet")
    cr.write("lake/_SUCCESS", "")
    return [(0, "north", "111-11-1111"), (1, "north", "222-22-2222"), (2, "far/south", None)]


def test_folders_and_globs_give_their_partitions_as_columns(cr, lake):
    expanded = sorted(str(path.relative_to(cr.folder)) for path in cr.folder.glob("lake/*/*/*"))
    for number, inputs in enumerate([["lake"], ["lake/**/*.parquet"], expanded]):
        cr("protect", *inputs, "--table", f"t{number}")
        assert sorted(tuple(row.values()) for row in cr.revealed(f"t{number}").to_pylist()) == lake
        assert "111-11-1111" not in str(cr.rows(f"SELECT * FROM t{number}"))


def test_only_bookkeeping_is_skipped_in_a_folder(cr):
    for name in [
        "a/site=gov.md/_1.csv",
        "a/site=README/2.csv",
        "a/site=x/_old/3.csv",
        "a/README.md",
        "a/_temporary/4.csv",
    ]:
        cr.write(name, "id\n1\n")
    cr("protect", "a", "--table", "t")
    assert cr.rows("SELECT site FROM t ORDER BY site") == [("README",), ("gov.md",), ("x",)]


def test_a_sensitive_partition_value_leaves_the_path(cr, lake):
    cr("protect", "lake", "--out", "safe/", "--format", "avro")
    cr("unprotect", "safe", "--out", "clear/")
    for folder, ending in [("safe", "avro"), ("clear", "parquet")]:
        files = sorted(str(path.relative_to(cr.folder / folder)) for path in (cr.folder / folder).rglob("*.*"))
        assert files == [f"region=far%2Fsouth/part-0.{ending}", f"region=north/part-0.{ending}"]
    assert sorted((r["id"], r["region"], r["ssn"]) for r in pq.read_table(cr.folder / "clear").to_pylist()) == lake
    shutil.rmtree(cr.folder / "safe/region=far%2Fsouth")
    assert "1 of the 2 files" in cr.fails("unprotect", "safe", "--out", "-")
    assert cr("unprotect", "safe/*", "--out", "-").stdout == cr("unprotect", "safe/region=north", "--out", "-").stdout
    (cr.folder / "safe/region=north").rename(cr.folder / "safe/region=west")
    assert "changed outside" in cr.fails("unprotect", "safe", "--out", "-")
    cr.write("lake/region=north/ssn=111-11-1111/part.parquet", "broken")
    assert "111" not in cr.fails("protect", "lake", "--table", "t")


@pytest.mark.parametrize("extension", ["parquet", "orc", "avro", "csv"])
def test_clear_files_are_tokenized_as_they_are_read(cr, extension):
    def add(name, **columns):
        return others.write(pa.table(columns), cr.folder / f"lake/{name}.{extension}")

    first = add("a", id=[1, 2], ssn=["111-11-1111", "222-22-2222"])
    before = first.read_bytes()
    cr("attach", "legacy", "lake")
    cr("protect", "lake", "--table", "stored")
    assert cr.rows("SELECT * FROM legacy") == cr.rows("SELECT * FROM stored")
    assert "token(column)" in cr.fails("sql", "SELECT max(ssn) FROM legacy")
    assert cr.rows("SELECT max(token(ssn)) FROM legacy") == cr.rows("SELECT max(token(ssn)) FROM stored")
    assert first.read_bytes() == before

    add("b", ssn=["333-33-3333"], id=[3])
    assert cr.revealed("legacy").sort_by("id")["ssn"].to_pylist() == ["111-11-1111", "222-22-2222", "333-33-3333"]
    cr("sql", "CREATE USER u; GRANT SELECT ON legacy TO u WHERE ssn > '2'")
    assert cr.rows("SELECT count(*), min(id) FROM legacy", "u") == [(2, 2)]

    add("c", id=[4], ssn=["444-44-4444"], email=["a@example.org"])
    assert '"email"' in cr.fails("sql", "SELECT * FROM legacy")
    assert "cannot be read" in cr.fails("sql", "--as", "u", "SELECT * FROM legacy")


@pytest.mark.parametrize("extension", ["parquet", "avro", "orc", "csv", "jsonl"])
def test_attached_protected_files_cannot_be_swapped_copied_or_removed(cr, extension):
    (cr.folder / "lake").mkdir()
    a, b, c = (cr.folder / f"lake/{name}.{extension}" for name in "abc")

    def protect(number, path):
        cr("protect", cr.write("in.csv", f"id,ssn\n{number},111-11-111{number}\n"), "--out", path)

    def swap():
        os.rename(a, cr.folder / "aside")
        os.rename(b, a)
        os.rename(cr.folder / "aside", b)

    protect(1, a)
    protect(2, b)
    cr("attach", "t", "lake")
    protect(3, c)
    assert sorted(cr.revealed("t")["ssn"].to_pylist()) == ["111-11-1111", "111-11-1112", "111-11-1113"]
    swap()
    assert "was replaced" in cr.fails("sql", "SELECT count(*) FROM t")
    swap()
    shutil.copy(a, c)
    assert "is a copy" in cr.fails("sql", "SELECT count(*) FROM t")
    c.unlink()
    b.unlink()
    assert "is missing" in cr.fails("sql", "SELECT count(*) FROM t")
    cr("attach", "t", "lake", "--overwrite")
    assert cr.rows("SELECT ssn FROM t", "everything") == [("111-11-1111",)]


@pytest.mark.parametrize("extension", ["parquet", "orc"])
def test_splits_are_pruned_by_open_columns_only(cr, extension):
    rows = 20_000
    table = pa.table(
        {"id": range(rows), "day": [f"d{n // 5000}" for n in range(rows)], "ssn": [f"{n:09}" for n in range(rows)]}
    )
    path = cr.folder / f"a.{extension}"
    if extension == "parquet":
        pq.write_table(table, path, row_group_size=5000)
    else:
        pyarrow.orc.write_table(table, path, stripe_size=1, batch_size=5000)
    cr("attach", "t", path, "--column", "ssn=ssn")
    cr("sql", "CREATE USER u; GRANT SELECT ON t TO u; GRANT REVEAL ON t TO u MASKED WITH last(4)")
    for condition, splits, count in [
        ("id >= 15000", 1, 5000),
        ("day IN ('d0', 'd3')", 2, 10_000),
        ("id IS NULL", 0, 0),
        ("ssn = '*****0001'", 4, 2),
    ]:
        assert f"splits={splits}/4" in str(cr.rows(f"EXPLAIN SELECT id FROM t WHERE {condition}", "u"))
        assert cr.rows(f"SELECT count(*) FROM t WHERE {condition}", "u") == [(count,)]
    assert cr.rows("SELECT id FROM t ORDER BY ssn DESC, id LIMIT 2", "u") == [(9999,), (19_999,)]
