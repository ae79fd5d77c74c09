"""The named volumes and the writable bind mounts of one rollout.

They are folders of a root filesystem that has no image, so they are stored as layers and shared by copies, as a
container's own files are.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.deadlines import LONG_SECONDS
from llenvs_ray.runtimes.forkserver.link import Descriptor
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.linux.confinement import User
from llenvs_ray.runtimes.linux.filesystems import Mount
from llenvs_ray.runtimes.programs import output_of, run

_MOST_LINKS = 40
_FLAGS = kernel.MOUNT_FLAGS["nosuid"] | kernel.MOUNT_FLAGS["nodev"]


class ServiceMount(NamedTuple):
    """A `tasks.services.Mount`, which the node daemon cannot import."""

    kind: Literal["volume", "bind", "tmpfs"]
    source: str
    target: str
    read_only: bool


class ServiceFiles(NamedTuple):
    """What one service mounts."""

    mounts: Sequence[Mount]
    """Parents come first. A descriptor stands for the source, and `cloned` makes a mount of it."""
    stored: Mapping[str, str]
    """For each mount point whose files are part of a snapshot, its path in the volumes' root filesystem."""


class Volumes:
    def __init__(
        self, daemon: NodeDaemon, name: str, task_folder: Path, mounts: Sequence[ServiceMount], *, is_copy: bool
    ) -> None:
        """`name` is that of the root filesystem, and `mounts` are those of all services."""
        self._daemon, self._name, self._task_folder, self._is_copy = daemon, name, task_folder, is_copy
        self._path = daemon.roots[name].path.resolve()
        binds = [mount for mount in mounts if mount.kind == "bind"]
        # If a service can write to the task's files, all see a private copy, which no other rollout does.
        self._copies_binds = not all(mount.read_only for mount in binds)
        self._descriptors: list[Descriptor] = []
        self._sources: list[tuple[str, Descriptor]] = []
        if self._copies_binds and not is_copy:
            copy_task_files(task_folder, {mount.source for mount in binds}, self._path / "binds")

    def open_for(self, mounts: Sequence[ServiceMount], image: Path, user: User | str) -> ServiceFiles:
        """Make a service's mounts, and fill its empty volumes from its image.

        Call this for all services before any starts, because a running one could replace a source with a link.
        """
        made, stored = [], {}
        for mount in mounts:
            target, flags = _resolve_in(image, mount.target), kernel.MOUNT_FLAGS["ro"] * mount.read_only
            if mount.kind == "tmpfs":
                made.append(Mount(target, "tmpfs", "tmpfs", flags | _FLAGS))
                continue
            if mount.kind == "bind" and not self._copies_binds:
                made.append(
                    Mount(target, "bind", mount.source, flags, descriptor=self._hold(self._task_folder / mount.source))
                )
                continue
            stored[target] = path = os.path.normpath(f"{mount.kind}s/{mount.source}")
            if mount.kind == "volume" and not self._is_copy:
                _fill(self._path / path, image / target.lstrip("/"), user)
            if (source := self._path / path).resolve() != source:
                raise RuntimeCallError(f"{mount.source} is a symbolic link, and so cannot be mounted.")
            self._sources.append((path, descriptor := self._hold(source)))
            made.append(Mount(target, "bind", path, flags | _FLAGS, descriptor=descriptor))
        return ServiceFiles(sorted(made, key=lambda mount: mount.target.count("/")), stored)

    def capture(self, blobs: BlobStore, mapped: Iterable[str]) -> tuple[str, ...]:
        """Store what has changed, and return all layers. `mapped` are the files that can be written through memory."""
        for path, descriptor in self._sources:
            source = self._path / path
            if not (
                source.resolve() == source and source.exists() and os.path.samestat(source.stat(), os.fstat(descriptor))
            ):
                raise RuntimeCallError(f"a service mounts {path.partition('/')[2]}, which has been moved or replaced")
        return self._daemon.capture_files(self._name, blobs, 0, mapped).layers if self._sources else ()

    def copy_up_open_files(self, paths: Iterable[str]) -> None:
        if self._sources:
            self._daemon.roots[self._name].copy_up_open_files(paths)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _hold(self, source: Path) -> Descriptor:
        try:
            self._descriptors.append(Descriptor(os.open(source, os.O_PATH)))
        except OSError as error:
            raise RuntimeCallError(f"{source.name} cannot be mounted: {error.strerror}.") from None
        return self._descriptors[-1]


def cloned(mount: Mount, stack: ExitStack) -> Mount:
    """Replace a source's descriptor with a detached mount of it, which is closed with `stack`."""
    if not mount.descriptor:
        return mount
    stack.callback(os.close, made := kernel.clone_mount_at(f"/proc/self/fd/{mount.descriptor:d}", recursive=False))
    return mount._replace(descriptor=Descriptor(made))


def copy_task_files(folder: Path, paths: Iterable[str], target: Path) -> None:
    """Copy `paths` from `folder` to the new folder `target`. A path that does not exist becomes an empty directory."""
    target.mkdir(parents=True)
    for path in sorted(paths):
        if not (folder / path).exists():
            (target / path).mkdir(parents=True, exist_ok=True)
        elif run(["cp", "-a", "--parents", "--", path, str(target)], LONG_SECONDS, cwd=folder).returncode:
            raise RuntimeCallError(f"Cannot copy {folder}/{path} to the scratch folder.")


def _fill(volume: Path, in_image: Path, user: User | str) -> None:
    """As under Podman, a volume belongs to its first service's user, unless an image has a directory at its place."""
    if not volume.exists():
        volume.mkdir(parents=True)
        volume.chmod(0o755)
        if isinstance(user, User):
            os.chown(volume, user.uid, user.gid)
    if in_image.is_dir() and not any(volume.iterdir()):
        output_of(["cp", "-a", "--no-preserve=context", f"{in_image}/.", str(volume)])


def _resolve_in(image: Path, path: str) -> str:
    """Follow the symbolic links in `path` as a process of that image would, so that none leads to the node's files."""
    done, pending, links = PurePosixPath("/"), path.split("/")[::-1], 0
    while pending:
        place = done.parent if (name := pending.pop()) == ".." else done / name
        if not (file := image / place.relative_to("/")).is_symlink():
            done = place
        elif (links := links + 1) > _MOST_LINKS:
            raise RuntimeCallError(f"The mount point {path} is a loop of symbolic links.")
        else:
            pending += (target := os.readlink(file)).split("/")[::-1]
            done = PurePosixPath("/") if target.startswith("/") else done
    return str(done)
