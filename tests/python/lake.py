"""Tables and users for the tests of the Python package, and random filters over them.

Tests import this before pytest loads it as a plugin: PYTEST_DONT_REWRITE
"""

import struct
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import Cloakroom
from gateway import Gateway

import cloakroom

PASSWORD = "correct horse"
ROWS = 60_000
RULES = {"ssn": "ssn", "name": "name", "born": "date", "income": "integer"}

# ana sees tokens, cleo sees everything, nora sees the north with a mask, and lee loads.
POLICY = f"""
    CREATE ROLE reader; GRANT SELECT ON people TO reader; GRANT SELECT ON odd TO reader;
    {"".join(f"CREATE USER {user} PASSWORD '{PASSWORD}';" for user in ["ana", "cleo", "nora", "lee"])}
    GRANT reader TO ana, cleo;
    GRANT SELECT ON people TO nora WHERE region = 'north'; GRANT REVEAL ON people (ssn) TO nora MASKED WITH last(4);
    GRANT REVEAL ON odd (revealed, birthday) TO ana; GRANT REVEAL ON odd (masked) TO ana MASKED WITH last(4);
    GRANT REVEAL ON odd (rounded) TO ana MASKED WITH bucket(10); GRANT REVEAL ON odd (bare) TO ana MASKED WITH token;
    GRANT CREATE TO lee;
""" + "".join(
    f"GRANT REVEAL ON ELEMENT {element} TO cleo, lee; GRANT TOKENIZE ON ELEMENT {element} TO cleo, lee;"
    for element in RULES
)

NEGATIVE_NAN = struct.unpack("<d", bytes.fromhex("000000000000f8ff"))[0]
FLOATS = [0.0, -0.0, 0.1, 1.5, -1.5, 2.0**-40, float("inf"), float("-inf"), float("nan"), NEGATIVE_NAN]
TEXTS = ["", " ", "a", "A", "a ", "ab", "é", "z", "\uffff", "😀", "O'Hara", "$1", "%", "\\", "longer than twelve bytes"]
DATES = [date(1500, 3, 1), date(1969, 12, 31), date(1970, 1, 1), date(2024, 2, 29), date(9999, 12, 31)]
TIMES = [datetime(1969, 12, 31, 23, 59, 59, 999000), datetime(2024, 10, 27, 0, 30), datetime(2024, 10, 27, 1, 30)]
SSNS = ["900-11-0001", "900-22-0001", "900-33-0002", "007", ""]

#: Where engines could disagree: each column's type, values and rule.
ODD = {
    "tiny": (pa.int8(), [-128, -1, 0, 1, 127], None),
    "big": (pa.int64(), [-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1], None),
    "unsigned": (pa.uint64(), [0, 1, 2**63, 2**64 - 1], None),
    "single": (pa.float32(), FLOATS, None),
    "double": (pa.float64(), [*FLOATS, 0.1 + 0.2, 5e-324], None),
    "money": (pa.decimal128(20, 2), list(map(Decimal, ["-0.01", "0", "1.5", "1.51", "123456789012345678.91"])), None),
    "flag": (pa.bool_(), [False, True], None),
    'odd "name".x': (pa.string(), TEXTS, None),
    "kind": (pa.dictionary(pa.int32(), pa.string()), ["a", "B", "c"], None),
    "day": (pa.date32(), DATES, None),
    "milli": (pa.timestamp("ms"), TIMES, None),
    "nano": (pa.timestamp("ns"), [-1000, 0, 1000, 2000], None),
    "zoned": (pa.timestamp("us", "Europe/Berlin"), [time.replace(tzinfo=UTC) for time in TIMES], None),
    "token": (pa.string(), SSNS, "ssn"),
    "number": (pa.int64(), [1, 2, 30], "integer"),
    "revealed": (pa.string(), SSNS, "ssn"),
    "birthday": (pa.date32(), DATES[1:4], "date"),
    "masked": (pa.string(), SSNS, "ssn"),
    "rounded": (pa.int64(), [1, 9, 11, 25], "integer"),
    "bare": (pa.int64(), [1, 2, 30], "integer"),
}


def people(start=0, stop=ROWS):
    ids = range(start, stop)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "ssn": [None if n % 50 == 7 else f"9{n % 100:02}-{n // 100 % 100:02}-{n // 10_000:04}" for n in ids],
            "name": [f"{['Al', 'Zoë', '测试'][n % 3]} {n % 1000}" for n in ids],
            "born": [date(1950, 1, 1) + timedelta(n % 20_000) for n in ids],
            "income": [None if n % 50 == 9 else n * 7 % 90_000 for n in ids],
            "region": [["north", "south", "east"][n % 3] for n in ids],
        }
    )


def protect(cr, name, table, rules=None):
    """Makes a table, or without `rules` appends to it."""
    path = cr.folder / f"{name}.parquet"
    pq.write_table(table, path)
    options = ["--append"] if rules is None else ["--no-scan", *(f"--column={c}={rule}" for c, rule in rules.items())]
    cr("protect", path, "--table", name, *options)


def fill(cr):
    for start in range(0, ROWS, ROWS // 3):
        protect(cr, "people", people(start, start + ROWS // 3), None if start else RULES)
    # Files of one and two rows have narrow statistics, so a wrong pushed filter would skip them.
    for start, stop in [(0, 1), (1, 3), (3, 200)]:
        columns = {"id": pa.array(range(start, stop), pa.int32())}
        for name, (kind, values, _) in ODD.items():
            drawn = [*values, None] * (stop - start)
            columns[name] = pa.array(Random(f"{name} {start}").sample(drawn, stop - start), kind)
        rules = {name: rule for name, (_, _, rule) in ODD.items() if rule}
        protect(cr, "odd", pa.table(columns), None if start else rules)
    cr("sql", POLICY)
    return cr


def login(gateways, user, **options):
    urls = [gateway.url for gateway in gateways] if isinstance(gateways, list) else gateways.url
    return cloakroom.connect(urls, user=user, password=PASSWORD, **options)


def random_filter(random, table, leaf, combine, depth=2):
    """Builds a filter from `leaf(column, operator, constants)` and `combine("AND" | "OR" | "NOT", terms)`."""
    if depth and random.random() < 0.55:
        operator = random.choice(["AND", "OR", "NOT"])
        count = 1 if operator == "NOT" else 2
        # Terms on one column meet the gateway's rules for simplifying.
        narrowed = table.select([random.choice(table.column_names)]) if random.random() < 0.3 else table
        return combine(operator, [random_filter(random, narrowed, leaf, combine, depth - 1) for _ in range(count)])
    column = random.choice(table.column_names)
    operator = random.choice(["=", "!=", "<", "<=", ">", ">=", "IN", "IN", "IS NULL", "BETWEEN"])
    count = {"IN": 3, "BETWEEN": 2, "IS NULL": 0}.get(operator, 1)
    values = table[column].drop_null()
    return leaf(column, operator, [_nudge(random, random.choice(values).as_py()) for _ in range(count)])


def _nudge(random, value):
    """Sometimes a constant between two of the column's values, or in another zone."""
    value = value.to_pydatetime() if hasattr(value, "to_pydatetime") else value
    if random.random() < 0.75:
        return value
    if isinstance(value, datetime):
        return value.astimezone(ZoneInfo("Asia/Tokyo")) if value.tzinfo else value + timedelta(microseconds=500)
    return value + Decimal("0.005") if isinstance(value, Decimal) else value


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    return fill(Cloakroom(tmp_path_factory.mktemp("lake")))


@pytest.fixture
def own_lake(cr, filled):
    """`cr`, with the tables and users, for a test that changes them or kills a gateway."""
    return cr.copy_home(filled)


@pytest.fixture(scope="session")
def lake(tmp_path_factory, filled):
    """A gateway that tests share."""
    with Gateway(Cloakroom(tmp_path_factory.mktemp("shared")).copy_home(filled)) as gateway:
        yield gateway


@pytest.fixture
def plans(monkeypatch):
    """The statement and parameters of each scan that this process plans."""
    seen, make = [], cloakroom._http.Request.of_json

    def spy(path, body, *more, **options):
        if path == "/v1/plan":
            seen.append((body["sql"], body["params"]))
        return make(path, body, *more, **options)

    monkeypatch.setattr(cloakroom._http.Request, "of_json", spy)
    return seen
