"""Reading and writing files with other libraries than ours."""

import csv
import io

import fastavro
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

AVRO_TYPES = {
    pa.string(): "string",
    pa.int32(): "int",
    pa.int64(): "long",
    pa.float64(): "double",
    pa.date32(): {"type": "int", "logicalType": "date"},
}


def read_csv(path):
    """Every cell as text, and an empty one as None."""
    with open(path, newline="", encoding="utf-8") as file:
        return [{name: cell or None for name, cell in row.items()} for row in csv.DictReader(file)]


def write(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=25)
    elif path.suffix == ".orc":
        pyarrow.orc.write_table(table, path)
    elif path.suffix == ".avro":
        fields = [{"name": field.name, "type": ["null", AVRO_TYPES[field.type]]} for field in table.schema]
        with open(path, "wb") as file:
            schema = {"type": "record", "name": "row", "fields": fields}
            fastavro.writer(file, schema, table.to_pylist(), codec="deflate", sync_interval=2000)
    else:
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, table.column_names)
            writer.writeheader()
            writer.writerows(table.to_pylist())
    return path


def read_avro(path):
    with open(path, "rb") as file:
        header = fastavro.schemaless_reader(file, fastavro.read.HEADER_SCHEMA, None)
        # fastavro takes all metadata for text, which one public file's is not.
        header["meta"] = {key: value for key, value in header["meta"].items() if key in ["avro.schema", "avro.codec"]}
        rewritten = io.BytesIO()
        fastavro.schemaless_writer(rewritten, fastavro.read.HEADER_SCHEMA, header)
        return list(fastavro.reader(io.BytesIO(rewritten.getvalue() + file.read())))
