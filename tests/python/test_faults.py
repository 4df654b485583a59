"""Mistakes, damage and crashes: each gives a clear error or has no effect, and nothing is lost."""

import contextlib
import random
import resource
import shutil
import signal
import sqlite3
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

PEOPLE = "id,ssn,name,region\n1,123-45-6789,Zoë Marlun,north\n2,987-65-4321,Li Wick,south\n"
FORMATS = ["parquet", "avro", "orc", "csv", "tsv", "jsonl"]


@pytest.fixture
def people(cr):
    cr("protect", cr.write("people.csv", PEOPLE), "--table", "people")
    return cr.revealed("people")


def names_in(cr):
    return sorted(str(path) for path in cr.folder.rglob("*") if "journal" not in path.name)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--column", "snn=ssn"], 'no column "snn"'),
        (["--column", "ssn=snn"], '"snn" is no element'),
        (["--column", "ssn=ssn", "--column", "SSN=clear"], "two treatments"),
        (["--column", "ssn=integer"], 'column "ssn": row 1: '),
        (["--column", "id=date"], "does not take values of type Int64"),
        (["--type", "idd=text"], '"idd"'),
    ],
)
@pytest.mark.parametrize("target", [["--table", "other"], ["--out", "safe.parquet"]])
def test_a_wrong_rule_changes_nothing(cr, people, arguments, cause, target):
    before = names_in(cr), cr.rows("SHOW ELEMENTS"), cr.rows("SHOW TABLES")
    error = cr.fails("protect", "people.csv", *target, *arguments)
    assert cause in error
    assert "6789" not in error
    assert (names_in(cr), cr.rows("SHOW ELEMENTS"), cr.rows("SHOW TABLES")) == before


def test_an_existing_output_is_kept(cr, people):
    cr.write("safe.parquet", "precious")
    assert "--overwrite" in cr.fails("protect", "people.csv", "--out", "safe.parquet")
    cr.fails("protect", "people.csv", "--out", "safe.parquet", "--overwrite", "--column", "ssn=integer")
    assert (cr.folder / "safe.parquet").read_text() == "precious"
    cr("protect", "people.csv", "--out", "safe.parquet", "--overwrite")
    assert "--append" in cr.fails("protect", "people.csv", "--table", "people")
    assert "nothing would be protected" in cr.fails(
        "protect", "people.csv", "--out", "x.csv", "--no-scan", "--no-encrypt"
    )


def test_a_wrong_or_missing_root_key_or_keyring_is_never_replaced(cr, people):
    assert cr.root_key.stat().st_mode & 0o777 == 0o600
    right = cr.root_key.read_text()
    commands = [["sql", "SELECT 1"], ["protect", "people.csv", "--table", "b"], ["init"], ["tokenize", "ssn"]]
    cr.root_key.write_text(right[:-9] + "00000000\n")
    assert all("does not open this keyring" in cr.fails(*command) for command in commands)
    cr.root_key.rename(cr.folder / "away")
    assert all("is missing" in cr.fails(*command) for command in commands)
    assert list(cr.root_key.parent.iterdir()) == []
    (cr.folder / "away").rename(cr.root_key)
    cr.root_key.write_text(right)

    cr.home.rename(cr.folder / "moved")
    assert all("no keyring" in cr.fails(*command) for command in commands)
    assert not cr.home.exists()
    cr.home = cr.folder / "moved"
    assert cr.revealed("people") == people


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("encryption", [[], ["--no-encrypt"]], ids=["encrypted", "plain"])
def test_a_protected_file_is_not_protected_again_nor_opened_when_changed_or_elsewhere(cr, extension, encryption):
    safe = cr.folder / f"safe.{extension}"
    cr("protect", cr.write("people.csv", PEOPLE), "--out", safe, *encryption)
    assert "already protected" in cr.fails("protect", safe, "--table", "twice")
    assert cr("unprotect", safe, "--out", "-").stdout.decode() == PEOPLE

    whole = safe.read_bytes()
    middle = whole.index(b"north") if encryption else len(whole) // 2
    for damaged in [whole[:-20], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]]:
        safe.write_bytes(damaged)
        assert safe.name in cr.fails("unprotect", safe, "--out", "clear.csv")
        assert not (cr.folder / "clear.csv").exists()
    safe.write_bytes(whole)

    cr.home = cr.folder / "second"
    cr("init", "--share-root-key")
    assert "another home" in cr.fails("unprotect", safe, "--out", "clear.csv")
    assert "another home" in cr.fails("protect", safe, "--table", "twice")


def test_tokens_without_a_descriptor_are_not_tokenized_again(cr, people):
    cr.write("result.csv", cr("sql", "-o", "csv", "SELECT * FROM people").stdout)
    assert "a token already" in cr.fails("protect", "result.csv", "--table", "people", "--append")
    assert "no descriptor" in cr.fails("unprotect", "result.csv", "--out", "clear.csv")


@pytest.mark.parametrize("extension", ["parquet", "avro", "orc", "csv.gz", "jsonl.zst"])
def test_a_cut_input_loads_nothing(cr, people, extension):
    cr("protect", "people.csv", "--out", "safe.parquet")
    cr("unprotect", "safe.parquet", "--out", f"clear.{extension}")
    cut = cr.write(f"cut.{extension}", (cr.folder / f"clear.{extension}").read_bytes()[:-5])
    assert cut.name in cr.fails("protect", cut, "--table", "people", "--append")
    assert cr.revealed("people") == people


@pytest.mark.parametrize("damage", ["cut", "swap", "remove", "clear"])
def test_a_damaged_table_gives_no_rows_and_no_count(cr, people, damage):
    cr("protect", cr.write("more.csv", "id,ssn,name,region\n3,111-22-3333,Al,west\n"), "--table", "people", "--append")
    first, second = cr.stored_files()
    contents = first.read_bytes(), second.read_bytes()
    if damage == "cut":
        first.write_bytes(contents[0][:-1])
    elif damage == "swap":
        first.write_bytes(contents[1])
        second.write_bytes(contents[0])
    elif damage == "remove":
        first.unlink()
    else:
        cr("protect", "people.csv", "--out", first, "--overwrite", "--no-encrypt")
    for query in ["SELECT count(*) FROM people", "SELECT * FROM people"]:
        assert ".parquet" in cr.fails("sql", query)
        assert str(cr.home) not in cr.fails("sql", "--as", "everything", query)


@pytest.mark.parametrize("edit", ["remove a denial", "restore a grant", "flip a bit"])
def test_an_edited_catalog_is_not_trusted(cr, people, edit):
    def run(sql, *parameters):
        with contextlib.closing(sqlite3.connect(cr.home / "catalog.db")) as database, database:
            return database.execute(sql, parameters).fetchall()

    before = set(run("SELECT id, body FROM records"))
    cr("sql", "REVOKE REVEAL ON people FROM everything; DENY SELECT ON people (region) TO everything")
    after = set(run("SELECT id, body FROM records"))
    [(denial, body)], [grant] = after - before, before - after
    if edit == "remove a denial":
        run("DELETE FROM records WHERE id = ?", denial)
    elif edit == "restore a grant":
        run("INSERT INTO records VALUES (?, ?)", *grant)
    else:
        run("UPDATE records SET body = ? WHERE id = ?", bytes([body[0] ^ 1]) + body[1:], denial)
    assert "changed outside Cloakroom" in cr.fails("sql", "--as", "everything", "SELECT * FROM people")


def test_an_append_matches_columns_by_name_or_is_refused(cr, people):
    append = ["--table", "people", "--append"]
    cr("protect", cr.write("a.csv", "REGION,Name,SSN,id\nwest,Al,011223333,3\n"), *append)
    assert '"note"' in cr.fails("protect", cr.write("b.csv", "id,ssn,name,region,note\n4,1,a,b,c\n"), *append)
    assert 'lacks the column "ssn"' in cr.fails("protect", cr.write("c.csv", "id,name,region\n4,a,b\n"), *append)
    assert "line 2" in cr.fails("protect", cr.write("d.csv", "id,ssn,name,region\n04,1,a,b\n"), *append)
    assert "the table's rules" in cr.fails("protect", "a.csv", *append, "--again", "--column", "ssn=clear")
    cr("protect", "b.csv", *append, "--column", "note=drop", "--column", "ssn=ssn")
    added = cr.rows("SELECT * FROM people WHERE id > 2 ORDER BY id", "everything")
    assert added == [(3, "011223333", "Al", "west"), (4, "1", "a", "b")]


def test_writers_at_once_all_land(cr):
    cr.write("people.csv", PEOPLE)
    for arguments in [[["--table", f"t{n}"] for n in range(4)], [["--table", "t0", "--append", "--again"]] * 4]:
        writers = [cr.start("protect", "people.csv", *own) for own in arguments]
        assert [(writer.communicate()[1], writer.returncode)[1] for writer in writers] == [0] * 4
    assert cr.rows("SELECT count(*) FROM t0 JOIN t3 USING (ssn)") == [(10,)]


@pytest.fixture
def big(cr, people):
    rows = 150_000
    columns = {"id": range(rows), "ssn": [f"{n:09}" for n in range(rows)], "name": ["Al"] * rows}
    pq.write_table(pa.table(columns | {"region": ["west"] * rows}), cr.folder / "big.parquet")
    return rows


def test_kill_9_leaves_all_or_nothing(cr, big):
    append = ["protect", "big.parquet", "--table", "people", "--append"]
    started = time.monotonic()
    cr("protect", "big.parquet", "--out", "safe.parquet")
    duration, chance, killed = time.monotonic() - started, random.Random(1), 0
    commands = [
        append,
        ["protect", "big.parquet", "--out", "out/a.avro"],
        ["unprotect", "safe.parquet", "--out", "out/a.csv"],
    ]
    for command in commands * 4:
        (cr.folder / "out").mkdir()
        [(before,)] = cr.rows("SELECT count(ssn) FROM people")
        writer = cr.start(*command)
        time.sleep(chance.uniform(0, 1.1) * duration)
        writer.kill()
        writer.communicate()
        killed += writer.returncode == -signal.SIGKILL
        assert cr.rows("SELECT count(ssn) FROM people")[0][0] in [before, before + big]
        for path in (cr.folder / "out").iterdir():
            text = path.read_bytes() if path.name == "a.csv" else cr("unprotect", path, "--out", "-").stdout
            assert text.count(b"\n") == big + 1
        shutil.rmtree(cr.folder / "out")
    assert killed > 0


def test_kill_9_while_making_a_home_leaves_one_that_works(cr):
    for delay in range(30):
        cr.home, cr.root_key = cr.folder / f"home{delay}", cr.folder / f"key{delay}" / "root.key"
        first = cr.start("init")
        time.sleep(delay / 700)
        first.kill()
        first.communicate()
        assert len(cr("tokenize", "ssn", stdin="123456789").stdout) == 10


def test_a_full_disk_changes_nothing(cr, people, big):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    before = names_in(cr)
    for target in [["--table", "people", "--append"], ["--out", "safe.orc"]]:
        assert "too large" in cr.fails("protect", "big.parquet", *target, preexec_fn=limit_file_size)
    assert names_in(cr) == before
    assert cr.revealed("people") == people
