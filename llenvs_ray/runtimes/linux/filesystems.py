"""Gives a new mount namespace a container's root filesystem and mounts.

The paths in that root are the policy's. So everything that comes from the node is opened first, and nothing is
attached until the node's own files are out of reach. No symbolic link can then lead out of the container.
"""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from llenvs_ray.runtimes.linux import kernel

_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}


class Mount(NamedTuple):
    target: str
    kind: str
    """A type of filesystem, or `bind` or `rbind`. The kinds `link` and `folder` make that and no mount."""
    source: str
    flags: int = 0
    """A sum of `kernel.MOUNT_FLAGS`."""
    options: Sequence[str] = ()
    descriptor: int | None = None
    """A detached mount to attach in place of `source`, for one that only the node daemon's mount namespace has."""


class Device(NamedTuple):
    path: str
    mode: int
    number: int


class MountPlan(NamedTuple):
    mounts: Sequence[Mount]
    devices: Sequence[Device]
    masked: Sequence[str]
    read_only: Sequence[str]


def detached(mount: Mount) -> int:
    """Make a mount that is attached nowhere yet."""
    if mount.descriptor:
        return mount.descriptor
    try:
        if mount.kind in ("bind", "rbind"):
            return kernel.clone_mount_at(mount.source, recursive=mount.kind == "rbind")
        return kernel.new_mount(mount.kind, mount.source, mount.flags, mount.options)
    except OSError as error:
        raise OSError(f"cannot mount {mount.target}: {error.strerror}") from None


def switch_root(root: int, plan: MountPlan, restored: Mapping[str, int]) -> None:
    """Make the detached mount `root` the root of this mount namespace, for every process that had the node's.

    Call this inside the container's PID, IPC and network namespaces, which its /proc, /dev/mqueue and /sys then show.
    `restored` has tmpfs mounts that are filled already, by their targets.
    """
    # /proc comes last, because a link to /proc/self/fd would lead to the mounts that are still open here.
    mounts = sorted(plan.mounts, key=lambda mount: mount.target == "/proc")
    opened = [
        restored.get(mount.target) or (mount.kind not in ("link", "folder") and detached(mount)) for mount in mounts
    ]
    kernel.pivot_root(root)
    umask = os.umask(0)
    for mount, descriptor in zip(mounts, opened, strict=True):
        if mount.kind == "link":
            os.symlink(mount.source, mount.target)
            continue
        if mount.kind == "folder":
            _make_folder(mount.target)
            continue
        _attach(descriptor, mount.target)
        if mount.flags and mount.kind in ("bind", "rbind"):
            kernel.restrict_mount(mount.target, mount.flags)
        if mount.target == "/dev" and mount.target not in restored:
            _fill_dev(plan.devices)
    os.umask(umask)
    for path in plan.read_only:
        with suppress(FileNotFoundError):
            kernel.bind(path, path, recursive=True)
            kernel.make_read_only(path)
    for path in plan.masked:
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.stat(path).st_mode):
                kernel.mount_tmpfs(path, read_only=True)
            else:
                _mask_file(path)


def _attach(mount: int, target: str) -> None:
    try:
        kernel.attach_mount_at(mount, target)
    except FileNotFoundError:
        target = os.path.realpath(target) if os.path.islink(target) else target
        if stat.S_ISDIR(os.fstat(mount).st_mode):
            _make_folder(target)
        else:
            _make_folder(os.path.dirname(target))
            os.mknod(target, stat.S_IFREG | 0o755)
        kernel.attach_mount_at(mount, target)
    os.close(mount)


def _make_folder(path: str) -> None:
    try:
        os.mkdir(path, 0o755)
    except FileExistsError:
        pass
    except FileNotFoundError:
        _make_folder(os.path.dirname(path))
        os.mkdir(path, 0o755)


def _fill_dev(devices: Sequence[Device]) -> None:
    for device in devices:
        _make_folder(os.path.dirname(device.path))
        os.mknod(device.path, device.mode, device.number)
    for path, target in _LINKS.items():
        os.symlink(target, path)


def _mask_file(path: str) -> None:
    """Cover a file with /dev/null. In a restored container a command may have removed that, or made it a link."""
    with suppress(FileNotFoundError):
        if stat.S_ISCHR(os.lstat("/dev/null").st_mode):
            kernel.bind("/dev/null", path)
            return
    os.mknod(stand_in := f"/dev/.null-{os.urandom(8).hex()}", stat.S_IFREG | 0o444)
    kernel.bind(stand_in, path)
    os.unlink(stand_in)
