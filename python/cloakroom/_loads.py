"""Writes clear rows to a table as parts, which show only when they are committed together."""

import base64
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import pyarrow as pa

from . import _types
from ._client import Client
from ._gateways import Gateways
from ._http import ARROW, Request, Response
from ._ipc import encode

Mode = Literal["append", "overwrite"]

# A part becomes a file, so it should be large, but it is kept in memory until a gateway has taken it.
_PART_BYTES = 64 << 20
_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class Load:
    """It is sealed, and good only for this table and mode, so it may go to other machines."""

    sealed: str = field(repr=False)
    schema: pa.Schema

    @classmethod
    def begin(cls, client: Client, table: str, schema: pa.Schema, mode: Mode, rules: Mapping[str, str] | None) -> Self:
        _refuse_tokens(schema, rules or {})
        schema = _types.map_schema(schema, _types.plain).remove_metadata()
        body: dict[str, object] = {"table": table, "mode": mode}
        if rules is not None:
            body |= {"schema": base64.b64encode(encode(schema, [])).decode(), "columns": dict(rules)}
        return cls(client.call(Request.of_json("/v1/loads", body), Response.json)["load"], schema)

    def send(self, gateways: Gateways, batches: Iterable[pa.RecordBatch], threads: int = 1) -> list[str]:
        """A part that is sent twice is stored twice, but only the one whose answer arrived is committed."""

        def send_part(part: list[pa.RecordBatch]) -> str:
            headers = {"Content-Type": ARROW, "Cloakroom-Load": self.sealed}
            request = Request("/v1/loads/parts", encode(self.schema, part), headers)
            part.clear()
            return str(gateways.call(request, Response.json)["part"])

        sent: list[str] = []
        running: deque[Future[str]] = deque()
        with ThreadPoolExecutor(threads, "cloakroom writer") as pool:
            for part in self._parts(batches):
                if len(running) == threads:
                    sent.append(running.popleft().result())
                running.append(pool.submit(send_part, part))
            return sent + [future.result() for future in running]

    def commit(self, gateways: Gateways, parts: Sequence[str]) -> int:
        request = Request.of_json("/v1/loads/commit", {"parts": list(parts)})
        return int(gateways.call(request.with_header("Cloakroom-Load", self.sealed), Response.json)["rows"])

    def _parts(self, batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
        part: list[pa.RecordBatch] = []
        size = 0
        for batch in batches:
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for piece in _types.halve(_types.cast(batch.slice(start, _BATCH_ROWS), self.schema), _BATCH_BYTES):
                    part.append(piece)
                    size += piece.nbytes
                    if size >= _PART_BYTES:
                        yield part
                        part, size = [], 0
        if part:
            yield part


def reader_of(data: Any) -> pa.RecordBatchReader:
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(data, pandas.DataFrame)):
        return pa.RecordBatchReader.from_stream(data)
    try:
        # Row numbers left by a filter are no data, but a named index is.
        return pa.Table.from_pandas(data, preserve_index=any(data.index.names)).to_reader()
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    # Raised outside the handler, since Arrow's own message quotes the value.
    raise TypeError("each column's values must all be of one type that Arrow can hold")


def _refuse_tokens(schema: pa.Schema, rules: Mapping[str, str]) -> None:
    """Written values count as clear, so a token would be tokenized again and never give its value back."""
    exempt = {column.lower() for column, rule in rules.items() if rule in ("clear", "drop")}
    for column in schema:
        hidden = [shown for shown in map(_types.shown_as, _types.walk(column)) if shown in ("token", "mask")]
        if hidden and column.name.lower() not in exempt:
            raise ValueError(
                f"the column {column.name} holds a {hidden[0]}, not the value; give it the rule 'clear' to store that"
            )
