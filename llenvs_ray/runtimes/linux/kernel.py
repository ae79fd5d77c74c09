"""The system calls that make and enter containers, and that Python does not wrap. Each raises `OSError`."""

import ctypes
import errno
import fcntl
import os
import signal
import socket
import struct
from collections.abc import Iterable

CLONE_NEWTIME, CLONE_NEWCGROUP = 0x80, 0x2000000
"""A Python that was built for old systems, as conda's is, lacks these, `os.pidfd_open` and `os.memfd_create`."""
MOUNT_FLAGS = {"ro": 0x1, "nosuid": 0x2, "nodev": 0x4, "noexec": 0x8, "noatime": 0x10, "strictatime": 0x20}
"""The attributes of a new mount. The first four have the same values in mount(2) and statvfs(3)."""

_libc = ctypes.CDLL(None, use_errno=True)
# Calls that were added since Linux 5.1 have the same number on every architecture.
_PIDFD_SEND_SIGNAL, _OPEN_TREE, _MOVE_MOUNT = 424, 428, 429
_FSOPEN, _FSCONFIG, _FSMOUNT, _PIDFD_OPEN, _CLONE3 = 430, 431, 432, 434, 435
_OLDER_CALLS = {
    "keyctl": {"x86_64": 250, "aarch64": 219, "riscv64": 219, "ppc64le": 271, "s390x": 280},
    "bpf": {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351},
    "memfd_create": {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350},
    "seccomp": {"x86_64": 317, "aarch64": 277, "riscv64": 277, "ppc64le": 358, "s390x": 348},
}
_JOIN_SESSION_KEYRING, _SET_KEY_PERMISSIONS, _POSSESSOR_READS_AND_SEARCHES = 1, 5, 0x0B000000
_FSCONFIG_FLAG, _FSCONFIG_STRING, _FSCONFIG_CREATE, _FS_CLOEXEC = 0, 1, 6, 1
_AT_FDCWD, _MOVE_MOUNT_TO_PATH, _RESTRICTIONS = -100, 0x14, 0xF
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_OPEN_TREE_CLONE, _AT_EMPTY_PATH, _AT_RECURSIVE, _MOVE_MOUNT_EMPTY_PATHS = 0x1, 0x1000, 0x8000, 0x44
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE, _MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x40000, 0x80000
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_IN_MOVE_SELF, _IN_ONESHOT = 0x800, 0x80000000
_PR_SET_DUMPABLE, _PR_SET_KEEPCAPS, _PR_SET_SECCOMP, _PR_CAPBSET_DROP = 4, 8, 22, 24
_PR_SET_NO_NEW_PRIVS, _PR_CAP_AMBIENT, _AMBIENT_RAISE, _SECCOMP_MODE_FILTER = 38, 47, 2, 2
_CAPABILITY_VERSION = 0x20080522


def clone_mount(folder: int) -> int:
    """Return a detached bind mount of an open directory and the mounts below it."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
    return _call("syscall", _OPEN_TREE, folder, b"", flags)


def clone_mount_at(path: str, *, recursive: bool) -> int:
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_RECURSIVE * recursive
    return _call("syscall", _OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags)


def new_mount(kind: str, source: str, flags: int, options: Iterable[str]) -> int:
    """Return a detached mount of a new filesystem. `options` are the filesystem's own, such as `mode=755`."""
    context = _call("syscall", _FSOPEN, kind.encode(), _FS_CLOEXEC)
    for option in (f"source={source}", *options):
        key, has_value, value = option.encode().partition(b"=")
        setting = (_FSCONFIG_STRING, key, value) if has_value else (_FSCONFIG_FLAG, key, None)
        _call("syscall", _FSCONFIG, context, *setting, 0)
    _call("syscall", _FSCONFIG, context, _FSCONFIG_CREATE, None, None, 0)
    mount = _call("syscall", _FSMOUNT, context, _FS_CLOEXEC, flags)
    os.close(context)
    return mount


def attach_mount_at(mount: int, path: str) -> None:
    _call("syscall", _MOVE_MOUNT, mount, b"", _AT_FDCWD, os.fsencode(path), _MOVE_MOUNT_TO_PATH)


def pivot_root(mount: int) -> None:
    """Make a detached mount the root of this mount namespace, and drop all others."""
    attach_mount_at(mount, "/proc")  # Any directory will do.
    os.fchdir(mount)
    _call("mount", None, b".", None, _MS_REC | _MS_PRIVATE, None)
    _call("pivot_root", b".", b".")  # This stacks the old root on top of the new one.
    _call("umount2", b".", _MNT_DETACH)
    os.chdir("/")


def attach_mount(mount: int, target: int) -> None:
    _call("syscall", _MOVE_MOUNT, mount, b"", target, b"", _MOVE_MOUNT_EMPTY_PATHS)


def bind(source: str, target: str, *, recursive: bool = False) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC * recursive, None)


def mount_tmpfs(target: str, *, read_only: bool = False) -> None:
    flags, options = (_MS_RDONLY, None) if read_only else (0, b"mode=700")
    _call("mount", b"tmpfs", os.fsencode(target), b"tmpfs", flags, options)


def make_read_only(mount: str) -> None:
    restrict_mount(mount, _MS_RDONLY)


def restrict_mount(mount: str, flags: int) -> None:
    """Add `ro`, `nosuid`, `nodev` or `noexec` to a bind mount. It keeps those that it has, as a user must."""
    wanted = (os.statvfs(mount).f_flag | flags) & _RESTRICTIONS
    _call("mount", None, os.fsencode(mount), None, _MS_REMOUNT | _MS_BIND | wanted, None)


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


def open_process(pid: int) -> int:
    """Return a descriptor that becomes readable when the process has ended."""
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def send_signal(process: int, number: int) -> None:
    """`process` is an open `/proc/PID` directory, which may be of another PID namespace."""
    _call("syscall", _PIDFD_SEND_SIGNAL, process, number, None, 0)


def leave_session_keyring() -> None:
    """Join a new keyring, because the user's may hold Kerberos tickets.

    All containers share the new one, since a user may own only 200 keys. So nobody may add to it.
    """
    try:
        keyring = older_call("keyctl", _JOIN_SESSION_KEYRING, None)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # With these two, no container can use keyrings either.
            raise
    else:
        older_call("keyctl", _SET_KEY_PERMISSIONS, keyring, _POSSESSOR_READS_AND_SEARCHES)


def unshare(flags: int) -> None:
    """Like `os.unshare`, but with a message that `raise_if_at_a_limit` cannot take for a full disk."""
    try:
        os.unshare(flags)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise OSError("no more namespaces are allowed") from None
        raise


def raise_loopback() -> None:
    with socket.socket() as probe:
        set_link(probe, "lo", up=True)


def set_link(any_socket: socket.socket, device: str, *, up: bool) -> None:
    """Bring a device up or down, in the network namespace that the socket was made in."""
    fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", device.encode(), _IFF_UP * up))


def fork_sharing_root() -> int:
    """Like `os.fork`, but the two share their root and working directory, also after the child's exec."""
    arguments = struct.pack("8Q", os.CLONE_FS, 0, 0, 0, signal.SIGCHLD, 0, 0, 0)
    return _call("syscall", _CLONE3, arguments, len(arguments))


def read_file(path: str, folder: int | None = None) -> str:
    """Read a small file of the kernel's. `path` is relative to the open directory `folder`, if that is given."""
    descriptor = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        return os.fsdecode(os.read(descriptor, 2**16))
    finally:
        os.close(descriptor)


def write_file(path: str, text: str, folder: int | None = None) -> None:
    """Write to a file of the kernel's in a single call, as most of them need."""
    descriptor = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def refuse_tracing() -> None:
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def forbid_new_privileges() -> None:
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def load_seccomp(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0)


def limit_bounding_set(kept: int) -> None:
    for capability in range(64):
        if not kept >> capability & 1 and _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0):
            if ctypes.get_errno() == errno.EINVAL:  # The kernel has no more capabilities.
                return
            raise _last_error()


def permitted_capabilities() -> int:
    sets = ctypes.create_string_buffer(24)
    _call("capget", struct.pack("Ii", _CAPABILITY_VERSION, 0), ctypes.addressof(sets))
    low, high = struct.unpack("4xI8xI4x", sets.raw)
    return int(high << 32 | low)


def keep_capabilities_through_setuid() -> None:
    _call("prctl", _PR_SET_KEEPCAPS, 1, 0, 0, 0)


def set_capabilities(effective: int, permitted: int, inheritable: int = 0) -> None:
    """Each argument is a bit mask of capabilities."""
    halves = [mask >> shift & 0xFFFFFFFF for shift in (0, 32) for mask in (effective, permitted, inheritable)]
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("6I", *halves))


def raise_ambient(capabilities: int) -> None:
    for capability in range(capabilities.bit_length()):
        if capabilities >> capability & 1:
            _call("prctl", _PR_CAP_AMBIENT, _AMBIENT_RAISE, capability, 0, 0)


def older_call(name: str, *arguments: int | bytes | None) -> int:
    """Make one of the calls whose numbers differ between architectures, and which an old libc does not wrap."""
    return _call("syscall", _OLDER_CALLS[name][os.uname().machine], *arguments)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _call(name: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(_libc, name)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise _last_error()
    return result
