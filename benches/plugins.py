"""Times DuckDB and Polars through a gateway beside the same work on the clear file, and prints a table.

Run it through `benches/run`. The engine and the gateway share this machine's cores. Each time is the best of a few.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import duckdb
import people
import polars as pl
import pyarrow.parquet
from bulk import THREE_COLUMNS, best, duckdb_copy, duckdb_with_fastfpe

PACKAGE = Path(__file__).resolve().parents[1] / "python"
sys.path.insert(0, str(PACKAGE))

import cloakroom  # noqa: E402 (the checkout's own)

ELEMENTS = ["ssn", "card", "phone"]
POLICY = "CREATE USER ana PASSWORD 'bench'; GRANT SELECT, REVEAL ON people TO ana; GRANT CREATE TO ana;" + "".join(
    f"GRANT TOKENIZE ON ELEMENT {element} TO ana;" for element in ELEMENTS
)

# A process of its own, so that its peak is the stream's.
STREAM = """
import sys, time, cloakroom
table = cloakroom.connect(sys.argv[1], user="ana", password="bench").table("people")
start = time.perf_counter()
rows = sum(batch.num_rows for batch in table.batches())
print(rows, time.perf_counter() - start, open("/proc/self/status").read())
"""

Query = Callable[[pl.LazyFrame], pl.LazyFrame]
AGGREGATES: dict[str, tuple[str, Query, int]] = {
    "an aggregate of open columns": (
        "SELECT region, count(*), round(avg(income)) FROM {} GROUP BY ALL ORDER BY ALL",
        lambda rows: rows.group_by("region").agg(pl.len(), pl.col("income").mean().round()).sort("region"),
        2,
    ),
    "an aggregate of two revealed columns": (
        "SELECT left(ssn, 1), count(*), max(phone) FROM {} GROUP BY ALL ORDER BY ALL",
        lambda rows: rows.group_by(pl.col("ssn").str.head(1)).agg(pl.len(), pl.col("phone").max()).sort("ssn"),
        4,
    ),
}


@contextmanager
def serve(binary: Path) -> Iterator[tuple[str, Callable[[], float]]]:
    """A new gateway's URL, and its peak MiB so far."""
    command = [str(binary), "serve", "--http", "127.0.0.1:0", "--postgres", "off", "--flight", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr or []:
                log += line
                if line == "ready\n":
                    break
            else:
                sys.exit(log)
            yield (
                re.findall(r"listening on (\S+)", log)[0],
                lambda: peak(Path(f"/proc/{process.pid}/status").read_text()),
            )
        finally:
            process.terminate()


def peak(status: str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def report(job: str, seconds: float, peer: str, peer_seconds: float | None, outcome: str, target: str = "") -> None:
    theirs = "" if peer_seconds is None else f"{peer_seconds:.3f}"
    print(f"| {job} | {seconds:.3f} | {peer} | {theirs} | {outcome} | {target} |", flush=True)


def compare(job: str, ours: Callable[[], object], theirs: Callable[[], object], most: int) -> None:
    if ours() != theirs():
        sys.exit(f"{job}: the results differ")
    seconds, peer = best(ours, 7), best(theirs, 7)
    report(job, seconds, "The clear file", peer, f"{seconds / peer:.2f} times the time", f"At most {most}")


def aggregates(conn: cloakroom.Connection) -> None:
    table = conn.table("people")
    with duckdb.connect() as database:
        database.register("people", table)

        def in_duckdb(sql: str, source: str) -> object:
            return database.execute(sql.format(source)).fetchall()

        def in_polars(query: Query, source: pl.LazyFrame) -> object:
            return query(source).collect(engine="streaming").rows()

        for name, (sql, query, most) in AGGREGATES.items():
            ours, theirs = (partial(in_duckdb, sql, source) for source in ["people", "'people.parquet'"])
            compare(f"DuckDB, {name}", ours, theirs, most)
            frames = [table.to_polars(), pl.scan_parquet("people.parquet")]
            ours, theirs = (partial(in_polars, query, frame) for frame in frames)
            compare(f"Polars, {name}", ours, theirs, most)


def udf(conn: cloakroom.Connection) -> None:
    replaced = ", ".join(f"tokenize('{column}', {column}) AS {column}" for column in ELEMENTS)
    copy = f"COPY (SELECT * REPLACE ({replaced}) FROM 'people.parquet') TO 'out/copy.parquet'"
    with duckdb.connect() as database:
        conn.register_udfs(database)
        seconds = best(lambda: database.execute(copy), 3)
    floor = best(duckdb_copy("people.parquet"), 3)
    peer = best(lambda: duckdb_with_fastfpe(Path("people.parquet")), 1)
    job = "DuckDB, a copy with `tokenize` on three columns"
    outcome = f"{peer / seconds:.1f} times as fast; the copy with no function is {peer / floor:.1f}"
    report(job, seconds, "A `fastfpe` function", peer, outcome, "At least 20")


def stream(binary: Path) -> None:
    with serve(binary) as (url, gateway_peak):
        command = [sys.executable, "-c", STREAM, url]
        rows, seconds, status = subprocess.check_output(command, cwd=PACKAGE, text=True).split(maxsplit=2)
        outcome = f"{int(rows) / float(seconds) / 1e6:.1f} million rows a second; "
        outcome += f"peaks of {peak(status):.0f} MiB in the client and {gateway_peak():.0f} in the gateway"
    report("Streaming the whole table, revealed", float(seconds), "", None, outcome, "Under 512 MiB each")


def load(binary: Path, command_seconds: float) -> None:
    source = pyarrow.parquet.ParquetFile("people.parquet")
    rules = {name: name if name in ELEMENTS else "clear" for name in source.schema_arrow.names}
    with serve(binary) as (url, gateway_peak), cloakroom.connect(url, user="ana", password="bench") as conn:

        def write() -> None:
            rows = pyarrow.RecordBatchReader.from_batches(source.schema_arrow, source.iter_batches())
            conn.write("loaded", rows, mode="overwrite", rules=rules)

        seconds = best(write)
        outcome = f"{source.metadata.num_rows / seconds / 1e6:.1f} million rows a second, or "
        outcome += f"{os.path.getsize('people.parquet') / seconds / 1e6:.0f} MB of Parquet; "
        outcome += f"a peak of {gateway_peak():.0f} MiB in the gateway"
    report("Loading the file in parts", seconds, "`cloakroom protect`", command_seconds, outcome)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("jobs", nargs="*", help="any of aggregates, udf, stream, load; all by default")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--people", type=Path, help="a Parquet file with the same columns, to use instead")
    arguments = parser.parse_intermixed_args()
    binary, given = arguments.binary.resolve(), arguments.people and arguments.people.resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in [name for name in os.environ if name.startswith("CLOAKROOM_")]:
            del os.environ[name]
        os.environ |= {"CLOAKROOM_HOME": f"{folder}/home", "CLOAKROOM_ROOT_KEY": f"{folder}/root.key"}
        if given:
            os.symlink(given, "people.parquet")
        else:
            people.write(Path("people.parquet"), arguments.rows)
        run = partial(subprocess.run, check=True, capture_output=True)
        run([binary, "init"])
        start = time.perf_counter()
        run([binary, "protect", "people.parquet", "--table", "people", *THREE_COLUMNS])
        command_seconds = time.perf_counter() - start
        run([binary, "sql", f"{POLICY} ALTER USER ana QUOTA TOKENIZE 1000000000000"])
        print("| Job | Seconds | Peer | Its seconds | Outcome | Target |\n|---|--:|---|--:|---|---|")
        with serve(binary) as (url, _), cloakroom.connect(url, user="ana", password="bench") as conn:
            jobs = {
                "aggregates": partial(aggregates, conn),
                "udf": partial(udf, conn),
                "stream": partial(stream, binary),
                "load": partial(load, binary, command_seconds),
            }
            for name in arguments.jobs or jobs:
                jobs[name]()


if __name__ == "__main__":
    main()
