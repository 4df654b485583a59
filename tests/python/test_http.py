"""The HTTP API, through curl, httpx and schemathesis."""

import base64
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from datetime import date

import httpx
import pyarrow as pa
import pytest
from clients import (
    ARROW,
    CROWD,
    FAILS_LATE,
    PASSWORD,
    SSNS,
    api_key,
    as_rows,
    crowd_row,
    eventually,
    from_arrow,
    get,
    http,
    new_user,
    ok,
    post,
    post_arrow,
    problem,
    to_arrow,
)
from conftest import need_program

FORMATS = ["application/json", "text/csv", ARROW]


def query(gateway, user, sql, path="/v1/sql", accept=ARROW, **members):
    return post(gateway, user, path, {"sql": sql, **members}, headers={"Accept": accept})


def curl(gateway, user, path, body):
    command = [need_program("curl"), "-qsS", "-u", f"{user}:{PASSWORD}", "-H", "Content-Type: application/json"]
    return subprocess.run([*command, "-d", json.dumps(body), gateway.url + path], capture_output=True, timeout=120)


def test_curl_queries_tokenizes_and_notices_a_broken_result(gateway):
    seen = curl(gateway, "sam", "/v1/sql", {"sql": "SELECT id, ssn FROM people WHERE id = $1", "params": [2]})
    assert json.loads(seen.stdout) == {"columns": ["id", "ssn"], "rows": [{"id": 2, "ssn": "***-**-7654"}]}
    tokens = curl(gateway, "loader", "/v1/tokenize", {"element": "ssn", "values": SSNS})
    assert json.loads(tokens.stdout)["values"] == [ssn for (ssn,) in gateway.cr.rows("SELECT ssn FROM people")]
    assert curl(gateway, "ana", "/v1/sql", {"sql": FAILS_LATE}).returncode in [18, 56]


def test_the_open_pages_need_no_login_and_name_no_user_or_table(gateway):
    ok(query(gateway, "otto", "SELECT * FROM crowd LIMIT 1"))
    problem(post(gateway, "otto", "/v1/crowd"), 404)
    pages = {path: get(gateway, path) for path in ["/healthz", "/metrics", "/openapi.json"]}
    assert [page.status_code for page in pages.values()] == [200] * 3
    assert not any(re.search(r"\b(otto|crowd)\b", page.text) for page in pages.values())
    samples = [line for line in pages["/metrics"].text.splitlines() if line and not line.startswith("#")]
    assert all(re.fullmatch(r"\w+(\{.*\})? [-+.\de]+", line) for line in samples)
    ok(query(gateway, "otto", "SELECT 1"))
    assert get(gateway, "/metrics").text != pages["/metrics"].text
    calls = "login tokenize detokenize sql describe plan read loads loads/parts loads/commit"
    assert pages["/openapi.json"].json()["paths"].keys() >= {f"/v1/{call}" for call in calls.split()}


def test_schemathesis_finds_no_server_error(gateway, tmp_path):
    user = new_user(gateway, "reader", "CREATE", "TOKENIZE, REVEAL ON ELEMENT ssn")
    hooks = f"import schemathesis\nschemathesis.serializer.alias({ARROW!r}, 'application/octet-stream')"
    (tmp_path / "hooks.py").write_text(hooks)
    [load] = begin(gateway, user, "fuzzed", **NEW_TABLE).values()
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--seed=1", "--max-examples=25", "--phases=examples,coverage,fuzzing", f"--checks={checks}"]
    header = f"Authorization: {api_key(gateway, user)['Authorization']}"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{gateway.url}/openapi.json", "-H", header]
    command += ["-H", f"Cloakroom-Load: {load}", *options]
    environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 100


@pytest.mark.parametrize(
    ("element", "values"),
    [
        ("ssn", ["900-12-3456", None, "", " ", "007", "N/A", "900-12-3456"]),
        ("name", ["Zoë 测试 🙂", None, "", 'a "quote" \\ and\na line\x00']),
        ("income", ["0", None, "-9223372036854775808", "9223372036854775807"]),
        ("born", ["1990-05-06", None]),
        ("ssn", [None]),
        ("ssn", []),
    ],
)
def test_values_come_back_in_order_with_their_nulls(gateway, element, values):
    tokens = ok(post(gateway, "loader", "/v1/tokenize", {"element": element, "values": values}))["values"]
    assert [type(token) for token in tokens] == [type(value) for value in values]
    assert not any(token == value for token, value in zip(tokens, values, strict=True) if value and len(value) > 3)
    assert ok(post(gateway, "loader", "/v1/detokenize", {"element": element, "values": tokens}))["values"] == values


@pytest.mark.parametrize("element", ["ssn", "income"])
def test_a_number_has_the_token_of_its_text_and_is_never_rounded(gateway, element):
    numbers = [900123456, 2**63 - 1, 2**53 + 1]
    lines = gateway.cr("tokenize", element, stdin="\n".join(map(str, numbers))).stdout.decode().split()
    assert ok(post(gateway, "loader", "/v1/tokenize", {"element": element, "values": numbers}))["values"] == lines


def test_records_keep_every_other_member(gateway):
    def records(ssn, name):
        return [
            {"n": 2**70, "SSN": ssn, "contact": {"Names": [name, None, {"old": name}], "ok": True}, "z": 1.5},
            {"ssn": None, "contact": None},
            {},
        ]

    columns, clear = {"ssn": "ssn", "contact.names": "name"}, records("900-12-3456", "Zoë Marlun")
    tokens = records(*gateway.cr.rows("SELECT ssn, name FROM people WHERE id = 1")[0])
    there = ok(post(gateway, "loader", "/v1/tokenize", {"columns": columns, "records": clear}))
    assert json.dumps(there) == json.dumps({"records": tokens})
    assert ok(post(gateway, "loader", "/v1/detokenize", {"columns": columns, "records": tokens})) == {"records": clear}


@pytest.mark.parametrize("record", ['{"ssn": "900-12-3456", "SSN": "900-12-3456"}', '{"ssn": 1, "ssn": "900-12-3456"}'])
def test_a_repeated_member_does_not_pass_through_clear(gateway, record):
    body = f'{{"columns": {{"ssn": "ssn"}}, "records": [{record}]}}'
    answer = post(gateway, "loader", "/v1/tokenize", content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code in [200, 400]
    assert "900-12-3456" not in answer.text


def test_arrow_columns_get_the_tokens_of_a_stored_table(gateway):
    clear = gateway.cr.query("SELECT * FROM people", "otto").to_pydict()
    rules = ["ssn=ssn", "NAME=name", "born=born", "income=income"]
    tokens = ok(post_arrow(gateway, "loader", "/v1/tokenize", pa.table(clear), column=rules))
    assert tokens.to_pydict() == gateway.cr.query("SELECT * FROM people").to_pydict()
    assert ok(post_arrow(gateway, "loader", "/v1/detokenize", tokens, column=rules)).to_pydict() == clear

    texts = ok(post_arrow(gateway, "loader", "/v1/tokenize", pa.table(clear), column=rules, tokens_as_text="true"))
    assert texts["income"].to_pylist() == [token and str(token) for token in tokens["income"].to_pylist()]
    assert texts["born"].to_pylist() == [str(token) for token in tokens["born"].to_pylist()]
    assert ok(post_arrow(gateway, "loader", "/v1/detokenize", texts, column=rules)).to_pydict() == clear


@pytest.mark.parametrize("rows", [0, 3])
def test_one_element_covers_every_arrow_column_and_batch(gateway, rows):
    plain = pa.array(SSNS[:rows], pa.string())
    layouts = {"plain": plain, "view": plain.cast(pa.string_view()), "dictionary": plain.dictionary_encode()}
    table = pa.concat_tables([pa.table(layouts)] * 2)
    expected = [ssn for (ssn,) in gateway.cr.rows("SELECT ssn FROM people")][:rows] * 2
    tokens = ok(post_arrow(gateway, "loader", "/v1/tokenize", table, element="ssn"))
    assert tokens.to_pydict() == dict.fromkeys(layouts, expected)


@pytest.mark.parametrize(
    ("user", "path", "body", "status"),
    [
        (None, "tokenize", {"element": "ssn", "values": SSNS}, 401),
        ("otto", "tokenize", {"element": "ssn", "values": SSNS}, 403),
        ("otto", "tokenize", {"element": "ssn", "values": []}, 403),
        ("otto", "tokenize", {"element": "no_such", "values": SSNS}, 403),
        ("otto", "detokenize", {"element": "ssn", "values": SSNS}, 403),
        ("sam", "detokenize", {"element": "ssn", "values": SSNS}, 403),
        ("loader", "tokenize", {"columns": {"a": "ssn", "b": "card"}, "records": [{"a": SSNS[0], "b": "1"}]}, 403),
        ("loader", "tokenize", {"element": "income", "values": SSNS}, 400),
        ("loader", "detokenize", {"element": "name", "values": SSNS}, 400),
        ("loader", "tokenize", {"element": "ssn", "values": SSNS[0]}, 400),
        ("loader", "tokenize", {"element": "ssn", "values": [True]}, 400),
        ("loader", "tokenize", {"element": "ssn", "values": [SSNS]}, 400),
        ("loader", "tokenize", {"element": "ssn", "records": [{"ssn": SSNS[0]}]}, 400),
        ("loader", "tokenize", {"columns": {"snn": "ssn"}, "records": [{"ssn": SSNS[0]}]}, 400),
        ("loader", "tokenize", {"columns": {}, "records": [{"ssn": SSNS[0]}]}, 400),
        ("loader", "tokenize", {"columns": {"ssn": "ssn"}, "records": SSNS}, 400),
        ("loader", "tokenize", SSNS[0], 400),
        (None, "sql", {"sql": "SELECT 1"}, 401),
        ("eve", "sql", {"sql": "SELECT * FROM people"}, 403),
        ("otto", "sql", {"sql": "SELEC '900-12-3456'"}, 400),
        ("otto", "sql", {"sql": "SELECT CAST(ssn AS INT) FROM people"}, 400),
        ("otto", "sql", {"sql": "SELECT CAST($1 AS INT)", "params": SSNS[:1]}, 400),
        ("otto", "sql", {"sql": "SELECT id FROM people WHERE id = $1", "params": SSNS[:1]}, 400),
        ("otto", "sql", {"sql": "SELECT date_trunc($1, now())", "params": SSNS[:1]}, 400),
        ("ana", "sql", {"sql": "SELECT id FROM people WHERE ssn = $1", "params": SSNS[:1]}, 400),
        ("otto", "sql", {"sql": "SELECT $1, $2", "params": [1]}, 400),
        ("otto", "sql", {"sql": "SELECT $1", "params": SSNS[0]}, 400),
        ("otto", "sql", {"sql": "SELECT $1", "params": [{"a": SSNS[0]}]}, 400),
        ("otto", "sql", {"sql": "SELECT 1; SELECT 2"}, 400),
        ("otto", "sql", {}, 400),
        ("otto", "describe", {"sql": "SELECT 1; SELECT 2"}, 400),
        ("eve", "describe", {"sql": "SELECT * FROM people"}, 403),
        ("eve", "plan", {"sql": "SELECT * FROM people"}, 403),
        (None, "read", {"ticket": SSNS[0]}, 401),
    ],
)
def test_an_error_is_a_problem_that_holds_no_value(gateway, user, path, body, status):
    assert "3456" not in problem(post(gateway, user, f"/v1/{path}", body), status)


SSN_STREAM = to_arrow(pa.table({"ssn": SSNS}))


@pytest.mark.parametrize(
    ("path", "headers", "body", "status"),
    [
        ("tokenize", {"Content-Type": "text/plain"}, b"900-12-3456", 415),
        ("sql", {"Content-Type": "text/csv"}, b'{"sql": "SELECT 1"}', 415),
        ("sql", {"Accept": "application/xml"}, b'{"sql": "SELECT 1"}', 406),
        ("sql", {}, b'{"sql": "SELECT 1"', 400),
        ("sql", {}, b'{"sql": "SELECT \xff"}', 400),
        ("tokenize", {"Content-Type": ARROW}, SSN_STREAM, 400),
        ("tokenize?column=snn%3Dssn", {"Content-Type": ARROW}, SSN_STREAM, 400),
        ("tokenize?element=ssn", {"Content-Type": ARROW}, SSN_STREAM[:-20], 400),
        ("tokenize?element=ssn", {"Content-Type": ARROW}, b"\xff\xff\xff\xff\xff\xff\xff\x7f", 400),
        ("tokenize?element=ssn", {"Content-Type": ARROW}, to_arrow(pa.table({"a": SSNS}), compression="zstd"), 400),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_a_malformed_body_is_refused(gateway, path, headers, body, status):
    headers = {"Content-Type": "application/json"} | headers
    assert "3456" not in problem(post(gateway, "loader", f"/v1/{path}", content=body, headers=headers), status)


def test_a_web_page_cannot_post_a_form_with_a_browsers_login(gateway):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    ok(post(gateway, "ana", "/v1/sql", {"sql": "SELECT 1"}, headers=form))
    from_a_page = post(gateway, "ana", "/v1/sql", {"sql": "SELECT 1"}, headers=form | {"Origin": "null"})
    assert from_a_page.status_code in [403, 415]


def test_no_damaged_byte_in_an_arrow_body_is_a_server_error(gateway):
    key = api_key(gateway, new_user(gateway, "TOKENIZE ON ELEMENT ssn"))
    with http(gateway, key | {"Content-Type": ARROW}) as client:
        bodies = (SSN_STREAM[:at] + b"\x7f" + SSN_STREAM[at + 1 :] for at in range(len(SSN_STREAM)))
        statuses = {client.post("/v1/tokenize?element=ssn", content=body).status_code for body in bodies}
    assert {200, 400} <= statuses <= {200, 400, 413}


@pytest.mark.parametrize("sql", ["SELECT *, '=1' AS f, '' AS e FROM people", "SELECT id FROM people WHERE false"])
def test_each_format_equals_the_commands(gateway, sql):
    as_json, as_csv, as_arrow = (query(gateway, "otto", sql, accept=accept) for accept in FORMATS)
    printed = {output: gateway.cr("sql", "--as", "otto", "-o", output, sql).stdout for output in ["json", "csv"]}
    assert ok(as_arrow) == gateway.cr.query(sql, "otto")
    assert ok(as_json) == {"columns": ok(as_arrow).column_names, "rows": json.loads(printed["json"])}
    assert (as_csv.headers["Content-Type"].split(";")[0], as_csv.content) == ("text/csv", printed["csv"])


@pytest.mark.parametrize(
    ("sql", "params", "row"),
    [
        ("SELECT $2 AS a, $1 AS b, $2 AS c", ["it's; -- $2", 2**63 - 1], (2**63 - 1, "it's; -- $2", 2**63 - 1)),
        ("SELECT ? AS a, '?' AS b, ? AS c, ? AS d", [True, None, -1.5], (True, "?", None, -1.5)),
        ("SELECT CAST($1 AS DATE)", ["2020-02-29"], (date(2020, 2, 29),)),
        ("SELECT count(*) FROM people WHERE array_has($1, id)", [[1, 3, None]], (2,)),
        ("SELECT id FROM people WHERE ssn = $1 LIMIT $2", [SSNS[1], 5], (2,)),
        ("SELECT id FROM people WHERE ssn = lookup($1)", [SSNS[1]], (2,)),
    ],
)
def test_parameters_are_values(gateway, sql, params, row):
    assert as_rows(ok(query(gateway, "otto", sql, params=params))) == [row]


def test_a_statement_without_rows_gives_a_message(gateway):
    admin = new_user(gateway, "ADMIN")
    assert ok(query(gateway, admin, "CREATE ROLE first", accept="*/*"))["message"]
    schema = ok(query(gateway, admin, "CREATE ROLE second; DROP ROLE first")).schema
    assert (schema.names, b"cloakroom.message" in schema.metadata) == ([], True)
    assert "second" in ok(query(gateway, admin, "DROP ROLE IF EXISTS first; SHOW ROLES"))["name"].to_pylist()


@pytest.mark.parametrize(("user", "shown_as"), [("ana", b"token"), ("sam", b"mask"), ("otto", b"clear")])
@pytest.mark.parametrize("path", ["/v1/sql", "/v1/describe"])
def test_arrow_fields_say_how_they_are_shown(gateway, user, shown_as, path):
    table = ok(query(gateway, user, "SELECT id, ssn AS renamed FROM people", path))
    marks = {b"cloakroom.element": b"ssn", b"cloakroom.shown_as": shown_as}
    marks |= {b"cloakroom.key_version": b"1"} if shown_as == b"token" else {}
    assert [field.metadata or {} for field in table.schema] == [{}, marks]
    assert len(table) == (3 if path == "/v1/sql" else 0)


def test_nested_fields_are_marked_on_their_leaves(gateway):
    source = gateway.cr.write("sales.jsonl", '{"buyer": {"id": "900-12-3456", "tier": 2}, "all": ["900-12-3456"]}\n')
    gateway.cr("protect", source, "--table", "sales", "--column", "buyer.id=ssn", "--column", "all=ssn")
    buyer, everyone = ok(query(gateway, new_user(gateway, "SELECT ON sales"), "SELECT * FROM sales")).schema
    leaves = [field.metadata or {} for field in [*buyer.type, everyone.type.value_field]]
    marks = [(leaf.get(b"cloakroom.element"), leaf.get(b"cloakroom.shown_as")) for leaf in leaves]
    assert marks == [(b"ssn", b"token"), (None, None), (b"ssn", b"token")]


def test_number_and_date_tokens_come_as_text_when_asked(gateway):
    sql = "SELECT id, born, income FROM people WHERE id = 1"
    [(_, born, income)] = gateway.cr.rows(sql)
    assert as_rows(ok(query(gateway, "ana", sql, tokens_as_text=True))) == [(1, str(born), str(income))]
    assert as_rows(ok(query(gateway, "otto", sql, tokens_as_text=True))) == [(1, date(1990, 5, 6), 52000)]


@pytest.mark.parametrize("accept", FORMATS)
def test_an_error_in_mid_stream_never_looks_like_a_whole_result(gateway, accept):
    assert "division by zero" in problem(query(gateway, "ana", "SELECT 1 / (id - 3) FROM people", accept=accept), 400)
    body = bytearray()
    with http(gateway, "ana") as client:
        request = client.build_request("POST", "/v1/sql", json={"sql": FAILS_LATE}, headers={"Accept": accept})
        response = client.send(request, stream=True)
        assert response.status_code == 200
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
            any(body.extend(chunk) for chunk in response.iter_raw())
    assert b"division by zero" in body[-500:]
    if accept == ARROW:
        assert json.loads(body.rpartition(b"cloakroom-error:")[2])["status"] == 400
        with pytest.raises((pa.ArrowInvalid, OSError)):
            from_arrow(bytes(body))
    elif accept == "text/csv":
        assert body.count(b'"') % 2 == 1
    else:
        assert json.loads(body + b"}")["error"]["status"] == 400


def read(gateway, ticket):
    return post(gateway, None, "/v1/read", {"ticket": ticket}, headers={"Accept": ARROW})


def plan(gateway, user, sql, **members):
    return ok(post(gateway, user, "/v1/plan", {"sql": sql, **members}))


@pytest.mark.parametrize(("user", "step"), [("otto", 1), ("nora", 3)])
def test_tickets_give_each_row_once_in_order_at_any_gateway(gateway, serve, user, step):
    planned = plan(gateway, user, "SELECT * FROM crowd WHERE id >= $1", params=[9000])
    parts = [ok(read(gateway, ticket)) for ticket in planned["tickets"]]
    assert as_rows(pa.concat_tables(parts)) == [crowd_row(number) for number in range(9000, CROWD, step)]
    assert parts[0].schema == from_arrow(base64.b64decode(planned["schema"])).schema
    other = serve(on=gateway.cr)
    assert [ok(read(other, ticket)) for ticket in planned["tickets"]] == parts


def test_a_row_filter_hides_the_size_of_a_table_from_its_tickets(gateway):
    small, large = (plan(gateway, "nora", f"SELECT id FROM {table}")["tickets"] for table in ["people", "crowd"])
    assert len(small) == len(large) == 8


@pytest.mark.parametrize("sql", ["SELECT count(*) FROM crowd", "SELECT id FROM crowd ORDER BY id LIMIT 2", "SELECT 1"])
def test_any_other_query_has_one_ticket(gateway, sql):
    [ticket] = plan(gateway, "nora", sql)["tickets"]
    assert as_rows(ok(read(gateway, ticket))) == gateway.cr.rows(sql, "nora")


def test_a_ticket_is_sealed_and_is_no_other_credential(gateway):
    [ticket] = plan(gateway, "otto", "SELECT count(*) FROM people WHERE ssn = '900-12-3456'")["tickets"]
    assert not re.search(b"otto|people|900-12", ticket.encode() + base64.urlsafe_b64decode(ticket + "=="))
    middle = len(ticket) // 2
    for forged in [ticket[:-8], ticket[:middle] + "AB"[ticket[middle] == "A"] + ticket[middle + 1 :]]:
        problem(read(gateway, forged), 401)
    problem(query(gateway, {"Authorization": f"Bearer {ticket}"}, "SELECT 1"), 401)
    problem(read(gateway, ok(post(gateway, "otto", "/v1/login"))["token"]), 401)


ROWS = pa.table({"ssn": ["900-12-3456", None], "city": ["Oslo", "Lima"]})
NEW_TABLE = {"schema": base64.b64encode(to_arrow(ROWS[:0])).decode(), "columns": {"ssn": "ssn", "city": "clear"}}


def begin(gateway, user, table, mode="append", **members):
    """The header that is the load's credential."""
    return {"Cloakroom-Load": ok(post(gateway, user, "/v1/loads", {"table": table, "mode": mode, **members}))["load"]}


def send(gateway, load, rows=ROWS):
    return post_arrow(gateway, load, "/v1/loads/parts", rows)


def commit(gateway, load, *parts):
    return post(gateway, load, "/v1/loads/commit", {"parts": [part["part"] for part in parts]})


def new_table(gateway):
    table = f"table_{len(gateway.cr.rows('SHOW TABLES'))}"
    source = gateway.cr.write("one.csv", "ssn,city\n900-98-7654,Rome\n")
    gateway.cr("protect", source, "--table", table, "--no-scan", "--column", "ssn=ssn")
    return table


def test_a_load_shows_nothing_until_its_commit_adds_the_named_parts_once(gateway, serve):
    table = new_table(gateway)
    user = new_user(gateway, f"SELECT, REVEAL, INSERT, DELETE ON {table}", "TOKENIZE ON ELEMENT ssn")
    before, tickets = [("900-98-7654", "Rome")], plan(gateway, user, f"SELECT * FROM {table}")["tickets"]
    load = begin(gateway, user, table)
    parts = [ok(send(at, load)) for at in [gateway, serve(on=gateway.cr), gateway]]
    assert [part["rows"] for part in parts] == [2] * 3
    assert gateway.cr.rows(f"SELECT * FROM {table}", user) == before
    assert [ok(commit(gateway, load, *parts[:2])) for _ in range(2)] == [{"rows": 4}] * 2
    assert Counter(gateway.cr.rows(f"SELECT * FROM {table}", user)) == Counter(before + as_rows(ROWS) * 2)
    assert [row for ticket in tickets for row in as_rows(ok(read(gateway, ticket)))] == before
    assert not re.search(b"900-12-3456|Oslo", gateway.cr.stored_bytes())

    overwrite = begin(gateway, user, table, "overwrite")
    problem(commit(gateway, overwrite, parts[2]), 400)
    ok(commit(gateway, overwrite, ok(send(gateway, overwrite))))
    commit(gateway, load, *parts[:2])
    assert gateway.cr.rows(f"SELECT * FROM {table}", user) == as_rows(ROWS)


def test_a_load_creates_a_table_but_stores_no_sensitive_column_unasked(gateway):
    user = new_user(gateway, "CREATE", "TOKENIZE ON ELEMENT ssn")
    load = begin(gateway, user, "created", **NEW_TABLE)
    part = ok(send(gateway, load))
    assert "created" not in gateway.cr.query("SHOW TABLES")["table"].to_pylist()
    assert ok(commit(gateway, load, part)) == {"rows": 2}
    assert as_rows(gateway.cr.revealed("created")) == as_rows(ROWS)
    assert gateway.cr.rows("SELECT id FROM created JOIN people USING (ssn)") == [(1,)]

    careless = begin(gateway, user, "careless", **NEW_TABLE | {"columns": {"city": "clear"}})
    assert '"ssn"' in problem(send(gateway, careless), 400)
    misspelt = {"table": "careless", "mode": "append"} | NEW_TABLE | {"columns": {"snn": "ssn"}}
    assert "snn" in problem(post(gateway, user, "/v1/loads", misspelt), 400)


@pytest.mark.parametrize(
    ("grants", "table", "mode"),
    [
        (["TOKENIZE ON ELEMENT ssn", "TOKENIZE ON ELEMENT name"], "crowd", "append"),
        (["INSERT ON crowd", "TOKENIZE ON ELEMENT ssn"], "crowd", "append"),
        (["INSERT ON crowd", "TOKENIZE ON ELEMENT ssn", "TOKENIZE ON ELEMENT name"], "crowd", "overwrite"),
        (["CREATE", "TOKENIZE ON ELEMENT ssn", "TOKENIZE ON ELEMENT name"], "crowd", "overwrite"),
        (["TOKENIZE ON ELEMENT ssn"], "missing", "append"),
        (["CREATE"], "missing", "append"),
    ],
)
def test_a_load_needs_each_privilege(gateway, grants, table, mode):
    problem(post(gateway, new_user(gateway, *grants), "/v1/loads", {"table": table, "mode": mode} | NEW_TABLE), 403)


def test_a_load_takes_only_fitting_parts_and_is_authorized_again(gateway):
    table = new_table(gateway)
    user = new_user(gateway, f"INSERT ON {table}", "TOKENIZE ON ELEMENT ssn")
    load = begin(gateway, user, table)
    part = ok(send(gateway, load, ROWS.select(["city", "ssn"])))
    for unfit in [ROWS.select(["city"]), ROWS.append_column("extra", ROWS["ssn"])]:
        problem(send(gateway, load, unfit), 400)
    problem(send(gateway, {"Cloakroom-Load": part["part"]}), 401)
    problem(commit(gateway, load, part, part), 400)
    gateway.cr("sql", f"REVOKE INSERT ON {table} FROM {user}")
    problem(send(gateway, load), 403)
    problem(commit(gateway, load, part), 403)
    assert gateway.cr.rows(f"SELECT count(*) FROM {table}") == [(1,)]


def test_a_load_conflicts_with_a_table_that_was_made_anew(gateway):
    table = new_table(gateway)
    user = new_user(gateway, f"INSERT ON {table}", "TOKENIZE ON ELEMENT ssn", "TOKENIZE ON ELEMENT phone")
    load = begin(gateway, user, table)
    part = ok(send(gateway, load))
    gateway.cr("sql", f"DROP TABLE {table}")
    gateway.cr("protect", "one.csv", "--table", table, "--no-scan", "--column", "ssn=phone")
    gateway.cr("sql", f"GRANT INSERT ON {table} TO {user}")
    problem(commit(gateway, load, part), 409)


def test_a_part_that_is_never_committed_is_deleted_after_two_days(stocked, serve):
    gateway, committed = serve(), stocked.stored_files()
    load = begin(gateway, new_user(gateway, "CREATE", "TOKENIZE ON ELEMENT ssn"), "abandoned", **NEW_TABLE)
    ok(send(gateway, load))
    ok(send(gateway, load))
    old, recent = set(stocked.stored_files()) - set(committed)
    for path in stocked.stored_files():
        os.utime(path, (0, time.time() - 3600 * (47 if path == recent else 49)))
    serve()
    eventually(lambda: not old.exists())
    assert set(stocked.stored_files()) == {*committed, recent}


def test_storage_that_is_out_of_reach_is_a_503_that_names_no_path(stocked, serve):
    gateway = serve()
    (stocked.home / "tables").rename(stocked.home / "away")
    assert str(stocked.home) not in problem(query(gateway, "otto", "SELECT * FROM people"), 503)
