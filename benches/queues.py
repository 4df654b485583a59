"""Times a short query while another queue is flooded, and counts the work that two busy queues get.

Run it through `benches/run`. The clients are on the same machine, so they take a little of the processor.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import harness
import httpx
from harness import at_most, heading, row

SETUP = """
    CREATE QUEUE production WITH (weight = 3); CREATE QUEUE analytics WITH (weight = 1);
    CREATE USER app; GRANT SUBMIT ON QUEUE production TO app; GRANT SUBMIT ON QUEUE analytics TO app;
    CREATE TABLE orders AS SELECT value AS id, value % 97 AS amount FROM range(100000); GRANT SELECT ON orders TO app
"""
SHORT = "SELECT count(*), sum(amount) FROM orders WHERE id BETWEEN 5000 AND 5999"


def percentile(times: list[float], rank: int) -> float:
    return sorted(times)[math.ceil(len(times) * rank / 100) - 1]


def heavy(rows: int) -> str:
    return f"SELECT value % 1000, sum(value % 7) FROM range({rows}) GROUP BY 1 ORDER BY 2 DESC LIMIT 1"


@dataclass(frozen=True)
class App:
    gateway: harness.Gateway
    key: str
    clients: int

    def connect(self, queue: str) -> httpx.Client:
        client = self.gateway.client(self.key)
        client.headers["Cloakroom-Queue"] = queue
        return client

    @contextlib.contextmanager
    def flood(self, queue: str, rows: int) -> Iterator[list[float]]:
        """Keeps every client's query in the queue. The list grows by the time at which each one ends."""
        ends, finished = list[float](), threading.Event()

        def repeat(client: httpx.Client) -> None:
            while not finished.is_set():
                client.post("/v1/sql", json={"sql": heavy(rows)}).raise_for_status()
                ends.append(time.monotonic())

        with contextlib.ExitStack() as opened, ThreadPoolExecutor(self.clients) as pool:
            loops = pool.map(repeat, [opened.enter_context(self.connect(queue)) for _ in range(self.clients)])
            try:
                yield ends
            finally:
                finished.set()
            list(loops)

    def short_queries(self, queue: str, seconds: float) -> list[float]:
        """With pauses, as an application has them: a queue that never rests is owed nothing."""
        times, end = list[float](), time.monotonic() + seconds
        with self.connect(queue) as client:
            harness.query(client, SHORT)
            while not times or time.monotonic() < end:
                times.append(harness.seconds(lambda: harness.query(client, SHORT)))
                time.sleep(0.01)
        return times


def isolation(app: App, rows: int, seconds: float) -> None:
    times = {"Idle": app.short_queries("production", seconds / 2)}
    with app.flood("analytics", rows * 4):
        time.sleep(seconds / 10)
        times[flooded := "In `production`, with `analytics` flooded"] = app.short_queries("production", seconds)
        times["In the flooded queue itself"] = app.short_queries("analytics", seconds / 4)
    heading("A short query", "Queries:", "Median ms:", "95th percentile ms:", "Times idle:", "Target")
    for case, each in times.items():
        ratio = percentile(each, 95) / percentile(times["Idle"], 95)
        figures = (f"{percentile(each, rank) * 1000:.1f}" for rank in [50, 95])
        row(case, len(each), *figures, f"{ratio:.2f}", at_most(3 if case == flooded else None, ratio))
    print()


def shares(app: App, rows: int, seconds: float) -> None:
    heading("Weights of 3 to 1", "Rows a second:", "And of the lighter:", "Ratio:", "% off:", "Target")
    for case, sizes in [("Queries of one size", [rows, rows]), ("The lighter's twice as large", [rows, rows * 2])]:
        with app.flood("production", sizes[0]) as first, app.flood("analytics", sizes[1]) as second:
            # Work that was begun before the count must weigh as much as what is unfinished after it.
            deadline = time.monotonic() + seconds
            while len(second) < app.clients / 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            start = time.monotonic()
            time.sleep(seconds)
        rates = [
            sum(start < end <= start + seconds for end in ends) * size / seconds
            for ends, size in zip([first, second], sizes, strict=True)
        ]
        ratio = rates[0] / rates[1] if rates[1] else float("inf")
        off = abs(ratio / 3 - 1) * 100
        row(case, *(f"{rate:,.0f}" for rate in rates), f"{ratio:.2f}", f"{off:.0f}", at_most(15, off))


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_jobs(parser, ["isolation", "shares"])
    parser.add_argument("--seconds", type=float, default=12, help="of each measurement")
    parser.add_argument("--clients", type=int, default=32, help="of each flood; a gateway has 8 slots a processor")
    parser.add_argument("--rows", type=int, default=3_000_000, help="of a flood's smallest query")
    arguments = parser.parse_intermixed_args()
    with harness.scratch(arguments.binary) as cloakroom:
        cloakroom("sql", SETUP)
        key = cloakroom.api_key("app")
        with cloakroom.serve() as gateway:
            for job in [isolation, shares]:
                if job.__name__ in arguments.jobs:
                    job(App(gateway, key, arguments.clients), arguments.rows, arguments.seconds)


if __name__ == "__main__":
    main()
