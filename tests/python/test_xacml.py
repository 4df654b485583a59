"""XACML: attached policies, the export, and the conformance cases."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from teams import FUTURE, NORTH, PAST, PEOPLE, literal

URN, TYPE = "urn:oasis:names:tc:xacml:", "http://www.w3.org/2001/XMLSchema#"
SUBJECT = f"{URN}1.0:subject-category:access-subject"
ATTRIBUTES = {
    "user": (SUBJECT, f"{URN}1.0:subject:subject-id"),
    "role": (SUBJECT, f"{URN}2.0:subject:role"),
    "table": (f"{URN}3.0:attribute-category:resource", f"{URN}1.0:resource:resource-id"),
    "action": (f"{URN}3.0:attribute-category:action", f"{URN}1.0:action:action-id"),
    "now": (f"{URN}3.0:attribute-category:environment", f"{URN}1.0:environment:current-dateTime"),
}
STATEMENTS = {
    "select": "SELECT count(*) FROM people",
    "insert": "INSERT INTO people (id) SELECT 9 WHERE false",
    "update": "UPDATE people SET y = 0 WHERE false",
    "delete": "DELETE FROM people WHERE false",
    "alter": "VACUUM people",
}


def value(text, kind="string"):
    return f'<AttributeValue DataType="{TYPE}{kind}">{text}</AttributeValue>'


def designator(name, kind="string"):
    category, identifier = ATTRIBUTES.get(name, (SUBJECT, name))
    names = f'Category="{category}" AttributeId="{identifier}"'
    return f'<AttributeDesignator {names} DataType="{TYPE}{kind}" MustBePresent="false"/>'


def call(function, *arguments):
    return f'<Apply FunctionId="{URN}1.0:function:{function}">{"".join(arguments)}</Apply>'


def at_least(name, kind, least):
    return call(
        f"{kind}-greater-than-or-equal", call(f"{kind}-one-and-only", designator(name, kind)), value(least, kind)
    )


def rule(effect, condition="", extra="", **target):
    match = f'<AnyOf><AllOf><Match MatchId="{URN}1.0:function:string-equal">{{}}</Match></AllOf></AnyOf>'
    matches = "".join(match.format(value(text) + designator(name)) for name, text in target.items())
    condition = condition and f"<Condition>{condition}</Condition>"
    return f'<Rule RuleId="rule" Effect="{effect}"><Target>{matches}</Target>{condition}{extra}</Rule>'


def policy(*rules, name="ours", algorithm="deny-overrides"):
    names = f'PolicyId="{name}" Version="1.0" RuleCombiningAlgId="{URN}3.0:rule-combining-algorithm:{algorithm}"'
    return f'<Policy xmlns="{URN}3.0:core:schema:wd-17" {names}><Target/>{"".join(rules)}</Policy>'


def importing(*rules, **options):
    return f"IMPORT XACML {literal(policy(*rules, **options))}"


def allowed(session):
    return {action for action, sql in STATEMENTS.items() if session.may(sql)}


def test_a_permit_is_a_grant_on_all_rows_that_reveals_nothing(db):
    db("CREATE ROLE counsel; GRANT legal TO counsel")
    lawyer, desk, other = db.user("counsel"), db.user("legal", NORTH), db.user()
    source = db.cr.write("ours.xml", policy(rule("Permit", role="LEGAL", table="People", action="Select")))
    db.cr("policy", "import", source)
    assert lawyer("SELECT * FROM people") == desk("SELECT * FROM people") == db("SELECT * FROM people")
    assert [row[0] for row in lawyer("SHOW TABLES")] == ["people"]
    assert "ours" in str(db(f"EXPLAIN ACCESS TO people FOR {lawyer.name}"))
    assert (allowed(lawyer), allowed(other)) == ({"select"}, set())
    db(importing(rule("Permit", user=other.name)))
    assert (allowed(lawyer), allowed(other)) == (set(), set(STATEMENTS))
    db(f"DENY DELETE ON people TO {other.name}; UPDATE people SET _acl = ['legal'] WHERE id = 1")
    assert (other.ids(), "delete" in allowed(other)) == ([2, 3, 4], False)
    db.cr("policy", "detach", "ours")
    assert allowed(other) == set()
    assert "no XACML policy" in db.cr.fails("policy", "detach", "ours")


def test_a_permit_does_not_spread_a_reveal_that_a_filter_limits(db):
    db("GRANT SELECT ON people TO legal WHERE region = 'north'; GRANT REVEAL ON ELEMENT name TO legal")
    desk = db.user("legal")
    db(importing(rule("Permit", user=desk.name, table="people")))
    assert desk("SELECT id, name FROM people") == [(1, "Ana Bel"), (2, "Li"), (3, None), (4, None)]
    desk.denied("SELECT detokenize('name', token(name)) FROM people")


@pytest.mark.parametrize("action", STATEMENTS)
def test_a_deny_beats_every_grant_and_every_other_policy(db, action):
    user = db.user("SELECT, INSERT, UPDATE, DELETE, ALTER ON people")
    db(importing(rule("Permit"), name="all") + ";" + importing(rule("Deny", table="people", action=action)))
    assert allowed(user) == ({"insert", "alter"} if action == "select" else set(STATEMENTS) - {action})


def test_a_deny_holds_for_owners_views_tickets_and_loads(db):
    owner = db.user("CREATE", "SELECT, INSERT ON people")
    owner("CREATE TABLE t (id INT); CREATE VIEW v AS SELECT id FROM people")
    db(f"CREATE VIEW w AS SELECT id FROM people; GRANT SELECT ON w TO {owner.name}")
    [ticket, *_] = owner.tickets("SELECT id FROM people")
    db(importing(rule("Deny", table="people"), *(rule("Deny", action=name) for name in ["create", "alter", "drop"])))
    for sql in ["SELECT * FROM v", "SELECT * FROM w", "CREATE TABLE u (a INT)", "ALTER TABLE t ADD COLUMN a INT"]:
        owner.denied(sql)
    owner.denied("DROP TABLE t")
    owner.denied("DROP VIEW v")
    assert owner.client.post("/v1/read", json={"ticket": ticket}).status_code == 403
    assert owner.client.post("/v1/loads", json={"table": "people", "mode": "append"}).status_code == 403
    assert owner.ids("t") == []


def test_attributes_are_read_as_their_type_and_indeterminate_denies(db):
    users = {level: db.user("SELECT ON people" if level != "10" else "legal") for level in ["10", "9", "high", None]}
    db("; ".join(f"ALTER USER {user.name} SET level = {literal(level)}" for level, user in users.items()))
    db(importing(rule("Permit", at_least("level", "integer", 10), action="select")))
    assert [allowed(user) for user in users.values()] == [{"select"}, {"select"}, set(), set()]


@pytest.mark.parametrize(("start", "actions"), [(PAST, set()), (FUTURE, {"select"})])
def test_a_policy_sees_the_time(db, start, actions):
    db(importing(rule("Deny", at_least("now", "dateTime", f"{start[1:-1]}T00:00:00Z"))))
    assert allowed(db.clear) == actions


def test_a_permit_with_an_obligation_denies_and_advice_is_ignored(db):
    advice = '<AdviceExpressions><AdviceExpression AdviceId="smile" AppliesTo="Permit"/></AdviceExpressions>'
    duty = '<ObligationExpression ObligationId="send-mail" FulfillOn="Permit"/>'
    db(importing(rule("Permit", extra=advice)))
    assert allowed(db.clear) == set(STATEMENTS)
    answer = db.post(importing(rule("Permit", extra=f"<ObligationExpressions>{duty}</ObligationExpressions>")))
    assert (answer.is_success, "send-mail" in answer.text, allowed(db.clear)) == (True, True, set())


def test_version_2_is_imported_too(db):
    match = f'<ActionMatch MatchId="{URN}1.0:function:string-equal">{value("delete")}'
    match += (
        f'<ActionAttributeDesignator AttributeId="{ATTRIBUTES["action"][1]}" DataType="{TYPE}string"/></ActionMatch>'
    )
    text = f"""<Policy xmlns="{URN}2.0:policy:schema:os" PolicyId="old"
        RuleCombiningAlgId="{URN}1.0:rule-combining-algorithm:first-applicable"><Target/>
        <Rule RuleId="a" Effect="Deny"><Target><Actions><Action>{match}</Action></Actions></Target></Rule>
        <Rule RuleId="b" Effect="Permit"/></Policy>"""
    db(f"IMPORT XACML {literal(text)}")
    assert allowed(db.user()) == set(STATEMENTS) - {"delete"}


def nested(depth):
    return call("not", nested(depth - 1)) if depth else value("true", "boolean")


REFUSED = {
    "peeple": policy(rule("Deny", table="peeple")),
    "read": policy(rule("Deny", action="read")),
    "AttributeSelector": policy(rule("Deny", call("string-is-in", value("a"), '<AttributeSelector Path="/a"/>'))),
    "Variable": policy(rule("Deny", '<VariableReference VariableId="a"/>')),
    "rfc822Name": policy(rule("Deny", call("rfc822Name-match", value("a"), value("a")))),
    "hexBinary": policy(rule("Deny", call("hexBinary-equal", value("00", "hexBinary"), value("00", "hexBinary")))),
    "coin-toss": policy(rule("Deny"), algorithm="coin-toss"),
    "Effect": policy(rule("Maybe")),
    "Conditon": policy(rule("Permit", extra=f"<Conditon>{value('false', 'boolean')}</Conditon>")),
    "PolicyIdReference": f"""<PolicySet xmlns="{URN}3.0:core:schema:wd-17" PolicySetId="a" Version="1"
        PolicyCombiningAlgId="{URN}3.0:policy-combining-algorithm:deny-overrides"><Target/>
        <PolicyIdReference>b</PolicyIdReference></PolicySet>""",
    "64": policy(rule("Deny", nested(70))),
    "deep": policy(rule("Deny", '<Apply FunctionId="/>"><!-- </a> -->' * 50_000 + "</Apply>" * 50_000)),
    "4 MiB": policy(rule("Deny"), " " * (4 << 20)),
    "XML": policy(rule("Deny"))[:-3],
    "DTD|DOCTYPE": '<!DOCTYPE Policy [<!ENTITY a "people">]>' + policy(rule("Deny", table="&a;")),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_evaluator_cannot_express_is_refused_by_name(same_db, name):
    assert re.search(name, same_db.cr.fails("policy", "import", same_db.cr.write("bad.xml", REFUSED[name])))


def test_attached_policies_are_part_of_policy_as_code(db):
    user = db.user("CREATE")
    user.denied(importing(rule("Permit")))
    db("CREATE TABLE t (id INT);" + importing(rule("Permit", table="people", action="select"), rule("Deny", table="t")))
    assert db("CHECK POLICY") == []
    script = db.cr("policy", "export").stdout.decode()
    assert (user.name, "loses") in [row[:2] for row in db("APPLY POLICY ''")]
    assert allowed(user) == set()
    db(f"APPLY POLICY {literal(script)}")
    assert allowed(user) == {"select"}
    db("DROP TABLE t;" + importing(rule("Permit", action="read"), name="other"))
    assert sorted(re.search("ours|other", str(row))[0] for row in db("CHECK POLICY")) == ["other", "ours"]


def test_the_export_gives_the_same_access_as_the_grants(db):
    db('CREATE ROLE "a<&>b"; GRANT legal TO "a<&>b"; GRANT SELECT, UPDATE ON people TO legal')
    db('GRANT ALTER ON people TO "a<&>b"; CREATE TABLE t (id INT)')
    users = [
        db.user('"a<&>b"'),
        db.user("legal", "DENY UPDATE ON people", f"DELETE ON people UNTIL {FUTURE}", f"INSERT ON people UNTIL {PAST}"),
        db.user("legal", f"DENY SELECT ON people UNTIL {PAST}", "SELECT ON t"),
        db.user("CREATE", "INSERT ON people"),
    ]

    def access():
        made = [user.may(f"CREATE TABLE t{next(db.numbers)} (id INT)") for user in users]
        return [(allowed(user), user.may("SELECT * FROM t")) for user in users], made

    text = db.cr("policy", "export", "--xacml", "--tables-only").stdout.decode()
    before, script = access(), db.cr("policy", "export").stdout.decode()
    memberships = [line for line in script.splitlines() if not re.search(" ON |GRANT CREATE", line)]
    db(f"APPLY POLICY {literal(chr(10).join(memberships))}")
    assert access() == ([(set(), False)] * 4, [False] * 4)
    db(f"IMPORT XACML {literal(text)}")
    assert access() == before


@pytest.mark.parametrize(
    ("grant", "name", "left_out"),
    [
        (NORTH, "WHERE", False),
        ("DENY SELECT ON people (y)", "DENY SELECT", False),
        ("REVEAL ON people (ssn)", "REVEAL", True),
        ("LOOKUP ON people (ssn)", "LOOKUP", True),
        ("TOKENIZE ON ELEMENT ssn", "TOKENIZE", True),
        ("ADMIN", "ADMIN", True),
    ],
)
def test_what_the_export_cannot_express_is_refused_by_name(db, grant, name, left_out):
    db("DROP USER clear")
    assert "PolicyId" in str(db("SHOW POLICY AS XACML"))
    user = db.user(grant)
    assert all(word in db.refused("SHOW POLICY AS XACML") for word in [name, user.name])
    assert db.may("SHOW POLICY AS XACML TABLES ONLY") == left_out
    assert len(db.ids()) == len(PEOPLE)


def conformance_cases(corpus, cr):
    for folder in sorted((corpus / "xacml/3.0").glob("II*")):
        yield f"3.0/{folder.name}", *(folder / f"{part}.xml" for part in ["Policy", "Request", "Response"])
    old = corpus / "xacml/2.0"
    for request in sorted(old.glob("requests/*Request.xml")):
        name = request.name.removesuffix("Request.xml")
        policies = sorted(old.glob(f"policies/{name}Policy*.xml"))
        if name == "IIA002":  # It presumes an attribute repository that knows the subject's role.
            role = f'<Attribute AttributeId="{URN}1.0:example:attribute:role" DataType="{TYPE}string">'
            role += "<AttributeValue>Physician</AttributeValue></Attribute></Subject>"
            request = cr.write(request.name, request.read_text().replace("</Subject>", role))
        if len(policies) > 1:  # The standard combines root policies in this way.
            names = (
                f'PolicySetId="roots" PolicyCombiningAlgId="{URN}1.0:policy-combining-algorithm:only-one-applicable"'
            )
            roots = "".join(path.read_text().partition("?>")[2] for path in policies)
            wrapped = f'<PolicySet xmlns="{URN}2.0:policy:schema:os" {names}><Target/>{roots}</PolicySet>'
            policies = [cr.write(f"{name}.xml", wrapped)]
        yield f"2.0/{name}", policies[0], request, old / f"responses/{name}Response.xml"


def test_the_conformance_cases_are_decided_as_published_or_refused(cr, corpus):
    def verdict(case):
        _, source, request, response = case
        done = cr.attempt("policy", "decide", source, request)
        if done.returncode:
            assert cr.fails("policy", "import", source).split(":")[-1] == done.stderr.split(":")[-1]
            return "refused"
        published = re.search(r"<Decision>(\w+)", response.read_text())[1]
        return "right" if re.match(r"\w+", done.stdout.decode())[0] == published else "wrong"

    cr("init")
    cases = list(conformance_cases(corpus, cr))
    with ThreadPoolExecutor(2) as pool:
        verdicts = dict(zip((case[0] for case in cases), pool.map(verdict, cases), strict=True))
    others = {name: found for name, found in verdicts.items() if found != "right"}
    print(Counter(verdicts.values()), others)
    assert len(cases) == 292
    assert "wrong" not in others.values(), others
    assert len(others) <= len(cases) * 0.05, others
