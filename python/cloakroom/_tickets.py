"""Reads the tickets of a scan: in order, a little ahead, and past a gateway's death."""

import atexit
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ._errors import Unavailable
from ._gateways import Gateways
from ._http import ARROW, Request
from ._ipc import Stream

_BYTES_AHEAD = 32 << 20


@dataclass(frozen=True)
class Ticket:
    sealed: str = field(repr=False)
    #: Whether it is sure to give the same rows in the same order again.
    resumable: bool


def read_all(gateways: Gateways, tickets: Sequence[Ticket], threads: int) -> Generator[pa.RecordBatch, None, None]:
    if not threads:
        for ticket in tickets:
            yield from Reader(gateways, ticket)
        return
    running: deque[_ReadAhead] = deque()

    def stop() -> None:
        while running:
            running.pop().stop()

    # A thread that is still inside Arrow when the interpreter exits would abort the process.
    atexit.register(stop)
    try:
        for index in range(len(tickets)):
            for ticket in tickets[index + len(running) : index + threads]:
                running.append(_ReadAhead(Reader(gateways, ticket)))
            yield from running[0]
            running.popleft()
    finally:
        stop()
        atexit.unregister(stop)


class Reader:
    """After a failure it asks another gateway for the same ticket, and skips the rows that it has delivered."""

    def __init__(self, gateways: Gateways, ticket: Ticket) -> None:
        self._gateways = gateways
        self._ticket = ticket
        self._stream: Stream | None = None
        self._interrupted = False

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        request = Request.of_json("/v1/read", {"ticket": self._ticket.sealed}, ARROW)
        delivered = failures = 0
        while not self._interrupted:
            self._stream = stream = self._gateways.call(request, Stream)
            if self._interrupted:
                stream.response.interrupt()
            seen = 0
            try:
                for batch in stream:
                    seen += batch.num_rows
                    if (new := seen - delivered) > 0:
                        delivered, failures = seen, 0
                        yield batch.slice(batch.num_rows - new) if new < batch.num_rows else batch
                return
            except Unavailable:
                failures += 1
                hopeless = failures > len(self._gateways.addresses) or (delivered and not self._ticket.resumable)
                if hopeless or self._interrupted:
                    raise
                self._gateways.avoid(stream.response.address)

    def interrupt(self) -> None:
        self._interrupted = True
        if self._stream:
            self._stream.response.interrupt()


class _ReadAhead:
    """Runs a reader on a thread of its own, until it is `_BYTES_AHEAD` of its consumer."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._changed = threading.Condition()
        self._batches: deque[tuple[pa.RecordBatch, int]] = deque()
        self._bytes = 0
        self._ended = self._stopped = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._fill, name="cloakroom reader", daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._batches or self._ended)
                if not self._batches:
                    break
                batch, size = self._batches.popleft()
                self._bytes -= size
                self._changed.notify()
            yield batch
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self._reader.interrupt()
        # The garbage collector may close an abandoned scan on any thread. A reader that still waits for the start
        # of its answer cannot be interrupted, and ends by itself.
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def _fill(self) -> None:
        try:
            for batch in self._reader:
                size = batch.get_total_buffer_size()
                with self._changed:
                    self._batches.append((batch, size))
                    self._bytes += size
                    self._changed.notify()
                    self._changed.wait_for(lambda: self._bytes < _BYTES_AHEAD or self._stopped)
                if self._stopped:
                    return
        except BaseException as failure:
            self._failure = failure
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify()
