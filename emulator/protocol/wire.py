"""The server's end of a connection from the shim.

A request is two words, the call's index and the size of the rest, and then each parameter: a word, a double,
or a blob with its size before it. A reply is three words, kind, value and size. WRITE and DONE are followed
by that many bytes, and READ is answered with them. WATCH is followed by that many changes, and answered with a byte.
"""

import functools
import socket
import struct
from collections.abc import Iterator, Sequence

from ..device.findings import Origin, ThreadClock

ABSENT = (1 << 64) - 1
"""The size of a null blob, and the index of the request with which a process introduces itself."""
LAUNCH = ABSENT - 1
"""The index of a launch that may block. It has a stream, a workspace, a line, and the operator with its arguments."""
SPOOL = ABSENT - 2
"""The index of the request to take all that is in the spool and rewind it. Its launches have that same form."""
_DONE, _WRITE, _READ, _WATCH = range(4)
_MAX_TEXT_BYTES = 4000
_WORD = struct.Struct("Q")
_HEADER = struct.Struct("QQ")
_LAUNCH_HEAD = struct.Struct("QQQQ")
_REPLY = struct.Struct("QQQ")
_WATCH_CHANGE = struct.Struct("QQQQQQ")
_LINE_NUMBERS = struct.Struct("qq")


class Payload:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0

    def __bool__(self) -> bool:
        return self.position < len(self._data)

    def take(self, size: int) -> bytes:
        self.position += size
        return self._data[self.position - size : self.position]

    def rest(self) -> bytes:
        return self.take(len(self._data) - self.position)

    def word(self, signed: bool = False) -> int:
        return int.from_bytes(self.take(8), "little", signed=signed)

    def real(self) -> float:
        return float(struct.unpack("d", self.take(8))[0])

    def blob(self) -> bytes | None:
        (size,) = _WORD.unpack_from(self._data, self.position)
        start = self.position + _WORD.size
        if size == ABSENT:
            self.position = start
            return None
        self.position = end = start + size
        return self._data[start:end]

    def text(self) -> str | None:
        blob = self.blob()
        return None if blob is None else blob.decode(errors="surrogateescape")


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._input = connection.makefile("rb")
        self._output: list[bytes] = []

    def receive(self) -> tuple[int, Payload]:
        """Return the next request, or raise EOFError when the client has gone."""
        index, size = _HEADER.unpack(self._exactly(_HEADER.size))
        return index, Payload(self._exactly(size))

    def read(self, address: int, size: int) -> bytes:
        """Return bytes of the client's own memory."""
        self._send(_REPLY.pack(_READ, address, size))
        return self._exactly(size)

    def write(self, address: int, data: bytes) -> None:
        self._output.append(_REPLY.pack(_WRITE, address, len(data)))
        if len(data) > _MAX_TEXT_BYTES:
            self._send(data)
        else:
            self._output.append(data)

    def change_watches(self, changes: Sequence[tuple[int, int, bool, bool, int, int]]) -> None:
        """Return once the client has changed them.

        Each has an address, a size, if it bars reads, if it begins, and the slot and number of the wait that ends it.
        """
        self._send(_REPLY.pack(_WATCH, 0, len(changes)) + b"".join(_WATCH_CHANGE.pack(*each) for each in changes))
        self._exactly(1)

    def done(self, status: int, text: str = "") -> None:
        encoded = text.encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore").encode()
        self._send(_REPLY.pack(_DONE, status, len(encoded)) + encoded)

    def close(self) -> None:
        self._input.close()
        self.socket.close()

    def _send(self, last: bytes) -> None:
        pending, self._output = self._output, []
        self.socket.sendall(b"".join([*pending, last]))

    def _exactly(self, size: int) -> bytes:
        data = self._input.read(size)
        if len(data) < size:
            raise EOFError
        return data


def launches_in(batch: bytes) -> Iterator[tuple[int, int, int, Origin | None, bytes | None]]:
    """Yield each launch's stream, the address and the size of its workspace, its line and its call."""
    at, end = 0, len(batch)
    while at < end:
        stream, workspace, workspace_bytes, size = _LAUNCH_HEAD.unpack_from(batch, at)
        at += _LAUNCH_HEAD.size
        origin = None if size == ABSENT else origin_in(batch[at : (at := at + size)])
        (size,) = _WORD.unpack_from(batch, at)
        at += _WORD.size
        yield stream, workspace, workspace_bytes, origin, None if size == ABSENT else batch[at : (at := at + size)]


def origin_in(blob: bytes) -> Origin:
    """Decode what put_place in the shim sends: the moment, the thread's clock, and the lines."""
    moment, clock_bytes = _HEADER.unpack_from(blob)
    lines_at = _HEADER.size + clock_bytes
    line, call, _, inner_line, _ = origin_at(blob[lines_at:])
    thread = thread_in(blob[_HEADER.size : lines_at]) if clock_bytes else None
    return tuple.__new__(Origin, (line, call, moment, inner_line, thread))  # This takes half the constructor's time.


@functools.lru_cache(maxsize=64)
def thread_in(blob: bytes) -> ThreadClock | None:
    slot, wait, *known = memoryview(blob).cast("I")
    return ThreadClock(slot, wait, tuple(known)) if slot else None


@functools.lru_cache(maxsize=4096)
def origin_at(blob: bytes) -> Origin:
    number, inner_number = _LINE_NUMBERS.unpack_from(blob)
    call, path, inner_path, _ = blob[_LINE_NUMBERS.size :].decode(errors="replace").split("\0")
    return Origin(f"{path}:{number}", call or None, inner_line=f"{inner_path}:{inner_number}" if inner_path else None)
