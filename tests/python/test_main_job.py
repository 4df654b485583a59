"""Real files are protected, and then read by different users."""

import base64
import json

import others
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as pe
import pytest
from fastfpe import ff1

POLICY = """
    CREATE ROLE reader; GRANT SELECT ON {people} TO reader; GRANT SELECT ON {facts} TO reader;
    CREATE ROLE analyst; GRANT reader TO analyst; CREATE USER ana PASSWORD 'correct horse'; GRANT analyst TO ana;
    CREATE USER otto; GRANT analyst TO otto; GRANT REVEAL ON {people} TO otto;
    CREATE USER sam; GRANT reader TO sam; GRANT REVEAL ON {people} ({masked}) TO sam MASKED WITH last(4);
    CREATE USER nora; GRANT SELECT ON {people} TO nora WHERE {region} = '{own_region}';
    CREATE USER eve
"""

SYNTHEA = {
    "files": ("synthea/patients.csv", "synthea/conditions.csv"),
    "keys": ("Id", "PATIENT"),
    "element": "uuid",
    "sensitive": ["SSN", "FIRST", "LAST", "ADDRESS", "ZIP", "PASSPORT"],
    "masked": "SSN",
    "region": ("COUNTY", "Essex County"),
}
CHINOOK = {
    "files": ("chinook/customer.csv", "chinook/invoice.csv"),
    "keys": ("CustomerId", "CustomerId"),
    "element": "integer",
    "sensitive": ["FirstName", "LastName", "Email", "Phone", "Address"],
    "masked": "Phone",
    "region": ("Country", "Canada"),
}


def as_text(table):
    return [{name: None if cell is None else str(cell) for name, cell in row.items()} for row in table.to_pylist()]


@pytest.mark.parametrize("extension", ["csv", "parquet", "avro", "orc"])
@pytest.mark.parametrize("case", [SYNTHEA, CHINOOK], ids=["synthea", "chinook"])
def test_each_user_sees_what_their_policy_allows(cr, corpus, case, extension):
    people_csv, facts_csv = (corpus / "csv" / name for name in case["files"])
    people, facts = others.read_csv(people_csv), others.read_csv(facts_csv)
    source = people_csv
    if extension != "csv":
        source = others.write(pa.Table.from_pylist(people), cr.folder / f"people.{extension}")
    (key, foreign_key), (region, own_region), masked = case["keys"], case["region"], case["masked"]
    cr("protect", source, "--table", "people", "--column", f"{key}={case['element']}")
    cr("protect", facts_csv, "--table", "facts", "--column", f"{foreign_key}={case['element']}")
    cr("sql", POLICY.format(people="people", facts="facts", masked=masked, region=region, own_region=own_region))

    assert as_text(cr.query("SELECT * FROM people", "otto")) == people

    tokens = as_text(cr.query("SELECT * FROM people", "ana"))
    for column in [key, *case["sensitive"]]:
        assert sum(seen[column] == row[column] for seen, row in zip(tokens, people, strict=True) if row[column]) <= 1
        assert len({seen[column] for seen in tokens}) == len({row[column] for row in people})
    join = f"SELECT count(*), count(DISTINCT p.{key}) FROM people p JOIN facts f ON p.{key} = f.{foreign_key}"
    for user in ["ana", "otto", "sam"]:
        assert cr.rows(join, user) == [(len(facts), len({fact[foreign_key] for fact in facts}))]

    for (seen,), row in zip(cr.rows(f"SELECT {masked} FROM people", "sam"), people, strict=True):
        digits = [letter for letter in row[masked] or "" if letter.isdigit()]
        assert [letter for letter in seen or "" if letter.isdigit()] == digits[-4:]

    own_rows = sum(row[region] == own_region for row in people)
    assert 0 < own_rows < len(people)
    assert cr.rows(f"SELECT {region}, count(*) FROM people GROUP BY 1", "nora") == [(own_region, own_rows)]
    assert "permission denied" in cr.fails("sql", "--as", "eve", "SELECT count(*) FROM people")

    stored = cr.stored_bytes()
    cells = {cell for row in people + tokens for cell in row.values() if cell and len(cell) > 5}
    assert [cell for cell in cells | {own_region, "correct horse"} if cell.encode() in stored] == []


def test_pyarrow_opens_a_stored_file_given_its_key_and_sees_only_tokens(cr):
    cr("protect", cr.write("a.csv", "id,ssn,name\n1,123-45-6789,Zoë\n2,987-65-4321,Li\n"), "--table", "a")
    [path] = cr.stored_files()
    with pytest.raises(OSError, match="encrypted"):
        pq.read_table(path)
    key = bytes.fromhex(cr("keys", "file-key", path).stdout.decode())

    class Given(pe.KmsClient):
        def unwrap_key(self, wrapped, master):
            assert master.startswith("cloakroom/")
            assert len(base64.b64decode(wrapped)) == 60
            return key

    properties = pe.CryptoFactory(lambda _: Given()).file_decryption_properties(pe.KmsConnectionConfig())
    seen = pq.ParquetFile(path, decryption_properties=properties).read().to_pylist()
    assert seen == cr.query("SELECT * FROM a").to_pylist()
    assert not {"123-45-6789", "Zoë"} & set(seen[0].values())


def test_one_id_in_four_formats_and_four_runs_joins(cr):
    ids = [0, -1, 7, 2**31 - 1, -(2**31)]
    types = {"parquet": pa.int32(), "avro": pa.int64(), "orc": pa.int64(), "csv": pa.string()}
    for extension, kind in types.items():
        table = pa.table({"id": pa.array(ids).cast(kind), "n": pa.array(ids).cast(kind)})
        source = others.write(table, cr.folder / f"ids.{extension}")
        cr("protect", source, "--table", f"t_{extension}", "--column", "id=integer", "--column", "n=digits")
    for column in ["id", "n"]:
        joins = " ".join(
            f"JOIN t_{extension} ON t_{extension}.{column} = p.{column}" for extension in ["avro", "orc", "csv"]
        )
        assert cr.rows(f"SELECT count(*) FROM t_parquet p {joins}") == [(5,)]
    lines = cr("tokenize", "id", stdin="\n".join(map(str, ids))).stdout.split()
    assert [(int(line),) for line in lines] == cr.rows("SELECT id FROM t_orc")


def test_an_imported_key_gives_another_librarys_tokens(cr):
    key, values = "2b7e151628aed2a6abf7158809cf4f3c", ["0123456789", "000000", "4111111111111111"]
    cr("sql", stdin=f"CREATE ELEMENT legacy AS digits (key = '{key}', tweak = '3938')")
    theirs = [ff1.encrypt(key, "3938", "0123456789", value) for value in values]
    assert cr("tokenize", "legacy", stdin="\n".join(values)).stdout.decode().split() == theirs
    assert cr("detokenize", "legacy", stdin="\n".join(theirs)).stdout.decode().split() == values
    assert key.encode() not in cr("sql", "SHOW ELEMENTS").stdout + cr.stored_bytes()


@pytest.mark.parametrize("element", ["ssn", "card", "name", "email", "uuid", "iban"])
def test_lines_come_back_whatever_their_endings(cr, element):
    values = ["123-45-6789", "", " ", "Zoë 测试", "NULL", "007"] * 20_000
    tokens = cr("tokenize", element, stdin="\n".join(values)).stdout
    assert cr("tokenize", element, stdin="\ufeff" + "\r\n".join(values) + "\r\n").stdout == tokens
    assert cr("detokenize", element, stdin=tokens).stdout.decode().split("\n")[:-1] == values


def test_a_bad_line_is_named_but_not_shown(cr):
    token = cr("tokenize", "name", stdin="Zoë").stdout
    assert "line 70001: " in cr.fails("detokenize", "name", stdin=token * 70_000 + token[:-9] + b"\n")
    assert "line 2: the text is not UTF-8" in cr.fails("tokenize", "name", stdin="a\nZoë\n".encode("latin-1"))
    cr("sql", "CREATE USER ana")
    assert "TOKENIZE" in cr.fails("tokenize", "ssn", "--as", "ana", stdin="1")
    assert "REVEAL" in cr.fails("detokenize", "ssn", "--as", "ana", stdin="1")


def test_every_kind_of_output(cr):
    sql = "SELECT '=1+1' AS \"a,b\", '' AS e, NULL AS n, -5 AS minus, '+1 555' AS phone, chr(27) || '[2J' AS x"
    assert cr("sql", "-o", "csv", sql).stdout == b'"a,b",e,n,minus,phone,x\n\'=1+1,"",,-5,+1 555,\x1b[2J\n'
    expected = [{"a,b": "=1+1", "e": "", "n": None, "minus": -5, "phone": "+1 555", "x": "\x1b[2J"}]
    assert json.loads(cr("sql", "-o", "json", sql).stdout) == cr.query(sql).to_pylist() == expected
    assert b"\x1b" not in cr("sql", sql).stdout
    assert json.loads(cr("sql", "-o", "json", "SELECT 1 WHERE false").stdout) == []
    twice = "SELECT a.x, b.x FROM (SELECT 1 x) a, (SELECT 2 x) b"
    assert json.loads(cr("sql", "-o", "json", twice).stdout) == [{"x": 1, "x:1": 2}]


def test_32769_rows_count_and_scan_right_each_time(cr):
    table = pa.table({"n": range(32_769), "ssn": [f"{n:09}" for n in range(32_769)]})
    pq.write_table(table, cr.folder / "a.parquet", row_group_size=1000)
    cr("protect", "a.parquet", "--table", "a")
    assert cr.rows("SELECT count(*) FROM a") == [(32_769,)]
    assert cr.revealed("a").sort_by("n").to_pydict() == cr.revealed("a").sort_by("n").to_pydict() == table.to_pydict()


def test_a_served_demo_shares_its_home_with_the_command(cr):
    with cr.start("demo", "--keep=kept", "--serve", "--http=127.0.0.1:0") as demo:
        try:
            assert any(line.startswith(b"Open http") for line in demo.stdout)
            cr.home, cr.root_key = cr.folder / "kept/home", cr.folder / "kept/key/root.key"
            cr("sql", "CREATE ROLE one")
            # The command deletes SQLite's log if it finds no other process's lock.
            assert (cr.home / "catalog.db-wal").exists()
        finally:
            demo.kill()


def test_the_demo_runs_and_leaves_nothing(cr):
    story = cr("demo").stdout.decode()
    assert all(part in story for part in ["| 900-12-3456 |", "| ***-**-3456 |", "finds 0.", "permission denied"])
    assert not cr.home.exists()
    assert list((cr.folder / "tmp").iterdir()) == []
