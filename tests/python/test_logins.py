"""Who gets in, over what, and for how long."""

import functools
import json
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import adbc_driver_flightsql.dbapi as flightsql
import httpx
import psycopg
import pyarrow as pa
import pytest
import trustme
from clients import (
    PASSWORD,
    SSNS,
    Http,
    Refused,
    api_key,
    bearer,
    flight,
    new_user,
    ok,
    post,
    post_arrow,
    postgres,
    problem,
    raw,
)
from conftest import need_program

WHO = {"sql": "SELECT current_user AS who"}


def who(gateway, credential):
    return ok(post(gateway, credential, "/v1/sql", WHO))["rows"][0]["who"]


def token(gateway, credential):
    return bearer(ok(post(gateway, credential, "/v1/login"))["token"])


def refusal(attempt, *arguments):
    with pytest.raises(Refused) as raised:
        attempt(*arguments)
    return str(raised.value)


def test_a_wrong_password_an_unknown_user_and_a_disabled_user_get_one_answer(gateway, connect):
    known, disabled = new_user(gateway), new_user(gateway)
    gateway.cr("sql", f"ALTER USER {disabled} DISABLE; CREATE USER {known}_bare")
    attempts = {known: "wrong", f"{known}_not": PASSWORD, disabled: PASSWORD, f"{known}_bare": "x", "operator": "x"}
    answers = {refusal(connect, gateway, name, password).replace(name, "?") for name, password in attempts.items()}
    assert len(answers) == 1
    gateway.cr("sql", f"ALTER USER {disabled} ENABLE")
    assert connect(gateway, disabled.upper()).rows("SELECT current_user") == [(disabled,)]


def test_scram_gives_an_unknown_user_a_steady_salt_like_anyones(gateway):
    def challenge(user):
        def exchange(kind, body):
            connection.sendall(kind + (len(body) + 4).to_bytes(4) + body)
            return replies.read(int.from_bytes(replies.read(5)[1:]) - 4)[4:]

        with raw(gateway.postgres_port) as connection, connection.makefile("rb") as replies:
            assert b"SCRAM-SHA-256\0" in exchange(b"", b"\0\3\0\0user\0" + user.encode() + b"\0\0")
            first = b"n,,n=,r=0123456789abcdef"
            return exchange(b"p", b"SCRAM-SHA-256\0" + len(first).to_bytes(4) + first).split(b",")[1:]

    user = new_user(gateway)
    known, unknown, other = map(challenge, [user, "ghost", "phantom"])
    assert (challenge(user.upper()), challenge("GHOST")) == (known, unknown)
    assert (len(unknown[0]), unknown[1]) == (len(known[0]), known[1])
    assert other[0] != unknown[0]


def test_a_password_may_hold_any_character_and_is_not_stored(gateway, connect):
    user, password = new_user(gateway), 'Zoë: "测试"\u00a0ﬁ %41'
    gateway.cr("sql", stdin=f"ALTER USER {user} PASSWORD '{password}'")
    assert connect(gateway, user, password).rows("SELECT 1") == [(1,)]
    assert password.encode() not in gateway.cr.stored_bytes() + gateway.log.encode()


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer x", "Basic", "Basic !", "Basic YW5h", "Basic /w==", "Other x"]
)
def test_a_malformed_credential_is_a_401(gateway, header):
    answer = post(gateway, {"Authorization": header}, "/v1/sql", WHO)
    problem(answer, 401)
    assert "WWW-Authenticate" in answer.headers


def test_a_token_works_at_every_gateway_and_cannot_be_renewed_or_altered(gateway, serve):
    login = ok(post(gateway, "ana", "/v1/login"))
    text = login["token"]
    assert (login["expires_in"], who(serve(on=gateway.cr), bearer(text))) == (3600, "ana")
    assert post(gateway, bearer(text), "/v1/login").status_code in [401, 403]
    for at in range(0, len(text) - 1, 7):
        problem(post(gateway, bearer(text[:at] + "AB"[text[at] == "A"] + text[at + 1 :]), "/v1/sql", WHO), 401)


def test_tokens_tickets_and_loads_expire(stocked, serve):
    stocked("sql", "GRANT INSERT ON crowd TO loader")
    gateway = serve("--token-lifetime", "3s")
    [ticket] = ok(post(gateway, "ana", "/v1/plan", WHO))["tickets"]
    load = ok(post(gateway, "loader", "/v1/loads", {"table": "crowd", "mode": "append"}))["load"]
    calls = [
        (None, "/v1/read", {"ticket": ticket}),
        ({"Cloakroom-Load": load}, "/v1/loads/commit", {"parts": []}),
        (token(gateway, "ana"), "/v1/sql", WHO),
    ]
    time.sleep(4)
    assert all("expired" in problem(post(gateway, *call), 401) for call in calls)
    assert "24h" in stocked.attempt("serve", "--http", "127.0.0.1:0", "--token-lifetime", "25h").stderr


def test_an_api_key_is_shown_once_and_works_until_it_is_dropped(gateway):
    cr, user = gateway.cr, new_user(gateway)
    [made] = cr.query(f"CREATE API KEY nightly FOR {user} UNTIL '2999-01-01'").to_pylist()
    secret = made.pop("key")
    assert made == {"name": "nightly", "user": user}
    listing = cr("sql", "SHOW API KEYS").stdout
    assert b"nightly" in listing
    assert secret[-20:].encode() not in listing + cr.stored_bytes() + cr("audit").stdout
    credentials = [bearer(secret), token(gateway, bearer(secret))]
    assert [who(gateway, credential) for credential in credentials] == [user] * 2
    problem(post(gateway, bearer(secret[:-9] + "A" * 9), "/v1/sql", WHO), 401)

    cr("sql", f"DROP API KEY nightly; CREATE API KEY nightly FOR {user}")
    expired = bearer(cr.rows(f"CREATE API KEY old FOR {user} UNTIL '2001-01-01'")[0][2])
    for credential in [*credentials, expired]:
        problem(post(gateway, credential, "/v1/sql", WHO), 401)


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE API KEY mine FOR ana",
        "DROP API KEY nightly",
        "ALTER USER otto DISABLE",
        "ALTER USER otto PASSWORD 'mine'",
        "ALTER USER ana PASSWORD 'mine' SET region = 'north'",
        "ALTER USER ana QUOTA LOOKUP UNLIMITED",
    ],
)
def test_only_administrators_manage_logins(gateway, sql):
    problem(post(gateway, "ana", "/v1/sql", {"sql": sql}), 403)


def test_a_user_changes_their_password_only_after_logging_in_with_it(gateway):
    user = new_user(gateway)
    change, key = {"sql": f"ALTER USER {user} PASSWORD 'new'"}, api_key(gateway, user)
    for credential in [key, token(gateway, key)]:
        problem(post(gateway, credential, "/v1/sql", change), 403)
    ok(post(gateway, user, "/v1/sql", change))
    problem(post(gateway, user, "/v1/sql", WHO), 401)
    assert who(gateway, (user, "new")) == user


def test_a_password_that_is_set_again_still_logs_in(gateway, connect):
    user = new_user(gateway)
    for _ in range(2):
        assert connect(gateway, user).rows("SELECT 1") == [(1,)]
        gateway.cr("sql", f"ALTER USER {user} PASSWORD '{PASSWORD}'")


REVOCATIONS = {
    "grant": "REVOKE SELECT ON people FROM {user}",
    "denial": "DENY SELECT ON people (ssn) TO {user}",
    "disabled": "ALTER USER {user} DISABLE",
    "password": "ALTER USER {user} PASSWORD 'another'",
    "namesake": "DROP USER {user}; CREATE USER {user} PASSWORD 'another'; GRANT SELECT, REVEAL ON people TO {user}",
}


@pytest.mark.parametrize("revocation", REVOCATIONS)
def test_a_revocation_reaches_open_connections_and_prepared_statements(gateway, connect, revocation):
    user, sql = new_user(gateway, "SELECT, REVEAL ON people"), "SELECT ssn FROM people WHERE id = $1"
    client = connect(gateway, user)
    assert client.rows(sql, 1) == [(SSNS[0],)]
    gateway.cr("sql", REVOCATIONS[revocation].format(user=user))
    assert refusal(client.rows, sql, 1)


def test_a_prepared_statement_follows_a_narrower_grant(gateway, connect):
    user, sql = new_user(gateway, "SELECT, REVEAL ON people"), "SELECT ssn FROM people WHERE id < $1"
    client = connect(gateway, user)
    assert client.rows(sql, 3) == [(SSNS[0],), (SSNS[1],)]
    gateway.cr("sql", f"REVOKE SELECT, REVEAL ON people FROM {user}; GRANT SELECT ON people TO {user} WHERE id > 1")
    assert client.rows(sql, 3) == gateway.cr.rows("SELECT ssn FROM people WHERE id = 2")


@pytest.mark.parametrize("revocation", [*REVOCATIONS.values(), "REVOKE REVEAL ON people FROM {user}"])
def test_a_revocation_reaches_tickets(gateway, revocation):
    user = new_user(gateway, "SELECT, REVEAL ON people")
    [ticket] = ok(post(gateway, user, "/v1/plan", {"sql": "SELECT ssn FROM people"}))["tickets"]
    assert ok(post(gateway, None, "/v1/read", {"ticket": ticket}))["rows"] == [{"ssn": ssn} for ssn in SSNS]
    gateway.cr("sql", revocation.format(user=user))
    assert post(gateway, None, "/v1/read", {"ticket": ticket}).status_code in [401, 403, 409]


@pytest.mark.parametrize(("path", "privilege"), [("/v1/tokenize", "TOKENIZE"), ("/v1/detokenize", "REVEAL")])
def test_a_revocation_reaches_the_next_call_under_every_credential(gateway, path, privilege):
    user, body = new_user(gateway, f"{privilege} ON ELEMENT ssn"), {"element": "ssn", "values": SSNS}
    credentials = [user, token(gateway, user), api_key(gateway, user)]
    steps = [("SELECT 1", 200), (f"REVOKE {privilege} ON ELEMENT ssn FROM {user}", 403)]
    for sql, status in [*steps, (f"ALTER USER {user} DISABLE", 401)]:
        gateway.cr("sql", sql)
        assert [post(gateway, credential, path, body).status_code for credential in credentials] == [status] * 3


def test_five_failures_shut_out_one_name_at_one_address(gateway, connect):
    user = new_user(gateway)
    for name in [user, f"{user}_not"]:
        for spelling in [name, name.upper()] * 2 + [name]:
            refusal(connect, gateway, spelling, "wrong")
        throttled = post(gateway, name, "/v1/login")
        problem(throttled, 429)
        assert 1 <= int(throttled.headers["Retry-After"]) <= 10
    assert "too many" in refusal(connect, gateway, user)
    ok(post(gateway, user, "/v1/login", address="127.0.0.2"))
    assert connect(gateway, "ana").rows("SELECT 1") == [(1,)]


def guess(gateway, name, address):
    return post(gateway, (name, "wrong"), "/v1/login", address=address).status_code


def test_guesses_at_once_are_throttled_too_until_the_wait_is_over(gateway):
    user = new_user(gateway)
    with ThreadPoolExecutor(20) as pool:
        statuses = list(pool.map(lambda _: guess(gateway, user, "127.0.0.3"), range(20)))
    assert sorted(statuses) == [401] * 5 + [429] * 15
    time.sleep(int(post(gateway, user, "/v1/login", address="127.0.0.3").headers["Retry-After"]))
    ok(post(gateway, user, "/v1/login", address="127.0.0.3"))


@pytest.mark.parametrize(
    ("name", "address", "allowed"),
    [("target", "127.0.1.{}", 100), ("name{}", "127.0.0.4", 200)],
    ids=["name", "address"],
)
def test_guesses_spread_over_addresses_or_names_are_throttled(gateway, name, address, allowed):
    statuses = (guess(gateway, name.format(n), address.format(n % 250 + 1)) for n in range(2 * allowed))
    assert next(n for n, status in enumerate(statuses) if status == 429) >= allowed


def tokenize(gateway, user, count, element="ssn"):
    return post(gateway, user, "/v1/tokenize", {"element": element, "values": [SSNS[0]] * count})


def test_a_quota_holds_across_calls_gateways_restarts_and_the_command(stocked, serve):
    stocked("sql", "ALTER USER loader QUOTA TOKENIZE 10; GRANT INSERT ON crowd TO loader")
    first, second = serve(), serve()
    ok(tokenize(first, "loader", 4))
    spent = tokenize(second, "loader", 7)
    assert "quota" in problem(spent, 429)
    assert 0 < int(spent.headers["Retry-After"]) <= 86_400
    ok(post(second, "loader", "/v1/sql", {"sql": "SELECT tokenize('ssn', value) FROM range(3)"}))
    stocked("tokenize", "ssn", "--as", "loader", stdin="1\n2\n3\n")
    first.kill()
    gateway = serve()
    problem(tokenize(gateway, "loader", 1), 429)
    problem(post_arrow(gateway, "loader", "/v1/tokenize", pa.table({"a": SSNS}), element="ssn"), 429)
    problem(post(gateway, "loader", "/v1/sql", {"sql": "SELECT tokenize('ssn', '1')"}), 429)
    assert "quota" in stocked.fails("tokenize", "ssn", "--as", "loader", stdin="1")
    load = {"Cloakroom-Load": ok(post(gateway, "loader", "/v1/loads", {"table": "crowd", "mode": "append"}))["load"]}
    row = pa.table({"id": [1], "ssn": SSNS[:1], "name": ["Al"], "region": ["north"]})
    problem(post_arrow(gateway, load, "/v1/loads/parts", row), 429)
    ok(tokenize(gateway, "loader", 5, "name"))
    for quota in ["UNLIMITED", "DEFAULT"]:
        stocked("sql", f"ALTER USER loader QUOTA TOKENIZE {quota}")
        ok(tokenize(gateway, "loader", 100))


def test_calls_at_once_never_pass_a_quota(gateway):
    user = new_user(gateway, "TOKENIZE ON ELEMENT ssn")
    gateway.cr("sql", f"ALTER USER {user} QUOTA TOKENIZE 1000")
    key = api_key(gateway, user)
    with ThreadPoolExecutor(16) as pool:
        statuses = list(pool.map(lambda _: tokenize(gateway, key, 7).status_code, range(200)))
    assert sorted(statuses) == [200] * 142 + [429] * 58


def test_each_lookup_counts_against_its_quota(gateway, connect):
    user = new_user(gateway, "SELECT, LOOKUP ON people")
    gateway.cr("sql", f"ALTER USER {user} QUOTA LOOKUP 5")
    client, sql = connect(gateway, user), "SELECT id FROM people WHERE ssn IN (lookup($1), lookup('0'))"
    assert [client.rows(sql, ssn) for ssn in SSNS[:2]] == [[(1,)], [(2,)]]
    assert "quota" in refusal(client.rows, sql, SSNS[0])
    assert client.rows("SELECT id FROM people WHERE ssn = lookup('1')") == []


def test_a_user_starts_with_ten_thousand_lookups_a_day(gateway):
    def lookups(count):
        sql = f"SELECT id FROM people WHERE ssn IN ({', '.join(['lookup($1)'] * count)})"
        return post(gateway, user, "/v1/sql", {"sql": sql, "params": SSNS[:1]})

    user = new_user(gateway, "SELECT, LOOKUP ON people")
    problem(lookups(10_001), 429)
    assert ok(lookups(1))["rows"] == [{"id": 1}]


def test_tls_covers_all_three_protocols_and_nothing_else_is_taken(stocked, serve):
    authority = trustme.CA()
    issued, trusted = authority.issue_cert("127.0.0.1"), stocked.write("ca.pem", authority.cert_pem.bytes())
    chain = stocked.write("chain.pem", issued.cert_chain_pems[0].bytes())
    gateway = serve("--tls-cert", chain, "--tls-key", stocked.write("tls.key", issued.private_key_pem.bytes()))
    assert gateway.url.startswith("https://")

    secure = ssl.create_default_context(cafile=trusted)
    assert ok(httpx.post(f"{gateway.url}/v1/sql", json=WHO, auth=("ana", PASSWORD), verify=secure))["rows"]
    health = [need_program("curl"), "-qfsS", "--cacert", trusted, f"{gateway.url}/healthz"]
    assert subprocess.run(health, capture_output=True).returncode == 0
    remote = functools.partial(stocked.remote, gateway.url, user="ana", password=PASSWORD)
    assert remote(ca_cert=trusted).rows(WHO["sql"]) == [("ana",)]
    assert "certificate" in remote().fails("sql", "SELECT 1")
    with postgres(gateway, "ana", sslmode="verify-full", sslrootcert=trusted) as ana:
        assert ana.execute(WHO["sql"]).fetchall() == [("ana",)]
    roots = {"adbc.flight.sql.client_option.tls_root_certs": trusted.read_text()}
    with flight(gateway, "ana", scheme="grpc+tls", **roots) as ana, ana.cursor() as cursor:
        assert cursor.execute(WHO["sql"]).fetchall() == [("ana",)]

    refusal(Http, SimpleNamespace(url=gateway.url.replace("https", "http")), "ana")
    with pytest.raises(psycopg.OperationalError, match="TLS"):
        postgres(gateway, "ana", sslmode="disable")
    with pytest.raises(flightsql.OperationalError):
        flight(gateway, "ana")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"--http": "0.0.0.0:0"}, "--tls-cert"),
        ({"--postgres": "0.0.0.0:0"}, "--tls-cert"),
        ({"--flight": "0.0.0.0:0"}, "--tls-cert"),
        ({"--http": "127.0.0.1:0", "--tls-cert": "bad.pem"}, "--tls-key"),
        ({"--postgres": "127.0.0.1:0", "--tls-cert": "bad.pem", "--tls-key": "bad.pem"}, "bad.pem"),
    ],
)
def test_it_does_not_start_without_the_certificate_that_it_needs(stocked, serve, options, cause):
    stocked.write("bad.pem", "not a certificate")
    options = dict.fromkeys(["--http", "--postgres", "--flight"], "off") | options
    with pytest.raises(RuntimeError, match=cause):
        serve(*[word for option in options.items() for word in option])


def test_a_private_gateway_gives_its_parent_a_key_that_dies_with_it(stocked, serve):
    gateway, other = serve("--private", "--postgres", "off", "--flight", "off"), serve()
    given = json.loads(gateway.process.stdout.readline())
    key = bearer(given["api_key"])
    assert (given["url"], gateway.postgres_port, gateway.flight_port) == (gateway.url, None, None)
    assert who(gateway, key) == "operator"
    problem(post(other, key, "/v1/sql", WHO), 401)
    login = post(gateway, key, "/v1/login")
    gateway.process.stdin.close()
    assert gateway.wait() == 0
    assert login.is_error or post(other, bearer(login.json()["token"]), "/v1/sql", WHO).status_code == 401
