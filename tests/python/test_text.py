"""CSV and JSON Lines as people save them: the same result as a clean file, or a message that names the cause."""

import datetime
import decimal
import json

import pyarrow as pa
import pytest

CLEAN = "name,zip,born,total,n\nZoë Fen,07001,1992-05-18,12.50,1\nLi Wick,90210,1950-12-01,3.25,\n"
ROWS = [
    {"name": "Zoë Fen", "zip": "07001", "born": datetime.date(1992, 5, 18), "total": decimal.Decimal("12.50"), "n": 1},
    {
        "name": "Li Wick",
        "zip": "90210",
        "born": datetime.date(1950, 12, 1),
        "total": decimal.Decimal("3.25"),
        "n": None,
    },
]


def dated(first, second):
    return CLEAN.replace("1992-05-18", first).replace("1950-12-01", second)


SAVED = {
    "clean": (CLEAN, []),
    "bom and crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
    "cr": (CLEAN.replace("\n", "\r"), []),
    "no last newline": (CLEAN[:-1], []),
    "tabs": (CLEAN.replace(",", "\t"), []),
    "semicolons and decimal commas": (CLEAN.replace(",", ";").replace(".", ","), []),
    "named delimiter": ("sep=|\n" + CLEAN.replace(",", "|"), []),
    "all quoted": ("".join(f'"{line.replace(",", chr(34) + "," + chr(34))}"\n' for line in CLEAN.splitlines()), []),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n\n,,,,\n"), []),
    "spaces after commas": (CLEAN.replace(",", ", "), []),
    "a comma after each row": (CLEAN.replace("\n", ",\n"), []),
    "title": ("Customers, by name\n\n" + CLEAN, []),
    "padded title": ("Customers,,,,\n" + CLEAN, []),
    "day first": (dated("18.05.1992", "1.12.1950"), []),
    "month first": (dated("5/18/1992", "12/1/1950"), []),
    "month names": (dated("18-May-1992", "01-Dec-1950"), []),
    "null text": (CLEAN.replace(",\n", ",NA\n"), ["--null", "NA"]),
    "windows-1252": (CLEAN.encode("cp1252"), ["--encoding", "windows-1252"]),
    "utf-16": (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
    "two header rows": ("Person,,,Money,\n" + CLEAN, ["--header-line", "2"]),
}

REFUSED = {
    "not utf-8": (CLEAN.encode("cp1252"), "line 2: the text is not UTF-8; give its encoding"),
    "utf-16": (CLEAN.encode("utf-16-le"), "--encoding"),
    "too many fields": (CLEAN + "Fen, Zoë,07001,1992-05-18,1.00,1\n", "line 4: the row has 6 fields"),
    "too few fields": (CLEAN + "Fen,1992-05-18,1.00,1\n", "line 4: the row has 4 fields"),
    "narrow header": ("name,city\nFen,Oslo,a,b\nWick,Bonn,c,d\n", "line 2: the row has 4 fields"),
    "unclosed quote": (CLEAN + '"Fen,07001\n' + CLEAN, "line 4: a quote is never closed"),
    "stray quotes": ('a,b,c\n1,"x,Fen\n2,y,Wick\n3,z",Fen\n', "--no-quotes"),
    "ambiguous dates": (dated("05/06/1992", "12/01/1950"), "day first or month first"),
    "ambiguous numbers": ("a;b\nFen;1.234\n", "group thousands"),
    "no header": (CLEAN.split("\n", 1)[1], "--no-header"),
    "no header, only words": ("John Fen,Oslo\nMary Wick,Bonn\n", "--no-header"),
    "two header rows": ("Person,,,Money,\n" + CLEAN, "--header-line"),
    "totals": (CLEAN + "Total,,,15.75,1\n", "line 4: the last row looks like totals"),
    "units": (CLEAN.replace("n\nZ", "n\n,,,(EUR),-\nZ"), "line 2: the row under the header looks like units"),
    "twin columns": ("a,b,a\nFen,2,3\n", "column 3 has the name of an earlier one"),
    "empty": ("", "no header"),
}


@pytest.mark.parametrize("case", SAVED)
def test_a_file_as_saved_equals_the_clean_one(cr, case):
    content, options = SAVED[case]
    cr("protect", cr.write("a.csv", content), "--table", "t", *options)
    assert cr.revealed("t").to_pylist() == ROWS


@pytest.mark.parametrize("case", REFUSED)
def test_a_doubtful_file_is_refused_with_its_cause_and_no_value(cr, case):
    content, cause = REFUSED[case]
    error = cr.fails("protect", cr.write("a.csv", content), "--table", "t")
    assert cause in error
    assert "Fen" not in error
    assert cr.rows("SHOW TABLES") == []


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1", "-9223372036854775808"], pa.int64()),
        (["1", "007"], pa.string_view()),
        (["1", "+1"], pa.string_view()),
        (["1", "-0"], pa.float64()),
        (["1", "9223372036854775809"], pa.string_view()),
        (["250.0", "250.00"], pa.string_view()),
        (["1.5", "2", "40.59685893466372"], pa.float64()),
        (["1.5", "2.0"], pa.float64()),
        (["0.1", "0.10000000000000000001"], pa.string_view()),
        (["12E3", "1"], pa.string_view()),
        (["1.10", "-2.25"], pa.decimal128(18, 2)),
        (["True", "False"], pa.bool_()),
        (["true", "FALSE"], pa.string_view()),
        (["2004-05-24T14:58:37Z", "2004-05-24T14:58:37.250Z"], pa.timestamp("us", "UTC")),
        (["2004-05-24T14:58:37+02:00"], pa.string_view()),
        (["2020-02-30"], pa.string_view()),
    ],
)
def test_a_type_is_inferred_only_where_the_text_comes_back(cr, cells, kind):
    text = "x\n" + "".join(f"{cell}\n" for cell in cells)
    cr("protect", cr.write("a.csv", text), "--out", "safe.parquet", "--no-scan")
    assert cr("unprotect", "safe.parquet", "--out", "-").stdout.decode() == text
    cr("attach", "t", "safe.parquet")
    assert cr.query("SELECT x FROM t").schema[0].type == kind


def test_numbers_that_stay_text_are_pointed_out(cr):
    source = cr.write("a.csv", "amount,code\n1.50,007\n(2.25),008\nn/a,009\n")
    [note] = [line for line in cr("protect", source, "--table", "t").stderr.splitlines() if "stays text" in line]
    assert "amount" in note


def test_declared_types_overrule(cr):
    types = ["born=date(%d/%m/%Y)", "zip=int", "total=text", "n=decimal(5,1)"]
    cr("protect", cr.write("a.csv", dated("05/06/1992", "12/01/1950")), "--table", "t", *[f"--type={t}" for t in types])
    assert cr.revealed("t").to_pylist()[0] == ROWS[0] | {
        "born": datetime.date(1992, 6, 5),
        "zip": 7001,
        "total": "12.50",
    }
    assert "line 3" in cr.fails("protect", "a.csv", "--table", "u", "--type=born=text", "--type=total=decimal(5,1)")


def test_an_append_does_not_take_thousands_for_a_fraction(cr):
    cr("protect", cr.write("a.csv", "a;b\nx;1,5\n"), "--table", "t")
    assert "line 2" in cr.fails("protect", cr.write("b.csv", "a;b\nx;1.200\n"), "--table", "t", "--append")
    cr("protect", cr.write("c.csv", "a;b\nx;1,25\n"), "--table", "t", "--append")
    assert cr.rows("SELECT sum(b) FROM t") == [(2.75,)]


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_a_late_row_that_breaks_the_guess_is_survived(cr, extension):
    rows = [{"n": n, "pad": "x" * 500} for n in range(9000)]
    rows[6000]["n"] = 1.5
    lines = ["n,pad", *(f"{row['n']},{row['pad']}" for row in rows)] if extension == "csv" else map(json.dumps, rows)
    cr("protect", cr.write(f"a.{extension}", "\n".join(lines)), "--table", "t", "--no-scan")
    assert cr.rows("SELECT count(*), sum(n) FROM t") == [(9000, sum(row["n"] for row in rows))]


def test_rejected_rows_are_set_aside_encrypted_and_the_rest_load(cr):
    bad = "Fen, Zoë,07001,1992-05-18,1.00,1"
    source = cr.write("a.csv", CLEAN.replace("\nLi", f"\n{bad}\nLi"))
    assert "1 malformed row" in cr("protect", source, "--table", "t", "--rejects", "rejects.csv").stderr
    assert cr.revealed("t").to_pylist() == ROWS
    assert b"07001" not in (cr.folder / "rejects.csv").read_bytes()
    rejected = json.loads(cr("unprotect", "rejects.csv", "--out", "-", "--format", "jsonl").stdout)
    assert (rejected["line"], rejected["row"]) == (3, bad)
    assert "same file" in cr.fails("protect", source, "--out", "x.csv", "--rejects", "./x.csv", "--overwrite")


def test_json_keeps_its_values_whatever_their_shape(cr):
    lines = [
        '\ufeff{"id": 1, "zip": "07001", "f": 1.10, "big": 12345678901234567890, "any": {"a": 1}, "by": {"a@b.org": 3}}',  # noqa: E501
        "",
        '{"f": 2, "id": 2, "any": "text", "list": [{"e": "\\u00e9\\n"}, null], "empty": {}}\r',
    ]
    cr("protect", cr.write("a.jsonl", "\n".join(lines)), "--table", "t")
    assert "a@b.org" not in str(cr.query("SELECT * FROM t").to_pylist())
    assert cr.revealed("t").to_pydict() == {
        "id": [1, 2],
        "zip": ["07001", None],
        "f": [1.1, 2.0],
        "big": ["12345678901234567890", None],
        "any": ['{"a": 1}', "text"],
        "by": ['{"a@b.org": 3}', None],
        "list": [None, [{"e": "é\n"}, None]],
        "empty": [None, "{}"],
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"a": 1}\n{"a": "Fen', "line 2: the line is not one whole JSON object"),
        ('[{"a": 1}]', "not JSON Lines"),
        ('{"a": 1, "a": "Fen"}', "the same key twice"),
        ('{"a": ' + "[" * 99 + "]" * 99 + "}", "nested over 32 deep"),
        ('{"Fen@example.org": 1}', "keys look like data"),
    ],
)
def test_bad_json_is_refused_with_its_cause(cr, content, cause):
    error = cr.fails("protect", cr.write("a.jsonl", content), "--table", "t")
    assert cause in error
    assert "Fen" not in error
