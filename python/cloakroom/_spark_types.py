"""Schemas between Arrow and Spark, with the marks of protected columns."""

import json
from collections.abc import Sequence

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from . import _types
from ._errors import Conflict

_SPARK_METADATA = b"SPARK::metadata::json"
_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.time32("s"): pa.time64("ns"),
    pa.time32("ms"): pa.time64("ns"),
}


def schema_for_spark(schema: pa.Schema) -> StructType:
    return from_arrow_schema(_types.map_schema(schema, _type_for_spark, _marks_for_spark))


def schema_from_spark(schema: StructType) -> pa.Schema:
    return _types.map_schema(to_arrow_schema(schema, timezone="UTC"), _types.plain, _marks_from_spark)


def check(columns: Sequence[str], declared: StructType, actual: pa.Schema) -> None:
    """A DataFrame may be older than a change of policy, or have a schema that its user gave."""
    fields = {field.name: field for field in schema_for_spark(actual)}
    for name in columns:
        before, now = declared[name], fields.get(name)
        if now is None or now.dataType != before.dataType or (before.metadata and now.metadata != before.metadata):
            raise Conflict(f"the column {name} is not as the DataFrame's schema says; load the table again")


def _type_for_spark(kind: pa.DataType) -> pa.DataType:
    kind = _types.plain(kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind)
    return _WIDER.get(kind, kind)


def _marks_for_spark(field: pa.Field) -> pa.Field:
    # Spark has no metadata on the items of a list or map, so their marks go on the list or map.
    marked = [field] if pa.types.is_struct(field.type) else list(_types.walk(field))
    for leaf in marked:
        if shown_as := _types.shown_as(leaf):
            marks = {
                _types.SHOWN_AS.decode(): shown_as,
                _types.ELEMENT.decode(): leaf.metadata[_types.ELEMENT].decode(),
            }
            field = field.with_metadata({**(field.metadata or {}), _SPARK_METADATA: json.dumps(marks)})
            if shown_as != "clear":
                break
    return field


def _marks_from_spark(field: pa.Field) -> pa.Field:
    shown_as = json.loads((field.metadata or {}).get(_SPARK_METADATA, b"{}")).get(_types.SHOWN_AS.decode())
    return field.with_metadata({_types.SHOWN_AS: shown_as}) if shown_as else field.remove_metadata()
