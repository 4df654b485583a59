"""The policy cases of tests/gateway/cases give identical results through every front end."""

import contextlib
import functools
import re

import pytest
from clients import CLIENTS, FAILS_LATE, PASSWORD, SSNS, Refused, api_key, as_rows, from_arrow, new_user
from conftest import ROOT

CASES = ROOT / "tests" / "gateway" / "cases"


def records(name):
    """Each record's verb, subject, detail and lines. tests/gateway/cases.rs describes the format."""
    for record in "\n".join((CASES / file).read_text() for file in ["setup.slt", name]).split("\n\n"):
        if lines := [line for line in record.splitlines() if line and not line.startswith("#")]:
            yield *[*lines[0].split(" ", 2), ""][:3], lines[1:]


def spell(value):
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).lower()
        case list():
            return f"[{', '.join(map(spell, value))}]"
        case dict():
            return "{" + ", ".join(f"{name}: {spell(member)}" for name, member in value.items()) + "}"
    return str(value)


def through_command(cr, options, sql):
    done = cr.attempt("sql", "--output", "arrow", *options, sql)
    if done.returncode:
        assert done.returncode == 1, done.stderr
        raise Refused(done.stderr)
    return as_rows(from_arrow(done.stdout)) if done.stdout else []


def outcome(run, sql):
    """The lines of the rows, or the error's message."""
    try:
        lines = [" | ".join(map(spell, row)) for row in run(sql)]
    except Refused as error:
        return str(error)
    return lines if "ORDER BY" in sql else sorted(lines)


def holds(got, sql, check, text, expected):
    if check == "error":
        return isinstance(got, str) and text in got
    if check == "hides":
        return text not in (got if isinstance(got, str) else "\n".join(got))
    return isinstance(got, list) and (expected is None or got == (expected if "ORDER BY" in sql else sorted(expected)))


def agrees(got, reference, sql):
    """Clients wrap a message in words of their own. The engine's suggestions vary, and so do a plan's times."""
    if isinstance(reference, str):
        return isinstance(got, str) and reference.partition("\nDid you mean")[0] in got
    return isinstance(got, list) and (got == reference or sql.startswith("EXPLAIN ANALYZE"))


@pytest.mark.parametrize("name", sorted({path.name for path in CASES.iterdir()} - {"setup.slt"}))
def test_the_policy_cases_give_identical_results_through_every_front_end(cr, serve, name):
    cr("init")
    gateway, opened, failures, compared = serve(), contextlib.ExitStack(), [], 0

    @functools.cache
    def front_ends(user):
        if user == "operator":
            return {"local": functools.partial(through_command, cr, [])}
        cr("sql", f"ALTER USER {user} PASSWORD '{PASSWORD}'")
        remote = cr.remote(gateway.url, user=user, password=PASSWORD)
        return {protocol: opened.enter_context(client(gateway, user)).rows for protocol, client in CLIENTS.items()} | {
            "local": functools.partial(through_command, cr, ["--as", user]),
            "remote": functools.partial(through_command, remote, []),
        }

    with opened:
        for verb, subject, detail, lines in records(name):
            if verb == "load":
                rules = [f"--column={rule}" for rule in detail.split(", ") if rule]
                source = cr.write(subject, "\n".join(lines))
                cr("protect", source, "--table", source.stem, "--no-scan", *rules)
                continue
            check, _, text = detail.partition(" ")
            script, separator, rows = "\n".join(lines).partition("\n----")
            expected = rows.splitlines()[1:] if separator else None
            for user in subject.split(","):
                for sql in lines if check else [script]:
                    results = {way: outcome(run, sql) for way, run in front_ends(user).items()}
                    reference = results.get("http", results["local"])
                    compared += len(results) > 1
                    failures += [
                        f"{user} through {way}: {sql}\ngave {got!r}\nand HTTP {reference!r}"
                        for way, got in results.items()
                        if not (holds(got, sql, check, text, expected) and agrees(got, reference, sql))
                    ]
            if "DROP USER" in script:
                front_ends.cache_clear()
    assert not failures, "\n\n".join(failures)
    assert compared > 10


@pytest.mark.parametrize("output", ["table", "csv", "json"])
def test_the_command_prints_the_same_as_a_client(gateway, output):
    remote = gateway.cr.remote(gateway.url, user="otto", password=PASSWORD)
    script = "SELECT * FROM people; SELECT ';' AS semicolon -- ; no more"
    assert remote("sql", "-o", output, stdin=script).stdout == (
        gateway.cr("sql", "--as", "otto", "-o", output, script).stdout
    )
    assert "division by zero" in remote.fails("sql", "-o", output, FAILS_LATE)
    assert not remote.home.exists()
    assert not remote.root_key.exists()


def test_the_command_converts_lines_and_reads_the_log_with_an_api_key(gateway):
    user = new_user(gateway, "TOKENIZE, REVEAL ON ELEMENT name", "SELECT ON audit_log")
    remote = gateway.cr.remote(gateway.url, api_key=api_key(gateway, user)["Authorization"].split()[1])
    lines = "Zoë\n\n007\n".encode() * 30_000
    tokens = remote("tokenize", "name", stdin=lines).stdout
    assert tokens == gateway.cr("tokenize", "name", stdin=lines).stdout
    assert remote("detokenize", "name", stdin=tokens).stdout == lines
    assert "line 90001" in remote.fails("detokenize", "name", stdin=tokens + b"not a token\n")
    assert "TOKENIZE" in remote.fails("tokenize", "ssn", stdin=SSNS[0])
    found = remote("audit", "--user", user, "--action", "detokenize", "--last", 1, "--output", "arrow").stdout
    assert from_arrow(found)["elements"].to_pylist() == [["name"]]


@pytest.mark.parametrize(
    "arguments",
    [["sql", "--as", "otto", "SELECT 1"], ["protect", "a.csv", "--table", "a"], ["init"], ["keys", "file-key", "a"]],
)
def test_a_client_refuses_what_needs_the_root_key(gateway, arguments):
    remote = gateway.cr.remote(gateway.url, user="ana", password=PASSWORD)
    remote.write("a.csv", "ssn\n900-12-3456\n")
    assert "CLOAKROOM_URL" in remote.fails(*arguments)
    assert not remote.home.exists()


def test_a_client_needs_a_credential_and_sends_it_in_the_clear_only_to_loopback(gateway):
    assert "CLOAKROOM_API_KEY" in gateway.cr.remote(gateway.url).fails("sql", "SELECT 1")
    assert "hunter2" not in gateway.cr.remote(gateway.url, user="sam", password="hunter2").fails("sql", "SELECT 1")
    # This address is not loopback, yet a connection to it would reach only this test's own gateway.
    unsafe = gateway.cr.remote(f"http://0.0.0.0:{gateway.http_port}", user="ana", password=PASSWORD)
    assert re.search("https|TLS", unsafe.fails("sql", "SELECT 1"))
