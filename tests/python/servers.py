"""A real PostgreSQL and a real S3 server on loopback, and a relay that breaks connections at a chosen moment.

Tests import this before pytest loads it as a plugin: PYTEST_DONT_REWRITE
"""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import psycopg
import pytest
from conftest import need_program

BUCKET = "lake"
ACCESS_KEY, SECRET_KEY, DATABASE_PASSWORD = "test-access", "test-secret-key", "test-database-password"


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(command, folder, probe, not_yet, stop, **options):
    """A server, from when `probe` no longer raises `not_yet`."""
    log = Path(folder, "log")
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(*not_yet):
                probe()
                break
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield
    finally:
        process.send_signal(stop)
        process.wait()


@pytest.fixture(scope="session")
def postgres_server():
    """The server's URL, with no database."""
    initdb, postgres, [port] = need_program("initdb"), need_program("postgres"), free_ports(1)
    url = f"postgres://keeper:{DATABASE_PASSWORD}@127.0.0.1:{port}"
    # PostgreSQL refuses to run as root, and another account cannot enter pytest's folders.
    account = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(DATABASE_PASSWORD)
        if account:
            shutil.chown(folder, **account)
        create = [initdb, "data", "--no-sync", "--username=keeper", "--pwfile=password", "--auth=scram-sha-256"]
        subprocess.run([*create, "--locale=C", "--encoding=UTF8"], cwd=folder, check=True, **account)
        command = [postgres, "-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]

        def probe():
            psycopg.connect(f"{url}/postgres").close()

        with running(command, folder, probe, [psycopg.OperationalError], signal.SIGQUIT, **account):
            yield url


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """A client of SeaweedFS, which checks signatures."""
    weed, folder = need_program("weed"), tmp_path_factory.mktemp("s3")
    names = [f"{part}.port{kind}" for part in ["s3", "master", "volume", "filer"] for kind in ["", ".grpc"]]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    credential = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
    identity = {"name": "test", "credentials": [credential], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [weed, "server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
    command += ["-volume.minFreeSpace=100MiB", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    client = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
        region_name="us-east-1",
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )

    def probe():
        with contextlib.suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="probe", Body=b"probe")

    not_yet = [botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError]
    with running(command, folder, probe, not_yet, signal.SIGKILL):
        yield client
    # No option moves these sockets.
    for part in ["s3", "master", "volume", "filer"]:
        Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


class Bucket:
    """A new prefix that `cr` can reach."""

    def __init__(self, client, cr):
        self.client, self.prefix = client, f"{uuid.uuid4().hex}/"
        self.url = f"s3://{BUCKET}/{self.prefix[:-1]}"
        cr.extra_environment |= {
            "AWS_ENDPOINT_URL": client.meta.endpoint_url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
        }

    def put(self, key, content):
        self.client.put_object(Bucket=BUCKET, Key=self.prefix + key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=self.prefix + key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=BUCKET, Key=self.prefix + key)

    def unfinished_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        return [upload["Key"] for upload in uploads if self.prefix in upload["Key"]]

    def names(self, prefix=""):
        listed = self.client.list_objects_v2(Bucket=BUCKET, Prefix=self.prefix + prefix).get("Contents", [])
        return [entry["Key"].removeprefix(self.prefix) for entry in listed if not entry["Key"].endswith("/")]


def share_catalog(cr, postgres_server, tables):
    """Puts the catalog of `cr` in a new database, and its tables' files in `tables`."""
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
    catalog = f"{postgres_server}/{name}"
    cr.extra_environment |= {"CLOAKROOM_CATALOG": catalog, "CLOAKROOM_TABLES": tables, "CLOAKROOM_HOME": None}
    cr("init")


class Relay:
    """Stands before a gateway, and notes the path of each request."""

    def __init__(self, gateway):
        self.gateway = gateway
        self.paths, self.answered, self.cuts = [], 0, 0
        self._traps, self._lock = [], threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, path, side, after=0, kill=False, times=1):
        """Breaks off the next "request" or "answer" of `path` that is longer than `after` bytes, at that byte."""
        self._traps = [(path, side, after, kill)] * times

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self.gateway.http_port)) as server,
        ):
            call = {"path": None, "request": 0, "answer": 0}
            answers = threading.Thread(target=self._pump, args=[server, client, call, "answer"], daemon=True)
            answers.start()
            self._pump(client, server, call, "request")
            answers.join()

    def _pump(self, source, target, call, side):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while block := source.recv(1 << 16):
                if side == "request" and (start := re.match(rb"POST ([^ ?]+)", block)):
                    call |= {"path": start[1].decode(), "request": 0, "answer": 0}
                    self.paths.append(call["path"])
                with self._lock:
                    path, trapped_side, after, kill = self._traps[0] if self._traps else [None] * 4
                    sprung = (path, trapped_side) == (call["path"], side) and call[side] + len(block) > after
                    if sprung:
                        self._traps.pop()
                        self.cuts, block = self.cuts + 1, block[: max(0, after - call[side])]
                    self.answered += len(block) if side == "answer" else 0
                call[side] += len(block)
                target.sendall(block)
                if sprung:
                    if kill:
                        self.gateway.kill()
                    break
        for end in [source, target]:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def relay():
    """Starts relays that end with the test."""
    with contextlib.ExitStack() as relays:
        yield lambda gateway: relays.enter_context(Relay(gateway))
