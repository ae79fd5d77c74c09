"""What binds each process of a container beyond its namespaces, and the steps from a fork to its program."""

import os
import resource
import signal
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple, NoReturn

from llenvs_ray.runtimes.linux import kernel

_MAX_TABLE_BYTES = 2**24
REPORT = 3
"""The descriptor on which a forked process says why it could not start its program."""


class Confinement(NamedTuple):
    env: dict[str, str]
    capabilities: int
    """The bounding set, as a bit mask."""
    rlimits: dict[str, tuple[int, int]]
    seccomp: bytes = b""
    """A BPF program, or nothing."""
    apparmor: str = ""
    no_new_privileges: bool = False
    umask: int = 0o22


class User(NamedTuple):
    uid: int
    gid: int
    groups: Sequence[int] = ()
    home: str = "/"


def fork_and_exec(become: Callable[[], object], fork: Callable[[], int] = os.fork) -> int:
    """Run `become` in a child, and return the child's id once that runs a program or returns. Raises its errors."""
    reader, writer = os.pipe()
    if not (pid := fork()):
        try:
            try:
                os.dup2(writer, REPORT, inheritable=False)
                become()
            except Exception as error:
                os.write(REPORT, (str(error) or repr(error)).encode(errors="replace"))
        finally:
            os._exit(126)
    os.close(writer)
    problem = os.read(reader, 2000)
    os.close(reader)
    if problem:
        os.waitpid(pid, 0)
        raise OSError(problem.decode(errors="replace"))
    return pid


def confine(confinement: Confinement, node_proc: int, extra_capabilities: int = 0) -> None:
    """Give up all that the container's root user lacks. `node_proc` is the node's `/proc`, as an open directory.

    This also closes the node's files, because a path in the container could reach them through `/proc/self/fd`.
    """
    if confinement.apparmor:
        write_own(node_proc, "attr/exec", f"exec {confinement.apparmor}")
    os.closerange(REPORT + 1, 1 + max(map(int, os.listdir(os.open("self/fd", os.O_DIRECTORY, dir_fd=node_proc)))))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    os.umask(confinement.umask)
    for name, limits in confinement.rlimits.items():
        resource.setrlimit(getattr(resource, name), limits)
    if confinement.no_new_privileges:
        kernel.forbid_new_privileges()
    kept = (confinement.capabilities | extra_capabilities) & kernel.permitted_capabilities()
    kernel.limit_bounding_set(kept)
    if confinement.seccomp:
        kernel.load_seccomp(confinement.seccomp)
    kernel.set_capabilities(kept, kept)


def become_user(user: User, ambient: int = 0) -> None:
    """`ambient` is a bit mask of the capabilities that a user other than root keeps."""
    kernel.keep_capabilities_through_setuid()
    os.setgroups(user.groups)
    os.setgid(user.gid)
    os.setuid(user.uid)
    if user.uid:
        kernel.set_capabilities(ambient, ambient, ambient)
        kernel.raise_ambient(ambient)


def run_program(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Like `os.execvpe`, which imports a module."""
    for folder in env.get("PATH", os.defpath).split(":"):
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            os.execve(os.path.join("" if "/" in argv[0] else folder, argv[0]), list(argv), env)
    raise OSError(f"the container has no program {argv[0]}")


def write_own(node_proc: int, name: str, text: str) -> None:
    """Write to a file in this process's folder of `/proc`."""
    kernel.write_file(f"self/{name}", text, node_proc)


def open_regular(path: str) -> BinaryIO:
    """Open a regular file. Raise `OSError` for a FIFO or a device, whose reader could wait forever."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a regular file")
    return open(descriptor, "rb")


def find_user(wanted: str) -> User:
    """Look up a name or number with an optional `:group`, in the container whose root this process has.

    The C library would load the container's own name service modules, so the files are read here.
    """
    user, _, group = wanted.partition(":")
    unlisted = ["", "", "0" if user == "root" else user, "0", "", "/"]
    name, _, uid, gid, _, home, *_ = next((row for row in _table("passwd", 6) if user in (row[0], row[2])), unlisted)
    if not uid.isdigit():
        raise OSError(f"the image has no user {user}")
    if group:
        gid = next((row[2] for row in _table("group", 4) if row[0] == group), group)
    if group or not name or (uid, gid) == ("0", "0"):
        return User(int(uid), int(gid), [], home)
    groups = {gid, *(row[2] for row in _table("group", 4) if name in row[3].split(","))}
    return User(int(uid), int(gid), sorted(map(int, groups)), home)


def _table(name: str, columns: int) -> list[list[str]]:
    with suppress(OSError), open_regular(f"/etc/{name}") as file:
        size = min(os.fstat(file.fileno()).st_size, _MAX_TABLE_BYTES)
        rows = [line.split(":") for line in os.fsdecode(file.read(size)).splitlines()]
        return [row for row in rows if len(row) >= columns]
    return []
