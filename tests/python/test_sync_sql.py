"""Users from PostgreSQL and MariaDB, and the rules that every kind of source shares."""

import contextlib

import pytest
from clients import PASSWORD, Refused, get, problem
from directories import Database, Line, Site, becomes
from servers import DATABASE_PASSWORD, free_ports, share_catalog

pytest_plugins = ["servers", "directories"]

on_both = pytest.mark.parametrize("hr", ["postgres", "mariadb"], indirect=True)
OFTEN = {"reconcile": "200ms"}
LONG_AGO = "2001-01-01 00:00:00"


@pytest.fixture
def hr(request):
    server = request.getfixturevalue(f"{getattr(request, 'param', 'postgres')}_server")
    with contextlib.closing(Database(server)) as database:
        yield database


@pytest.fixture
def line(hr):
    """What the gateway reaches the database through."""
    with Line(hr.port) as line:
        hr.settings["url"] = hr.settings["url"].replace(f":{hr.port}/", f":{line.port}/")
        yield line


def outcome(connection, sql="SELECT id FROM people ORDER BY id"):
    try:
        return [row[0] for row in connection.rows(sql)]
    except Refused:
        return "refused"


def test_each_change_is_enforced_on_an_open_connection(site, hr, connect):
    site.follow(hr)(f"ALTER USER ana PASSWORD '{PASSWORD}'")
    ana = connect(site.gateway, "ana")
    assert outcome(ana) == [1, 2]
    for table, change, where, expected in [
        ("party", "region = 'south'", "id = 1", [3, 4]),
        ("party_role", "valid = false", "party_id = 1", "refused"),
        ("party_role", "valid = true", "party_id = 1", [3, 4]),
        ("party", "region = NULL", "id = 1", []),
        ("party", "valid = false", "id = 1", "refused"),
    ]:
        hr.update(table, change, where)
        becomes(lambda: outcome(ana), expected)
    assert outcome(ana, "SELECT 1") == "refused"


@on_both
def test_a_hire_comes_and_a_leaver_goes_and_their_own_grants_wait_for_them(site, hr):
    site.follow(hr)
    hr.hire(4, "Di")
    becomes(site.allowed, {"ana", "bo", "di"})
    site("GRANT SELECT ON people TO cy")
    cy = site.session("cy")
    hr.update("party", "valid = false", "id = 3")
    becomes(lambda: cy.post("SELECT 1").status_code, 401)
    hr.update("party", "valid = true", "id = 3")
    becomes(lambda: cy.may("SELECT 1"), True)
    assert cy.ids() == [1, 2, 3, 4]


def test_the_command_syncs_once_without_a_gateway(cr, hr):
    cr("init")
    cr("sync", "add", "hr", cr.write("hr.toml", f'kind = "sql"\nurl = "{hr.settings["url"]}"\nprefix = "hr_"\n'))
    cr("sync")
    assert cr.rows("SELECT current_user", "hr_ana") == [("hr_ana",)]
    [source] = cr.query("SHOW SOURCES").to_pylist()
    assert list(source) == ["source", "kind", "users", "roles", "synced", "state", "problem"]
    assert [str(source[column]) for column in ["source", "kind", "users", "roles"]] == ["hr", "sql", "3", "2"]
    assert source["synced"]
    assert source["problem"] is None
    assert b"hr" in cr("sync", "list").stdout

    policy = cr.rows("SHOW USERS"), cr.rows("SHOW ROLES")
    cr("sync", "run", "hr")
    assert (cr.rows("SHOW USERS"), cr.rows("SHOW ROLES")) == policy
    assert DATABASE_PASSWORD.encode() not in cr.stored_bytes()
    assert "nowhere" in cr.fails("sync", "run", "nowhere")
    assert "nowhere" in cr.fails("sync", "remove", "nowhere")


def test_bad_settings_are_refused_without_their_secrets(site, hr):
    for settings, named in [
        ({"kind": "csv"}, "ldap"),
        ({"url": None}, "url"),
        ({"pol": "1s"}, "pol"),
        ({"poll": "soon"}, "at line"),
        ({"may_adopt": "yes"}, "boolean"),
        ({"url": hr.settings["url"].replace("postgres:", "oracle:")}, "url"),
    ]:
        refused = site.define("hr", hr.settings | settings)
        assert refused.returncode == 1, settings
        assert named in refused.stderr
        assert DATABASE_PASSWORD not in refused.stderr
    unclosed = site.cr.write("hr.toml", f'kind = "sql"\nurl = "{hr.settings["url"]}\n')
    assert DATABASE_PASSWORD not in site.cr.fails("sync", "add", "hr", unclosed)
    assert site("SHOW SOURCES") == []


def test_sources_are_for_administrators_and_changing_them_needs_the_root_key(site, hr):
    site.follow(hr).session("ana").denied("SHOW SOURCES")
    remote = site.cr.remote(site.gateway.url, api_key=site.key)
    assert b"hr" in remote("sync", "list").stdout
    for command in [["add", "other", site.cr.folder / "hr.toml"], ["remove", "hr"], ["run", "hr"]]:
        assert "root key" in remote.fails("sync", *command)


def test_removing_a_source_shuts_its_users_out(site, hr):
    ana, local = site.follow(hr).session("ana"), site.user("senior", name="di")
    assert site.allowed() == {"ana", "bo", "di"}
    site.cr("sync", "remove", "hr")
    problem(ana.post("SELECT 1"), 401)
    assert site.allowed() == set()
    assert local("SELECT 1") == [(1,)]
    assert site("SHOW SOURCES") == []
    becomes(site.failing, None)


def test_replacing_the_settings_needs_no_restart_and_keeps_users_as_they_are(site, hr):
    ana = site.follow(hr).session("ana")
    site.add(hr, parties="SELECT * FROM party WHERE id <> 2")
    becomes(site.allowed, {"ana"})
    assert ana.ids() == [1, 2]


@on_both
def test_queries_can_rename_columns_and_give_other_types(site, hr):
    hr("CREATE TABLE staff (code VARCHAR(9), login VARCHAR(9), active VARCHAR(9), grade INT, changed TIMESTAMP NULL)")
    flags = {"true": True, "t": True, "yes": True, "Y": True, "1": True, "N": False, "0": False, None: False}
    for number, flag in enumerate(flags):
        hr.insert("staff", code=f"e{number}", login=f"u{number}", active=flag, grade=number, changed=LONG_AGO)
    parties = "SELECT code AS id, login AS name, active AS valid, grade, changed AS updated_at FROM staff"
    links = "SELECT code AS party_id, 1 AS role_id, 'y' AS valid, changed AS updated_at FROM staff"
    site.add(hr, parties=parties, links=links, attributes=["grade"])
    site.sync()
    site("GRANT USE ON RESOURCE vpn TO analyst")
    users = [f"u{number}" for number in range(len(flags))]
    assert site.allowed(users) == {user for user, is_valid in zip(users, flags.values(), strict=True) if is_valid}
    assert site.session("u3")("SELECT user_attr('grade')") == [("3",)]
    hr("UPDATE staff SET active = 'no', changed = CURRENT_TIMESTAMP WHERE login = 'u3'")
    becomes(lambda: site.allowed(["u3"]), set())


@on_both
def test_a_poll_catches_a_commit_that_is_a_little_late(site, hr):
    site.follow(hr)
    hr.update("party", "valid = false", "id = 2")
    becomes(site.allowed, {"ana"})
    hr("UPDATE party SET valid = false, updated_at = CURRENT_TIMESTAMP(6) - INTERVAL '0.5' SECOND WHERE id = 1")
    becomes(site.allowed, set())


@on_both
def test_a_row_from_the_future_hides_no_later_change(site, hr):
    hr("UPDATE party SET updated_at = '2999-01-01' WHERE id IN (2, 3)")
    site.follow(hr)
    hr.update("party", "valid = false", "id IN (1, 2)")
    becomes(site.allowed, set())


@on_both
def test_a_full_read_catches_deletes_and_very_late_commits(site, hr):
    site.follow(hr, **OFTEN)
    hr.insert("party_role", party_id=3, role_id=1, updated_at=LONG_AGO)
    becomes(site.allowed, {"ana", "bo", "cy"})
    hr("DELETE FROM party_role WHERE party_id = 1")
    becomes(site.allowed, {"bo", "cy"})
    hr("DELETE FROM party WHERE id = 2")
    becomes(site.allowed, {"cy"})
    hr("UPDATE party SET valid = false, updated_at = %s WHERE id = 3", LONG_AGO)
    becomes(site.allowed, set())


def test_changes_while_no_gateway_ran_are_caught_at_the_start(open_site, hr):
    open_site().follow(hr).gateway.kill()
    hr("DELETE FROM party WHERE id = 1")
    hr.hire(4, "di")
    becomes(open_site().allowed, {"bo", "di"})


def test_a_pair_with_several_rows_holds_while_one_is_valid(site, hr):
    hr("ALTER TABLE party_role ADD id serial")
    site.follow(hr).sync()
    hr.insert("party_role", id=50, party_id=1, role_id=1)
    hr.update("party_role", "valid = false", "party_id = 1 AND id <> 50")
    site.sync()
    assert site.allowed() == {"ana", "bo"}
    hr.update("party_role", "party_id = 3", "id = 50")
    becomes(site.allowed, {"bo", "cy"})


def test_roles_nest_deeply_and_in_cycles(site, hr):
    hr("INSERT INTO role (id, name) SELECT n, 'level' || n FROM generate_series(3, 3000) n")
    hr("INSERT INTO party_role (member_role_id, role_id) SELECT n, n - 1 FROM generate_series(3, 3000) n")
    site.follow(hr)("CREATE RESOURCE lab; GRANT USE ON RESOURCE lab TO level3000")
    hr.insert("party_role", party_id=3, role_id=3000)
    becomes(site.allowed, {"ana", "bo", "cy"})
    assert site.allowed(resource="lab") == {"cy"}
    hr("INSERT INTO party_role (member_role_id, role_id) VALUES (1, 3000), (7, 7)")
    becomes(lambda: site.allowed(resource="lab"), {"ana", "bo", "cy"})
    assert {user for user, _, _ in site("SHOW ACCESS TO RESOURCE lab")} == {"ana", "bo", "cy"}
    hr.update("party_role", "valid = false", "member_role_id = 1500")
    becomes(site.allowed, {"ana", "bo"})


def test_a_role_that_goes_loses_its_members_and_keeps_its_grants_and_denials(site, hr):
    site.follow(hr)("DENY USE ON RESOURCE vpn TO senior")
    assert site.allowed() == {"ana"}
    hr.update("role", "valid = false", "id = 1")
    becomes(site.allowed, set())
    hr.update("role", "valid = false", "id = 2")
    site("GRANT USE ON RESOURCE vpn TO bo")
    becomes(site.allowed, {"bo"})
    hr.update("role", "valid = true", "true")
    becomes(site.allowed, {"ana"})


def test_a_new_name_gets_the_grants_denials_and_local_roles(site, hr):
    site.follow(hr)("DENY USE ON RESOURCE vpn TO bo; GRANT USE ON RESOURCE vpn TO legal; GRANT legal TO cy")
    with hr.transaction():
        hr.update("party", "name = name || '2'", "id > 1")
        hr.update("role", "name = 'Data Analysts'", "id = 1")
    site.sync()
    assert site.allowed(["ana", "bo", "bo2", "cy", "cy2"]) == {"ana", "cy2"}
    site('REVOKE USE ON RESOURCE vpn FROM "data analysts"')
    assert site.allowed() == set()


def test_what_was_revoked_under_a_new_name_does_not_return_with_the_old_one(site, hr):
    site.follow(hr)("GRANT USE ON RESOURCE vpn TO cy")
    hr.update("party", "name = 'di'", "id = 3")
    becomes(site.allowed, {"ana", "bo", "di"})
    site("REVOKE USE ON RESOURCE vpn FROM di")
    hr.update("party", "name = 'cy'", "id = 3")
    site.sync()
    assert site.allowed() == {"ana", "bo"}


def test_api_keys_and_tables_go_with_a_renamed_user_and_not_to_the_next_holder_of_the_name(site, hr):
    site.follow(hr)("GRANT CREATE TO cy")
    cy = site.session("cy")
    cy("CREATE TABLE notes (id INT)")
    with hr.transaction():
        hr.update("party", "name = 'di'", "id = 3")
        hr.hire(0, "cy")
    site.sync()
    assert cy("SELECT current_user") == [("di",)]
    assert not site.session("cy").may("DROP TABLE notes")
    assert cy.may("DROP TABLE notes")


def test_a_rename_to_a_name_that_is_taken_loses_nothing(site, hr):
    site.follow(hr)("DENY USE ON RESOURCE vpn TO ana; GRANT USE ON RESOURCE vpn TO cy")
    for ana, cy in [("boss", "bo"), ("ana2", "cy2")]:
        hr.update("party", f"name = CASE id WHEN 1 THEN '{ana}' ELSE '{cy}' END", "id IN (1, 3)")
        site.sync()
    assert site.allowed(["ana2", "bo", "cy2"]) == {"bo", "cy2"}


@pytest.mark.parametrize("at_once", [True, False])
def test_a_namesake_does_not_free_someone_whose_rename_was_refused_of_their_denials(site, hr, at_once):
    site.follow(hr)("DENY USE ON RESOURCE vpn TO ana")
    hr.update("party", "name = CASE id WHEN 1 THEN 'boss' ELSE 'ana' END", "id IN (1, 3)" if at_once else "id = 1")
    site.sync()
    hr.update("party", "name = 'ana'", "id = 3")
    site.sync()
    hr.update("party", "name = 'ana2'", "id = 1")
    site.sync()
    assert site.allowed(["ana2", "bo"]) == {"bo"}
    assert site.session("ana")("SELECT current_user") == [("ana",)]


def test_local_members_follow_a_renamed_role(site, hr):
    site.follow(hr).user("analyst", name="di")
    hr.update("role", "name = 'research'", "id = 1")
    site.sync()
    assert site.allowed() == {"ana", "bo", "di"}
    site("REVOKE USE ON RESOURCE vpn FROM research")
    assert site.allowed() == set()


def test_two_people_who_swap_names_each_keep_what_is_theirs(site, hr):
    site.follow(hr)("CREATE RESOURCE lab; GRANT USE ON RESOURCE lab TO cy")
    hr.update("party", "name = CASE id WHEN 1 THEN 'cy' ELSE 'ana' END", "id IN (1, 3)")
    becomes(site.allowed, {"bo", "cy"})
    assert site.allowed(resource="lab") == {"ana"}


@pytest.mark.parametrize("leaving", ["UPDATE party SET valid = false", "DELETE FROM party"])
def test_a_newcomer_with_a_leavers_name_gets_nothing_of_theirs(site, hr, leaving):
    leaver = site.follow(hr, **OFTEN).session("ana")
    site("CREATE RESOURCE lab; GRANT USE ON RESOURCE lab TO ana")
    with hr.transaction():
        hr(f"{leaving} WHERE id = 1")
        hr.hire(0, "ana")
    site.sync()
    assert site.allowed() == {"ana", "bo"}
    assert site.allowed(resource="lab") == set()
    problem(leaver.post("SELECT 1"), 401)


def test_a_namesake_does_not_displace_someone_who_is_still_there(site, hr):
    ana = site.follow(hr).session("ana")
    hr.insert("party", id=0, name="ANA", region="south")
    site.reports("ana")
    site.sync()
    assert ana.ids() == [1, 2]


def test_a_local_user_or_role_is_not_taken_over_unless_that_is_allowed(site, hr):
    local = site.user(name="di")
    site("CREATE RESOURCE lab; GRANT USE ON RESOURCE lab TO legal")
    hr.hire(4, "di")
    hr.insert("role", id=3, name="legal")
    hr.insert("party_role", party_id=1, role_id=3)
    site.follow(hr).sync()
    assert site.source()["problem"]
    assert site.allowed(resource="lab") == set()
    hr.update("party", "valid = false", "id = 4")
    site.sync()
    assert local("SELECT 1") == [(1,)]

    hr.update("party", "valid = true", "id = 4")
    site.add(hr, may_adopt=True)
    becomes(site.allowed, {"ana", "bo", "di"})
    becomes(lambda: site.allowed(resource="lab"), {"ana"})


def test_a_rename_takes_over_no_local_user_and_nobody_becomes_the_operator(site, hr):
    site.follow(hr)
    hr.update("party", "name = 'boss'", "id = 1")
    hr.hire(4, "operator")
    site.sync()
    assert site.source()["problem"]
    assert site.allowed(["boss"]) == set()
    assert "operator" not in site.names()
    assert site.cr.rows("SELECT user_attr('region')", "boss") == [(None,)]


def test_a_source_cannot_change_another_sources_users_even_if_it_may_adopt(site, hr):
    site.follow(hr)
    links = "SELECT 3 AS party_id, 1 AS role_id, true AS valid, now() AS updated_at"
    site.add(hr, "other", links=links, may_adopt=True)
    becomes(lambda: bool(site.source("other")["problem"]), True)
    assert site.allowed() == {"ana", "bo"}
    site.cr("sync", "remove", "other")
    site.add(hr, "third", links=links, prefix="x_")
    becomes(lambda: "x_cy" in site.names(), True)
    assert site.allowed(["ana", "bo", "cy", "x_cy"]) == {"ana", "bo"}


@pytest.mark.parametrize(
    ("power", "use"),
    [("ADMIN", "SHOW USERS"), ("ADMIN ON ELEMENT ssn", "GRANT REVEAL ON ELEMENT ssn TO cy")],
    ids=["everything", "element"],
)
def test_a_membership_makes_no_administrator_unless_that_is_allowed(site, hr, power, use):
    site.follow(hr)(f"GRANT {power} TO senior; GRANT {power} TO legal; GRANT legal TO analyst")
    users = [site.session("ana"), site.session("bo")]
    assert [user.may(use) for user in users] == [False, False]
    assert site.allowed() == {"ana", "bo"}
    assert not any("ADMIN" in access.upper() for _, access, _ in site("SHOW ACCESS FOR bo"))
    site.add(hr, may_administer=True)
    becomes(lambda: [user.may(use) for user in users], [True, True])
    site.add(hr)
    site("GRANT legal TO ana")
    becomes(lambda: [user.may(use) for user in users], [True, False])


def test_a_sync_does_not_undo_what_an_administrator_did(site, hr):
    site.follow(hr)("ALTER USER ana DISABLE; GRANT USE ON RESOURCE vpn TO legal; GRANT legal TO cy")
    for valid in ["false", "true"]:
        hr.update("party", f"valid = {valid}", "id <> 2")
        site.sync()
    assert site.allowed() == {"bo", "cy"}
    hr.update("party", "valid = false", "id = 1")
    site.sync()
    site.post("ALTER USER ana ENABLE")
    assert site.allowed() == {"bo", "cy"}


def test_an_exported_policy_leaves_the_sources_part_to_it(site, hr):
    script = site.follow(hr).cr("policy", "export").stdout.decode()
    assert "USE ON RESOURCE vpn TO analyst" in script
    assert not any(text in script for text in ["CREATE USER ana", "CREATE ROLE analyst", "GRANT senior TO bo"])
    hr.hire(4, "di")
    becomes(site.allowed, {"ana", "bo", "di"})
    site.cr("policy", "apply", site.cr.write("policy.sql", script))
    assert site.allowed() == {"ana", "bo", "di"}
    assert site.session("ana").ids() == [1, 2]


def test_a_row_that_cannot_be_read_is_reported_and_holds_up_no_other(site, hr):
    site.follow(hr)
    with hr.transaction():
        hr.hire(5, None)
        hr.hire(6, "")
        hr.insert("party_role", party_id=3, role_id=None)
        hr.insert("party_role", party_id=99, role_id=99)
        hr.hire(7, "Zoë O'Neil; --")
        hr.hire(4, "di")
    becomes(site.allowed, {"ana", "bo", "di"})
    becomes(lambda: bool(site.source()["problem"]), True)
    assert site.allowed(["zoë o'neil; --", ""]) == {"zoë o'neil; --"}


@on_both
def test_an_outage_changes_nothing_and_shows_in_the_metrics(site, hr, line):
    assert site.follow(hr, **OFTEN).failing() == 0
    with line.down():
        hr.hire(4, "di")
        becomes(site.failing, 1)
        becomes(lambda: site.metric("age_seconds") >= 1, True)
        assert site.allowed() == {"ana", "bo"}
        said = [site.cr.fails("sync"), site.source()["problem"], site.gateway.log, get(site.gateway, "/metrics").text]
        assert DATABASE_PASSWORD not in "".join(said)
    becomes(site.allowed, {"ana", "bo", "di"})
    becomes(site.failing, 0)


def test_a_stale_source_shuts_out_its_own_users_until_it_is_back(open_site, hr, line):
    site = open_site().follow(hr, max_staleness="2s")
    ana, local = site.session("ana"), site.user("USE ON RESOURCE vpn", name="di")
    with line.down():
        becomes(site.allowed, {"di"})
        assert not ana.may("SELECT 1")
        assert local.may("SELECT 1")
        assert open_site().allowed() == {"di"}
        assert site.cr.fails("sql", "--as", "ana", "SELECT 1")
    becomes(site.allowed, {"ana", "bo", "di"})
    assert ana.ids() == [1, 2]


def test_a_source_that_cannot_be_reached_holds_up_no_other(site, hr):
    site.add(hr, "away", url=hr.settings["url"].replace(f":{hr.port}/", f":{free_ports(1)[0]}/"))
    site.follow(hr)
    hr.hire(4, "di")
    becomes(site.allowed, {"ana", "bo", "di"})
    assert site.failing() == 0


@pytest.mark.parametrize("table", ["party", "role", "party_role"])
def test_an_empty_answer_removes_nothing_until_that_is_allowed(site, hr, table):
    site.follow(hr, **OFTEN)
    hr(f"TRUNCATE {table}")
    becomes(site.failing, 1)
    assert "--allow-removals" in site.cr.fails("sync", "run", "hr")
    assert site.allowed() == {"ana", "bo"}
    site.cr("sync", "run", "hr", "--allow-removals")
    assert site.allowed() == set()
    becomes(site.failing, 0)


def test_losing_over_half_removes_nothing_but_a_leaver_still_goes(site, hr):
    hr("INSERT INTO party (id, name) SELECT n, 'u' || n FROM generate_series(4, 40) n")
    hr("INSERT INTO party_role (party_id, role_id) SELECT n, 1 FROM generate_series(4, 40) n")
    site.follow(hr, **OFTEN)
    hr("DELETE FROM party WHERE id > 20")
    becomes(lambda: site.allowed(["u20", "u21"]), {"u20"})
    hr("DELETE FROM party WHERE id > 9")
    becomes(site.failing, 1)
    hr.update("party", "valid = false", "id = 1")
    becomes(lambda: site.allowed(["ana", "u20"]), {"u20"})


@pytest.mark.parametrize("column", ["valid", "name", "region"])
def test_a_column_that_goes_missing_is_a_problem_and_changes_nothing(site, hr, column):
    ana = site.follow(hr, **OFTEN).session("ana")
    hr(f"ALTER TABLE party RENAME {column} TO other")
    site.reports(column)
    site.sync()
    assert ana.ids() == [1, 2]


def test_several_gateways_on_a_shared_catalog_follow_one_source(cr, hr, postgres_server):
    share_catalog(cr, postgres_server, cr.folder / "tables")
    cr("sql", "CREATE RESOURCE vpn; CREATE USER boss; GRANT ADMIN TO boss")
    cr("sql", "CREATE TABLE people (id INT, region TEXT)")
    [(_, _, key)] = cr.rows("CREATE API KEY boss FOR boss")
    with Site(cr, key) as first, Site(cr, key) as second:
        first.follow(hr, **OFTEN)
        for valid, expected in [("false", {"bo"}), ("true", {"ana", "bo"})] * 3:
            hr.update("party_role", f"valid = {valid}", "party_id = 1")
            becomes(first.allowed, expected)
            becomes(second.allowed, expected)
        first.gateway.kill()
        hr.hire(4, "di")
        becomes(second.allowed, {"ana", "bo", "di"})
