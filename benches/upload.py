"""Measures the gateway's peak memory while the console uploads a file and loads it as a table, and prints a table.

Run it through `benches/run`. Each format gets a new gateway. A table that lacks any of the file's rows ends the run.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import harness
import httpx
import people
from harness import Cloakroom, at_most, heading, row

TARGET = 512
FORMATS = ["csv", "parquet"]
SAMPLE_ROWS = 100_000
TREATMENTS = {name: name for name in ["ssn", "card", "phone", "name", "email"]} | {"born": "born"}


def write(path: Path, rows: int) -> None:
    people.write(Path("people.parquet"), rows)
    if path.suffix == ".csv":
        duckdb.read_parquet("people.parquet").write_csv(str(path))
    else:
        Path("people.parquet").rename(path)


def write_at_least(path: Path, size: int) -> int:
    """Returns the count of rows, which it finds from a sample's size."""
    rows = SAMPLE_ROWS
    write(path, rows)
    while path.stat().st_size < size:
        rows = int(rows * size / path.stat().st_size * 1.01)
        write(path, rows)
    return rows


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            yield chunk


def answer(response: httpx.Response) -> Any:
    if response.is_error:
        sys.exit(response.text)
    return response.json()


def measure(cloakroom: Cloakroom, key: str, path: Path, rows: int) -> None:
    guard = {"Cloakroom-Console": "none"}
    with cloakroom.serve() as gateway, httpx.Client(base_url=gateway.url, headers=guard, timeout=3600) as client:
        client.headers["Cloakroom-Console"] = answer(client.post("/console/login", json={"api_key": key}))["guard"]
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(path.stat().st_size)}
        start = time.perf_counter()
        scan = answer(
            client.post("/console/uploads", params={"name": path.name}, content=chunks(path), headers=headers)
        )
        uploaded, early_peak = time.perf_counter(), gateway.mebibytes()
        columns = {column["name"]: TREATMENTS.get(column["name"], "clear") for column in scan["columns"]}
        answer(client.post(f"/console/uploads/{scan['upload']}/table", json={"table": "people", "columns": columns}))
        loaded, peak = time.perf_counter(), gateway.mebibytes()
        counted = answer(client.post("/console/query", json={"sql": "SELECT count(*) FROM people"}))
        assert counted["rows"] == [[str(rows)]]
    cloakroom("sql", "DROP TABLE people")
    figures = [f"{uploaded - start:.1f}", f"{loaded - uploaded:.1f}", f"{early_peak:.0f}", f"{peak:.0f}"]
    row(path.suffix[1:], f"{path.stat().st_size / 1e6:,.0f}", f"{rows:,}", *figures, at_most(TARGET, peak))


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_jobs(parser, FORMATS)
    parser.add_argument("--megabytes", type=int, default=1000, help="the least size of each file")
    arguments = parser.parse_args()
    with harness.scratch(arguments.binary) as cloakroom:
        grants = "".join(f"GRANT TOKENIZE ON ELEMENT {element} TO loader;" for element in TREATMENTS.values())
        cloakroom("sql", f"CREATE ELEMENT born AS date; CREATE USER loader; GRANT CREATE TO loader; {grants}")
        key = cloakroom.api_key("loader")
        times, peaks = ["Upload and scan, s:", "Load, s:"], ["Peak MiB before the load:", "Peak MiB:"]
        heading("Format", "MB:", "Rows:", *times, *peaks, "Target")
        for extension in arguments.jobs:
            path = Path(f"upload.{extension}")
            measure(cloakroom, key, path, write_at_least(path, arguments.megabytes * 1_000_000))
            path.unlink()


if __name__ == "__main__":
    main()
