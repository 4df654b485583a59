"""Where root keys can be: one suite for every provider and mix of layers, moves between them, and Vault in trouble."""

import base64
import contextlib
import fcntl
import json
import os
import re
import ssl
import subprocess
import termios
import uuid

import pytest
import trustme
from clients import eventually
from homes import CSV, ROWS, RULES, add_people, contents, converted, elsewhere, in_catalog, key_states, people, said
from teams import PEOPLE, Warehouse
from vault import Proxy

pytest_plugins = ["vault"]

ROOT, TOKEN = "CLOAKROOM_ROOT_KEY", "CLOAKROOM_TOKEN_KEY"
PASSPHRASE = "lange Sätze 🔑 are best"
LAYERS = ["file", "passphrase", "token", "approle", "file+file", "file+token", "approle+passphrase"]


@pytest.fixture
def place(cr, request):
    """Gives a new place for a key, and gives `cr` what opens it."""

    def new(provider):
        if provider == "passphrase":
            cr.extra_environment["CLOAKROOM_PASSPHRASE"] = PASSPHRASE
        if provider in ["file", "passphrase"]:
            return cr.folder / "key" / uuid.uuid4().hex
        vault = request.getfixturevalue("vault")
        cr.extra_environment |= getattr(vault, provider)()
        return vault.new_key()

    return new


@contextlib.contextmanager
def given(cr, variables):
    before, cr.extra_environment = cr.extra_environment, cr.extra_environment | variables
    try:
        yield
    finally:
        cr.extra_environment = before


def catalog(cr):
    return [in_catalog(cr, f"SELECT * FROM {table}") for table in ["head", "records"]]


# Every provider


@pytest.fixture(params=LAYERS)
def layers(cr, place, request):
    """The provider of each variable, in a home that has `people`."""
    providers = dict(zip([ROOT, TOKEN], request.param.split("+"), strict=False))
    cr.extra_environment |= {variable: place(provider) for variable, provider in providers.items()}
    cr("init")
    add_people(cr)
    return providers


def test_rotating_the_root_rewrites_no_data_and_old_backups_still_open(cr, layers):
    cr("protect", "people.csv", "--out", "safe.avro", *RULES)
    cr("backup", "before")
    files, tokens = contents(cr.home / "tables"), cr.rows("SELECT * FROM people")
    cr("keys", "rotate", "--root")
    cr("sql", "CREATE ELEMENT later AS digits")
    assert (contents(cr.home / "tables"), cr.rows("SELECT * FROM people")) == (files, tokens)
    assert cr("unprotect", "safe.avro", "--out", "-").stdout.decode() == CSV
    restored = elsewhere(cr)
    restored("restore", cr.folder / "before")
    assert people(restored) == people(cr) == ROWS


def test_without_each_of_its_own_keys_a_home_opens_nothing_and_changes_nothing(cr, layers, place):
    before, files = catalog(cr), contents(cr.folder / "key")
    for variable, provider in layers.items():
        other = place(provider)
        with given(cr, {variable: other}):
            assert str(other).rpartition("/")[2] in cr.fails("tokenize", "ssn", stdin="900-11-1111")
            cr.fails("init")
    if TOKEN in layers:
        with given(cr, {TOKEN: None}):
            assert TOKEN in cr.fails("sql", "--as", "clear", "SELECT ssn FROM people")
        with given(cr, {ROOT: cr.extra_environment[TOKEN], TOKEN: cr.extra_environment[ROOT]}):
            cr.fails("sql", "SELECT 1")
    assert (catalog(cr), contents(cr.folder / "key")) == (before, files)


def test_a_changed_keyring_is_refused(cr, layers):
    [(keyring,)] = in_catalog(cr, "SELECT keyring FROM head")
    middle = len(keyring) // 2
    for changed in [keyring[:-1], keyring[:middle] + bytes([keyring[middle] ^ 1]) + keyring[middle + 1 :]]:
        in_catalog(cr, "UPDATE head SET keyring = ?", changed)
        assert "keyring" in cr.fails("sql", "SELECT * FROM people")


# Moves


def test_moves_between_providers_leave_the_data_byte_for_byte(cr, place):
    files, tokens = contents(add_people(cr).home / "tables"), cr.rows("SELECT * FROM people")
    moves = [(ROOT, "file"), (TOKEN, "file"), (ROOT, "token"), (TOKEN, "token"), (ROOT, "passphrase"), (TOKEN, None)]
    for variable, provider in moves:
        new = provider and place(provider)
        cr("keys", "rotate", "--root", "--to" if variable == ROOT else "--token-key-to", new or "none")
        if provider:
            cr.fails("tokenize", "ssn", stdin="900-11-1111")
        cr.extra_environment[variable] = new
        assert (contents(cr.home / "tables"), cr.rows("SELECT * FROM people")) == (files, tokens)
    assert people(cr) == ROWS
    cr("verify")


def test_a_move_to_a_place_that_does_not_work_changes_nothing(cr, vault):
    add_people(cr).extra_environment |= vault.token()
    notes = cr.write("notes.txt", "precious")
    notes.chmod(0o600)
    before = catalog(cr), contents(cr.root_key.parent)
    for target in [notes, notes / "below", f"{vault.url}/v1/transit/keys/missing", f"{vault.url}/v1/transit"]:
        for option in ["--to", "--token-key-to"]:
            cr.fails("keys", "rotate", "--root", option, target)
    assert (catalog(cr), contents(cr.root_key.parent), notes.read_text()) == (*before, "precious")


def test_a_move_to_a_key_that_can_seal_but_not_open_is_refused(cr, vault, proxy):
    add_people(cr).extra_environment |= vault.token()
    proxy.trouble = lambda path: 403 if "/decrypt/" in path else None
    cr.fails("keys", "rotate", "--root", "--to", vault.new_key(proxy))
    assert people(cr) == ROWS


def test_a_running_gateway_follows_a_rotation_and_stops_at_the_first_key_after_a_move(db, place):
    db.cr("keys", "rotate", "--root")
    db.cr("sql", "CREATE ELEMENT first AS digits")
    db("CREATE ELEMENT second AS digits")
    new = place("file")
    db.cr("keys", "rotate", "--root", "--to", new)
    db.cr.extra_environment[ROOT] = new
    assert db.people() == PEOPLE
    db.cr("sql", "CREATE ELEMENT third AS digits")
    assert not db.clear.may("SELECT * FROM people")
    assert db.cr.rows("SELECT * FROM people ORDER BY id", "clear") == PEOPLE


def test_a_gateway_with_the_old_key_never_undoes_a_move(db, place):
    new = place("file")
    db.cr("keys", "rotate", "--root", "--to", new)
    db.may("CREATE ELEMENT later AS digits")
    db.cr.fails("sql", "SELECT 1")
    db.cr.extra_environment[ROOT] = new
    assert db.cr.rows("SELECT * FROM people ORDER BY id", "clear") == PEOPLE


# Files


def test_a_copy_of_the_key_file_from_before_a_rotation_opens_nothing(cr):
    old = add_people(cr).root_key.read_bytes()
    cr("keys", "rotate", "--root")
    assert [path.stat().st_mode & 0o777 for path in cr.root_key.parent.iterdir()] == [0o600]
    cr.root_key.write_bytes(old)
    assert cr.root_key.name in cr.fails("sql", "SELECT 1")


def test_rotating_a_shared_or_linked_key_file_keeps_the_other_home(cr):
    second = elsewhere(add_people(cr))
    second("init", "--share-root-key")
    second.root_key = second.folder / "link"
    second.root_key.symlink_to(cr.root_key)
    tokens = converted(second, "tokenize", "ssn", "900-11-1111")
    for home in [cr, second, cr]:
        home("keys", "rotate", "--root")
    assert second.root_key.is_symlink()
    assert (people(cr), converted(second, "tokenize", "ssn", "900-11-1111")) == (ROWS, tokens)


def test_a_passphrase_is_needed_and_stays_after_a_rotation(cr):
    with given(cr, {"CLOAKROOM_PASSPHRASE": PASSPHRASE}):
        add_people(cr)("keys", "rotate", "--root")
    assert PASSPHRASE.encode() not in cr.root_key.read_bytes()
    assert "CLOAKROOM_PASSPHRASE" in cr.fails("sql", "SELECT 1", start_new_session=True)
    with given(cr, {"CLOAKROOM_PASSPHRASE": "mistyped"}):
        error = cr.fails("sql", "SELECT 1")
    assert "passphrase" in error
    assert "mistyped" not in error
    with given(cr, {"CLOAKROOM_PASSPHRASE_FILE": cr.write("secret", PASSPHRASE + "\n")}):
        assert people(cr) == ROWS
        cr.root_key.chmod(0o640)
        assert "chmod 600" in cr.fails("sql", "SELECT 1")


@pytest.mark.parametrize("content", [None, "", "\n"], ids=["missing", "empty", "blank"])
def test_a_useless_passphrase_file_never_makes_a_bare_key(cr, content):
    cr.extra_environment["CLOAKROOM_PASSPHRASE_FILE"] = "secret" if content is None else cr.write("secret", content)
    assert re.search("secret|passphrase", cr.fails("init").lower())
    assert not cr.root_key.exists()


def test_a_terminal_asks_for_the_passphrase_without_showing_it(cr):
    with given(cr, {"CLOAKROOM_PASSPHRASE": PASSPHRASE}):
        [token] = converted(cr, "tokenize", "ssn", "900-11-1111")
    keyboard, terminal = os.openpty()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal, "start_new_session": True}
    with subprocess.Popen(
        [cr.binary, "detokenize", "ssn"],
        env=cr.environment,
        preexec_fn=lambda: fcntl.ioctl(2, termios.TIOCSCTTY, 0),
        **options,
    ) as command:
        try:
            eventually(lambda: not termios.tcgetattr(terminal)[3] & termios.ECHO)
            os.write(keyboard, f"{PASSPHRASE}\n".encode())
            assert command.communicate(token.encode(), timeout=60)[0] == b"900-11-1111\n"
        finally:
            command.kill()
    shown = os.read(keyboard, 4096).decode()
    os.close(keyboard), os.close(terminal)
    assert "passphrase" in shown.lower()
    assert PASSPHRASE not in shown


# Vault


@pytest.fixture
def proxied(cr, vault, proxy):
    """`cr` with its root key in Vault, behind `proxy`. It has no home yet."""
    cr.extra_environment |= vault.token() | {ROOT: vault.new_key(proxy)}
    return cr


def test_only_init_starts_a_home_under_vault(proxied):
    assert "init" in proxied.fails("protect", proxied.write("people.csv", CSV), "--table", "people")
    proxied("init")
    assert people(add_people(proxied)) == ROWS


def test_vault_sees_only_a_random_key_and_gets_the_namespace(proxied, proxy):
    proxied.extra_environment["VAULT_NAMESPACE"] = "team/a"
    proxied("init")
    secrets = [base64.b64decode(json.loads(body)["plaintext"]) for path, _, body in proxy.calls if "/encrypt/" in path]
    assert secrets
    assert all(re.fullmatch(rb".{8}cloakroom keyring/[\w/]+.{32}", secret, re.DOTALL) for secret in secrets)
    assert {headers["X-Vault-Namespace"] for _, headers, _ in proxy.calls} == {"team/a"}


def test_after_a_rotation_vault_can_retire_the_old_version(proxied, vault):
    proxied("init")
    add_people(proxied)("keys", "rotate", "--root")
    key = proxied.extra_environment[ROOT].partition("/v1/")[2]
    assert vault.read(key)["latest_version"] == 2
    vault(f"{key}/config", min_decryption_version=2)
    assert people(proxied) == ROWS


def test_a_wrong_login_or_key_is_a_clear_error_that_shows_no_secret(proxied, vault):
    cases = [
        ({"VAULT_TOKEN": None}, "VAULT_TOKEN"),
        ({"VAULT_TOKEN": "hvs.mistyped"}, "denied"),
        ({"VAULT_TOKEN": "hvs.mistyped\nagain"}, "root key"),
        ({"VAULT_TOKEN": None, "VAULT_ROLE_ID": "alone"}, "VAULT_SECRET_ID"),
        ({"VAULT_TOKEN": None, **vault.approle(), "VAULT_SECRET_ID": "mistyped"}, "invalid"),
        ({ROOT: f"{vault.url}/v1/transit/keys/missing"}, "missing"),
        ({ROOT: f"{vault.url}/ui/vault"}, "transit/keys"),
    ]
    for variables, cause in cases:
        with given(proxied, variables):
            error = proxied.fails("init")
        assert cause in error
        assert "mistyped" not in error
    with given(proxied, {"VAULT_TOKEN": None} | vault.approle("machines")):
        proxied("init")
    assert people(add_people(proxied)) == ROWS


def test_plain_http_is_only_for_loopback(proxied, proxy):
    """0.0.0.0 is no loopback address, but it would reach our own proxy."""
    proxied.extra_environment[ROOT] = proxied.extra_environment[ROOT].replace("127.0.0.1", "0.0.0.0")
    assert "https" in proxied.fails("init")
    assert proxy.calls == []


def test_tls_needs_a_certificate_that_is_trusted(cr, vault):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with Proxy(vault, tls) as proxy:
        cr.extra_environment |= vault.token() | {ROOT: vault.new_key(proxy)}
        assert "certificate" in cr.fails("init")
        assert proxy.calls == []
        cr.extra_environment["VAULT_CACERT"] = cr.write("ca.pem", authority.cert_pem.bytes())
        cr("init")
        assert people(add_people(cr)) == ROWS


@pytest.mark.parametrize(("trouble", "tries"), [("drop", 3), (429, 3), (500, 3), (400, 1), ("garble", 1)])
def test_a_failing_call_is_tried_a_bounded_number_of_times(proxied, proxy, trouble, tries):
    proxied("init")
    proxy.calls.clear()
    proxy.trouble = lambda path: trouble if "/decrypt/" in path else None
    error = proxied.fails("sql", "SELECT 1")
    assert proxy.count("/decrypt/") == tries
    assert proxy.url in error
    assert proxied.extra_environment["VAULT_TOKEN"] not in error


def test_a_vault_that_stalls_and_fails_once_is_asked_again(proxied, proxy):
    proxied("init")
    troubles = [503, "stall"]
    proxy.trouble = lambda path: troubles.pop() if "/decrypt/" in path and troubles else None
    assert proxied.rows("SELECT 1") == [(1,)]
    assert troubles == []


def test_a_vault_that_never_answers_is_an_error_and_no_home_is_half_made(proxied, proxy):
    proxy.trouble = lambda _: "stall"
    assert proxy.url in proxied.fails("init")
    assert len(proxy.calls) <= 6
    proxy.trouble = lambda _: None
    proxied("init")
    assert people(add_people(proxied)) == ROWS


@pytest.mark.parametrize("trouble", ["sealed", "down"])
def test_without_vault_a_gateway_serves_on_and_nothing_is_half_written(proxied, vault, proxy, trouble):
    with Warehouse(proxied) as db:
        db.add_people()
        with vault.sealed() if trouble == "sealed" else contextlib.nullcontext():
            proxy.trouble = lambda _: "drop" if trouble == "down" else None
            db("UPDATE people SET y = y")
            eventually(lambda: len(db.files("*.parquet")) <= 2)
            before = db.files(), db("SHOW KEYS")
            for command in [["keys", "rotate", "--root"], ["backup", "copy"], ["sql", "DELETE FROM people"]]:
                assert ("sealed" if trouble == "sealed" else proxy.url) in proxied.fails(*command)
            assert db.post("CREATE ELEMENT later AS digits").status_code == 503
            assert (db.files(), db("SHOW KEYS"), db.people()) == (*before, PEOPLE)
            assert not (proxied.folder / "copy").exists()
        proxy.trouble = lambda _: None
        db("CREATE ELEMENT later AS digits")
    proxied("verify")


@pytest.mark.parametrize("rotation", ["--root", "--files", "--element=ssn"])
def test_vault_failing_in_the_middle_of_a_rotation_loses_nothing(proxied, proxy, rotation):
    proxied("init")
    files = contents(add_people(proxied).home / "tables")
    proxy.trouble = lambda path: 403 if "/encrypt/" in path else None
    assert proxy.url in proxied.fails("keys", "rotate", rotation)
    proxy.trouble = lambda _: None
    assert (contents(proxied.home / "tables"), people(proxied)) == (files, ROWS)
    assert key_states(proxied, "files") == key_states(proxied, "element/ssn") == {1: "current"}
    assert "not ended" not in said(proxied("verify"))


def test_a_gateway_renews_its_token(proxied, vault, proxy):
    proxied("init")
    proxied.extra_environment |= vault.token(ttl="4s")
    with Warehouse(proxied) as db:
        eventually(lambda: proxy.count("renew-self") >= 3)
        db("CREATE ELEMENT later AS digits")


def test_approle_logs_in_again_once_its_token_has_lapsed(proxied, vault, proxy):
    proxied.extra_environment |= {"VAULT_TOKEN": None} | vault.approle()
    with Warehouse(proxied) as db:
        for token in {headers["X-Vault-Token"] for _, headers, _ in proxy.calls} - {None}:
            vault("auth/token/revoke", token=token)
        logins = proxy.count("/login")
        db("CREATE ELEMENT later AS digits")
        assert proxy.count("/login") == logins + 1
