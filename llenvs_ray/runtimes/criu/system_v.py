"""Lets CRIU dump System V shared memory without root, as PostgreSQL needs. This runs in a child of the fork server.

CRIU attaches a segment and reads it from its own memory. But it first follows the segment's link in `map_files`, which
only the node's own root may do, to learn whether it has huge pages or holes. A seccomp filter reports CRIU's `stat` and
`open` calls to another process, which turns that path into /dev/null. CRIU then finds neither, and stores every page.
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

_PATH_CALLS = {"x86_64": (257, 262), "aarch64": (56, 79), "riscv64": (56, 79), "ppc64le": (286, 291)}
"""The numbers of `openat` and `newfstatat`. Both take a path as their second argument."""
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN, _NOTIFY, _ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
_SET_FILTER, _WITH_LISTENER, _RECEIVE, _RESPOND, _LET_THROUGH = 1, 8, 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QI28xQ32x")
"""Its id, the caller's process id, and the call's second argument."""
_LINKS = (b"/proc/self/map_files/", b"map_files/")


def is_in_use() -> bool:
    """Whether this process's IPC namespace holds any object. Each list has a line of headings."""
    with suppress(FileNotFoundError):
        return any(kernel.read_file(f"/proc/sysvipc/{kind}").count("\n") > 1 for kind in ("shm", "sem", "msg"))
    return False


class LinkRedirector:
    def __init__(self, node_proc: int) -> None:
        """Fork the redirecting process. Do so in the container's IPC namespace, and outside its PID namespace."""
        self._proc, (self._ours, self._crius) = node_proc, socket.socketpair()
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
        program = [(_LOAD_WORD, 0, 0, 0), (_JUMP_IF_EQUAL, 1, 0, first), (_JUMP_IF_EQUAL, 0, 1, second)]
        program += [(_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        socket.send_fds(self._crius, [b"."], [kernel.older_call("seccomp", _SET_FILTER, _WITH_LISTENER, header)])

    def _serve(self) -> None:
        _, (listener,), _, _ = socket.recv_fds(self._ours, 1, 1)
        hung_up, namespace = self._ours.fileno(), os.stat("self/ns/ipc", dir_fd=self._proc)
        while hung_up not in select.select([listener, hung_up], [], [])[0]:
            with suppress(FileNotFoundError):  # The caller has been killed.
                fcntl.ioctl(listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
                number, pid, path = _NOTIFICATION.unpack(notification)
                # Only the child of CRIU's that stores the segments enters this namespace.
                if os.path.samestat(os.stat(f"{pid}/ns/ipc", dir_fd=self._proc), namespace):
                    self._redirect(pid, path)
                fcntl.ioctl(listener, _RESPOND, struct.pack("QqiI", number, 0, 0, _LET_THROUGH))

    def _redirect(self, pid: int, address: int) -> None:
        with suppress(OSError), open(os.open(f"{pid}/mem", os.O_RDWR, dir_fd=self._proc), "r+b", 0) as memory:
            if os.pread(memory.fileno(), len(_LINKS[0]), address).startswith(_LINKS):
                os.pwrite(memory.fileno(), b"/dev/null\0", address)
