"""A made-up table of people. Names are often short or not ASCII, and some cells are NULL, as in real data."""

import argparse
from pathlib import Path

import duckdb
from harness import absolute

THREE_COLUMNS = ["--no-scan", "--column=ssn=ssn", "--column=card=card", "--column=phone=phone"]
SIX_COLUMNS = [*THREE_COLUMNS, "--column=name=name", "--column=email=email", "--column=born=date"]
GIVEN = [
    "Al",
    "Jo",
    "Noor",
    "Imani",
    "Tobias",
    "Renée",
    "Björn",
    "Ольга",
    "Νίκος",
    "明",
    "ゆうき",
    "ليلى",
    "Anne-Sophie",
]
SYLLABLES = [
    "ash",
    "bor",
    "cal",
    "dun",
    "ev",
    "fal",
    "gil",
    "har",
    "im",
    "kov",
    "lan",
    "mor",
    "ne",
    "ost",
    "pel",
    "rin",
]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--people", type=absolute, help="a Parquet file with the same columns, to use instead")


def provide(arguments: argparse.Namespace) -> None:
    """Puts `people.parquet` in the current folder."""
    if arguments.people:
        Path("people.parquet").symlink_to(arguments.people)
    else:
        write(Path("people.parquet"), arguments.rows)


def write(path: Path, rows: int) -> None:
    """Each value is a hash of its row's number, so every run gives the same file."""
    query = f"""
        WITH drawn AS (
            SELECT range AS id,
                pick({SYLLABLES}, id, 1) || pick({SYLLABLES}, id, 2) || pick({SYLLABLES}, id, 3) AS family
            FROM range({rows})
        )
        SELECT
            id,
            pick({GIVEN}, id, 4) || ' ' || upper(family[1]) || family[2:] AS name,
            sometimes(family || '.' || digits(3, id, 5) || '@example.org', id, 6) AS email,
            digits(3, id, 7) || '-' || digits(2, id, 8) || '-' || digits(4, id, 9) AS ssn,
            sometimes('4' || digits(15, id, 10), id, 11) AS card,
            digits(3, id, 12) || '-' || digits(3, id, 13) || '-' || digits(4, id, 14) AS phone,
            DATE '1932-01-01' + draw(27000, id, 15)::INT AS born,
            pick(['north', 'south', 'east', 'west', 'central'], id, 16) AS region,
            (1000000 + draw(19000000, id, 17)) / 100 AS income,
            draw(200, id, 18)::INT AS visits
        FROM drawn
    """
    with duckdb.connect() as database:
        database.execute("""
            CREATE MACRO draw(n, id, salt) AS (hash(id * 32 + salt) % n::UBIGINT)::BIGINT;
            CREATE MACRO pick(words, id, salt) AS words[1 + draw(len(words), id, salt)];
            CREATE MACRO digits(n, id, salt) AS lpad(draw(pow(10, n), id, salt)::TEXT, n, '0');
            CREATE MACRO sometimes(value, id, salt) AS CASE WHEN draw(50, id, salt) > 0 THEN value END;
        """)
        database.sql(query).write_parquet(str(path), row_group_size=500_000)
