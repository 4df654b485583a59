"""Runs the commands of docs/tutorial.md in one shell, and checks what they print and what they leave behind."""

import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import tempfile
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import pytest
from conftest import Cloakroom, need_program
from manual import DOCS, blocks

MOVED, RENAMED, ERASED = "999-82-1132", "999-15-5424", "999-82-1964"
TABLES = ["patients", "conditions", "allergies"]

# The page's ports may be taken, so the gateway gets free ones.
SERVE = """
cloakroom serve --http 127.0.0.1:0 --postgres 127.0.0.1:0 --flight 127.0.0.1:0 2> serve.log &
until grep -qsx ready serve.log; do kill -0 $!; sleep 0.1; done
url=$(sed -n 's/^http: listening on //p' serve.log)
"""


def steps():
    """Each block of commands, with what the page says that it prints."""
    found = []
    for language, text in blocks((DOCS / "tutorial.md").read_text(), "sh", "text"):
        if language == "sh":
            found.append((text, ""))
        else:
            found[-1] = (found[-1][0], text)
    return found


def script():
    parts = ["set -eo pipefail"]
    for commands, shown in steps():
        commands = commands.replace("cloakroom serve &", SERVE).replace("http://127.0.0.1:8700", "$url")
        parts += [f"if {commands}then exit 1; fi" if shown.startswith("error:") else commands, r"printf '\f'"]
    return "\n".join(parts)


@pytest.fixture(scope="module")
def month(tmp_path_factory, corpus):
    """The command on the home that the tutorial ends in. `printed` has each block's output; `ended` is when."""
    cr = Cloakroom(tmp_path_factory.mktemp("tutorial"))
    (cr.folder / "synthea").symlink_to(corpus / "csv" / "synthea")
    (cr.folder / "bin").mkdir()
    (cr.folder / "bin" / "cloakroom").symlink_to(Path(cr.binary).resolve())
    environment = cr.environment | {"PATH": f"{cr.folder / 'bin'}:{os.environ['PATH']}"}
    with tempfile.TemporaryFile("w+") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        command = [need_program("bash"), "-c", script()]
        shell = subprocess.Popen(command, cwd=cr.folder, env=environment, start_new_session=True, **streams)
        try:
            shell.wait(300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        log.seek(0)
        *cr.printed, unfinished = log.read().split("\f")
    assert shell.returncode == 0, f"{steps()[len(cr.printed)][0]}\n{unfinished}"
    cr.home, cr.root_key = cr.folder / "new-home", cr.folder / "keys" / "root.key"
    cr.ended = datetime.now(UTC).isoformat()
    return cr


@pytest.fixture
def clear(corpus):
    """The published files in DuckDB, as text."""
    with duckdb.connect() as database:
        for table in TABLES:
            database.read_csv(str(corpus / "csv" / "synthea" / f"{table}.csv"), all_varchar=True).create(table)
        yield database


def printed_by(month, words):
    [printed] = [printed for (commands, _), printed in zip(steps(), month.printed, strict=True) if words in commands]
    return printed


def grid(printed):
    return [tuple(map(str.strip, line.split("|")[1:-1])) for line in printed.splitlines() if line.startswith("|")][1:]


def answer(clear, sql):
    return [tuple(map(str, row)) for row in clear.sql(sql).fetchall()]


def test_each_command_prints_what_the_page_shows(month):
    for (commands, shown), printed in zip(steps(), month.printed, strict=True):
        pattern = ".*".join(map(re.escape, re.split(" *… *", shown)))
        assert re.search(f"^{pattern}\\Z", printed, re.MULTILINE), f"{commands}\n{printed}"


def test_the_operator_joins_on_tokens(month, clear):
    rows = grid(printed_by(month, "AS conditions"))
    counts = answer(clear, "SELECT count(*) FROM conditions GROUP BY patient ORDER BY 1 DESC LIMIT 2")
    assert [row[3:] for row in rows] == counts
    assert not {row[0] for row in rows} & {key for (key,) in answer(clear, "SELECT id FROM patients")}


def test_the_researcher_gets_the_answer_of_the_clear_files(month, clear):
    assert grid(printed_by(month, "AS born_from")) == answer(
        clear,
        """SELECT year(birthdate::DATE) // 20 * 20, count(*) FROM patients
           WHERE id IN (SELECT patient FROM conditions WHERE description = 'Prediabetes') GROUP BY 1 ORDER BY 1""",
    )
    assert "INCOME" not in month.query("SELECT * FROM patients", "rita").column_names


def test_the_desk_sees_its_county_and_no_other_table(month, clear):
    essex = answer(clear, "SELECT last, '***-**-' || right(ssn, 4) FROM patients WHERE county = 'Essex County'")
    assert sorted(month.rows("SELECT last, ssn FROM patients", "sam")) == sorted(essex)
    assert "no table" in month.fails("sql", "--as", "sam", "SELECT * FROM conditions")


def test_the_audit_log_moved_and_names_only_who_was_shown(month):
    def readers(ssn):
        found = month("audit", "--value", "ssn", "--until", month.ended, "--output", "json", stdin=ssn).stdout
        return [record["user"] for record in json.loads(found)]

    assert (readers(MOVED), readers(ERASED)) == (["sam"], [])


def test_the_vendor_has_pseudonyms_that_map_back(month, clear):
    _, *rows = csv.reader((month.folder / "acme.csv").read_text().splitlines())
    ids = month("detokenize", "patient@acme", stdin="\n".join(row[0] for row in rows)).stdout.decode().split()
    expected = answer(clear, "SELECT patient, gender, description FROM allergies JOIN patients ON id = patient")
    assert Counter((key, *row[1:]) for key, row in zip(ids, rows, strict=True)) == Counter(expected)
    assert not {row[0] for row in rows} & {*ids, *(token for (token,) in month.rows("SELECT id FROM patients"))}


def test_the_new_home_holds_the_files_with_the_months_changes(month, clear):
    clear.execute(f"""
        UPDATE patients SET address = '12 Elm Street', city = 'Montclair', zip = '07042' WHERE ssn = '{MOVED}';
        UPDATE patients SET first = 'Vera594' WHERE ssn = '{RENAMED}';
        ALTER TABLE patients ADD COLUMN phone TEXT;
        UPDATE patients SET phone = '973-555-0142' WHERE ssn = '{MOVED}';
        UPDATE patients SET phone = '973-555-0177' WHERE ssn = '{RENAMED}';
        DELETE FROM conditions USING patients WHERE patient = id AND ssn = '{ERASED}';
        DELETE FROM allergies USING patients WHERE patient = id AND ssn = '{ERASED}';
        DELETE FROM patients WHERE ssn = '{ERASED}';
    """)
    for table in TABLES:
        rows = [tuple(map(str, row.values())) for row in month.revealed(table).to_pylist()]
        assert Counter(rows) == Counter(answer(clear, f"FROM {table}")), table


def test_no_home_or_backup_holds_a_clear_value(month, clear):
    places = [month.folder / name for name in ["home", "moving", "new-home"]]
    stored = b"".join(path.read_bytes() for place in places for path in place.rglob("*") if path.is_file())
    values = [value for row in answer(clear, "SELECT id, ssn, address FROM patients") for value in row]
    assert [value for value in [*values, "12 Elm Street", "973-555-0142"] if value.encode() in stored] == []
