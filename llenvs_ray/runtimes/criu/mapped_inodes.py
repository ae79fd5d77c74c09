"""Lets CRIU find mapped files without root on kernels before Linux 6.8. This runs in a child of the fork server.

Without root, CRIU opens a mapped file by its path, and checks that it has the device and inode in /proc/PID/smaps. For
a file on an overlay, an older kernel lists those of the underlying file there, so the check always fails. An
`Interceptor` gives CRIU a list with the numbers that `stat` returns.
"""

import os
import re
from contextlib import suppress

from llenvs_ray.runtimes.criu.interception import PathCall

_MAPPING = re.compile(rb"^([0-9a-f]+-[0-9a-f]+ .... [0-9a-f]+ )\S+ \d+( +(/.*))$", re.MULTILINE)


def differ_from_stat(pid: int, node_proc: int) -> bool:
    listing = _read(f"{pid}/maps", node_proc)
    return _corrected(listing, pid, node_proc) != listing


def correct_listing(call: PathCall) -> bytes | None:
    if not (call.is_open and call.path_start.startswith(b"smaps\0")):
        return None
    process = f"{call.pid}/fd/{call.folder}"
    return _corrected(_read(f"{process}/smaps", call.node_proc), call.pid, call.node_proc)


def _corrected(listing: bytes, pid: int, node_proc: int) -> bytes:
    """`pid` is a process that has the container's root directory."""

    def correct(mapping: re.Match[bytes]) -> bytes:
        start, end, path = mapping.groups()
        # The path of a deleted file, or one with an escaped newline, could be the name of another file.
        if not path.endswith(b" (deleted)") and b"\\012" not in path:
            with suppress(OSError):
                found = os.lstat(os.fsencode(f"{pid}/root") + path, dir_fd=node_proc)
                return b"%s%02x:%02x %d%s" % (start, os.major(found.st_dev), os.minor(found.st_dev), found.st_ino, end)
        return mapping[0]

    return _MAPPING.sub(correct, listing)


def _read(path: str, node_proc: int) -> bytes:
    with open(os.open(path, os.O_RDONLY, dir_fd=node_proc), "rb") as file:
        return file.read()
