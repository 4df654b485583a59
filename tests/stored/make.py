"""make.py FOLDER writes a new example of every stored format there, with the binary that CLOAKROOM_BINARY names.

Run it with the tests' Python. A catalog holds absolute paths, so the work is done in /tmp/example.
"""

import json
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

from clients import bearer, ok, post
from conftest import Cloakroom
from directories import toml
from gateway import Gateway
from teams import Warehouse
from test_oidc import Provider
from test_xacml import importing, rule

WORK = Path("/tmp/example")
PEOPLE = """\
id,ssn,name,born,note,region
1,900-12-3456,Zoë Marlun,1990-05-06,"one, two",north
2,,Li,9999-12-31,"",south
"""
LATER = "3,900-33-3333,Omar Fen,1985-01-15,,north\n4,900-44-4444,Al,1970-01-01,,north\n"
SETUP = f"""
    CREATE MATERIALIZED VIEW regions AS SELECT DISTINCT region FROM people;
    CREATE ROLE analyst; CREATE ROLE legal; CREATE USER ana PASSWORD 'correct horse' WITH (region = 'north');
    GRANT analyst TO ana; ALTER USER ana QUOTA LOOKUP 200;
    GRANT SELECT ON people TO analyst WHERE region = user_attr('region');
    GRANT REVEAL ON people (name, note) TO analyst UNTIL '2999-01-01';
    GRANT REVEAL ON ELEMENT ssn TO analyst MASKED WITH last(4); GRANT LOOKUP ON people (ssn) TO analyst;
    GRANT REVEAL ON people (born) TO legal MASKED WITH shift(30, BY ssn); DENY SELECT ON people (region) TO legal;
    GRANT CREATE TO legal;
    CREATE ELEMENT legacy AS digits (key = '2B7E151628AED2A6ABF7158809CF4F3C', tweak = '39383736353433323130');
    ALTER ELEMENT ssn AUDIT VALUES;
    CREATE TABLE visits (id BIGINT PRIMARY KEY, ssn TEXT PROTECTED WITH ssn, name TEXT PROTECTED WITH name);
    INSERT INTO visits VALUES (1, '900-12-3456', 'Zoë Marlun'), (2, NULL, 'Li'), (3, NULL, NULL);
    UPDATE visits SET _acl = ['legal'] WHERE id = 2; UPDATE visits SET _expires = '2001-01-01' WHERE id = 3;
    CREATE VIEW names AS SELECT name FROM people; GRANT SELECT ON names TO analyst;
    CREATE RESOURCE vpn; GRANT USE ON RESOURCE vpn TO hr_analyst;
    CREATE QUEUE batch WITH (weight = 3, concurrency = 2, memory = 50); GRANT SUBMIT ON QUEUE batch TO analyst;
    {importing(rule("Permit", role="analyst", table="visits", action="select"))}
"""
QUERIES = [
    *(f"SELECT * FROM {table} ORDER BY 1" for table in ["people", "names", "visits"]),
    "SELECT id FROM people WHERE ssn = lookup('900-12-3456')",
]


def fill(cr: Cloakroom) -> None:
    rules = ["--no-scan", *(f"--column={rule}" for rule in ["ssn=ssn", "name=name", "born=date", "note=gcm"])]
    cr("protect", cr.write("people.csv", PEOPLE), "--table=people", *rules)
    cr("protect", cr.write("later.csv", PEOPLE.partition("\n")[0] + "\n" + LATER), "--table=people", "--append")
    cr("scan", "people.csv", "--out=rules.toml")
    (WORK / "files").mkdir()
    for extension in ["parquet", "avro", "orc", "csv", "jsonl"]:
        cr("protect", "people.csv", f"--out=files/encrypted.{extension}", *rules)
        cr("protect", "people.csv", f"--out=files/tokens.{extension}", "--no-encrypt", *rules)
    cr("attach", "lake", "files/encrypted.orc")
    cr("erase", "ssn", stdin="900-44-4444")
    add_source(cr)
    cr("sql", stdin=SETUP)
    cr("export", "SELECT ssn FROM people WHERE id = 1", "--recipient=acme", "--out=acme.csv")
    for rotation in ["--element=ssn", "--element=card", "--files", "--root"]:
        cr("keys", "rotate", rotation)
    cr("keys", "destroy", "element/card", 1, "--abandon-copies")
    expected = {
        "api_key": cr.rows("CREATE API KEY nightly FOR ana")[0][2],
        "seen_by_ana": {sql: json.loads(cr("sql", "--as=ana", "--output=json", sql).stdout) for sql in QUERIES},
    }
    cr.write("expected.json", json.dumps(expected, indent=1, ensure_ascii=False) + "\n")


def add_source(cr: Cloakroom) -> None:
    """Makes the user hr_ana and the role hr_analyst. No gateway polls OIDC, so the home never calls that port again."""
    with Provider() as provider:
        cr("sync", "add", "hr", "-", stdin=toml(provider.settings | {"prefix": "hr_"}))
        with Gateway(cr) as gateway:
            ok(post(gateway, bearer(provider.token()), "/v1/sql", {"sql": "SELECT 1"}))
            gateway.stop()


def interrupt(cr: Cloakroom) -> None:
    """Leaves two rotations that stopped at a file which was away, and a dropped table that a reader held."""
    with Warehouse(cr) as db:
        before = db.files()
        db("CREATE TABLE waiting AS SELECT name FROM people")
        [last] = db.files() - before
        last.rename(WORK / "away")
        for rotation in ["--files", "--element=name"]:
            cr.fails("keys", "rotate", rotation)
        (WORK / "away").rename(last)
        db("CREATE TABLE gone AS SELECT 1 AS n")
        with db.client.stream("POST", "/v1/sql", json={"sql": "SELECT * FROM gone, range(1000000000)"}):
            db("DROP TABLE gone")
            db.gateway.kill()
    cr("verify")


def main(folder: Path) -> None:
    WORK.mkdir()
    try:
        cr = Cloakroom(WORK)
        cr.root_key, cr.extra_environment = WORK / "test-plain.key", {"CLOAKROOM_HOME": WORK / "scrap"}
        cr("init")
        cr.root_key = WORK / "test-sealed.key"
        cr.extra_environment = {"CLOAKROOM_PASSPHRASE": "open sesame", "CLOAKROOM_TOKEN_KEY": WORK / "test-plain.key"}
        fill(cr)
        cr("backup", "backup")
        cr("keys", "rotate", "--root", "--to", WORK / "test-plain.key")
        cr.root_key = WORK / "test-plain.key"
        cr("keys", "rotate", "--root", "--token-key-to=none")
        cr.extra_environment = {}
        interrupt(cr)
        shutil.copytree(WORK, folder, ignore=shutil.ignore_patterns("tmp", "scrap", "later.csv"))
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
