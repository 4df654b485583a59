"""No client takes more than its share, whether it is greedy, slow or gone, and a shutdown loses nothing."""

import contextlib
import json
import re
import signal
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from clients import (
    ARROW,
    CLIENTS,
    CROWD,
    ENDLESS_ROWS,
    ENDLESS_WORK,
    SSNS,
    Flight,
    Http,
    Postgres,
    Refused,
    api_key,
    crowd_row,
    eventually,
    get,
    new_user,
    ok,
    post,
    post_arrow,
    problem,
    raw,
    read_to_end,
)

MIB = 1 << 20
JSON = {"Content-Type": "application/json"}
LARGE_SORT = "SELECT id, name FROM crowd, range(4) ORDER BY id DESC"
needs_proc = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="there is no /proc to watch a process by")


def head(path, credential, length, kind="application/json"):
    headers = credential | {"Host": "localhost", "Content-Type": kind, "Content-Length": length}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def is_idle(gateway):
    def ticks():
        return sum(map(int, Path(f"/proc/{gateway.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    before = ticks()
    time.sleep(0.5)
    return ticks() - before <= 2


def resident(gateway):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{gateway.process.pid}/status").read_text())[1]) * 1024


def spill_files(gateway):
    found = []
    for link in Path(f"/proc/{gateway.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().is_relative_to(gateway.cr.folder / "tmp"):
                found.append(link)
    return found


@pytest.fixture
def bystander(gateway):
    """Another user, whose queries must all succeed while the test runs."""
    finished = []

    def carry_on():
        with Postgres(gateway, "sam") as sam:
            while True:
                is_last = bool(finished)
                assert sam.rows("SELECT count(*) FROM people") == [(3,)]
                if is_last:
                    return
                time.sleep(0.1)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(carry_on)
        yield
        finished.append(True)
        running.result()


@needs_proc
def test_a_sort_that_spills_leaves_no_clear_value_on_disk(stocked, serve):
    gateway = serve("--memory", "8MiB")
    with Postgres(gateway, "otto") as otto:
        rows = otto.pieces(LARGE_SORT)
        first = next(rows)
        eventually(lambda: is_idle(gateway))
        spilled = [path.read_bytes() for path in spill_files(gateway)]
        assert list((stocked.folder / "tmp").iterdir()) == []
        assert [first, *rows] == [crowd_row(number // 4)[::2] for number in reversed(range(CROWD * 4))]
    assert sum(map(len, spilled)) > MIB
    assert not any(b"Quillfeather" in content for content in [*spilled, stocked.stored_bytes()])
    assert all(len(zlib.compress(content[:MIB])) >= len(content[:MIB]) for content in spilled)
    eventually(lambda: not spill_files(gateway))


def test_a_query_that_outgrows_the_memory_or_the_spill_is_an_error(stocked, serve):
    gateway = serve("--memory", "8MiB", "--spill", "100KiB")
    wide = "(SELECT id, repeat(name, 30) AS filler FROM crowd)"
    for sql in [LARGE_SORT, f"SELECT max(a.filler || b.filler) FROM {wide} a JOIN {wide} b ON a.id = b.id"]:
        assert "Quillfeather" not in problem(post(gateway, "otto", "/v1/sql", {"sql": sql}), 413)
    assert ok(post(gateway, "otto", "/v1/sql", {"sql": "SELECT id FROM crowd ORDER BY -id"}))["rows"][-1] == {"id": 0}


GREEDY_SQL = {
    "long": "SELECT 1 -- " + "x" * MIB,
    "parentheses": "SELECT " + "(" * 50_000 + "1" + ")" * 50_000,
    "sum": "SELECT 1" + "+1" * 50_000,
    "subqueries": "SELECT * FROM (" * 5000 + "SELECT 1" + ")" * 5000,
    "unions": "SELECT 1" + " UNION ALL SELECT 1" * 5000,
    "casts": "SELECT 1" + "::int" * 20_000,
    "subscripts": "SELECT [1]" + "[1]" * 20_000,
    "array type": "SELECT NULL::int" + "[]" * 20_000,
    "struct type": "SELECT CAST(NULL AS " + "STRUCT<a " * 30_000 + "INT" + " >" * 30_000 + ")",
    "arrow type": "SELECT arrow_cast(NULL, repeat('List(', 50000) || 'Int8' || repeat(')', 50000))",
    "arrow type literal": "SELECT arrow_cast(NULL, '" + "List(" * 50_000 + "Int8" + ")" * 50_000 + "')",
    "intervals": "SELECT " + "INTERVAL " * 20_000 + "'1'",
    "values": "VALUES (1)" + " UNION VALUES (1)" * 20_000,
    "comma joins": "SELECT 1 FROM " + ", ".join(f"people p{n}" for n in range(5000)),
    "cube": f"SELECT count(*) FROM people GROUP BY CUBE({', '.join(f'id + {n}' for n in range(40))})",
    "explains": "EXPLAIN " * 20_000 + "SELECT 1",
    "placeholder": "SELECT $4000000000",
    "repeat": "SELECT length(repeat('x', 100000000000))",
    "padding": "SELECT length(lpad('x', 100000000000))",
    "series": "SELECT cardinality(generate_series(1, 100000000000))",
    "array": "SELECT cardinality(array_repeat(1, 100000000000))",
}


@pytest.mark.parametrize("kind", GREEDY_SQL)
def test_oversized_and_deep_sql_is_refused_while_others_carry_on(stocked, serve, kind):
    gateway = serve("--statement-timeout", "20s")
    with Postgres(gateway, "sam") as bystander:
        assert post(gateway, "ana", "/v1/sql", {"sql": GREEDY_SQL[kind]}).status_code in [400, 413]
        for client in [Postgres, Flight]:
            with client(gateway, "ana") as ana, pytest.raises(Refused):
                ana.rows(GREEDY_SQL[kind])
        assert bystander.rows("SELECT 1") == [(1,)]


def test_sql_within_the_limits_runs(gateway, connect):
    assert connect(gateway, "ana").rows("SELECT 1" + "+1" * 900 + " -- " + "x" * (MIB - 2000)) == [(901,)]


def nested(depth):
    return "[" * depth + '"1"' + "]" * depth


@pytest.mark.parametrize(
    ("path", "template"),
    [
        ("/v1/sql", '{"sql": "SELECT $1 IS NULL", "params": [%s]}'),
        ("/v1/tokenize", '{"columns": {"a": "ssn"}, "records": [{"a": %s}]}'),
    ],
    ids=["parameter", "column"],
)
def test_deep_json_is_refused_while_others_carry_on(gateway, bystander, path, template):
    answers = [post(gateway, "loader", path, content=template % nested(n), headers=JSON) for n in [30, 40, 500_000]]
    assert answers[0].status_code == 200
    assert {answer.status_code for answer in answers[1:]} <= {400, 413}


def test_a_deep_member_that_is_only_passed_through_does_no_harm(gateway):
    body = f'{{"columns": {{"a": "ssn"}}, "records": [{{"a": "1", "other": {nested(500_000)}}}]}}'
    answer = post(gateway, "loader", "/v1/tokenize", content=body, headers=JSON)
    assert answer.status_code == 400 or nested(500_000) in answer.text


def test_too_many_values_or_parameters_are_refused_while_others_carry_on(gateway, bystander):
    too_many = [None] * 1_000_001
    problem(post(gateway, "loader", "/v1/tokenize", {"element": "ssn", "values": too_many}), 413)
    too_far = {"sql": "SELECT $65536", "params": [1] * 65_536}
    assert "65535" in problem(post(gateway, "loader", "/v1/sql", too_far), 400)
    most = pa.table({"a": pa.nulls(1_000_000, pa.string())})
    assert len(ok(post_arrow(gateway, "loader", "/v1/tokenize", most, element="ssn"))) == 1_000_000
    free_of_bytes = pa.table({"a": pa.nulls(2_000_000_000)})
    for table in [pa.concat_tables([most, most[:1]]), most.append_column("b", most["a"]), free_of_bytes]:
        problem(post_arrow(gateway, "loader", "/v1/detokenize", table, element="ssn"), 413)


def test_an_oversized_message_is_refused_before_it_arrives(gateway, bystander):
    user = new_user(gateway, "INSERT ON crowd", "TOKENIZE ON ELEMENT ssn", "TOKENIZE ON ELEMENT name")
    key, begun = api_key(gateway, user), ok(post(gateway, user, "/v1/loads", {"table": "crowd", "mode": "append"}))
    part = head("/v1/loads/parts", {"Cloakroom-Load": begun["load"]}, 256 * MIB + 1, ARROW)
    for request, status in [
        (head("/v1/tokenize", key, 64 * MIB + 1), 413),
        (part, 413),
        (head("/v1/sql", {}, MIB), 401),
    ]:
        with raw(gateway.http_port) as connection:
            connection.sendall(request)
            assert connection.recv(12) == b"HTTP/1.1 %d" % status
    with raw(gateway.postgres_port) as connection:
        connection.settimeout(20)
        connection.sendall((MIB * 1000).to_bytes(4) + b"\0\3\0\0")
        assert read_to_end(connection)[:1] in [b"", b"E"]
    problem(post(gateway, key, "/v1/tokenize", content=(b" " * MIB for _ in range(65)), headers=JSON), 413)


@needs_proc
def test_a_statement_is_stopped_at_its_time_limit(stocked, serve, connect):
    gateway = serve("--statement-timeout", "1s")
    ana = connect(gateway, "ana")
    forever = "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n FROM r) SELECT count(*) FROM r"
    with pytest.raises(Refused, match="time"):
        ana.rows(ENDLESS_WORK)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(post, gateway, "ana", "/v1/sql", {"sql": forever})
        with pytest.raises(Refused):
            all(ana.pieces(ENDLESS_ROWS))
    problem(other.result(), 504)
    assert eventually(lambda: is_idle(gateway))


@needs_proc
def test_a_result_is_computed_only_as_fast_as_it_is_read(gateway, connect):
    before = resident(gateway)
    with contextlib.closing(connect(gateway, "ana").pieces(ENDLESS_ROWS)) as pieces:
        next(pieces)
        eventually(lambda: is_idle(gateway))
        assert resident(gateway) - before < 200 * MIB
        assert connect(gateway, "ana").rows("SELECT 1") == [(1,)]
        assert next(pieces)


@needs_proc
@pytest.mark.parametrize("protocol", ["http", "postgres"])
def test_work_stops_when_its_client_is_gone(gateway, protocol):
    user = new_user(gateway)
    if protocol == "http":
        body, connection = json.dumps({"sql": ENDLESS_WORK}).encode(), raw(gateway.http_port)
        connection.sendall(head("/v1/sql", api_key(gateway, user), len(body)) + body)
    else:
        connection = Postgres(gateway, user).connection
        connection.pgconn.send_query(ENDLESS_WORK.encode())
    assert not is_idle(gateway)
    connection.close()
    eventually(lambda: is_idle(gateway))


@needs_proc
def test_a_client_that_stalls_is_cut_off(stocked, serve, connect):
    gateway = serve("--stall-timeout", "1s")
    ana = connect(gateway, "ana")
    with contextlib.closing(ana.pieces(ENDLESS_ROWS)) as pieces:
        next(pieces)
        time.sleep(3)
        eventually(lambda: is_idle(gateway))
        with pytest.raises(Refused):
            all(pieces)


def test_a_request_that_stalls_is_cut_off_but_an_idle_login_or_a_slow_query_is_not(stocked, serve):
    gateway = serve("--stall-timeout", "1s", "--statement-timeout", "2s")
    with Postgres(gateway, "ana") as idle, raw(gateway.http_port) as connection:
        connection.sendall(head("/v1/sql", api_key(gateway, "ana"), 100) + b"{")
        assert "time" in problem(post(gateway, "ana", "/v1/sql", {"sql": ENDLESS_WORK}), 504)
        assert read_to_end(connection)[:12] in [b"", b"HTTP/1.1 504"]
        assert idle.rows("SELECT 1") == [(1,)]


def test_connections_are_limited_over_all_protocols(stocked, serve, connect):
    def gets_in():
        with contextlib.suppress(Refused):
            return connect(gateway, "ana").rows("SELECT 1")

    gateway = serve("--connections", 3)
    with Postgres(gateway, "ana") as first, Postgres(gateway, "ana"), Postgres(gateway, "ana"):
        assert not gets_in()
        assert first.rows("SELECT 1") == [(1,)]
    eventually(gets_in)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_shutdown_finishes_running_statements_and_takes_no_new_ones(stocked, serve, stop):
    def refuses(attempt, *arguments):
        try:
            attempt(*arguments)
        except Refused:
            return True

    gateway, sql = serve(), "SELECT value, repeat('x', 1000) FROM range(100000)"
    with contextlib.ExitStack() as opened:
        idle = opened.enter_context(Postgres(gateway, "sam"))
        results = [opened.enter_context(client(gateway, "ana")).pieces(sql) for client in CLIENTS.values()]
        assert all([next(pieces) for pieces in results])
        gateway.process.send_signal(stop)
        eventually(lambda: refuses(Http, gateway, "sam"))
        eventually(lambda: refuses(idle.rows, "SELECT 1"))
        assert all(all(pieces) for pieces in results)
    assert gateway.wait() == 0
    assert stocked.rows("SELECT outcome FROM audit_log WHERE \"user\" = 'ana' AND rows = 100000") == [("ok",)] * 3


def test_neither_a_login_nor_a_shutdown_waits_more_than_thirty_seconds(gateway, stocked, serve):
    """One test for both, so that the suite waits once."""
    stopping = serve()
    with contextlib.ExitStack() as opened:
        ports = [gateway.http_port, gateway.postgres_port, gateway.flight_port]
        silent = [opened.enter_context(raw(port)) for port in ports * 2]
        for connection, start in zip(silent, [b"POST /v1/sql HTTP/1.1\r\n", b"\0\0\0\x20", b"PRI * "], strict=False):
            connection.sendall(start)
        unread = opened.enter_context(Http(stopping, "ana")).pieces(ENDLESS_ROWS)
        next(unread)
        assert stopping.stop() == 0
        with pytest.raises(Refused):
            all(unread)
        assert all(b"200 OK" not in read_to_end(connection) for connection in silent)
    assert stocked.rows("SELECT outcome FROM audit_log WHERE \"user\" = 'ana' AND rows > 0") == [("cancelled",)]
    assert get(gateway, "/healthz").is_success


def test_mixed_users_at_once_each_see_only_their_own_view(gateway):
    sql = "SELECT current_user, id, ssn FROM people WHERE id < $1 ORDER BY id"
    views = {user: gateway.cr.rows(sql.replace("$1", "9"), user) for user in ["ana", "otto", "sam", "nora"]}
    assert [row[2] for row in views["otto"]] == SSNS

    def work(client, user):
        with client(gateway, user) as connection:
            for number in range(6):
                if user in views:
                    assert connection.rows(sql, number) == [row for row in views[user] if row[1] < number]
                else:
                    with pytest.raises(Refused, match="permission denied"):
                        connection.rows(sql, number)

    with ThreadPoolExecutor(30) as pool:
        workers = [pool.submit(work, client, user) for client in CLIENTS.values() for user in [*views, "eve"] * 2]
        new_user(gateway, "reader")
    assert [worker.exception() for worker in workers] == [None] * 30
