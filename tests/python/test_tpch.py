"""TPC-H at scale 0.01 gives plain DataFusion's answers, under each of the benchmark's ways to protect it."""

import sys

import pyarrow as pa
import pytest
from clients import ARROW, ok
from conftest import ROOT, Cloakroom
from teams import Warehouse

# Last, since a benchmark is also named `gateway`.
sys.path.append(str(ROOT / "benches"))

import tpch_workload as workload  # noqa: E402

SCALE = 0.01


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    workload.generate(folder := tmp_path_factory.mktemp("tpch"), SCALE)
    return folder


@pytest.fixture(scope="module")
def users(tmp_path_factory, data):
    cr = Cloakroom(tmp_path_factory.mktemp("warehouse"))
    with Warehouse(cr) as db:
        workload.load(cr, data, list(workload.VARIANTS.values()))
        yield {variant.name: db.user(name=variant.user) for variant in workload.VARIANTS.values()}


@pytest.mark.parametrize("number", workload.NUMBERS)
def test_every_variant_gives_datafusions_answer(data, users, number):
    sql = workload.query(number, SCALE)
    expected = workload.plain_datafusion(data).sql(sql).to_arrow_table()
    assert len(expected)
    for name, variant in workload.VARIANTS.items():
        got = ok(users[name].client.post("/v1/sql", json={"sql": variant.adapt(sql)}, headers={"Accept": ARROW}))
        assert workload.same_answer(sql, got, expected), name


@pytest.mark.parametrize(
    ("name", "protected"),
    [("layout", 0), ("protected", 6), ("filtered", 6), ("keyed", 8)],
)
def test_each_variant_protects_what_it_says(users, name, protected):
    columns = [users[name](workload.VARIANTS[name].adapt(f"DESCRIBE {table}")) for table in workload.KEYS]
    elements = {"name", "address", "phone", "customer_id"}
    assert sum(bool(elements.intersection(column)) for table in columns for column in table) == protected


def test_the_comparison_allows_only_ties_and_rounding():
    def same(keys, sums):
        expected = pa.table({"key": [1, 2, 2], "sum": [0.1, 0.2, 0.3]})
        return workload.same_answer("SELECT * FROM t ORDER BY key", pa.table({"key": keys, "sum": sums}), expected)

    assert same([1, 2, 2], [0.1, 0.1 + 0.2, 0.2])
    assert not same([2, 2, 1], [0.2, 0.3, 0.1])
    assert not same([1, 2, 2], [0.1, 0.2, 0.3001])
    assert not same([1, 2], [0.1, 0.2])
