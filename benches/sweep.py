"""Times each command and endpoint that works on a table, once, on a tiny, a long and a wide one. Prints milliseconds.

Run it through `benches/run`. It finds work that grows out of proportion; the other benchmarks give the exact figures.
The first row, DuckDB's copy of the same file, is the yardstick. The wide table has 1,000 columns, 300 of them
protected. Any failure ends the run.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import adbc_driver_flightsql.dbapi as flight
import duckdb
import harness
import httpx
import people
import psycopg
import pyarrow
import pyarrow.parquet
from harness import ARROW, Cloakroom, Gateway, Work

SHAPES = {"tiny": (10, 1), "long": (5_000_000, 1), "wide": (10_000, 100)}
PROTECTED = ["ssn", "card", "phone"]
PASSWORD = "correct horse"
CALL_VALUES = 300_000
Jobs = Iterator[tuple[str, Work]]


def write_input(rows: int, copies: int) -> dict[str, str]:
    """The people's columns, side by side `copies` times. Returns the elements by column."""
    people.write(Path("narrow.parquet"), rows)
    narrow, suffixes = duckdb.read_parquet("narrow.parquet"), ["", *(f"_{copy}" for copy in range(1, copies))]
    wide = narrow.select(", ".join(f"{name} AS {name}{suffix}" for suffix in suffixes for name in narrow.columns))
    wide.write_parquet("in.parquet")
    wide.write_csv("in.csv")
    wide.limit(10).write_parquet("few.parquet")
    narrow.select("ssn").write_csv("ssn.txt", header=False)
    narrow.select("ssn").limit(1).write_csv("one.txt", header=False)
    return {name + suffix: name for suffix in suffixes for name in PROTECTED}


def command(cloakroom: Cloakroom, *arguments: str, stdin: str = "/dev/null") -> Work:
    def run() -> None:
        with open(stdin) as values:
            done = subprocess.run(
                [cloakroom.binary, *arguments], stdin=values, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            )
        if done.returncode:
            sys.exit(f"{arguments[:4]}: {done.stderr.decode()}")

    return run


def commands(cloakroom: Cloakroom, elements: dict[str, str]) -> Jobs:
    columns = ["--no-scan", *(f"--column={column}={element}" for column, element in elements.items())]
    yield "DuckDB's copy", lambda: duckdb.read_parquet("in.parquet").write_parquet("copy.parquet")
    yield "`scan`", command(cloakroom, "scan", "in.parquet")
    yield "`scan`, CSV", command(cloakroom, "scan", "in.csv")
    yield "`protect --table`", command(cloakroom, "protect", "in.parquet", "--table=people", *columns)
    yield "`protect --out`", command(cloakroom, "protect", "in.parquet", "--out=safe.parquet", *columns)
    yield "`protect --out`, CSV, scanned", command(cloakroom, "protect", "in.csv", "--out=safe.csv")
    yield (
        "`protect --merge-on`, 10 rows",
        command(cloakroom, "protect", "few.parquet", "--table=people", "--merge-on=id"),
    )
    yield "`unprotect`", command(cloakroom, "unprotect", "safe.parquet", "--out=back.parquet")
    yield "`attach`", command(cloakroom, "attach", "outside", "safe.parquet")
    yield "`tokenize`", command(cloakroom, "tokenize", "ssn", stdin="ssn.txt")
    yield "`detokenize`", command(cloakroom, "detokenize", "ssn", stdin="ssn.txt")
    cloakroom(
        "sql",
        f"CREATE USER ana PASSWORD '{PASSWORD}'; GRANT SELECT, INSERT, UPDATE, DELETE ON people TO ana;"
        "GRANT SELECT ON outside TO ana; GRANT REVEAL ON people TO ana; GRANT CREATE TO ana;"
        "CREATE RESOURCE vpn; GRANT USE ON RESOURCE vpn TO ana;"
        + "".join(f"GRANT TOKENIZE, REVEAL ON ELEMENT {element} TO ana;" for element in PROTECTED),
    )
    for output in ["table", "csv", "json", "arrow"]:
        yield (
            f"`sql -o {output}`, all rows",
            command(cloakroom, "sql", "--as=ana", "-o", output, "SELECT * FROM people"),
        )
    for label, statement in {
        "count": "SELECT count(*) FROM people",
        "ten rows": "SELECT * FROM people LIMIT 10",
        "ten rows, attached": "SELECT * FROM outside LIMIT 10",
        "top ten": "SELECT * FROM people ORDER BY income DESC LIMIT 10",
        "self-join": "SELECT * FROM people a JOIN people b USING (id) WHERE a.id = 7",
        "`DESCRIBE`": "DESCRIBE people",
        "`EXPLAIN ACCESS`": "EXPLAIN ACCESS TO people FOR ana",
        "`INSERT`": "INSERT INTO people (id) VALUES (-1)",
        "`UPDATE` of a row": "UPDATE people SET visits = 0 WHERE id = 3",
        "`DELETE` of a row": "DELETE FROM people WHERE id = 4",
        "`CREATE VIEW`": "CREATE VIEW north AS SELECT * FROM people WHERE region = 'north'",
        "ten rows of the view": "SELECT * FROM north LIMIT 10",
        "`CREATE TABLE AS`": "CREATE TABLE south AS SELECT * FROM people WHERE region = 'south'",
        "`ADD COLUMN`": "ALTER TABLE south ADD COLUMN note TEXT",
        "`DROP TABLE`": "DROP TABLE south",
    }.items():
        yield f"`sql`, {label}", command(cloakroom, "sql", "--as=ana", statement)
    yield "`export`", command(cloakroom, "export", "SELECT * FROM people", "--recipient=acme", "--out=acme.parquet")
    for words in ["policy export", "policy check", "audit", "audit --verify", "keys list", "verify", "backup copy"]:
        yield f"`{words}`", command(cloakroom, *words.split())
    for words in ["keys rotate --root", "keys rotate --files", "keys rotate --element ssn", "queue list"]:
        yield f"`{words}`", command(cloakroom, *words.split())
    yield "`erase`", command(cloakroom, "erase", "ssn", stdin="one.txt")
    cloakroom("erase", "ssn", "--readmit", stdin=Path("one.txt").read_text())
    shutil.move("home", "old home")
    yield "`restore`", command(cloakroom, "restore", "copy")


def call(client: httpx.Client, path: str, method: str = "POST", **request: object) -> Work:
    def run() -> None:
        with client.stream(method, path, **request) as answer:  # type: ignore[arg-type]
            if answer.is_error:
                sys.exit(f"{path}: {answer.read().decode()}")
            sum(map(len, answer.iter_raw()))

    return run


def endpoints(client: httpx.Client, elements: dict[str, str]) -> Jobs:
    everything, rows = {"sql": "SELECT * FROM people"}, pyarrow.parquet.read_table("in.parquet")
    for path in ["/healthz", "/metrics", "/openapi.json", "/"]:
        yield f"`GET {path}`", call(client, path, "GET")
    yield "`/v1/login`", call(client, "/v1/login")
    yield "`/v1/check`", call(client, "/v1/check", json={"resource": "vpn"})
    yield "`/v1/sql`, ten rows", call(client, "/v1/sql", json={"sql": "SELECT * FROM people LIMIT 10"})
    for name, accept in {"JSON": "application/json", "CSV": "text/csv", "Arrow": ARROW}.items():
        yield f"`/v1/sql`, all rows, {name}", call(client, "/v1/sql", json=everything, headers={"Accept": accept})
    yield "`/v1/describe`", call(client, "/v1/describe", json=everything)
    yield "`/v1/plan`", call(client, "/v1/plan", json=everything)
    tickets = client.post("/v1/plan", json=everything).json()["tickets"]
    reads = [call(client, "/v1/read", json={"ticket": ticket}, headers={"Accept": ARROW}) for ticket in tickets]
    yield "`/v1/read`, every ticket", lambda: [read() for read in reads]
    stream = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(stream, rows.schema) as writer:
        writer.write_table(rows[: CALL_VALUES // len(elements)])
    body, columns = stream.getvalue().to_pybytes(), {"column": [f"{key}={value}" for key, value in elements.items()]}
    for path in ["/v1/tokenize", "/v1/detokenize"]:
        yield f"`{path}`, one call", call(client, path, content=body, params=columns, headers={"Content-Type": ARROW})

    def load() -> None:
        headers = {
            "Cloakroom-Load": client.post("/v1/loads", json={"table": "people", "mode": "append"}).json()["load"]
        }
        part = client.post("/v1/loads/parts", content=body, headers=headers | {"Content-Type": ARROW}).json()["part"]
        call(client, "/v1/loads/commit", json={"parts": [part]}, headers=headers)()

    yield "`/v1/loads`, one part", load
    login = client.post(
        "/console/login", json={"user": "ana", "password": PASSWORD}, headers={"Cloakroom-Console": "-"}
    )
    guard = {"Cloakroom-Console": login.json()["guard"]}
    yield "`/console/query`", call(client, "/console/query", json=everything, headers=guard)


def drivers(gateway: Gateway) -> Jobs:
    login = {"username": "ana", "password": PASSWORD}
    with flight.connect(f"grpc://127.0.0.1:{gateway.ports['flight']}", db_kwargs=login, autocommit=True) as database:
        with database.cursor() as cursor:
            yield "Flight SQL, all rows", lambda: cursor.execute("SELECT * FROM people").fetch_arrow_table()
        yield "Flight SQL, a table's schema", lambda: database.adbc_get_table_schema("people")
    with psycopg.connect(f"postgres://ana@127.0.0.1:{gateway.ports['postgres']}", password=PASSWORD) as postgres:
        yield "Postgres, all rows", lambda: postgres.execute("SELECT * FROM people")
        yield "Postgres, the columns", lambda: postgres.execute("SELECT * FROM information_schema.columns")


def jobs(cloakroom: Cloakroom, elements: dict[str, str]) -> Jobs:
    yield from commands(cloakroom, elements)
    key = cloakroom.api_key("ana")
    with cloakroom.serve() as gateway, gateway.client(key) as client:
        yield from endpoints(client, elements)
        yield from drivers(gateway)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_jobs(parser, list(SHAPES))
    arguments, times = parser.parse_args(), dict[str, list[str]]()
    for shape in arguments.jobs:
        with harness.scratch(arguments.binary) as cloakroom:
            for name, work in jobs(cloakroom, write_input(*SHAPES[shape])):
                times.setdefault(name, []).append(f"{1000 * harness.seconds(work):,.0f}")
    harness.heading("Job", *(f"{shape}:" for shape in arguments.jobs))
    for name, cells in times.items():
        harness.row(name, *cells)


if __name__ == "__main__":
    main()
