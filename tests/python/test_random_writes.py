"""Seeded random writes leave the same rows, and give the same counts, as DuckDB given the same statements."""

import itertools
from random import Random

import duckdb
import pytest
from teams import in_order, literal

STEPS = 25
TYPES = {"number": "BIGINT", "text": "TEXT"}
ELEMENTS = {"number": "amount", "text": "name"}
TEXTS = ["", "a", "b", "ab", "Zoë", "it's", "NULL"]


class Writes:
    """Makes statements over two tables. A column is a kind and whether it is protected."""

    def __init__(self, seed):
        self.chance, self.keyed, self.numbers = Random(seed), seed % 2, itertools.count()
        self.pick = self.chance.choice
        columns = {"a": ("number", False), "s": ("text", False), "m": ("number", True), "p": ("text", True)}
        self.tables = {f"{name}{seed}": dict(columns) for name in "tu"}

    def definition(self, name, kind, protected):
        return f"{name} {TYPES[kind]}" + f" PROTECTED WITH {ELEMENTS[kind]}" * protected

    def statements(self, count):
        """`count` tells a table's rows, so that none stays empty."""
        for table, columns in self.tables.items():
            definitions = ", ".join(self.definition(name, *column) for name, column in columns.items())
            yield f"CREATE TABLE {table} (id BIGINT{' PRIMARY KEY' * self.keyed}, {definitions})"
            for first in [0, 6, 12]:
                yield f"INSERT INTO {table} {self.rows(table, range(first, first + 6))}"
        for _ in range(STEPS):
            yield self.statement()
            for table in self.tables:
                if count(table) < 5:
                    yield f"INSERT INTO {table} {self.rows(table, self.chance.sample(range(24), 12))}"

    def constant(self, kind):
        return None if self.chance.random() < 0.15 else self.pick(TEXTS if kind == "text" else range(-3, 10))

    def rows(self, table, ids):
        rows = ([number, *(self.constant(kind) for kind, _ in self.tables[table].values())] for number in ids)
        return "VALUES " + ", ".join(f"({', '.join(map(literal, row))})" for row in rows)

    def column(self, scope, kind, secret):
        """`scope` maps aliases to tables. What goes into an open column must not be `secret`."""
        alias, table = self.pick(list(scope.items()))
        names = [name for name, column in self.tables[table].items() if column[0] == kind and column[1] <= secret]
        return f"{alias}.{self.pick(names + ['id'] * (kind == 'number'))}"

    def value(self, scope, kind, secret, subqueries=True):
        column, inner = self.column(scope, kind, secret), {"q": self.pick(list(self.tables))}
        constant = f"CAST({literal(self.constant(kind))} AS {TYPES[kind]})"
        choices = [
            column,
            literal(self.constant(kind)),
            f"coalesce({column}, {constant})",
            f"({column} + {self.column(scope, kind, secret)}) % 10" if kind == "number" else f"upper({column})",
            f"CASE WHEN {self.comparison(scope, secret)} THEN {column} ELSE {constant} END",
        ]
        query = f"SELECT max({self.column(inner, kind, secret)}) FROM {inner['q']} q"
        nested = [f"({query})", f"({query} WHERE q.id = {self.pick(list(scope))}.id)"]
        return self.pick(choices + nested * subqueries)

    def comparison(self, scope, secret=True):
        kind = self.pick(list(TYPES))
        column, constant = self.column(scope, kind, secret), literal(self.constant(kind))
        return self.pick(
            [
                f"{column} {self.pick(['=', '<>', '<', '>='])} {constant}",
                f"{column} {self.pick(['=', '<', 'IS DISTINCT FROM'])} {self.column(scope, kind, secret)}",
                f"{column} IS {self.pick(['', 'NOT '])}NULL",
                f"{column} IN ({constant}, {literal(self.constant(kind))})",
                f"{self.pick(list(scope))}.id % 3 = {self.chance.randrange(3)}",
            ]
        )

    def condition(self, scope):
        kind, inner = self.pick(list(TYPES)), {"q": self.pick(list(self.tables))}
        ours, theirs, negated = self.column(scope, kind, True), self.column(inner, kind, True), self.pick(["", "NOT "])
        source = f"FROM {inner['q']} q WHERE {self.pick([self.comparison(inner)] * 4 + ['false'])}"
        return self.pick(
            [
                self.pick(["false", "1 = 0", "NULL", f"{ours} <> {ours}", f"{self.comparison(scope)} AND false"]),
                self.comparison(scope),
                self.comparison(scope),
                f"{negated}({self.comparison(scope)} {self.pick(['AND', 'OR'])} {self.comparison(scope)})",
                f"{ours} {negated}IN (SELECT {theirs} {source})",
                f"{negated}EXISTS (SELECT 1 {source} AND {theirs} = {ours})",
                f"{ours} >= (SELECT max({theirs}) {source})",
            ]
        )

    def some_columns(self, table):
        return self.chance.sample(list(self.tables[table].items()), self.chance.randint(1, 3))

    def assignments(self, table, scope, subqueries=True):
        changed = self.some_columns(table)
        return ", ".join(f"{name} = {self.value(scope, *column, subqueries)}" for name, column in changed)

    def new_row(self, table, scope, subqueries=True):
        chosen = self.some_columns(table)
        cells = (self.value(scope, *column, subqueries) for _, column in chosen)
        return f"(id, {', '.join(name for name, _ in chosen)})", ", ".join(cells)

    def one_row_a_key(self, table):
        columns = ", ".join(f"max({name}) AS {name}" for name in self.tables[table])
        return f"(SELECT id + {self.pick([0, 0, 3])} AS id, {columns} FROM {table} GROUP BY {table}.id) o"

    def merge(self, table, other):
        ours, theirs = {"x": table}, {"o": other}

        def when(scope):
            return self.pick(["", f" AND {self.comparison(scope)}"])

        names, cells = self.new_row(table, theirs, False)
        clauses = [
            f"MATCHED AND {self.comparison(ours | theirs)} THEN DELETE",
            f"MATCHED{when(ours | theirs)} THEN UPDATE SET {self.assignments(table, ours | theirs, False)}",
            f"NOT MATCHED{when(theirs)} THEN INSERT {names} VALUES (o.id, {cells})",
            f"NOT MATCHED BY SOURCE AND {self.comparison(ours)} THEN DELETE",
            f"NOT MATCHED BY SOURCE{when(ours)} THEN UPDATE SET {self.assignments(table, ours, False)}",
        ]
        chosen = "".join(f" WHEN {clauses[n]}" for n in sorted(self.chance.sample(range(5), self.chance.randint(1, 4))))
        on = "x.id = o.id" + self.pick(["", "", "", " AND false", f" AND {self.comparison(ours | theirs)}"])
        return f"MERGE INTO {table} AS x USING {self.one_row_a_key(other)} ON {on}{chosen}"

    def alter(self, table):
        columns, new = self.tables[table], f"c{next(self.numbers)}"
        if not (added := list(columns)[4:]) or self.chance.random() < 0.3:
            columns[new] = (self.pick(list(TYPES)), self.pick([False, False, True]))
            return f"ADD COLUMN {self.definition(new, *columns[new])}"
        name = self.pick(added)
        kind, protected = columns[name]
        if not protected and self.chance.random() < 0.5:
            columns[name] = (kind, True)
            return f"ALTER COLUMN {name} PROTECTED WITH {ELEMENTS[kind]}"
        if self.chance.random() < 0.5:
            del columns[name]
            return f"DROP COLUMN {name}"
        self.tables[table] = {new if old == name else old: column for old, column in columns.items()}
        return f"RENAME COLUMN {name} TO {new}"

    def statement(self):
        table, other = self.pick(list(self.tables)), self.pick(list(self.tables))
        ours, theirs = {"x": table}, {"o": other}
        match self.pick(["values", "insert", "update", "update from", "delete", "using", "merge", "merge", "alter"]):
            case "values":
                verb = self.pick(["INTO"] * 4 + ["OVERWRITE"])
                return f"INSERT {verb} {table} {self.rows(table, self.chance.sample(range(40), 5))}"
            case "insert":
                (names, cells), verb = self.new_row(table, theirs), self.pick(["INTO"] * 4 + ["OVERWRITE"])
                query = f"SELECT o.id + {self.pick([0, 20, 40])}, {cells} FROM {other} o WHERE {self.condition(theirs)}"
                return f"INSERT {verb} {table} {names} {query}"
            case "update":
                assignments = self.assignments(table, ours) + self.pick(["", "", ", id = x.id + 100"])
                return f"UPDATE {table} AS x SET {assignments} WHERE {self.condition(ours)}"
            case "update from":
                rest = f"FROM {self.one_row_a_key(other)} WHERE x.id = o.id AND {self.condition(ours | theirs)}"
                return f"UPDATE {table} AS x SET {self.assignments(table, ours | theirs)} {rest}"
            case "delete":
                return f"DELETE FROM {table} AS x WHERE {self.condition(ours)}"
            case "using":
                return f"DELETE FROM {table} AS x USING {other} o WHERE x.a = o.a AND {self.condition(ours | theirs)}"
            case "merge":
                return self.merge(table, other)
        return f"ALTER TABLE {table} {self.alter(table)}"


def in_duckdb(duck, sql):
    """The count of rows written, which is None for other statements, or "refused"."""
    if "ALTER COLUMN" in sql:
        return None
    for element in ELEMENTS.values():
        sql = sql.replace(f" PROTECTED WITH {element}", "")
    if sql.startswith("INSERT OVERWRITE"):
        table = sql.split()[2]
        duck.execute(f"CREATE OR REPLACE TABLE fresh AS FROM {table} LIMIT 0")
        count = in_duckdb(duck, sql.replace(f"OVERWRITE {table}", "INTO fresh"))
        duck.execute(f"DELETE FROM {table}; INSERT INTO {table} FROM fresh")
        return count
    try:
        rows = duck.execute(sql).fetchall()
    except duckdb.ConstraintException:
        return "refused"
    return rows[0][0] if rows else None


@pytest.fixture(scope="module")
def writer(module_db):
    module_db("CREATE ELEMENT amount AS integer")
    return module_db.user("CREATE", *(f"TOKENIZE, REVEAL ON ELEMENT {name}" for name in ELEMENTS.values()))


@pytest.mark.parametrize("seed", range(12))
def test_random_writes_leave_the_same_rows_as_duckdb(writer, seed):
    writes, written = Writes(seed), 0
    with duckdb.connect(config={"threads": 1}) as duck:
        for sql in writes.statements(lambda table: len(duck.table(table))):
            expected = in_duckdb(duck, sql)
            if expected == "refused":
                assert "key" in writer.refused(sql), sql
            else:
                assert (writer(sql) or 0) == (expected or 0), sql
                written += expected or 0
            table = next(word for word in sql.split() if word in writes.tables)
            assert writer(f"SELECT * FROM {table}") == in_order(duck.execute(f"FROM {table}").fetchall()), sql
    assert written > 36
    for table in writes.tables:
        writer(f"DROP TABLE {table}")
