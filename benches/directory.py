"""Times changes from their source to an open connection, and checks and changes in a large graph of users.

Run it through `benches/run`. It starts the servers that the tests use, and names the parts that it skips without them.
"""

import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import httpx
import psycopg
from harness import Cloakroom, Gateway, at_least, at_most, heading, row
from queues import percentile

BENCHES = Path(__file__).resolve().parent
sys.path.insert(0, str(BENCHES.parent / "tests" / "python"))
import directories  # noqa: E402
import servers  # noqa: E402

PASSWORD = "correct horse"
SQL_POLL = 0.25
DEPTH = 20
Source = tuple[dict[str, object], Callable[[bool], object]]
"""Its settings, and what makes Ana an analyst there or ends that."""


@contextlib.contextmanager
def database(server: contextlib.AbstractContextManager[str]) -> Iterator[Any]:
    with server as url, contextlib.closing(directories.Database(url)) as hr:
        yield hr


@contextlib.contextmanager
def postgres() -> Iterator[str]:
    """The tests' fixture, with what `initdb` prints kept out of the tables."""
    with contextlib.ExitStack() as stack:
        with open(os.dup(1)) as kept, open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            try:
                url = stack.enter_context(contextlib.contextmanager(servers.postgres_server.__wrapped__)())
            finally:
                os.dup2(kept.fileno(), 1)
        yield url


@contextlib.contextmanager
def sql_source(server: contextlib.AbstractContextManager[str]) -> Iterator[Source]:
    with database(server) as hr:
        yield hr.settings, lambda valid: hr.update("party_role", f"valid = {valid}", "party_id = 1")


@contextlib.contextmanager
def kafka_source() -> Iterator[Source]:
    with directories.Broker() as kafka:
        yield kafka.settings, lambda valid: kafka.put("party_role", party_id=1, role_id=1, valid=valid)


@contextlib.contextmanager
def ldap_source(poll: float) -> Iterator[Source]:
    with directories.Directory() as ldap:
        yield (
            ldap.settings | {"poll": f"{poll * 1000:.0f}ms"},
            lambda valid: ldap.change(directories.ANALYST, "add" if valid else "delete", member=directories.ANA),
        )


def has(part: str, *programs: str) -> bool:
    if missing := [name for name in programs if not shutil.which(name) and not shutil.which(name, path="/usr/sbin")]:
        print(f"Skipped {part}: install {' and '.join(missing)}.", file=sys.stderr)
    return not missing


def add_source(cloakroom: Cloakroom, name: str, settings: Mapping[str, object]) -> None:
    Path("source.toml").write_text(directories.toml(settings))
    cloakroom("sync", "add", name, "source.toml")
    cloakroom("sync", "run", name)


def wait_for(look: Callable[[], bool], expected: bool, pause: float) -> float:
    start = time.perf_counter()
    while look() != expected:
        if time.perf_counter() - start > 120:
            sys.exit("a change was never enforced")
        time.sleep(pause)
    return time.perf_counter() - start


def delays(gateway: Gateway, user: str, change: Callable[[bool], object], poll: float, seconds: float) -> list[float]:
    """From the source's acknowledgement of each change. A pause puts the change at any moment between two polls."""

    def may_select() -> bool:
        try:
            return bool(connection.execute("SELECT count(*) FROM reports").fetchall())
        except psycopg.errors.InsufficientPrivilege:
            return False

    chance, end, found = random.Random(user), time.monotonic() + seconds, list[float]()
    target = f"host=127.0.0.1 port={gateway.ports['postgres']} user={user} gssencmode=disable"
    with psycopg.connect(target, password=PASSWORD, autocommit=True, prepare_threshold=None) as connection:
        assert may_select()
        while time.monotonic() < end:
            time.sleep(chance.uniform(0, poll))
            change(valid := len(found) % 2 == 1)
            found.append(wait_for(may_select, valid, 0.005))
    return found


def enforcement(binary: Path, seconds: float, ldap_poll: float) -> None:
    """One gateway follows all the sources at once."""
    kinds = [
        ("PostgreSQL", ["initdb", "postgres"], sql_source(postgres()), SQL_POLL, 1.0),
        ("MariaDB", ["mariadbd", "mariadb-install-db"], sql_source(directories.mariadb()), SQL_POLL, 1.0),
        ("Kafka", [], kafka_source(), SQL_POLL, 1.0),
        ("OpenLDAP", ["slapd", "ldapmodify"], ldap_source(ldap_poll), ldap_poll, ldap_poll),
    ]
    with harness.scratch(binary) as cloakroom, contextlib.ExitStack() as stack:
        cloakroom("sql", "CREATE TABLE reports (id INT)")
        sources = {}
        for title, programs, source, poll, target in kinds:
            if has(title, *programs):
                (settings, change), name = stack.enter_context(source), title.lower()
                add_source(cloakroom, name, settings | {"prefix": f"{name}_"})
                cloakroom("sql", f"GRANT SELECT ON reports TO {name}_analyst")
                if settings["kind"] != "ldap":
                    cloakroom("sql", f"ALTER USER {name}_ana PASSWORD '{PASSWORD}'")
                sources[title, round(target * 1000)] = (f"{name}_ana", change, poll)
        gateway, pool = stack.enter_context(cloakroom.serve()), stack.enter_context(ThreadPoolExecutor(len(kinds)))
        runs = {key: pool.submit(delays, gateway, *source, seconds) for key, source in sources.items()}
        heading("From a change at", "Changes:", "Median ms:", "99th percentile ms:", "Target")
        for (title, limit), run in runs.items():
            median, worst = (percentile(run.result(), rank) * 1000 for rank in [50, 99])
            row(title, len(run.result()), f"{median:.0f}", f"{worst:.0f}", at_most(limit, worst))
    print()


class Graph:
    """Groups in 20 levels, each within one of the level above. A user is in three, one of them at the lowest level.

    A quarter of the highest groups may use the resource. User 0 is in none, and is the one who is changed.
    """

    def __init__(self, users: int, groups: int) -> None:
        chance, self.width = random.Random(1), max(4, groups // DEPTH)
        self.groups = range(self.width * DEPTH)
        self.lowest = self.groups[-self.width :]
        self.roles = {
            user: {chance.choice(self.lowest), *chance.sample(self.groups, 2)} if user else set()
            for user in range(users)
        }

    def __str__(self) -> str:
        return f"{len(self.roles):,} users, {len(self.groups):,} groups"

    def allows(self, user: int) -> bool:
        return any(group % self.width % 4 == 0 for group in self.roles[user])

    def load(self, cloakroom: Cloakroom, hr: Any) -> None:
        tables: dict[str, list[tuple[object, ...]]] = {
            "party (id, name": [(user, f"u{user}") for user in self.roles],
            "role (id, name": [(group, f"g{group}") for group in self.groups],
            "party_role (party_id, role_id": [(user, group) for user, held in self.roles.items() for group in held],
            "party_role (member_role_id, role_id": [(group, group - self.width) for group in self.groups[self.width :]],
        }
        hr("TRUNCATE party, role, party_role; CREATE INDEX ON party_role (party_id)")
        for target, rows in tables.items():
            with hr.connection.cursor().copy(f"COPY {target}, updated_at) FROM STDIN") as copy:
                for cells in rows:
                    copy.write_row([*cells, "2020-01-01"])
        hr("ANALYZE")
        self.load_seconds = harness.seconds(lambda: add_source(cloakroom, "hr", hr.settings))
        cloakroom("sql", "CREATE RESOURCE vpn; CREATE USER app; GRANT ADMIN TO app")
        cloakroom("sql", f"GRANT USE ON RESOURCE vpn TO {', '.join(f'g{n}' for n in range(0, self.width, 4))}")


def is_allowed(client: httpx.Client, user: int) -> bool:
    answer = client.post("/v1/check", json={"user": f"u{user}", "resource": "vpn"})
    return bool(answer.raise_for_status().json()["allowed"])


# Adds to post.lua. Both calls are built ahead in the same way, so that wrk spends the same on each.
EACH_IN_TURN = """
local requests, at = {}, 0
function init(arguments)
    for body in io.lines(arguments[1]) do
        requests[#requests + 1] = body == "" and wrk.format("GET") or wrk.format("POST", nil, nil, body)
    end
end
function request()
    at = at % #requests + 1
    return requests[at]
end
"""


def per_second(url: str, key: str, bodies: list[str], seconds: int) -> float:
    Path("bodies").write_text("".join(f"{body}\n" for body in bodies))
    Path("turns.lua").write_text((BENCHES / "post.lua").read_text() + EACH_IN_TURN)
    load = ["--threads=1", "--connections=64", f"--duration={seconds}s", "--timeout=60s", "--script=turns.lua"]
    headers = [f"--header=Authorization: Bearer {key}", "--header=Content-Type: application/json"]
    printed = subprocess.check_output(["wrk", *load, *headers, url, "bodies"])
    totals = json.loads(printed.splitlines()[-1])
    if totals["failures"] or not totals["calls"]:
        sys.exit(printed.decode())
    return float(totals["calls"] / totals["seconds"])


def checks(cloakroom: Cloakroom, key: str, graph: Graph, seconds: int) -> None:
    users = random.Random(2).sample(list(graph.roles), len(graph.roles))
    bodies = [json.dumps({"user": f"u{user}", "resource": "vpn"}) for user in users]
    calls = {"/healthz": [""] * len(bodies), "/v1/check": bodies}
    with cloakroom.serve() as gateway, gateway.client(key) as client:
        assert [is_allowed(client, user) for user in users[:200]] == list(map(graph.allows, users[:200]))
        turns = [[per_second(gateway.url + path, key, calls[path], seconds) for path in calls] for _ in range(3)]
        health, check = map(statistics.median, zip(*turns, strict=True))
        heading("Graph", "`/v1/check` a second:", "`/healthz` a second:", "Ratio:", "Target", "The gateway's MiB:")
        rates = [f"{check:,.0f}", f"{health:,.0f}", f"{check / health:.2f}", at_least(0.5, check / health)]
        row(graph, *rates, f"{gateway.mebibytes():.0f}")
    print()


def changes(cloakroom: Cloakroom, key: str, graph: Graph, hr: Any, count: int) -> dict[str, float]:
    """The median seconds of each way that a membership of user 0 comes and goes."""
    statement, elsewhere, synced, group = [], [], [], graph.lowest[0]
    cloakroom("sql", f"CREATE ROLE visitor; GRANT g{group} TO visitor")
    with cloakroom.serve() as one, cloakroom.serve() as two, one.client(key) as first, two.client(key) as second:
        for valid in [True, False] * count:
            sql = "GRANT visitor TO u0" if valid else "REVOKE visitor FROM u0"
            start = time.perf_counter()
            first.post("/v1/sql", json={"sql": sql}).raise_for_status()
            assert is_allowed(first, 0) == valid
            statement.append(time.perf_counter() - start)
            elsewhere.append(wait_for(lambda: is_allowed(second, 0), valid, 0))

    # With the usual poll, waiting for it would hide the work.
    hr.insert("party_role", party_id=0, role_id=group, valid=False)
    add_source(cloakroom, "hr", hr.settings | {"poll": "10ms"})
    with cloakroom.serve() as one, one.client(key) as first:
        for valid in [True, False] * count:
            time.sleep(random.uniform(0, 0.01))
            hr.update("party_role", f"valid = {valid}", "party_id = 0")
            synced.append(wait_for(lambda: is_allowed(first, 0), valid, 0.001))
    return {
        "A `GRANT` or `REVOKE`, and a check at the same gateway": statistics.median(statement),
        "The first check at a second gateway": statistics.median(elsewhere),
        "From a change at PostgreSQL, polled every 10 ms": statistics.median(synced),
    }


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_jobs(parser, ["enforcement", "checks", "changes"])
    parser.add_argument("--enforcement-seconds", type=float, default=27, help="about four changes a second for SQL")
    parser.add_argument("--ldap-poll", type=float, default=1, help="in seconds")
    parser.add_argument("--users", type=int, default=100_000, help="the small graph has a hundredth of these")
    parser.add_argument("--groups", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=2, help="of each of the three turns of each rate")
    parser.add_argument("--changes", type=int, default=50, help="how often a membership comes and goes")
    arguments = parser.parse_intermixed_args()

    if "enforcement" in arguments.jobs:
        enforcement(arguments.binary, arguments.enforcement_seconds, arguments.ldap_poll)
    with_checks = "checks" in arguments.jobs and has("checks", "wrk")
    with_changes = "changes" in arguments.jobs
    if not (with_checks or with_changes) or not has("checks and changes", "initdb", "postgres"):
        return
    large = Graph(arguments.users, arguments.groups)
    graphs = [Graph(max(2, arguments.users // 100), arguments.groups // 100), large] if with_changes else [large]
    times = []
    for graph in graphs:
        with harness.scratch(arguments.binary) as cloakroom, database(postgres()) as hr:
            graph.load(cloakroom, hr)
            key = cloakroom.api_key("app")
            if with_checks and graph is large:
                checks(cloakroom, key, graph, arguments.seconds)
            if with_changes:
                times.append(changes(cloakroom, key, graph, hr, arguments.changes))
    if with_changes:
        heading("One change", *(f"ms with {graph}:" for graph in graphs), "Ratio:")
        for way in times[0]:
            row(way, *(f"{each[way] * 1000:.2f}" for each in times), f"{times[1][way] / times[0][way]:.2f}")
        print()
    print(f"The first sync of {large} took {large.load_seconds:.1f} seconds.")


if __name__ == "__main__":
    main()
