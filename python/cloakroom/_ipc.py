"""Arrow IPC streams in HTTP bodies."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from ._errors import Error, Unreachable, from_problem
from ._http import Response

_PROBLEM = b"cloakroom-error:"
_LONGEST_PROBLEM = 1 << 16


class Stream:
    """The batches of one answer. It ends only after Arrow's end marker and the body's end; all else raises."""

    def __init__(self, response: Response) -> None:
        self.response = response
        self._reader = pa.ipc.open_stream(pa.PythonFile(_Body(response), mode="r"))
        self.schema: pa.Schema = self._reader.schema

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._reader
            self.response.read_rest()
        finally:
            self.response.close()


def read_table(response: Response) -> pa.Table:
    if response.length is None:
        stream = Stream(response)
        return pa.Table.from_batches(stream, stream.schema)
    # An answer of known length was complete before it was sent, and needs no calls back from Arrow.
    body = _Body(response).read_buffer(response.length)
    response.read_rest()
    return pa.ipc.open_stream(body).read_all()


def encode(schema: pa.Schema, pieces: Iterable[pa.RecordBatch | pa.Table]) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        for piece in pieces:
            writer.write(piece)
    return memoryview(sink.getvalue()).cast("B")


class _Body:
    """The file that pyarrow reads. Bytes go from the socket straight into the buffers that the batches keep."""

    closed = False

    def __init__(self, response: Response) -> None:
        self._response = response

    def read_buffer(self, size: int) -> pa.Buffer:
        buffer = pa.allocate_buffer(size)
        if size:
            view = memoryview(buffer).cast("B")
            # Reused memory may still hold an earlier problem.
            view[0] = 0
            try:
                filled = self._response.read_into(view)
            except Unreachable:
                if problem := _problem_in(view):
                    raise problem from None
                raise
            if filled < size:
                raise _problem_in(view) or Unreachable(f"the result from {self._response.address} stops short")
        return buffer

    def read(self, size: int) -> bytes:
        return bytes(self.read_buffer(size))

    def close(self) -> None:
        self._response.close()


def _problem_in(message: memoryview) -> Error | None:
    """A gateway that fails in mid-result sends its problem as a message that is cut short."""
    if message[: len(_PROBLEM)] != _PROBLEM:
        return None
    return from_problem(bytes(message[len(_PROBLEM) : _LONGEST_PROBLEM]))
