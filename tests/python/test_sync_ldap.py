"""Users from OpenLDAP, which also plays Active Directory's part."""

import os
import subprocess

import psycopg
import pytest
import trustme
from clients import PASSWORD, Postgres, Refused, post, postgres, problem
from conftest import need_program
from directories import ANA, ANALYST, BASE, BO, CY, READER_PASSWORD, SENIOR, Directory, Line, becomes, group, person

pytest_plugins = ["directories"]

WHO = "SELECT current_user, user_attr('l')"


@pytest.fixture
def ldap():
    with Directory() as directory:
        yield directory


def logs_in(site, user, password=PASSWORD):
    return post(site.gateway, (user, password), "/v1/login").is_success


def test_a_user_logs_in_by_bind_and_changes_reach_the_open_connection(site, ldap, connect):
    site.follow(ldap)
    ana = connect(site.gateway, "ana")
    assert ana.rows(WHO) == [("ana", "north")]
    ldap.change(ANA, l="east")
    becomes(lambda: ana.rows(WHO), [("ana", "east")])
    ldap.change(ANA, l=None)
    ldap.change(ANALYST, "delete", member=ANA)
    becomes(site.allowed, {"bo"})
    assert ana.rows(WHO) == [("ana", None)]
    with pytest.raises(Refused):
        ana.rows("SELECT id FROM people")
    ldap.delete(ANA)
    site.sync()
    with pytest.raises(Refused):
        ana.rows(WHO)
    with pytest.raises(Refused):
        connect(site.gateway, "bo", "wrong")


def test_psql_logs_in_users_of_the_directory_and_local_ones(site, ldap):
    site.follow(ldap)("CREATE USER di PASSWORD 'her own'")
    for user, password, printed in [("ana", PASSWORD, "ana\n"), ("di", "her own", "di\n"), ("di", PASSWORD, "")]:
        target = f"host=127.0.0.1 port={site.gateway.postgres_port} user={user} gssencmode=disable"
        command = [need_program("psql"), "-XwAt", target, "-c", "SELECT current_user"]
        done = subprocess.run(command, env=os.environ | {"PGPASSWORD": password}, capture_output=True, text=True)
        assert done.stdout == printed, done.stderr
    site.cr("sync", "remove", "hr")
    with postgres(site.gateway, "di", "her own", require_auth="scram-sha-256") as di:
        assert di.execute("SELECT 1").fetchall() == [(1,)]


def test_an_empty_or_wrong_password_never_passes_even_after_the_right_one(site, ldap):
    site.follow(ldap)
    assert logs_in(site, "ana")
    attempts = [("ana", ""), ("bo", ""), ("ana", "wrong"), ("ana", PASSWORD + "\0"), ("*", PASSWORD), ("di", PASSWORD)]
    attempts += [("reader", READER_PASSWORD), ("analyst", PASSWORD)]
    assert len({problem(post(site.gateway, attempt, "/v1/login"), 401) for attempt in attempts}) == 1
    with pytest.raises(psycopg.OperationalError):
        postgres(site.gateway, "ana", "wrong")
    for secret in [PASSWORD, READER_PASSWORD]:
        assert secret.encode() not in site.cr.stored_bytes() + site.gateway.log.encode()


def test_failed_binds_are_throttled(site, ldap):
    site.follow(ldap)
    assert [post(site.gateway, ("ana", f"guess {n}"), "/v1/login").status_code for n in range(6)] == [401] * 5 + [429]


def test_a_directory_password_does_not_open_a_local_user_of_the_same_name(site, ldap):
    site("CREATE USER cy PASSWORD 'her own'")
    site.follow(ldap).reports("cy")
    assert not logs_in(site, "cy")
    assert logs_in(site, "cy", "her own")


def test_a_user_cannot_trade_the_directorys_password_for_one_that_it_cannot_reset(site, ldap):
    site.follow(ldap)
    with Postgres(site.gateway, "ana") as ana, pytest.raises(Refused):
        ana.rows("ALTER USER ana PASSWORD 'for ever'")


def test_a_remembered_password_does_not_pass_for_the_next_holder_of_the_name(site, ldap):
    site.follow(ldap)("GRANT USE ON RESOURCE vpn TO cy")
    assert logs_in(site, "cy")
    ldap.delete(CY)
    ldap.add(person("cy", userPassword="another"))
    site.sync()
    assert site.allowed() == {"ana", "bo"}
    assert not logs_in(site, "cy")
    assert logs_in(site, "cy", "another")


def test_each_way_to_disable_an_account(site, ldap):
    marks = [
        ("userAccountControl", 514, False),
        ("userAccountControl", 66048, True),
        ("accountExpires", 126_000_000_000_000_000, False),
        ("accountExpires", 190_000_000_000_000_000, True),
        ("accountExpires", 0, True),
        ("accountExpires", 2**63 - 1, True),
        ("nsAccountLock", "TRUE", False),
        ("nsAccountLock", "false", True),
        ("pwdAccountLockedTime", "000001010000Z", False),
    ]
    names = [f"u{number}" for number in range(len(marks))]
    people = [person(name, **{mark: value}) for name, (mark, value, _) in zip(names, marks, strict=True)]
    ldap.add(*people)
    ldap.change(ANALYST, "add", member=[dn for dn, _ in people])
    assert site.follow(ldap).allowed(names) == {name for name, mark in zip(names, marks, strict=True) if mark[2]}
    assert not logs_in(site, "u0")
    assert logs_in(site, "u1")
    ldap.change(people[0][0], userAccountControl=512)
    ldap.change(people[1][0], userAccountControl=66050)
    becomes(lambda: site.allowed(names[:2]), {"u0"})
    assert not logs_in(site, "u1")


def test_members_come_from_each_kind_of_group_however_their_names_are_written(site, ldap):
    comma = f"cn=Fen\\, Omar,ou=people,{BASE}", person("omar", cn="Fen, Omar", sAMAccountName="OFen")[1]
    ldap.add(comma, person("di"), person("eve"))
    unique = group("unique", objectClass="groupOfUniqueNames", member=None, uniqueMember=f"{person('di')[0]}#'01'B")
    posix = group("posix", objectClass="posixGroup", member=None, gidNumber=7, memberUid=["eve", "nobody"])
    ldap.add(unique, posix, group("Domain Users", "UID=CY, OU=People, DC=Example, DC=org", comma[0].upper()))
    ldap.change(ANALYST, "add", member=[unique[0], posix[0], group("domain users")[0]])
    everyone = {"ana", "bo", "cy", "di", "eve", "ofen"}
    site.add(ldap)
    site.sync()
    site("GRANT USE ON RESOURCE vpn TO analyst")
    assert site.allowed([*everyone, "omar"]) == everyone
    assert logs_in(site, "ofen")
    site('DENY USE ON RESOURCE vpn TO "domain users"')
    assert site.allowed(everyone) == everyone - {"cy", "ofen"}


def test_members_that_come_in_ranges_are_all_read(site, ldap):
    """OpenLDAP has no ranges, so the line renames two attributes to what Active Directory would call them."""
    words = {b"member;range=0-0": b"member;x-first-0", b"member;range=1-*": b"seeAlso;x-second"}
    ldap.change(ANALYST, member=f"cn=nobody,{BASE}", **{"member;x-first-0": ANA, "seeAlso;x-second": SENIOR})
    with Line(ldap.port, words) as line:
        assert site.follow(ldap, url=f"ldap://127.0.0.1:{line.port}").allowed() == {"ana", "bo"}


def test_groups_nest_in_a_cycle(site, ldap):
    site.follow(ldap)("CREATE RESOURCE lab; GRANT USE ON RESOURCE lab TO senior")
    assert site.allowed(resource="lab") == {"bo"}
    ldap.change(SENIOR, "add", member=[ANALYST, SENIOR])
    becomes(lambda: site.allowed(resource="lab"), {"ana", "bo"})
    ldap.delete(ANALYST)
    becomes(site.allowed, set())
    assert site.allowed(resource="lab") == {"bo"}


def test_a_renamed_user_or_group_keeps_its_grants(site, ldap):
    site.follow(ldap)("GRANT USE ON RESOURCE vpn TO cy")
    ldap.rename(CY, "uid=di")
    ldap.rename(ANALYST, "cn=research")
    becomes(lambda: "research" in site.names("ROLES"), True)
    assert site.allowed() == {"ana", "bo", "di"}
    assert logs_in(site, "di")


def test_more_entries_than_a_page_are_all_read(site, ldap):
    crowd = [person(f"u{number}") for number in range(1100)]
    ldap.add(*crowd, *(group(f"g{number}") for number in range(510)))
    ldap.change(ANALYST, "add", member=[dn for dn, _ in crowd])
    site.follow(ldap, poll="1h")
    assert [int(site.source()[kind]) for kind in ["users", "roles"]] == [1103, 512]
    assert len(site("SHOW ACCESS TO RESOURCE vpn")) == 1102


def test_filters_and_names_can_be_chosen(site, ldap):
    ldap.change(BO, mail="Bo@Example.org")
    site.add(ldap, user_filter="(l=*)", group_filter="(cn=senior)", user_names=["mail", "uid"], prefix="ad_")
    site.sync()
    assert {name for name in site.names() | site.names("ROLES") if name.startswith("ad_")} == {
        "ad_ana",
        "ad_bo@example.org",
        "ad_senior",
    }
    assert logs_in(site, "ad_ana")


def test_ldaps_checks_the_certificate(site, ldap):
    stranger = site.cr.write("stranger.pem", trustme.CA().cert_pem.bytes())
    for ca_file in [None, str(stranger)]:
        site.add(ldap, url=ldap.tls_url, ca_file=ca_file)
        assert "certificate" in site.cr.fails("sync")
        assert "ana" not in site.names()
    site.follow(ldap, url=ldap.tls_url, ca_file=ldap.ca_file)
    assert logs_in(site, "ana")


def test_an_outage_changes_nothing_and_passes_no_password(site, ldap):
    ana = site.follow(ldap).session("ana")
    with ldap.down():
        becomes(site.failing, 1)
        assert site.allowed() == {"ana", "bo"}
        assert ana.may("SELECT 1")
        assert not logs_in(site, "bo")
    ldap.change(ANALYST, "add", member=CY)
    becomes(site.allowed, {"ana", "bo", "cy"})
    becomes(site.failing, 0)
    assert logs_in(site, "bo")


@pytest.mark.parametrize(
    "mistake",
    [{"password": "wrong"}, {"base": f"ou=gone,{BASE}"}, {"user_filter": "(uid=none)"}, {"group_filter": "(cn=none)"}],
    ids=lambda mistake: next(iter(mistake)),
)
def test_an_error_or_an_empty_answer_removes_nobody(site, ldap, mistake):
    site.follow(ldap).add(ldap, **mistake)
    assert site.cr.fails("sync")
    becomes(site.failing, 1)
    assert site.allowed() == {"ana", "bo"}
