"""Public test files go through `protect` and `unprotect`, and equal what other libraries read from them."""

import json
import os

import others
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from conftest import CORPUS

# The manual lists these. Each is refused with this in its message.
REFUSED = {
    "orc/TestOrcFile.testTimestamp.orc": "bare values",
    "orc/decimal64_v2.orc": "draft of ORC 2",
    "orc/decimal64_v2_cplusplus.orc": "draft of ORC 2",
    "orc/encrypted/sample1.orc": "column encryption",
    "orc/encrypted/sample2.orc": "column encryption",
    "orc/orc-file-11-format.orc": "no declared precision",
    "orc/orc_split_elim.orc": "no declared precision",
}


def plain_files():
    found = [path for kind in ["parquet", "avro", "orc"] for path in sorted((CORPUS / kind).rglob(f"*.{kind}"))]
    return [str(path.relative_to(CORPUS)) for path in found] or ["absent"]


def read(path):
    if path.suffix == ".avro":
        return others.read_avro(path)
    return pq.ParquetFile(path).read() if path.suffix == ".parquet" else pyarrow.orc.ORCFile(path).read()


def text_leaves(kind, path):
    if pa.types.is_struct(kind):
        return [leaf for member in kind for leaf in text_leaves(member.type, [*path, member.name])]
    if pa.types.is_map(kind):
        return text_leaves(kind.key_type, [*path, "key"]) + text_leaves(kind.item_type, [*path, "value"])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_dictionary(kind):
        return text_leaves(kind.value_type, path)
    return [path] if kind in [pa.string(), pa.large_string(), pa.string_view()] else []


def same(ours, theirs):
    """NaN equals itself here, and -0.0 does not equal 0.0."""
    if isinstance(theirs, list):
        return repr(ours) == repr(theirs)
    pairs = zip(ours.columns, theirs.columns, strict=True)
    alike = all(a.type == b.type and (a.equals(b) or repr(a.to_pylist()) == repr(b.to_pylist())) for a, b in pairs)
    return alike and [(f.name, f.nullable) for f in ours.schema] == [(f.name, f.nullable) for f in theirs.schema]


@pytest.mark.parametrize("name", plain_files())
def test_a_file_comes_back_as_it_was(cr, corpus, name):
    source = corpus / name
    safe, clear = (cr.folder / f"{stem}{source.suffix}" for stem in ["safe", "clear"])
    if name in REFUSED:
        assert REFUSED[name] in cr.fails("protect", source, "--out", safe, "--no-scan")
        assert not safe.exists()
        return
    cr("attach", "t", source, "--no-scan")
    leaves = [
        leaf for field in cr.query("SELECT * FROM t LIMIT 0").schema for leaf in text_leaves(field.type, [field.name])
    ]
    # The demo files have two million rows, and the geospatial ones values that are too long to keep their shape.
    treatments = (
        ["shape"]
        if "demo-1" in name
        else ["name", "email"]
        if "geospatial" in name
        else ["shape", "name", "email", "gcm"]
    )
    rules = [
        f'--column="{chr(34).join(["", ".", ""]).join(leaf)}"={treatments[at % len(treatments)]}'
        for at, leaf in enumerate(leaves)
    ]
    assert cr("protect", source, "--out", safe, "--no-scan", *rules).stderr.count("named") >= len(leaves)
    cr("unprotect", safe, "--out", clear)
    assert same(read(clear), read(source))


def test_a_table_keeps_the_rows_of_the_csv_spectrum(cr, corpus):
    folder = corpus / "csv" / "csv-spectrum"
    for number, path in enumerate(sorted((folder / "csvs").iterdir())):
        expected = json.loads((folder / "json" / f"{path.stem}.json").read_text())
        cr("protect", path, "--table", f"t{number}", *[f"--column={name}=shape" for name in expected[0]])
        assert cr.revealed(f"t{number}").to_pylist() == expected, path.name


def encrypted_files():
    return [str(path.relative_to(CORPUS)) for path in sorted(CORPUS.rglob("*.parquet.encrypted"))] or ["absent"]


@pytest.mark.parametrize("name", encrypted_files())
def test_parquet_that_others_encrypted_is_read_given_its_keys(cr, corpus, name):
    keys = {"kf": "0123456789012345", "kc1": "1234567890123450", "kc2": "1234567890123451"}
    if "aes256" in name:
        keys = {"kf": "01234567890123456789012345678901"}
        keys |= {f"kc{n}": f"1234567890123456789012345678901{n + 1}" for n in range(1, 9)}
    if "disable_aad_storage" in name:
        keys["aad_prefix"] = "tester"
    given = cr.write("keys.txt", os.linesep.join(f"{id_} = {key.encode().hex()}" for id_, key in keys.items()))
    load = ["protect", corpus / name, "--table", "t", "--no-scan"]
    if "_ctr" in name:
        assert "CTR" in cr.fails(*load, "--input-keys", given)
        return
    assert ("AAD" if "aad_prefix" in keys else "--input-keys") in cr.fails(*load)
    cr(*load, "--input-keys", given)
    rows = cr.query("SELECT * FROM t")
    if "external" in name:
        assert rows["integers"].to_pylist() == list(range(100))
    elif "bloom" in name:
        assert len(rows["double_field"]) == 2000
    else:
        assert rows["double_field"].to_pylist() == pytest.approx([n * 1.1111111 for n in range(50)])
        assert rows["float_field"].to_pylist() == pytest.approx([n * 1.1 for n in range(50)])
