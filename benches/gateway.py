"""Loads `cloakroom serve` on loopback, with logins, policy and audit on, beside Vault's transit engine.

Run it through `benches/run`. Any failed call or wrong row ends the run. The load comes from the same machine, so it
takes some of the processor from both servers.
"""

import base64
import contextlib
import json
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import adbc_driver_flightsql.dbapi as flightsql
import harness
import httpx
import psycopg
import pyarrow
from harness import ARROW, at_least, heading, row

BENCHES = Path(__file__).resolve().parent
PASSWORD = "correct horse"
VERBS = ["tokenize", "detokenize"]
Row = tuple[Any, ...]
Query = Callable[[list[int]], list[Row]]


def ssns(count: int) -> list[str]:
    digits = (f"{number:09}" for number in random.Random(1).sample(range(10**9), count))
    return [f"{text[:3]}-{text[3:5]}-{text[5:]}" for text in digits]


@dataclass(frozen=True)
class Call:
    url: str
    token: str
    body: bytes
    media_type: str = "application/json"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}", "Content-Type": self.media_type}

    def once(self) -> httpx.Response:
        return httpx.post(self.url, content=self.body, headers=self.headers, timeout=60).raise_for_status()

    def per_second(self, connections: int, seconds: int) -> float:
        Path("body").write_bytes(self.body)
        headers = [f"--header={name}: {value}" for name, value in self.headers.items()]
        load = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", "--timeout=60s"]
        printed = subprocess.check_output(["wrk", *load, *headers, f"--script={BENCHES}/post.lua", self.url, "body"])
        totals = json.loads(printed.splitlines()[-1])
        if totals["failures"] or not totals["calls"]:
            sys.exit(printed.decode())
        return float(totals["calls"] / totals["seconds"])


class Cloakroom:
    def __init__(self, command: harness.Cloakroom, stack: contextlib.ExitStack) -> None:
        command(
            "sql",
            "CREATE USER app; GRANT TOKENIZE, REVEAL ON ELEMENT ssn TO app; ALTER USER app QUOTA TOKENIZE 100000000000",
        )
        self.run, self.key, self.gateway = command, command.api_key("app"), stack.enter_context(command.serve())
        self.url, self.ports = self.gateway.url, self.gateway.ports

    def calls(self, values: list[str]) -> tuple[Call, Call]:
        """A call that tokenizes the values, and one that is checked to bring them back."""

        def call(verb: str, values: list[str]) -> Call:
            return Call(f"{self.url}/v1/{verb}", self.key, json.dumps({"element": "ssn", "values": values}).encode())

        there = call("tokenize", values)
        back = call("detokenize", there.once().json()["values"])
        assert there.body != back.body
        assert back.once().json()["values"] == values
        return there, back


class Vault:
    """A development server, which keeps everything in memory and has no audit device."""

    TOKEN = "benchmark"

    def __init__(self, stack: contextlib.ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        options = [f"-dev-listen-address={address}", f"-dev-root-token-id={self.TOKEN}", "-dev-no-store-token"]
        stack.enter_context(harness.started(["vault", "server", "-dev", *options], "Root Token:"))
        self.url = f"http://{address}/v1"
        self.call("sys/mounts/transit", {"type": "transit"}).once()
        self.call("transit/keys/ssn", {"derived": True, "convergent_encryption": True}).once()

    def call(self, path: str, body: object) -> Call:
        return Call(f"{self.url}/{path}", self.TOKEN, json.dumps(body).encode())

    def calls(self, values: list[str]) -> tuple[Call, Call]:
        def call(verb: str, member: str, texts: list[str]) -> Call:
            items = [{member: text, "context": "c3Nu"} for text in texts]
            return self.call(f"transit/{verb}/ssn", {"batch_input": items} if len(items) > 1 else items[0])

        def results(call: Call, member: str) -> list[str]:
            answer = call.once().json()["data"]
            return [item[member] for item in answer.get("batch_results", [answer])]

        encoded = [base64.b64encode(value.encode()).decode() for value in values]
        there = call("encrypt", "plaintext", encoded)
        back = call("decrypt", "ciphertext", results(there, "ciphertext"))
        assert results(back, "plaintext") == encoded
        return there, back


def report(job: str, ours: float, peer: str, theirs: float, target: float | None) -> None:
    row(job, f"{ours:,.0f}", peer, f"{theirs:,.0f}", f"{ours / theirs:.2f}", at_least(target, ours / theirs))


def batches(cloakroom: Cloakroom, vault: Vault, seconds: int) -> None:
    values = ssns(1000)
    for verb, target, *calls in zip(VERBS, [25, None], cloakroom.calls(values), vault.calls(values), strict=True):
        ours, theirs = (call.per_second(8, seconds) * len(values) for call in calls)
        report(f"`{verb}`, JSON batches of 1,000", ours, "Vault", theirs, target)


def singles(cloakroom: Cloakroom, vault: Vault, seconds: int) -> None:
    for verb, target, *calls in zip(VERBS, [5, 3], cloakroom.calls(ssns(1)), vault.calls(ssns(1)), strict=True):
        ours, theirs = (call.per_second(64, seconds) for call in calls)
        report(f"`{verb}`, single values over 64 connections", ours, "Vault", theirs, target)


def library_nanoseconds() -> list[float]:
    """To protect and to reveal one value, on one core."""
    command = ["cargo", "bench", "--quiet", "--locked", "--bench=tokens", "ssn with dashes"]
    [figures] = re.findall(
        r"ssn with dashes \| (\S+) \| (\S+)", subprocess.check_output(command, cwd=BENCHES, text=True)
    )
    return list(map(float, figures))


def arrow(cloakroom: Cloakroom, nanoseconds: list[float], seconds: int) -> None:
    table, sink = pyarrow.table({"ssn": ssns(65_536)}), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    there = Call(f"{cloakroom.url}/v1/tokenize?element=ssn", cloakroom.key, sink.getvalue().to_pybytes(), ARROW)
    back = replace(there, url=f"{cloakroom.url}/v1/detokenize?element=ssn", body=there.once().content)
    assert pyarrow.ipc.open_stream(back.once().content).read_all()["ssn"].to_pylist() == table["ssn"].to_pylist()
    for verb, call, each in zip(VERBS, [there, back], nanoseconds, strict=True):
        ours = call.per_second(4, seconds) * len(table)
        report(f"`{verb}`, Arrow batches of 65,536", ours, "The library, one core", 1e9 / each, 0.5)


PAGE = "SELECT current_user AS who, id, ssn FROM people WHERE id >= $1 AND id < $2 ORDER BY id"
POLICY = """
    GRANT SELECT ON people TO tokens, clear, masked; GRANT REVEAL ON people TO clear, north, south;
    GRANT REVEAL ON people (ssn) TO masked MASKED WITH last(4);
    GRANT SELECT ON people TO north, south WHERE region = current_user
"""


@contextlib.contextmanager
def over_http(cloakroom: Cloakroom, user: str) -> Iterator[Query]:
    def query(parameters: list[int]) -> list[Row]:
        answer = client.post("/v1/sql", json={"sql": PAGE, "params": parameters}).raise_for_status()
        return [tuple(row.values()) for row in answer.json()["rows"]]

    with httpx.Client(base_url=cloakroom.url, timeout=120) as client:
        token = client.post("/v1/login", auth=(user, PASSWORD)).raise_for_status().json()["token"]
        client.headers["Authorization"] = f"Bearer {token}"
        yield query


@contextlib.contextmanager
def over_postgres(cloakroom: Cloakroom, user: str) -> Iterator[Query]:
    target = f"host=127.0.0.1 port={cloakroom.ports['postgres']} user={user} gssencmode=disable"
    with psycopg.connect(target, password=PASSWORD, autocommit=True, cursor_factory=psycopg.RawCursor) as connection:
        yield lambda parameters: connection.execute(PAGE, parameters).fetchall()


@contextlib.contextmanager
def over_flight(cloakroom: Cloakroom, user: str) -> Iterator[Query]:
    url, login = f"grpc://127.0.0.1:{cloakroom.ports['flight']}", {"username": user, "password": PASSWORD}
    with flightsql.connect(url, db_kwargs=login, autocommit=True) as connection, connection.cursor() as cursor:
        yield lambda parameters: cursor.execute(PAGE, parameters).fetchall()


def views(cloakroom: Cloakroom) -> dict[str, dict[int, str]]:
    """Makes the table and its users, and gives the `ssn` that each of them must see for each id."""
    clear, regions = dict(enumerate(ssns(10_000))), ["north", "south"]
    Path("people.csv").write_text("id,ssn,region\n" + "".join(f"{n},{clear[n]},{regions[n % 2]}\n" for n in clear))
    cloakroom.run("protect", "people.csv", "--table=people", "--no-scan", "--column=ssn=ssn")
    seen = {
        "clear": clear,
        "tokens": dict(enumerate(cloakroom.run("tokenize", "ssn", stdin="\n".join(clear.values())).split())),
        "masked": {number: f"***-**-{ssn[-4:]}" for number, ssn in clear.items()},
    } | {region: {n: clear[n] for n in clear if regions[n % 2] == region} for region in regions}
    cloakroom.run("sql", "".join(f"CREATE USER {user} PASSWORD '{PASSWORD}';" for user in seen) + POLICY)
    return seen


def mixed(cloakroom: Cloakroom, clients: int, seconds: int) -> None:
    seen, connected, finished = views(cloakroom), threading.Barrier(clients + 1), threading.Event()

    def client(number: int) -> int:
        user, chance, queries = list(seen)[number % len(seen)], random.Random(number), 0
        try:
            with [over_http, over_postgres, over_flight][number % 3](cloakroom, user) as query:
                connected.wait()
                while not finished.is_set():
                    first = chance.randrange(len(seen["clear"]))
                    expected = [(user, n, seen[user][n]) for n in range(first, first + 20) if n in seen[user]]
                    assert query([first, first + 20]) == expected, f"{user} saw a wrong row"
                    queries += 1
        except threading.BrokenBarrierError:
            pass
        finally:
            connected.abort()
            finished.set()
        return queries

    memory: list[float] = []
    with ThreadPoolExecutor(clients) as pool:
        counts = pool.map(client, range(clients))
        try:
            with contextlib.suppress(threading.BrokenBarrierError):
                connected.wait()
            while len(memory) < 10 and not finished.wait(seconds / 10):
                memory.append(cloakroom.gateway.mebibytes("VmRSS"))
        finally:
            finished.set()
        queries = sum(counts)
    print(f"\n{clients} clients of {len(seen)} users, over three protocols: {queries:,} queries, all right.\n")
    heading("Seconds", *(f"{seconds * tenth / 10:g}:" for tenth in range(1, 11)))
    row("The gateway's MiB", *(f"{size:.0f}" for size in memory))


NEEDS = {"batches": ["wrk", "vault"], "singles": ["wrk", "vault"], "arrow": ["wrk"], "mixed": []}


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_jobs(parser, list(NEEDS))
    parser.add_argument("--seconds", type=int, default=10, help="of each rate")
    parser.add_argument("--mixed-seconds", type=int, default=60)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--library-ns", type=float, nargs=2, help="to protect and to reveal, in place of `cargo bench`")
    arguments = parser.parse_intermixed_args()
    parts = []
    for part in arguments.jobs:
        if missing := [program for program in NEEDS[part] if not shutil.which(program)]:
            print(f"Skipped {part}: install {' and '.join(missing)}.", file=sys.stderr)
        else:
            parts.append(part)

    with harness.scratch(arguments.binary) as command, contextlib.ExitStack() as stack:
        cloakroom = Cloakroom(command, stack)
        if set(parts) - {"mixed"}:
            heading("Job", "Values a second:", "Peer", "Its values a second:", "Ratio:", "Target")
        for job in [batches, singles]:
            if job.__name__ in parts:
                with contextlib.ExitStack() as briefly:
                    job(cloakroom, Vault(briefly), arguments.seconds)
        if "arrow" in parts:
            arrow(cloakroom, arguments.library_ns or library_nanoseconds(), arguments.seconds)
        if "mixed" in parts:
            mixed(cloakroom, arguments.clients, arguments.mixed_seconds)


if __name__ == "__main__":
    main()
