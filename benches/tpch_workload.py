"""TPC-H's data and queries, the ways in which they are protected, and what makes an answer right.

The tests use this too.
"""

import functools
import json
import math
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datafusion
import pyarrow
import pyarrow.parquet

NUMBERS = range(1, 23)
KEYS = {
    "region": "r_regionkey",
    "nation": "n_nationkey",
    "supplier": "s_suppkey",
    "customer": "c_custkey",
    "part": "p_partkey",
    "partsupp": "ps_partkey",
    "orders": "o_orderkey",
    "lineitem": "l_orderkey",
}
PERSONAL = {
    table: [f"{table[0]}_{element}={element}" for element in ["name", "address", "phone"]]
    for table in ["customer", "supplier"]
}
KEYED = PERSONAL | {"customer": [*PERSONAL["customer"], "c_custkey=customer_id"], "orders": ["o_custkey=customer_id"]}

# The extension needs an older DuckDB than the tests', so it is installed apart, once, to print its queries.
EXTENSION = "duckdb-extension-tpch==1.5.5"
PRINT_QUERIES = """
import duckdb, glob, json
duckdb.load_extension(glob.glob("duckdb_extension_tpch/extensions/*/tpch.duckdb_extension")[0])
print(json.dumps([sql for sql, in duckdb.execute("SELECT query FROM tpch_queries() ORDER BY query_nr").fetchall()]))
"""


@dataclass(frozen=True)
class Variant:
    """All variants live in one home, and share the tables whose rules are the same as in `protected`."""

    name: str
    title: str
    rules: dict[str, list[str]]
    row_filter: bool = False

    @property
    def user(self) -> str:
        return f"{self.name}_user"

    def stored_name(self, table: str) -> str:
        return table if self.rules.get(table) == PERSONAL.get(table) else f"{table}_{self.name}"

    def adapt(self, sql: str) -> str:
        return re.sub(rf"\b({'|'.join(KEYS)})\b", lambda table: self.stored_name(table[0]), sql)

    def grants(self) -> Iterable[str]:
        yield f"CREATE USER {self.user}"
        for table, key in KEYS.items():
            on = f"ON {self.stored_name(table)} TO {self.user}"
            yield f"GRANT SELECT {on}" + (f" WHERE {key} >= 0" if self.row_filter else "")
            if table in self.rules:
                yield f"GRANT REVEAL {on}"


VARIANTS = {
    variant.name: variant
    for variant in [
        Variant("protected", "Protected", PERSONAL),
        Variant("layout", "No tokens", {}),
        Variant("keyed", "Customer key too", KEYED),
        Variant("filtered", "Row filter", PERSONAL, row_filter=True),
    ]
}


@functools.cache
def standard_queries() -> list[str]:
    kept = Path(sys.prefix, f"{EXTENSION}.json")
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:
            install = ["pip", "install", "--quiet", "--disable-pip-version-check", "--target", folder, EXTENSION]
            subprocess.run([sys.executable, "-m", *install], check=True)
            printed = Path(folder, "queries.json")
            printed.write_bytes(subprocess.check_output([sys.executable, "-c", PRINT_QUERIES], cwd=folder))
            os.replace(printed, kept)
    return list(json.loads(kept.read_text()))


def query(number: int, scale: float) -> str:
    """With the specification's validation parameters, of which only Q11's fraction depends on the scale."""
    return standard_queries()[number - 1].strip().removesuffix(";").replace("0.0001000000", f"{0.0001 / scale:.10f}")


def generate(folder: Path, scale: float) -> None:
    """Writes the generator's Parquet files, and keeps any that are there."""
    generator = Path(sysconfig.get_path("scripts"), "tpchgen-cli")
    if missing := [table for table in KEYS if not (folder / f"{table}.parquet").exists()]:
        options = ["--quiet", f"--scale-factor={scale}", f"--tables={','.join(missing)}", f"--output-dir={folder}"]
        subprocess.run([generator, "parquet", *options], check=True)
    if pyarrow.parquet.read_metadata(folder / "customer.parquet").num_rows != round(150_000 * scale):
        sys.exit(f"{folder} holds another scale than {scale:g}")


def load(cloakroom: Callable[..., object], folder: Path, variants: list[Variant]) -> None:
    cloakroom("sql", "CREATE ELEMENT customer_id AS integer")
    tables = {each.stored_name(table): (table, each.rules.get(table, [])) for each in variants for table in KEYS}
    for name, (table, rules) in tables.items():
        columns = [f"--column={rule}" for rule in rules]
        cloakroom("protect", folder / f"{table}.parquet", "--table", name, "--no-scan", *columns)
    cloakroom("sql", ";".join(grant for variant in variants for grant in variant.grants()))


def plain_datafusion(folder: Path) -> datafusion.SessionContext:
    context = datafusion.SessionContext()
    for table in KEYS:
        context.register_parquet(table, folder / f"{table}.parquet")
    return context


def same_answer(sql: str, ours: pyarrow.Table, theirs: pyarrow.Table) -> bool:
    """Rows that tie under ORDER BY may swap, and floats may differ by the order in which they were summed."""

    def rows(table: pyarrow.Table) -> list[tuple[Any, ...]]:
        return list(zip(*(column.to_pylist() for column in table.columns), strict=True))

    def same(left: list[tuple[Any, ...]], right: list[tuple[Any, ...]]) -> bool:
        cells = (pair for both in zip(left, right, strict=True) for pair in zip(*both, strict=True))
        return all(math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b for a, b in cells)

    order = re.findall(r"[a-z_]+", sql.partition("ORDER BY")[2])
    return (
        ours.shape == theirs.shape
        and same(sorted(rows(ours)), sorted(rows(theirs)))
        and same(rows(ours.select(order)), rows(theirs.select(order)))
    )
