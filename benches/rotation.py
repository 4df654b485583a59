"""Times the rotation of an element against a fresh load of its table, and prints a table.

Run it through `benches/run`. Loads and rotations take turns, each in a home that has only that table, and each time is
the least of its runs. Clear values that differ after the rotations end the run.
"""

from functools import partial
from pathlib import Path

import duckdb
import harness
import people
from harness import Cloakroom, at_most, heading, row

TARGET = 1.5
RULES = {"Three": people.THREE_COLUMNS, "Six": people.SIX_COLUMNS}
ROTATIONS = {"Three": ["--element=ssn", "--files", "--root"], "Six": ["--element=ssn", "--element=name"]}
CHECKSUM = "SELECT count(*), sum(id * length(name)), sum(id % 1000 * CAST(right(ssn, 4) AS BIGINT)) FROM people"


def measure(cloakroom: Cloakroom, source: Path, columns: str, runs: int) -> None:
    def load() -> None:
        cloakroom("protect", source, "--table=people", *RULES[columns])

    def checksum() -> str:
        cloakroom("sql", "GRANT SELECT ON people TO clear; GRANT REVEAL ON people TO clear")
        return cloakroom("sql", "--as=clear", CHECKSUM)

    cloakroom("sql", "CREATE USER IF NOT EXISTS clear")
    loads, rotations = list[float](), {option: list[float]() for option in ROTATIONS[columns]}
    for _ in range(runs):
        loads.append(harness.seconds(load))
        before = checksum()
        for option, times in rotations.items():
            times.append(harness.seconds(partial(cloakroom, "keys", "rotate", option)))
        assert checksum() == before
        cloakroom("sql", "DROP TABLE people")
    for option, times in rotations.items():
        ratio, target = min(times) / min(loads), TARGET if option.startswith("--element") else None
        figures = [f"{figure:.2f}" for figure in [min(times), min(loads), ratio]]
        row(columns, f"`{option.replace('=', ' ')}`", *figures, at_most(target, ratio))


def main() -> None:
    parser = harness.argument_parser(__doc__)
    people.add_options(parser)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with harness.scratch(arguments.binary) as cloakroom:
        people.provide(arguments)
        source = Path("people.parquet").resolve()
        print(f"{len(duckdb.read_parquet(str(source))):,} rows\n")
        heading("Protected columns", "Rotation", "Seconds:", "The load's seconds:", "Ratio:", "Target")
        for columns in RULES:
            measure(cloakroom, source, columns, arguments.runs)


if __name__ == "__main__":
    main()
