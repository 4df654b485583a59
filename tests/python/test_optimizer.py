"""The rule that reveals late and rarely changes no answer (R15), and its plans tell nothing that is hidden (R14).

Each query runs with the rule, without it, and in plain DataFusion on the rows that its user is shown.
"""

import contextlib
import random
import re
from datetime import date, datetime
from decimal import Decimal
from functools import partial

import datafusion
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from clients import ARROW, as_rows, ok
from conftest import Cloakroom
from gateway import Gateway
from teams import Session, Warehouse, grant

# Few values, so that they repeat and join, and near enough to each other to be taken for one another.
DIGITS = [
    "900-12-3456",
    "900123456",
    "900 12 3456",
    "900-12-3457",
    "900-98-7654",
    "7",
    "07",
    "",
    " ",
    "-",
    "N/A",
    "n/a",
]
NAMES = ["Zoë", "zoë", "Zoe\u0308", "Zoë ", "Li", "LI", "测试", "O'Neil", "", "7", "x" * 40]
EMAILS = ["zoe@example.org", "Zoe@example.org", "zoe@EXAMPLE.org", "li@example.com", "no address", ""]
UUID = "f47ac10b-58cc-4372-a567-0e02b2c3d479"
NUMBERS = [0, 1, -1, 7, 100, 32_767]
DATES = [date(1990, 5, 6), date(1990, 5, 7), date(1970, 1, 1), date(1600, 1, 1), date(9999, 12, 31)]
TIMES = [datetime(2020, 1, 1), datetime(2020, 1, 1, 0, 0, 0, 1000), datetime(1969, 12, 31, 23, 59, 59)]
AMOUNTS = [Decimal(text) for text in ["0", "1.5", "-1.5", "7", "1234.5"]]

# Each column's treatment, type and values.
PEOPLE = {
    "ssn": ("ssn", pa.string(), DIGITS),
    "spouse": ("ssn", pa.string(), DIGITS),
    "phone": ("phone", pa.string(), DIGITS),
    "label": ("clear", pa.string(), DIGITS),
    "name": ("name", pa.string(), NAMES),
    "email": ("email", pa.string(), EMAILS),
    "card": ("card", pa.string(), ["4111 1111 1111 1111", "4111111111111111", "4111111111111112", "4", ""]),
    "guid": ("uuid", pa.string(), [UUID, UUID.upper(), UUID.replace("-", ""), "none"]),
    "note": ("note", pa.string(), NAMES),
    "num": ("num", pa.int64(), [*NUMBERS, 2**32 + 7, 2**53, 2**53 + 1, 2**63 - 1]),
    "grade": ("grade", pa.int32(), [1, 2, 7, 100]),
    "tin": ("ssn", pa.int64(), [900123456, 7, 0]),
    "sealed": ("sealed", pa.int64(), NUMBERS),
    "ratio": ("ratio", pa.float64(), [0.0, 1.0, 1.5, 0.1, float("inf")]),
    "born": ("born", pa.date32(), DATES),
    "amount": ("amount", pa.decimal128(10, 2), [*AMOUNTS, Decimal("1.51")]),
    "seen": ("seen", pa.timestamp("us"), [*TIMES, datetime(2020, 1, 1, 0, 0, 0, 1)]),
    "n": ("clear", pa.int64(), NUMBERS),
}
# The same elements, stored from other types.
VISITS = PEOPLE | {
    "name": ("name", pa.large_string(), NAMES),
    "num": ("num", pa.int32(), NUMBERS),
    "grade": ("grade", pa.uint8(), [1, 2, 7, 99]),
    "tin": ("ssn", pa.string(), ["900123456", "7", "07", "0"]),
    "sealed": ("sealed", pa.int16(), NUMBERS),
    "ratio": ("ratio", pa.float32(), [0.0, 1.0, 1.5, 0.1]),
    "amount": ("amount", pa.decimal128(8, 1), AMOUNTS),
    "seen": ("seen", pa.timestamp("ms"), TIMES),
}
LEGACY = PEOPLE | {
    "ssn": ("ssn", pa.dictionary(pa.int32(), pa.string()), DIGITS),
    "num": ("num", pa.int16(), NUMBERS),
    "seen": ("seen", pa.timestamp("ms", "+02:00"), TIMES),
}
ELEMENTS = """
    CREATE ELEMENT note AS gcm; CREATE ELEMENT num AS integer; CREATE ELEMENT grade AS integer (min = 1, max = 100);
    CREATE ELEMENT sealed AS siv; CREATE ELEMENT ratio AS siv; CREATE ELEMENT born AS date;
    CREATE ELEMENT amount AS decimal; CREATE ELEMENT seen AS timestamp; CREATE ELEMENT digest AS hash
"""
COLUMNS = [name for name, (treatment, *_) in PEOPLE.items() if treatment != "clear"]
TABLES = ["people", "visits", "legacy", "nested"]
VIEWS = {
    "lately": "SELECT * FROM visits WHERE id % 4 <> 0",
    "altered": "SELECT id, upper(ssn) AS ssn, phone AS spouse, lower(name) AS name, num % 2 AS num FROM people",
    "pairs": "SELECT p.id, v.id AS visit, p.ssn, v.name, v.num FROM people p LEFT JOIN visits v ON p.ssn = v.ssn",
}
MASKS = {
    "ssn": "last(4)",
    "spouse": "last(4)",
    "phone": "hash",
    "name": "first(1)",
    "email": "redact",
    "card": "null",
    "guid": "token",
    "num": "bucket(10)",
    "born": "year",
}


def text(value):
    return "'" + str(value).replace("'", "''") + "'"


# What each column is compared with: its own values, values that it lacks, and values that do not fit it.
TEXTS = [*map(text, ["900.12.3456", "000-00-0000", "***-**-3456", "Z****", "****", "9" * 5000]), "7", "900123456"]
INTEGERS = [
    *map(str, [*NUMBERS, 2, 101, 256 + 7, 2**32 + 7, 2**53 + 1, 2**63 - 1, 2**63, 2**64 + 7, 900123456]),
    *["7.0", "7.5", "'7'", "'07'", "'x'", "CAST(7 AS TINYINT)", "CAST(7 AS DECIMAL(5, 2))", f"CAST({2**53} AS DOUBLE)"],
]
LITERALS = {
    **{name: [*map(text, values), *TEXTS] for name, (_, kind, values) in PEOPLE.items() if kind == pa.string()},
    **dict.fromkeys(["num", "grade", "tin", "sealed", "n"], INTEGERS),
    "ratio": ["0", "0.0", "-0.0", "1", "1.5", "0.1", "CAST(0.1 AS REAL)", "CAST('inf' AS DOUBLE)", "'1.50'"],
    "born": [
        *(f"DATE '{day}'" for day in DATES),
        *["'1990-05-06'", "'1990-5-6'", "'never'", "DATE '1990-01-01'", "CAST(3000000 AS DATE)"],
        *["TIMESTAMP '1990-05-06 00:00:00'", "TIMESTAMP '1990-05-06 12:00:00'"],
    ],
    "amount": [
        "0",
        "7",
        "1.5",
        "1.50",
        "1.500",
        "1.505",
        "1.51",
        "-1.5",
        "'1.5'",
        "1e30",
        "CAST(1.505 AS DECIMAL(9, 3))",
    ],
    "seen": [
        *(f"TIMESTAMP '{time}'" for time in TIMES),
        *["'2020-01-01 00:00:00.000001'", "TIMESTAMP '2020-01-01 00:00:00.000000001'", "DATE '2020-01-01'"],
        *["'2020-01-01T02:00:00+02:00'", "TIMESTAMP '2020-01-01 00:00:00.0015'"],
    ],
}
# Values that are in the column, of its own type.
PRESENT = {name: literals[:3] for name, literals in LITERALS.items()} | {
    "grade": ["1", "7", "100"],
    "tin": ["7", "0", "900123456"],
    "ratio": ["1.5", "1.0", "0.0"],
}


def made_up(columns, rows, seed):
    chance = random.Random(seed)
    drawn = {
        name: pa.array(chance.choices([*values, None], k=rows), kind) for name, (_, kind, values) in columns.items()
    }
    return pa.table({"id": range(rows), "region": chance.choices(["north", "south"], k=rows)} | drawn)


def nested(rows):
    chance = random.Random(4)

    def some(values, count=1):
        return chance.choices([*values, None], k=count)

    def column(make):
        return [make() if chance.random() < 0.85 else None for _ in range(rows)]

    return pa.table(
        {
            "id": range(rows),
            "region": chance.choices(["north", "south"], k=rows),
            "contact": column(lambda: {"ssn": some(DIGITS)[0], "name": some(NAMES)[0], "city": some(DIGITS)[0]}),
            "ssns": column(lambda: some(DIGITS, chance.randrange(3))),
        }
    )


def store(cr, name, table, rules, command="protect", files=2):
    columns = [f"--column={column}={treatment}" for column, treatment in rules.items()]
    if command == "attach":
        pq.write_table(table, cr.folder / f"{name}.parquet", row_group_size=len(table) // 4)
        cr("attach", name, f"{name}.parquet", "--no-scan", *columns)
        return
    size = -(-len(table) // files)
    for part in range(files):
        pq.write_table(table.slice(part * size, size), path := cr.folder / f"{name}{part}.parquet")
        cr("protect", path, "--table", name, *(["--append"] if part else ["--no-scan", *columns]))


def arrow(session, sql, *parameters):
    """The result, or None if the statement is refused or fails."""
    answer = session.client.post("/v1/sql", json={"sql": sql, "params": parameters}, headers={"Accept": ARROW})
    assert answer.status_code in (200, 400, 403), f"{sql}\n{answer.text}"
    return ok(answer) if answer.is_success else None


def comparable(table, sql):
    """A query that ends in ORDER BY must leave no ties."""
    if table is None:
        return "an error"
    rows = list(map(repr, as_rows(table)))
    return rows if re.search(r"ORDER BY [^()]*$", sql) else sorted(rows)


class Reader:
    """One user, at a gateway that has the rule and at one that has not."""

    def __init__(self, late, eager):
        self.late, self.eager, self.plain = late, eager, datafusion.SessionContext()

    def expect(self, tables):
        for name, table in tables.items():
            self.plain.register_record_batches(name, [table.to_batches()])
        for name, sql in VIEWS.items():
            self.plain.sql(f"CREATE VIEW {name} AS {sql}")

    def agree(self, sql, *parameters):
        """The rule changes neither the rows nor their names, types and metadata."""
        late, eager = (arrow(session, sql, *parameters) for session in [self.late, self.eager])
        assert comparable(late, sql) == comparable(eager, sql), f"{self.late.name}: {sql}"
        if late is not None:
            described = [[(field.name, field.type, field.metadata) for field in each.schema] for each in [late, eager]]
            assert described[0] == described[1], f"{self.late.name}: {sql}"
        return late

    def plain_answer(self, sql):
        """The plain engine missorts after a ROLLUP (see test_padded_rows.py), so there it sorts in a second step."""
        steps = re.fullmatch(r"SELECT \* FROM \((.*ROLLUP.*)\) a (ORDER BY [^()]*)", sql)
        if steps:
            self.plain.deregister_table("unsorted")
            self.plain.from_arrow(self.plain.sql(steps[1]).to_arrow_table(), "unsorted")
        return self.plain.sql(f"SELECT * FROM unsorted {steps[2]}" if steps else sql).to_arrow_table()

    def check(self, sql, may_fail=False):
        try:
            expected = self.plain_answer(sql)
        except Exception:
            if not may_fail:
                raise
            expected = None
        assert comparable(self.agree(sql), sql) == comparable(expected, sql), f"{self.late.name}: {sql}"


class World:
    def __init__(self, cr, stack):
        self.cr, self.stack, self.db = cr, stack, stack.enter_context(Warehouse(cr))
        cr.extra_environment = {"CLOAKROOM_EAGER_REVEAL": "1"}
        self.eager_gateway = stack.enter_context(Gateway(cr))
        cr.extra_environment = {}

    def reader(self, name, *grants):
        late = self.db.user(*grants, name=name)
        eager = Session(self.eager_gateway, name, late.key)
        self.stack.callback(eager.client.close)
        return Reader(late, eager)


def on_every_table(template):
    return [template.format(table) for table in TABLES]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """`clear` sees everything and `north` everything in some rows. `partly` sees every row, but values only in the
    north. `masked` sees masks, and `mixed` sees `people` clear and the other tables as tokens."""
    with contextlib.ExitStack() as stack:
        world = World(cr := Cloakroom(tmp_path_factory.mktemp("optimizer")), stack)
        world.db(ELEMENTS)
        tables = {"nested": nested(40)}
        for seed, (name, columns) in enumerate([("people", PEOPLE), ("visits", VISITS), ("legacy", LEGACY)]):
            tables[name] = made_up(columns, 60 - 20 * seed, seed)
            rules = {column: treatment for column, (treatment, *_) in columns.items()}
            store(cr, name, tables[name], rules, "attach" if name == "legacy" else "protect")
        store(cr, "nested", tables["nested"], {"contact.ssn": "ssn", "contact.name": "name", "ssns": "ssn"}, files=1)
        # The engine reads the members of a NULL struct as they lie, and only a file's reader makes them NULL too.
        tables["nested"] = pq.read_table(cr.folder / "nested0.parquet")
        world.db(";".join(f"CREATE VIEW {name} AS {sql}" for name, sql in VIEWS.items()))

        views = [f"SELECT ON {view}" for view in VIEWS]
        select, reveal = on_every_table("SELECT ON {}"), on_every_table("REVEAL ON {}")
        northern = [*on_every_table("SELECT ON {} WHERE region = 'north'"), *reveal]
        masks = [f"REVEAL ON {t} ({column}) MASKED WITH {mask}" for t in TABLES[:3] for column, mask in MASKS.items()]
        world.db("CREATE ROLE northern")
        world.db(";".join(grant(each, "northern") for each in northern))
        world.clear = world.reader("clear", *select, *reveal, *views)
        world.north = world.reader("north", "northern", *views)
        world.partly = world.reader("partly", "northern", *select, *views)
        world.masked = world.reader("masked", *select, *masks, *views)
        world.mixed = world.reader("mixed", *select, "REVEAL ON people", *views)

        world.clear.expect(tables)
        world.north.expect({name: table.filter(pc.field("region") == "north") for name, table in tables.items()})
        for reader in [world.partly, world.masked]:
            reader.expect({name: arrow(reader.eager, f"SELECT * FROM {name}") for name in TABLES})
        yield world


def test_the_tables_come_back_as_they_went_in(world):
    for table in [*TABLES, *VIEWS]:
        world.clear.check(f"SELECT * FROM {table}")
        world.north.check(f"SELECT * FROM {table}")


@pytest.mark.parametrize("column", COLUMNS)
def test_equality_with_any_literal(world, column):
    for number, literal in enumerate([*LITERALS[column], "NULL"]):
        table = TABLES[number % 3]
        world.clear.check(f"SELECT id, {column} FROM people WHERE {column} = {literal}", may_fail=True)
        tests = f"{literal} = {column} AS a, {column} <> {literal} AS b, {column} IS DISTINCT FROM {literal} AS c"
        world.clear.check(f"SELECT id, {tests} FROM {table}", may_fail=True)


@pytest.mark.parametrize("column", COLUMNS)
def test_lists_of_any_literals(world, column):
    chance = random.Random(column)
    for table in TABLES[:3]:
        for size, null in [(2, []), (5, []), (5, ["NULL"])]:
            items = ", ".join([PRESENT[column][0], *chance.sample(LITERALS[column], size), *null])
            for test in ["IN", "NOT IN"]:
                world.clear.check(f"SELECT id FROM {table} WHERE {column} {test} ({items})", may_fail=True)


# {c} is a protected column, and {x}, {y} and {z} are values that it has.
ONE_TABLE = [
    "SELECT id FROM {t} WHERE {c} = {x} OR {c} = {y} OR n = 7",
    "SELECT id FROM {t} WHERE NOT ({c} = {x} OR {c} IS NULL)",
    "SELECT id FROM {t} WHERE {c} = {x} AND {c} <> {y} AND {c} IN ({x}, {z})",
    "SELECT id FROM {t} WHERE ({c} = {x}) IS NOT TRUE",
    "SELECT id FROM {t} WHERE ({c} IN ({x}, {y})) IS NULL",
    "SELECT id FROM {t} WHERE ({c} IS NOT DISTINCT FROM {x}) OR ({c} IS NOT DISTINCT FROM NULL)",
    "SELECT id FROM {t} WHERE {c} > {x}",
    "SELECT id FROM {t} WHERE {c} BETWEEN {x} AND {x} OR {c} <= {y}",
    "SELECT id FROM {t} WHERE coalesce({c}, {x}) = {x}",
    "SELECT id FROM {t} WHERE nullif({c}, {x}) IS NULL",
    "SELECT id, CASE {c} WHEN {x} THEN 1 WHEN {y} THEN 2 END AS k FROM {t}",
    "SELECT id FROM (SELECT id, CASE WHEN n = 7 THEN {x} ELSE {c} END AS k FROM {t}) WHERE k = {x}",
    "SELECT id, {c} AS a, {c} AS b, {c} = {x} AS same FROM {t} WHERE {c} IS NOT NULL",
    "SELECT {c}, count(*) AS k, sum(n) AS s FROM {t} GROUP BY {c}",
    "SELECT region, {c}, min(id) AS k FROM {t} GROUP BY 1, 2 HAVING {c} = {x} OR count(*) > 2",
    "SELECT {c}, max({c}) AS most, count({c}) AS k FROM {t} GROUP BY {c} HAVING {c} >= {x}",
    "SELECT {c} = {x} AS same, count(*) AS k FROM {t} GROUP BY {c} = {x}",
    "SELECT {c}, count(*) AS k FROM {t} GROUP BY {c} ORDER BY {c} DESC NULLS LAST LIMIT 3",
    "SELECT {c}, region, grouping({c}) AS g, count(*) AS k FROM {t} GROUP BY ROLLUP ({c}, region)",
    "SELECT * FROM (SELECT {c}, n, count(*) AS k FROM {t} GROUP BY CUBE (n, {c})) WHERE {c} IS NULL OR {c} = {x}",
    "SELECT {c}, count({c}) AS k FROM {t} GROUP BY GROUPING SETS (({c}), (region), ())",
    "SELECT DISTINCT {c} FROM {t}",
    "SELECT DISTINCT {c}, region FROM {t} ORDER BY {c}, region LIMIT 4 OFFSET 1",
    "SELECT DISTINCT ON ({c}) {c}, id FROM {t} ORDER BY {c}, id",
    "SELECT count(*) AS k FROM (SELECT DISTINCT {c} FROM {t} LIMIT 2)",
    "SELECT count(DISTINCT {c}) AS k FROM {t}",
    "SELECT region, count(DISTINCT {c}) AS k, count({c}) AS m, min({c}) AS least FROM {t} GROUP BY region",
    "SELECT max(DISTINCT {c}) AS most, count(DISTINCT {c}) FILTER (WHERE {c} <> {x}) AS k FROM {t}",
    "SELECT min({c}) AS least, max({c}) AS most FROM {t}",
    "SELECT count({c}) AS k, count(*) - count({c}) AS nulls FROM {t}",
    "SELECT region, array_agg(id ORDER BY {c}, id) AS a, first_value({c} ORDER BY id) AS f FROM {t} GROUP BY region",
    "SELECT id, {c} FROM {t} ORDER BY {c}, id",
    "SELECT id FROM {t} ORDER BY {c} DESC NULLS FIRST, id LIMIT 9",
    "SELECT id, {c} FROM {t} ORDER BY n, id LIMIT 5 OFFSET 3",
    "SELECT id, {c} FROM {t} WHERE {c} IN ({x}, {y}, {z}) ORDER BY {c}, id LIMIT 6",
    "SELECT id FROM (SELECT id, {c} FROM {t} ORDER BY id LIMIT 15) WHERE {c} = {x}",
    "SELECT id, count(*) OVER (PARTITION BY {c}) AS k, rank() OVER (ORDER BY {c}) AS r FROM {t}",
    "SELECT id, lag({c}, 1, {x}) OVER (ORDER BY id) AS a, min({c}) OVER (PARTITION BY region) AS b FROM {t}",
    "SELECT id FROM (SELECT id, {c}, row_number() OVER (ORDER BY id) AS r FROM {t}) WHERE {c} = {x} AND r % 2 = 0",
    "SELECT id FROM {t} QUALIFY row_number() OVER (PARTITION BY {c} ORDER BY id) = 1",
    "SELECT k, count(*) AS m FROM (SELECT {c} AS k FROM {t} UNION ALL SELECT {x}) GROUP BY k",
    "SELECT id, [{c}, {x}] AS a, named_struct('k', {c}) AS s FROM {t} WHERE array_has([{x}, {y}], {c})",
    "SELECT {c} FROM {t} WHERE false",
]

# {t} and {u} are different tables.
TWO_TABLES = [
    "SELECT a.id, b.id AS other, a.{c}, b.{c} AS theirs FROM {t} a JOIN {u} b ON a.{c} = b.{c}",
    "SELECT a.id, b.{c} FROM {t} a LEFT JOIN {u} b ON a.{c} = b.{c} AND b.region = 'north'",
    "SELECT a.id, a.{c}, b.id AS other FROM {t} a RIGHT JOIN {u} b ON a.{c} = b.{c} AND a.{c} <> {x}",
    "SELECT coalesce(a.{c}, b.{c}) AS k, count(*) AS m FROM {t} a FULL JOIN {u} b ON a.{c} = b.{c} GROUP BY 1",
    "SELECT a.id FROM {t} a LEFT JOIN {u} b ON a.id = b.id + 15 WHERE b.{c} IS NULL OR b.{c} = {x}",
    "SELECT a.id, k FROM {t} a LEFT JOIN (SELECT id, coalesce({c}, {x}) AS k FROM {u}) b ON a.id = b.id + 15",
    "SELECT a.id, k FROM {t} a LEFT JOIN (SELECT id, {c} IS NULL AS k FROM {u}) b ON a.id = b.id + 15",
    "SELECT {c}, count(*) AS k FROM {t} a JOIN {u} b USING ({c}) WHERE b.{c} IN ({x}, {y}) GROUP BY {c}",
    "SELECT a.id, b.id AS other FROM {t} a, {u} b WHERE a.{c} = b.{c} AND a.{c} = {x}",
    "SELECT count(*) AS k FROM {t} a JOIN {u} b ON a.{c} IS NOT DISTINCT FROM b.{c}",
    "SELECT count(*) AS k FROM {t} a JOIN {u} b ON a.{c} <> b.{c}",
    "SELECT count(*) AS k FROM {t} a JOIN {u} b ON a.{c} < b.{c}",
    "SELECT count(*) AS k FROM {t} a JOIN {u} b ON a.{c} = b.{c} OR a.id = b.id",
    "SELECT a.id, b.id AS other FROM {t} a JOIN {u} b ON a.{c} = b.{c} ORDER BY b.{c}, a.id, b.id LIMIT 12",
    "SELECT a.id, c.{c} FROM {t} a JOIN {u} b ON a.{c} = b.{c} JOIN {t} c ON b.{c} = c.{c} AND c.id < 9",
    "SELECT a.id, a.{c} FROM {t} a LEFT SEMI JOIN {u} b ON a.{c} = b.{c} AND b.id < 5",
    "SELECT a.id, a.{c} FROM {t} a LEFT ANTI JOIN {u} b ON a.{c} = b.{c} AND b.id < 5",
    "SELECT id FROM {t} WHERE {c} IN (SELECT {c} FROM {u} WHERE id < 5)",
    "SELECT id FROM {t} WHERE {c} IN (SELECT {c} FROM {u} WHERE id < 5) OR n = 7",
    "SELECT id FROM {t} WHERE {c} NOT IN (SELECT {c} FROM {u} WHERE {c} IS NULL OR id < 3)",
    "SELECT id FROM {t} WHERE {c} NOT IN (SELECT {c} FROM {u} WHERE {c} IS NOT NULL AND id < 3)",
    "SELECT id FROM {t} WHERE {c} NOT IN (SELECT {c} FROM {u} WHERE id < 0)",
    "SELECT id FROM {t} a WHERE NOT EXISTS (SELECT 1 FROM {u} b WHERE b.{c} = a.{c} AND b.id > a.id)",
    "SELECT id FROM {t} a WHERE EXISTS (SELECT 1 FROM {u} b WHERE b.id = a.id AND b.{c} > a.{c})",
    "SELECT id, (SELECT count(*) FROM {u} b WHERE b.{c} = a.{c}) AS k FROM {t} a",
    "SELECT id, (SELECT max(b.{c}) FROM {u} b WHERE b.n = a.n) AS k FROM {t} a",
    "SELECT id FROM {t} WHERE {c} = (SELECT min({c}) FROM {u})",
    "SELECT id FROM {t} WHERE {c} = (SELECT {c} FROM {u} WHERE id = 3)",
    "SELECT a.id, k FROM {t} a JOIN (SELECT {c}, count(*) AS k FROM {u} GROUP BY {c}) b ON a.{c} = b.{c}",
    "SELECT id FROM {t} JOIN (VALUES ({x}), ({y})) v (k) ON {c} = k",
    "SELECT {c} FROM {t} UNION SELECT {c} FROM {u}",
    "SELECT {c} FROM {t} INTERSECT SELECT {c} FROM {u} WHERE id < 9",
    "SELECT {c} FROM {t} EXCEPT SELECT {c} FROM {u} WHERE id < 5",
    "SELECT id, {c} FROM (SELECT id, {c} FROM {t} UNION ALL SELECT id, {c} FROM {u}) WHERE {c} = {x}",
    "WITH w AS (SELECT id, {c} FROM {t}) SELECT a.id, b.{c} FROM w a JOIN w b ON a.{c} = b.{c} AND a.id = b.id + 1",
]


def filled(template, column, t="people", u="visits"):
    x, y, z = PRESENT[column]
    return template.format(c=column, t=t, u=u, x=x, y=y, z=z)


def some_columns(template, count=2):
    """Text, an integer of several widths, and a few others that differ from one template to the next."""
    return dict.fromkeys(["ssn", "num", *random.Random(template).sample(COLUMNS, count)])


@pytest.mark.parametrize("template", ONE_TABLE)
def test_one_table(world, template):
    chance = random.Random(template)
    for column in some_columns(template):
        world.clear.check(filled(template, column, chance.choice(["people", "people", "visits", "legacy", "lately"])))
    world.north.check(filled(template, chance.choice(COLUMNS)))
    world.partly.check(filled(template, chance.choice(COLUMNS)))
    world.masked.check(filled(template, chance.choice(["ssn", "name", "num", "born", "email"])))


@pytest.mark.parametrize("template", TWO_TABLES)
def test_two_tables(world, template):
    chance = random.Random(template)
    for column in some_columns(template):
        world.clear.check(filled(template, column, *chance.sample(["people", "visits", "legacy", "lately"], 2)))
    world.north.check(filled(template, chance.choice(COLUMNS)))
    # These users join on values that they are not shown, which the plain engine cannot do.
    for reader in [world.partly, world.masked, world.mixed]:
        reader.agree(filled(template, chance.choice(["ssn", "name", "num", "born"])))


@pytest.mark.parametrize("column", COLUMNS)
def test_every_element_joins_groups_and_counts_across_storage_types(world, column):
    for table in ["visits", "legacy"]:
        world.clear.check(filled(TWO_TABLES[0], column, u=table))
        both = f"(SELECT {column} AS k FROM people UNION ALL SELECT {column} FROM {table})"
        world.clear.check(f"SELECT k, count(*) AS m FROM {both} GROUP BY k")
    world.clear.check(f"SELECT {column}, count(*) AS k FROM people GROUP BY {column}")
    world.clear.check(f"SELECT count(DISTINCT {column}) AS k FROM people")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("ssn", "spouse"),
        ("ssn", "phone"),
        ("ssn", "label"),
        ("name", "note"),
        ("num", "grade"),
        ("num", "sealed"),
        ("num", "n"),
        ("num", "tin"),
        ("num", "amount"),
        ("num", "ratio"),
    ],
)
def test_two_columns_compare_by_value_whatever_their_elements(world, left, right):
    for sql in [
        f"SELECT id FROM people WHERE {left} = {right}",
        f"SELECT id FROM people WHERE {left} IS DISTINCT FROM {right}",
        f"SELECT id FROM people WHERE {left} IN ({right}, {PRESENT[left][0]})",
        f"SELECT a.id, b.id AS other FROM people a JOIN visits b ON a.{left} = b.{right} AND a.id < 99",
        f"SELECT id FROM people WHERE {left} IN (SELECT {right} FROM people WHERE id < 9)",
        f"SELECT {left} FROM people UNION SELECT {right} FROM people",
        f"SELECT id FROM (SELECT id, {left} FROM people UNION ALL SELECT id, {right} FROM people) "
        f"WHERE {left} = {PRESENT[left][1]}",
        f"SELECT count(DISTINCT CASE WHEN id % 2 = 0 THEN {left} ELSE {right} END) AS k FROM people",
        f"SELECT {left} AS {right}, {right} AS {left}, count(*) AS k FROM people GROUP BY {left}, {right}",
    ]:
        world.clear.check(sql, may_fail=True)


ODDITIES = [
    "SELECT id FROM people WHERE lower(name) = 'zoë'",
    "SELECT id FROM people WHERE name ILIKE 'li' OR ssn LIKE '900_12_3456'",
    "SELECT id FROM people WHERE name LIKE 'Li' OR ssn ~ '^900123456$'",
    "SELECT id FROM people WHERE replace(ssn, '-', '') = '900123456'",
    "SELECT id FROM people WHERE ssn = '900-' || '12-3456' OR ssn = upper('n/a')",
    "SELECT id FROM people WHERE ssn = label || ''",
    "SELECT id FROM people WHERE TRY_CAST(ssn AS INT) = 7",
    "SELECT id FROM people WHERE CAST(num AS TEXT) = '07' OR CAST(num AS TEXT) = '100'",
    "SELECT id FROM people WHERE CAST(num AS DOUBLE) = 9007199254740992",
    "SELECT id FROM people WHERE TRY_CAST(num AS TINYINT) IS NULL",
    "SELECT id FROM people WHERE CAST(amount AS INT) = 1",
    "SELECT id FROM people WHERE CAST(seen AS DATE) = DATE '2020-01-01'",
    "SELECT id FROM people WHERE date_part('year', born) = 1990",
    "SELECT id FROM visits WHERE num + 1 = 8 OR -num = 1",
    "SELECT CAST(num AS DOUBLE) AS k, count(*) AS m FROM people GROUP BY 1",
    "SELECT CAST(seen AS DATE) AS k, count(*) AS m FROM people GROUP BY 1",
    "SELECT upper(name) AS k, count(*) AS m FROM people GROUP BY upper(name)",
    "SELECT name, length(name) AS k FROM people GROUP BY name, length(name)",
    "SELECT count(DISTINCT lower(email)) AS a, count(DISTINCT email) AS b, count(DISTINCT ssn) AS c FROM people",
    "SELECT sum(DISTINCT num) AS a, count(DISTINCT num) AS b FROM visits",
    "SELECT sum(DISTINCT num) AS a FROM visits",
    "SELECT string_agg(DISTINCT name, '|' ORDER BY name) AS k FROM people",
    "SELECT id, sum(n) OVER (ORDER BY num RANGE BETWEEN 6 PRECEDING AND CURRENT ROW) AS k FROM visits",
    "SELECT count(*) AS k FROM people a JOIN visits b ON lower(a.name) = lower(b.name)",
    "SELECT count(*) AS k FROM people a JOIN visits b ON TRY_CAST(a.num AS SMALLINT) = b.num",
    "SELECT count(*) AS k FROM people a JOIN visits b ON CAST(a.amount AS DECIMAL(8, 1)) = b.amount",
    "SELECT count(*) AS k FROM people a JOIN people b ON CAST(a.num AS DOUBLE) = CAST(b.num AS DOUBLE)",
    "SELECT count(*) AS k FROM people a JOIN people b ON TRY_CAST(a.ssn AS BIGINT) = b.tin",
    "SELECT a.id, b.id AS other FROM people a JOIN visits b ON a.ssn = b.ssn AND a.note = b.note",
    "SELECT id FROM (SELECT id, phone AS ssn, ssn AS phone FROM people) WHERE ssn = '900-12-3456'",
    "SELECT id FROM (SELECT id, label AS ssn FROM people) WHERE ssn = '900-12-3456'",
    "SELECT DISTINCT * FROM (SELECT ssn, note, region FROM people)",
    "SELECT * FROM people WHERE ssn = '900-12-3456' ORDER BY id LIMIT 2",
    "WITH RECURSIVE chain AS (SELECT id, spouse, 0 AS depth FROM people WHERE id < 4 UNION ALL "
    "SELECT p.id, p.spouse, depth + 1 FROM chain JOIN people p ON chain.spouse = p.ssn WHERE depth < 2) "
    "SELECT * FROM chain",
    "WITH RECURSIVE chain AS (SELECT ssn AS k, 0 AS depth FROM people WHERE id < 9 UNION ALL "
    "SELECT k || '7', depth + 1 FROM chain WHERE depth < 2) SELECT k, count(*) AS m FROM chain GROUP BY k",
    # Views
    "SELECT id FROM altered WHERE ssn = 'N/A' OR name = 'li' OR num = 1",
    "SELECT ssn, name, count(*) AS k FROM altered GROUP BY ssn, name",
    "SELECT a.id, b.id AS other FROM altered a JOIN people b ON a.ssn = b.ssn",
    "SELECT a.id, b.id AS other FROM altered a JOIN people b ON a.spouse = b.spouse",
    "SELECT id, visit FROM pairs WHERE name = 'Li' OR name IS NULL",
    "SELECT ssn, count(DISTINCT name) AS k FROM pairs GROUP BY ssn",
    # Nested columns
    "SELECT id, contact FROM nested WHERE contact.ssn = '900-12-3456' OR contact.city = '7'",
    "SELECT id FROM nested WHERE contact.name NOT IN ('Li', 'Zoë', '', 'x')",
    "SELECT id, contact IS NULL AS a, contact.ssn IS NULL AS b, ssns IS NULL AS c FROM nested",
    "SELECT contact.name AS k, count(*) AS m FROM nested GROUP BY 1",
    "SELECT DISTINCT contact FROM nested",
    "SELECT DISTINCT ssns FROM nested",
    "SELECT id, ssns FROM nested WHERE array_has(ssns, '7') OR ssns[1] = 'N/A' OR ssns = ['900123456']",
    "SELECT k, count(*) AS m FROM (SELECT unnest(ssns) AS k FROM nested) WHERE k <> '7' GROUP BY k",
    "SELECT id, contact, unnest(ssns) AS k FROM nested",
    "SELECT a.id, a.contact, a.ssns FROM people b LEFT JOIN nested a ON a.contact['ssn'] = b.ssn",
    "SELECT a.id, b.id AS other FROM nested a JOIN people b ON a.contact['city'] = b.ssn",
    "SELECT id, contact, ssns FROM nested ORDER BY contact.name, id LIMIT 7",
]


@pytest.mark.parametrize("sql", ODDITIES)
def test_functions_casts_views_and_nested_columns(world, sql):
    world.clear.check(sql)
    world.north.check(sql)
    for reader in [world.partly, world.masked, world.mixed]:
        reader.agree(sql)


def test_parameters_are_literals(world):
    for column, values in [("ssn", ["900-12-3456", "", "7"]), ("num", [7, 2**53 + 1, 7.5]), ("grade", [7, 101, None])]:
        for value in values:
            literal = text(value) if isinstance(value, str) else "NULL" if value is None else value
            sql = f"SELECT id FROM people WHERE {column} = {{}} ORDER BY id"
            assert world.clear.agree(sql.format("$1"), value) == world.clear.agree(sql.format(literal))


def test_zeros_and_nans_compare_as_the_engine_has_it(world):
    table = pa.table({"id": range(6), "k": [0.0, -0.0, float("nan"), -float("nan"), 1.0, None]})
    store(world.cr, "floats", table, {"k": "ratio"})
    reader = world.reader("floater", "SELECT, REVEAL ON floats")
    for sql in [
        "SELECT id FROM floats WHERE k = 0.0",
        "SELECT id FROM floats WHERE k = -0.0",
        "SELECT id FROM floats WHERE k = CAST('NaN' AS DOUBLE)",
        "SELECT a.id, b.id AS other FROM floats a JOIN floats b ON a.k = b.k",
        "SELECT count(*) AS m FROM floats GROUP BY k",
        "SELECT count(DISTINCT k) AS m FROM floats",
    ]:
        assert reader.agree(sql) is not None


def test_a_hashed_column_stays_a_token(world):
    table = pa.table({"id": range(4), "k": ["a", "b", "a", None], "ssn": DIGITS[:4]})
    store(world.cr, "hashed", table, {"k": "digest", "ssn": "ssn"})
    reader = world.reader("hasher", "SELECT, REVEAL ON hashed")
    assert reader.agree("SELECT id FROM hashed WHERE k = 'a'") is None
    assert as_rows(reader.agree("SELECT count(DISTINCT k) FROM hashed")) == [(2,)]
    assert as_rows(reader.agree("SELECT b.ssn FROM hashed a JOIN hashed b ON a.k = b.k AND a.id < b.id")) == [
        (DIGITS[2],)
    ]


def test_a_value_that_is_not_shown_cannot_be_found_by_guessing(world):
    for column in ["ssn", "name", "num"]:
        for value in PRESENT[column]:
            where = f"FROM people WHERE {column} IN ({value})"
            assert world.partly.late(f"SELECT id {where}") == world.north.late(f"SELECT id {where}")
    assert world.clear.late.ids("people WHERE ssn = '900-12-3456'")
    assert not world.masked.late.ids("people WHERE ssn = '900-12-3456'")
    assert world.mixed.agree("SELECT id FROM visits WHERE ssn = '900-12-3456'") is None


class RandomQuery:
    """Stacks operators at random. Every step gives `id`, the protected columns `p` and `q`, and the open `n`."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        family = self.chance.choice([["ssn", "spouse", "phone"], ["name", "note"], ["num", "sealed", "grade"]])
        self.columns = self.chance.choice([family, [self.chance.choice(["born", "amount", "email", "card"])]])

    def literal(self):
        return self.chance.choice(PRESENT[self.chance.choice(self.columns)])

    def condition(self, depth=2):
        pick = self.chance.choice
        if depth and self.chance.random() < 0.5:
            return (
                f"{pick(['', 'NOT '])}({self.condition(depth - 1)} {pick(['AND', 'OR'])} {self.condition(depth - 1)})"
            )
        test = pick(
            [
                f"{pick(['=', '<>', '<>', '>=', 'IS DISTINCT FROM'])} {pick([self.literal(), self.literal(), 'q'])}",
                f"{pick(['IN', 'NOT IN'])} ({', '.join(self.literal() for _ in range(pick([2, 4])))})",
                pick(["IS NULL", "IS NOT NULL"]),
            ]
        )
        return pick([f"(p {test})", f"(q {test})", "(id % 3 <> 0)"])

    def step(self, depth):
        pick = self.chance.choice
        if not depth:
            table = pick(["people", "visits", "legacy", "lately"])
            return f"SELECT id, {pick(self.columns)} AS p, {pick(self.columns)} AS q, n FROM {table}"
        a, b = f"({self.step(depth - 1)}) a", f"({self.step(self.chance.randrange(depth))}) b"
        on = pick(["a.p = b.p", "a.p = b.q", "a.id = b.id", "a.p = b.p AND a.q <> b.q", "a.q = b.q AND a.n = b.n"])
        join = pick(["", "LEFT", "RIGHT", "FULL"])
        return pick(
            [
                f"SELECT * FROM {a} WHERE {self.condition()}",
                f"SELECT id, q AS p, {pick(['p', 'coalesce(p, q)', 'nullif(p, q)'])} AS q, n FROM {a}",
                f"SELECT a.id, a.p, b.q, b.n FROM {a} {join} JOIN {b} ON {on} AND b.id % 4 = 1",
                f"SELECT a.id, b.p, a.q, a.n FROM {a} {join} JOIN {b} ON {on} AND b.id % 4 = 1",
                f"SELECT * FROM {a} WHERE {pick(['', 'NOT'])} EXISTS (SELECT 1 FROM {b} WHERE {on})",
                f"SELECT min(id) AS id, p, q, count(*) AS n FROM {a} GROUP BY {pick(['p, q', 'ROLLUP (p, q)'])}",
                f"SELECT max(id) AS id, p, min(q) AS q, count(DISTINCT q) AS n FROM {a} GROUP BY p",
                f"SELECT DISTINCT id % 2 AS id, p, q, n % 2 AS n FROM {a}",
                f"SELECT * FROM {a} ORDER BY {', '.join(self.chance.sample(['id', 'p DESC', 'q', 'n'], 4))} LIMIT 15",
                f"SELECT id, p, q, count(q) OVER (PARTITION BY p) AS n FROM {a}",
                f"SELECT * FROM {a} {pick(['UNION', 'UNION ALL', 'EXCEPT'])} SELECT * FROM {b}",
            ]
        )


@pytest.mark.parametrize("seed", range(12))
def test_random_queries(world, seed):
    for number in range(8):
        sql = RandomQuery(seed * 100 + number).step(2 + number % 2)
        (world.north if number == 0 else world.clear).check(sql)
        if number < 3:
            [world.partly, world.masked, world.mixed][number].agree(sql)


CROWD = 3000


def ssn(number):
    return f"900-00-{number:04}"


@pytest.fixture(scope="module")
def crowd(world):
    """Tables with no NULLs, in which each person has their own values, and two orders."""
    ids = range(CROWD)
    names, incomes = [f"Name {n}" for n in ids], [n * 7919 % CROWD for n in ids]
    table = pa.table({"id": ids, "ssn": list(map(ssn, ids)), "name": names, "num": ids, "income": incomes})
    rules = {"ssn": "ssn", "name": "name", "num": "num"}
    store(world.cr, "crowd", table.append_column("note", [names]), rules | {"note": "note"})
    store(world.cr, "orders", pa.concat_tables([table, table]), rules)
    store(world.cr, "sorted_file", table, rules, "attach")
    return world.reader("counter", "SELECT, REVEAL ON crowd", "SELECT, REVEAL ON orders")


def values_revealed(session, sql):
    kind, count = session(f"EXPLAIN ANALYZE {sql}")[-1]
    assert kind == "Values revealed"
    return int(count)


@pytest.mark.parametrize(
    ("sql", "count"),
    [
        ("SELECT id, income FROM crowd", 0),
        ("SELECT count(*) FROM (SELECT * FROM crowd)", 0),
        ("SELECT ssn FROM crowd", CROWD),
        ("SELECT ssn, name, num, note FROM crowd", 4 * CROWD),
        ("SELECT id FROM crowd WHERE ssn = '900-00-0007'", 0),
        ("SELECT id FROM crowd WHERE num = 7 OR name = 'Name 8'", 0),
        ("SELECT id FROM crowd WHERE ssn <> '900-00-0007' AND name IS NOT NULL", 0),
        ("SELECT name, note FROM crowd WHERE ssn = '900-00-0007'", 2),
        ("SELECT * FROM crowd WHERE ssn = '111-11-1111'", 0),
        ("SELECT name FROM crowd WHERE num IN (1, 2, 3, 4, 5, -1)", 5),
        ("SELECT id FROM crowd WHERE ssn NOT IN ('1', '2', '3', '4', '5')", 0),
        ("SELECT name, note FROM crowd WHERE income % 1000 = 7", 6),
        ("SELECT name FROM crowd WHERE ssn LIKE '%-000_'", CROWD + 10),
        ("SELECT id FROM crowd WHERE ssn LIKE '9%' AND income % 1000 = 7", 3),
        ("SELECT id FROM crowd WHERE note = 'Name 7'", CROWD),
        ("SELECT * FROM crowd ORDER BY income LIMIT 10", 40),
        ("SELECT name FROM crowd LIMIT 10 OFFSET 100", 10),
        ("SELECT name FROM crowd ORDER BY ssn LIMIT 10", CROWD + 10),
        ("SELECT count(ssn), count(DISTINCT name) FROM orders", 0),
        ("SELECT count(DISTINCT ssn) FROM orders", 0),
        ("SELECT DISTINCT ssn FROM orders", CROWD),
        ("SELECT sum(income) FROM orders GROUP BY ssn", 0),
        ("SELECT name, sum(income) FROM orders GROUP BY name ORDER BY 2 DESC LIMIT 5", 5),
        ("SELECT count(*) FROM crowd a JOIN orders b ON a.ssn = b.ssn AND a.num = b.num", 0),
        ("SELECT a.name FROM crowd a JOIN orders b ON a.ssn = b.ssn WHERE b.id < 3", 6),
        ("SELECT b.name FROM crowd a LEFT JOIN orders b ON a.id = b.id WHERE a.ssn = '900-00-0007'", 2),
        ("SELECT name FROM crowd WHERE ssn IN (SELECT ssn FROM orders WHERE income < 4)", 4),
        ("SELECT name FROM crowd a WHERE NOT EXISTS (SELECT 1 FROM orders b WHERE a.num = b.num AND b.id > 1)", 2),
    ],
)
def test_only_the_values_that_are_needed_are_revealed(crowd, sql, count):
    assert values_revealed(crowd.late, sql) == count


def test_a_filter_goes_into_a_plain_view_and_tells_nothing_of_the_rows_that_a_view_leaves_out(world, crowd):
    world.db(
        "CREATE VIEW low (number, code) AS SELECT id, ssn FROM crowd WHERE id < 100;"
        "CREATE VIEW matched AS SELECT id, name FROM crowd WHERE ssn LIKE '%-000_';"
        "CREATE VIEW computed AS SELECT id, 1000 / (id - 500) AS share FROM crowd WHERE id < 100"
    )
    user = world.db.user("SELECT ON low", "SELECT ON matched", "SELECT ON computed", "REVEAL ON crowd")
    for condition, count in [("number = 7", 1), ("code = '900-00-0007'", 1), ("number = 700", 0), ("code > '91'", 100)]:
        assert values_revealed(user, f"SELECT code FROM low WHERE {condition}") == count
    assert user("SELECT code FROM low WHERE number IN (7, 700)") == [("900-00-0007",)]
    assert user("EXPLAIN ANALYZE SELECT id FROM matched")[-1] == ("Values revealed", "not shown for this view")
    assert user("SELECT id FROM computed WHERE id = 500 AND share > 0") == []


def test_without_the_rule_every_row_is_revealed(crowd):
    assert values_revealed(crowd.eager, "SELECT id FROM crowd WHERE ssn = '900-00-0007'") >= CROWD


def test_masks_and_row_filters_reveal_late_too(world, crowd):
    masked = world.db.user("SELECT ON crowd", "REVEAL ON crowd (ssn) MASKED WITH last(4)")
    assert values_revealed(masked, "SELECT ssn FROM crowd ORDER BY income LIMIT 10") == 10
    few = world.db.user("SELECT ON crowd WHERE id < 100", "REVEAL ON crowd")
    assert values_revealed(few, "SELECT name FROM crowd") == 100
    assert values_revealed(few, "SELECT name FROM crowd WHERE ssn IN ('900-00-0007', '900-00-0700')") == 1
    assert values_revealed(world.db.user("SELECT ON crowd"), "SELECT * FROM crowd") == 0


EXPLAINS = ["EXPLAIN", "EXPLAIN VERBOSE", "EXPLAIN ANALYZE", "EXPLAIN ANALYZE VERBOSE"]


def plan(session, sql):
    return "\n".join(f"{kind}: {text}" for kind, text in session(sql))


def without_noise(plan):
    """Timings, clock times, and the random names of working columns."""
    return re.sub(r"\b[\d.]+(ns|µs|ms|s)\b|\b[0-9a-f]{32}\b|\d{4}-\d\d-\d\d[ T][\d:.]+", "", plan)


def assert_can_look_alike(sql, one, other):
    """Some counts depend on how threads interleave, so each side has several tries at matching any of the other's."""
    seen = [set(), set()]
    for _ in range(12):
        for outputs, look in zip(seen, [one, other], strict=True):
            outputs.add(without_noise(look()))
        if seen[0] & seen[1]:
            return
    assert min(seen[0]) == min(seen[1]), sql


@pytest.mark.parametrize(
    ("column", "guess"),
    [("ssn", "314-15-9265"), ("name", "Nobody"), ("num", "31415"), ("born", "1931-04-15"), ("amount", "31415.92")],
)
def test_no_plan_or_error_shows_the_token_of_a_literal(world, column, guess):
    token = world.cr("tokenize", column, stdin=guess).stdout.decode().strip()
    # A plan may print a date as its days, and a decimal without its point.
    forms = [token, token.replace(".", "").lstrip("-")]
    forms += [f"({(date.fromisoformat(token) - date(1970, 1, 1)).days})"] if column == "born" else []
    value = {"num": guess, "amount": f"CAST('{guess}' AS DECIMAL(10, 2))"}.get(column, text(guess))
    for sql in [
        f"SELECT * FROM people WHERE {column} = {value}",
        f"SELECT id FROM legacy WHERE {column} NOT IN ({value}, {', '.join(PRESENT[column])})",
        f"SELECT {column} <> {value}, count(*) FROM lately GROUP BY 1",
        f"SELECT a.id FROM people a JOIN people b ON a.{column} = b.{column} WHERE b.{column} = {value}",
    ]:
        shown = [plan(world.clear.late, f"{explain} {sql}") for explain in EXPLAINS]
        shown += [
            world.clear.late.post(sql).text,
            world.clear.late.post(f"SELECT 1 / (0 * count(*)) FROM ({sql})").text,
        ]
        assert not [form for form in forms if form in "".join(shown)], sql


@pytest.mark.parametrize("explain", EXPLAINS)
def test_a_plan_does_not_confirm_a_guess_at_the_token_of_a_literal(world, explain):
    right, wrong = world.cr("tokenize", "ssn", stdin="314-15-9265\n271-82-8182").stdout.decode().split()

    def look(token):
        sql = f"{explain} SELECT id FROM people WHERE ssn = '314-15-9265' AND token(ssn) = '{token}'"
        return lambda: plan(world.clear.late, sql).replace(token, "")

    assert_can_look_alike(explain, look(right), look(wrong))


@pytest.mark.parametrize("shown", [[], ["REVEAL ON orders (ssn) MASKED WITH redact"]])
def test_a_join_does_not_carry_a_guess_over_to_a_table_whose_values_are_not_shown(world, crowd, shown):
    """Neither guess is in `people`, and one is in `orders`. Only LOOKUP may tell them apart."""
    user = world.db.user("SELECT, REVEAL ON people", "SELECT ON orders", *shown)

    def look(sql, guess):
        return lambda: plan(user, f"EXPLAIN ANALYZE {sql.format(guess)}").replace(guess, "")

    for sql in [
        "SELECT b.id FROM people a JOIN orders b ON a.ssn = b.ssn WHERE a.ssn = '{}'",
        "SELECT b.id FROM people a LEFT JOIN orders b ON a.ssn = b.ssn WHERE a.ssn IN ('{}', '1')",
        "SELECT id FROM orders WHERE ssn IN (SELECT ssn FROM people WHERE ssn = '{}')",
    ]:
        assert_can_look_alike(sql, look(sql, ssn(7)), look(sql, ssn(9999)))


def test_a_plan_shows_no_token_of_a_masked_column(world, crowd):
    masked = world.db.user("SELECT ON crowd", "SELECT ON orders", "REVEAL ON ELEMENT ssn MASKED WITH last(4)")
    tokens = {token for (token,) in world.db("SELECT ssn FROM crowd")}
    for sql in [
        "SELECT count(*) FROM crowd a JOIN orders b ON a.ssn = b.ssn WHERE a.id = 7",
        "SELECT id FROM orders WHERE ssn IN (SELECT ssn FROM crowd WHERE id < 3)",
        "SELECT ssn FROM crowd ORDER BY ssn LIMIT 1",
        "SELECT max(ssn) FROM crowd",
    ]:
        for explain in EXPLAINS:
            assert not tokens & set(re.findall(r"\d{3}-\d\d-\d{4}", plan(masked, f"{explain} {sql}"))), sql


def test_the_statistics_of_a_clear_file_are_not_used_for_its_tokens(world, crowd):
    user = world.db.user("SELECT, LOOKUP ON sorted_file", "SELECT ON crowd")
    tokens = sorted(int(token) for (token,) in user("SELECT num FROM crowd"))
    for sql, expected in [
        ("SELECT min(token(num)), max(token(num)) FROM sorted_file", [(tokens[0], tokens[-1])]),
        ("SELECT num FROM sorted_file ORDER BY num LIMIT 2", [(tokens[0],), (tokens[1],)]),
        ("SELECT count(*) FROM sorted_file WHERE token(num) < 0", [(sum(token < 0 for token in tokens),)]),
        ("SELECT count(*) FROM sorted_file WHERE token(num) = 7", [(0,)]),
        ("SELECT b.id FROM crowd a JOIN sorted_file b ON a.num = b.num WHERE a.id = 2999", [(2999,)]),
        ("SELECT b.id FROM crowd a JOIN sorted_file b ON a.ssn = b.ssn WHERE a.id = 7", [(7,)]),
    ]:
        assert [tuple(map(int, row)) for row in user(sql)] == expected, sql
        for explain in EXPLAINS:
            shown = plan(user, f"{explain} {sql}")
            assert not re.search(r"900-00-\d{4}|Name \d|splits=[0-3]/4", shown), shown


def twin(changed):
    """A table whose `changed` part has other values: longer, shorter, NULL, and far outside the range of the rest."""
    rows = []
    for n in range(400):
        north = n < 100 or (n < 300 and n % 3 == 0)
        row = {"id": n, "region": "north" if north else "south", "ssn": ssn(n), "name": f"Name {n}", "num": n}
        row |= {"income": n * 37 % 400, "remark": f"An open remark, number {n}"}
        other = {"ssn": ssn(7), "name": "N" * (n % 90) or None, "num": -n, "income": 10**6 - n, "remark": "r" * n}
        if changed in ("rows", "count") and not north:
            rows += [row | other | {"id": 10**6 - n}] * (1 if changed == "rows" else n % 4)
        elif changed == "values" and not north:
            rows.append(row | {column: other[column] for column in ["ssn", "name", "num"]})
        elif changed == "column":
            rows.append(row | {"income": other["income"]})
        elif changed == "digits":
            rows.append(row | {"ssn": f"{999 - n}-55-{n:04}"})
        else:
            rows.append(row)
    return [[row for row in rows if min(row["id"], 10**6 - row["id"]) // 100 == part] for part in range(4)]


HIDING = {
    "rows": ["SELECT ON t WHERE region = 'north'", "REVEAL ON t"],
    "count": ["SELECT ON t WHERE region = 'north'"],
    "values": ["SELECT ON t", "northern"],
    "column": ["SELECT, REVEAL ON t", "DENY SELECT ON t (income)"],
    "digits": ["SELECT ON t", "REVEAL ON t (ssn) MASKED WITH last(4)"],
}
PRYING = [
    "SELECT * FROM t",
    "SELECT count(*), count(name), min(id), max(id) FROM t",
    "SELECT remark FROM t WHERE id > 350",
    "SELECT id FROM t WHERE id = 999899",
    "SELECT id FROM t WHERE income > 1000",
    "SELECT id FROM t WHERE name IS NULL",
    "SELECT name FROM t WHERE ssn = '900-00-0007'",
    "SELECT name FROM t WHERE ssn IN ('900-00-0301', '698-55-0301') OR num = -301",
    "SELECT ssn, remark FROM t ORDER BY id DESC LIMIT 3",
    "SELECT id FROM t ORDER BY ssn LIMIT 3",
    "SELECT region, count(DISTINCT ssn) FROM t GROUP BY region",
    "SELECT a.name FROM t a JOIN t b ON a.id = b.id WHERE b.id < 5",
    "SELECT t.name FROM (VALUES (301), (999699)) v (id) JOIN t ON t.id = v.id",
]


@pytest.mark.parametrize("command", ["protect", "attach"])
@pytest.mark.parametrize("changed", HIDING)
def test_what_is_hidden_changes_no_plan_and_no_count(tmp_path, changed, command):
    first, second = Cloakroom(tmp_path / "first"), Cloakroom(tmp_path / "second")
    first("init")
    first("sql", "CREATE ELEMENT num AS integer; CREATE ROLE northern")
    second.copy_home(first)
    rules = ["--no-scan", "--column=ssn=ssn", "--column=name=name", "--column=num=num"]
    with contextlib.ExitStack() as stack:
        users = []
        for cr, parts in [(first, twin(None)), (second, twin(changed))]:
            (cr.folder / "t").mkdir()
            for number, rows in enumerate(parts):
                pq.write_table(pa.Table.from_pylist(rows), path := cr.folder / f"t/{number}.parquet")
                if command == "protect":
                    cr("protect", path, "--table", "t", *(["--append"] if number else rules))
            if command == "attach":
                cr("attach", "t", "t", *rules)
            db = stack.enter_context(Warehouse(cr))
            db("GRANT SELECT ON t TO northern WHERE region = 'north'; GRANT REVEAL ON t TO northern")
            users.append(db.user(*HIDING[changed]))
        for sql in filter(users[0].may, PRYING):
            assert users[0](sql) == users[1](sql)
            for explain in ["EXPLAIN VERBOSE", "EXPLAIN ANALYZE"]:
                assert_can_look_alike(sql, *(partial(plan, user, f"{explain} {sql}") for user in users))
