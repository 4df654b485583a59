"""Real sources of users on loopback, and a gateway that follows them. The benchmarks use the servers too.

Every source starts with the same staff: Ana of the north is an analyst, Bo of the south is a senior, seniors are
analysts, and Cy holds no role.

Tests import this before pytest loads it as a plugin: PYTEST_DONT_REWRITE
"""

import contextlib
import itertools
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

import confluent_kafka
import psycopg
import pymysql
import pytest
import trustme
from clients import PASSWORD, get, ok
from conftest import Cloakroom, need_program
from gateway import Gateway
from servers import DATABASE_PASSWORD, free_ports, running
from teams import Session, Warehouse

STAFF = {
    "party": [
        {"id": 1, "name": "Ana", "region": "north"},
        {"id": 2, "name": "bo", "region": "south"},
        {"id": 3, "name": "cy", "region": None},
    ],
    "role": [{"id": 1, "name": "Analyst"}, {"id": 2, "name": "senior"}],
    "party_role": [{"party_id": 1, "role_id": 1}, {"party_id": 2, "role_id": 2}, {"member_role_id": 2, "role_id": 1}],
}
NAMES = ["ana", "bo", "cy", "di"]


def becomes(look, expected):
    deadline = time.monotonic() + 20
    while (seen := look()) != expected:
        assert time.monotonic() < deadline, f"it stayed {seen!r}, and never became {expected!r}"
        time.sleep(0.03)


def toml(settings):
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items() if value is not None)


class Site(Warehouse):
    """An administrator's session at an ordinary gateway, whose home has `people` and the resource `vpn`."""

    def __init__(self, cr, key, *options):
        Session.__init__(self, Gateway(cr, *options), "boss", key)
        self.cr, self.sessions, self.numbers = cr, [self], itertools.count(1)

    def define(self, name, settings):
        return self.cr.attempt("sync", "add", name, self.cr.write(f"{name}.toml", toml(settings)))

    def add(self, source, name="hr", **settings):
        added = self.define(name, source.settings | settings)
        assert added.returncode == 0, added.stderr

    def follow(self, source, **settings):
        """Adds the source `hr`. Its analysts may use `vpn`, and select the people of their own region."""
        self.add(source, **settings)
        becomes(lambda: "analyst" in self.names("ROLES"), True)
        self("GRANT USE ON RESOURCE vpn TO analyst")
        self("GRANT SELECT ON people TO analyst WHERE region = user_attr('region')")
        becomes(self.allowed, {"ana", "bo"})
        return self

    def sync(self, *options):
        """Reads `hr` to its end, so that a test can say what did not happen. A problem can make the command fail."""
        done = self.cr.attempt("sync", "run", "hr", *options)
        assert done.returncode in [0, 1], done.stderr
        assert "internal error" not in done.stderr
        return done.stdout.decode() + done.stderr

    def names(self, kind="USERS"):
        return {row[0] for row in self(f"SHOW {kind}")}

    def source(self, name="hr"):
        return next(row for row in ok(self.post("SHOW SOURCES"))["rows"] if row["source"] == name)

    def reports(self, text, name="hr"):
        becomes(lambda: text in (problem := self.source(name)["problem"] or "") or problem, True)

    def metric(self, name, source="hr"):
        found = re.search(
            rf'^cloakroom_sync_{name}{{source="{source}"}} (\S+)', get(self.gateway, "/metrics").text, re.M
        )
        return found and float(found[1])

    def failing(self):
        return self.metric("failing")

    def allowed(self, users=NAMES, resource="vpn"):
        answers = {user: ok(self.client.post("/v1/check", json={"user": user, "resource": resource})) for user in users}
        return {user for user, answer in answers.items() if answer["allowed"]}

    def session(self, name):
        """Of a user who must exist already."""
        [(_, _, key)] = self(f'CREATE API KEY key{next(self.numbers)} FOR "{name}"')
        self.sessions.append(Session(self.gateway, name, key))
        return self.sessions[-1]


@pytest.fixture(scope="session")
def site_stock(tmp_path_factory):
    with Warehouse(Cloakroom(tmp_path_factory.mktemp("site"))) as warehouse:
        warehouse.add_people()("CREATE RESOURCE vpn")
        [(_, _, key)] = warehouse("CREATE USER boss; GRANT ADMIN TO boss; CREATE API KEY boss FOR boss")
    return warehouse.cr, key


@pytest.fixture
def open_site(cr, site_stock):
    """Starts gateways on one home, which end with the test."""
    original, key = site_stock
    cr.copy_home(original)
    with contextlib.ExitStack() as opened:
        yield lambda *options: opened.enter_context(Site(cr, key, *options))


@pytest.fixture
def site(open_site):
    return open_site()


def need_daemon(name):
    """Debian puts these where only root's PATH looks."""
    return need_program(shutil.which(name, path="/usr/sbin") or name)


class Database:
    """A new database with the three tables, at PostgreSQL or MariaDB. Calling it runs SQL."""

    def __init__(self, server):
        name, self.is_postgres = f"hr_{uuid.uuid4().hex}", server.startswith("postgres")
        self.server, self.port = server, int(server.rpartition(":")[2])
        self.connection = self._connect("postgres" if self.is_postgres else None)
        self(f"CREATE DATABASE {name}")
        self.close()
        self.name, self.connection = name, self._connect(name)
        self.settings = {"kind": "sql", "url": f"{server}/{name}", "attributes": ["region"]}
        common = f"valid BOOLEAN DEFAULT true, updated_at {'timestamptz' if self.is_postgres else 'DATETIME(6)'}"
        for table, columns in [
            ("party", "id BIGINT PRIMARY KEY, name VARCHAR(200), region VARCHAR(20)"),
            ("role", "id BIGINT PRIMARY KEY, name VARCHAR(200)"),
            ("party_role", "party_id BIGINT, member_role_id BIGINT, role_id BIGINT"),
        ]:
            self(f"CREATE TABLE {table} ({columns}, {common} DEFAULT CURRENT_TIMESTAMP(6))")
            self(f"CREATE INDEX {table}_updated ON {table} (updated_at)")
            for row in STAFF[table]:
                self.insert(table, **row)

    def _connect(self, name):
        if self.is_postgres:
            return psycopg.connect(f"{self.server}/{name}", autocommit=True)
        return connect_to_mariadb(self.port, name)

    def __call__(self, sql, *parameters):
        with self.connection.cursor() as cursor:
            cursor.execute(sql, parameters or None)

    def insert(self, table, **row):
        self(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join(['%s'] * len(row))})", *row.values())

    def update(self, table, changes, where):
        self(f"UPDATE {table} SET {changes}, updated_at = CURRENT_TIMESTAMP(6) WHERE {where}")

    def hire(self, number, name, role=1):
        self.insert("party", id=number, name=name)
        self.insert("party_role", party_id=number, role_id=role)

    @contextlib.contextmanager
    def transaction(self):
        self("BEGIN")
        yield
        self("COMMIT")

    def close(self):
        self.connection.close()


def connect_to_mariadb(port, name=None):
    login = {"user": "keeper", "password": DATABASE_PASSWORD, "ssl_disabled": True}
    return pymysql.connect(host="127.0.0.1", port=port, database=name, autocommit=True, **login)


@contextlib.contextmanager
def mariadb():
    """The server's URL, with no database."""
    daemon, install, [port] = need_daemon("mariadbd"), need_program("mariadb-install-db"), free_ports(1)
    account = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        if account:
            shutil.chown(folder, **account)
        options = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=4M", "--skip-name-resolve"]
        options += ["--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"]
        subprocess.run([install, *options, "--skip-test-db"], cwd=folder, check=True, capture_output=True, **account)
        Path(folder, "users.sql").write_text(f"GRANT ALL ON *.* TO keeper IDENTIFIED BY '{DATABASE_PASSWORD}';\n")
        options += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
        options += [f"--init-file={folder}/users.sql", "--character-set-server=utf8mb4"]

        def probe():
            connect_to_mariadb(port).close()

        with running([daemon, *options], folder, probe, [pymysql.OperationalError], signal.SIGKILL, **account):
            yield f"mariadb://keeper:{DATABASE_PASSWORD}@127.0.0.1:{port}"


@pytest.fixture(scope="session")
def mariadb_server():
    with mariadb() as url:
        yield url


class Line(contextlib.AbstractContextManager):
    """Carries connections to a loopback port, except while it is down. `words` maps the client's to the server's."""

    def __init__(self, port, words=None):
        self._target, self._ends, self._is_up, self._words = port, [], True, list((words or {}).items())
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def down(self):
        self._is_up = False
        self._cut(*self._ends)
        yield
        self._is_up = True

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))]
                self._ends += ends
                for way in [1, -1]:
                    words = [pair[::way] for pair in self._words]
                    threading.Thread(target=self._pump, args=[*ends[::way], words], daemon=True).start()

    def _pump(self, source, target, words):
        with source, contextlib.suppress(OSError):
            while self._is_up and (block := source.recv(1 << 16)):
                for old, new in words:
                    block = block.replace(old, new)
                target.sendall(block)
        self._cut(target)

    def _cut(self, *ends):
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self._cut(self._listener, *self._ends)
        self._listener.close()


BASE, READER_PASSWORD = "dc=example,dc=org", "test-reader-password"
# As at Active Directory, a name with an empty password binds, and a search without pages stops short.
SLAPD = """
{schemas}
attributeoptions x-
attributetype (1.2.840.113556.1.4.221 NAME 'sAMAccountName' SUP name)
attributetype (1.2.840.113556.1.4.8 NAME 'userAccountControl' SUP name)
attributetype (1.2.840.113556.1.4.159 NAME 'accountExpires' SUP name)
attributetype (2.16.840.1.113730.3.1.610 NAME 'nsAccountLock' SUP name)
modulepath /usr/lib/ldap
moduleload back_mdb
moduleload ppolicy
TLSCertificateFile {folder}/server.pem
TLSCertificateKeyFile {folder}/server.key
allow bind_anon_dn
sizelimit size.soft=500 size.hard=500 size.prtotal=unlimited
database mdb
suffix {base}
rootdn cn=root,{base}
rootpw root
directory {folder}
dbnosync
access to attrs=userPassword by anonymous auth
access to * by users read by anonymous auth
"""


def person(name, **attributes):
    plain = {"objectClass": ["inetOrgPerson", "extensibleObject"], "cn": name, "sn": name, "uid": name}
    return f"uid={name},ou=people,{BASE}", plain | {"userPassword": PASSWORD} | attributes


def group(name, *members, **attributes):
    """A group must have a member, so each has one that does not exist."""
    plain = {"objectClass": "groupOfNames", "cn": name, "member": [f"cn=nobody,{BASE}", *members]}
    return f"cn={name},ou=groups,{BASE}", plain | attributes


ANA, BO, CY = (person(name)[0] for name in NAMES[:3])
ANALYST, SENIOR = (group(name)[0] for name in ["analyst", "senior"])


class Directory(contextlib.ExitStack):
    """OpenLDAP, with the staff's regions in `l`."""

    def __init__(self):
        super().__init__()
        self._programs = need_daemon("slapd"), need_program("ldapmodify")
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.port, self.tls_port = free_ports(2)
        self.url, self.tls_url = f"ldap://127.0.0.1:{self.port}", f"ldaps://127.0.0.1:{self.tls_port}"
        self.ca_file, authority = str(self.folder / "ca.pem"), trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(self.folder / "server.pem")
        issued.private_key_pem.write_to_path(self.folder / "server.key")
        schemas = (f"include /etc/ldap/schema/{name}.schema" for name in ["core", "cosine", "inetorgperson", "nis"])
        (self.folder / "slapd.conf").write_text(SLAPD.format(schemas="\n".join(schemas), folder=self.folder, base=BASE))
        reader = {"bind_dn": f"cn=reader,{BASE}", "password": READER_PASSWORD}
        self.settings = {"kind": "ldap", "url": self.url, "base": BASE, "attributes": ["l"], "poll": "100ms"} | reader
        self._server = self.enter_context(contextlib.ExitStack())

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._start()
            self._stock()
            on_failure.pop_all()
        return self

    def _start(self):
        def probe():
            socket.create_connection(("127.0.0.1", self.tls_port)).close()

        command = [self._programs[0], "-d", "0", "-f", "slapd.conf", "-h", f"{self.url} {self.tls_url}"]
        self._server.enter_context(running(command, self.folder, probe, [OSError], signal.SIGKILL))

    def _stock(self):
        reader = {"objectClass": ["applicationProcess", "simpleSecurityObject"], "userPassword": READER_PASSWORD}
        self.add(
            (BASE, {"objectClass": "domain"}),
            *((f"ou={unit},{BASE}", {"objectClass": "organizationalUnit"}) for unit in ["people", "groups"]),
            (self.settings["bind_dn"], reader),
            *(person(row["name"], l=row["region"]) for row in STAFF["party"]),
            group("Analyst", ANA, SENIOR),
            group("senior", BO),
        )

    @contextlib.contextmanager
    def down(self):
        self._server.close()
        yield
        self._start()

    def apply(self, ldif):
        """The `relax` control lets root write the attributes that the server keeps, such as a lock's time."""
        command = [self._programs[1], "-x", "-H", self.url, "-D", f"cn=root,{BASE}", "-w", "root", "-e", "relax"]
        done = subprocess.run(command, input=ldif.encode(), capture_output=True, env={"LDAPNOINIT": "1"})
        assert done.returncode == 0, done.stderr

    def add(self, *entries):
        self.apply("\n".join(f"dn: {dn}\nchangetype: add\n{ldif_lines(attributes)}" for dn, attributes in entries))

    def change(self, dn, verb="replace", **attributes):
        changes = (f"{verb}: {name}\n{ldif_lines({name: value})}-\n" for name, value in attributes.items())
        self.apply(f"dn: {dn}\nchangetype: modify\n{''.join(changes)}")

    def rename(self, dn, to):
        self.apply(f"dn: {dn}\nchangetype: modrdn\nnewrdn: {to}\ndeleteoldrdn: 1\n")

    def delete(self, *dns):
        self.apply("\n".join(f"dn: {dn}\nchangetype: delete\n" for dn in dns))


def ldif_lines(attributes):
    listed = {name: value if isinstance(value, list) else [value] for name, value in attributes.items()}
    return "".join(f"{name}: {value}\n" for name, values in listed.items() for value in values if value is not None)


class Broker(contextlib.AbstractContextManager):
    """librdkafka's mock cluster, which lives in a client. It has three brokers, and four partitions in each topic."""

    def __init__(self):
        self._host = confluent_kafka.Producer({"test.mock.num.brokers": 3, "log_level": 0})
        found = self._host.list_topics(timeout=20).brokers.values()
        brokers = [f"{broker.host}:{broker.port}" for broker in found]
        self.settings = {"kind": "kafka", "brokers": brokers[:1], "attributes": ["region"]}
        self._clock, self._producers = itertools.count(1_700_000_000_000, 1000), {}
        for topic, rows in STAFF.items():
            for row in rows:
                self.put(topic, **row)

    def row(self, **columns):
        """Newer than every row before it."""
        return {"valid": True, "updated_at": next(self._clock)} | columns

    def put(self, topic, **columns):
        self.send(topic, (key_of(columns), self.row(**columns)))

    def hire(self, number, name, role=1):
        self.put("party", id=number, name=name)
        self.put("party_role", party_id=number, role_id=role)

    def send(self, topic, *messages, partition=-1, compression="none"):
        """Each message is a key and a value. Those that are neither bytes nor None go as JSON."""
        if compression not in self._producers:
            options = {"bootstrap.servers": self.settings["brokers"][0], "compression.type": compression}
            self._producers[compression] = confluent_kafka.Producer(options | {"log_level": 0})
        producer, failures = self._producers[compression], []
        for message in messages:
            key, value = (part if part is None or isinstance(part, bytes) else json.dumps(part) for part in message)
            producer.produce(topic, value, key, partition, on_delivery=lambda error, _: failures.append(error))
        producer.flush(20)
        assert failures == [None] * len(messages)

    def __exit__(self, *_):
        self._producers.clear()
        self._host = None


def key_of(row):
    return {name: value for name, value in row.items() if name.endswith("id")}
