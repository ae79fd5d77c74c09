"""Joins the namespaces and cgroups of a running container."""

import os
from contextlib import suppress

from llenvs_ray.runtimes.linux import kernel

KINDS = ("user", "pid", "ipc", "uts", "net", "cgroup", "time", "mnt")
_CGROUPS = "/sys/fs/cgroup"


class ContainerNamespaces:
    """Open handles on a container, which stay usable after this process has left the node's root directory."""

    def __init__(self, pid: int, node_proc: int) -> None:
        """`pid` is the container's first process, and `node_proc` is the node's `/proc` as an open directory."""
        self._pid, self._node_proc = pid, node_proc
        self.root = os.open(f"{pid}/root", os.O_DIRECTORY, dir_fd=node_proc)
        self._foreign: dict[str, int] = {}
        for kind in KINDS:
            with suppress(FileNotFoundError):  # An older kernel has no time namespaces.
                ours = os.stat(f"self/ns/{kind}", dir_fd=node_proc)
                if not os.path.samestat(os.stat(f"{pid}/ns/{kind}", dir_fd=node_proc), ours):
                    self._foreign[kind] = os.open(f"{pid}/ns/{kind}", os.O_RDONLY, dir_fd=node_proc)

    def join(self, *kinds: str) -> bool:
        """Return whether any was another one. For the PID namespace, this only moves later children."""
        namespaces = [self._foreign[kind] for kind in kinds if kind in self._foreign]
        for namespace in namespaces:
            os.setns(namespace)
        return bool(namespaces)

    def enter_root(self) -> None:
        """Move to the container's mount namespace and root directory."""
        self.join("mnt")
        os.fchdir(self.root)
        os.chroot(".")

    def open_cgroups(self) -> list[int]:
        """Open the files for `join_cgroups` in the node's /sys, of the cgroups that this process is not in."""
        theirs, ours = (
            set(kernel.read_file(f"{who}/cgroup", self._node_proc).splitlines()) for who in (self._pid, "self")
        )
        files = []
        for line in theirs - ours:
            _, controllers, path = line.split(":", 2)
            folder = f"{_CGROUPS}/{controllers.removeprefix('name=')}{path}"
            with suppress(FileNotFoundError, PermissionError):  # A unified hierarchy beside v1 has no controllers.
                files.append(os.open(members_file(folder, is_v1=bool(controllers)), os.O_WRONLY))
        return files


def members_file(cgroup: str, *, is_v1: bool) -> str:
    """Return the file through which a process joins a cgroup. In v1, `tasks` spares it a lock that takes long."""
    return f"{cgroup}/tasks" if is_v1 else f"{cgroup}/cgroup.procs"


def join_cgroups(files: list[int]) -> None:
    for file in files:
        with suppress(PermissionError):  # Without root, Podman's own exec cannot always join them either.
            os.write(file, b"0")
