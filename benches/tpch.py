"""Times TPC-H through a running gateway, as ratios to plain DataFusion on the generator's Parquet files.

Run it through `benches/run`. Ours is Arrow over HTTP with audit on and encrypted files, as a user who may reveal
everything. The peers run inside this process. All take turns, and each time is the best of its runs, after one that
warms the caches. An answer that is not DataFusion's ends the run.

  protected  The names, addresses and phones of customers and suppliers are tokenized
  layout     Nothing is tokenized, so this is our stored layout and its encryption alone
  keyed      As protected, with the customer key tokenized in `customer` and `orders`
  filtered   As protected, with a row filter on every table's key that passes every row
"""

import argparse
import contextlib
import statistics
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import duckdb
import harness
import tpch_chart
import tpch_workload as workload
from harness import Work, at_most, heading, row
from tpch_workload import VARIANTS, Variant

BASELINE, DUCKDB, PROTECTED = "DataFusion", "DuckDB", VARIANTS["protected"]
MEAN_TARGETS = {"protected": 1.05, "keyed": 1.25, "filtered": 1.25}
HEADLINE_QUERIES, HEADLINE_TARGET, WORST_TARGET = [1, 3, 6, 13], 1.05, 1.3


@dataclass(frozen=True)
class Results:
    seconds: dict[int, dict[str, float]]
    peak_mebibytes: float

    def ratios(self, engine: str) -> dict[int, float]:
        return {number: times[engine] / times[BASELINE] for number, times in self.seconds.items()}

    def mean_seconds(self, engine: str) -> float:
        return statistics.geometric_mean(times[engine] for times in self.seconds.values())

    def mean_ratio(self, engine: str) -> float:
        return self.mean_seconds(engine) / self.mean_seconds(BASELINE)


def engines(variants: list[Variant]) -> list[str]:
    return [*(variant.title for variant in variants), DUCKDB]


def measure(arguments: argparse.Namespace, scale: float, data: Path | None, variants: list[Variant]) -> Results:
    with harness.scratch(arguments.binary) as cloakroom, contextlib.ExitStack() as stack:
        data = data or Path("data").resolve()
        workload.generate(data, scale)
        workload.load(cloakroom, data, variants)
        gateway = stack.enter_context(cloakroom.serve(f"--memory={arguments.memory}"))
        clients = [stack.enter_context(gateway.client(cloakroom.api_key(variant.user))) for variant in variants]
        fusion, duck = workload.plain_datafusion(data), stack.enter_context(duckdb.connect())
        for table in workload.KEYS:
            duck.read_parquet(str(data / f"{table}.parquet")).create_view(table)

        def time_query(sql: str) -> dict[str, float]:
            works: dict[str, Work] = {BASELINE: lambda: fusion.sql(sql).collect()}
            expected = fusion.sql(sql).to_arrow_table()
            for variant, client in zip(variants, clients, strict=True):
                works[variant.title] = ask = partial(harness.query, client, variant.adapt(sql))
                if not workload.same_answer(sql, ask(), expected):
                    sys.exit(f"{variant.name}: the answer is not DataFusion's:\n{sql}")
            works[DUCKDB] = lambda: duck.sql(sql).to_arrow_table()
            works[DUCKDB]()
            return harness.in_turns(works, arguments.runs)

        print(f"TPC-H at scale {scale:g}. Each ratio is a time over DataFusion's, so less is better.\n")
        heading("Query", f"{BASELINE}, seconds:", *(f"{engine}:" for engine in engines(variants)))
        seconds = {}
        for number in arguments.queries:
            seconds[number] = times = time_query(workload.query(number, scale))
            ratios = (f"{times[engine] / times[BASELINE]:.2f}" for engine in engines(variants))
            row(f"Q{number}", f"{times[BASELINE]:.3f}", *ratios)
        results = Results(seconds, gateway.mebibytes())
    means = (f"{results.mean_ratio(engine):.2f}" for engine in engines(variants))
    row("Geometric mean", f"{results.mean_seconds(BASELINE):.3f}", *means)
    print(f"\nUnder `serve --memory {arguments.memory}`, the gateway peaked at {results.peak_mebibytes:,.0f} MiB.\n")
    return results


def report_targets(results: Results, variants: list[Variant]) -> None:
    def report(figure: str, ratio: float, target: float | None) -> None:
        row(figure, f"{ratio:.2f}", at_most(target, ratio))

    heading("Figure", "Ratio:", "Target")
    for variant in variants:
        report(f"{variant.title}, geometric mean", results.mean_ratio(variant.title), MEAN_TARGETS.get(variant.name))
    if PROTECTED in variants:
        ratios = results.ratios(PROTECTED.title)
        for number in filter(ratios.__contains__, HEADLINE_QUERIES):
            report(f"{PROTECTED.title}, Q{number}", ratios[number], HEADLINE_TARGET)
        worst = max(ratios, key=ratios.__getitem__)
        report(f"{PROTECTED.title}, the worst query (Q{worst})", ratios[worst], WORST_TARGET)
        if (layout := VARIANTS["layout"]) in variants:
            cost = results.mean_seconds(PROTECTED.title) / results.mean_seconds(layout.title)
            report("Protected over no tokens: the cost of tokens", cost, None)


def report_growth(small: Results, large: Results, variant: Variant) -> None:
    heading("Engine", "Geometric mean at ten times the scale, over that before:")
    for engine in [variant.title, BASELINE, DUCKDB]:
        row(engine, f"{large.mean_seconds(engine) / small.mean_seconds(engine):.1f}")


def query_numbers(text: str) -> list[int]:
    numbers = [int(number) for number in text.split(",")]
    if not set(numbers) <= set(workload.NUMBERS):
        raise argparse.ArgumentTypeError("the queries are 1 to 22")
    return numbers


def named_variants(text: str) -> list[Variant]:
    if not set(names := text.split(",")) <= VARIANTS.keys():
        raise argparse.ArgumentTypeError(f"the variants are {', '.join(VARIANTS)}")
    return [VARIANTS[name] for name in dict.fromkeys(names)]


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--data", type=harness.absolute, metavar="DIR", help="keep and reuse the generated files here")
    parser.add_argument("--queries", type=query_numbers, default=workload.NUMBERS, help="such as 1,3,6")
    parser.add_argument("--variants", type=named_variants, default=",".join(VARIANTS), help="such as protected,keyed")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--memory", default="4GiB", help="the gateway's limit")
    parser.add_argument("--ten-times", action="store_true", help="then run the first variant at ten times the scale")
    parser.add_argument("--ten-times-data", type=harness.absolute, metavar="DIR", help="as --data, for that run")
    parser.add_argument("--chart", type=harness.absolute, metavar="FILE", help="draw the ratios in this SVG file")
    arguments = parser.parse_args()
    workload.standard_queries()  # While pip still has the developer's proxy.

    results = measure(arguments, arguments.scale, arguments.data, arguments.variants)
    report_targets(results, arguments.variants)
    if arguments.chart:
        ratios = {engine: results.ratios(engine) for engine in engines(arguments.variants)}
        tpch_chart.draw(arguments.chart, arguments.scale, ratios)
    if arguments.ten_times:
        print()
        large = measure(arguments, arguments.scale * 10, arguments.ten_times_data, arguments.variants[:1])
        report_growth(results, large, arguments.variants[0])


if __name__ == "__main__":
    main()
