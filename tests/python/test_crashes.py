"""Each kind of work under `kill -9`, on a full disk, and with its database cut off. Afterwards `verify` passes, each
table has exactly its old or its new rows, and the work can be finished.

CLOAKROOM_KILLS sets the number of kills; the full run has 200. The other faults grow with it.
"""

import contextlib
import itertools
import math
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlsplit

import pytest
from conftest import Cloakroom, need_program
from homes import RULES, add_filler, elsewhere, in_postgres

pytest_plugins = ["servers"]

WORK = {
    "append": ["protect", "night.csv", "--table=people", "--append"],
    "replace": ["protect", "night.csv", "--table=people", "--replace"],
    "update": ["sql", "UPDATE people SET n = n + 1"],
    "delete": ["sql", "DELETE FROM people WHERE id % 3 = 0"],
    "compaction": ["sql", "VACUUM"],
    "element": ["keys", "rotate", "--element=ssn"],
    "staged element": ["keys", "rotate", "--element=ssn"],
    "files": ["keys", "rotate", "--files"],
    "root": ["keys", "rotate", "--root"],
    "erase": ["erase", "ssn"],
    "backup": ["backup", "copy"],
}
TRIALS = math.ceil(int(os.environ.get("CLOAKROOM_KILLS", len(WORK))) / len(WORK))
ERASED = b"900000005\n900002500\n"
SETUP = """
    ALTER TABLE people ADD PRIMARY KEY (id);
    CREATE TABLE visits AS SELECT id, ssn, 'x' AS filler FROM people WHERE id % 5 = 0;
    CREATE ROLE legal; UPDATE people SET _acl = ['legal'] WHERE id % 100 = 7;
    CREATE USER clear; GRANT SELECT ON people TO clear; GRANT SELECT ON visits TO clear;
    GRANT REVEAL ON people TO clear; GRANT REVEAL ON visits TO clear
"""
ROWS = """
    SELECT * FROM people ORDER BY id; SELECT 'next' AS next; SELECT * FROM visits ORDER BY id; SELECT 'next' AS next;
    SELECT count(*) FROM people p JOIN visits v ON p.ssn = v.ssn
"""


def rows(cr):
    """Of `people`, `visits` and their join, each as a hash."""
    people, visits, joined = cr("sql", "--as=clear", "--output=csv", ROWS).stdout.split(b"next\nnext\n")
    return hash(people), hash(visits), hash(joined)


def copy(cr, folder):
    shutil.copytree(cr.folder, folder, ignore=shutil.ignore_patterns("tmp"))
    return Cloakroom(folder)


@dataclass
class Work:
    arguments: list
    before: Cloakroom
    old: tuple
    new: tuple
    seconds: float

    def check(self, cr):
        """After a fault."""
        cr("verify")
        left = rows(cr)
        assert all(table in pair for table, *pair in zip(left, self.old, self.new, strict=True))
        if (cr.folder / "copy").exists():
            cr("verify", "copy")
        elif left != self.new or left == self.old:
            cr(*self.arguments, stdin=ERASED)
            assert rows(cr) == self.new
            cr("verify")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Gives a kind of work by its name, as it went with no fault."""
    before = Cloakroom(tmp_path_factory.mktemp("before"))
    for start in range(0, 4000, 1000):
        lines = "".join(f"{n},{900_000_000 + n},Quillfeather {n},0\n" for n in range(start, start + 1000))
        before.write("night.csv", "id,ssn,name,n\n" + lines)
        if start < 3000:
            before("protect", "night.csv", "--table=people", *(["--append"] if start else RULES))
    before("sql", SETUP)

    @cache
    def undisturbed(name):
        own = copy(before, tmp_path_factory.mktemp("work") / "before")
        if name == "staged element":
            add_filler(own, "visits", 5)
        own("backup", "start")
        after, start = copy(own, own.folder.with_name("after")), time.monotonic()
        after(*WORK[name], stdin=ERASED)
        seconds = time.monotonic() - start
        return Work(WORK[name], own, rows(own), rows(after), seconds)

    return undisturbed


def kill(cr, arguments, seconds):
    """Whether it was still running."""
    process = cr.start(*arguments)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(ERASED, timeout=seconds)
    process.kill()
    error = process.communicate()[1]
    assert process.returncode in [0, -signal.SIGKILL], error
    return process.returncode != 0


def moments(seed, seconds):
    """Late ones are likelier, since commits come last. Each is sooner than the one that came too late."""
    first = math.sqrt(random.Random(seed).random())
    return [seconds * first * 0.8**late for late in range(30)]


@pytest.mark.parametrize("trial", range(TRIALS))
@pytest.mark.parametrize("name", WORK)
def test_kill_9(work, tmp_path, name, trial):
    for seconds in moments(f"{name} {trial}", work(name).seconds):
        cr = copy(work(name).before, tmp_path / str(seconds))
        if kill(cr, WORK[name], seconds):
            return work(name).check(cr)
    pytest.fail("it always ended before the kill")


@pytest.mark.parametrize("trial", range(TRIALS))
def test_a_killed_restore_can_be_run_again(work, tmp_path, trial):
    backup = work("backup")
    original, arguments = copy(backup.before, tmp_path / "original"), ["restore", backup.before.folder / "start"]
    homes = ((elsewhere(original), seconds) for seconds in moments(trial, backup.seconds * 2))
    cr = next(cr for cr, seconds in homes if kill(cr, arguments, seconds))
    again = cr.attempt(*arguments)
    assert again.returncode == 0 or "there is a catalog" in again.stderr
    assert rows(cr) == backup.old
    cr("verify")


# The home and the key go onto a file system that only this script sees, and come back as the command left them.
ON_SMALL_DISK = """
    set -e; free=$1; shift
    mount -t tmpfs -o size=32m small ../disk; cp -a . ../disk; cd ../disk
    head -c $(($(df -B1 --output=avail . | tail -1) - free)) /dev/zero >filler
    CLOAKROOM_HOME=home CLOAKROOM_ROOT_KEY=key/root.key "$@" || status=$?
    rm filler; cp -a . ../after; exit "${status:-0}"
"""


@pytest.fixture(scope="module")
def unshare(tmp_path_factory):
    command = [need_program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*command, "mount", "-t", "tmpfs", "small", tmp_path_factory.mktemp("disk")]).returncode:
        pytest.skip("this machine lets no test mount a small disk of its own")
    return command


@pytest.mark.parametrize("trial", range(math.ceil(TRIALS / 4)))
@pytest.mark.parametrize("name", WORK)
def test_a_full_disk(work, unshare, tmp_path, name, trial):
    cr, free = copy(work(name).before, tmp_path / "before"), 4096 * random.Random(f"{name} {trial}").randrange(8, 80)
    (tmp_path / "disk").mkdir()
    while True:
        command = [*unshare, "sh", "-c", ON_SMALL_DISK, "sh", str(free), cr.binary, *WORK[name]]
        done = subprocess.run(
            command, input=ERASED, cwd=cr.folder, env=cr.environment, capture_output=True, timeout=300
        )
        shutil.rmtree(tmp_path / "after/tmp")
        if done.returncode or not free:
            break
        assert rows(Cloakroom(tmp_path / "after")) == work(name).new
        shutil.rmtree(tmp_path / "after")
        free = free * 2 // 3
    assert done.returncode == 1
    assert any(cause in done.stderr.decode() for cause in ["No space left", "disk is full", "disk I/O"]), done.stderr
    work(name).check(Cloakroom(tmp_path / "after"))


class Line(contextlib.AbstractContextManager):
    """Stands before PostgreSQL. It passes on the nth COMMIT and drops the answer, so the client cannot know."""

    def __init__(self, url, nth, stays_down):
        self.port, self.nth, self.stays_down, self.commits = urlsplit(url).port, nth, stays_down, 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self.port}/", f":{self.listener.getsockname()[1]}/")
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.serve, args=[self.listener.accept()[0]], daemon=True).start()

    def serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self.port)) as server:
            for end in [client, server]:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not (self.stays_down and self.commits >= self.nth):
                [source, *_], _, _ = select.select([client, server], [], [])
                if not (block := source.recv(1 << 16)):
                    return
                (server if source is client else client).sendall(block)
                if source is client and b"COMMIT\0" in block:
                    self.commits += 1
                    if self.commits == self.nth:
                        server.recv(1 << 16)
                        return

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


CUTS = [(name, stays_down) for name in WORK for stays_down in [False, True]]


@pytest.mark.parametrize(("name", "stays_down"), CUTS if TRIALS > 1 else [("update", False), ("element", True)])
def test_a_connection_that_is_lost_at_each_commit(work, postgres_server, tmp_path, name, stays_down):
    for nth in itertools.count(1):
        cr = copy(work(name).before, tmp_path / str(nth))
        in_postgres(cr, postgres_server, cr.folder / "tables")("restore", "start")
        direct = cr.extra_environment["CLOAKROOM_CATALOG"]
        with Line(direct, nth, stays_down) as line:
            cr.extra_environment["CLOAKROOM_CATALOG"] = line.url
            done = cr.attempt(*WORK[name], stdin=ERASED)
        cr.extra_environment["CLOAKROOM_CATALOG"] = direct
        assert done.returncode in [0, 1]
        assert "internal error" not in done.stderr
        assert done.returncode or rows(cr) == work(name).new
        if line.commits < nth:
            break
        work(name).check(cr)
    assert nth > 1
