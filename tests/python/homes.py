"""What the tests of keys, backups and erasure ask of a home."""

import contextlib
import random
import sqlite3
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
from conftest import Cloakroom

CSV = "id,ssn,name\n1,900-11-1111,Ana Bel\n2,900-22-2222,Li\n"
ROWS = [(1, "900-11-1111", "Ana Bel"), (2, "900-22-2222", "Li")]
RULES = ["--no-scan", "--column=ssn=ssn", "--column=name=name"]


def add_people(cr):
    """The table `people`, which the user `clear` sees as `ROWS`."""
    cr("protect", cr.write("people.csv", CSV), "--table", "people", *RULES)
    cr("sql", "CREATE USER clear; GRANT SELECT ON people TO clear; GRANT REVEAL ON people TO clear")
    return cr


def add_filler(cr, table, megabytes):
    """A rotation stages files only while it has over 4 MiB left to do. The rows' `ssn`s count from 800000001."""
    chance, ids = random.Random(1), range(-1, -1 - 100 * megabytes, -1)
    rows = {
        "id": ids,
        "ssn": [str(800_000_000 - n) for n in ids],
        "filler": [chance.randbytes(5000).hex() for _ in ids],
    }
    pq.write_table(pa.table(rows), cr.folder / "filler.parquet")
    cr("protect", "filler.parquet", "--table", table, "--append")
    (cr.folder / "filler.parquet").unlink()


def people(cr):
    return cr.rows("SELECT * FROM people ORDER BY id", "clear")


def said(done):
    return done.stdout.decode() + done.stderr


def converted(cr, command, element, *values):
    return cr(command, element, stdin="".join(f"{value}\n" for value in values)).stdout.decode().splitlines()


def key_states(cr, key):
    return {int(row["version"]): row["state"] for row in cr.query("SHOW KEYS").to_pylist() if row["key"] == key}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def in_catalog(cr, sql, *parameters):
    """Runs SQL behind Cloakroom's back."""
    with contextlib.closing(sqlite3.connect(cr.home / "catalog.db", timeout=60)) as database, database:
        return database.execute(sql, parameters).fetchall()


def elsewhere(cr):
    """A place for another home, with the root key of `cr`."""
    other = Cloakroom(Path(tempfile.mkdtemp(dir=cr.folder)))
    other.root_key, other.extra_environment = cr.root_key, dict(cr.extra_environment)
    return other


def in_postgres(cr, postgres_server, tables):
    """Points `cr` at a new, empty database."""
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
    cr.extra_environment |= {"CLOAKROOM_CATALOG": f"{postgres_server}/{name}", "CLOAKROOM_TABLES": tables}
    return cr


@contextlib.contextmanager
def meanwhile(*steps):
    """Repeats each step in a thread of its own, from before the block until after it, and raises what they raise."""
    ended = threading.Event()

    def repeat(step):
        while not ended.wait(0.02):
            step()
        step()

    for step in steps:
        step()
    with ThreadPoolExecutor(len(steps)) as pool:
        threads = [pool.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            ended.set()
    for thread in threads:
        thread.result()
