"""An engine's filter as the gateway's SQL, where the two are sure to keep the same rows.

Each plugin translates its engine's filter to the tree here, with `None` for what it does not understand. There is no
NOT in the tree, so NULL can count as false throughout, and leaving a term out of an AND can only keep more rows.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import pyarrow as pa

from ._types import plain, shown_as

# Far inside the gateway's limits on a statement, even for many filters together.
_MOST_VALUES = 1000
_MOST_TERMS = 100
_DEEPEST = 8

_OPPOSITES = {"=": "!=", "<": ">=", ">": "<=", "IN": "NOT IN", "IS NULL": "IS NOT NULL"}
_OPPOSITES |= {opposite: operator for operator, opposite in _OPPOSITES.items()}
_UNITS = {"s": "Second", "ms": "Millisecond", "us": "Microsecond", "ns": "Nanosecond"}


@dataclass(frozen=True)
class Test:
    column: str
    operator: str
    values: pa.Array | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Group:
    operator: Literal["AND", "OR"]
    terms: tuple["Filter", ...]


Filter: TypeAlias = Test | Group | None


def group(operator: Literal["AND", "OR"], terms: Iterable[Filter]) -> Filter:
    flat: list[Filter] = []
    for term in terms:
        flat += term.terms if isinstance(term, Group) and term.operator == operator else [term]
    return Group(operator, tuple(flat)) if flat else None


def negate(tree: Filter) -> Filter:
    if isinstance(tree, Group):
        return Group("OR" if tree.operator == "AND" else "AND", tuple(map(negate, tree.terms)))
    return tree and replace(tree, operator=_OPPOSITES[tree.operator])


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Composer:
    """Writes conditions over the columns as an engine sees them, which is `shown`.

    `native` gives the schema before tokens became text. It is asked only when a token is compared.
    """

    def __init__(self, shown: pa.Schema, native: Callable[[], pa.Schema]) -> None:
        self._shown = shown
        self._native = native

    def is_exact(self, tree: Filter) -> bool:
        return tree is not None and self.narrow(tree) == tree

    def narrow(self, tree: Filter, depth: int = 0) -> Filter:
        """The part of the filter that can be pushed. It keeps every row that the whole would keep."""
        if isinstance(tree, Test):
            return tree if self._test(tree, []) else None
        if tree is None or depth > _DEEPEST or len(tree.terms) > _MOST_TERMS:
            return None
        terms = tuple(filter(None, (self.narrow(term, depth + 1) for term in tree.terms)))
        if not terms or (tree.operator == "OR" and len(terms) < len(tree.terms)):
            return None
        return Group(tree.operator, terms)

    def sql(self, narrowed: Filter, params: list[object]) -> str:
        """Adds the condition's values to `params`."""
        if isinstance(narrowed, Group):
            return "(" + f" {narrowed.operator} ".join(self.sql(term, params) for term in narrowed.terms) + ")"
        if not (sql := narrowed and self._test(narrowed, params)):
            raise ValueError("the filter cannot be pushed")
        return sql

    def _test(self, test: Test, params: list[object]) -> str | None:
        index = self._shown.get_field_index(test.column)
        if index < 0 or pa.types.is_nested(self._shown.field(index).type):
            return None
        shown, column = self._shown.field(index), quote(test.column)
        if test.values is None:
            return f"{column} {test.operator}"
        kind, value = plain(shown.type), column
        if shown_as(shown) in ("token", "mask") and _family(plain(self._native().field(index).type)) != _family(kind):
            # The engine compares a spelling of the number or date, which SQL cannot name.
            return None
        if shown_as(shown) == "token":
            value = f"token({column})"
        spellings = _spell(test.values, kind)
        if not spellings:
            return None
        literals = ", ".join(_literal(f"${len(params) + 1 + place}", kind) for place in range(len(spellings)))
        params += spellings
        if test.operator == "IN":
            return f"{value} IN ({literals})"
        if test.operator == "NOT IN":
            # DataFusion folds `x NOT IN (1) OR x NOT IN (2)` to true, even for NULL.
            return f"({column} IS NOT NULL AND {value} NOT IN ({literals}))"
        comparison = f"{value} {test.operator} {literals}"
        # The engines sort every NaN above all numbers. DataFusion sorts one with its sign bit set below them.
        if pa.types.is_floating(kind) and test.operator in (">", ">="):
            return f"({comparison} OR isnan({value}))"
        if pa.types.is_floating(kind) and test.operator in ("<", "<="):
            return f"({comparison} AND NOT isnan({value}))"
        return comparison


def _family(kind: pa.DataType) -> str | None:
    """Types of one family compare alike in every engine. Text is compared by its UTF-8 bytes."""
    if pa.types.is_timestamp(kind):
        return "instant" if kind.tz else "timestamp"
    families = {
        "text": pa.types.is_string(kind) or pa.types.is_large_string(kind),
        "integer": pa.types.is_integer(kind),
        "float": pa.types.is_float32(kind) or pa.types.is_float64(kind),
        "decimal": pa.types.is_decimal128(kind) and kind.scale >= 0,
        "boolean": pa.types.is_boolean(kind),
        "date": pa.types.is_date32(kind),
    }
    return next((family for family, matches in families.items() if matches), None)


def _spell(values: pa.Array, kind: pa.DataType) -> list[str] | None:
    """Each value as text, since JSON may round a number. None unless all are exactly values of the column's type."""
    family = _family(kind)
    if not family or _family(plain(values.type)) != family or values.null_count or len(values) > _MOST_VALUES:
        return None
    try:
        converted = values.cast(kind)
        if not converted.cast(values.type).equals(values):
            return None
    except pa.ArrowException:
        return None
    if family == "float":
        numbers = converted.to_pylist()
        # A list may be searched by its bits, in which 0 is not -0.
        is_safe = all(map(math.isfinite, numbers)) and (len(numbers) == 1 or all(numbers))
        return list(map(repr, numbers)) if is_safe else None
    if family == "decimal":
        return [f"{number:f}" for number in converted.to_pylist()]
    if family in ("date", "timestamp", "instant"):
        converted = converted.view(pa.int32() if family == "date" else pa.int64())
    return list(converted.cast(pa.string()).to_pylist())


def _literal(placeholder: str, kind: pa.DataType) -> str:
    """The parameter in the column's own type, so that no coercion happens and statistics can rule out splits."""
    match _family(kind):
        case "text":
            return placeholder
        case "decimal":
            return f"CAST({placeholder} AS DECIMAL({kind.precision}, {kind.scale}))"
        case "float":
            return f"CAST({placeholder} AS {'DOUBLE' if kind.bit_width == 64 else 'REAL'})"
        case "integer":
            return (
                f"arrow_cast({placeholder}, '{'Int' if pa.types.is_signed_integer(kind) else 'UInt'}{kind.bit_width}')"
            )
        case "boolean":
            return f"CAST({placeholder} AS BOOLEAN)"
        case "date":
            return f"CAST(CAST({placeholder} AS INT) AS DATE)"
        case _:
            zone = 'Some("+00:00")' if kind.tz else "None"
            return f"arrow_cast(CAST({placeholder} AS BIGINT), 'Timestamp({_UNITS[kind.unit]}, {zone})')"
