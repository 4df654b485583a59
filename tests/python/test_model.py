"""Seeded random policies, against a model that first materializes what each user may see."""

import re
from dataclasses import dataclass, replace
from random import Random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from teams import FUTURE, PAST, grant, in_order, literal, values

SEEDS = range(8)
CELLS = {
    "region": ["north", "south", "east", None],
    "y": [1, 2, 3, 20, None],
    "note": ["1", "2", "3", "not a number", None],
    "ssn": ["900-11-1111", "900-22-1111", "800-33-3333", "800-44-4444", None],
    "phone": ["555-867-5309", "444-867-5309", "555-000-1234", None],
}
PROTECTED = ["ssn", "phone"]
FILTERS = {
    None: lambda row, region: True,
    "region = 'north'": lambda row, region: row["region"] == "north",
    "region = user_attr('region')": lambda row, region: row["region"] == region,
    "y < 20": lambda row, region: row["y"] in [1, 2, 3],
    "ssn LIKE '900%' OR y IS NULL": lambda row, region: (row["ssn"] or "").startswith("900") or row["y"] is None,
    "id % 2 = 0": lambda row, region: row["id"] % 2 == 0,
}
# The best view comes first.
VIEWS = {
    None: lambda value: value,
    "last(4)": lambda value: re.sub(r"\d", "*", value[:-4]) + value[-4:],
    "redact": lambda value: "****",
}


@dataclass(frozen=True)
class Grant:
    grantee: str
    action: str
    column: str | None = None
    where: str | None = None
    mask: str | None = None
    until: str | None = None

    def sql(self, table):
        clauses = {"WHERE": self.where, "MASKED WITH": self.mask, "UNTIL": self.until}
        rest = "".join(f" {word} {text}" for word, text in clauses.items() if text)
        return grant(f"{self.action} ON {table}{f' ({self.column})' if self.column else ''}{rest}", self.grantee)


class Model:
    def __init__(self, db, seed, prefix):
        self.db, self.chance, self.table = db, Random(seed), f"{prefix}{seed}"
        pick, some = self.chance.choice, self.chance.sample
        self.roles = [f"{self.table}_role{number}" for number in range(4)]
        self.regions = {f"{self.table}_user{number}": pick(CELLS["region"][:3]) for number in range(4)}
        self.held = {role: some(self.roles[:n], min(n, pick([0, 1]))) for n, role in enumerate(self.roles)}
        self.held |= {user: some(self.roles, pick([1, 2])) for user in self.regions}
        names, ends = list(self.held), [None] * 6 + [PAST, FUTURE]
        grants = [Grant(name, "SELECT", where=pick(list(FILTERS))) for name in some(names, 6)]
        grants += [Grant(name, "REVEAL", pick([*PROTECTED, None]), mask=pick(list(VIEWS))) for name in some(names, 5)]
        grants += [Grant(name, "DENY SELECT", pick([*CELLS, None])) for name in some(names, 2)]
        grants += [Grant(pick(names), "DENY REVEAL", pick(PROTECTED))]
        self.grants = [replace(each, until=pick(ends)) for each in grants]
        self.rows = [self.random_row(number) for number in range(16)]
        self.tokens = {
            (name, value): db(f"SELECT tokenize('{name}', '{value}')")[0][0]
            for name in PROTECTED
            for value in CELLS[name][:-1]
        }
        protected = ", ".join(f"{name} TEXT PROTECTED WITH {name}" for name in PROTECTED)
        script = [f"CREATE TABLE {self.table} (id BIGINT PRIMARY KEY, region TEXT, y BIGINT, note TEXT, {protected})"]
        script += [f"CREATE ROLE {role}" for role in self.roles]
        script += [f"CREATE USER {user} WITH (region = '{region}')" for user, region in self.regions.items()]
        script += [grant(role, name) for name, roles in self.held.items() for role in roles]
        db("; ".join(script + [each.sql(self.table) for each in self.grants]))
        self.sessions = [db.user(f"UPDATE, DELETE ON {self.table}", name=user) for user in self.regions]

    def random_row(self, number):
        overrides = {
            "_acl": self.chance.choice([None] * 6 + [self.chance.sample(self.roles, size) for size in range(3)]),
            "_expires": self.chance.choice([None] * 8 + [PAST, FUTURE]),
        }
        return {"id": number} | {name: self.chance.choice(cells) for name, cells in CELLS.items()} | overrides

    def store(self, rows):
        script = [f"DELETE FROM {self.table}", f"VACUUM {self.table}"]
        for part in [rows[:7], rows[7:]]:
            script += [f"INSERT INTO {self.table} {values([row[name] for name in ['id', *CELLS]] for row in part)}"]
        acls = " ".join(f"WHEN {row['id']} THEN {literal(row['_acl'])}" for row in rows)
        ends = " ".join(f"WHEN {row['id']} THEN {row['_expires'] or 'NULL'}" for row in rows)
        self.db(
            "; ".join([*script, f"UPDATE {self.table} SET _acl = CASE id {acls} END, _expires = CASE id {ends} END"])
        )

    def circle(self, name):
        return {name}.union(*map(self.circle, self.held[name]))

    def given(self, name, action, *columns):
        grants = [each for each in self.grants if each.grantee in self.circle(name) and each.action == action]
        return [each for each in grants if each.column in columns and each.until != PAST]

    def selects(self, name, user, row):
        return any(FILTERS[each.where](row, self.regions[user]) for each in self.given(name, "SELECT", None))

    def is_limited(self, grantee):
        return any(each.action == "SELECT" and each.grantee in self.circle(grantee) for each in self.grants)

    def reveals(self, user, column):
        """The grants that give the best view. None do for a column of tokens."""
        offers = [] if self.given(user, "DENY REVEAL", column) else self.given(user, "REVEAL", column, None)
        offers = [
            each for each in offers if self.given(each.grantee, "SELECT", None) or not self.is_limited(each.grantee)
        ]
        best = min((each.mask for each in offers), key=list(VIEWS).index, default=None)
        return [each for each in offers if each.mask == best]

    def cell(self, user, row, column):
        if column not in PROTECTED or row[column] is None:
            return row[column]
        if not (reveals := self.reveals(user, column)):
            return self.tokens[column, row[column]]
        if any(not self.is_limited(each.grantee) or self.selects(each.grantee, user, row) for each in reveals):
            return VIEWS[reveals[0].mask](row[column])
        return None

    def columns(self, user):
        return ["id", *(name for name in CELLS if not self.given(user, "DENY SELECT", name))]

    def sees(self, user, row):
        listed = row["_acl"] is None or self.circle(user) & set(row["_acl"])
        return listed and row["_expires"] != PAST and self.selects(user, user, row)

    def materialize(self, user, rows):
        """None if the user may not read the table."""
        if self.given(user, "DENY SELECT", None) or not self.given(user, "SELECT", None):
            return None
        return [[self.cell(user, row, name) for name in self.columns(user)] for row in rows if self.sees(user, row)]

    def twin(self, user):
        """Other rows, which look the same to this user."""
        rows, seen = self.rows, self.materialize(user, self.rows)
        for number in range(100, 400):
            place, column = self.chance.randrange(len(rows)), self.chance.choice([*CELLS, "_acl", "_expires"])
            new = self.random_row(number)
            middle = self.chance.choice([[rows[place] | {column: new[column]}]] * 20 + [[], [], [rows[place], new]])
            changed = rows[:place] + middle + rows[place + 1 :]
            if len(changed) > 8 and self.materialize(user, changed) == seen:
                rows = changed
        return rows

    def queries(self, user):
        """Those that the limits on tokens allow. Only open columns are joined, since joins go by the hidden values."""
        pick, columns, t = self.chance.choice, self.columns(user), self.table
        usable = [name for name in columns if name not in PROTECTED or self.reveals(user, name)]

        def condition():
            name = pick(usable)
            cell = literal(self.cell(user, pick(self.rows), name))
            return pick([f"{name} {pick(['=', '<>', '<', '>='])} {cell}", f"{pick(columns)} IS NOT NULL"])

        one, other, key = pick(columns), pick(usable), pick([name for name in columns if name not in PROTECTED])
        return [
            f"SELECT * FROM {t}",
            f"SELECT count(*), min(id), max(id), max({other}) AS other, count({one}) FROM {t}",
            f"SELECT id, {one} AS one FROM {t} WHERE {condition()} {pick(['AND', 'OR'])} {condition()}",
            f"SELECT {one}, count(*) FROM {t} WHERE {condition()} GROUP BY 1",
            f"SELECT id, {other} AS other FROM {t} ORDER BY other DESC NULLS LAST, id LIMIT 3",
            f"WITH v AS (SELECT * FROM {t} WHERE {condition()}) "
            f"SELECT v.id, b.{one} AS one FROM v JOIN {t} b USING ({key})",
            f"SELECT id FROM {t} WHERE {key} IN (SELECT {key} FROM {t} WHERE {condition()})",
        ]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_users_see_what_the_model_materializes(module_db, seed):
    model, compared = Model(module_db, seed, "model"), 0
    model.store(model.rows)
    for session in model.sessions:
        seen, columns = model.materialize(session.name, model.rows), model.columns(session.name)
        if seen is None:
            session.denied(f"SELECT count(*) FROM {model.table}")
            continue
        with duckdb.connect(config={"threads": 1}) as duck:
            types = ", ".join(f"{name} {'BIGINT' if name in ['id', 'y'] else 'TEXT'}" for name in columns)
            duck.execute(f"CREATE TABLE {model.table} ({types})")
            if seen:
                duck.execute(f"INSERT INTO {model.table} {values(seen)}")
            for sql in model.queries(session.name):
                assert in_order(session(sql)) == in_order(duck.execute(sql).fetchall()), f"{session.name}: {sql}"
                compared += 1
    assert compared


PRYING = [
    "SELECT id FROM {t} WHERE 1 / (y - 20) > 0",
    "SELECT sum(CAST(note AS INT)) FROM {t}",
    "SELECT id FROM {t} WHERE CAST(ssn AS INT) > 0",
    "SELECT id FROM {t} WHERE id > 99 AND CAST(region AS INT) > 0",
    "EXPLAIN VERBOSE SELECT count(*), max(id) FROM {t}",
    "EXPLAIN SELECT a.id FROM {t} a JOIN {t} b USING (id) WHERE a.id > 99",
    "EXPLAIN ANALYZE SELECT id FROM {t} WHERE id > 99",
    "DESCRIBE {t}",
    "UPDATE {t} SET note = '7' WHERE 1 / (y - 20) <= 0 AND id % 3 = 0",
    "UPDATE {t} SET note = 'x' WHERE id IN (SELECT max(id) FROM {t})",
    "MERGE INTO {t} t USING (SELECT value FROM range(3, 400, 2)) s ON t.id = s.value WHEN MATCHED THEN DELETE",
    "SELECT * FROM {t}",
    "DELETE FROM {t}",
]


def outcome(session, sql):
    """Which of several bad rows fails first is left to chance, and so are a plan's times and inner names."""
    answer = session.post(sql)
    if answer.is_error:
        return answer.status_code, re.sub(r"'.*'", "", answer.json()["detail"].partition("\n")[0])
    if "ANALYZE" in sql:
        return re.findall(r"\w+Exec|splits=[\d/]+|output_rows=\d+", answer.text)
    return answer.json() | {"rows": sorted(re.sub("[0-9a-f]{32}", "", str(row)) for row in answer.json()["rows"])}


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_hidden_changes_no_result_and_no_error(module_db, seed):
    model = Model(module_db, seed, "twin")
    readers = [session for session in model.sessions if model.materialize(session.name, model.rows)]
    assert readers
    for session in readers[:2]:
        statements, outcomes = model.queries(session.name) + [sql.format(t=model.table) for sql in PRYING], []
        twin = model.twin(session.name)
        assert twin != model.rows
        for rows in [model.rows, twin]:
            model.store(rows)
            hidden = [row["id"] for row in rows if not model.sees(session.name, row) and row["_expires"] != PAST]
            before = [row for row in module_db(f"SELECT *, _acl FROM {model.table}") if row[0] in hidden]
            outcomes.append({sql: outcome(session, sql) for sql in statements})
            assert module_db(f"SELECT *, _acl FROM {model.table}") == before
        assert outcomes[0] == outcomes[1]


def test_a_masked_column_is_filtered_and_sorted_by_its_mask_over_many_row_groups(module_db):
    """Nothing may be pruned by the stored values, which are in another order."""
    db, ssns = module_db, [f"{number:03}-00-{number * 7919 % 10_000:04}" for number in range(1000)]
    pq.write_table(pa.table({"id": range(1000), "ssn": ssns}), db.cr.folder / "a.parquet", row_group_size=20)
    db.cr("attach", "attached", "a.parquet", "--column=ssn=ssn")
    db("CREATE TABLE stored (id BIGINT, ssn TEXT PROTECTED WITH ssn)")
    for first in range(0, 1000, 100):
        db(f"INSERT INTO stored {values(enumerate(ssns[first : first + 100], first))}")
    user = db.user("SELECT ON attached", "SELECT ON stored", "REVEAL ON ELEMENT ssn MASKED WITH last(4)")
    masked = pa.table({"id": range(1000), "ssn": list(map(VIEWS["last(4)"], ssns))})
    for rest in [
        "ORDER BY ssn LIMIT 5",
        "ORDER BY ssn DESC LIMIT 5",
        "WHERE ssn = '***-**-7919'",
        "WHERE ssn = '001-00-7919'",
        "WHERE ssn < '***-**-0100' AND id > 500",
        "WHERE ssn >= '500'",
    ]:
        expected = duckdb.from_arrow(masked).query("t", f"SELECT * FROM t {rest}").fetchall()
        assert user(f"SELECT * FROM attached {rest}") == user(f"SELECT * FROM stored {rest}") == expected, rest
