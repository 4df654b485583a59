import contextlib
import io
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest

pytest.register_assert_rewrite("clients", "gateway")

import clients  # noqa: E402
from gateway import Gateway  # noqa: E402

pytest_plugins = ["teams"]

ROOT = Path(__file__).resolve().parents[2]
CORPUS = Path(os.environ.get("CLOAKROOM_CORPUS", ROOT.parent / "shared" / "corpus"))

# No test may reach the developer's own gateway, database, bucket or proxy, from this process or from a child.
for name in os.environ.keys() - {"CLOAKROOM_BINARY", "CLOAKROOM_CORPUS", "CLOAKROOM_KILLS"}:
    if name.startswith(("CLOAKROOM_", "AWS_", "PG", "VAULT_", "BAO_", "VAULT_")) or name.lower().endswith("_proxy"):
        del os.environ[name]


def need_program(name):
    """The program's path. Without it the test is skipped, or fails in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the program {name} is not installed")
    return path


class Cloakroom:
    """The built binary, with a home and a root key of its own, run in a scratch folder.

    `extra_environment` adds variables, and removes those that it maps to None.
    """

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.root_key = folder / "key" / "root.key"
        self.binary = os.environ["CLOAKROOM_BINARY"]
        self.extra_environment = {}
        (folder / "tmp").mkdir(parents=True)

    @property
    def environment(self):
        places = {"CLOAKROOM_HOME": self.home, "CLOAKROOM_ROOT_KEY": self.root_key, "TMPDIR": self.folder / "tmp"}
        variables = os.environ | places | self.extra_environment
        return {name: str(value) for name, value in variables.items() if value is not None}

    def start(self, *arguments, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [self.binary, *map(str, arguments)], cwd=self.folder, env=self.environment, **pipes, **options
        )

    def attempt(self, *arguments, stdin=b"", **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(stdin.encode() if isinstance(stdin, str) else stdin, timeout=300)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err.decode())

    def __call__(self, *arguments, **options):
        done = self.attempt(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done

    def fails(self, *arguments, **options):
        """The message of a command that must fail cleanly."""
        done = self.attempt(*arguments, **options)
        assert done.returncode == 1, done.stderr
        assert "internal error" not in done.stderr
        return done.stderr

    def query(self, sql, user=None):
        out = self("sql", "--output", "arrow", *(["--as", user] if user else []), sql).stdout
        return pa.ipc.open_stream(io.BytesIO(out)).read_all()

    def rows(self, sql, user=None):
        return [tuple(row.values()) for row in self.query(sql, user).to_pylist()]

    def revealed(self, table):
        """The table as a user who may see all of it."""
        self("sql", f"CREATE USER IF NOT EXISTS everything; GRANT SELECT ON {table} TO everything")
        self.attempt("sql", f"GRANT REVEAL ON {table} TO everything")
        return self.query(f"SELECT * FROM {table}", "everything")

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def copy_home(self, other):
        shutil.copytree(other.home, self.home)
        shutil.copytree(other.root_key.parent, self.root_key.parent)
        return self

    def remote(self, url, **variables):
        """The command as a client of the gateway at `url`, with no home. `user="ana"` sets CLOAKROOM_USER."""
        client = Cloakroom(Path(tempfile.mkdtemp(dir=self.folder)))
        variables |= {"url": url}
        client.extra_environment = {f"CLOAKROOM_{name.upper()}": value for name, value in variables.items()}
        return client

    def stored_files(self):
        return sorted((self.home / "tables").iterdir())

    def stored_bytes(self):
        return b"".join(path.read_bytes() for path in self.home.rglob("*") if path.is_file())


@pytest.fixture
def cr(tmp_path):
    return Cloakroom(tmp_path)


@pytest.fixture
def serve(cr):
    """Starts gateways that end with the test, on the home of `cr` or of the one given as `on`."""
    with contextlib.ExitStack() as running:
        yield lambda *options, on=cr: running.enter_context(Gateway(on, *options))


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    original = Cloakroom(tmp_path_factory.mktemp("stock"))
    clients.stock(original)
    return original


@pytest.fixture
def stocked(cr, stock):
    """`cr`, with the tables and users of `clients.stock`."""
    return cr.copy_home(stock)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, stock):
    """A stocked gateway that the tests of a module share. A test that changes a user makes its own."""
    with Gateway(Cloakroom(tmp_path_factory.mktemp("gateway")).copy_home(stock)) as running:
        yield running


@pytest.fixture(params=clients.CLIENTS)
def protocol(request):
    return request.param


@pytest.fixture
def connect(protocol):
    """Opens connections that end with the test, which runs once for each protocol."""
    with contextlib.ExitStack() as opened:
        yield lambda *arguments: opened.enter_context(clients.CLIENTS[protocol](*arguments))


@pytest.fixture(scope="session")
def corpus():
    if not CORPUS.exists():
        pytest.skip(f"there is no corpus in {CORPUS}")
    return CORPUS
