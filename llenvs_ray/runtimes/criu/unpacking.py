"""An unpacked dump, made ready to be restored without changing the container's files.

To give a process a deleted file or directory again, CRIU creates it at its old path, opens it and removes it. Left to
itself it would remove a directory that has since been made at that path, leave behind parents that it had to create,
and change the times of the directories that it worked in.
"""

import json
import os
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.criu import fields, images, runc_dumps
from llenvs_ray.runtimes.criu.mount_points import MountedFolders, locate
from llenvs_ray.runtimes.criu.network_lock import LockNeed
from llenvs_ray.runtimes.criu.restoring import RestoreRequest
from llenvs_ray.runtimes.criu.rpc import CriuCall
from llenvs_ray.runtimes.programs import which
from llenvs_ray.runtimes.rootfs import archives
from llenvs_ray.runtimes.sessions import SOCKETS

CONTAINER_RECORD = "container.json"
"""A file beside a dump's images, about the parts of the container that CRIU does not store."""

_CLOCKS = {time.CLOCK_MONOTONIC: fields.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME: fields.CLOCK_BOOTTIME}
_IN_MEMORY = (PurePosixPath("/dev/shm"), PurePosixPath("/dev"))
"""These tmpfs mounts are filled anew for each restore, so their contents cannot be inspected beforehand."""


@dataclass(frozen=True)
class UnpackedDump:
    folder: Path
    size: int
    open_paths: frozenset[str]
    """The paths of the files that the dumped processes have open or mapped."""
    touched: frozenset[PurePosixPath]
    """The directories in which CRIU makes and removes entries as it restores."""
    closes_tcp: bool
    """Whether the dump was taken with `tcp_close`.

    The restore follows this and not the restoring job, because the snapshot's fidelity was judged by it.
    """
    has_filter: bool
    """Whether the processes are under a seccomp filter."""
    tmpfs: dict[str, str]
    clocks: dict[int, int]
    last_pid: int
    lock_need: LockNeed

    def request(self, session: str, container_folder: Path) -> RestoreRequest:
        flags = ["--tcp-established", "--file-locks", *["--tcp-close"] * self.closes_tcp]
        call = criu_call(session, self.folder, container_folder / "criu", flags)
        extract = [_program("tar"), *archives.TAR[1:], "-x", "--same-owner", "--same-permissions", "-f"]
        tmpfs = {target: str(self.folder / name) for target, name in self.tmpfs.items()}
        return RestoreRequest(
            call, extract, tmpfs, list(map(str, self.touched)), self.clocks, self.last_pid, self.lock_need
        )


def criu_call(session: str, images_folder: Path, work: Path, flags: Sequence[str]) -> CriuCall:
    work.mkdir(exist_ok=True)
    return CriuCall(_program("criu"), str(SOCKETS / session), str(images_folder), str(work.resolve()), flags)


def unpack(name: str, blobs: BlobStore, mounted: MountedFolders, folder: Path) -> tuple[UnpackedDump, int]:
    """Return the dump and the bytes that it takes. `mounted` holds the files that the dump was taken on."""
    folder, size = archives.unpack_folder(name, blobs, folder)
    try:
        return _prepare(folder, size, mounted), size
    except (ValueError, LookupError, StopIteration) as error:
        raise SnapshotError(f"the dump is in a form that this llenvs-ray cannot read ({error!r})") from error


def _prepare(folder: Path, size: int, mounted: MountedFolders) -> UnpackedDump:
    entries = list(images.entries(folder / "files.img"))
    files = {images.number(entry, fields.FILE_ID): entry for entry in entries if fields.FILE_REGULAR in entry}
    paths = {number: _path(entry) for number, entry in files.items()}
    ghosts = {
        images.number(remap, fields.REMAP_FILE_ID): images.number(remap, fields.REMAP_GHOST_ID)
        for remap in images.entries(folder / "remap-fpath.img")
        if images.number(remap, fields.REMAP_KIND) == fields.KIND_GHOST
    }
    touched = set()
    for number, ghost in ghosts.items():
        path, mode = (
            paths[number],
            images.number(next(images.entries(folder / f"ghost-file-{ghost:x}.img")), fields.GHOST_MODE),
        )
        if mount := next((mount for mount in _IN_MEMORY if path.is_relative_to(mount)), None):
            parent, is_in_the_way = mount, stat.S_ISDIR(mode)
        else:
            touched.add(parent := next(above for above in path.parents if _is_directory(mounted, above)))
            is_taken = os.path.lexists(locate(mounted, parent / path.relative_to(parent).parts[0]))
            if stat.S_ISDIR(mode):
                is_shared = any(paths[other].is_relative_to(path) for other in ghosts if ghosts[other] != ghost)
                is_in_the_way = is_taken or is_shared or parent != path.parent
            else:  # CRIU copes with a file whose name is taken or whose parents are missing, but not with both.
                is_in_the_way = is_taken and parent != path.parent
        if is_in_the_way:
            _rename(files[number], parent / f"{path.name[:50]}.deleted-{ghost:x}")
    if ghosts:
        images.rewrite(folder / "files.img", entries)
    open_paths = frozenset(f".{path}" for number, path in paths.items() if number not in ghosts)
    is_ours = (folder / CONTAINER_RECORD).exists()
    record = json.loads((folder / CONTAINER_RECORD).read_bytes()) if is_ours else runc_dumps.container_record(folder)
    if any(Path(name).name != name for name in record["tmpfs"].values()):
        raise ValueError("it names a file outside itself")
    closes_tcp = bool(images.number(_prepare_inventory(folder), fields.INVENTORY_TCP_CLOSE))
    return UnpackedDump(folder, size, open_paths, frozenset(touched), closes_tcp, clocks=_clocks(folder), **record)


def _prepare_inventory(folder: Path) -> images.CriuMessage:
    """Have CRIU make a PID namespace, and use the other namespaces that it is started in.

    It makes those in which the first process differed from CRIU itself at the dump, so this edits CRIU's own ids.
    """
    inventory, first = next(images.entries(folder / "inventory.img")), next(images.entries(folder / "ids-1.img"))
    own = images.decode(images.data(inventory, fields.INVENTORY_OWN_IDS))
    own |= {field: first[field] for field in fields.NAMESPACES_BUT_PID_AND_IPC if field in first}
    own[fields.PID_NAMESPACE] = [1 + max(images.number(ids, field) for ids in (own, first) for field in ids)]
    inventory |= {
        fields.INVENTORY_OWN_IDS: [images.encode(own)],
        fields.INVENTORY_NETWORK_LOCK: [fields.NO_NETWORK_LOCK],
    }
    images.rewrite(folder / "inventory.img", [inventory])
    return inventory


def _clocks(folder: Path) -> dict[int, int]:
    found = {}
    for entry in (entry for image in folder.glob("timens-*.img") for entry in images.entries(image)):
        for clock, field in _CLOCKS.items():
            moment = images.decode(images.data(entry, field))
            found[clock] = images.number(moment, fields.TIME_SECONDS) * 10**9 + images.number(
                moment, fields.TIME_NANOSECONDS
            )
    return found


def _program(name: str) -> str:
    if not (path := which(name)):
        raise SnapshotError(f"{name} is not installed")
    return path


def _path(entry: images.CriuMessage) -> PurePosixPath:
    return PurePosixPath(
        os.fsdecode(images.data(images.decode(images.data(entry, fields.FILE_REGULAR)), fields.REGULAR_NAME))
    )


def _rename(entry: images.CriuMessage, path: PurePosixPath) -> None:
    regular = images.decode(images.data(entry, fields.FILE_REGULAR))
    regular[fields.REGULAR_NAME] = [os.fsencode(path)]
    entry[fields.FILE_REGULAR] = [images.encode(regular)]


def _is_directory(mounted: MountedFolders, path: PurePosixPath) -> bool:
    """Return whether `path` is a directory that is reached through no symbolic link."""
    return os.path.realpath(place := locate(mounted, path)) == str(place) and place.is_dir()
