"""Connects a Spark session to a gateway. This runs in the user's own process."""

import uuid
import weakref

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import col
from pyspark.sql.pandas.functions import arrow_udf
from pyspark.sql.types import StringType

from ._client import Client
from ._http import Address
from ._scan import Scan
from ._spark_broker import Broker
from ._spark_source import GUARD, Route, Source
from ._udfs import DIRECTIONS, apply
from ._values import Direction

# Spark may plan a DataFrame for as long as its session lives.
_brokers: weakref.WeakKeyDictionary[object, dict[Client, Broker]] = weakref.WeakKeyDictionary()


def register_format(spark: SparkSession, client: Client, beside: str | None) -> None:
    _register(spark, "cloakroom", client, beside)


def data_frame(spark: SparkSession, scan: Scan, beside: str | None) -> DataFrame:
    """A DataFrame with pushed filters.

    Spark keeps the partitions of a source's last filtered scan, and gives them to every scan of the DataFrame that
    has no filter or is in the same query, which would lose rows. So a filter on a column of our own makes every scan
    report to the source, which then plans for all the scans that it has seen.
    """
    spark.conf.set("spark.sql.python.filterPushdown.enabled", "true")
    # Each connection has a format of its own, or this would change who reads through `format("cloakroom")`.
    name = f"cloakroom_{uuid.uuid4().hex}"
    key = _register(spark, name, scan.client, beside).add(scan.selection)
    return spark.read.format(name).option("selection", key).load().where(col(GUARD).isNotNull()).drop(GUARD)


def register_udfs(spark: SparkSession, client: Client, beside: str | None) -> None:
    route, token = _route(client, beside), client.token_for_udfs()

    def register(direction: Direction) -> None:
        def function(elements: pa.Array, values: pa.Array) -> pa.Array:
            return apply(_executor_client(route, token), direction, elements, values).combine_chunks()

        function.__name__ = direction
        # Spark reads the kind of function from its annotations, though its stubs demand an argument for it.
        spark.udf.register(direction, arrow_udf(function, StringType()))  # type: ignore[call-overload]

    for direction in DIRECTIONS:
        register(direction)


def _executor_client(route: Route, token: str) -> Client:
    return Client.with_bearer(route.for_task, token)


def _register(spark: SparkSession, format_name: str, client: Client, beside: str | None) -> Broker:
    brokers = _brokers.setdefault(spark.sparkContext, {})
    if client not in brokers:
        brokers[client] = Broker(client)
    broker = brokers[client]
    # Spark pickles the class to its executors, so it holds only addresses.
    members = {"format_name": format_name, "route": _route(client, beside), "broker": broker.contact}
    spark.dataSource.register(type("Cloakroom", (Source,), members))
    return broker


def _route(client: Client, beside: str | None) -> Route:
    return Route(client.gateways, None if beside is None else Address.parse(beside))
