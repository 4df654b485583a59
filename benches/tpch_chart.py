"""Draws TPC-H's ratios: a row for each query, and a mark for each engine."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart. The peer comes last, in grey.
OURS = [("#0072B2", "o"), ("#56B4E9", "s"), ("#009E73", "^"), ("#E69F00", "v")]
PEER = ("#777777", "x")


def draw(path: Path, scale: float, ratios: dict[str, dict[int, float]]) -> None:
    labels = ["Geometric mean", *(f"Q{number}" for number in next(iter(ratios.values())))]
    figure = Figure(figsize=(8, 1.8 + 0.27 * len(labels)), layout="constrained")
    axes = figure.subplots()
    styles = [*OURS[: len(ratios) - 1], PEER]
    for index, ((engine, by_query), (colour, marker)) in enumerate(zip(ratios.items(), styles, strict=True)):
        mean = statistics.geometric_mean(by_query.values())
        nudge = (index - (len(ratios) - 1) / 2) * 0.13
        places = [place + nudge for place in range(len(labels))]
        axes.scatter([mean, *by_query.values()], places, 24, colour, marker=marker, label=f"{engine} ({mean:.2f})")
    for place in range(0, len(labels), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#F2F2F2" if place else "#DDE8F0", linewidth=0, zorder=0)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=[1, 1.5, 2, 3, 5, 7]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("Time over plain DataFusion's. Left of the line is faster")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(f"TPC-H at scale {scale:g}: Cloakroom through its gateway, and DuckDB on clear files")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tpch"}):
        figure.savefig(path, metadata={"Date": None})
