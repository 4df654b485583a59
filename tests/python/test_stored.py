"""What users stored must always open. Each folder in tests/stored is what make.py wrote under one version of the
formats, and folders are only ever added. The home's root key is `test-plain.key`. The backup has that as its token key,
and `test-sealed.key` as its root key."""

import base64
import csv
import io
import json
import re
import shutil

import fastavro
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
import reader
from clients import PASSWORD, bearer, ok, post
from conftest import ROOT
from homes import contents, converted, key_states, said
from others import read_csv

VERSIONS = sorted(path.name for path in (ROOT / "tests/stored").iterdir() if path.name.isdigit())
PASSPHRASE, SSN = "open sesame", "900-12-3456"


@pytest.fixture(params=VERSIONS)
def stored(cr, request):
    folder = shutil.copytree(ROOT / "tests/stored" / request.param, cr.folder / "stored")
    for key in folder.glob("*.key"):
        key.chmod(0o600)
    cr.home, cr.root_key = folder / "home", folder / "test-plain.key"
    return folder


def check_whole(cr, stored, serve):
    expected, gateway = json.loads((stored / "expected.json").read_text()), serve()
    for who in [("ana", PASSWORD), bearer(expected["api_key"])]:
        for sql, rows in expected["seen_by_ana"].items():
            assert ok(post(gateway, who, "/v1/sql", {"sql": sql}))["rows"] == rows
    assert cr.rows("SELECT user_attr('region')", "hr_ana") == [("north",)]
    assert [row[1] for row in cr.rows("SHOW ACCESS FOR hr_ana")] == ["GRANT USE ON RESOURCE vpn TO hr_analyst"]
    assert [row[:4] for row in cr.rows("SHOW QUEUE batch")] == [("batch", "3", "2", "50")]
    assert "erased" in cr.fails("sql", "INSERT INTO people (ssn) VALUES ('900444444')")
    assert converted(cr, "detokenize", "ssn@acme", read_csv(stored / "acme.csv")[0]["ssn"]) == [SSN]
    assert converted(cr, "tokenize", "legacy", "0123456789") == ["6124200773"]
    assert "operator" in said(cr("audit", "--value=ssn", stdin=SSN))
    assert cr.rows("SELECT * FROM regions ORDER BY 1") == [("north",), ("south",)]
    cr("attach", "lake", stored / "files/encrypted.orc", "--overwrite")
    assert cr.rows("SELECT id FROM people JOIN lake USING (ssn, id)") == [(1,)]
    cr("verify")


def test_the_home_opens_whole_and_its_rotations_go_on(cr, stored, serve):
    check_whole(cr, stored, serve)
    for rotation in ["--files", "--element=name"]:
        cr("keys", "rotate", rotation)
    assert key_states(cr, "element/name") == {1: "old", 2: "current"}
    assert "not ended" not in said(cr("verify"))
    assert cr.rows("SELECT count(*) FROM people JOIN waiting USING (name)") == [(3,)]


def test_the_backup_is_restored_whole(cr, stored, serve):
    cr.extra_environment = {"CLOAKROOM_PASSPHRASE": PASSPHRASE, "CLOAKROOM_TOKEN_KEY": cr.root_key}
    cr.home, cr.root_key = cr.folder / "restored", stored / "test-sealed.key"
    cr("restore", stored / "backup")
    check_whole(cr, stored, serve)


def test_the_files_and_the_rules_open(cr, stored):
    files = [path for path in (stored / "files").iterdir() if path.suffix != ".cloakroom"]
    assert len(files) == 10
    for path in files:
        assert cr("unprotect", path, "--out", "-").stdout == (stored / "people.csv").read_bytes(), path.name
    cr("protect", stored / "people.csv", "--rules", stored / "rules.toml", "--table=again")
    assert cr.rows("SELECT id FROM people JOIN again USING (ssn, id)") == [(1,)]


# By the manual alone


@pytest.fixture
def home(stored):
    return reader.Home(stored / "home", reader.root_versions(stored / "test-plain.key"))


def test_another_reader_opens_the_keyring_the_records_and_the_log(stored, home):
    roots = [reader.root_versions(stored / name, PASSPHRASE) for name in ["test-sealed.key", "test-plain.key"]]
    backup, records = reader.Home(stored / "backup", *roots), home.records()
    assert (stored / "backup/cloakroom-backup").read_text() == "cloakroom backup 1\n"
    assert records.keys() == {*reader.IDENTITIES, "xacml"}
    assert (backup.keys["element/ssn"], backup.records()["grant"]) == (home.keys["element/ssn"], records["grant"])
    assert [version["key"] is None for version in home.keys["element/card"]] == [True, False]
    assert records["erased"] == [["ssn", list(home.fingerprint("ssn", b"900444444"))]]
    log, shown = home.audit(), base64.b64encode(home.fingerprint("ssn", b"900123456")[:8]).decode()
    assert log[: len(backup.audit())] == backup.audit()
    assert {line["user"] for line in log if line.get("values") == shown} == {"operator", "ana"}


def test_another_reader_opens_the_journal(home):
    last = home.journal()[-1]
    assert home.seal == reader.mac(home.subkey("head"), bytes(last["digest"]), home.wrapped)


def test_another_reader_opens_each_table_and_its_overrides(home):
    tables = {table["name"]: table for table in home.records()["table"]}
    for name in ["people", "visits", "regions"]:
        for entry in tables[name]["storage"]["stored"]:
            file = home.parquet(home.folder / "tables" / entry["path"])
            descriptor = home.descriptor(file.metadata.metadata[b"cloakroom.descriptor"].decode(), None)
            assert (descriptor["file_id"], file.read().num_rows) == (entry["id"], entry["rows"])
            assert file.schema_arrow.names == reader.schema_of(descriptor["layout"]).names
    [entry] = tables["visits"]["storage"]["stored"]
    runs = [(1, 2, ["legal"], -(2**63), entry["inserted"]), (2, 3, None, 978_307_200 * 10**6, entry["inserted"])]
    assert home.overrides(entry["overrides"]["path"]) == runs


def test_another_reader_opens_envelopes_and_descriptors(stored, home):
    files = contents(stored / "files")
    header, content = home.envelope(files["encrypted.csv"])
    opened, plain = list(csv.DictReader(io.StringIO(content.decode()))), read_csv(stored / "files/tokens.csv")
    assert (header["format"], opened[0]["ssn"]) == ("csv", plain[0]["ssn"])
    texts = {"encrypted.csv": header["descriptor"], "tokens.csv": files["tokens.csv.cloakroom"].decode().strip()}
    for name in ["tokens.avro", "tokens.orc", "tokens.parquet"]:
        texts[name] = descriptor_in(stored / "files" / name)
    for name, text in texts.items():
        layout = home.descriptor(text, files[name])["layout"]
        assert str(reader.schema_of(layout).field("born").type) == "date32[day]"
        schemes = {leaf["path"][0]: (leaf["scheme"]["name"], leaf["key_version"]) for leaf in layout["protections"]}
        assert schemes == {"ssn": ("digits", 1), "name": ("siv", 1), "born": ("date", 1), "note": ("gcm", 1)}


def test_another_reader_opens_what_is_written_today(cr):
    """With what the small example lacks: several chunks, altered columns, and fingerprints that are not of text."""
    cr("protect", cr.write("long.csv", "n\n" + "1234567\n" * 20_000), "--out=safe.csv", "--no-scan")
    identities = {
        "integer": ("-42", "-42"),
        "decimal": ("12.5", "12.50"),
        "date": ("1990-05-06", "1990-05-06"),
        "timestamp": ("2004-05-24 14:58:37.25", "2004-05-24T14:58:37.250"),
        "iban": (" GB82 WEST 1234 ", "gb82west1234"),
    }
    for scheme, (value, _) in identities.items():
        cr("sql", f"CREATE ELEMENT my_{scheme} AS {scheme}")
        cr("erase", f"my_{scheme}", stdin=value)
    cr("sql", "CREATE TABLE t AS SELECT 1 AS a, 2 AS b; ALTER TABLE t RENAME COLUMN a TO z; ALTER TABLE t ADD c INT")
    home = reader.Home(cr.home, reader.root_versions(cr.root_key))
    assert home.envelope((cr.folder / "safe.csv").read_bytes())[1] == (cr.folder / "long.csv").read_bytes()
    assert dict(home.records()["erased"]) == {
        f"my_{scheme}": list(home.fingerprint(f"my_{scheme}", identity.encode()))
        for scheme, (_, identity) in identities.items()
    }
    assert home.parquet(*cr.stored_files()).read().to_pylist() == [{"a": 1, "b": 2}]


def descriptor_in(path):
    with path.open("rb") as file:
        if path.suffix == ".avro":
            return fastavro.reader(file).metadata["cloakroom.descriptor"]
        metadata = pyarrow.orc.ORCFile(file).metadata if path.suffix == ".orc" else pq.read_metadata(file).metadata
        return metadata[b"cloakroom.descriptor"].decode()


def test_the_manual_names_every_member_of_every_record(home):
    # The members of these are the user's own names.
    maps = {"attributes", "computed_under", "file_ids", "offsets", "options", "quotas", "sources"}

    def names(value):
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
        for name, member in members:
            yield from [name] * (isinstance(name, str) and name[0] not in "#=")
            yield from [] if name in maps else names(member)

    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (ROOT / "docs/formats.md").read_text()))))
    found = set(names([home.records(), home.journal(), json.loads(home.wrapped), list(home.keys.values())]))
    assert found - documented == set()
