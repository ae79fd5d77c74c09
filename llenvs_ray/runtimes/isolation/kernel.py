"""The system calls that the helper needs and Python does not wrap. Each raises `OSError`."""

import ctypes
import os
import struct
from collections.abc import Iterable

_libc = ctypes.CDLL(None, use_errno=True)
# Calls that were added since Linux 5.1 have the same number on every architecture.
_PIDFD_SEND_SIGNAL, _OPEN_TREE, _MOVE_MOUNT = 424, 428, 429
_KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219, "ppc64le": 271, "s390x": 280}
_OPEN_TREE_CLONE, _AT_EMPTY_PATH, _AT_RECURSIVE, _MOVE_MOUNT_EMPTY_PATHS = 0x1, 0x1000, 0x8000, 0x44
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_IN_MOVE_SELF, _IN_ONESHOT = 0x800, 0x80000000
_PR_SET_DUMPABLE, _PR_SET_KEEPCAPS, _PR_SET_SECCOMP, _PR_CAPBSET_DROP = 4, 8, 22, 24
_PR_SET_NO_NEW_PRIVS, _PR_CAP_AMBIENT, _AMBIENT_RAISE, _SECCOMP_MODE_FILTER = 38, 47, 2, 2
_CAPABILITY_VERSION = 0x20080522


def clone_mount(folder: int) -> int:
    """Return a detached bind mount of an open directory and the mounts below it."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
    return _call("syscall", _OPEN_TREE, folder, b"", flags)


def attach_mount(mount: int, target: int) -> None:
    _call("syscall", _MOVE_MOUNT, mount, b"", target, b"", _MOVE_MOUNT_EMPTY_PATHS)


def bind(source: str, target: str) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND, None)


def mount_tmpfs(target: str) -> None:
    _call("mount", b"tmpfs", os.fsencode(target), b"tmpfs", 0, b"mode=700")


def make_read_only(mount: str) -> None:
    kept = os.statvfs(mount).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)  # A user may not clear these.
    _call("mount", None, os.fsencode(mount), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept, None)


def unmount(path: str) -> None:
    _call("umount2", os.fsencode(path), _MNT_DETACH | _UMOUNT_NOFOLLOW)


def unshare_mounts() -> None:
    """Move to a copy of this mount namespace, from which no mount propagates back."""
    os.unshare(os.CLONE_NEWNS)
    _call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)


def open_inotify() -> int:
    return _call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)


def watch_for_rename(inotify: int, path: str) -> int:
    """The kernel removes the watch when `path` is renamed."""
    return _call("inotify_add_watch", inotify, os.fsencode(path), _IN_MOVE_SELF | _IN_ONESHOT)


def remove_watch(inotify: int, watch: int) -> bool:
    """Return False if the watch was gone already."""
    return bool(_libc.inotify_rm_watch(inotify, watch) == 0)


def send_signal(process: int, number: int) -> None:
    """`process` is an open `/proc/PID` directory, which may be of another PID namespace."""
    _call("syscall", _PIDFD_SEND_SIGNAL, process, number, None, 0)


def leave_session_keyring() -> None:
    """Join a new keyring, because the user's may hold Kerberos tickets. This fails only if there are no keyrings."""
    if number := _KEYCTL.get(os.uname().machine):
        _libc.syscall(number, 1, None)


def refuse_tracing() -> None:
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def forbid_new_privileges() -> None:
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def load_seccomp(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0)


def drop_from_bounding_set(capabilities: Iterable[int]) -> None:
    for capability in capabilities:
        _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)


def keep_capabilities_through_setuid() -> None:
    _call("prctl", _PR_SET_KEEPCAPS, 1, 0, 0, 0)


def set_capabilities(effective: int, permitted: int, inheritable: int = 0) -> None:
    """Each argument is a bit mask of capabilities."""
    halves = [mask >> shift & 0xFFFFFFFF for shift in (0, 32) for mask in (effective, permitted, inheritable)]
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("6I", *halves))


def raise_ambient(capability: int) -> None:
    _call("prctl", _PR_CAP_AMBIENT, _AMBIENT_RAISE, capability, 0, 0)


def _call(name: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(_libc, name)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
