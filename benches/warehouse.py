"""Times what per-row overrides add to a scan, and a one-row UPDATE against the table's load, and prints a table.

Run it through `benches/run`. Scans take turns on two copies of the table through one gateway, and each time is the
median of its runs. It all runs at a tenth of the size too, to show growth. A wrong count ends the run.
"""

import contextlib
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import harness
import httpx
import people
from harness import Cloakroom, at_most, heading, row, seconds

# About one row in a hundred, at uneven distances.
SCATTERED = "id * id % 1000003 % 100 = 7"
SCANS = {
    "every column, as tokens": "SELECT * FROM {}",
    "an aggregate of open columns": "SELECT region, avg(income) FROM {} GROUP BY region",
    "a sum of one column": "SELECT sum(visits) FROM {}",
    "a filter on an open column": "SELECT id, name FROM {} WHERE visits = 7",
    "a filter on a revealed column": "SELECT count(*) FROM {} WHERE ssn LIKE '123%'",
}
SCAN_TARGET, UPDATE_TARGET = 1.1, 0.1


def scan(client: httpx.Client, sql: str) -> None:
    with harness.arrow_answer(client, sql) as answer:
        for _ in answer.iter_raw():
            pass


def measure(cloakroom: Cloakroom, source: Path, rows: int, runs: int) -> None:
    def report(job: str, ours: float, baseline: str, theirs: float, target: float | None) -> None:
        ratio = ours / theirs
        row(f"{rows:,}", job, f"{ours:.3f}", baseline, f"{theirs:.3f}", f"{ratio:.3f}", at_most(target, ratio))

    def write(sql: str) -> int:
        return int(client.post("/v1/sql", json={"sql": sql}).raise_for_status().json()["rows_written"])

    def write_one(sql: str) -> None:
        assert write(sql) == 1

    load = min(seconds(partial(cloakroom, "protect", source, "--table", name, *people.THREE_COLUMNS)) for name in "ab")
    cloakroom("sql", "CREATE ROLE legal; CREATE USER tokens; CREATE USER clear")
    for table in "ab":
        cloakroom("sql", f"ALTER TABLE {table} ADD PRIMARY KEY (id); GRANT SELECT ON {table} TO tokens, clear")
        cloakroom("sql", f"GRANT REVEAL ON {table} TO clear")
    with cloakroom.serve_privately() as (gateway, key), contextlib.ExitStack() as stack:
        client = stack.enter_context(gateway.client(key))
        readers = {user: stack.enter_context(gateway.client(cloakroom.api_key(user))) for user in ["tokens", "clear"]}
        start = time.perf_counter()
        hidden = write(f"UPDATE b SET _acl = ['legal'] WHERE {SCATTERED}")
        report(f"Setting `_acl` on {hidden:,} rows", time.perf_counter() - start, "The load", load, None)
        seen = cloakroom("sql", "--as=tokens", "--output=json", "SELECT count(id) AS n FROM b")
        assert json.loads(seen) == [{"n": rows - hidden}]
        for job, sql in SCANS.items():
            reader = readers["clear" if "revealed" in job else "tokens"]
            scans = {table: partial(scan, reader, sql.format(table)) for table in "ab"}
            harness.in_turns(scans, 1)  # Warms the caches.
            times = harness.in_turns(scans, runs, statistics.median)
            report(f"Scan with overrides: {job}", times["b"], "No overrides", times["a"], SCAN_TARGET)
        ways: dict[str, Callable[[str], object]] = {"gateway": write_one, "command": partial(cloakroom, "sql")}
        for way, update in ways.items():
            for change in ["visits = visits + 1", "ssn = '900-12-3456'", "_acl = ['legal']"]:
                statements = [f"UPDATE b SET {change} WHERE id = {rows * n // (runs + 1)}" for n in range(1, runs + 1)]
                median = statistics.median(seconds(partial(update, sql)) for sql in statements)
                job = f"One-row `UPDATE` of `{change.split()[0]}`, through the {way}"
                report(job, median, "The load", load, UPDATE_TARGET)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    people.add_options(parser)
    parser.add_argument("--runs", type=int, default=11, help="of each scan and update")
    arguments = parser.parse_args()
    with harness.scratch(arguments.binary) as cloakroom:
        people.provide(arguments)
        whole, tenth = Path("people.parquet"), Path("tenth.parquet").resolve()
        table = duckdb.read_parquet(str(whole))
        rows = len(table)
        table.limit(rows // 10).write_parquet(str(tenth))
        heading("Rows:", "Job", "Seconds:", "Against", "Its seconds:", "Ratio:", "Target")
        measure(cloakroom, whole, rows, arguments.runs)
        with harness.scratch(arguments.binary) as another:
            measure(another, tenth, rows // 10, arguments.runs)


if __name__ == "__main__":
    main()
