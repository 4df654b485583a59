"""Tokenizes and detokenizes a column, in whatever library's form it comes."""

import sys
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import quote

import pyarrow as pa

from . import _types
from ._client import Client
from ._errors import Error
from ._http import ARROW, Request
from ._ipc import encode, read_table

Direction = Literal["tokenize", "detokenize"]

# Well under the gateway's limits, so that one call holds little of its memory.
_MOST_VALUES = 1 << 18
_MOST_BYTES = 16 << 20
_HEADERS = {"Content-Type": ARROW, "Accept": ARROW}


def convert(client: Client, direction: Direction, element: str, values: Any, tokens_as_text: bool) -> Any:
    def run(column: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        return convert_arrow(client, direction, element, column, tokens_as_text)

    if isinstance(values, pa.ChunkedArray):
        return run(values)
    if isinstance(values, pa.Array):
        return run(values).combine_chunks()
    # A library that was never imported cannot have made the values.
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if polars and isinstance(values, polars.Series):
        return polars.Series(values.name, run(values.to_arrow()))
    if pandas and isinstance(values, pandas.Series):
        return _types.to_pandas(run(_array(values))).set_axis(values.index).rename(values.name)
    if isinstance(values, list | tuple):
        return run(_array(values)).to_pylist()
    raise TypeError(f"{direction} takes a list, an Arrow array, or a pandas or Polars Series")


def convert_arrow(
    client: Client, direction: Direction, element: str, values: pa.Array | pa.ChunkedArray, tokens_as_text: bool = True
) -> pa.ChunkedArray:
    path = f"/v1/{direction}?element={quote(element, safe='')}&tokens_as_text={str(tokens_as_text).lower()}"
    answers, done = [], 0
    for piece in _pieces(pa.table([values], ["value"])):
        try:
            answers.append(client.call(Request(path, encode(piece.schema, [piece]), _HEADERS), read_table).column(0))
        except Error as error:
            if done:
                error.add_note(f"Positions count from value {done}, where the failed call began.")
            raise
        done += piece.num_rows
    return answers[0] if len(answers) == 1 else pa.chunked_array(chunk for part in answers for chunk in part.chunks)


def _pieces(table: pa.Table) -> Iterator[pa.Table]:
    """No values are one piece too: the call still checks the grant, and tells the result's type."""
    kind = table.field(0).type
    wanted = pa.string() if pa.types.is_null(kind) else _types.plain(kind)
    for start in range(0, table.num_rows or 1, _MOST_VALUES):
        piece = table.slice(start, _MOST_VALUES)
        if wanted != kind:
            schema = pa.schema({"value": wanted})
            piece = pa.Table.from_batches([_types.cast(batch, schema) for batch in piece.to_batches()], schema)
        yield from _types.halve(piece, _MOST_BYTES)


def _array(values: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    # Raised outside the handler, since Arrow's own message quotes the value.
    raise TypeError("the values must all be of one type that Arrow can hold")
