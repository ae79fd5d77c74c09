"""An unpacked dump, made ready to be restored without changing the container's files.

To give a process a deleted file or directory again, CRIU creates it at its old path, opens it and removes it. Left to
itself it would remove a directory that has since been made at that path, leave behind parents that it had to create,
and change the times of the directories that it worked in.
"""

import os
import stat
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.launchers.runc import criu_images
from llenvs_ray.runtimes.rootfs import archives

# The numbers of fields in CRIU's messages.
_FILE_ID, _FILE_REGULAR, _REGULAR_NAME = 2, 3, 6
_REMAP_FILE_ID, _REMAP_GHOST_ID, _REMAP_KIND, _GHOST_MODE = 1, 2, 3, 3
_INVENTORY_TCP_CLOSE = 10
_KIND_GHOST = 1
_IN_MEMORY = (PurePosixPath("/dev/shm"), PurePosixPath("/dev"))
"""CRIU fills these tmpfs mounts itself, so their contents cannot be inspected before the restore."""


@dataclass(frozen=True)
class UnpackedDump:
    folder: Path
    open_paths: frozenset[str]
    """The paths of the files that the dumped processes have open or mapped."""
    touched: frozenset[PurePosixPath]
    """The directories in which CRIU makes and removes entries as it restores."""
    closes_tcp: bool
    """Whether the dump was taken with `tcp_close`.

    The restore follows this and not the restoring job, because the snapshot's fidelity was judged by it.
    """


def unpack(name: str, blobs: BlobStore, root: Path, folder: Path) -> tuple[UnpackedDump, int]:
    """Return the dump and the bytes that it takes. `root` holds the files that the dump was taken on."""
    folder, size = archives.unpack_folder(name, blobs, folder)
    try:
        return _prepare(folder, root.resolve()), size
    except (ValueError, LookupError, StopIteration) as error:
        raise SnapshotError(f"the dump is in a form that this llenvs-ray cannot read ({error!r})") from error


def _prepare(folder: Path, root: Path) -> UnpackedDump:
    entries = list(criu_images.entries(folder / "files.img"))
    files = {criu_images.number(entry, _FILE_ID): entry for entry in entries if _FILE_REGULAR in entry}
    paths = {number: _path(entry) for number, entry in files.items()}
    ghosts = {
        criu_images.number(remap, _REMAP_FILE_ID): criu_images.number(remap, _REMAP_GHOST_ID)
        for remap in criu_images.entries(folder / "remap-fpath.img")
        if criu_images.number(remap, _REMAP_KIND) == _KIND_GHOST
    }
    # Without a /tmp, CRIU makes its temporary directories in /.
    touched = set() if _is_directory(root, PurePosixPath("/tmp")) else {PurePosixPath("/")}
    for number, ghost in ghosts.items():
        path, mode = (
            paths[number],
            criu_images.number(next(criu_images.entries(folder / f"ghost-file-{ghost:x}.img")), _GHOST_MODE),
        )
        if mount := next((mount for mount in _IN_MEMORY if path.is_relative_to(mount)), None):
            parent, is_in_the_way = mount, stat.S_ISDIR(mode)
        else:
            touched.add(parent := next(above for above in path.parents if _is_directory(root, above)))
            is_taken = os.path.lexists(_within(root, parent / path.relative_to(parent).parts[0]))
            if stat.S_ISDIR(mode):
                is_shared = any(paths[other].is_relative_to(path) for other in ghosts if ghosts[other] != ghost)
                is_in_the_way = is_taken or is_shared or parent != path.parent
            else:  # CRIU copes with a file whose name is taken or whose parents are missing, but not with both.
                is_in_the_way = is_taken and parent != path.parent
        if is_in_the_way:
            _rename(files[number], parent / f"{path.name[:50]}.deleted-{ghost:x}")
    if ghosts:
        criu_images.rewrite(folder / "files.img", entries)
    open_paths = frozenset(f".{path}" for number, path in paths.items() if number not in ghosts)
    closes_tcp = criu_images.number(next(criu_images.entries(folder / "inventory.img")), _INVENTORY_TCP_CLOSE)
    return UnpackedDump(folder, open_paths, frozenset(touched), bool(closes_tcp))


def _path(entry: criu_images.CriuMessage) -> PurePosixPath:
    return PurePosixPath(
        os.fsdecode(criu_images.data(criu_images.decode(criu_images.data(entry, _FILE_REGULAR)), _REGULAR_NAME))
    )


def _rename(entry: criu_images.CriuMessage, path: PurePosixPath) -> None:
    regular = criu_images.decode(criu_images.data(entry, _FILE_REGULAR))
    regular[_REGULAR_NAME] = [os.fsencode(path)]
    entry[_FILE_REGULAR] = [criu_images.encode(regular)]


def _within(root: Path, path: PurePosixPath) -> Path:
    return root / path.relative_to("/")


def _is_directory(root: Path, path: PurePosixPath) -> bool:
    """Return whether `path` is a directory that is reached through no symbolic link."""
    return os.path.realpath(place := _within(root, path)) == str(place) and place.is_dir()
