"""The reference pages say what the code does, and the completions complete."""

import os
import re
import subprocess

import manual
import psycopg
import pytest
from conftest import ROOT, need_program
from manual import DOCS, blocks

SQL_PAGE = (DOCS / "sql-reference.md").read_text()
STATEMENTS, _, CONNECTIONS = SQL_PAGE.partition("\n## Postgres connections\n")
PARSERS = [ROOT / "src/sql" / part / "parse.rs" for part in ["admin", "write"]]


def examples(page):
    return [statement for _, text in blocks(page, "sql") for statement in text.split(";\n") if statement]


def words(text):
    """In small letters, with a space on both sides of each."""
    return f" {' '.join(re.findall(r'[a-z_]+', text.lower()))} "


def lacking(phrases, page):
    """Those that are neither in the page's grammar nor in its examples."""
    written = words(" ".join(text for _, text in blocks(page, "text", "sql")))
    return sorted(phrase for phrase in phrases if words(phrase) not in written)


def without_example(openings):
    shown = [words(example) for example in examples(STATEMENTS)]
    return sorted(opening for opening in openings if not any(example.startswith(words(opening)) for example in shown))


@pytest.fixture(scope="module")
def helps():
    return manual.helps(os.environ["CLOAKROOM_BINARY"])


def test_every_sql_example_runs(cr):
    for example in examples(STATEMENTS):
        if " JOB 12" in example:
            assert "has no job 12" in cr.fails("sql", example)
        elif example.startswith("SET QUEUE"):
            assert "batch" in cr("sql", example).stderr
        else:
            done = cr.attempt("sql", example)
            assert done.returncode == 0, f"{example}\n{done.stderr}"
    assert cr.rows("SELECT id, region, income FROM people ORDER BY id", "ana") == [
        (1, "north", 52000),
        (2, "east", 48000),
        (4, "west", None),
    ]


def test_every_example_for_postgres_connections_runs(cr, serve):
    cr("sql", "CREATE USER ana PASSWORD 'correct horse'")
    login = {"host": "127.0.0.1", "port": serve().postgres_port, "user": "ana", "password": "correct horse"}
    assert examples(CONNECTIONS)
    with psycopg.connect(**login, autocommit=True) as connection:
        for example in examples(CONNECTIONS):
            connection.execute(example)


@pytest.mark.parametrize("parser", PARSERS, ids=lambda path: path.parent.name)
def test_every_statement_that_is_parsed_has_an_example(parser):
    [starts] = re.findall(r'let starts =\s*"([^"]+)"', parser.read_text())
    assert without_example(starts.split(",")) == []


def test_every_listing_and_kind_of_query_has_an_example():
    listings = re.findall(r'take\("([a-z ]+)"\) =>\s*\{?\s*Show::', PARSERS[0].read_text())
    source = (ROOT / "src/sql/text/statement.rs").read_text()
    [queries] = re.findall(r"is_any_of\(&first.token, &\[(.*?)\]", source, re.DOTALL)
    assert "tables" in listings
    assert without_example([f"show {listing}" for listing in listings] + re.findall(r"Keyword::(\w+)", queries)) == []


@pytest.mark.parametrize("parser", PARSERS, ids=lambda path: path.parent.name)
def test_every_clause_that_is_parsed_is_on_the_page(parser):
    phrases = set(re.findall(r'\.(?:take|expect|condition|other_tables)\("([a-z ]+)"\)', parser.read_text()))
    assert len(phrases) > 20
    assert lacking(phrases, STATEMENTS) == []


def test_every_privilege_and_mask_is_on_the_page():
    source = PARSERS[0].read_text()
    privileges, masks = re.findall(r'\("(\w+)", Privilege::', source), re.findall(r"Mask::(\w+)", source)
    [listed_masks] = re.findall(r"^mask: .*", STATEMENTS, re.MULTILINE)
    listed_privileges = " ".join(re.findall(r"^\| (`[^|]+)", STATEMENTS, re.MULTILINE))
    assert set(privileges) == set(words(listed_privileges).split())
    assert {"mask", "n", "days", "by", "column", *map(str.lower, masks)} == set(words(listed_masks).split())


def test_every_statement_about_a_postgres_connection_is_on_the_page():
    source = (ROOT / "src/server/postgres/commands.rs").read_text()
    verbs = " ".join(re.findall(r'\[("\w+"(?: \| "\w+")*)[,\]]', source.partition("pub fn recognize")[2]))
    assert "savepoint" in verbs
    assert lacking(words(verbs).split(), CONNECTIONS) == []


def test_the_command_reference_is_current(helps):
    assert ("keys", "rotate") in helps
    assert (DOCS / "cli.md").read_text() == manual.cli_page(helps), "run tests/python/manual.py on the new binary"


def test_the_architecture_names_every_module():
    page = (DOCS / "architecture.md").read_text()
    modules = {path.name for path in (ROOT / "src").iterdir()} - {"lib.rs", "main.rs"}
    assert {module for module in modules if f"(../src/{module})" not in page} == set()


def completions(cr, line):
    """What bash offers when Tab is pressed at the end of `line`."""
    script = """
        source <("$0" completions bash)
        function=$(complete -p cloakroom | sed 's/.* -F \\([^ ]*\\).*/\\1/')
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        "$function" cloakroom "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
        printf '%s\\n' "${COMPREPLY[@]}"
    """
    command = [need_program("bash"), "-c", script, cr.binary, *line.split(" ")]
    done = subprocess.run(command, cwd=cr.folder, env=cr.environment, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return set(done.stdout.split())


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("cloakroom pro", {"protect"}),
        ("cloakroom keys ro", {"rotate"}),
        ("cloakroom keys rotate --e", {"--element"}),
        ("cloakroom protect people.csv --no-", {"--no-encrypt", "--no-header", "--no-quotes", "--no-scan"}),
        ("cloakroom sql --output ", {"table", "csv", "json", "arrow"}),
        ("cloakroom export --out pe", {"people.csv"}),
    ],
)
def test_bash_completes(cr, line, offered):
    cr.write("people.csv", "")
    assert completions(cr, line) == offered
    assert not cr.home.exists()


def test_bash_offers_every_command_and_option(cr, helps):
    for command, text in helps.items():
        expected = {*manual.subcommands(text), *re.findall(r"^  (?:-\w,|   ) (--[\w-]+)", text, re.MULTILINE)}
        assert expected <= completions(cr, " ".join(["cloakroom", *command, ""])), command
