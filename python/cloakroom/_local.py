"""A private gateway, as a child process."""

import json
import os
import shutil
import subprocess
import sysconfig
import threading
from collections import deque
from typing import IO, cast

from ._client import Client
from ._connection import Connection
from ._errors import Error
from ._gateways import Gateways
from ._http import Address

_SERVE = ["serve", "--private", "--http", "127.0.0.1:0", "--postgres", "off", "--flight", "off"]
# The gateway gives running statements 30 seconds.
_STOP_SECONDS = 40


def local(
    home: str | os.PathLike[str] | None = None,
    user: str | None = None,
    root_key: str | os.PathLike[str] | None = None,
) -> Connection:
    """Starts a gateway that only this process can use, as the operator or as `user`. It ends with the connection.

    The home and the root key default to those of the `cloakroom` command.
    """
    environment = dict(os.environ)
    environment.pop("CLOAKROOM_URL", None)
    if home is not None:
        environment["CLOAKROOM_HOME"] = os.path.expanduser(home)
        # A shared catalog would take the place of the home that was asked for.
        for name in ["CLOAKROOM_CATALOG", "CLOAKROOM_TABLES"]:
            environment.pop(name, None)
    if root_key is not None:
        environment["CLOAKROOM_ROOT_KEY"] = os.path.expanduser(root_key)
    child = _Child([_binary(), *_SERVE, *([] if user is None else [f"--as={user}"])], environment)
    try:
        greeting = child.greeting()
    except BaseException:
        child.stop()
        raise
    return Connection(Client.with_bearer(Gateways([Address.parse(greeting["url"])]), greeting["api_key"]), child.stop)


class _Child:
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        # In its own session, it survives the Ctrl-C that interrupts a notebook's cell. It stops when its input closes.
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, text=True, start_new_session=True
        )
        self._parent = os.getpid()
        self._log: deque[str] = deque(maxlen=20)
        # A full pipe would block the gateway.
        self._log_reader = threading.Thread(target=self._read_log, name="cloakroom log", daemon=True)
        self._log_reader.start()

    def greeting(self) -> dict[str, str]:
        with cast(IO[str], self._process.stdout) as output:
            line = output.readline()
        if not line:
            self._log_reader.join()
            raise Error(f"the gateway did not start: {''.join(self._log).strip()}")
        return dict(json.loads(line))

    def stop(self) -> None:
        if os.getpid() != self._parent:
            return
        cast(IO[str], self._process.stdin).close()
        # A forked process may hold the input open.
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _read_log(self) -> None:
        with cast(IO[str], self._process.stderr) as log:
            self._log.extend(log)


def _binary() -> str:
    if given := os.environ.get("CLOAKROOM_BINARY"):
        return given
    # The wheel puts it beside Python's scripts, which a notebook's PATH often lacks.
    scripts = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))]
    if found := shutil.which("cloakroom", path=os.pathsep.join([*scripts, *os.get_exec_path()])):
        return found
    raise Error("the cloakroom command is not installed; put it on PATH, or set CLOAKROOM_BINARY")
