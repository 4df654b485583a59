"""Sends each request to one of several equal gateways, and moves on from one that fails."""

import functools
import os
import ssl
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ._errors import Error, Unavailable, Unreachable, from_problem
from ._http import Address, Link, Request, Response

T = TypeVar("T")

_PAUSE_SECONDS = 0.25


class Gateways:
    """Holds no credential, so it may be pickled to other machines."""

    def __init__(self, addresses: Sequence[Address], trusted: str | None = None, timeout: float | None = None) -> None:
        self.addresses = list(addresses)
        self._trusted = trusted
        self._timeout = timeout
        self._preferred = 0
        self._closed = False
        self._forget_links()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gateways, (self.addresses, self._trusted, self._timeout)

    def starting_at(self, index: int, first: Address | None = None) -> "Gateways":
        """The same gateways in another order, to spread tasks over them."""
        index %= len(self.addresses)
        order = [*filter(None, [first]), *self.addresses[index:], *self.addresses[:index]]
        return Gateways(list(dict.fromkeys(order)), self._trusted, self._timeout)

    def call(self, request: Request, read: Callable[[Response], T]) -> T:
        """Tries each gateway twice. One URL may be a load balancer's, where a second try finds another gateway."""
        start, count = self._preferred, len(self.addresses)
        failure: Unavailable | None = None
        for attempt in range(2 * count):
            if attempt == count:
                time.sleep(_PAUSE_SECONDS)
            index, link = (start + attempt) % count, None
            try:
                link = self._link(self.addresses[index])
                answer = self._exchange(link, request, read)
            except Unavailable as error:
                if link and not request.repeatable:
                    raise
                # What a gateway said tells more than the silence of the others.
                if failure is None or failure.status is None:
                    failure = error
            else:
                self._preferred = index
                return answer
        raise failure or Unreachable("there is no gateway")

    def avoid(self, address: Address) -> None:
        self._preferred = (self.addresses.index(address) + 1) % len(self.addresses)

    def close(self) -> None:
        self._leave_parent()
        with self._lock:
            self._closed = True
            for link in self._links:
                link.interrupt()
            self._idle.clear()

    def _exchange(self, link: Link, request: Request, read: Callable[[Response], T]) -> T:
        try:
            response = Response(link, request, self._release)
            if response.status != 200:
                raise from_problem(response.read_rest(), response.status, response.headers.get("retry-after", ""))
            return read(response)
        except Unavailable:
            link.close()
            raise

    def _link(self, address: Address) -> Link:
        self._leave_parent()
        with self._lock:
            if self._closed:
                raise Error("the connection is closed")
            while idle := self._idle[address]:
                if (link := idle.pop()).is_reusable():
                    return link
        try:
            link = Link(address, _tls(self._trusted) if address.secure else None, self._timeout)
        except OSError as cause:
            raise Unreachable(f"cannot connect to {address}: {cause}") from cause
        with self._lock:
            self._links.add(link)
        return link

    def _release(self, link: Link) -> None:
        with self._lock:
            self._idle[link.address].append(link)

    def _leave_parent(self) -> None:
        # A forked child that used its parent's sockets would get the parent's answers.
        if self._process != os.getpid():
            self._forget_links()

    def _forget_links(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._idle: defaultdict[Address, list[Link]] = defaultdict(list)
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()


@functools.cache
def _tls(trusted: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cadata=trusted)
