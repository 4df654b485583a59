"""A table that engines can scan."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from ._result import Rows
from ._scan import Scan

if TYPE_CHECKING:
    import polars as pl
    from pyspark.sql import DataFrame, SparkSession


class Table(Rows):
    """A table as its user may see it. Each read gets the rows of that moment, from one snapshot."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self.name = scan.selection.table
        self.schema = scan.schema

    def batches(self) -> Iterator[pa.RecordBatch]:
        return self._scan.read(self.schema.names)

    def to_polars(self) -> "pl.LazyFrame":
        """A LazyFrame whose columns, filters and limits reach the gateway."""
        from ._polars import lazy_frame

        return lazy_frame(self._scan)

    def to_spark(self, spark: "SparkSession", *, beside: str | None = None) -> "DataFrame":
        """A DataFrame whose filters reach the gateway. `beside` is the URL that an executor tries first."""
        from ._spark import data_frame

        return data_frame(spark, self._scan, beside)

    def __repr__(self) -> str:
        return f"<cloakroom.Table {self.name}: {', '.join(self.schema.names)}>"


def table_of(scan: Scan) -> Table:
    try:
        from ._duckdb_table import DuckDBTable
    except ImportError:
        # A DuckDB that lacks the hook still reads the table, as a plain Arrow stream.
        return Table(scan)
    return DuckDBTable(scan)
