"""Spark with two executors, over two gateways that share PostgreSQL and S3.

It is one test of several steps, so that one cluster serves them all, however tests are spread over processes.
"""

import base64
import inspect
import os
import sys
from pathlib import Path
from random import Random

import pyarrow as pa
import pytest
from conftest import need_program
from lake import PASSWORD, ROWS, RULES, fill, login, people, protect, random_filter
from pyspark import cloudpickle
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as sf
from pyspark.sql.types import StructType
from servers import Bucket, share_catalog

import cloakroom

pytest_plugins = ["lake", "servers"]
pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")

WRITE_RULES = ", ".join(f"{name}={name}" for name in RULES)


@pytest.fixture
def spark(tmp_path, monkeypatch):
    need_program("java")
    variables = {
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": Path(cloakroom.__file__).parents[1],
        "SPARK_HOME": Path(sys.modules["pyspark"].__file__).parent,
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_WORKER_DIR": tmp_path / "work",
        # Not the machine's zone, nor the session's.
        "TZ": "America/St_Johns",
    }
    for name, setting in variables.items():
        monkeypatch.setenv(name, str(setting))
    quick_start = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    settings = {
        "spark.driver.extraJavaOptions": quick_start,
        "spark.executor.extraJavaOptions": quick_start,
        "spark.local.dir": tmp_path / "local",
        "spark.scheduler.minRegisteredResourcesRatio": 1,
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "300s",
        "spark.sql.session.timeZone": "Asia/Kolkata",
        "spark.sql.shuffle.partitions": 2,
        "spark.sql.warehouse.dir": tmp_path / "warehouse",
        "spark.task.maxFailures": 2,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings).getOrCreate() as session:
        yield session


def test_spark_on_two_gateways(cr, serve, relay, postgres_server, s3_server, spark):
    share_catalog(cr, postgres_server, f"{Bucket(s3_server, cr).url}/tables")
    fill(cr)
    survivor = relay(serve())
    reads_survive_a_kill(spark, relay(serve()), survivor)
    writes_survive_a_kill_and_retries(spark, cr, relay(serve()), survivor)
    a_failed_job_writes_nothing(spark, cr, survivor)
    options_and_marks(spark, survivor)
    pushed_filters_change_no_result(spark, cr, survivor)
    functions_run_beside_the_executor(spark, relay(serve()), survivor)
    a_query_keeps_its_snapshot(spark, cr, survivor)


def rows_of(frame):
    return frame.toArrow().sort_by("id").to_pylist()


def reads_survive_a_kill(spark, doomed, survivor):
    conn = login([doomed, survivor], "nora")
    expected = conn.table("people").to_arrow()
    conn.register_format(spark)
    frame = spark.read.format("cloakroom").load("people")
    assert frame.rdd.getNumPartitions() == 8
    doomed.cut("/v1/read", "answer", 400_000, kill=True)
    # Beside the doomed gateway, so that the large tickets start there.
    conn.register_format(spark, beside=doomed.url)
    assert rows_of(spark.read.format("cloakroom").load("people")) == expected.to_pylist()
    assert doomed.cuts == 1
    executors = spark.sparkContext._jsc.sc().statusStore().executorList(True)
    assert sum(executors.apply(n).completedTasks() > 0 for n in range(executors.size())) == 2


def writes_survive_a_kill_and_retries(spark, cr, doomed, survivor):
    login([doomed, survivor], "lee").register_format(spark)
    frame = spark.createDataFrame(people(0, 8000)).repartition(4)
    doomed.cut("/v1/loads/parts", "request", 50_000, kill=True)
    frame.write.format("cloakroom").option("rules", WRITE_RULES).mode("append").save("copy")
    assert doomed.cuts == 1
    stored = "SELECT * FROM {} WHERE id < 8000 ORDER BY id"
    assert cr.rows(stored.format("copy")) == cr.rows(stored.format("people"))

    # The task's first attempt stores its part twice, hears of neither and fails. Spark then runs it again.
    login(survivor, "lee").register_format(spark)
    survivor.cut("/v1/loads/parts", "answer", times=2)
    frame.where("id < 100").coalesce(1).write.format("cloakroom").mode("overwrite").save("copy")
    assert survivor.cuts == 2
    assert login(survivor, "lee").table("copy").to_arrow().sort_by("id").equals(people(0, 100))


def a_failed_job_writes_nothing(spark, cr, gateway):
    before = gateway.paths.count("/v1/loads/parts")
    frame = spark.createDataFrame(people(0, 300)).repartitionByRange(3, "id")
    failing = frame.withColumn("income", sf.expr("IF(id = 299, raise_error('a lasting fault'), income)"))
    with pytest.raises(Exception, match="a lasting fault"):
        failing.write.format("cloakroom").mode("overwrite").save("copy")
    assert gateway.paths.count("/v1/loads/parts") > before
    assert cr.rows("SELECT count(*), max(id) FROM copy") == [(100, 99)]


def options_and_marks(spark, gateway):
    conn = login(gateway, "ana")
    conn.register_format(spark)
    frame = spark.read.format("cloakroom").options(columns="id, born", where="id < 5").load("people")
    assert frame.dtypes == [("id", "bigint"), ("born", "string")]
    assert frame.schema["born"].metadata == {"cloakroom.element": "born", "cloakroom.shown_as": "token"}
    assert rows_of(frame) == conn.table("people", ["id", "born"], where="id < 5").to_arrow().to_pylist()
    with pytest.raises(PySparkException, match="born holds a token"):
        frame.write.format("cloakroom").mode("append").save("copy")
    with pytest.raises(PySparkException, match="unknown option colums"):
        spark.read.format("cloakroom").option("colums", "id").load("people").count()


def pushed_filters_change_no_result(spark, cr, gateway):
    conn = login(gateway, "ana")
    frame = conn.table("people", ["id", "region"]).to_spark(spark)
    assert frame.columns == ["id", "region"]
    before = gateway.answered
    assert frame.where("id = 3").count() == 1
    assert gateway.answered - before < ROWS
    # Spark would give the partitions of one filter to the other scans of the DataFrame.
    assert frame.where("id = 4").union(frame.where("id = 5")).count() == 2
    assert frame.count() == ROWS

    table, random = conn.table("odd"), Random("spark")
    rows = table.to_arrow()

    def leaf(column, test, constants):
        name = sf.col(f"`{column}`")
        kind = copied.schema[column].dataType
        constants = [
            sf.lit(value.isoformat() if hasattr(value, "isoformat") else str(value)).cast(kind) for value in constants
        ]
        special = {"IN": name.isin, "BETWEEN": name.between, "IS NULL": name.isNull}
        plain = {"=": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
        return (special.get(test) or getattr(name, f"__{plain[test]}__"))(*constants)

    def combine(word, terms):
        return ~terms[0] if word == "NOT" else terms[0] & terms[1] if word == "AND" else terms[0] | terms[1]

    unpushed = table.to_spark(spark)
    copied = spark.createDataFrame(unpushed.toArrow(), unpushed.schema)
    filters = [random_filter(random, rows, leaf, combine, depth=1) for _ in range(8)]
    filters += [
        leaf(column, ">=", [sorted(rows[column].drop_null().to_pylist())[120]]) for column in ["zoned", "milli", "day"]
    ]

    def matches(source):
        tagged = [source().where(tree).select(sf.lit(n), "id") for n, tree in enumerate(filters)]
        for more in tagged[1:]:
            tagged[0] = tagged[0].union(more)
        return sorted(tagged[0].collect())

    assert matches(lambda: table.to_spark(spark)) == matches(lambda: copied)


def functions_run_beside_the_executor(spark, near, far):
    login(far, "cleo").register_udfs(spark, beside=near.url)
    spark.createDataFrame(people(0, 1000)).createOrReplaceTempView("clear")
    both = "id, tokenize('income', income) AS income, detokenize('ssn', tokenize('ssn', ssn)) <=> ssn AS same"
    tokens = login(far, "ana").table("people", ["id", "income"], where="id < 1000").to_arrow()
    assert rows_of(spark.sql(f"SELECT {both} FROM clear")) == tokens.append_column("same", [[True] * 1000]).to_pylist()
    assert "/v1/tokenize" in near.paths
    assert "/v1/tokenize" not in far.paths


def a_query_keeps_its_snapshot(spark, cr, gateway):
    login(gateway, "nora").register_format(spark)
    # It runs each partition only when it gets there.
    rows = spark.read.format("cloakroom").option("columns", "id").load("people").toLocalIterator()
    first, reads = next(rows), gateway.paths.count("/v1/read")
    protect(cr, "people", people(ROWS, ROWS + 30))
    assert [row.id for row in [first, *rows]] == list(range(0, ROWS, 3))
    assert gateway.paths.count("/v1/read") > reads


class Session:
    """Stands in for Spark, and keeps what would be registered."""

    def __init__(self):
        self.sparkContext = self.dataSource = self.udf = self
        self.registered = []

    def register(self, *what):
        self.registered.append(what[-1])


def test_executors_get_no_login(lake):
    """Spark pickles the source's class, the source, its reader or writer, and the partitions."""

    session, conn = Session(), login(lake, "lee")
    conn.write("for_executors", people(0, 10), rules={name: name for name in RULES})
    conn.register_format(session)
    source = session.registered[0]({"path": "for_executors"})
    reader, writer = source.reader(source.schema()), source.writer(source.schema(), overwrite=False)
    sent = cloudpickle.dumps([source, reader, reader.partitions(), writer])
    secrets = [PASSWORD.encode(), base64.b64encode(f"lee:{PASSWORD}".encode()), conn._client.token().encode()]
    assert [secret for secret in secrets if secret in sent] == []
    assert os.stat(Path(source.broker.path).parent).st_mode & 0o077 == 0
    _, reader, partitions, _ = cloudpickle.loads(sent)
    batches = [batch for partition in partitions for batch in reader.read(partition)]
    assert pa.Table.from_batches(batches).to_pylist() == people(0, 10).to_pylist()

    # Functions need a login of their own, which can do nothing else.
    cloakroom._spark.register_udfs(session, conn._client, None)
    function = session.registered[-1].func
    assert [secret for secret in secrets if secret in cloudpickle.dumps(function)] == []
    token = inspect.getclosurevars(function).nonlocals["token"]
    limited = cloakroom.Connection(cloakroom._client.Client.with_bearer(source.route.gateways.starting_at(0), token))
    assert limited.tokenize("ssn", ["1"]) == conn.tokenize("ssn", ["1"])
    with pytest.raises((cloakroom.Unauthenticated, cloakroom.Denied)):
        limited.sql("SELECT 1")


def test_nested_tokens_are_marked_and_missing_types_widen(own_lake, serve):
    ssn = "900-12-3456"
    wider = {"count": pa.array([2**64 - 1], pa.uint64()), "at": pa.array([1000], pa.time32("ms"))}
    rows = pa.table({"contact": [{"ssn": ssn, "tier": 1}], "others": [[ssn]], **wider})
    protect(own_lake, "nested", rows, {"contact.ssn": "ssn", "others": "ssn"})
    own_lake("sql", "GRANT SELECT ON nested TO ana")
    session, conn = Session(), login(serve(), "ana")
    conn.register_format(session)
    source = session.registered[0]({"path": "nested"})
    schema = source.schema()
    marked = [*schema["contact"].dataType, schema["others"]]
    assert [field.metadata.get("cloakroom.shown_as") for field in marked] == ["token", None, "token"]
    reader = source.reader(schema)
    read = [row for partition in reader.partitions() for batch in reader.read(partition) for row in batch.to_pylist()]
    assert read == conn.table("nested").to_arrow().to_pylist()
    for column in ["contact", "others"]:
        with pytest.raises(ValueError, match=f"{column} holds a token"):
            source.writer(StructType([schema[column]]), overwrite=False)
