"""Pickled messages on a Unix socket, which can carry file descriptors."""

import array
import io
import pickle
import socket
import struct
from typing import Any, NamedTuple

GREETING = struct.Struct("<I")
"""The first bytes on a connection to the fork server: the id of the child that serves it."""
_LENGTH = struct.Struct("<I")
_MOST_DESCRIPTORS = 250


class Descriptor(int):
    """A file descriptor in a message. The receiver gets a duplicate, and must close it."""


class Failure(NamedTuple):
    """The last message of a forked call that raised an error."""

    message: str
    is_refused_dump: bool


def encode(message: object) -> tuple[bytes, list[int]]:
    """Return a message's bytes, and the descriptors to send with them."""
    (pickler := _Pickler(content := io.BytesIO())).dump(message)
    return _LENGTH.pack(content.tell()) + content.getvalue(), pickler.descriptors


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, message: object) -> None:
        content, descriptors = encode(message)
        sent = socket.send_fds(self.connection, [content], descriptors) if descriptors else 0
        if sent < len(content):
            self.connection.sendall(content[sent:])

    def receive(self) -> Any:
        """Raises `EOFError` if the other end is gone."""
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(_MOST_DESCRIPTORS * descriptors.itemsize)
        prefix, ancillary, _, _ = self.connection.recvmsg(_LENGTH.size, room, socket.MSG_CMSG_CLOEXEC)
        for _, _, numbers in ancillary:
            descriptors.frombytes(numbers)
        content = b""
        while prefix and (missing := _LENGTH.unpack(prefix)[0] - len(content)):
            if not (part := self.connection.recv(missing)):
                raise EOFError
            content += part
        return _Unpickler(content, descriptors).load()

    def receive_call(self) -> object:
        """Receive a function with its arguments, and call it with this link as the first one."""
        function, arguments, keywords = self.receive()
        return function(self, *arguments, **keywords)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not Descriptor:
            return None
        self.descriptors.append(value)
        return len(self.descriptors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, descriptors: "array.array[int]") -> None:
        super().__init__(io.BytesIO(content))
        self._descriptors = descriptors

    def persistent_load(self, index: int) -> Descriptor:
        return Descriptor(self._descriptors[index])
