"""A real Vault in dev mode on loopback, and a proxy before it that can be slow, fail or be down.

Tests import this before pytest loads it as a plugin: PYTEST_DONT_REWRITE
"""

import contextlib
import json
import os
import re
import signal
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from conftest import need_program
from servers import free_ports, running

ROOT_TOKEN = "test-root-token"
# Cloakroom gets what its manual asks for, and no more.
RIGHTS = "".join(
    f'path "transit/{path}" {{ capabilities = ["update"] }}\n' for path in ["encrypt/*", "decrypt/*", "keys/+/rotate"]
)


class Vault:
    """Calling it posts to a path as the root user."""

    def __init__(self, client, unseal_key):
        self.client, self.unseal_key, self.url = client, unseal_key, str(client.base_url).removesuffix("/v1/")
        self("sys/mounts/transit", type="transit")
        self("sys/policies/acl/cloakroom", policy=RIGHTS)
        for mount in ["approle", "machines"]:
            self(f"sys/auth/{mount}", type="approle")

    def __call__(self, path, **body):
        answer = self.client.post(path, json=body).raise_for_status()
        return answer.json() if answer.content else None

    def read(self, path):
        return self.client.get(path).raise_for_status().json()["data"]

    def new_key(self, through=None):
        """A transit key's URL, at Vault itself or at a proxy."""
        path = f"transit/keys/{uuid.uuid4().hex}"
        self(path, type="aes256-gcm96")
        return f"{(through or self).url}/v1/{path}"

    def token(self, **options):
        """The variables of a login, as for `approle`."""
        return {"VAULT_TOKEN": self("auth/token/create", policies=["cloakroom"], **options)["auth"]["client_token"]}

    def approle(self, mount="approle", **options):
        role = f"auth/{mount}/role/{uuid.uuid4().hex}"
        self(role, token_policies=["cloakroom"], **options)
        return {
            "VAULT_ROLE_ID": self.read(f"{role}/role-id")["role_id"],
            "VAULT_SECRET_ID": self(f"{role}/secret-id")["data"]["secret_id"],
            "VAULT_APPROLE_MOUNT": None if mount == "approle" else mount,
        }

    @contextlib.contextmanager
    def sealed(self):
        self("sys/seal")
        try:
            yield
        finally:
            self("sys/unseal", key=self.unseal_key)


@pytest.fixture(scope="session")
def vault(tmp_path_factory):
    folder, [port] = tmp_path_factory.mktemp("vault"), free_ports(1)
    command = [need_program("vault"), "server", "-dev", "-dev-no-store-token", f"-dev-root-token-id={ROOT_TOKEN}"]
    command += [f"-dev-listen-address=127.0.0.1:{port}"]

    def unseal_key():
        return re.findall(r"Unseal Key: (\S+)\s", (folder / "log").read_text())[0]

    with (
        running(command, folder, unseal_key, [IndexError], signal.SIGKILL, env=os.environ | {"HOME": str(folder)}),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1/", headers={"X-Vault-Token": ROOT_TOKEN}, timeout=60) as api,
    ):
        yield Vault(api, unseal_key())


class Proxy(ThreadingHTTPServer):
    """Notes each call. `trouble` gives for its path None to pass it on, a status, "drop", "stall" or "garble"."""

    def __init__(self, vault, tls=None):
        super().__init__(("127.0.0.1", 0), Forwarder)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.upstream, self.ended = httpx.Client(base_url=vault.url, timeout=60), threading.Event()
        self.calls, self.trouble = [], lambda path: None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def count(self, part):
        return sum(part in path for path, _, _ in self.calls)

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()
        self.upstream.close()


class Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append((self.path, self.headers, body))
        match self.server.trouble(self.path):
            case None:
                login = {name: self.headers[name] for name in ["X-Vault-Token", "Authorization"] if self.headers[name]}
                answer = self.server.upstream.request(self.command, self.path, content=body, headers=login)
                self.answer(answer.status_code, answer.content)
            case "drop":
                self.close_connection = True
            case "stall":
                self.server.ended.wait()
            case "garble":
                self.answer(200, b"<html>Welcome</html>")
            case status:
                self.answer(status, json.dumps({"errors": ["made-up trouble"]}).encode())

    do_GET = do_POST = do_PUT = forward

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(vault):
    with Proxy(vault) as before_vault:
        yield before_vault
