"""Lets DuckDB push columns and filters into a table.

DuckDB offers no filter to a pyarrow Dataset that has string views, and copying the text to avoid them costs more than
the query. So this uses the protocol behind DuckDB's own adapters, which is not public.
"""

from collections.abc import Sequence

import pyarrow as pa
from duckdb._sources import ArrowScanSource
from duckdb._sources.nodes import Binary, Col, In, Lit, Node, Postfix, Unary, exact_value

from ._filters import Filter, Test, group, negate
from ._scan import Scan
from ._table import Table


class DuckDBTable(Table, ArrowScanSource):
    schema_is_stable = True

    def __init__(self, scan: Scan) -> None:
        Table.__init__(self, scan)
        ArrowScanSource.__init__(self, None)

    def accepts(self, predicate: Node) -> bool:
        """DuckDB applies what is declined here, and nothing that is accepted."""
        try:
            return self._scan.composer.is_exact(_translate(predicate))
        except RecursionError:
            return False

    def stream(self, columns: Sequence[int] | None, filters: Sequence[Node]) -> tuple[object, bool]:
        schema = pa.schema([self.schema.field(index) for index in columns]) if columns else self.schema
        batches = self._scan.read(schema.names, list(map(_translate, filters)))
        return pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__(), bool(columns)


def _translate(node: Node) -> Filter:
    match node:
        case Binary(op="AND" | "OR" as operator, left=left, right=right):
            return group(operator, map(_translate, [left, right]))
        case Unary(op="NOT", operand=operand):
            return negate(_translate(operand))
        case Postfix(op="IS NULL" | "IS NOT NULL" as test, operand=Col(parts=[name])):
            return Test(name, test)
        case Binary(op="=" | "!=" | "<" | "<=" | ">" | ">=" as comparison, left=Col(parts=[name]), right=value):
            return _compare(name, comparison, [value])
        case In(operand=Col(parts=[name]), values=values):
            return _compare(name, "IN", values)
    return None


def _compare(column: str, operator: str, nodes: Sequence[Node]) -> Filter:
    constants = [node for node in nodes if isinstance(node, Lit) and exact_value(node)]
    if not constants or len(constants) < len(nodes):
        return None
    kinds = {"TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"), "UBIGINT": pa.uint64()}
    return Test(column, operator, pa.array([node.value for node in constants], kinds.get(constants[0].type)))
