"""Has CRIU dump a running container. This is a request to the fork server."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import NamedTuple

from llenvs_ray.core.errors import DumpRefusedError
from llenvs_ray.runtimes.criu import mapped_inodes, network_lock, rpc, system_v
from llenvs_ray.runtimes.criu.interception import CallHandler, Interceptor
from llenvs_ray.runtimes.forkserver.link import Descriptor, Link
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.linux.namespaces import ContainerNamespaces

_MOST_DELETED_BYTES = 2**28


class DumpOptions(NamedTuple):
    tcp_established: bool
    tcp_close: bool
    file_locks: bool

    @property
    def flags(self) -> list[str]:
        chosen = [f"--{name.replace('_', '-')}" for name, is_on in self._asdict().items() if is_on]
        return [*chosen, "--leave-running", f"--ghost-limit={_MOST_DELETED_BYTES}"]


def dump(link: Link, pid: int, call: rpc.CriuCall, tmpfs: Sequence[str]) -> None:
    """Dump the container whose first process is `pid`.

    This sends two messages while the processes are stopped, and waits for the answer to each. The first comes before
    CRIU changes a process, and is answered with a `LockNeed`. The second comes after the dump, and holds a mount of
    each of the `tmpfs` folders.
    """
    container = ContainerNamespaces(pid, node_proc := os.open("/proc", os.O_DIRECTORY))
    is_rootless = container.join("user")
    container.join("ipc", "uts", "net", "cgroup", "time")
    kernel.refuse_tracing()
    has_system_v = system_v.is_in_use()
    handlers: list[CallHandler] = [system_v.redirect_link] if is_rootless and has_system_v else []
    if is_rootless and mapped_inodes.differ_from_stat(pid, node_proc):
        handlers.append(mapped_inodes.correct_listing)
    interceptor = Interceptor(node_proc, handlers) if handlers else None
    if has_system_v:
        os.unshare(os.CLONE_NEWIPC)  # CRIU stores a namespace's objects only if it is outside it.
    container.join("pid")
    kernel.unshare_mounts()
    node_mounts = os.open("/proc/self/ns/mnt", os.O_RDONLY)

    # Without the mounts below them, these copies show only the tmpfs's own files.
    container.enter_root()
    saved = [Descriptor(kernel.clone_mount_at(folder, recursive=False)) for folder in tmpfs]
    proc = kernel.clone_mount_at("/proc", recursive=True)

    # CRIU starts in the container's mount namespace, but on the node's root directory with the container's /proc.
    os.setns(node_mounts)
    kernel.attach_mount_at(proc, "/proc")
    node_root = os.open("/", os.O_DIRECTORY)
    container.join("mnt")
    os.fchdir(node_root)
    os.chroot(".")

    stages = rpc.notifications(
        call, rpc.DUMP, kernel.fork_sharing_root, interceptor.report_calls if interceptor else None
    )
    need = None
    with closing(interceptor) if interceptor else nullcontext(), closing(stages), ExitStack() as lock:
        for stage, _ in stages:
            if stage == "pre-dump":
                os.fchdir(container.root)
                os.chroot(".")
                os.fchdir(os.open(call.work.lstrip("/"), os.O_DIRECTORY, dir_fd=node_root))
            elif stage == "query-ext-files" and not need:
                link.send(None)
                lock.enter_context(network_lock.locked(need := link.receive()))
            elif stage == "post-dump":
                if not need:
                    raise DumpRefusedError("this CRIU is too old; run `llenvs-ray setup`")
                lock.close()
                link.send(saved)
                link.receive()
