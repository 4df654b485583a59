"""`tokenize(element, value)` and `detokenize(element, token)` for another engine's SQL. Both give text."""

from contextlib import suppress
from typing import TYPE_CHECKING

import pyarrow as pa

from ._client import Client
from ._values import Direction, convert_arrow

if TYPE_CHECKING:
    import duckdb

DIRECTIONS: tuple[Direction, ...] = ("tokenize", "detokenize")


def register_in_duckdb(database: "duckdb.DuckDBPyConnection", client: Client) -> None:
    from duckdb import InvalidInputException
    from duckdb.func import FunctionNullHandling, PythonUDFType

    def register(direction: Direction) -> None:
        # A notebook's cell may run twice.
        with suppress(InvalidInputException):
            database.remove_function(direction)
        database.create_function(
            direction,
            lambda elements, values: apply(client, direction, elements, values),
            return_type="VARCHAR",
            type=PythonUDFType.ARROW,
            # Otherwise DuckDB copies each vector to take its NULLs out.
            null_handling=FunctionNullHandling.SPECIAL,
            # Otherwise a call on a literal runs while planning, and its result shows in the plan.
            side_effects=True,
        )

    for direction in DIRECTIONS:
        register(direction)


def apply(
    client: Client, direction: Direction, elements: pa.Array | pa.ChunkedArray, values: pa.Array | pa.ChunkedArray
) -> pa.ChunkedArray:
    if not len(values):
        return pa.chunked_array([], pa.string())
    element = elements[0]
    if not isinstance(element.as_py(), str) or not elements.slice(1).equals(elements.slice(0, len(elements) - 1)):
        raise ValueError(f"{direction} takes an element's name in quotes, and a value")
    converted = convert_arrow(client, direction, element.as_py(), values)
    return converted if converted.type == pa.string() else converted.cast(pa.string())
