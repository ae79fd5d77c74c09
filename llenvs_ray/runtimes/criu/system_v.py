"""Lets CRIU dump System V shared memory without root, as PostgreSQL needs. This runs in a child of the fork server.

CRIU asks whether a segment is made of huge pages by a `stat` of its link in /proc/self/map_files, which only the node's
own root may follow. So a seccomp filter hands CRIU's `stat` calls to a process that answers this one.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
from contextlib import suppress

from llenvs_ray.runtimes.linux import kernel

_STAT = {"x86_64": 262, "aarch64": 79, "riscv64": 79, "ppc64le": 291, "s390x": 293}
"""The number of `newfstatat`."""
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN, _NOTIFY, _ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
_SET_FILTER, _WITH_LISTENER, _RECEIVE, _RESPOND, _LET_THROUGH = 1, 8, 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QII16x6Q")
_LINKS, _STATUS_BYTES = b"/proc/self/map_files/", 128


def is_in_use() -> bool:
    """Whether this process's IPC namespace holds any object. Each list has a line of headings."""
    with suppress(FileNotFoundError):
        return any(kernel.read_file(f"/proc/sysvipc/{kind}").count("\n") > 1 for kind in ("shm", "sem", "msg"))
    return False


class HugePageAnswers:
    def __init__(self, node_proc: int) -> None:
        """Create this outside the container's PID namespace. It forks the process that answers."""
        self._proc, (self._answerers, self._crius) = node_proc, socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._crius.close()
                self._answer()
            finally:
                os._exit(0)

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)

    def hand_over_stat(self) -> None:
        """Call this in the child that is about to become CRIU."""
        program = [(_LOAD_WORD, 0, 0, 0), (_JUMP_IF_EQUAL, 0, 1, _STAT[os.uname().machine])]
        program += [(_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        socket.send_fds(self._crius, [b"."], [kernel.older_call("seccomp", _SET_FILTER, _WITH_LISTENER, header)])

    def _answer(self) -> None:
        _, (listener,), _, _ = socket.recv_fds(self._answerers, 1, 1)
        hung_up = self._answerers.fileno()
        while hung_up not in select.select([listener, hung_up], [], [])[0]:
            with suppress(FileNotFoundError):  # The caller has been killed.
                fcntl.ioctl(listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
                number, pid, _, _, path, status, *_ = _NOTIFICATION.unpack(notification)
                flags = 0 if self._answered(pid, path, status) else _LET_THROUGH
                fcntl.ioctl(listener, _RESPOND, struct.pack("QqiI", number, 0, 0, flags))

    def _answered(self, pid: int, path: int, status: int) -> bool:
        """`path` and `status` are addresses in the caller. A status of zeros names no filesystem of huge pages."""
        with suppress(OSError), open(os.open(f"{pid}/mem", os.O_RDWR, dir_fd=self._proc), "r+b", 0) as memory:
            if os.pread(memory.fileno(), len(_LINKS), path) == _LINKS:
                return os.pwrite(memory.fileno(), bytes(_STATUS_BYTES), status) > 0
        return False
