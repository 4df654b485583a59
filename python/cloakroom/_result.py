"""Rows, in the form that each library wants."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from . import _types
from ._client import Client
from ._errors import Error
from ._ipc import Stream

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl


class Rows(ABC):
    schema: pa.Schema

    @abstractmethod
    def batches(self) -> Iterator[pa.RecordBatch]:
        """Streams the rows. Text comes as string views."""

    def to_arrow(self) -> pa.Table:
        """All rows, with text as ordinary strings, which every kernel of pyarrow takes."""
        schema = _types.map_schema(self.schema, _types.plain)
        return pa.Table.from_batches((_types.cast(batch, schema) for batch in self.batches()), schema)

    def to_pandas(self) -> "pd.DataFrame":
        frame: pd.DataFrame = _types.to_pandas(self.to_arrow())
        return frame

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self.batches()).__arrow_c_stream__(requested_schema)


class Result(Rows):
    """The answer to a statement. It is streamed, so it can be read once."""

    def __init__(self, stream: Stream, client: Client) -> None:
        self.schema = stream.schema
        #: What a statement that gives no rows has done.
        self.message = (self.schema.metadata or {}).get(b"cloakroom.message", b"").decode() or None
        self._stream = stream
        # A private gateway stops when nothing holds its client.
        self._client = client
        self._taken = threading.Lock()
        self._batches: Iterator[pa.RecordBatch] = iter(stream if self.schema.names else list(stream))

    def batches(self) -> Iterator[pa.RecordBatch]:
        # An engine may open a stream only to see its schema, so the rows are claimed at the first read.
        if not self._taken.acquire(blocking=False):
            raise Error("this result was already read or closed; keep its to_arrow() to use the rows twice")
        yield from self._batches

    def to_polars(self) -> "pl.DataFrame":
        from ._polars import frame

        return frame(pa.Table.from_batches(self.batches(), self.schema))

    def close(self) -> None:
        """Cancels the statement, if it is still running."""
        if self._taken.acquire(blocking=False):
            self._stream.response.close()
        else:
            self._stream.response.interrupt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cloakroom.Result: {self.message or ', '.join(self.schema.names)}>"
