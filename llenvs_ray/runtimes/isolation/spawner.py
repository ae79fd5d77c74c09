"""Starts processes in a running container as its runtime would, but in the helper's mount namespace."""

import os
import re
import resource
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NoReturn

from llenvs_ray.runtimes.isolation import kernel
from llenvs_ray.runtimes.isolation.settings import IsolationSettings

_MARKERS = (11, 35, 28)
"""NET_BROADCAST, WAKE_ALARM and LEASE. The first one that the container lacks marks the verifier's processes."""
_CGROUPS = "/sys/fs/cgroup"
_SET_BY_THE_SHELL = ("HOME", "PWD", "OLDPWD", "SHLVL")
_MAX_TABLE_BYTES = 2**24
_KILL_ROUNDS = 500


class ProcessSpawner:
    def __init__(self, settings: IsolationSettings) -> None:
        """Create this before the helper enters the container, because it opens files of the node."""
        self._settings, first = settings, f"/proc/{settings['pid']}"
        self._root = os.open(f"{first}/root", os.O_DIRECTORY)
        self._namespaces = {
            kind: os.open(f"{first}/ns/{kind}", os.O_RDONLY)
            for kind in ("user", "mnt", "pid", "ipc", "uts", "net", "cgroup")
            if not os.path.samefile(f"{first}/ns/{kind}", f"/proc/self/ns/{kind}")
        }
        self._cgroups = _open_cgroups(first)
        self._node_proc = os.open("/proc", os.O_DIRECTORY)
        self._allowed = _capabilities(first, "CapBnd")
        if user := self._namespaces.pop("user", None):
            os.setns(user)
        self._held, self._bounding = _capabilities("/proc/self", "CapPrm"), _capabilities("/proc/self", "CapBnd")
        if not (spare := [number for number in _MARKERS if (self._held & ~self._allowed) >> number & 1]):
            raise OSError("the container has every capability that could set the verifier apart")
        self._marker = spare[0]
        if pids := self._namespaces.pop("pid", None):
            os.setns(pids)  # Only children are in it, so the container never sees the helper.
        self._mounts = self._namespaces.pop("mnt")

    def enter_container(self) -> None:
        """Move the helper itself to the container's mount namespace and root."""
        os.setns(self._mounts)
        os.fchdir(self._root)
        os.chroot(".")

    @contextmanager
    def as_container_root(self) -> Iterator[None]:
        """Drop to the container's capabilities, so that its links lead nowhere that its own root user could not go."""
        kernel.set_capabilities(self._allowed & self._held, self._held)
        try:
            yield
        finally:
            kernel.set_capabilities(self._held, self._held)

    def start(self, argv: list[str], user: str, cwd: str, env: dict[str, str], output: int) -> int:
        """Start a process and return its id. If it cannot start, it says why on `output` and exits with status 126."""
        if pid := os.fork():
            return pid
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            self._confine()
            self._become(argv, user, cwd, env)
        except BaseException as error:
            os.write(2, f"{argv[0]} cannot be started: {error}\n".encode(errors="replace"))
        finally:
            os._exit(126)

    def end_processes(self) -> bool:
        """Kill every process in the helper's mount namespace. Return False if some do not end."""
        own = os.stat("self/ns/mnt", dir_fd=self._node_proc)
        for _ in range(_KILL_ROUNDS):
            if not sum(self._kill_if_in(own, pid) for pid in os.listdir("/proc") if pid.isdigit()):
                return True
            time.sleep(0.01)
        return False

    def _kill_if_in(self, namespace: os.stat_result, pid: str) -> bool:
        with suppress(OSError):
            process = os.open(f"/proc/{pid}", os.O_DIRECTORY)
            try:
                is_helper = os.path.samestat(os.fstat(process), os.stat("self", dir_fd=self._node_proc))
                if not is_helper and os.path.samestat(os.stat("ns/mnt", dir_fd=process), namespace):
                    kernel.send_signal(process, signal.SIGKILL)
                    return True
            finally:
                os.close(process)
        return False

    def _confine(self) -> None:
        settings = self._settings
        os.setsid()
        for cgroup in self._cgroups:
            with suppress(PermissionError):  # Without root, the runtime's own exec cannot always join them either.
                os.write(cgroup, b"0")
        for namespace in self._namespaces.values():
            os.setns(namespace)
        with suppress(PermissionError):  # The process already has a higher score.
            self._write_own("oom_score_adj", str(settings["oom_score"]))
        if settings["apparmor"]:
            self._write_own("attr/exec", f"exec {settings['apparmor']}")
        kernel.refuse_tracing()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        os.closerange(3, 2**16)
        for name, limits in settings["rlimits"].items():
            resource.setrlimit(getattr(resource, name), (limits[0], limits[1]))
        if settings["no_new_privileges"]:
            kernel.forbid_new_privileges()
        if settings["seccomp"]:
            kernel.load_seccomp(bytes.fromhex(settings["seccomp"]))
        kept = (self._allowed | 1 << self._marker) & self._held
        kernel.drop_from_bounding_set(number for number in range(64) if (self._bounding & ~kept) >> number & 1)
        kernel.set_capabilities(kept, kept)

    def _become(self, argv: list[str], user: str, cwd: str, env: dict[str, str]) -> NoReturn:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        uid, gid, groups, home = _find_user(user)
        with suppress(OSError):
            os.chdir(cwd)
        kernel.keep_capabilities_through_setuid()
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
        if uid:  # Only an ambient capability survives the exec of a user other than root.
            kernel.set_capabilities(*[1 << self._marker] * 3)
            kernel.raise_ambient(self._marker)
        inherited = {name: value for name, value in self._settings["env"].items() if name not in _SET_BY_THE_SHELL}
        env = {"HOME": home} | inherited | env
        for folder in env.get("PATH", os.defpath).split(":"):
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                os.execve(os.path.join(folder, argv[0]), argv, env)
        raise OSError("the container has no such program")

    def _write_own(self, name: str, text: str) -> None:
        with open(os.open(f"self/{name}", os.O_WRONLY, dir_fd=self._node_proc), "wb", buffering=0) as file:
            file.write(text.encode())


def open_regular(path: str) -> BinaryIO:
    """Open a regular file. Raise `OSError` for a FIFO or a device, whose reader could wait forever."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a regular file")
    return open(descriptor, "rb")


def _find_user(wanted: str) -> tuple[int, int, list[int], str]:
    """The uid, gid, groups and home for a name or number with an optional `:group`.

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
        return int(uid), int(gid), [], home
    groups = {gid, *(row[2] for row in _table("group", 4) if name in row[3].split(","))}
    return int(uid), int(gid), sorted(map(int, groups)), home


def _table(name: str, columns: int) -> list[list[str]]:
    with suppress(OSError), open_regular(f"/etc/{name}") as file:
        rows = [line.split(":") for line in os.fsdecode(file.read(_MAX_TABLE_BYTES)).splitlines()]
        return [row for row in rows if len(row) >= columns]
    return []


_MASK = re.compile(rb"^(Cap\w+):\t(\w+)$", re.MULTILINE)


def _capabilities(process: str, kind: str) -> int:
    with open(f"{process}/status", "rb") as file:
        return int(dict(_MASK.findall(file.read()))[kind.encode()], 16)


def _open_cgroups(process: str) -> list[int]:
    """Open the files through which a process joins those cgroups of `process` that the helper is not in."""
    with open(f"{process}/cgroup", "rb") as theirs, open("/proc/self/cgroup", "rb") as ours:
        lines = set(theirs) - set(ours)
    files = []
    for line in lines:
        _, controllers, path = os.fsdecode(line).rstrip("\n").split(":", 2)
        # In cgroups v1, `tasks` moves a thread without a global lock. A unified hierarchy beside v1 has no controllers.
        file = f"{controllers.removeprefix('name=')}{path}/tasks" if controllers else f"{path}/cgroup.procs"
        with suppress(FileNotFoundError, PermissionError):
            files.append(os.open(f"{_CGROUPS}/{file}", os.O_WRONLY))
    return files
