"""Backups, restoring them anywhere, and `verify` naming what is damaged."""

import itertools
import shutil

import pytest
from clients import PASSWORD, bearer, ok, post
from conftest import Cloakroom
from homes import CSV, ROWS, RULES, add_people, contents, elsewhere, in_catalog, in_postgres, meanwhile, people, said
from servers import Bucket

pytest_plugins = ["servers"]

SETUP = f"""
    CREATE ROLE legal; CREATE USER ana PASSWORD '{PASSWORD}';
    CREATE TABLE visits (id BIGINT PRIMARY KEY, ssn TEXT PROTECTED WITH ssn, ward TEXT);
    INSERT INTO visits VALUES (1, '900-11-1111', 'oncology'), (2, '900-22-2222', 'surgery');
    INSERT INTO visits VALUES (3, '900-11-1111', 'surgery');
    UPDATE visits SET _acl = ['legal'] WHERE id = 2;
    CREATE TABLE empty (id INT);
    CREATE VIEW names AS SELECT name FROM people;
    CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n FROM people;
    GRANT SELECT ON visits TO ana WHERE ward = 'surgery'; GRANT REVEAL ON visits TO ana MASKED WITH last(4)
"""
EVERYTHING = [f"SELECT * FROM {table} ORDER BY 1" for table in ["people", "visits", "empty", "names", "total"]]
EVERYTHING += ["SHOW GRANTS", "SHOW KEYS", "SHOW ELEMENTS", "SHOW API KEYS"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    cr = add_people(Cloakroom(tmp_path_factory.mktemp("original")))
    cr("sql", SETUP)
    cr("protect", "people.csv", "--out", "safe.avro", *RULES)
    cr.login = bearer(cr.rows("CREATE API KEY nightly FOR ana")[0][2])
    cr("backup", "backup")
    cr.everything = everything(cr)
    return cr


@pytest.fixture
def home(cr, original):
    """A copy of the original, with its backup in `backup`."""
    shutil.copytree(original.folder / "backup", cr.folder / "backup")
    return cr.copy_home(original)


def everything(cr):
    return cr("sql", "--output=csv", ";".join(EVERYTHING)).stdout


def log(cr):
    return cr.query("SELECT sequence, request, action FROM audit_log ORDER BY 1").to_pylist()


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def complaints(cr, *arguments):
    done = cr.attempt("verify", *arguments)
    assert done.returncode == 1, said(done)
    assert "internal error" not in done.stderr
    return said(done)


def test_a_restored_home_is_the_same_for_everyone(home, original, serve):
    home("sql", "DELETE FROM people; DROP TABLE visits")
    home("keys", "rotate", "--element=ssn")
    backup, restored = contents(home.folder / "backup"), elsewhere(home)
    restored("restore", home.folder / "backup")
    assert everything(restored) == original.everything
    gateway = serve(on=restored)
    for who in ["ana", original.login]:
        rows = ok(post(gateway, who, "/v1/sql", {"sql": "SELECT id, ssn FROM visits"}))["rows"]
        assert rows == [{"id": 3, "ssn": "***-**-1111"}]
    assert restored("unprotect", original.folder / "safe.avro", "--out", "-").stdout.decode() == CSV
    assert log(restored)[:15] == log(original)[:15]
    restored("sql", "UPDATE people SET id = id; VACUUM")
    restored("verify")
    restored("verify", home.folder / "backup")
    assert contents(home.folder / "backup") == backup


def test_a_backup_shows_nothing(original):
    backup = original.folder / "backup"
    stored = "".join(contents(backup)).encode() + b"".join(contents(backup).values())
    [(token,)] = original.rows("SELECT ssn FROM people WHERE id = 1")
    words = ["900-11-1111", token, "Ana Bel", "oncology", "visits", "people", original.root_key.read_text()[-65:-1]]
    assert [word for word in words if word.encode() in stored] == []


def test_a_home_moves_to_postgres_and_s3_and_back(home, original, postgres_server, s3_server):
    shared = elsewhere(home)
    in_postgres(shared, postgres_server, Bucket(s3_server, shared).url)("restore", home.folder / "backup")
    assert everything(shared) == original.everything
    assert not shared.home.exists()
    assert "catalog" in shared.fails("restore", home.folder / "backup")
    shared("sql", "INSERT INTO people VALUES (3, '900-33-3333', 'Omar Fen')")
    for command in [
        ["keys", "rotate", "--element=ssn"],
        ["keys", "rotate", "--files"],
        ["backup", "again"],
        ["verify"],
    ]:
        shared(*command)
    local = elsewhere(home)
    local("restore", shared.folder / "again")
    assert people(local) == [*ROWS, (3, "900-33-3333", "Omar Fen")]
    local("verify")


def test_a_backup_under_writes_is_of_one_moment(db):
    """Each number goes into `first` and then into `second`, and rewrites the files that a backup is copying."""
    db("CREATE TABLE first (n BIGINT); CREATE TABLE second (n BIGINT)")
    db("INSERT INTO first SELECT 0 FROM range(5000); INSERT INTO second SELECT 0 FROM range(5000)")
    numbers = itertools.count(1)

    def write():
        number = next(numbers)
        db(f"UPDATE first SET n = {number}; UPDATE second SET n = {number}")

    with meanwhile(write, lambda: db.cr("keys", "rotate", "--element=ssn")):
        for name in "abc":
            db.cr("backup", name)
    for name in "abc":
        restored = elsewhere(db.cr)
        restored("restore", db.cr.folder / name)
        [(first,)], [(second,)] = (restored.rows(f"SELECT DISTINCT n FROM {table}") for table in ["first", "second"])
        assert first - second in [0, 1]
        assert restored.rows("SELECT id FROM people WHERE ssn = lookup('900-11-1111')") == [(1,)]


def test_a_backup_takes_only_a_new_or_empty_folder(home):
    taken, before = home.write("taken/notes.txt", "precious"), contents(home.folder / "backup")
    for target in ["backup", "taken", taken]:
        assert str(target) in home.fails("backup", target)
    assert (taken.read_text(), contents(home.folder / "backup")) == ("precious", before)
    (home.folder / "empty").mkdir()
    for target in ["empty", "new/deeper/"]:
        home("backup", target)
        home("verify", target)
    assert list(home.folder.rglob(".cloakroom-partial*")) == []


def test_attached_files_are_named_and_not_copied_and_only_the_homes_verify_reads_them(home):
    home("protect", home.write("people.csv", CSV), "--out", "safe.parquet", *RULES)
    home("attach", "legacy", "safe.parquet")
    assert "legacy" in said(home("backup", "later"))
    assert len(contents(home.folder / "later")) == len(contents(home.folder / "backup"))
    flip(home.folder / "safe.parquet", 40)
    assert "legacy" in complaints(home)
    home("verify", "later")


def test_a_home_that_lacks_a_file_gives_no_backup(home):
    lost = next(path for path in home.stored_files() if path.suffix == ".parquet")
    lost.unlink()
    assert lost.name in home.fails("backup", "later")
    assert not (home.folder / "later").exists()


def test_a_restore_never_replaces_a_home_and_needs_its_root_key(home, original):
    assert "catalog" in home.fails("restore", "backup")
    assert everything(home) == original.everything
    stranger = Cloakroom(home.folder / "stranger")
    assert "root key" in stranger.fails("restore", home.folder / "backup")
    assert not stranger.root_key.parent.exists()
    stranger("init")
    stranger.home = stranger.folder / "second"
    assert "root key" in stranger.fails("restore", home.folder / "backup")
    assert "root key" in stranger.fails("verify", home.folder / "backup")
    assert "backup" in elsewhere(home).fails("restore", home.folder / "tmp")
    stranger.root_key = home.root_key
    stranger("restore", home.folder / "backup")
    assert people(stranger) == ROWS


def test_any_file_of_a_backup_that_is_missing_or_cut_stops_a_restore(home):
    backup, restored = home.folder / "backup", elsewhere(home)
    for name, content in contents(backup).items():
        (backup / name).unlink()
        complaints(home, backup)
        (backup / name).write_bytes(content[: len(content) // 2])
        restored.fails("restore", backup)
        (backup / name).write_bytes(content)
    restored.fails("sql", "SELECT 1")
    restored("restore", backup)
    assert people(restored) == ROWS


def test_verify_names_every_damaged_file_in_one_run_and_no_other(home):
    home("verify")
    [overrides] = [path for path in home.stored_files() if path.suffix != ".parquet"]
    sound, page, cut, lost = (path for path in home.stored_files() if path != overrides)
    flip(page, 40)
    flip(overrides, -1)
    cut.write_bytes(cut.read_bytes()[:-1])
    lost.unlink()
    found = complaints(home)
    assert [path.name in found for path in [sound, page, cut, lost, overrides]] == [False, True, True, True, True]


def test_verify_knows_a_sound_file_that_is_in_the_wrong_place(home):
    first, second, third, _ = (path for path in home.stored_files() if path.suffix == ".parquet")
    swapped = first.read_bytes(), second.read_bytes()
    first.write_bytes(swapped[1])
    second.write_bytes(swapped[0])
    home("protect", home.write("people.csv", CSV), "--out", third, "--overwrite", *RULES)
    found = complaints(home)
    assert all(path.name in found for path in [first, second, third])


def test_verify_reads_every_page_of_every_column(cr):
    rows = "".join(f"{n},{900_000_000 + n},{n * n}\n" for n in range(30_000))
    cr("protect", cr.write("t.csv", "id,ssn,square\n" + rows), "--table=wide", "--column=ssn=ssn", "--no-scan")
    [path] = cr.stored_files()
    for fifth in range(1, 5):
        flip(path, at := path.stat().st_size * fifth // 5)
        assert any(path.name in line and "wide" in line for line in complaints(cr).splitlines())
        flip(path, at)
    cr("verify")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("DELETE FROM records WHERE id = (SELECT min(id) FROM records)", "catalog"),
        ("UPDATE records SET body = (SELECT min(body) FROM records)", "catalog"),
        ("UPDATE head SET seal = zeroblob(32)", "catalog"),
        ("DELETE FROM audit WHERE first = 1", "record 1"),
        ("DELETE FROM audit WHERE first > 3", "audit"),
    ],
)
def test_verify_names_damage_to_the_catalog_and_the_log(home, edit, cause):
    in_catalog(home, edit)
    assert cause in complaints(home)


def test_verify_goes_on_to_the_files_after_a_broken_log(home):
    in_catalog(home, "DELETE FROM audit_head")
    lost = home.stored_files()[0]
    lost.unlink()
    found = complaints(home)
    assert "audit" in found
    assert lost.name in found
