"""The connection, which is the way to everything else."""

import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from ._client import Client
from ._gateways import Gateways
from ._http import ARROW, Address, Request
from ._ipc import Stream
from ._loads import Load, Mode, reader_of
from ._result import Result
from ._scan import Scan, Selection
from ._table import Table, table_of
from ._udfs import register_in_duckdb
from ._values import convert

if TYPE_CHECKING:
    import duckdb
    from pyspark.sql import SparkSession

Column = TypeVar("Column")


def connect(
    url: str | Sequence[str] | None = None,
    *,
    user: str | None = None,
    password: str | None = None,
    api_key: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> "Connection":
    """Logs in to a gateway, or to several that share a catalog and stand in for each other.

    What is not given comes from CLOAKROOM_URL, CLOAKROOM_API_KEY, CLOAKROOM_USER, CLOAKROOM_PASSWORD and
    CLOAKROOM_CA_CERT. `timeout` is the longest silence, in seconds, after which a gateway counts as lost.
    """
    url = os.environ.get("CLOAKROOM_URL") if url is None else url
    if not url:
        raise ValueError("give the gateway's URL, or set CLOAKROOM_URL")
    addresses = [Address.parse(each) for each in ([url] if isinstance(url, str) else url)]
    ca_file = ca_file or os.environ.get("CLOAKROOM_CA_CERT")
    client = _client(
        Gateways(addresses, Path(ca_file).read_text() if ca_file else None, timeout), user, password, api_key
    )
    client.token()
    return Connection(client)


class Connection:
    """One user's access to a gateway. Threads may share it."""

    def __init__(self, client: Client, on_close: Callable[[], None] | None = None) -> None:
        self._client = client
        # Tables, results and registered functions outlive this object, but they all hold the client.
        self._close = weakref.finalize(client, _close, client.gateways, on_close)

    def sql(self, text: str, params: Sequence[object] = (), *, tokens_as_text: bool = True) -> Result:
        """Runs statements now. `params` fill `$1`, `$2`, … or `?`, and are strings, numbers, booleans or lists."""
        body = {"sql": text, "params": _listed(params, "params"), "tokens_as_text": tokens_as_text}
        # It may change something, so it is never sent twice.
        request = Request.of_json("/v1/sql", body, ARROW, repeatable=False)
        return Result(self._client.call(request, Stream), self._client)

    def table(
        self,
        name: str,
        columns: Sequence[str] | None = None,
        *,
        where: str | None = None,
        params: Sequence[object] = (),
        tokens_as_text: bool = True,
    ) -> Table:
        """A table for an engine to scan. `where` is a condition in the gateway's SQL, with `$1`, `$2`, …"""
        names = None if columns is None else _listed(columns, "columns")
        if names == []:
            raise ValueError("name at least one column")
        return table_of(Scan(self._client, Selection(name, names, where, _listed(params, "params"), tokens_as_text)))

    @overload
    def tokenize(
        self, element: str, values: list[Any] | tuple[Any, ...], *, tokens_as_text: bool = ...
    ) -> list[Any]: ...
    @overload
    def tokenize(self, element: str, values: Column, *, tokens_as_text: bool = ...) -> Column: ...
    def tokenize(self, element: str, values: Any, *, tokens_as_text: bool = True) -> Any:
        """The tokens of a list, an Arrow array, or a pandas or Polars Series, in the same form."""
        return convert(self._client, "tokenize", element, values, tokens_as_text)

    @overload
    def detokenize(self, element: str, tokens: list[Any] | tuple[Any, ...]) -> list[Any]: ...
    @overload
    def detokenize(self, element: str, tokens: Column) -> Column: ...
    def detokenize(self, element: str, tokens: Any) -> Any:
        """The reverse of `tokenize`."""
        return convert(self._client, "detokenize", element, tokens, False)

    def write(self, table: str, data: object, *, mode: Mode = "append", rules: Mapping[str, str] | None = None) -> int:
        """Protects and commits the clear rows of a DataFrame or an Arrow stream, all or none, and counts them.

        With `rules`, such as `{"ssn": "ssn", "city": "clear"}`, a missing table is created.
        """
        reader, gateways = reader_of(data), self._client.gateways
        load = Load.begin(self._client, table, reader.schema, mode, rules)
        return load.commit(gateways, load.send(gateways, reader, threads=2))

    def register_udfs(self, engine: "duckdb.DuckDBPyConnection | SparkSession", *, beside: str | None = None) -> None:
        """Adds `tokenize(element, value)` and `detokenize(element, token)` to a DuckDB connection or Spark session."""
        duckdb, spark = sys.modules.get("duckdb"), sys.modules.get("pyspark.sql")
        target: Any = duckdb.default_connection() if duckdb and engine is duckdb else engine  # type: ignore[comparison-overlap]
        if duckdb and isinstance(target, duckdb.DuckDBPyConnection):
            register_in_duckdb(target, self._client)
        elif spark and isinstance(target, spark.SparkSession):
            from ._spark import register_udfs

            register_udfs(target, self._client, beside)
        else:
            raise TypeError("register_udfs takes a DuckDB connection or a SparkSession")

    def register_format(self, spark: "SparkSession", *, beside: str | None = None) -> None:
        """Makes `format("cloakroom")` read and write as this user. `beside` is the URL that an executor tries first."""
        from ._spark import register_format

        register_format(spark, self._client, beside)

    def close(self) -> None:
        """Breaks off unfinished reads, and stops a gateway that `local` started."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cloakroom.Connection to {', '.join(map(str, self._client.gateways.addresses))}>"


def _client(gateways: Gateways, user: str | None, password: str | None, api_key: str | None) -> Client:
    if user is None and password is None:
        # A key in the environment must not replace the user that the caller named.
        api_key = os.environ.get("CLOAKROOM_API_KEY") if api_key is None else api_key
    elif api_key is not None:
        raise ValueError("give an API key, or a user and a password, but not both")
    if api_key:
        return Client.with_bearer(gateways, api_key)
    user = os.environ.get("CLOAKROOM_USER") if user is None else user
    password = os.environ.get("CLOAKROOM_PASSWORD") if password is None else password
    if not user or password is None:
        raise ValueError("give an API key, or a user and a password")
    return Client.with_password(gateways, user, password)


def _close(gateways: Gateways, on_close: Callable[[], None] | None) -> None:
    gateways.close()
    if on_close:
        on_close()


def _listed(items: Sequence[Column], name: str) -> list[Column]:
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"{name} must be a list")
    return list(items)
