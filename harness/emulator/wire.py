"""The server's end of a connection from the shim.

A request is two words, the call's index and the size of the rest, and then each parameter: a word, a double,
or a blob with its size before it. A reply is three words, kind, value and size. WRITE and DONE are followed
by that many bytes, and READ is answered with them.
"""

import functools
import socket
import struct

from npu_cts.reference.device.findings import Origin

ABSENT = (1 << 64) - 1
"""The size of a null blob, and the index of the request with which a process introduces itself."""
BATCH = ABSENT - 1
"""The index of a request with whether it may block, and then a stream, operator, line and arguments for each launch."""
STREAM_IS_FULL = 1
_DONE, _WRITE, _READ = range(3)
_MAX_TEXT_BYTES = 4000
_WORD = struct.Struct("Q")
_HEADER = struct.Struct("QQ")
_REPLY = struct.Struct("QQQ")


class Payload:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        self._at += size
        return self._data[self._at - size : self._at]

    def word(self, signed: bool = False) -> int:
        return int.from_bytes(self.take(8), "little", signed=signed)

    def real(self) -> float:
        return float(struct.unpack("d", self.take(8))[0])

    def blob(self) -> bytes | None:
        (size,) = _WORD.unpack_from(self._data, self._at)
        self._at += _WORD.size
        return None if size == ABSENT else self.take(size)

    def text(self) -> str | None:
        blob = self.blob()
        return None if blob is None else blob.decode(errors="surrogateescape")


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._input = connection.makefile("rb")
        self._output: list[bytes] = []

    def receive(self) -> tuple[int, Payload]:
        """Raises EOFError when the client has gone."""
        index, size = _HEADER.unpack(self._exactly(_HEADER.size))
        return index, Payload(self._exactly(size))

    def read(self, address: int, size: int) -> bytes:
        """Bytes of the client's own memory."""
        self._send(_REPLY.pack(_READ, address, size))
        return self._exactly(size)

    def write(self, address: int, data: bytes) -> None:
        self._output.append(_REPLY.pack(_WRITE, address, len(data)))
        if len(data) > _MAX_TEXT_BYTES:
            self._send(data)
        else:
            self._output.append(data)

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


@functools.lru_cache(maxsize=4096)
def origin_in(blob: bytes) -> Origin:
    """Decode what put_line in the shim sends: the name of torch_npu's function or nothing, a space, and the line."""
    call, _, line = blob.decode(errors="replace").partition(" ")
    return Origin(line, call or None)
