"""The Python client: logins, statements, values, loads, and what it does when a connection or a gateway fails."""

import gc
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import trustme
from lake import PASSWORD, ROWS, RULES, login, people, protect
from servers import free_ports

import cloakroom

pytest_plugins = ["lake", "servers"]

SSNS = ["900-12-3456", None, "", "900-12-3456", "Zoë"]
LATE_FAILURE = f"SELECT id, name, 1 / (id - {ROWS - 1}) FROM people"


def value(conn, sql, *params):
    return conn.sql(sql, params).to_arrow()[0][0].as_py()


def told(error):
    """All that a traceback would say of the error and its causes, without the lines of source."""
    chain = traceback.TracebackException.from_exception(error)
    return "".join(line for line in chain.format() if not line.startswith("  File"))


def test_credentials_come_from_arguments_before_the_environment(lake, monkeypatch):
    key = lake.cr.rows("CREATE API KEY from_python FOR cleo")[0][2]
    assert value(cloakroom.connect(lake.url, api_key=key), "SELECT current_user") == "cleo"
    for name, setting in {"URL": lake.url, "USER": "ana", "PASSWORD": PASSWORD}.items():
        monkeypatch.setenv(f"CLOAKROOM_{name}", setting)
    assert value(cloakroom.connect(), "SELECT current_user") == "ana"
    monkeypatch.setenv("CLOAKROOM_API_KEY", key)
    assert value(cloakroom.connect(), "SELECT current_user") == "cleo"
    assert value(cloakroom.connect(user="nora"), "SELECT current_user") == "nora"


@pytest.mark.parametrize(
    ("url", "options", "error", "message"),
    [
        ("http://gateway.invalid", {"api_key": "s3cret"}, ValueError, "use https"),
        ("https://ana:s3cret@127.0.0.1", {}, ValueError, "not in the URL"),
        ("127.0.0.1:8700", {"api_key": "s3cret"}, ValueError, "looks like"),
        ([], {"api_key": "s3cret"}, ValueError, "URL"),
        (None, {"user": "ana"}, ValueError, "a user and a password"),
        (None, {"user": "ana", "api_key": "s3cret"}, ValueError, "not both"),
        (None, {"api_key": "s3cret\r\nHost: x"}, ValueError, "characters"),
        (None, {"api_key": "s3cret"}, cloakroom.Unauthenticated, "."),
        (None, {"user": "nobody", "password": "s3cret"}, cloakroom.Unauthenticated, "."),
    ],
)
def test_a_bad_login_fails_at_once_and_shows_no_secret(lake, url, options, error, message):
    with pytest.raises(error, match=message) as failure:
        cloakroom.connect(lake.url if url is None else url, **options)
    assert "s3cret" not in told(failure.value)


def test_a_connection_neither_shows_nor_pickles_its_credential(lake):
    with login(lake, "ana") as conn:
        table = conn.table("people", ["id"])
        assert [repr(conn), repr(table)] == [f"<cloakroom.Connection to {lake.url}>", "<cloakroom.Table people: id>"]
        for holder in [conn._client, table]:
            with pytest.raises(TypeError, match="credential"):
                pickle.dumps(holder)
    with pytest.raises(cloakroom.Error, match="closed"):
        table.to_arrow()


def test_a_password_is_sent_once_and_again_when_its_token_runs_out(own_lake, serve, relay):
    lasting = relay(serve())
    conn = login(lasting, "ana")
    assert [value(conn, "SELECT 1") for _ in range(3)] == [1, 1, 1]
    assert lasting.paths.count("/v1/login") == 1
    # The new password revokes the token, and the same one is then good for another.
    own_lake("sql", f"ALTER USER ana PASSWORD '{PASSWORD}'")
    assert value(conn, "SELECT 1") == 1
    own_lake("sql", "ALTER USER ana DISABLE")
    with pytest.raises(cloakroom.Unauthenticated):
        conn.sql("SELECT 1")

    brief = relay(serve("--token-lifetime", "4s"))
    conn = login(brief, "cleo")
    time.sleep(2.1)
    assert value(conn, "SELECT 1") == 1
    assert brief.paths[:3] == ["/v1/login", "/v1/login", "/v1/sql"]


def test_tls_trusts_only_the_given_authority(own_lake, serve):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    chain = own_lake.write("chain.pem", issued.cert_chain_pems[0].bytes())
    gateway = serve("--tls-cert", chain, "--tls-key", own_lake.write("key.pem", issued.private_key_pem.bytes()))
    conn = login(gateway, "cleo", ca_file=own_lake.write("ca.pem", authority.cert_pem.bytes()))
    assert conn.table("people").to_arrow().equals(people())
    assert conn.detokenize("ssn", conn.tokenize("ssn", SSNS)) == SSNS
    with pytest.raises(cloakroom.Unreachable, match="certificate verify failed"):
        login(gateway, "cleo", ca_file=own_lake.write("other.pem", trustme.CA().cert_pem.bytes()))


def test_a_result_goes_to_each_library_once(lake):
    conn, query = login(lake, "cleo"), "SELECT * FROM people WHERE id < $1 AND name != $2 ORDER BY id"
    expected = people(0, 20)

    def run():
        return conn.sql(query, [20, "'; DROP TABLE people; --"])

    assert run().to_arrow().equals(expected)
    assert pa.table(run()).to_pylist() == expected.to_pylist()
    assert run().to_polars().equals(pl.DataFrame(expected))
    assert pl.DataFrame(run()).equals(pl.DataFrame(expected))
    assert run().to_pandas()["income"].equals(pd.Series(expected["income"].to_pylist(), dtype="Int64"))
    assert conn.sql(query, [0, ""]).to_polars().schema == pl.DataFrame(expected).schema
    with run() as result:
        assert result.to_arrow().num_rows == 20
        with pytest.raises(cloakroom.Error, match="already read"):
            result.to_arrow()


def test_number_and_date_tokens_are_text_and_marked(lake):
    conn = login(lake, "ana")
    for rows in [conn.table("people"), conn.sql("SELECT * FROM people")]:
        schema = rows.to_arrow().schema
        assert [schema.field(name).type for name in RULES] == [pa.string()] * 4
        marks = {b"cloakroom.element": b"born", b"cloakroom.shown_as": b"token", b"cloakroom.key_version": b"1"}
        assert schema.field("born").metadata == marks
        assert not schema.field("id").metadata
    for rows in [conn.table("people", tokens_as_text=False), conn.sql("SELECT * FROM people", tokens_as_text=False)]:
        assert [rows.schema.field(name).type for name in ["born", "income"]] == [pa.date32(), pa.int64()]


def test_problems_are_typed(own_lake, serve):
    own_lake("sql", "ALTER USER cleo QUOTA TOKENIZE 2")
    conn = login(serve(), "cleo")
    with pytest.raises(cloakroom.BadRequest, match="nothing") as failure:
        conn.sql("SELECT nothing FROM people")
    assert pickle.loads(pickle.dumps(failure.value)).status == 400
    with pytest.raises(cloakroom.Denied):
        conn.sql("CREATE ROLE mine")
    with pytest.raises(cloakroom.TooLarge):
        conn.sql("SELECT $1", ["x" * (65 << 20)])
    with pytest.raises(cloakroom.Throttled) as failure:
        conn.tokenize("ssn", ["1", "2", "3"])
    assert 0 < failure.value.retry_after <= 86_400
    assert value(conn, "SELECT 1") == 1


def test_a_late_failure_raises_with_its_cause(lake):
    conn = login(lake, "ana")
    with pytest.raises(cloakroom.BadRequest, match="division by zero"):
        conn.sql(LATE_FAILURE).to_arrow()
    for read in [pa.table, pl.DataFrame]:
        with pytest.raises(Exception, match="division by zero"):
            read(conn.sql(LATE_FAILURE))


def test_a_cut_is_never_taken_for_the_end(lake, relay):
    link = relay(lake)
    conn, query = login(link, "ana"), "SELECT id FROM people ORDER BY id"
    before = link.answered
    assert conn.sql(query).to_arrow().num_rows == ROWS
    length = link.answered - before
    for place in [0, 20, 400, length // 2, *range(length - 30, length, 3)]:
        link.cut("/v1/sql", "answer", place)
        with pytest.raises(cloakroom.Unreachable):
            conn.sql(query).to_arrow()
    assert link.paths.count("/v1/sql") == link.cuts + 1


def test_a_gateway_that_is_down_or_silent_is_passed_over(lake):
    [closed] = free_ports(1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        urls = [f"http://127.0.0.1:{port}" for port in [closed, silent.getsockname()[1], lake.http_port]]
        assert value(cloakroom.connect(urls, user="ana", password=PASSWORD, timeout=3), "SELECT 1") == 1
    with pytest.raises(cloakroom.Unreachable, match="cannot connect"):
        cloakroom.connect(urls[:2], user="ana", password=PASSWORD)


@pytest.mark.parametrize("user", ["cleo", "nora"])
def test_a_read_goes_on_after_its_gateway_is_killed(own_lake, serve, relay, user):
    first, second = relay(serve()), serve()
    expected = login(second, user).table("people").to_arrow()
    first.cut("/v1/read", "answer", 20_000)
    assert login(first, user).table("people").to_arrow().equals(expected)
    first.cut("/v1/read", "answer", 600_000, kill=True)
    assert login([first, second], user).table("people").to_arrow().equals(expected)
    assert first.cuts == 2


def test_a_read_keeps_its_snapshot_and_notices_a_new_policy(own_lake, serve):
    gateway = serve()
    table = login(gateway, "ana").table("people")
    batches = table.batches()
    rows = next(batches).num_rows
    protect(own_lake, "people", people(ROWS, ROWS + 5))
    assert rows + sum(batch.num_rows for batch in batches) == ROWS
    assert table.to_arrow().num_rows == ROWS + 5
    own_lake("sql", "GRANT REVEAL ON people (ssn) TO ana")
    with pytest.raises(cloakroom.Conflict, match="ssn"):
        table.to_arrow()


def test_an_abandoned_read_leaves_no_thread_and_lets_python_exit(lake):
    batches = login(lake, "nora").table("people").batches()
    next(batches)
    readers = [thread for thread in threading.enumerate() if thread.name == "cloakroom reader"]
    batches.close()
    for thread in readers:
        thread.join(60)
    assert not any(thread.is_alive() for thread in readers)
    script = f"""if True:
        import cloakroom
        batches = cloakroom.connect({lake.url!r}, user="cleo", password={PASSWORD!r}).table("people").batches()
        next(batches)
    """
    folder = Path(cloakroom.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_values_come_back_in_the_form_they_went_in(lake):
    conn = login(lake, "cleo")
    tokens = conn.tokenize("ssn", SSNS)
    assert tokens[0] == tokens[3] == value(conn, "SELECT tokenize('ssn', $1)", SSNS[0]) != SSNS[0]
    assert conn.detokenize("ssn", tuple(tokens)) == SSNS
    for kind in [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]:
        assert conn.tokenize("ssn", pa.array(SSNS, kind)).equals(pa.array(tokens))
    assert conn.tokenize("ssn", pa.chunked_array([SSNS[:2], SSNS[2:]])).equals(pa.chunked_array([tokens]))
    for dtype in [pl.String, pl.Categorical]:
        assert conn.tokenize("ssn", pl.Series("n", SSNS, dtype)).equals(pl.Series("n", tokens), check_names=True)
    for dtype in ["str", object, "category"]:
        series = pd.Series(SSNS, index=list("edcba"), name="n", dtype=dtype)
        pd.testing.assert_series_equal(conn.tokenize("ssn", series), pd.Series(tokens, index=series.index, name="n"))
    assert [conn.tokenize("ssn", nothing) for nothing in [[], [None]]] == [[], [None]]
    assert conn.tokenize("ssn", pa.array([], pa.string())).equals(pa.array([], pa.string()))


def test_numbers_and_dates_lose_nothing(lake):
    conn, numbers = login(lake, "cleo"), pd.Series([2**63 - 1, None, 0], dtype="Int64")
    tokens = conn.tokenize("income", numbers, tokens_as_text=False)
    assert conn.tokenize("income", numbers).equals(tokens.astype("str"))
    assert conn.detokenize("income", tokens).equals(numbers)
    assert conn.detokenize("income", conn.tokenize("income", numbers)).astype("Int64").equals(numbers)
    days = [date(1990, 5, 6), None]
    assert conn.detokenize("born", conn.tokenize("born", days, tokens_as_text=False)) == days


def test_more_values_than_one_call_takes(lake):
    conn, many = login(lake, "cleo"), pl.select(pl.int_range(1_000_001).cast(pl.String).str.zfill(9)).to_series()
    tokens = conn.tokenize("ssn", many)
    assert tokens.gather([0, -1]).to_list() == conn.tokenize("ssn", [many[0], many[-1]])
    assert conn.detokenize("ssn", tokens).equals(many)
    assert len(set(conn.tokenize("name", [f"{n:>1000000}" for n in range(70)]))) == 70


@pytest.mark.parametrize(
    ("user", "values", "error"),
    [
        ("ana", [], cloakroom.Denied),
        ("cleo", ["s3cret"], cloakroom.BadRequest),
        ("cleo", [1, "s3cret"], TypeError),
        ("cleo", "s3cret", TypeError),
    ],
)
def test_refused_values_are_not_quoted(lake, user, values, error):
    with pytest.raises(error) as failure:
        login(lake, user).tokenize("income", values)
    assert "s3cret" not in told(failure.value)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_a_forked_child_share_a_connection(lake):
    conn = login(lake, "cleo")

    def echoes(number):
        mine = [f"{number:09}"] * 100
        return conn.detokenize("ssn", conn.tokenize("ssn", mine)) == mine

    assert echoes(0)
    if not (child := os.fork()):
        try:
            os._exit(not all(map(echoes, range(100, 120))))
        finally:
            os._exit(2)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(echoes, range(64)))
    assert os.waitpid(child, 0)[1] == 0


def test_frames_are_written_in_each_mode(own_lake, serve):
    gateway, rules = serve(), {name: name for name in RULES}
    conn = login(gateway, "lee")
    assert conn.write("copy", pl.DataFrame(people(0, 10)), rules=rules) == 10
    assert conn.write("copy", people(0, 20).to_pandas().query("id >= 10").set_index("id")) == 10
    assert conn.write("copy", people(20, 30).to_reader(max_chunksize=3), rules=rules) == 10
    assert conn.table("copy").to_arrow().to_pylist() == people(0, 30).to_pylist()
    stored = "SELECT * FROM {} WHERE id < 30 ORDER BY id"
    assert own_lake.rows(stored.format("copy")) == own_lake.rows(stored.format("people"))
    assert conn.write("copy", login(gateway, "cleo").table("people"), mode="overwrite") == ROWS
    assert conn.write("copy", people(0, 5).slice(0, 0), mode="overwrite") == 0
    assert value(conn, "SELECT count(*) FROM copy") == 0

    with pytest.raises(cloakroom.Denied):
        conn.write("people", people(0, 5))
    with pytest.raises(cloakroom.BadRequest, match="ssn"):
        conn.write("careless", people(0, 500).select(["id", "ssn"]), rules={})
    with pytest.raises(ValueError, match="ssn holds a token"):
        conn.write("copy", login(gateway, "ana").table("people"))
    assert [row[0] for row in own_lake.rows("SHOW TABLES") if row[0] == "careless"] == []


def test_a_write_is_all_or_nothing_whatever_fails(own_lake, serve, relay, monkeypatch):
    monkeypatch.setattr(cloakroom._loads, "_PART_BYTES", 50_000)
    first, second = relay(serve()), serve()
    conn = login([first, second], "lee")
    conn.write("copy", people(0, 1), rules={name: name for name in RULES})

    def failing():
        yield from people(0, 5000).to_batches(1000)
        raise OSError("the source broke")

    with pytest.raises(OSError, match="the source broke"):
        conn.write("copy", pa.RecordBatchReader.from_batches(people(0, 10).schema, failing()))
    faults = [("/v1/loads/parts", "answer"), ("/v1/loads/commit", "answer"), ("/v1/loads/parts", "request", 9000, True)]
    for number, fault in enumerate(faults):
        first.cut(*fault)
        rows = people(1 + number * 4000, 4001 + number * 4000).to_reader(max_chunksize=1000)
        assert login([first, second], "lee").write("copy", rows) == 4000
    assert first.cuts == 3
    assert conn.table("copy").to_arrow().equals(people(0, 12_001))


def test_a_private_gateway_lives_as_long_as_it_is_used(own_lake):
    with cloakroom.local(own_lake.home, root_key=own_lake.root_key) as operator:
        assert "temp" in operator.sql("CREATE ROLE temp").message
        assert operator.detokenize("ssn", [value(operator, "SELECT ssn FROM people WHERE id = 0")]) == ["900-00-0000"]
        port = operator._client.gateways.addresses[0].port
        unread = operator.sql("SELECT * FROM people, odd")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    with pytest.raises(cloakroom.Unreachable):
        unread.to_arrow()

    table = cloakroom.local(own_lake.home, "nora", own_lake.root_key).table(
        "people", ["ssn"], where="id = $1", params=[3]
    )
    gc.collect()
    assert table.to_arrow().to_pylist() == [{"ssn": "***-**-0000"}]


def test_a_private_gateway_that_cannot_start_says_why(own_lake):
    with pytest.raises(cloakroom.Error, match="did not start.*key"):
        cloakroom.local(own_lake.home, root_key=own_lake.folder / "missing.key")
    with pytest.raises(cloakroom.Error, match="nobody"):
        cloakroom.local(own_lake.home, "nobody", own_lake.root_key)
