"""Times DuckDB and Polars through a gateway beside the same work on the clear file, and prints a table.

Run it through `benches/run`. The engine and the gateway share this machine's cores. Each time is the best of a few.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import harness
import people
import polars as pl
import pyarrow.parquet
from bulk import best, duckdb_copy, duckdb_with_fastfpe
from harness import Cloakroom, Work, at_least, at_most, heading, row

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


def report(job: str, seconds: float, peer: str, peer_seconds: float | None, outcome: str, target: str = "") -> None:
    theirs = "" if peer_seconds is None else f"{peer_seconds:.3f}"
    row(job, f"{seconds:.3f}", peer, theirs, outcome, target)


def compare(job: str, ours: Work, theirs: Work, most: int) -> None:
    if ours() != theirs():
        sys.exit(f"{job}: the results differ")
    seconds, peer = best(ours, 7), best(theirs, 7)
    report(job, seconds, "The clear file", peer, f"{seconds / peer:.2f} times the time", at_most(most, seconds / peer))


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
    report(job, seconds, "A `fastfpe` function", peer, outcome, at_least(20, peer / seconds))


def stream(command: Cloakroom) -> None:
    with command.serve() as gateway:
        client = [sys.executable, "-c", STREAM, gateway.url]
        rows, seconds, status = subprocess.check_output(client, cwd=PACKAGE, text=True).split(maxsplit=2)
        outcome = f"{int(rows) / float(seconds) / 1e6:.1f} million rows a second; "
        outcome += (
            f"peaks of {harness.mebibytes(status):.0f} MiB in the client and {gateway.mebibytes():.0f} in the gateway"
        )
    report("Streaming the whole table, revealed", float(seconds), "", None, outcome, "Under 512 MiB each")


def load(command: Cloakroom, command_seconds: float) -> None:
    source = pyarrow.parquet.ParquetFile("people.parquet")
    rules = {name: name if name in ELEMENTS else "clear" for name in source.schema_arrow.names}
    with command.serve() as gateway, cloakroom.connect(gateway.url, user="ana", password="bench") as conn:

        def write() -> None:
            rows = pyarrow.RecordBatchReader.from_batches(source.schema_arrow, source.iter_batches())
            conn.write("loaded", rows, mode="overwrite", rules=rules)

        seconds = best(write)
        outcome = f"{source.metadata.num_rows / seconds / 1e6:.1f} million rows a second, or "
        outcome += f"{os.path.getsize('people.parquet') / seconds / 1e6:.0f} MB of Parquet; "
        outcome += f"a peak of {gateway.mebibytes():.0f} MiB in the gateway"
    report("Loading the file in parts", seconds, "`cloakroom protect`", command_seconds, outcome)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_jobs(parser, ["aggregates", "udf", "stream", "load"])
    people.add_options(parser)
    arguments = parser.parse_intermixed_args()
    with harness.scratch(arguments.binary) as command:
        people.provide(arguments)
        protect = partial(command, "protect", "people.parquet", "--table", "people", *people.THREE_COLUMNS)
        command_seconds = harness.seconds(protect)
        command("sql", f"{POLICY} ALTER USER ana QUOTA TOKENIZE 1000000000000")
        heading("Job", "Seconds:", "Peer", "Its seconds:", "Outcome", "Target")
        with command.serve() as gateway, cloakroom.connect(gateway.url, user="ana", password="bench") as conn:
            jobs = {
                "aggregates": partial(aggregates, conn),
                "udf": partial(udf, conn),
                "stream": partial(stream, command),
                "load": partial(load, command, command_seconds),
            }
            for name in arguments.jobs:
                jobs[name]()


if __name__ == "__main__":
    main()
