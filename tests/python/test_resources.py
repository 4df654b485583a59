"""Named resources, `POST /v1/check` and `SHOW ACCESS`."""

import pytest
from clients import bearer, get, ok, post, problem
from directories import becomes
from teams import FUTURE, PAST

pytest_plugins = ["directories"]


@pytest.fixture
def office(site):
    """Ana holds `staff` through two roles, Bo is a contractor on the staff, and Cy has nothing."""
    site(
        "CREATE ROLE staff; CREATE ROLE senior; CREATE ROLE contractor;"
        "CREATE USER ana; CREATE USER bo; CREATE USER cy;"
        "GRANT staff TO senior, bo; GRANT senior TO ana; GRANT contractor TO bo; GRANT USE ON RESOURCE vpn TO staff"
    )
    return site


def check(session, **question):
    return session.client.post("/v1/check", json={"resource": "vpn"} | question)


def test_a_check_follows_each_change_at_once_at_every_gateway(office, open_site):
    other = open_site()
    for change, expected in [
        ("DENY USE ON RESOURCE vpn TO contractor", {"ana"}),
        ("GRANT USE ON RESOURCE vpn TO bo, cy", {"ana", "cy"}),
        ("REVOKE DENY USE ON RESOURCE vpn FROM contractor", {"ana", "bo", "cy"}),
        ("ALTER USER bo DISABLE", {"ana", "cy"}),
        ("REVOKE staff FROM senior", {"cy"}),
        ("GRANT staff TO senior; DROP USER cy; CREATE USER cy", {"ana"}),
        ("DROP ROLE senior; CREATE ROLE senior; GRANT staff TO senior", set()),
        (f"GRANT USE ON RESOURCE vpn TO ana UNTIL {PAST}; GRANT USE ON RESOURCE vpn TO cy UNTIL {FUTURE}", {"cy"}),
        (f"DENY USE ON RESOURCE vpn TO cy UNTIL {PAST}", {"cy"}),
        ("DROP RESOURCE vpn; CREATE RESOURCE vpn", set()),
    ]:
        office(change)
        assert (office.allowed(), other.allowed()) == (expected, expected), change


def test_a_grant_that_runs_out_ends_with_no_change_to_the_catalog(office):
    [(soon,)] = office("SELECT CAST(now() + INTERVAL '2 seconds' AS TEXT)")
    office(f"GRANT USE ON RESOURCE vpn TO cy UNTIL '{soon}'")
    office.allowed()
    becomes(office.allowed, {"ana", "bo"})


def test_only_a_user_is_ever_allowed(office):
    assert office.allowed(["ana", "nobody", "staff", "senior", "boss", "operator", ""]) == {"ana"}
    assert ok(check(office, user="ANA", resource="VPN")) == {"allowed": True}


def test_who_may_ask_about_whom(office):
    office("CREATE RESOURCE lab")
    ana, server = office.session("ana"), office.user("CHECK ON RESOURCE vpn")
    assert [ok(check(ana)), ok(check(ana, user="ana")), ok(check(ana, resource="lab"))] == [
        {"allowed": allowed} for allowed in [True, True, False]
    ]
    assert len({problem(check(ana, user=user), 403).replace(user, "") for user in ["cy", "nobody"]}) == 1
    assert [ok(check(server, user=user))["allowed"] for user in ["ana", "cy", server.name]] == [True, False, False]
    problem(check(server, user="ana", resource="lab"), 403)
    office(f"DENY CHECK ON RESOURCE vpn TO {server.name}")
    problem(check(server, user="ana"), 403)
    problem(post(office.gateway, None, "/v1/check", {"user": "ana", "resource": "vpn"}), 401)
    scoped = ok(office.client.post("/v1/login?scope=tokenize"))["token"]
    assert post(office.gateway, bearer(scoped), "/v1/check", {"user": "ana", "resource": "vpn"}).is_client_error


def test_a_malformed_question_is_an_error_and_never_about_the_caller(office):
    assert "vnp" in problem(check(office, user="ana", resource="vnp"), 400)
    ana = office.session("ana")
    for question in [{"resource": None}, {"usr": "cy"}, {"user": 7}, {"resource": "people"}]:
        problem(check(ana, **question), 400)
    assert "/v1/check" in ok(get(office.gateway, "/openapi.json"))["paths"]


def test_resources_are_for_administrators_to_make_and_grant(office):
    ana = office.user("CHECK ON RESOURCE vpn", name="ana")
    for sql in ["CREATE RESOURCE lab", "DROP RESOURCE vpn", "GRANT USE ON RESOURCE vpn TO cy"]:
        ana.denied(sql)
    assert "vpn" in office.refused("CREATE RESOURCE vpn")
    for sql in ["DROP RESOURCE lab", "GRANT USE ON RESOURCE lab TO cy", "SHOW ACCESS TO RESOURCE lab"]:
        assert "lab" in office.refused(sql)
    for grant in [
        "SELECT ON RESOURCE vpn TO cy",
        "SUBMIT ON RESOURCE vpn TO cy",
        "USE ON people TO cy",
        "USE ON ELEMENT ssn TO cy",
        "USE ON RESOURCE vpn TO cy WHERE false",
    ]:
        assert office.refused(f"GRANT {grant}")
    office("CREATE RESOURCE people; CREATE RESOURCE default; DROP RESOURCE people; DROP RESOURCE default")
    assert [row[0] for row in office("SHOW RESOURCES")] == ["vpn"]
    assert office.allowed() == {"ana", "bo"}


def test_a_resource_a_table_and_a_queue_of_one_name_share_no_grants(office):
    office("CREATE QUEUE vpn; CREATE TABLE vpn (id INT); GRANT SELECT ON vpn TO cy; GRANT SUBMIT ON QUEUE vpn TO cy")
    assert office.allowed() == {"ana", "bo"}
    office("DROP QUEUE vpn; DROP TABLE vpn")
    assert office.allowed() == {"ana", "bo"}


def test_an_exported_policy_keeps_grants_on_resources_and_queues(office):
    office("DENY USE ON RESOURCE vpn TO contractor; CREATE QUEUE batch; GRANT ADMINISTER ON QUEUE batch TO ana")
    before, script = office("SHOW GRANTS"), office.cr.write("policy.sql", office.cr("policy", "export").stdout)
    office("GRANT USE ON RESOURCE vpn TO cy; REVOKE ADMINISTER ON QUEUE batch FROM ana")
    assert b"vpn" in office.cr("policy", "apply", script).stdout
    assert office("SHOW GRANTS") == before
    assert office.allowed() == {"ana"}


def test_show_access_gives_what_is_in_force_and_the_chain_of_roles(office):
    office(f"DENY USE ON RESOURCE vpn TO contractor; GRANT USE ON RESOURCE vpn TO cy UNTIL {PAST}")
    office("GRANT SELECT ON people TO senior; GRANT TOKENIZE ON ELEMENT ssn TO ana")
    office("CREATE QUEUE batch; GRANT SUBMIT ON QUEUE batch TO staff")
    assert ok(office.post("SHOW ACCESS FOR ana"))["columns"] == ["user", "access", "via"]
    of_ana = {access: via for _, access, via in office("SHOW ACCESS FOR ana")}
    assert of_ana == {
        "GRANT USE ON RESOURCE vpn TO staff": "ana > senior > staff",
        "GRANT SUBMIT ON QUEUE batch TO staff": "ana > senior > staff",
        "GRANT SELECT ON people TO senior": "ana > senior",
        "GRANT TOKENIZE ON ELEMENT ssn TO ana": "ana",
    }
    assert office("SHOW ACCESS TO RESOURCE vpn") == [
        ("ana", "GRANT USE ON RESOURCE vpn TO staff", "ana > senior > staff"),
        ("bo", "DENY USE ON RESOURCE vpn TO contractor", "bo > contractor"),
    ]
    for target, users in [("people", "ana clear"), ("ELEMENT ssn", "ana clear"), ("QUEUE batch", "ana bo")]:
        assert {row[0] for row in office(f"SHOW ACCESS TO {target}")} == set(users.split())
    assert office("SHOW ACCESS FOR cy") == []
    office("ALTER USER ana DISABLE")
    assert "ana" not in {row[0] for row in office("SHOW ACCESS TO RESOURCE vpn")}
    for sql in ["SHOW ACCESS FOR nobody", "SHOW ACCESS TO nothing", "SHOW ACCESS TO QUEUE nothing"]:
        assert "no" in office.refused(sql)


def test_users_see_their_own_grants_and_nothing_that_is_hidden_from_them(office):
    office("CREATE TABLE merger (id INT); DENY SELECT ON merger TO ana; DENY SELECT ON people (name) TO ana")
    office("GRANT SELECT ON people TO ana WHERE region <> 'westmark'; GRANT REVEAL ON people (name) TO ana")
    ana = office.session("ana")
    own = ana("SHOW ACCESS FOR ana")
    assert ("ana", "GRANT USE ON RESOURCE vpn TO staff", "ana > senior > staff") in own
    assert not any(hidden in str(own) for hidden in ["merger", "name", "westmark"])
    for what in ["FOR bo", "FOR nobody", "TO people", "TO merger", "TO nothing", "TO RESOURCE vpn"]:
        ana.denied(f"SHOW ACCESS {what}")
