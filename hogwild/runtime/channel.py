"""Short messages, with open files attached, over a Unix socket."""

import errno
import os
import socket
import struct
import tempfile
import time
from collections.abc import Sequence

# A frame this short is written whole or not at all, and fits the socket's buffer: a dead or stuck
# peer can neither block the sender nor leave the reader half a frame.
LONGEST_PAYLOAD = 16_000
_MOST_FILES = 250  # Linux passes at most 253 with one message
_BUFFER_BYTES = 1 << 17
_CROWDED = (errno.ETOOMANYREFS, errno.EMSGSIZE, errno.ENOBUFS)
_HEADER = struct.Struct("<cI")

STARTED = b"S"
EXITED = b"X"
MESSAGE = b"M"
NOTICE = b"N"
FAILED = b"F"
IDLE = b"I"
_MORE_FILES = b"+"


class Descriptor:
    """An open file that closes with its last reference."""

    def __init__(self, number: int) -> None:
        self.number = number

    @classmethod
    def anonymous(cls, size: int = 0) -> "Descriptor":
        """A file without a name, so no crash can leave it behind. It does not count against /dev/shm."""
        if hasattr(os, "memfd_create"):
            file = cls(os.memfd_create("hogwild"))
        else:
            with tempfile.TemporaryFile() as temporary:
                file = cls(os.dup(temporary.fileno()))
        os.ftruncate(file.number, size)
        return file

    def size(self) -> int:
        return os.fstat(self.number).st_size

    def write_at(self, offset: int, content: bytes | memoryview) -> None:
        rest = memoryview(content)
        while rest:
            written = os.pwrite(self.number, rest, offset)
            rest = rest[written:]
            offset = offset + written

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]  # `os` may be gone at exit
        close(self.number)


class BorrowedDescriptor(Descriptor):
    """One that `owner` keeps open."""

    def __init__(self, number: int, owner: object) -> None:
        self.number = number
        self._owner = owner

    def __del__(self) -> None:  # type: ignore[override]
        """The owner closes it."""


def pair() -> tuple[socket.socket, socket.socket]:
    """Two connected ends, with room for several frames. On macOS a socket starts with 8 KB, which is less than one."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout() says
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            if end.getsockopt(socket.SOL_SOCKET, option) < _BUFFER_BYTES:
                end.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
    return ends


def send(connection: socket.socket, kind: bytes, payload: bytes = b"", files: Sequence[int] = ()) -> None:
    """Send one frame. A peer that is gone is no error here: whoever reads its socket finds that out."""
    while len(files) > _MOST_FILES:
        send(connection, _MORE_FILES, files=files[:_MOST_FILES])
        files = files[_MOST_FILES:]
    frame = _HEADER.pack(kind, len(payload)) + payload
    try:
        sent = _send_patiently(connection, frame, files)
        if sent < len(frame):
            connection.sendall(frame[sent:])
    except (BrokenPipeError, ConnectionResetError):
        pass


def _send_patiently(connection: socket.socket, frame: bytes, files: Sequence[int]) -> int:
    """Linux limits the files that are on their way at once, and macOS does not wait for room for them."""
    deadline = time.monotonic() + 30
    while True:
        try:
            return socket.send_fds(connection, [frame], files)
        except OSError as error:
            if error.errno not in _CROWDED or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def receive(connection: socket.socket) -> tuple[bytes, bytes, list[Descriptor]]:
    """The kind, payload and files of the next frame. Raises EOFError once the peer is gone."""
    try:
        header, numbers, flags, _ = socket.recv_fds(connection, _HEADER.size, _MOST_FILES)
    except ConnectionResetError:
        raise EOFError from None
    files = [Descriptor(number) for number in numbers]
    if flags & socket.MSG_CTRUNC:
        raise OSError("too many open files to receive shared memory: raise `ulimit -n`")
    if len(header) < _HEADER.size:
        raise EOFError
    kind, length = _HEADER.unpack(header)
    if kind == _MORE_FILES:
        kind, payload, rest = receive(connection)
        return kind, payload, files + rest
    payload = b""
    while len(payload) < length:
        piece = connection.recv(length - len(payload))
        if not piece:
            raise EOFError
        payload += piece
    return kind, payload, files
