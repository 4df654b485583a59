"""Just enough HTTP/1.1 to POST to a gateway.

DuckDB calls a function for every 2,048 values, and `http.client` takes longer over such a call than the gateway does.
"""

import contextlib
import ipaddress
import json
import select
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from ._errors import Unreachable

JSON = "application/json"
ARROW = "application/vnd.apache.arrow.stream"

_CONNECT_SECONDS = 10
# Well under the time after which a gateway closes an idle connection.
_IDLE_SECONDS = 10
_SMALL = 1 << 16
# A statement may be silent for an hour, so only probes can tell that its host is gone.
_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    prefix: str
    secure: bool

    @classmethod
    def parse(cls, url: str) -> Self:
        # No message quotes the URL, which may hold a password.
        if "@" in url:
            raise ValueError("give the user and password as arguments, not in the URL")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
            raise ValueError("a gateway's URL looks like https://host:8700")
        secure = parts.scheme == "https"
        if not secure and not _is_loopback(parts.hostname):
            raise ValueError("plain http:// would expose credentials and data; use https:// for any host but loopback")
        return cls(parts.hostname, parts.port or (443 if secure else 80), parts.path.rstrip("/"), secure)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.authority}{self.prefix}"


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes | memoryview = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    #: Whether it may be sent again when its first fate is unknown.
    repeatable: bool = True

    @classmethod
    def of_json(cls, path: str, body: object, accept: str = JSON, *, repeatable: bool = True) -> Self:
        encoded = json.dumps(body, allow_nan=False).encode()
        return cls(path, encoded, {"Content-Type": JSON, "Accept": accept}, repeatable)

    def with_header(self, name: str, value: str) -> "Request":
        return Request(self.path, self.body, {**self.headers, name: value}, self.repeatable)


class Link:
    """One connection, which serves one request at a time."""

    def __init__(self, address: Address, tls: ssl.SSLContext | None, timeout: float | None) -> None:
        self.address = address
        with contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(socket.create_connection((address.host, address.port), _CONNECT_SECONDS))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _PROBES.items():
                if hasattr(socket, option):
                    link.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
            if tls is not None:
                link = tls.wrap_socket(link, server_hostname=address.host)
            on_failure.pop_all()
        link.settimeout(timeout)
        self._socket = link
        self.input = link.makefile("rb", _SMALL)
        self.last_used = time.monotonic()

    def is_reusable(self) -> bool:
        """An idle connection has something to read only if the other side closed it."""
        events = select.poll()
        events.register(self._socket, select.POLLIN)
        return time.monotonic() - self.last_used < _IDLE_SECONDS and not events.poll(0)

    def send(self, request: Request) -> None:
        headers = {"Host": self.address.authority, "Content-Length": len(request.body), **request.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"POST {self.address.prefix}{request.path} HTTP/1.1\r\n{lines}\r\n".encode()
        # A gateway that refuses a request stops reading it, and its answer says why.
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            if len(request.body) <= 4 * _SMALL:
                self._socket.sendall(head + request.body)
            else:
                self._socket.sendall(head)
                self._socket.sendall(request.body)

    def interrupt(self) -> None:
        """Makes a read on another thread fail. That thread still closes the link."""
        with contextlib.suppress(OSError):
            # TLS's own shutdown would drop its state under the reader.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.input.close()
        self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "input"):
            self.close()


class Response:
    """An answer whose body is still to be read. Only a length or a final chunk ends it, never a closed socket."""

    def __init__(self, link: Link, request: Request, release: Callable[[Link], None]) -> None:
        self.address = link.address
        self._link: Link | None = link
        self._input = link.input
        self._release = release
        self.headers: dict[str, str] = {}
        try:
            link.send(request)
            self.status = int(self._line()[9:12])
            while line := self._line():
                name, _, value = line.decode("latin-1").partition(":")
                self.headers[name.lower()] = value.strip()
            self.length = int(self.headers["content-length"]) if "content-length" in self.headers else None
        except (OSError, ValueError) as cause:
            raise self._broken() from cause
        self._left = self.length or 0
        self._more_chunks = self.length is None
        self._in_chunks = False

    def read_into(self, target: memoryview) -> int:
        """Fills `target`, unless the body ends first."""
        filled = 0
        try:
            while filled < len(target) and (self._left or self._next_chunk()):
                count = self._input.readinto(target[filled : filled + self._left])
                if not count:
                    raise ConnectionError("the connection was closed")
                filled += count
                self._left -= count
        except (OSError, ValueError) as cause:
            raise self._broken() from cause
        return filled

    def read_rest(self) -> bytes:
        """Also hands the link back for the next request."""
        body = bytearray()
        while self._left or self._more_chunks:
            block = memoryview(bytearray(min(self._left or _SMALL, 16 * _SMALL)))
            body += block[: self.read_into(block)]
        link, self._link = self._link, None
        if link and self.status == 200 and self.headers.get("connection") != "close":
            link.last_used = time.monotonic()
            self._release(link)
        elif link:
            link.close()
        return bytes(body)

    def json(self) -> Any:
        return json.loads(self.read_rest())

    def interrupt(self) -> None:
        if link := self._link:
            link.interrupt()

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def _next_chunk(self) -> bool:
        if self._more_chunks:
            if self._in_chunks:
                self._line()
            self._in_chunks = True
            try:
                self._left = int(self._line().partition(b";")[0], 16)
            except ValueError:
                raise ConnectionError("a chunk has no size") from None
            self._more_chunks = self._left > 0
            while not self._more_chunks and self._line():
                pass
        return self._more_chunks

    def _line(self) -> bytes:
        line = self._input.readline(_SMALL)
        if not line.endswith(b"\r\n"):
            raise ConnectionError("the connection was closed, or does not speak HTTP")
        return line[:-2]

    def _broken(self) -> Unreachable:
        self.close()
        return Unreachable(f"the connection to {self.address} broke before the end of its answer")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
