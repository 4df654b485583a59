"""The calls behind the console, without a browser."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from browsers import GUARD, STAFF, logged_in, new_key
from clients import ENDLESS_WORK, PASSWORD, PEOPLE, SSNS, eventually, get, http, new_user, ok, post, problem
from conftest import ROOT

POLICY = {
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "form-action 'self'",
    "frame-ancestors 'none'",
    "base-uri 'none'",
    "require-trusted-types-for 'script'",
}
TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
TREATMENTS = {"ssn": "ssn", "name": "drop", "born": "drop"}


@pytest.fixture(scope="module")
def site(gateway):
    gateway.cr("sql", STAFF)
    return gateway


def upload(client, content, name="people.csv"):
    headers = {"Content-Type": "application/octet-stream"}
    return client.post("/console/uploads", params={"name": name}, content=content, headers=headers)


def preview(client, user):
    """Each column's mark and values."""
    answer = ok(client.post("/console/preview", json={"table": "people", "user": user}))
    columns = enumerate(answer["columns"])
    return {column["name"]: (column["shown_as"], [row[at] for row in answer["rows"]]) for at, column in columns}


def test_every_file_is_served_under_the_policy(site):
    folder = ROOT / "console"
    paths = {f"/console/assets/{path.relative_to(folder)}": path for path in folder.rglob("*.*")}
    with http(site) as client:
        for address, path in (paths | {"/": folder / "index.html"}).items():
            response = client.get(address)
            assert response.content == path.read_bytes(), address
            assert response.headers["Content-Type"].startswith(TYPES[path.suffix])
            assert response.headers["X-Content-Type-Options"] == "nosniff"
            assert set(response.headers["Content-Security-Policy"].split("; ")) == POLICY


@pytest.mark.parametrize("path", ["missing.js", "%2e%2e/Cargo.toml", "..%2fCargo.toml", "lib/%2e%2e/%2e%2e/README.md"])
def test_nothing_else_is_served(site, path):
    assert get(site, f"/console/assets/{path}").status_code == 404


def test_the_cookie_is_hidden_from_scripts_and_other_sites(site):
    response = post(site, GUARD, "/console/login", {"user": "ada", "password": PASSWORD})
    me = ok(response)
    assert me.pop("guard") not in response.headers["Set-Cookie"]
    assert me == {"user": "ada", "is_administrator": True, "may_create": True, "may_audit": False}
    flags = {flag.lower() for flag in response.headers["Set-Cookie"].split("; ")}
    assert flags >= {"httponly", "samesite=strict", "path=/"}
    assert not any(flag.startswith("domain") for flag in flags)


def test_a_failed_login_sets_no_cookie_and_opens_no_box_of_the_browser(site):
    response = post(site, GUARD, "/console/login", {"user": "eve", "password": "wrong"})
    problem(response, 401)
    assert "Set-Cookie" not in response.headers
    assert "Basic" not in response.headers.get("WWW-Authenticate", "")


@pytest.mark.parametrize("path", ["/console/query", "/console/csv", "/v1/sql"])
def test_the_cookie_counts_only_with_its_own_guard(site, path):
    with logged_in(site, "ana") as client, logged_in(site, "ana") as other:
        response = client.post(path, json={"sql": "SELECT 1"})
        assert (response.status_code, response.headers["Cache-Control"]) == (200, "no-store")
        for wrong in ["", "1", other.headers["Cloakroom-Console"]]:
            problem(client.post(path, json={"sql": "SELECT 1"}, headers={"Cloakroom-Console": wrong}), 401)
        del client.headers["Cloakroom-Console"]
        assert client.post(path, json={"sql": "SELECT 1"}).status_code in (401, 403)


def test_another_site_can_neither_log_someone_in_nor_get_leave_to_send_the_header(site):
    response = post(site, None, "/console/login", {"api_key": new_key(site, "ana")})
    assert (response.is_client_error, "Set-Cookie" in response.headers) == (True, False)
    asking = {"Origin": "https://other.invalid", "Access-Control-Request-Headers": "cloakroom-console"}
    with http(site, asking | {"Access-Control-Request-Method": "POST"}) as client:
        assert not any(name.startswith("access-control") for name in client.options("/console/query").headers)


def test_a_session_ends_at_logout_and_when_its_user_is_disabled(site):
    user = new_user(site)
    with logged_in(site, user) as leaving, logged_in(site, user) as staying:
        assert leaving.post("/console/logout", json={}).is_success
        problem(leaving.post("/console/me", json={}), 401)
        assert ok(staying.post("/console/me", json={}))["user"] == user
        site.cr("sql", f"ALTER USER {user} DISABLE")
        problem(staying.post("/console/me", json={}), 401)


def test_the_link_works_once(cr, serve):
    cr("init")
    first, second = serve(), serve()
    tokens = [re.search(r"#setup=(\S+)", gateway.log)[1] for gateway in [first, second]]

    def setup(gateway, token, user):
        return post(gateway, GUARD, "/console/setup", {"token": token, "user": user, "password": PASSWORD})

    for wrong in ["", tokens[0][:-1], tokens[0] + "a"]:
        assert setup(first, wrong, "mallory").is_client_error
    assert setup(first, tokens[0], "operator").is_client_error
    assert ok(setup(first, tokens[0], "ada"))["is_administrator"]
    assert setup(second, tokens[1], "mallory").is_client_error
    assert "#setup" not in serve().log
    cr("sql", "REVOKE ADMIN FROM ada")
    assert setup(first, tokens[0], "mallory").is_client_error
    assert [row[0] for row in cr.rows("SHOW USERS")] == ["ada"]


def test_a_preview_is_the_weaker_of_two_views(site):
    tokens = [ssn for (ssn,) in site.cr.rows("SELECT ssn FROM people")]
    masks = ["***-**-3456", "***-**-7654", None]
    with logged_in(site, new_user(site, "ADMIN", "SELECT ON people", "REVEAL ON people")) as client:
        views = [preview(client, user)["ssn"] for user in ["otto", "sam", "ana"]]
        assert views == [("clear", SSNS), ("mask", masks), ("token", tokens)]
        assert ("income" in preview(client, "nora"), preview(client, "nora")["id"]) == (False, ("clear", ["1", "3"]))
    limited = new_user(site, "ADMIN")
    site.cr("sql", f"GRANT SELECT ON people TO {limited} WHERE id > 1; DENY SELECT ON people (name) TO {limited}")
    with logged_in(site, limited) as client:
        assert preview(client, "otto")["ssn"] == preview(client, "sam")["ssn"] == ("token", tokens[1:])
        both = preview(client, "nora")
        assert (list(both), both["id"]) == (["id", "ssn", "born", "region"], ("clear", ["3"]))


def test_a_preview_of_two_masks_shows_nothing_that_the_previewer_lacks(site):
    user = new_user(site, "ADMIN", "SELECT ON people")
    site.cr("sql", f"GRANT REVEAL ON people (ssn) TO {user} MASKED WITH first(5)")
    with logged_in(site, user) as client:
        assert "3456" not in str(preview(client, "sam")["ssn"])


def test_a_preview_has_a_hundred_rows_and_takes_an_administrator_who_may_select(site):
    def ask(previewer, user):
        with logged_in(site, previewer) as client:
            return client.post("/console/preview", json={"table": "crowd", "user": user})

    administrator = new_user(site, "ADMIN", "SELECT ON crowd")
    assert len(ok(ask(administrator, "otto"))["rows"]) == 100
    problem(ask("otto", "ana"), 403)
    assert ask("ada", "otto").is_client_error
    assert ask(administrator, "eve").is_client_error


def test_an_upload_leaves_no_clear_value_on_disk(cr, serve):
    cr("sql", STAFF)
    gateway = serve()
    secrets = [b"Quillfeather", b"900-12-0007"]
    rows = (f"{number},900-12-{number % 10000:04},Quillfeather {number}\n" for number in range(60_000))
    content = ("id,ssn,note\n" + "".join(rows)).encode()

    def on_disk():
        """With the files that the gateway has open under no name."""
        paths = [*cr.folder.rglob("*"), *Path(f"/proc/{gateway.process.pid}/fd").glob("*")]
        found = b"".join(path.read_bytes() for path in paths if path.is_file())
        assert not any(secret in found for secret in secrets)
        return len(found)

    def in_two_halves():
        yield content[: len(content) // 2]
        on_disk()
        yield content[len(content) // 2 :]

    with logged_in(gateway, "cleo") as client:
        before = on_disk()
        place = f"/console/uploads/{ok(upload(client, in_two_halves()))['upload']}"
        assert on_disk() - before > len(content) // 2, "the search must reach the upload"
        assert ok(client.post(f"{place}/table", json={"table": "t", "columns": {"ssn": "ssn", "note": "clear"}})) == {
            "rows": 60_000
        }
        on_disk()
    assert not any(secret.decode() in gateway.log for secret in secrets)


def test_an_upload_is_its_users_alone_and_lasts_until_it_is_loaded_or_discarded(site):
    with logged_in(site, "cleo") as cleo, logged_in(site, "ada") as ada, logged_in(site, "ana") as ana:
        problem(upload(ana, PEOPLE), 403)
        scan, spare = ok(upload(cleo, PEOPLE)), ok(upload(cleo, PEOPLE))
        assert (scan["elements"], SSNS[0] in str(scan)) == (["ssn"], False)

        def load(client, scan, **changes):
            body = {"table": "mine", "columns": TREATMENTS | changes}
            return client.post(f"/console/uploads/{scan['upload']}/table", json=body)

        assert load(ada, scan, ssn="clear").is_client_error
        problem(load(cleo, scan, name="name"), 403)
        assert load(cleo, scan, born="date").is_client_error
        assert "nmae" in problem(load(cleo, scan, nmae="drop"), 400)
        assert ok(load(cleo, scan)) == {"rows": 3}
        assert cleo.post(f"/console/uploads/{spare['upload']}/discard", json={}).is_success
        assert [load(cleo, gone).is_client_error for gone in [scan, spare]] == [True, True]
    assert site.cr.rows("SELECT count(*) FROM mine") == [(3,)]


@pytest.mark.parametrize(("name", "content"), [("a.parquet", b"PAR1 900-12-3456"), ("a.exe", b"\0\1"), ("a.csv", b"")])
def test_an_unreadable_upload_is_refused_without_its_content(site, name, content):
    with logged_in(site, "cleo") as client:
        assert SSNS[0] not in problem(upload(client, content, name), 400)


def test_a_result_is_cut_by_rows_and_by_size(site):
    def cut(sql):
        answer = ok(client.post("/console/query", json={"sql": sql}))
        return len(answer["rows"]), answer["is_cut"]

    with logged_in(site, "eve") as client:
        assert [cut(f"SELECT * FROM range({rows})") for rows in [10_000, 10_001]] == [(10_000, False), (10_000, True)]
        rows, is_cut = cut("SELECT repeat('x', 100000 + value) FROM range(400)")
        assert (0 < rows < 400, is_cut) == (True, True)


def test_a_stopped_statement_is_never_a_408(stocked, serve):
    """Chromium would send it again."""
    stocked("sql", STAFF)
    patient, hasty = serve(), serve("--statement-timeout", "1s")
    with logged_in(hasty, "ana") as client:
        problem(client.post("/console/query", json={"sql": ENDLESS_WORK}), 504)
    with logged_in(patient, "ana") as ana, logged_in(patient, "ada") as ada, ThreadPoolExecutor() as pool:
        running = pool.submit(ana.post, "/console/query", json={"sql": ENDLESS_WORK})
        [job] = eventually(lambda: ok(ada.post("/v1/sql", json={"sql": "SHOW JOBS"}))["rows"])
        ok(ada.post("/console/query", json={"sql": f"KILL JOB {job['job']}"}))
        problem(running.result(), 409)
