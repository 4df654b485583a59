"""Fixtures for a warehouse that teams share: a running gateway, its operator, and users made on demand."""

import itertools
import json
import re

import pyarrow.parquet as pq
import pyarrow.parquet.encryption as pe
import pytest
from clients import ARROW, as_rows, bearer, http, ok, post, problem
from conftest import Cloakroom
from gateway import Gateway

PEOPLE = [
    (1, "900-11-1111", "Ana Bel", "north", 1),
    (2, "900-22-2222", "Li", "north", 2),
    (3, "900-33-3333", "Omar Fen", "south", 20),
    (4, None, "Zoë", "south", 4),
]
COLUMNS = "id BIGINT PRIMARY KEY, ssn TEXT PROTECTED WITH ssn, name TEXT PROTECTED WITH name, region TEXT, y BIGINT"
TOKENIZE = ["TOKENIZE ON ELEMENT ssn", "TOKENIZE ON ELEMENT name"]
WRITE = "SELECT, INSERT, UPDATE, DELETE ON people"
NORTH = "SELECT ON people WHERE region = 'north'"
PAST, FUTURE = "'2001-01-01'", "'2999-01-01'"


def literal(value):
    match value:
        case None:
            return "NULL"
        case str():
            return "'" + value.replace("'", "''") + "'"
        case list():
            return f"[{', '.join(map(literal, value))}]"
    return str(value)


def values(rows):
    return "VALUES " + ", ".join(f"({', '.join(map(literal, row))})" for row in rows)


def in_order(rows):
    return sorted(rows, key=lambda row: [(cell is None, cell) for cell in row])


def grant(text, grantee):
    """`SELECT ON t WHERE …`, `DENY SELECT ON t` or a role, as a statement for that grantee."""
    what, rest = re.fullmatch(r"(.*?)( (?:WHERE|MASKED|UNTIL) .*|)", text).groups()
    return f"{'' if what.startswith('DENY') else 'GRANT '}{what} TO {grantee}{rest}"


class Session:
    """Calling it runs SQL over HTTP. That gives the count of a write, or rows, which are sorted unless SQL did that."""

    def __init__(self, gateway, name, key):
        self.gateway, self.name, self.key = gateway, name, key
        self.client = http(gateway, bearer(key))

    def post(self, sql, *parameters):
        response = self.client.post("/v1/sql", json={"sql": sql, "params": parameters})
        assert response.status_code != 500, f"{sql}\n{response.text}"
        return response

    def __call__(self, sql, *parameters):
        response = self.post(sql, *parameters)
        assert response.is_success, f"{sql}\n{response.text}"
        if "rows_written" in (answer := response.json()):
            return answer["rows_written"]
        rows = [tuple(row.values()) for row in answer.get("rows", [])]
        return rows if "ORDER BY" in sql or not sql.startswith(("SELECT", "WITH")) else in_order(rows)

    def refused(self, sql, *parameters):
        response = self.post(sql, *parameters)
        assert response.is_client_error, f"{sql}\n{response.text}"
        return response.json()["detail"]

    def denied(self, sql):
        return problem(self.post(sql), 403)

    def may(self, sql):
        return self.post(sql).is_success

    def ids(self, source="people"):
        return [row[0] for row in self(f"SELECT id FROM {source}")]

    def columns(self, source):
        return ok(self.post(f"SELECT * FROM {source}"))["columns"]

    def tickets(self, sql):
        return ok(self.client.post("/v1/plan", json={"sql": sql}))["tickets"]

    def read(self, tickets):
        answers = [post(self.gateway, {"Accept": ARROW}, "/v1/read", {"ticket": ticket}) for ticket in tickets]
        return in_order(row for answer in answers for row in as_rows(ok(answer)))


class Warehouse(Session):
    """The operator's session at a gateway of its own."""

    def __init__(self, cr):
        cr.attempt("init")
        gateway = Gateway(cr, "--private")
        super().__init__(gateway, "operator", json.loads(gateway.process.stdout.readline())["api_key"])
        self.cr, self.sessions, self.numbers = cr, [self], itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for session in self.sessions:
            session.client.close()
        self.gateway.__exit__()

    def user(self, *grants, name=None):
        name = name or f"user{next(self.numbers)}"
        script = [f"CREATE USER IF NOT EXISTS {name}", *(grant(text, name) for text in grants)]
        [(_, _, key)] = self("; ".join([*script, f"CREATE API KEY key{next(self.numbers)} FOR {name}"]))
        self.sessions.append(Session(self.gateway, name, key))
        return self.sessions[-1]

    def add_people(self):
        """The table `people` in two files, the role `legal`, and `clear`, who sees every value of both elements."""
        self(f"CREATE TABLE people ({COLUMNS}); CREATE ROLE legal")
        self(f"INSERT INTO people {values(PEOPLE[:2])}; INSERT INTO people {values(PEOPLE[2:])}")
        self.clear = self.user("SELECT ON people", "REVEAL ON ELEMENT ssn", "REVEAL ON ELEMENT name", name="clear")
        return self

    def people(self):
        return self.clear("SELECT * FROM people")

    def files(self, pattern="*.*"):
        return set((self.cr.home / "tables").rglob(pattern))

    def on_disk(self):
        """Each data file's rows, as whoever has its key would see them."""
        return [open_file(self.cr, path) for path in self.files() if path.read_bytes().startswith(b"PARE")]


def open_file(cr, path):
    key = bytes.fromhex(cr("keys", "file-key", path).stdout.decode())

    class Given(pe.KmsClient):
        def unwrap_key(self, wrapped, master):
            return key

    properties = pe.CryptoFactory(lambda _: Given()).file_decryption_properties(pe.KmsConnectionConfig())
    return pq.ParquetFile(path, decryption_properties=properties).read()


@pytest.fixture
def db(cr):
    with Warehouse(cr) as warehouse:
        yield warehouse.add_people()


@pytest.fixture(scope="module")
def module_db(tmp_path_factory):
    with Warehouse(Cloakroom(tmp_path_factory.mktemp("warehouse"))) as warehouse:
        yield warehouse.add_people()


@pytest.fixture
def same_db(module_db):
    """One warehouse for a module's tests that must leave `people` as it was."""
    yield module_db
    assert module_db.people() == PEOPLE
