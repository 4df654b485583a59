"""What the benchmarks share: a scratch home, the command, a running gateway, and ways to time and print."""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx
import pyarrow

ARROW = "application/vnd.apache.arrow.stream"
PROTOCOLS = ["http", "postgres", "flight"]
Work = Callable[[], object]
Process = subprocess.Popen[bytes]
Key = TypeVar("Key")


def absolute(path: str) -> Path:
    """For paths in arguments, which must still hold in the scratch folder."""
    return Path(path).resolve()


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=absolute)
    return parser


def add_jobs(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    def job(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"there is no job {name}")
        return name

    parser.add_argument("jobs", nargs="*", type=job, default=names, help=f"any of {', '.join(names)}; all by default")


@dataclass(frozen=True)
class Gateway:
    pid: int
    ports: dict[str, str]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.ports['http']}"

    def mebibytes(self, field: str = "VmHWM") -> float:
        return mebibytes(Path(f"/proc/{self.pid}/status").read_text(), field)

    def client(self, key: str) -> httpx.Client:
        return httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=3600)


@dataclass(frozen=True)
class Cloakroom:
    binary: Path

    def __call__(self, *arguments: str | Path, stdin: str = "") -> str:
        done = subprocess.run([self.binary, *arguments], input=stdin, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    def api_key(self, user: str) -> str:
        return str(json.loads(self("sql", "--output=json", f"CREATE API KEY key_of_{user} FOR {user}"))[0]["key"])

    @contextlib.contextmanager
    def serve(self, *options: str) -> Iterator[Gateway]:
        addresses = [f"--{protocol}=127.0.0.1:0" for protocol in PROTOCOLS]
        with started([self.binary, "serve", *addresses, *options], "ready\n") as (process, log):
            yield Gateway(process.pid, dict(re.findall(r"(\w+): listening on \S+:(\d+)", log)))

    @contextlib.contextmanager
    def serve_privately(self) -> Iterator[tuple[Gateway, str]]:
        """With the operator's API key, which only a private gateway gives."""
        options = ["--private", "--http=127.0.0.1:0", "--postgres=off", "--flight=off"]
        with started([self.binary, "serve", *options], '"api_key"') as (process, log):
            [login] = map(json.loads, re.findall(r"^\{.*", log, re.MULTILINE))
            yield Gateway(process.pid, {"http": login["url"].rpartition(":")[2]}), login["api_key"]


@contextlib.contextmanager
def scratch(binary: Path) -> Iterator[Cloakroom]:
    """Works in a temporary folder with a new home, out of reach of the developer's own servers and proxies."""
    for name in list(os.environ):
        if name.startswith(("CLOAKROOM_", "VAULT_", "AWS_", "PG")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ |= {"CLOAKROOM_HOME": f"{folder}/home", "CLOAKROOM_ROOT_KEY": f"{folder}/root.key"}
        cloakroom = Cloakroom(binary)
        cloakroom("init")
        yield cloakroom


@contextlib.contextmanager
def started(command: list[str | Path], ready: str) -> Iterator[tuple[Process, str]]:
    """A server that has printed `ready`, and its log until then."""
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as process,
    ):
        try:
            while ready not in (log := Path(output.name).read_text()):
                if process.poll() is not None:
                    sys.exit(Path(output.name).read_text())
                time.sleep(0.05)
            yield process, log
        finally:
            process.terminate()


@contextlib.contextmanager
def arrow_answer(client: httpx.Client, sql: str) -> Iterator[httpx.Response]:
    with client.stream("POST", "/v1/sql", json={"sql": sql}, headers={"Accept": ARROW}) as answer:
        if answer.is_error:
            sys.exit(f"{sql}\n{answer.read().decode()}")
        yield answer


def query(client: httpx.Client, sql: str) -> pyarrow.Table:
    with arrow_answer(client, sql) as answer:
        return pyarrow.ipc.open_stream(answer.read()).read_all()


def mebibytes(status: str, field: str = "VmHWM") -> float:
    """From a process's `/proc/PID/status`: its peak memory, or with `VmRSS` the present."""
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(
    works: Mapping[Key, Work], runs: int, summary: Callable[[Sequence[float]], float] = min
) -> dict[Key, float]:
    """The seconds of each. They take turns in changing order, so that the machine's slow spells fall on all alike."""
    chance, times = random.Random(1), {key: list[float]() for key in works}
    for _ in range(runs):
        for key in chance.sample(list(works), len(works)):
            times[key].append(seconds(works[key]))
    return {key: summary(each) for key, each in times.items()}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*columns: str) -> None:
    """Starts a Markdown table. A name that ends in `:` is of a column that is aligned to the right."""
    row(*(name.removesuffix(":") for name in columns))
    print("|" + "".join("--:|" if name.endswith(":") else "---|" for name in columns))


def at_most(target: float | None, figure: float) -> str:
    return "" if target is None else f"At most {target:,}, {'met' if figure <= target else 'MISSED'}"


def at_least(target: float | None, figure: float) -> str:
    return "" if target is None else f"At least {target:,}, {'met' if figure >= target else 'MISSED'}"
