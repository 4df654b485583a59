"""Policy as code: export, apply, check and EXPLAIN ACCESS."""

import pytest
from clients import PASSWORD, ok, post
from conftest import Cloakroom
from teams import COLUMNS, FUTURE, NORTH, PAST, PEOPLE, literal

ODD = """CREATE TABLE "odd; table" ("first name" TEXT PROTECTED WITH name, "a.b" TEXT PROTECTED WITH ssn,
    "SSN" TEXT PROTECTED WITH ssn, "ssn" TEXT PROTECTED WITH ssn, "select" DATE PROTECTED WITH date)"""
POLICY = f"""
    CREATE ROLE analyst; CREATE ROLE "o'neil ""team"" -- x"; GRANT analyst TO "o'neil ""team"" -- x";
    CREATE USER ana PASSWORD '{PASSWORD}' WITH (region = 'it''s; north'); GRANT "o'neil ""team"" -- x" TO ana;
    ALTER USER ana QUOTA LOOKUP 200; GRANT CREATE TO ana; GRANT ADMIN ON ELEMENT ssn TO ana;
    GRANT SELECT ON people TO analyst WHERE region = user_attr('region') OR name = 'a''b;' UNTIL {FUTURE};
    GRANT INSERT, ALTER ON people TO analyst;
    GRANT TOKENIZE ON ELEMENT name TO analyst UNTIL '2999-01-01T12:34:56+02:00';
    GRANT REVEAL ON people (ssn) TO analyst MASKED WITH last(4); GRANT LOOKUP ON people (name) TO analyst;
    DENY SELECT ON people (y) TO ana; DENY REVEAL ON ELEMENT name TO ana;
    GRANT REVEAL ON "odd; table" ("first name", "a.b", "SSN") TO analyst;
    GRANT REVEAL ON "odd; table" ("select") TO analyst MASKED WITH shift(30, BY "a.b");
"""


def export(cr):
    return cr("policy", "export").stdout.decode()


def apply(session, script, rest=""):
    return session(f"APPLY POLICY {literal(script)} {rest}")


def test_an_export_rebuilds_the_policy_in_another_home_and_holds_no_secret(db):
    db(f"{ODD}; {POLICY}")
    script, other = export(db.cr), Cloakroom(db.cr.folder / "other")
    assert [secret for secret in [PASSWORD, "argon2", "SCRAM", db.clear.key] if secret in script] == []
    assert apply(db, script) == []
    assert export(db.cr) == script
    other("init")
    other("sql", f"CREATE TABLE people ({COLUMNS}); {ODD}")
    other("policy", "apply", other.write("policy.sql", script))
    assert export(other) == script
    for listing in ["SHOW GRANTS", "SHOW ROLES"]:
        assert other.rows(listing) == db.cr.rows(listing)
    assert [row[:3] for row in other.rows("SHOW USERS")] == [row[:3] for row in db.cr.rows("SHOW USERS")]


def test_a_dry_run_shows_who_gains_and_loses_what_and_changes_nothing(db):
    same, loser, winner = db.user("SELECT ON people"), db.user("SELECT ON people"), db.user()
    before = export(db.cr)
    script = "".join(f"CREATE USER {name};" for name in ["clear", same.name, winner.name])
    script += (
        f"CREATE ROLE reader; GRANT SELECT ON people TO reader; GRANT reader TO clear, {same.name}, {winner.name};"
    )
    script += "GRANT REVEAL ON ELEMENT ssn TO clear; GRANT REVEAL ON ELEMENT name TO clear"
    changes = apply(db, script, "DRY RUN")
    assert {row[:2] for row in changes} == {(loser.name, "loses"), (winner.name, "gains")}
    assert all("people" in row[2] for row in changes)
    assert winner.name.encode() in db.cr("policy", "apply", db.cr.write("policy.sql", script), "--dry-run").stdout
    assert export(db.cr) == before
    assert apply(db, script) == changes
    assert same.ids() == winner.ids() == [1, 2, 3, 4]
    loser.denied("SELECT * FROM people")
    assert loser("SELECT 1") == [(1,)]
    assert [row[0] for row in db("SHOW ROLES")] == ["reader"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("DENY SELECT ON people (y) TO legal", "loses"),
        ("DENY REVEAL ON people (name) TO legal", "loses"),
        ("GRANT SELECT ON people TO legal", "gains"),
        ("GRANT REVEAL ON people (ssn) TO legal MASKED WITH last(4)", "gains"),
        ("GRANT LOOKUP ON ELEMENT ssn TO legal", "gains"),
        ("GRANT TOKENIZE ON ELEMENT ssn TO legal", "gains"),
        ("GRANT DELETE ON people TO legal", "gains"),
        ("GRANT CREATE TO legal", "gains"),
        ("GRANT ADMIN TO legal", "gains"),
        ("GRANT board TO legal", "gains"),
        ("ALTER USER kim SET region = 'south'", "gains"),
        ("ALTER USER kim DISABLE", "loses"),
        ("GRANT REVEAL ON people (name) TO legal MASKED WITH redact", None),
        (f"GRANT DELETE ON people TO legal UNTIL {PAST}", None),
    ],
)
def test_a_dry_run_compares_what_users_may_really_do(db, change, expected):
    db.user("legal", "SELECT ON people WHERE region = user_attr('region')", "REVEAL ON people (name)", name="kim")
    db("ALTER USER kim SET region = 'north'; CREATE ROLE board; UPDATE people SET _acl = ['board'] WHERE id = 1")
    changes = {row[:2] for row in apply(db, f"{export(db.cr)}\n{change}", "DRY RUN")}
    assert ("kim", expected) in changes if expected else not changes


@pytest.mark.parametrize(
    "line",
    [
        "GRANT SELECT ON peeple TO legal",
        "GRANT REVEAL ON people (snn) TO legal",
        "GRANT SELECT ON people TO leegal",
        "GRANT legal TO legal",
        "GRANT SELECT ON",
        "DROP TABLE people",
        "DELETE FROM people",
        "CREATE API KEY k FOR clear",
        "APPLY POLICY ''",
        "IMPORT XACML '<Policy/>'",
    ],
)
def test_a_script_with_a_mistake_changes_nothing(same_db, line):
    before = same_db("SHOW POLICY")
    script = f"CREATE ROLE legal; CREATE USER clear; CREATE USER fresh; GRANT ADMIN TO fresh; {line}"
    same_db.refused(f"APPLY POLICY {literal(script)}")
    assert same_db("SHOW POLICY") == before


def test_applying_keeps_logins_and_disabled_users_and_the_appliers_own_admin(db):
    admin, off = db.user("ADMIN", name="root"), db.user(name="off")
    db(f"ALTER USER clear PASSWORD '{PASSWORD}'; ALTER USER off DISABLE")
    script = "CREATE USER root; CREATE USER off; CREATE USER clear; GRANT SELECT ON people TO clear, off;"
    admin.refused(f"APPLY POLICY {literal(script)}")
    assert db.people() == PEOPLE
    apply(admin, script + "GRANT ADMIN TO root")
    assert ok(post(db.gateway, "clear", "/v1/login"))["token"]
    assert db.people() == db("SELECT * FROM people")
    assert off.post("SELECT 1").status_code == 401
    apply(admin, script + "GRANT ADMIN TO root; ALTER USER off ENABLE")
    assert off.ids() == [1, 2, 3, 4]


def test_an_owner_whom_the_script_leaves_out_has_no_access(db):
    owner = db.user("CREATE")
    owner("CREATE TABLE t (id INT)")
    apply(db, "")
    for sql in ["SELECT * FROM t", f"GRANT SELECT ON t TO {owner.name}", "DROP TABLE t"]:
        owner.denied(sql)


def test_only_administrators_use_policy_as_code_and_they_can_do_so_remotely(db):
    user = db.user("CREATE", "SELECT ON people", "ADMIN ON ELEMENT ssn")
    for sql in ["SHOW POLICY", "SHOW POLICY AS XACML", "CHECK POLICY", "APPLY POLICY '' DRY RUN", "DROP XACML 'a'"]:
        user.denied(sql)
    remote = db.cr.remote(db.gateway.url, api_key=db.user("ADMIN").key)
    assert export(remote) == export(db.cr)
    remote("policy", "apply", remote.write("policy.sql", export(remote) + "\nDENY SELECT ON people TO clear"))
    db.clear.denied("SELECT * FROM people")
    assert not remote.home.exists()


@pytest.mark.parametrize(
    ("grants", "grantee", "words"),
    [
        (f"GRANT DELETE ON people TO clear UNTIL {PAST}", "clear", "DELETE"),
        ("GRANT SELECT ON people TO legal", "legal", "SELECT"),
        ("GRANT SELECT ON people TO kim WHERE region = 'nroth'", "kim", "nroth"),
        ("GRANT SELECT ON people TO kim WHERE region = user_attr('regoin')", "kim", "regoin"),
        ("GRANT REVEAL ON people (ssn) TO kim", "kim", "REVEAL"),
        ("GRANT UPDATE ON people TO kim", "kim", "UPDATE"),
        ("GRANT legal TO clear; GRANT DELETE ON people TO legal; DENY DELETE ON people TO clear", "legal", "DELETE"),
    ],
)
def test_check_reports_grants_that_match_nothing(db, grants, grantee, words):
    db("CREATE USER kim; CREATE USER sam WITH (region = 'north')")
    db("GRANT SELECT ON people TO sam WHERE region = user_attr('region')")
    db("GRANT SELECT ON people TO sam WHERE name = 'Li'")
    assert db("CHECK POLICY") == []
    db(grants)
    [(found, grant, problem)] = db("CHECK POLICY")
    assert (found, words in grant, bool(problem)) == (grantee, True, True)


def test_check_exits_with_1_when_it_finds_something(db):
    db.cr("policy", "check")
    db("GRANT SELECT ON people TO legal")
    done = db.cr.attempt("policy", "check")
    assert (done.returncode, b"legal" in done.stdout) == (1, True)


def test_explain_access_gives_each_columns_view_and_the_chain_of_roles(db):
    db("CREATE ROLE analyst; CREATE ROLE senior; GRANT analyst TO senior")
    db("GRANT SELECT ON people TO analyst WHERE region = 'north'; GRANT REVEAL ON people (name) TO senior")
    db("GRANT REVEAL ON ELEMENT ssn TO analyst MASKED WITH last(4); DENY SELECT ON people (y) TO senior")
    ana = db.user("senior", name="ana")
    rows, *columns = db("EXPLAIN ACCESS TO people FOR ana")
    assert (rows[0], "region = 'north'" in rows[2], rows[3]) == (None, True, "ana > senior > analyst")
    assert [(column, shown_as, via) for column, shown_as, _, via in columns if column in ["ssn", "name", "y"]] == [
        ("ssn", "mask last(4)", "ana > senior > analyst"),
        ("name", "clear", "ana > senior"),
        ("y", "hidden", "ana > senior"),
    ]
    own = ana("EXPLAIN ACCESS TO people FOR ana")
    assert [row[0] for row in own] == [None, "id", "ssn", "name", "region"]
    assert "north" not in str(own)
    ana.denied("EXPLAIN ACCESS TO people FOR clear")
    db("DENY REVEAL ON people (name) TO ana")
    [(_, shown_as, grant, via)] = [row for row in db("EXPLAIN ACCESS TO people FOR ana") if row[0] == "name"]
    assert (shown_as, grant.split()[0], via) == ("token", "DENY", "ana")


def test_explain_access_covers_views_and_tells_a_stranger_nothing(db):
    db("CREATE VIEW v AS SELECT id, ssn AS number FROM people")
    caller = db.user("SELECT ON v", NORTH, "REVEAL ON people")
    assert ("number", "clear") in [row[:2] for row in db(f"EXPLAIN ACCESS TO v FOR {caller.name}")]
    stranger = db.user(name="eve")
    answers = {
        stranger.refused(f"EXPLAIN ACCESS TO {name} FOR eve").replace(name, "") for name in ["people", "nowhere"]
    }
    assert len(answers) == 1
