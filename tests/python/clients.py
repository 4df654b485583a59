"""Real clients of a gateway behind one interface, and the home that most tests of it start from."""

import contextlib
import itertools
import socket
import ssl
import time

import adbc_driver_flightsql.dbapi as flightsql
import httpx
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
from adbc_driver_manager import AdbcStatement

PASSWORD = "correct horse"
ARROW = "application/vnd.apache.arrow.stream"
ENDLESS_WORK = "SELECT sum(value % 7) FROM range(1000000000000000)"
ENDLESS_ROWS = "SELECT value, repeat('x', 200) AS filler FROM range(1000000000000000)"
FAILS_LATE = "SELECT value, 1 / (value - 200000) AS ratio FROM range(210000)"
DEFAULT_TLS = ssl.create_default_context()

PEOPLE = """\
id,ssn,name,born,income,region
1,900-12-3456,Zoë Marlun,1990-05-06,52000,north
2,900-98-7654,Li Wick,1950-12-31,61500,south
3,,Omar Fen,1985-01-15,,north
"""
SSNS = ["900-12-3456", "900-98-7654", None]
CROWD = 60_000
REGIONS = ["north", "south", "east"]
POLICY = f"""
    CREATE ROLE reader; GRANT SELECT ON people TO reader; GRANT SELECT ON crowd TO reader;
    {"".join(f"CREATE USER {user} PASSWORD '{PASSWORD}';" for user in ["ana", "otto", "sam", "nora", "loader", "eve"])}
    GRANT reader TO ana, otto, sam;
    GRANT REVEAL ON people TO otto, nora; GRANT REVEAL ON crowd TO otto, nora;
    GRANT REVEAL ON ELEMENT ssn TO sam MASKED WITH last(4);
    GRANT SELECT ON people TO nora WHERE region = 'north'; GRANT SELECT ON crowd TO nora WHERE region = 'north';
    DENY SELECT ON people (income) TO nora;
    {"".join(f"GRANT TOKENIZE, REVEAL ON ELEMENT {name} TO loader;" for name in ["ssn", "name", "born", "income"])}
"""


def crowd_row(number):
    return number, f"8{number:08}", f"Quillfeather {number}", REGIONS[number % 3]


def stock(cr):
    """Ana sees tokens, Otto everything, Sam masks, Nora the north, and Eve nothing. Loader converts values."""
    rules = [f"--column={rule}" for rule in ["ssn=ssn", "name=name", "born=date", "income=integer"]]
    cr("protect", cr.write("people.csv", PEOPLE), "--table", "people", "--no-scan", *rules)
    for start in range(0, CROWD, CROWD // 3):
        columns = zip(*map(crowd_row, range(start, start + CROWD // 3)), strict=True)
        pq.write_table(pa.table(list(columns), ["id", "ssn", "name", "region"]), cr.folder / "crowd.parquet")
        cr("protect", "crowd.parquet", "--table", "crowd", *(["--append"] if start else ["--no-scan", *rules[:2]]))
    cr("sql", POLICY)


numbers = itertools.count()


def new_user(gateway, *grants):
    """A user that no other test shares, with grants such as `SELECT ON people`."""
    user = f"user{next(numbers)}"
    granted = "".join(f"; GRANT {grant} TO {user}" for grant in grants)
    gateway.cr("sql", f"CREATE USER {user} PASSWORD '{PASSWORD}'{granted}")
    return user


def api_key(gateway, user):
    return bearer(gateway.cr.rows(f"CREATE API KEY key_of_{user} FOR {user}")[0][2])


def eventually(check, seconds=30):
    """What `check` returns, once that is true."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.1)
    return result


def as_rows(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def from_arrow(content):
    return pa.ipc.open_stream(content).read_all()


def to_arrow(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def http(gateway, who=None, address=None):
    """`who` is a user with the usual password, a name and a password, or headers. `address` is the client's own."""
    credential = {"headers": who} if isinstance(who, dict) else {"auth": (who, PASSWORD) if type(who) is str else who}
    transport = httpx.HTTPTransport(verify=DEFAULT_TLS, local_address=address)
    return httpx.Client(base_url=gateway.url, transport=transport, timeout=120, **credential)


def post(gateway, who, path, json=None, address=None, **options):
    with http(gateway, who, address) as client:
        return client.post(path, json=json, **options)


def post_arrow(gateway, who, path, table, **parameters):
    return post(gateway, who, path, content=to_arrow(table), headers={"Content-Type": ARROW}, params=parameters)


def get(gateway, path):
    with http(gateway) as client:
        return client.get(path)


def ok(response):
    assert response.status_code == 200, response.text
    return from_arrow(response.content) if response.headers["Content-Type"] == ARROW else response.json()


def problem(response, status):
    """The detail of an RFC 9457 problem that has this status."""
    assert response.status_code == status, response.text[:1000]
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.json().keys() >= {"type", "title", "status", "detail"}
    assert response.json()["status"] == status
    return response.json()["detail"]


def postgres(gateway, user, password=PASSWORD, **options):
    options = {"host": "127.0.0.1", "dbname": "anything", "autocommit": True, "gssencmode": "disable"} | options
    return psycopg.connect(port=gateway.postgres_port, user=user, password=password, **options)


def flight(gateway, who, password=PASSWORD, scheme="grpc", **options):
    """`who` is a user, or the headers of a token."""
    if isinstance(who, dict):
        options["adbc.flight.sql.authorization_header"] = who["Authorization"]
    elif who:
        options |= {"username": who, "password": password}
    return flightsql.connect(f"{scheme}://127.0.0.1:{gateway.flight_port}", db_kwargs=options, autocommit=True)


def raw(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


class Refused(Exception):
    """An error from the gateway, through any client."""


class Client(contextlib.AbstractContextManager):
    """One open connection. `rows` gives a whole result, and `pieces` reads one bit by bit."""

    def __init__(self, gateway, user, password=PASSWORD):
        with self._refusals():
            self.connection = self._connect(gateway, user, password)

    def rows(self, sql, *parameters):
        with self._refusals():
            return self._rows(sql, list(parameters))

    def pieces(self, sql):
        with self._refusals():
            yield from self._pieces(sql)

    def __exit__(self, *_):
        self.connection.close()

    @contextlib.contextmanager
    def _refusals(self):
        try:
            yield
        except self.errors as error:
            raise Refused(str(error)) from error


class Http(Client):
    errors = httpx.TransportError

    def _connect(self, gateway, user, password):
        token = self._checked(post(gateway, (user, password), "/v1/login")).json()["token"]
        return http(gateway, bearer(token) | {"Accept": ARROW})

    def _rows(self, sql, parameters):
        return as_rows(ok(self._checked(self.connection.post("/v1/sql", json={"sql": sql, "params": parameters}))))

    def _pieces(self, sql):
        with self.connection.stream("POST", "/v1/sql", json={"sql": sql}) as response:
            yield from self._checked(response).iter_raw()

    def _checked(self, response):
        if response.is_error:
            response.read()
            assert response.status_code != 500, response.text
            raise Refused(problem(response, response.status_code))
        return response


class Postgres(Client):
    errors = psycopg.Error

    def _connect(self, gateway, user, password):
        return postgres(gateway, user, password, cursor_factory=psycopg.RawCursor)

    def _rows(self, sql, parameters):
        cursor = self.connection.execute(sql, parameters or None, prepare=bool(parameters))
        return cursor.fetchall() if cursor.description else []

    def _pieces(self, sql):
        return self.connection.cursor().stream(sql, size=1000)


class Flight(Client):
    errors = (flightsql.Error, pa.ArrowException, OSError)

    def _connect(self, gateway, user, password):
        return flight(gateway, user, password)

    def _rows(self, sql, parameters):
        with self.connection.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            return as_rows(cursor.fetch_arrow_table())

    def _pieces(self, sql):
        """Not prepared, since closing a prepared statement would need the gateway to be there still."""
        with AdbcStatement(self.connection.adbc_connection) as statement:
            statement.set_sql_query(sql)
            with pa.RecordBatchReader.from_stream(statement.execute_query()[0]) as batches:
                yield from batches


CLIENTS = {"http": Http, "postgres": Postgres, "flight": Flight}
