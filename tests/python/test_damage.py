"""A damaged input gives an error that names it, or rows where no check could tell. It never crashes or loops."""

import gzip
import io
import json
import random
import resource

import cramjam
import fastavro
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

ROWS = [
    {"id": n, "ssn": f"900-11-{n:04}", "kind": "abc"[n % 3], "tags": [n] * (n % 3), "home": {"zip": n % 7 or None}}
    for n in range(60)
]
AVRO_TYPES = {
    "id": "long",
    "ssn": "string",
    "kind": {"type": "enum", "name": "kind", "symbols": ["a", "b", "c"]},
    "tags": {"type": "array", "items": "long"},
    "home": {"type": "record", "name": "home", "fields": [{"name": "zip", "type": ["null", "int"]}]},
}
SYNC = b"0123456789abcdef"
HUGE_NUMBERS = [b"\xff\xff\xff\x7f", b"\xfe\xff\xff\xff\x07", b"\xfe" + b"\xff" * 7 + b"\x3f", b"\xff" * 10]


def avro_schema(types):
    return {"type": "record", "name": "row", "fields": [{"name": name, "type": kind} for name, kind in types.items()]}


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def parquet(codec, **options):
    table = pa.Table.from_pylist(ROWS)
    return written(lambda file: pq.write_table(table, file, 25, compression=codec, store_schema=False, **options))


def orc(codec):
    return written(lambda file: pyarrow.orc.write_table(pa.Table.from_pylist(ROWS), file, compression=codec))


def avro(codec):
    return written(lambda file: fastavro.writer(file, avro_schema(AVRO_TYPES), ROWS, codec, 400, sync_marker=SYNC))


CSV = ("id,ssn,kind\n" + "".join(f'{row["id"]},{row["ssn"]},"{row["kind"]}"\n' for row in ROWS)).encode()
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
INPUTS = {
    "plain.parquet": parquet("none"),
    "snappy.parquet": parquet("snappy"),
    "delta.parquet": parquet(
        "none",
        data_page_version="2.0",
        use_dictionary=False,
        column_encoding={"id": "DELTA_BINARY_PACKED", "ssn": "DELTA_BYTE_ARRAY", "kind": "DELTA_LENGTH_BYTE_ARRAY"},
    ),
    "plain.orc": orc("uncompressed"),
    "snappy.orc": orc("snappy"),
    "plain.avro": avro("null"),
    "snappy.avro": avro("snappy"),
    "plain.csv": CSV,
    "packed.tsv.gz": gzip.compress(CSV.replace(b",", b"\t"), mtime=0),
    "plain.jsonl": JSON_LINES,
    "packed.jsonl.zst": bytes(cramjam.zstd.compress(JSON_LINES)),
}


def damaged(whole, chance):
    """Headers and footers get more than their share."""
    near = chance.randrange(min(len(whole), 400))
    at = chance.choice([near, len(whole) - 1 - near, chance.randrange(len(whole)), chance.randrange(len(whole))])
    huge, run = chance.choice(HUGE_NUMBERS), chance.randint(1, 30)
    flip = bytes([whole[at] ^ 1 << chance.randrange(8)])
    edits = [(1, flip), (len(huge), huge), (1, huge), (run, bytes(run)), (run, chance.randbytes(run)), (run, b"")]
    removed, inserted = chance.choice([*edits, (len(whole), b"")])
    return whole[:at] + inserted + whole[at + removed :]


def bounded():
    """A loop ends by SIGXCPU, however busy the machine is."""
    resource.setrlimit(resource.RLIMIT_CPU, (10, 11))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def load(cr, name, content):
    """The error, or None if it was loaded."""
    out = cr.folder / "out.parquet"
    done = cr.attempt("protect", cr.write(name, content).name, "--out", out, "--no-scan", preexec_fn=bounded)
    assert done.returncode in [0, 1], done.stderr
    assert "internal error" not in done.stderr
    assert "panicked" not in done.stderr
    assert "900-11-0" not in done.stderr
    assert out.exists() == (done.returncode == 0)
    out.unlink(missing_ok=True)
    return done.stderr if done.returncode else None


@pytest.mark.parametrize("name", INPUTS)
def test_random_damage_to_an_input(cr, name):
    assert load(cr, name, INPUTS[name]) is None
    errors = [load(cr, name, damaged(INPUTS[name], random.Random(f"{name} {seed}"))) for seed in range(10)]
    assert any(errors)
    assert [error for error in errors if error and name not in error] == []


@pytest.mark.parametrize("extension", ["parquet", "avro", "orc", "csv", "jsonl"])
@pytest.mark.parametrize("encryption", [[], ["--no-encrypt"]], ids=["encrypted", "plain"])
def test_any_damage_to_a_protected_file_is_an_error_or_changes_no_row(cr, extension, encryption):
    safe = cr.folder / f"safe.{extension}"
    cr("protect", cr.write("people.csv", CSV), "--out", safe, *encryption)
    whole, rows = safe.read_bytes(), cr("unprotect", safe, "--out", "-").stdout
    for seed in range(4):
        safe.write_bytes(damaged(whole, random.Random(f"{extension} {encryption} {seed}")))
        done = cr.attempt("unprotect", safe, "--out", "-", preexec_fn=bounded)
        assert (done.returncode, done.stdout) == (0, rows) or (done.returncode == 1 and safe.name in done.stderr)


def long(number):
    return written(lambda file: fastavro.schemaless_writer(file, "long", number))


def avro_block(kind, count, data):
    header = written(lambda file: fastavro.writer(file, avro_schema({"a": kind}), [], sync_marker=SYNC))
    return header + long(count) + long(len(data)) + data + SYNC


NULLS, LONGS = ({"type": "array", "items": kind} for kind in ["null", "long"])
AVRO_LIES = {
    "more rows than data": ("long", 4, b"\2\4\6"),
    "fewer rows than data": ("long", 2, b"\2\4\6"),
    "no rows but data": ("long", 0, b"\2\4\6"),
    "rows but no data": ("long", 3, b""),
    "endless rows": ("long", 2**62, b"\2\4\6"),
    "endless rows of no bytes": ("null", 2**62, b""),
    "negative rows": ("long", -3, b"\2\4\6"),
    "endless list": (LONGS, 1, long(2**62) + b"\2\0"),
    "endless list of no bytes": (NULLS, 1, long(2**62) + b"\0"),
    "list of the least length": (LONGS, 1, long(-(2**63)) + b"\2\2\0"),
    "endless text": ("string", 1, long(2**40) + b"abc"),
    "negative text": ("string", 1, long(-5) + b"abc"),
    "missing symbol": (AVRO_TYPES["kind"], 1, b"\x08"),
    "endless fixed": ({"type": "fixed", "name": "wide", "size": 2**31 - 1}, 1, b"abc"),
}


@pytest.mark.parametrize("lie", AVRO_LIES)
def test_an_avro_block_that_lies_is_an_error(cr, lie):
    assert "lie.avro" in (load(cr, "lie.avro", avro_block(*AVRO_LIES[lie])) or "it was loaded")


def test_an_avro_block_that_tells_the_truth_is_loaded(cr):
    assert load(cr, "true.avro", avro_block("long", 3, b"\2\4\6")) is None
