"""Turns a table, columns and a filter into tickets."""

import base64
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from ._client import Client
from ._errors import Conflict
from ._filters import Composer, Filter, quote
from ._http import ARROW, JSON, Request, Response
from ._ipc import read_table
from ._tickets import Ticket, read_all


@dataclass(frozen=True)
class Selection:
    """What the user asked for, before any engine narrows it."""

    table: str
    columns: Sequence[str] | None = None
    where: str | None = field(default=None, repr=False)
    params: Sequence[object] = field(default=(), repr=False)
    tokens_as_text: bool = True


class Scan:
    def __init__(self, client: Client, selection: Selection, schema: pa.Schema | None = None) -> None:
        self.client = client
        self.selection = selection
        self.schema: pa.Schema = self._describe(selection.tokens_as_text) if schema is None else schema

    @property
    def composer(self) -> Composer:
        return Composer(self.schema, lambda: self._native_schema)

    def read(
        self, columns: Sequence[str], filters: Sequence[Filter] = (), threads: int = 2
    ) -> Generator[pa.RecordBatch, None, None]:
        """Plans at the first batch, since an engine may open a stream and never read it."""
        yield from read_all(self.client.gateways, self.plan(columns, filters), threads)

    def plan(self, columns: Sequence[str], filters: Sequence[Filter] = ()) -> list[Ticket]:
        """Tickets for one snapshot. They leave out rows that fail what can be pushed of any filter."""
        request = self._request("/v1/plan", JSON, columns, filters, self.selection.tokens_as_text)
        plan = self.client.call(request, Response.json)
        planned = pa.ipc.open_stream(base64.b64decode(plan["schema"])).schema
        # An engine reads buffers by the schema that it was promised, and must not take tokens for values.
        for now, before in zip(planned, map(self.schema.field, columns), strict=True):
            if not now.with_nullable(before.nullable).equals(before, check_metadata=True):
                raise Conflict(f"the type or policy of the column {before.name} has changed; open the table again")
        # The user's own condition may hold a subquery or `random()`.
        return [Ticket(sealed, resumable=not self.selection.where) for sealed in plan["tickets"]]

    @cached_property
    def _native_schema(self) -> pa.Schema:
        return self._describe(False, self.schema.names) if self.selection.tokens_as_text else self.schema

    def _describe(self, tokens_as_text: bool, columns: Sequence[str] | None = None) -> pa.Schema:
        request = self._request("/v1/describe", ARROW, columns or self.selection.columns, (), tokens_as_text)
        return self.client.call(request, read_table).schema

    def _request(
        self, path: str, accept: str, columns: Sequence[str] | None, filters: Sequence[Filter], tokens_as_text: bool
    ) -> Request:
        params = list(self.selection.params)
        # The line break ends any comment.
        conditions = [f"({self.selection.where}\n)"] if self.selection.where else []
        for tree in filters:
            if pushed := self.composer.narrow(tree):
                conditions.append(self.composer.sql(pushed, params))
        sql = f"SELECT {', '.join(map(quote, columns)) if columns else '*'} FROM {quote(self.selection.table)}"
        if conditions:
            sql += f" WHERE {' AND '.join(conditions)}"
        return Request.of_json(path, {"sql": sql, "params": params, "tokens_as_text": tokens_as_text}, accept)
