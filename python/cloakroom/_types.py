"""Arrow types and field metadata."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

ELEMENT = b"cloakroom.element"
SHOWN_AS = b"cloakroom.shown_as"

Leaf = Callable[[pa.DataType], pa.DataType]


def shown_as(field: pa.Field) -> str | None:
    """`token`, `mask` or `clear` for a protected column."""
    return (field.metadata or {}).get(SHOWN_AS, b"").decode() or None


def walk(field: pa.Field) -> Iterator[pa.Field]:
    """The field and all that are nested in it."""
    yield field
    for index in range(field.type.num_fields):
        yield from walk(field.type.field(index))


def plain(kind: pa.DataType) -> pa.DataType:
    """The type without views or a dictionary. Many of pyarrow's kernels lack those, and their slices stay large."""
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(kind) else kind


def map_schema(schema: pa.Schema, leaf: Leaf, mark: Callable[[pa.Field], pa.Field] = lambda same: same) -> pa.Schema:
    """Changes the type of each leaf, and passes each field at any depth through `mark`."""

    def each(field: pa.Field) -> pa.Field:
        kind = field.type
        if pa.types.is_struct(kind):
            kind = pa.struct(list(map(each, kind)))
        elif pa.types.is_map(kind):
            kind = pa.map_(each(kind.key_field), each(kind.item_field))
        elif pa.types.is_list(kind):
            kind = pa.list_(each(kind.value_field))
        elif pa.types.is_large_list(kind):
            kind = pa.large_list(each(kind.value_field))
        elif pa.types.is_fixed_size_list(kind):
            kind = pa.list_(each(kind.value_field), kind.list_size)
        else:
            kind = leaf(kind)
        return mark(field.with_type(kind))

    return pa.schema(list(map(each, schema)), schema.metadata)


def cast(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Fails rather than lose anything."""

    def decodable(kind: pa.DataType) -> pa.DataType:
        # pyarrow cannot decode a dictionary of views in one step.
        return pa.dictionary(kind.index_type, plain(kind)) if pa.types.is_dictionary(kind) else kind

    return batch.cast(map_schema(batch.schema, decodable)).cast(schema)


def halve(rows: pa.RecordBatch | pa.Table, most_bytes: int) -> Iterator[pa.RecordBatch | pa.Table]:
    """Slices until each piece is small enough, or is one row."""
    if rows.num_rows < 2 or rows.get_total_buffer_size() <= most_bytes or rows.nbytes <= most_bytes:
        yield rows
    else:
        yield from halve(rows.slice(0, rows.num_rows // 2), most_bytes)
        yield from halve(rows.slice(rows.num_rows // 2), most_bytes)


def to_pandas(data: pa.Table | pa.ChunkedArray) -> Any:
    """Integers become pandas' nullable ones, since NULL would otherwise turn them into floats and round them."""
    import pandas as pd

    def nullable(kind: pa.DataType) -> object:
        if not pa.types.is_integer(kind):
            return None
        return pd.api.types.pandas_dtype(f"{'Int' if pa.types.is_signed_integer(kind) else 'UInt'}{kind.bit_width}")

    return data.to_pandas(types_mapper=nullable)
