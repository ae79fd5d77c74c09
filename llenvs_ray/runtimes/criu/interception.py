"""Steps in where CRIU opens a file that it cannot use without root. This runs in a child of the fork server.

A seccomp filter reports CRIU's `stat` and `open` calls to another process, which passes each to some handlers.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from llenvs_ray.runtimes.linux import kernel, notifications
from llenvs_ray.runtimes.linux.notifications import ALLOW, JUMP_IF_EQUAL, LOAD_WORD, NOTIFY, RETURN

_PATH_CALLS = {"x86_64": (257, 262), "aarch64": (56, 79), "riscv64": (56, 79), "ppc64le": (286, 291)}
"""The numbers of `openat` and `newfstatat`. Both take an open directory and a path as their first arguments."""
_ADD_DESCRIPTOR = 0x80182103 if os.uname().machine == "ppc64le" else 0x40182103
_PATH_BYTES = 32


class PathCall(NamedTuple):
    node_proc: int
    pid: int
    is_open: bool
    folder: int
    """The caller's descriptor of the directory that a relative path starts from."""
    address: int
    path_start: bytes

    def replace_path(self, path: bytes) -> None:
        """The new path must be no longer than the old one."""
        with open(os.open(f"{self.pid}/mem", os.O_WRONLY, dir_fd=self.node_proc), "wb", 0) as memory:
            os.pwrite(memory.fileno(), path + b"\0", self.address)


type CallHandler = Callable[[PathCall], bytes | None]
"""Returns the content of a file that the caller is to get in place of the one that it opens, or None."""


class Interceptor:
    def __init__(self, node_proc: int, handlers: Sequence[CallHandler]) -> None:
        """Fork the intercepting process. Do so in the container's IPC namespace, and outside its PID namespace."""
        self._proc, self._handlers, (self._ours, self._crius) = node_proc, handlers, socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._crius.close()
                self._serve()
            finally:
                os._exit(0)

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)

    def report_calls(self) -> None:
        """Call this in the child that is about to become CRIU."""
        first, second = _PATH_CALLS[os.uname().machine]
        program = [(LOAD_WORD, 0, 0, 0), (JUMP_IF_EQUAL, 1, 0, first), (JUMP_IF_EQUAL, 0, 1, second)]
        program += [(RETURN, 0, 0, NOTIFY), (RETURN, 0, 0, ALLOW)]
        socket.send_fds(self._crius, [b"."], [notifications.load_filter(program)])

    def _serve(self) -> None:
        _, (listener,), _, _ = socket.recv_fds(self._ours, 1, 1)
        hung_up = self._ours.fileno()
        while hung_up not in select.select([listener, hung_up], [], [])[0]:
            with suppress(FileNotFoundError):  # The caller has been killed.
                found, result = notifications.receive(listener), None
                folder, address = ctypes.c_int(found.arguments[0]).value, found.arguments[1]
                with suppress(OSError):  # CRIU then makes the call itself, and reports what it cannot do.
                    if (content := self._handle(found.pid, found.call, folder, address)) is not None:
                        result = _give_file(listener, found.id, content)
                notifications.respond(listener, found, result)

    def _handle(self, pid: int, call_number: int, folder: int, address: int) -> bytes | None:
        with open(os.open(f"{pid}/mem", os.O_RDONLY, dir_fd=self._proc), "rb", 0) as memory:
            path_start = os.pread(memory.fileno(), _PATH_BYTES, address)
        is_open = call_number == _PATH_CALLS[os.uname().machine][0]
        call = PathCall(self._proc, pid, is_open, folder, address, path_start)
        return next((content for handler in self._handlers if (content := handler(call)) is not None), None)


def _give_file(listener: int, notification: int, content: bytes) -> int:
    """Open a file with that content in the calling process, and return its descriptor there."""
    with open(kernel.older_call("memfd_create", b"intercepted", 0), "w+b") as file:
        file.write(content)
        file.seek(0)
        request = bytearray(struct.pack("Q4I", notification, 0, file.fileno(), 0, 0))
        return int(fcntl.ioctl(listener, _ADD_DESCRIPTOR, request))
