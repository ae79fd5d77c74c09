"""The few system calls that the node daemon needs and Python does not wrap."""

import ctypes
import fcntl
import os
import re
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_MS_NOATIME, _MS_BIND, _MS_REC, _MS_SLAVE, _MNT_DETACH = 1024, 4096, 16384, 524288, 2
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def mount_filesystem(kind: str, target: Path, options: str) -> None:
    _check(_libc.mount(kind.encode(), bytes(target), kind.encode(), _MS_NOATIME, options.encode()), target)


def bind(source: Path, target: Path) -> None:
    _check(_libc.mount(bytes(source), bytes(target), None, _MS_BIND, None), target)


def keep_mounts_private() -> None:
    _check(_libc.mount(None, b"/", None, _MS_REC | _MS_SLAVE, None), Path("/"))


def unmount(target: Path) -> None:
    """Detach the mount at `target`, if there is one."""
    _libc.umount2(bytes(target), _MNT_DETACH)


def mounts_under(folder: Path) -> list[Path]:
    """Return the mount points newest first, which is the order in which to unmount them."""
    escaped = [line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    points = [Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), p))) for p in escaped]
    return [point for point in reversed(points) if point.is_relative_to(folder)]


def make_loopback_namespace(target: Path) -> None:
    """Pin a new network namespace at `target`, with `lo` up and nothing else in it."""

    def enter() -> None:
        os.unshare(os.CLONE_NEWNET)
        with socket.socket() as probe:
            fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        bind(Path("/proc/thread-self/ns/net"), target)

    target.touch()
    # `unshare` moves the calling thread into the namespace, so it runs in a thread that ends afterwards.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(enter).result()


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _check(result: int, target: Path) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(target))
