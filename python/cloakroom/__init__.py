"""A client of the Cloakroom gateway, with plugins for DuckDB, Polars, pandas and Spark. It holds no keys."""

from ._connection import Connection, connect
from ._errors import (
    BadRequest,
    Conflict,
    Denied,
    Error,
    Throttled,
    TimedOut,
    TooLarge,
    Unauthenticated,
    Unavailable,
    Unreachable,
)
from ._local import local
from ._result import Result
from ._table import Table

__all__ = [
    "BadRequest",
    "Conflict",
    "Connection",
    "Denied",
    "Error",
    "Result",
    "Table",
    "Throttled",
    "TimedOut",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
    "connect",
    "local",
]
