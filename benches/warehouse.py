"""Times what per-row overrides add to a scan, and a one-row UPDATE against the table's load, and prints a table.

Run it through `benches/run`. Scans take turns on two copies of the table through one gateway, and each time is the
median of its runs. It all runs at a tenth of the size too, to show growth. A wrong count ends the run.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import duckdb
import httpx
import people

ARROW = "application/vnd.apache.arrow.stream"
THREE_COLUMNS = ["--no-scan", "--column=ssn=ssn", "--column=card=card", "--column=phone=phone"]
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


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run(binary: Path, *arguments: str | Path) -> str:
    done = subprocess.run([binary, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


@contextlib.contextmanager
def serve(binary: Path) -> Iterator[httpx.Client]:
    """A client that is logged in as the operator."""
    command: list[str | Path] = [binary, "serve", "--private", "--http=127.0.0.1:0", "--postgres=off", "--flight=off"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        login = json.loads(process.stdout.readline())
        with httpx.Client(base_url=login["url"], headers=bearer(login["api_key"]), timeout=600) as client:
            yield client


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


def scan(client: httpx.Client, key: str, sql: str) -> None:
    with client.stream("POST", "/v1/sql", json={"sql": sql}, headers=bearer(key) | {"Accept": ARROW}) as answer:
        for _ in answer.raise_for_status().iter_raw():
            pass


def measure(binary: Path, source: Path, rows: int, runs: int) -> None:
    def report(job: str, ours: float, baseline: str, theirs: float, target: float | None) -> None:
        verdict = f"{target:g}, {'met' if ours / theirs <= target else 'MISSED'}" if target else ""
        print(
            f"| {rows:,} | {job} | {ours:.3f} | {baseline} | {theirs:.3f} | {ours / theirs:.3f} | {verdict} |",
            flush=True,
        )

    def write(sql: str) -> int:
        return int(client.post("/v1/sql", json={"sql": sql}).raise_for_status().json()["rows_written"])

    def write_one(sql: str) -> None:
        assert write(sql) == 1

    run(binary, "init")
    load = min(seconds(partial(run, binary, "protect", source, "--table", name, *THREE_COLUMNS)) for name in "ab")
    run(binary, "sql", "CREATE ROLE legal; CREATE USER tokens; CREATE USER clear")
    for table in "ab":
        run(binary, "sql", f"ALTER TABLE {table} ADD PRIMARY KEY (id); GRANT SELECT ON {table} TO tokens, clear")
        run(binary, "sql", f"GRANT REVEAL ON {table} TO clear")
    keys = {
        user: json.loads(run(binary, "sql", "--output=json", f"CREATE API KEY {user} FOR {user}"))[0]["key"]
        for user in ["tokens", "clear"]
    }
    with serve(binary) as client:
        start = time.perf_counter()
        hidden = write(f"UPDATE b SET _acl = ['legal'] WHERE {SCATTERED}")
        report(f"Setting `_acl` on {hidden:,} rows", time.perf_counter() - start, "The load", load, None)
        seen = run(binary, "sql", "--as=tokens", "--output=json", "SELECT count(id) AS n FROM b")
        assert json.loads(seen) == [{"n": rows - hidden}]
        for job, sql in SCANS.items():
            key = keys["clear" if "revealed" in job else "tokens"]
            pairs = [[seconds(partial(scan, client, key, sql.format(name))) for name in "ab"] for _ in range(runs + 1)]
            without, with_overrides = map(statistics.median, zip(*pairs[1:], strict=True))
            report(f"Scan with overrides: {job}", with_overrides, "No overrides", without, SCAN_TARGET)
        ways: dict[str, Callable[[str], object]] = {"gateway": write_one, "command": partial(run, binary, "sql")}
        for way, update in ways.items():
            for change in ["visits = visits + 1", "ssn = '900-12-3456'", "_acl = ['legal']"]:
                statements = [f"UPDATE b SET {change} WHERE id = {rows * n // (runs + 1)}" for n in range(1, runs + 1)]
                median = statistics.median(seconds(partial(update, sql)) for sql in statements)
                job = f"One-row `UPDATE` of `{change.split()[0]}`, through the {way}"
                report(job, median, "The load", load, UPDATE_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--people", type=Path, help="a Parquet file with the same columns, to use instead")
    parser.add_argument("--runs", type=int, default=11, help="of each scan and update")
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    for name in list(os.environ):
        if name.startswith("CLOAKROOM_") or name.lower().endswith("_proxy"):
            del os.environ[name]

    with tempfile.TemporaryDirectory() as folder:
        whole, tenth = arguments.people or Path(folder, "people.parquet"), Path(folder, "tenth.parquet")
        if not arguments.people:
            people.write(whole, arguments.rows)
        table = duckdb.read_parquet(str(whole))
        rows = len(table)
        table.limit(rows // 10).write_parquet(str(tenth))
        print("| Rows | Job | Seconds | Against | Its seconds | Ratio | Target |\n|--:|---|--:|---|--:|--:|---|")
        for source, count in [(whole, rows), (tenth, rows // 10)]:
            os.environ |= {"CLOAKROOM_HOME": f"{folder}/{count}", "CLOAKROOM_ROOT_KEY": f"{folder}/{count}.key"}
            measure(binary, source, count, arguments.runs)


if __name__ == "__main__":
    main()
