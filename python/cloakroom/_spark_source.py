"""The data source. Spark runs its planning on the driver and pickles the rest to executors, with no login in it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import datasource as spark
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import ByteType, StructField, StructType

from . import _spark_types, _types
from ._client import Client
from ._errors import Error
from ._filters import Filter, Test, group, negate
from ._gateways import Gateways
from ._http import Address
from ._loads import Load, Mode
from ._scan import Scan, Selection
from ._spark_broker import Contact
from ._tickets import Reader, Ticket

#: The column behind `Table.to_spark`.
GUARD = "__cloakroom_guard"

_READ_OPTIONS = {"path", "table", "columns", "where", "tokens_as_text", "selection"}
_WRITE_OPTIONS = {"path", "table", "rules"}
_COMPARISONS: dict[type, str] = {
    spark.EqualTo: "=",
    spark.LessThan: "<",
    spark.LessThanOrEqual: "<=",
    spark.GreaterThan: ">",
    spark.GreaterThanOrEqual: ">=",
}


@dataclass(frozen=True)
class Route:
    gateways: Gateways
    beside: Address | None

    @cached_property
    def for_task(self) -> Gateways:
        """The gateway beside the executor comes first. Tasks spread over the others, and a retry starts at the next."""
        task = TaskContext.get()
        return self.gateways.starting_at(task.partitionId() + task.attemptNumber() if task else 0, self.beside)


class Source(spark.DataSource):
    format_name: ClassVar[str]
    route: ClassVar[Route]
    broker: ClassVar[Contact]

    @classmethod
    def name(cls) -> str:
        return cls.format_name

    def schema(self) -> StructType:
        schema = _spark_types.schema_for_spark(self.scan().schema)
        return schema.add(StructField(GUARD, ByteType())) if "selection" in self.options else schema

    def reader(self, schema: StructType) -> spark.DataSourceReader:
        self._refuse_unknown_options(_READ_OPTIONS)
        return (_PushingReader if "selection" in self.options else _Reader)(self, schema)

    def writer(self, schema: StructType, overwrite: bool) -> spark.DataSourceWriter:
        self._refuse_unknown_options(_WRITE_OPTIONS)
        rules = _rules(self.options["rules"]) if "rules" in self.options else None
        mode: Mode = "overwrite" if overwrite else "append"
        load = Load.begin(self._client(), self._table(), _spark_types.schema_from_spark(schema), mode, rules)
        return _Writer(self.route, load)

    def scan(self) -> Scan:
        if "selection" in self.options:
            return Scan(self._client(), self.broker.selection(self.options["selection"]))
        columns = _names(self.options["columns"]) if "columns" in self.options else None
        as_text = self.options.get("tokens_as_text", "true").lower()
        if as_text not in ("true", "false"):
            raise ValueError("the option tokens_as_text is true or false")
        return Scan(self._client(), Selection(self._table(), columns, self.options.get("where"), (), as_text == "true"))

    def _client(self) -> Client:
        return Client.with_bearer(self.route.gateways, self.broker.token())

    def _table(self) -> str:
        if table := self.options.get("table") or self.options.get("path"):
            return table
        raise ValueError('name the table, as in load("people") or save("people")')

    def _refuse_unknown_options(self, known: set[str]) -> None:
        if unknown := sorted(self.options.keys() - known):
            raise ValueError(
                f"unknown option {unknown[0]}; there are {', '.join(sorted(known - {'path', 'selection'}))}"
            )


class _Reader(spark.DataSourceReader):
    def __init__(self, source: Source, schema: StructType) -> None:
        self._source = source
        self._schema = schema
        self._columns = [name for name in schema.names if name != GUARD]

    def partitions(self) -> list[spark.InputPartition]:
        scan = self._source.scan()
        _spark_types.check(self._columns, self._schema, scan.schema)
        return [spark.InputPartition(ticket) for ticket in self._plan(scan)]

    def read(self, partition: spark.InputPartition) -> Iterator[pa.RecordBatch]:
        # Spark makes one empty partition when there is none.
        if partition.value is None:
            return
        schema = to_arrow_schema(self._schema, timezone="UTC")
        for batch in Reader(self._source.route.for_task, partition.value):
            if GUARD in schema.names:
                batch = batch.append_column(GUARD, pa.repeat(pa.scalar(1, pa.int8()), batch.num_rows))
            yield _types.cast(batch, schema)

    def _plan(self, scan: Scan) -> list[Ticket]:
        return scan.plan(self._columns)


class _PushingReader(_Reader):
    _filter: Filter = None

    def pushFilters(self, filters: list[spark.Filter]) -> Iterable[spark.Filter]:
        """Returns every filter, so that Spark applies them all again."""
        self._filter = group("AND", map(_translate, filters))
        return filters

    def _plan(self, scan: Scan) -> list[Ticket]:
        broker, key, mine = self._source.broker, self._source.options["selection"], scan.composer.narrow(self._filter)
        # Another thread's query on this DataFrame may be given these tickets too.
        while True:
            widened = broker.widen(key, mine)
            tickets = scan.plan(self._columns, [widened])
            if broker.widen(key, mine) == widened:
                return tickets


@dataclass
class _Parts(spark.WriterCommitMessage):
    parts: list[str] = field(repr=False)


class _Writer(spark.DataSourceArrowWriter):
    """Spark passes on the message of one attempt of each task. The parts of other attempts are never committed."""

    def __init__(self, route: Route, load: Load) -> None:
        self._route = route
        self._load = load

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Parts:
        return _Parts(self._load.send(self._route.for_task, iterator))

    def commit(self, messages: list[spark.WriterCommitMessage | None]) -> None:
        finished = [message for message in messages if isinstance(message, _Parts)]
        if len(finished) < len(messages):
            raise Error("a task did not finish, so nothing was committed")
        self._load.commit(self._route.gateways, [part for message in finished for part in message.parts])


def _translate(pushed: spark.Filter) -> Filter:
    match pushed:
        case spark.Not(child=child):
            return negate(_translate(child))
        case spark.IsNull(attribute=[name]):
            return Test(name, "IS NULL")
        case spark.IsNotNull(attribute=[name]):
            return Test(name, "IS NOT NULL")
        case spark.In(attribute=[name], value=values):
            return _compare(name, "IN", list(values))
        case object(attribute=[name], value=value) if type(pushed) in _COMPARISONS:
            return _compare(name, _COMPARISONS[type(pushed)], [value])
    return None


def _compare(column: str, operator: str, values: list[object]) -> Filter:
    try:
        return Test(column, operator, pa.array(values))
    except (pa.ArrowException, OverflowError):
        return None


def _names(option: str) -> list[str]:
    return list(json.loads(option)) if option.startswith("[") else [name.strip() for name in option.split(",")]


def _rules(option: str) -> Mapping[str, str]:
    if option.startswith("{"):
        return dict(json.loads(option))
    pairs = [rule.rpartition("=") for rule in option.split(",") if rule.strip()]
    if not all(column.strip() and rule.strip() for column, _, rule in pairs):
        raise ValueError("the option rules looks like 'ssn=ssn, city=clear', or is a JSON object")
    return {column.strip(): rule.strip() for column, _, rule in pairs}
