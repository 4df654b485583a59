"""Times whole `cloakroom` commands beside what a user would run instead, and prints a table.

Run it through `benches/run`. Each time is the best of a few runs. Ours include starting the process and syncing
the output to disk; the peers' include neither.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import harness
import people
import polars
import pyarrow
import pyarrow.orc
import pyarrow.parquet
from fastfpe import ff1
from harness import Work, at_most, heading, row
from people import SIX_COLUMNS, THREE_COLUMNS

# A small process starts each command, since a child's peak memory includes that of the parent it was forked from.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss, file=sys.stderr)
sys.exit(status != 0)
"""


class Command:
    def __init__(self, binary: Path) -> None:
        self.binary = binary

    def time(self, *arguments: str | Path, stdin: str = os.devnull, runs: int = 3) -> tuple[float, float]:
        """The best seconds, and the most MiB."""
        results = []
        for _ in range(runs):
            discard_output()
            with open(stdin, "rb") as source:
                command = [sys.executable, "-SE", "-c", LAUNCHER, self.binary, *arguments]
                done = subprocess.run(command, stdin=source, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            if done.returncode:
                sys.exit(done.stderr.decode())
            results.append([float(figure) for figure in done.stderr.split()[-2:]])
        return min(seconds for seconds, _ in results), max(kibibytes for _, kibibytes in results) / 1024


def discard_output() -> None:
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    os.sync()


def best(work: Work, runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        discard_output()
        times.append(harness.seconds(work))
    return min(times)


def report(job: str, ours: tuple[float, float], peers: dict[str, float], target: float | None = None) -> None:
    (seconds, memory), peer = ours, min(peers, key=peers.__getitem__, default=None)
    versus = [""] * 4
    if peer:
        ratio = seconds / peers[peer]
        verdict = f"{1 / ratio:.1f} times as fast" if ratio <= 0.5 else f"{ratio:.2f} times the time"
        versus = [peer, f"{peers[peer]:.3f}", verdict, at_most(target, ratio)]
    row(job, f"{seconds:.3f}", f"{memory:.0f}", *versus)


def token(value: str | None) -> str | None:
    return value and str(ff1.encrypt("07" * 32, "", "0123456789", value.replace("-", "")))


def duckdb_copy(source: str, options: str = "FORMAT parquet") -> Work:
    return lambda: duckdb.execute(f"COPY (FROM '{source}') TO 'out/copy' ({options})")


def duckdb_with_fastfpe(source: Path) -> None:
    with duckdb.connect() as database:
        database.create_function(
            "token",
            lambda column: pyarrow.array(map(token, column.to_pylist()), "string"),
            ["VARCHAR"],
            "VARCHAR",
            type="arrow",
        )  # type: ignore
        replaced = "token(ssn) AS ssn, token(card) AS card, token(phone) AS phone"
        database.execute(f"COPY (SELECT * REPLACE ({replaced}) FROM '{source}') TO 'out/copy.parquet'")


def parquet_copies(source: str) -> dict[str, Work]:
    return {
        "Polars copy": lambda: polars.scan_parquet(source).sink_parquet("out/copy", compression="snappy"),
        "DuckDB copy": duckdb_copy(source),
    }


COPIES: dict[str, dict[str, Work]] = {
    "parquet": parquet_copies("people.parquet"),
    "avro": {"Polars copy": lambda: polars.read_avro("people.avro").write_avro("out/copy")},
    "orc": {"pyarrow copy": lambda: pyarrow.orc.write_table(pyarrow.orc.read_table("people.orc"), "out/copy")},
    "csv": {
        "Polars copy": lambda: polars.scan_csv("people.csv").sink_csv("out/copy"),
        "DuckDB copy": duckdb_copy("people.csv", "FORMAT csv"),
    },
    "jsonl": {
        "Polars copy": lambda: polars.scan_ndjson("people.jsonl").sink_ndjson("out/copy"),
        "DuckDB copy": duckdb_copy("people.jsonl", "FORMAT json"),
    },
}


def time_all(peers: dict[str, Work]) -> dict[str, float]:
    return {name: best(work) for name, work in peers.items()}


def formats(cloakroom: Command) -> None:
    table = polars.read_parquet("people.parquet")
    writers: dict[str, Callable[[str], object]] = {
        "avro": table.write_avro,
        "orc": partial(pyarrow.orc.write_table, pyarrow.parquet.read_table("people.parquet")),
        "csv": table.write_csv,
        "jsonl": table.write_ndjson,
    }
    for extension, peers in COPIES.items():
        source = f"people.{extension}"
        if extension in writers:
            writers[extension](source)
        ours = cloakroom.time("protect", source, "--out", f"out/safe.{extension}", *THREE_COLUMNS)
        report(f"`protect`, {extension} to {extension}", ours, time_all(peers))
        if extension in writers:
            os.remove(source)


def udf(cloakroom: Command) -> None:
    ours = cloakroom.time("protect", "people.parquet", "--out", "out/safe.parquet", *THREE_COLUMNS)
    report("`protect`", ours, {"DuckDB with fastfpe": best(lambda: duckdb_with_fastfpe(Path("people.parquet")), 1)})


def both_ways(cloakroom: Command) -> None:
    for job, columns, target in [("ssn, card and phone", THREE_COLUMNS, 1.3), ("six columns", SIX_COLUMNS, 2.2)]:
        ours = cloakroom.time("protect", "people.parquet", "--out", "out/safe.parquet", *columns)
        os.rename("out/safe.parquet", "safe.parquet")
        copies = time_all(COPIES["parquet"])
        report(f"`protect` of {job}", ours, copies, target)
        ours = cloakroom.time("unprotect", "safe.parquet", "--out", "out/clear.parquet")
        report(f"`unprotect` of {job}", ours, copies, target)
        os.remove("safe.parquet")
    report("`scan`", cloakroom.time("scan", "people.parquet"), {})


def small_files(cloakroom: Command) -> None:
    table = pyarrow.parquet.ParquetFile("people.parquet").read_row_group(0)
    os.mkdir("small")
    for number in range(2000):
        pyarrow.parquet.write_table(table.slice(number * 100, 100), f"small/{number:04}.parquet")
    ours = cloakroom.time("protect", "small", "--out", "out/safe.parquet", *THREE_COLUMNS)
    report("`protect`, 2,000 files of 100 rows", ours, time_all(parquet_copies("small/*.parquet")))


def lines(cloakroom: Command) -> None:
    def loop() -> None:
        with open("cards.txt") as cards, open(os.devnull, "w") as out:
            out.writelines(f"{token(card[:-1])}\n" for card in cards)

    duckdb.execute(
        "COPY (SELECT coalesce(card, '4111111111111111') FROM 'people.parquet') TO 'cards.txt' (HEADER false)"
    )
    report("`tokenize card`", cloakroom.time("tokenize", "card", stdin="cards.txt"), {"fastfpe loop": best(loop, 1)})
    Path("one.txt").write_text("4111111111111111\n")
    select = {'`sql "SELECT 1"`': cloakroom.time("sql", "SELECT 1", runs=20)[0]}
    report("`tokenize card`, one value", cloakroom.time("tokenize", "card", stdin="one.txt", runs=20), select)


def queries(cloakroom: Command) -> None:
    cloakroom.time("protect", "people.parquet", "--table", "people", *THREE_COLUMNS, runs=1)
    cloakroom.time("sql", "CREATE USER auditor; GRANT SELECT, REVEAL ON people TO auditor", runs=1)
    for job, query in [
        ("`sql`, an aggregate of open columns", "SELECT region, avg(income) FROM {} GROUP BY region"),
        ("`sql`, a filter on a revealed column", "SELECT count(*) FROM {} WHERE ssn LIKE '123%'"),
    ]:
        plain = best(partial(lambda sql: duckdb.execute(sql).fetchall(), query.format("'people.parquet'")))
        report(job, cloakroom.time("sql", "--as", "auditor", query.format("people")), {"DuckDB, clear file": plain})


def ten_times(cloakroom: Command) -> None:
    source = pyarrow.parquet.ParquetFile("people.parquet")
    with pyarrow.parquet.ParquetWriter("large.parquet", source.schema_arrow) as writer:
        for group in list(range(source.num_row_groups)) * 10:
            writer.write_table(source.read_row_group(group))
    ours = cloakroom.time("protect", "large.parquet", "--out", "out/safe.parquet", *THREE_COLUMNS, runs=1)
    report("`protect`, ten times the rows", ours, {})


JOBS = {job.__name__: job for job in [udf, formats, both_ways, small_files, lines, queries, ten_times]}


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_jobs(parser, list(JOBS))
    people.add_options(parser)
    arguments = parser.parse_intermixed_args()
    with harness.scratch(arguments.binary):
        people.provide(arguments)
        heading("Job", "Seconds:", "Peak MiB:", "Fastest peer", "Its seconds:", "Ours against it", "Target")
        for name in arguments.jobs:
            JOBS[name](Command(arguments.binary))


if __name__ == "__main__":
    main()
