"""Gives Spark's planners what must not reach its executors.

Spark plans in Python processes of its own on the driver's machine, and sends all that it gave them on to the
executors. So planners ask the user's process for a token, through a socket that only the same account can open.
"""

import os
import pickle
import shutil
import socket
import socketserver
import tempfile
import threading
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

from ._client import Client
from ._errors import Error
from ._filters import Filter, group
from ._scan import Selection


@dataclass(frozen=True)
class Contact:
    """A planner's way to the broker."""

    path: str

    def token(self) -> str:
        return str(self._ask("token"))

    def selection(self, key: str) -> Selection:
        selection: Selection = self._ask("selection", key)
        return selection

    def widen(self, key: str, tree: Filter) -> Filter:
        """A filter that keeps the rows of this scan of the selection, and of all earlier ones."""
        widened: Filter = self._ask("widen", key, tree)
        return widened

    def _ask(self, *question: object) -> Any:
        with socket.socket(socket.AF_UNIX) as link:
            try:
                link.connect(self.path)
            except OSError as cause:
                raise Error("Spark's driver cannot reach the Python process that registered Cloakroom") from cause
            link.sendall(pickle.dumps(question))
            with link.makefile("rb") as answers:
                answer = pickle.load(answers)
        if isinstance(answer, Error):
            raise answer
        return answer


class Broker:
    def __init__(self, client: Client) -> None:
        folder = tempfile.mkdtemp(prefix="cloakroom-")
        self.contact = Contact(os.path.join(folder, "broker"))
        self._server = _Server(self.contact.path, client)
        threading.Thread(target=self._server.serve_forever, name="cloakroom broker", daemon=True).start()
        weakref.finalize(self, _stop, self._server, folder, os.getpid())

    def add(self, selection: Selection) -> str:
        key = uuid.uuid4().hex
        self._server.selections[key] = selection
        return key


class _Server(socketserver.UnixStreamServer):
    """Answers one planner at a time."""

    request_queue_size = 128

    def __init__(self, path: str, client: Client) -> None:
        super().__init__(path, _Handler)
        self._client = client
        self.selections: dict[str, Selection] = {}
        self._seen: dict[str, list[Filter]] = {}

    def token(self) -> str:
        return self._client.token()

    def selection(self, key: str) -> Selection:
        return self.selections[key]

    def widen(self, key: str, tree: Filter) -> Filter:
        seen = self._seen.setdefault(key, [])
        if tree not in seen:
            seen.append(tree)
        return group("OR", seen)


class _Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        method, *arguments = pickle.load(self.rfile)
        try:
            answer = getattr(self.server, method)(*arguments)
        except Error as error:
            answer = error
        self.wfile.write(pickle.dumps(answer))


def _stop(server: _Server, folder: str, process: int) -> None:
    if os.getpid() == process:
        server.shutdown()
        server.server_close()
        shutil.rmtree(folder, ignore_errors=True)
