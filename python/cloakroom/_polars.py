"""A table as a Polars LazyFrame."""

import io
import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from ._filters import Filter, Test, group, negate
from ._scan import Scan

_COMPARISONS = {"Eq": "=", "NotEq": "!=", "Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">="}
_BOUNDS = {"Both": (">=", "<="), "Left": (">=", "<"), "Right": (">", "<="), "None": (">", "<")}


def frame(data: pa.RecordBatch | pa.Table) -> pl.DataFrame:
    return pl.DataFrame(data)


def lazy_frame(scan: Scan) -> pl.LazyFrame:
    schema = frame(pa.Table.from_batches([], scan.schema)).schema

    def source(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        names = columns or schema.names()
        if limit is None:
            batches = scan.read(names, [] if predicate is None else [_translate_all(predicate, schema)])
        else:
            # The limit counts rows before the predicate. SQL's LIMIT would give any rows, not the first ones, but
            # the gateway computes only what is read.
            batches = scan.read(names, threads=0)
        with closing(batches):
            for batch in batches:
                if limit is not None:
                    batch = batch.slice(0, limit)
                    limit -= batch.num_rows
                # Polars does not apply the predicate again, and the gateway may have applied only a part.
                yield frame(batch) if predicate is None else frame(batch).filter(predicate)
                if limit == 0:
                    return

    return register_io_source(source, schema=schema)


def _translate_all(predicate: pl.Expr, schema: pl.Schema) -> Filter:
    try:
        return _translate(json.loads(predicate.meta.serialize(format="json")), schema)
    except (pl.exceptions.PolarsError, RecursionError):
        # An expression that has no JSON form, such as a Python function, is left to Polars.
        return None


def _translate(node: Any, schema: pl.Schema) -> Filter:
    """The JSON form is not stable between releases, so any shape but the known ones is left alone."""
    match node:
        case {"Column": str(name)} if schema.get(name) == pl.Boolean:
            return Test(name, "=", pa.array([True]))
        case {"BinaryExpr": {"left": left, "op": "And" | "LogicalAnd", "right": right}}:
            return group("AND", [_translate(left, schema), _translate(right, schema)])
        case {"BinaryExpr": {"left": left, "op": "Or" | "LogicalOr", "right": right}}:
            return group("OR", [_translate(left, schema), _translate(right, schema)])
        case {"BinaryExpr": {"left": {"Column": str(name)}, "op": str(op), "right": value}} if op in _COMPARISONS:
            return _compare(name, _COMPARISONS[op], value, schema)
        case {"Function": {"input": list(inputs), "function": {"Boolean": function}}}:
            return _translate_function(function, inputs, schema)
    return None


def _translate_function(function: Any, inputs: list[Any], schema: pl.Schema) -> Filter:
    match function, inputs:
        case "Not", [operand]:
            return negate(_translate(operand, schema))
        case "IsNull", [{"Column": str(name)}]:
            return Test(name, "IS NULL")
        case "IsNotNull", [{"Column": str(name)}]:
            return Test(name, "IS NOT NULL")
        case {"IsIn": {"nulls_equal": False}}, [{"Column": str(name)}, values]:
            return _compare(name, "IN", values, schema)
        case {"IsBetween": {"closed": str(closed)}}, [{"Column": str(name)}, low, high] if closed in _BOUNDS:
            above, below = _BOUNDS[closed]
            return group("AND", [_compare(name, above, low, schema), _compare(name, below, high, schema)])
    return None


def _compare(column: str, operator: str, node: Any, schema: pl.Schema) -> Filter:
    match node:
        case {"Literal": {"Scalar": _}}:
            values = pl.select(pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")).to_series()
        case _:
            return None
    if operator == "IN":
        if values.dtype != pl.List or values.null_count():
            return None
        values = values[0]
    # Between two types Polars would coerce, perhaps by rounding the column. Decimals compare exactly at any scale.
    if values.dtype != schema[column] and not (values.dtype.is_decimal() and schema[column].is_decimal()):
        return None
    return Test(column, operator, values.to_arrow())
