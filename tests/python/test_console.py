"""Each kind of user at the console, in a real browser."""

import contextlib
import csv
import json
import re
import socket

import pytest
from browsers import STAFF, Tab, chromium, new_key
from clients import ENDLESS_WORK, FAILS_LATE, PASSWORD, PEOPLE, SSNS, eventually, new_user
from playwright.sync_api import expect
from test_xacml import policy, rule

READERS_PAGES = ["SQL", "My access", "Queues and jobs"]
SCRIPT = "<script>document.title = 'run'</script>"
IMAGE = "<img src=x onerror=\"document.title = 'run'\">"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def site(gateway):
    gateway.cr("sql", STAFF)
    return gateway


@pytest.fixture
def blank(browser):
    with contextlib.ExitStack() as tabs:
        yield lambda url: tabs.enter_context(Tab(browser, url))


@pytest.fixture
def visit(blank, site):
    return lambda user, place="query": blank(site.url).enter(new_key(site, user), place)


def copy_of_people(site, name):
    site.cr("sql", f"CREATE TABLE {name} AS SELECT * FROM people")
    return name


def test_the_link_makes_the_first_administrator_who_then_opens_every_page(cr, serve, blank):
    cr("init")
    gateway = serve()
    tab = blank(gateway.url)
    tab.page.goto(re.search(r"http\S+#setup=\S+", gateway.log)[0])
    tab.fill({"User name": "first", "New password": PASSWORD, "The same again": "another"})
    assert "setup" not in tab.page.url
    tab.press("Create and log in")
    tab.is_told("differ")
    tab.fill({"The same again": PASSWORD})
    tab.press("Create and log in")
    assert len(tab.links()) == 15
    for title in tab.links():
        tab.go(title)
        assert tab.page.get_by_role("alert").all_inner_texts() == [], title
    tab.sees("No directory is connected")


def test_the_demo_prints_logins_to_its_own_data(cr, blank):
    with cr.start("demo", "--serve", "--http", "127.0.0.1:0") as demo:
        try:
            printed = ""
            while not (password := re.search(r"^  sam +(\S+)", printed, re.MULTILINE)):
                line = demo.stdout.readline().decode()
                assert line, demo.stderr.read()
                printed += line
            tab = blank(re.search(r"Open (http://[\d.:]+)", printed)[1])
            tab.page.goto(tab.url)
            tab.fill({"User name": "sam", "Password": password[1]})
            tab.press("Log in")
            tab.run("SELECT ssn FROM people ORDER BY id")
            assert tab.result() == (["ssn masked"], [["***-**-3456"], ["***-**-9012"]])
            tab.page.close()
        finally:
            demo.kill()


def test_logging_in_and_out_by_keyboard(site, blank):
    tab = blank(site.url)
    tab.page.goto(site.url)
    expect(tab.page.get_by_label("User name")).to_be_focused()
    tab.page.keyboard.type("ana")
    tab.page.keyboard.press("Tab")
    tab.page.keyboard.type("wrong\n")
    expect(tab.page.get_by_role("alert")).to_be_visible()
    tab.page.keyboard.press("ControlOrMeta+a")
    tab.page.keyboard.type(f"{PASSWORD}\n")
    expect(tab.page.get_by_role("heading", level=1)).to_be_focused()
    assert tab.links() == READERS_PAGES
    tab.run("SELECT 'a private literal'")
    tab.result()
    kept = "[document.cookie, ...Object.keys(localStorage), ...Object.keys(sessionStorage)]"
    assert tab.page.evaluate(kept) == ["", "Cloakroom-Console"]
    tab.press("Log out")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("Log in")
    assert ("private" in tab.page.content(), tab.page.evaluate(kept)) == (False, [""])


def test_an_ended_session_keeps_the_work_for_its_own_user_only(site, visit):
    tab = visit("ana")
    for user, draft in [("ana", "SELECT 1"), ("eve", "")]:
        expect(tab.page.get_by_role("heading", level=1)).to_be_focused()
        tab.page.get_by_role("textbox", name="SQL").fill("SELECT 1")
        tab.context.clear_cookies()
        tab.page.keyboard.press("Control+Enter")
        tab.sees("Your session has ended")
        tab.log_in(new_key(site, user))
        expect(tab.page.get_by_role("banner")).to_contain_text(user)
        expect(tab.page.get_by_role("textbox", name="SQL")).to_have_value(draft)


@pytest.mark.parametrize(("user", "mark"), [("ana", "token"), ("sam", "masked"), ("otto", "clear")])
def test_a_reader_sees_each_column_marked(site, visit, user, mark):
    tab = visit(user)
    tables = tab.page.get_by_role("region", name="Tables")
    tables.get_by_text("people").click()
    expect(tables.get_by_role("listitem").filter(has_text="ssn")).to_contain_text(mark)
    tables.get_by_role("button", name="Show 100 rows").click()
    headings, rows = tab.result()
    assert (headings[1], headings[-1].split()[0]) == (f"ssn {mark}", "region")
    assert [row[1] for row in rows] == [ssn or "NULL" for (ssn,) in site.cr.rows("SELECT ssn FROM people", user)]
    assert (SSNS[0] in tab.page.content()) == (user == "otto")


def test_a_reader_is_refused_what_is_not_theirs(visit):
    tab = visit("ana")
    tab.run("GRANT REVEAL ON people TO ana")
    tab.is_told("ana is not an administrator")
    tab.go("My access")
    expect(tab.row("grants", "SELECT ON people")).to_contain_text("reader")
    tab.page.goto(f"{tab.url}/#/users")
    tab.sees("This page is not on your ticket")
    visit("eve").sees("No table has been shared with you")


def test_markup_in_cells_and_names_is_only_text(site, visit):
    table, role, column = "<b>t</b>", '<i>"r"</i>', SCRIPT
    site.cr("sql", f'CREATE TABLE "{table}" ("{column}" TEXT); CREATE ROLE "<i>""r""</i>"')
    cells = ", ".join("('{}')".format(cell.replace("'", "''")) for cell in [SCRIPT, IMAGE])
    site.cr("sql", f'INSERT INTO "{table}" VALUES {cells}; GRANT SELECT ON "{table}" TO ada, "<i>""r""</i>"')
    tab = visit("ada")
    tab.main.get_by_text(table).click()
    tab.press("Show 100 rows")
    headings, rows = tab.result()
    assert (headings[0].startswith(column), rows) == (True, [[SCRIPT], [IMAGE]])
    assert list(csv.reader(tab.download())) == [[column], [SCRIPT], [IMAGE]]
    tab.run(f'SELECT "{IMAGE.replace(chr(34), "")}" FROM "{table}"')
    tab.is_told("<img")
    tab.go("Who sees what")
    tab.fill({"Table": table})
    tab.press(f"{role}, {column}: visible")
    tab.dialog.get_by_label("hidden").check()
    tab.answer(column, "Apply")
    expect(tab.page.get_by_role("button", name=f"{role}, {column}: hidden")).to_be_focused()
    for title in ["Entitlement graph", "Roles"]:
        tab.go(title)
        tab.sees(role)
        assert tab.main.locator("script, img, b, i").count() == 0
    site.cr("sql", f'DROP TABLE "{table}"')


def test_a_million_rows_are_paged_and_download_whole(visit):
    tab = visit("ana")
    tab.run("""SELECT value, '=1+1' AS "@formula" FROM range(1000000) ORDER BY value""")
    tab.sees("The first 10,000 rows")
    assert (len(tab.result()[1]), tab.size() < 2000) == (100, True)
    tab.press("Last rows")
    assert tab.result()[1][-1] == ["9999", "=1+1"]
    tab.page.get_by_role("textbox", name="SQL").fill("-- typed meanwhile")
    lines = tab.download()
    assert (len(lines), lines[0], lines[-1]) == (1_000_001, "value,'@formula", "999999,'=1+1")


def test_a_refusal_is_told_even_if_its_dialog_has_been_closed(visit):
    tab, held = visit("ada", "roles"), []
    tab.page.route("**/console/query", lambda route: held.append(route))
    tab.press("New role")
    expect(tab.dialog).to_be_visible()
    tab.page.keyboard.type("reader\n")
    tab.page.keyboard.press("Escape")
    expect(tab.page.locator("dialog")).to_have_count(0)
    # Playwright calls a route's handler only during another call.
    eventually(lambda: tab.size() and held)[0].continue_()
    tab.is_told("reader")


def test_a_download_that_breaks_is_not_saved(visit):
    tab, downloads = visit("ana"), []
    tab.page.on("download", downloads.append)
    tab.run(FAILS_LATE)
    tab.press("Download CSV")
    tab.is_told("broke off")
    assert downloads == []


def test_a_script_that_writes_is_confirmed_and_never_run_twice(site, visit):
    tab = visit("cleo")
    tab.run("CREATE TABLE notes (n INT); INSERT INTO notes VALUES (1); SELECT * FROM notes")
    assert tab.result()[1] == [["1"]]
    expect(tab.page.get_by_role("button", name="Download CSV")).to_have_count(0)
    for verb, sql in [
        ("DELETE", "/* ; where */ delete FROM notes"),
        ("UPDATE", "UPDATE notes SET n = (SELECT 2 WHERE true)"),
    ]:
        tab.run(sql)
        expect(tab.dialog).to_contain_text(f"{verb} without WHERE")
        tab.page.keyboard.press("Enter")
        expect(tab.page.locator("dialog")).to_have_count(0)
    assert site.cr.rows("SELECT * FROM notes") == [(1,)]
    tab.run("DROP TABLE notes")
    tab.answer("Run this?", "Run it")
    tab.sees("dropped the table notes")


def test_a_job_is_cancelled_by_its_user_or_killed_by_an_administrator(visit):
    reader, administrator = visit("ana"), visit("ada", "jobs")
    job = administrator.row("jobs", "ana")

    def jobs_are(count):
        administrator.press("Refresh")
        return job.count() == count

    reader.run(ENDLESS_WORK)
    eventually(lambda: jobs_are(1))
    reader.press("Cancel")
    reader.sees("Cancelled.")
    eventually(lambda: jobs_are(0))
    reader.press("Run")
    eventually(lambda: jobs_are(1))
    job.get_by_role("button", name="Priority").click()
    administrator.answer("The priority of job", "Set", {"Priority": "-7"})
    expect(job.get_by_role("cell", name="-7", exact=True)).to_be_visible()
    job.get_by_role("button", name="Kill").click()
    administrator.answer("Kill job", "Kill")
    # A browser would send the statement again if the answer were a 408.
    reader.is_told(re.compile("kill|cancel"))
    administrator.press("New queue")
    administrator.answer("New queue", "Create", {"Name": "batch", "Weight": "3"})
    administrator.press("Edit queue batch")
    administrator.answer("The queue batch", "Save", {"Most jobs at once": "2"})
    expect(administrator.row("queues", "batch").get_by_role("cell")).to_have_text(
        ["batch", "0", "0", "3", "2", "100%", "Edit"]
    )


def test_a_creator_uploads_shares_and_makes_a_view(site, visit):
    tab, reader = visit("cleo", "upload"), new_user(site)
    assert set(tab.links()) == {*READERS_PAGES, "Upload a file", "Tables and views"}
    tab.page.get_by_label("Choose a file").set_input_files(site.cr.write("New Hires.csv", PEOPLE))
    expect(tab.page.get_by_label("Store ssn as")).to_have_value("ssn")
    tab.press("Protect and store")
    tab.is_told("Choose how to store “name”")
    tab.fill({"Store name as": "drop", "Store born as": "clear"})
    tab.press("Protect and store")
    tab.answer("Leave sensitive columns unprotected?", "Store them unprotected")
    tab.sees("Stored 3 rows in new_hires")
    tab.fill({"Role or user": reader, "Only rows where": "ssn = '900-12-3456'"})
    tab.press("Grant")
    tab.is_told("not an administrator of the element ssn")
    tab.fill({"Only rows where": "true; DROP TABLE new_hires"})
    tab.press("Grant")
    tab.is_told("semicolon")
    tab.fill({"Only rows where": "region IN ('south', '; DROP')"})
    tab.press("Grant")
    tab.sees(f"Shared with {reader}")
    [row] = site.cr.query("SELECT * FROM new_hires", reader).to_pylist()
    assert ("name" in row, row["ssn"] in SSNS, row["id"]) == (False, False, 2)

    tab.press("Upload another file")
    tab.page.get_by_label("Choose a file").set_input_files(site.cr.write("more.csv", PEOPLE))
    tab.press("Discard")
    tab.answer("Discard this upload?", "Discard")
    tab.go("Tables and views")
    tab.press("New view")
    tab.answer("New view", "Create", {"Name": "northern", "Query": "SELECT id FROM new_hires WHERE region = 'north'"})
    tab.press("Share northern")
    tab.answer("Share northern", "Grant", {"Role or user": "eve"})
    assert site.cr.rows("SELECT id FROM northern ORDER BY id", "eve") == [(1,), (3,)]
    tab.press("Drop northern")
    tab.answer("Drop the view northern?", "Drop")
    expect(tab.row("tables", "northern")).to_have_count(0)


def test_an_upload_can_be_stopped_on_its_way_and_while_it_is_loaded(site, visit):
    tab, source = visit("cleo", "upload"), site.cr.write("slow.csv", "n\n1\n")
    tab.page.route(re.compile("name=endless|/table$"), lambda _: None)
    tab.page.get_by_label("Choose a file").set_input_files(site.cr.write("endless.csv", PEOPLE))
    expect(tab.page.get_by_role("progressbar", name="Upload")).to_be_visible()
    tab.press("Cancel")
    tab.page.get_by_label("Choose a file").set_input_files(source)
    with tab.page.expect_request("**/table"):
        tab.press("Protect and store")
    with tab.page.expect_event("requestfailed"):
        tab.press("Discard")
        tab.answer("Discard this upload?", "Discard")
    tab.sees("Choose a file")
    expect(tab.page.get_by_role("alert")).to_have_count(0)


def test_an_administrator_makes_elements_and_takes_tokenize_only_if_they_choose(site, visit):
    tab = visit(new_user(site, "ADMIN"), "upload")
    source = site.cr.write("members.csv", PEOPLE.replace("born", "Birth Date"))
    tab.page.get_by_label("Choose a file").set_input_files(source)
    tab.fill({"Store income as": "integer"})
    tab.page.get_by_label("Grant me TOKENIZE").uncheck()
    tab.press("Protect and store")
    tab.is_told("TOKENIZE")
    tab.page.get_by_label("Grant me TOKENIZE").check()
    tab.press("Protect and store")
    tab.sees("Stored 3 rows in members")
    assert [row[2] for row in site.cr.rows("DESCRIBE members")] == [None, "ssn", "name", "birth_date", "income", None]
    tab.press("Upload another file")
    tab.page.get_by_label("Choose a file").set_input_files(site.cr.write("members.2.csv", source.read_text()))
    tab.press("Protect and store")
    tab.answer("Add the rows to members?", "Add the rows")
    tab.sees("Stored 3 rows in members")
    assert site.cr.rows("SELECT count(*) FROM members") == [(6,)]


def test_an_xacml_policy_is_attached_and_detached(site, visit):
    tab, user = visit("ada", "xacml"), new_user(site)
    tab.press("Upload a policy")
    expect(tab.dialog).to_be_visible()
    tab.fill({"Policy file": site.cr.write("bad.xml", policy(rule("Deny", table="peeple")))})
    tab.press("Attach")
    tab.is_told("peeple")
    source = site.cr.write("ours.xml", policy(rule("Permit", user=user, table="people"), name="it's ours"))
    tab.answer("Upload a policy", "Attach", {"Policy file": source})
    tab.answer("The policy is attached", "Close")
    assert site.cr.rows("SHOW TABLES", user) == [("people", "stored")]
    tab.press("Detach it's ours")
    tab.answer("Detach this policy?", "Detach")
    tab.sees("No policy is attached")
    assert site.cr.rows("SHOW TABLES", user) == []


def test_the_grid_changes_what_a_role_sees(site, visit):
    table, user = copy_of_people(site, "gridded"), new_user(site)
    site.cr("sql", f"CREATE ROLE desk; GRANT desk TO {user}; GRANT REVEAL ON {table} (name) TO desk")
    tab = visit("ada", f"grid?table={table}")

    def cell(column):
        return tab.page.get_by_role("button", name=f"desk, {column}:")

    def change(column, choice, shown, fields=None):
        cell(column).click()
        tab.dialog.get_by_role("radio", name=choice).check()
        tab.answer("desk sees", "Apply", fields)
        expect(cell(column)).to_contain_text(shown)
        return site.cr.query(f"SELECT * FROM {table}", user).to_pydict()

    expect(cell("name")).to_contain_text("adds a reveal")
    token = change("rows", "all rows", "all rows")["ssn"][0]
    assert change("rows", "some rows", "some rows", {"Only rows where": "region = 'north'"})["id"] == [1, 3]
    assert change("ssn", "clear", "clear")["ssn"][0] == SSNS[0]
    assert change("ssn", "masked", "masked last(2)", {"Characters": "2"})["ssn"][0] == "***-**-**56"
    assert "ssn" not in change("ssn", "hidden", "hidden")
    assert change("ssn", "token", "token")["ssn"][0] == token
    site.cr("sql", f"GRANT REVEAL ON {table} TO desk UNTIL '2999-01-01'")
    tab.page.reload()
    seen = change("ssn", "masked", "masked last(4)")
    assert (seen["ssn"][0], seen["income"][0]) == ("***-**-3456", 52000)
    ends = {row[4]: row[7] for row in site.cr.rows("SHOW GRANTS FOR desk")}
    assert ends["ssn"] == ends["income"] == "2999-01-01T00:00:00Z"
    site.cr("sql", "GRANT REVEAL ON ELEMENT ssn TO desk")
    tab.page.reload()
    assert change("ssn", "token", "token")["ssn"][0] == token

    tab.page.keyboard.press("ArrowDown")
    tab.page.keyboard.press("Enter")
    tab.dialog.get_by_role("radio", name="masked").check()
    tab.fill({"Mask": "year"})
    tab.press("Apply")
    tab.is_told("year")
    assert "name" in [row[4] for row in site.cr.rows("SHOW GRANTS FOR desk") if row[1] == "GRANT"]


def test_the_grid_takes_awkward_names_as_names(site, visit):
    """The grant on `home` does not reach `home.city`, so a change there must not spread it to `home.street`."""
    table, role, user = "element", "o'neil\\; --", new_user(site)
    names = ["home", "home.city", "home.street", 'x"); DROP TABLE people; --', "To"]
    quoted = ['"{}"'.format(name.replace('"', '""')) for name in names]
    site.cr(
        "sql",
        f"""CREATE TABLE "{table}" ({", ".join(f"{name} TEXT PROTECTED WITH name" for name in quoted)});
        INSERT INTO "{table}" VALUES ({", ".join(["'Li'"] * len(names))});
        CREATE ROLE "{role}"; GRANT "{role}" TO {user}; GRANT SELECT ON "{table}" TO "{role}";
        GRANT REVEAL ON "{table}" (home) TO "{role}";""",
    )
    tab = visit("ada", f"grid?table={table}")
    for column, choice in [("home.city", "masked"), (names[3], "clear"), ("To", "hidden")]:
        cell = tab.page.get_by_role("button", name=f"{role}, {column}:")
        cell.click()
        tab.dialog.get_by_role("radio", name=choice).check()
        tab.answer(column, "Apply")
        expect(cell).to_contain_text(choice)
    shown = [row[3] for row in site.cr.rows(f'DESCRIBE "{table}"', user)]
    assert shown == ["clear", "mask last(4)", "token", "clear"]
    tab.go("Roles")
    tab.press(f"Grants of {role}")
    for name in ["home.city", names[3]]:
        tab.row("grants", f"({name})").get_by_role("button", name="Revoke").click()
        tab.answer("Revoke this?", "Revoke")
        expect(tab.row("grants", f"({name})")).to_have_count(0)


def test_a_preview_shows_no_more_than_the_previewer_may_see(site, visit):
    site.cr("sql", "CREATE VIEW ids AS SELECT id FROM people; GRANT SELECT ON ids TO nora")
    tab = visit(new_user(site, "ADMIN"), "preview?table=people&user=nora")
    tab.press("Grant myself SELECT")
    tab.answer("Let yourself read people?", "Grant")
    headings, rows = tab.result()
    assert ([row[0] for row in rows], headings[1], len(headings)) == (["1", "3"], "ssn token", 5)
    tab.sees("nora sees more of ssn")
    expect(tab.row("columns", "income")).to_contain_text("DENY SELECT")
    assert SSNS[0] not in tab.page.content()
    tab.fill({"Table": "ids"})
    tab.press("Preview")
    tab.sees("A view has no preview")
    tab.fill({"Table": "people", "User": "eve"})
    tab.press("Preview")
    tab.sees("eve may not read people")


def test_the_graph_traces_the_path_behind_an_access(site, visit):
    user = "abe"  # Early in the alphabet, so on the first page of paths whatever other tests have granted.
    site.cr("sql", f"CREATE USER {user}; CREATE ROLE senior; GRANT reader TO senior; GRANT senior TO {user}")
    tab = visit("ada", "graph")
    picture = tab.page.get_by_role("group", name="Entitlement graph")
    for focus, path, first in [
        (user, "people", user),
        ("table people", f"{user} > senior > reader", user),
        ("senior", "people", None),
    ]:
        tab.fill({"Centre on": focus})
        tab.press("Show")
        tab.sees(re.compile(f"(What|Who can reach) {focus.split()[-1]}"))
        tab.row("paths", path).get_by_role("button", name="Trace").click()
        names = [name for name in [first, "senior", "reader", "people"] if name]
        expect(picture.locator(".node.lit > text")).to_have_text(names)
        expect(picture.locator(".edge.lit")).to_have_count(len(names) - 1)
    picture.get_by_role("button", name="role reader").press("Enter")
    tab.sees("What reader can reach")


def test_an_administrator_manages_users_roles_and_keys(site, visit):
    tab, password = visit("ada", "roles"), "it's $1; -- all"
    tab.press("New role")
    tab.answer("New role", "Create", {"Name": "night shift"})
    tab.go("Users")
    tab.press("New user")
    tab.answer("New user", "Create", {"Name": "kim", "Password": password, "Kind": "CREATE", "Role": "night shift"})
    tab.fill({"Find users": "kim"})
    tab.press("Attribute of kim")
    tab.answer("Set an attribute", "Set", {"Attribute": "region", "Value": "north"})
    expect(tab.row("users", "kim")).to_contain_text("region = north")
    kim = site.cr.remote(site.url, user="kim", password=password)
    assert kim.rows("SELECT user_attr('region')") == [("north",)]
    tab.press("Grants of kim")
    tab.press("Revoke CREATE from kim")
    tab.answer("Revoke this?", "Revoke")
    tab.answer("Grants of kim", "Close")
    assert [row[2:4] for row in site.cr.rows("SHOW GRANTS FOR kim")] == [("ROLE", "night shift")]

    tab.go("API keys")
    tab.press("New API key")
    tab.answer("New API key", "Create", {"Name": "a nightly", "Acts as the user": "kim"})
    program = site.cr.remote(site.url, api_key=tab.dialog.get_by_label("Key", exact=True).input_value())
    tab.answer("The key a nightly", "Close")
    assert program.rows("SELECT current_user") == [("kim",)]
    tab.press("Revoke a nightly")
    tab.answer("Revoke the key", "Revoke")
    assert program.fails("sql", "SELECT 1")

    tab.go("Users")
    tab.press("Disable kim")
    tab.answer("Disable kim?", "Disable")
    assert kim.fails("sql", "SELECT 1")
    tab.press("Drop kim")
    tab.answer("Drop kim?", "Drop")
    expect(tab.row("users", "kim")).to_have_count(0)


def test_an_auditor_searches_the_log_and_sees_reveals_counted(site, visit):
    user = new_user(site, "SELECT ON people", "REVEAL ON people")
    site.cr("sql", "--as", user, "SELECT ssn FROM people; SELECT id FROM people; SELECT name FROM people")
    site.cr.fails("sql", "--as", user, "SHOW USERS")
    tab = visit("aud", "audit")
    assert tab.links() == [*READERS_PAGES, "Audit log"]
    tab.fill({"User": user, "Outcome": "denied", "Period": "1 hour"})
    tab.press("Search")
    expect(tab.page.get_by_role("img", name=re.compile("^2 reveals since"))).to_be_visible()
    expect(tab.row("records", user)).to_contain_text(["SHOW USERS"])
    tab.fill({"Outcome": "started", "Table": "people"})
    tab.press("Search")
    tab.row("records", "people.ssn").get_by_role("button", name="Details").click()
    tab.answer("Record", "Close")
    tab.fill({"Ending today, or on": "2020-01-01"})
    tab.press("Search")
    tab.sees("No record matches")
    tab.go("SQL")
    tab.run("DELETE FROM audit_log WHERE sequence = 1")
    tab.is_told("nobody can write to audit_log")
    tab.run("SHOW KEYS")
    tab.is_told("The policy does not allow this")


def test_an_administrator_opens_the_log_and_rotates_a_key(site, visit):
    site.cr("sql", "CREATE ELEMENT badge AS digits")
    tab = visit(new_user(site, "ADMIN"), "audit")
    tab.press("Grant myself SELECT")
    tab.answer("Let yourself read audit_log?", "Grant")
    expect(tab.row("records", "GRANT SELECT ON audit_log").first).to_be_visible()
    tab.go("Key ages")
    tab.press("Rotate element/badge")
    tab.answer("Rotate element/badge?", "Rotate")
    expect(tab.row("keys", "element/badge")).to_contain_text(["old", "current"])


def test_an_administrator_is_told_of_a_directory_that_is_down(site, visit):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"postgres://reader:secret@127.0.0.1:{refusing.getsockname()[1]}/hr"
        site.cr("sync", "add", "hr", site.cr.write("hr.toml", f'kind = "sql"\nurl = "{url}"\n'))
        eventually(lambda: site.cr.rows("SHOW SOURCES")[0][5] == "failing")
        tab = visit("ada", "sources")
        expect(tab.row("sources", "failing")).to_contain_text("never")
        assert "secret" not in tab.page.content()
        site.cr("sync", "remove", "hr")
    tab.press("Refresh")
    tab.sees("No directory is connected")


def test_a_thousand_columns_are_paged(site, visit):
    names = [f"c{number}" for number in range(1000)]
    source = site.cr.write("wide.csv", ",".join(names) + "\n" + (",".join(map(str, range(1000))) + "\n") * 100)
    tab = visit("ada", "upload")
    tab.page.get_by_label("Choose a file").set_input_files(source)
    tab.sees("1–50 of 1,000 columns")
    tab.fill({"Find columns": "c998", "Store c998 as": "drop"})
    tab.press("Protect and store")
    tab.main.get_by_role("link", name="See who sees what").click()
    tab.press("Last columns")
    expect(tab.table("Access to wide").get_by_role("rowheader").last).to_have_text("c999")
    assert tab.size() < 3000
    tab.go("SQL")
    tab.run("SELECT * FROM wide")
    tab.sees("1–30 of 999 columns")
    assert tab.size() < 8000
    tab.fill({"Find columns": "c99"})
    assert tab.result()[1][0] == ["99", *(str(number) for number in range(990, 1000) if number != 998)]


def test_a_hundred_thousand_users_are_paged(site, blank):
    """The gateway's lists are padded on their way, since this is about the page."""
    names = [f"extra{number}" for number in range(100_000)]
    padding = {
        "SHOW USERS": [{"name": name, "roles": "reader"} for name in names],
        "SHOW GRANTS": [{"grantee": name, "effect": "GRANT", "privilege": "ROLE", "on": "reader"} for name in names],
    }

    def pad(route):
        if (sql := route.request.post_data_json["sql"]) in padding:
            route.fulfill(body=json.dumps({"rows": site.cr.query(sql).to_pylist() + padding[sql]}))
        else:
            route.continue_()

    tab = blank(site.url)
    tab.page.route("**/v1/sql", pad)
    tab.enter(new_key(site, "ada"), "users").sees(re.compile(r"1–50 of 100,0\d\d users"))
    tab.fill({"Find users": "extra99999"})
    tab.table("users").get_by_role("link", name="extra99999").click()
    tab.page.get_by_role("button", name="role reader").click()
    tab.sees(re.compile(r"and 99,9\d\d more"))
    assert tab.size() < 1000
