"""Stores and unpacks layers. A layer is one step's changes to the files.

A layer is two blobs. The archive has no times, so equal steps of different trajectories share it. The index has the
times, and what tar cannot express: removed paths, replaced directories and socket files.
"""

import json
import os
import shutil
import stat
import tarfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.rootfs import archives
from llenvs_ray.runtimes.rootfs.changes import FileChanges


@dataclass(frozen=True)
class UnpackedLayer:
    root: Path
    """A lower directory for an overlay."""
    file_digests: dict[str, str]
    links: list[tuple[int, list[str]]]
    """For each file with several hard links: its size and its paths."""
    size: int
    """The bytes of its archive."""


def archive_of(name: str, blobs: BlobStore) -> Path:
    return blobs.folder / name.partition("+")[0]


def pack(root: Path, changes: FileChanges, file_digests: Mapping[str, str], blobs: BlobStore) -> str:
    """Store the changes as a layer, and return the names of its two blobs, joined by `+`."""
    found = {}
    for path in sorted(changes.written):
        with suppress(FileNotFoundError):  # A running process has removed it.
            found[path] = os.lstat(f"{root}/{path}")
    sockets = {path: (s.st_mode, s.st_uid, s.st_gid) for path, s in found.items() if stat.S_ISSOCK(s.st_mode)}
    names = defaultdict(list)
    for path, status in found.items():
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            names[status.st_size, changes.inodes.get(path) or (status.st_dev, status.st_ino)].append(path)
    index = {
        "format_version": archives.FORMAT_VERSION,
        "files": {path: (status.st_mtime_ns, file_digests.get(path, "")) for path, status in found.items()},
        "removed": sorted(changes.removed),
        "replaced": sorted(changes.replaced),
        "sockets": sockets,
        "links": [(size, paths) for (size, _), paths in names.items() if len(paths) > 1],
    }
    archive = archives.pack(root, found.keys() - sockets.keys(), {}, blobs)
    return f"{archive}+{blobs.put([json.dumps(index).encode()], '.json')}"


def unpack(name: str, blobs: BlobStore, folder: Path, xattr_prefix: str) -> tuple[UnpackedLayer, int]:
    """Unpack a layer as an overlay's lower directory. Return it with roughly the bytes that it takes."""
    archive, index_file = map(blobs.verified, name.split("+"))
    index, root = _read_index(index_file), folder / "root"

    # Whiteouts and opaque directories are made first, while no symbolic link exists that could redirect a path.
    def place(path: str) -> Path:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        return root / path

    for path in index["replaced"]:
        place(path).mkdir(exist_ok=True)
        os.setxattr(place(path), f"{xattr_prefix}opaque", b"y")
    for path in index["removed"]:
        os.mknod(place(path), stat.S_IFCHR, 0)
    return (layer := _fill(root, archive, index)), layer.size


def apply(files: Sequence[Path], root: Path) -> UnpackedLayer:
    """Change a plain directory named `root` as a layer would. `files` are its two blobs."""
    archive, index = files[0], _read_index(files[1])
    with tarfile.open(archive, "r:") as members:
        folders = {"." + member.name.removeprefix("root") for member in members if member.isdir()}
    gone = {*index["removed"], *index["replaced"]}
    # Parents come first and are all listed, so no symbolic link is left on the way to a path.
    for path in sorted(gone | index["files"].keys(), key=lambda path: path.split("/")):
        if (file := root / path).is_symlink() or not file.is_dir():
            file.unlink(missing_ok=True)
        elif path in gone or path not in folders:
            shutil.rmtree(file)
    return _fill(root, archive, index)


def _read_index(file: Path) -> dict[str, Any]:
    index: dict[str, Any] = json.loads(file.read_bytes())
    archives.check_version(index, file)
    for path in (*index["files"], *index["removed"], *index["replaced"], *index["sockets"]):
        if os.path.isabs(path) or ".." in path.split("/"):
            raise SnapshotError(f"layer {file.name} names a path outside the container")
    return index


def _fill(root: Path, archive: Path, index: dict[str, Any]) -> UnpackedLayer:
    for path, (mode, uid, gid) in index["sockets"].items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(root / path, stat.S_IFSOCK)
        os.chown(root / path, uid, gid)
        os.chmod(root / path, stat.S_IMODE(mode))
    archives.unpack(archive, root.parent)
    for path, (modified, _) in index["files"].items():
        os.utime(f"{root}/{path}", ns=(modified, modified), follow_symlinks=False)
    file_digests = {path: digested for path, (_, digested) in index["files"].items()}
    return UnpackedLayer(root, file_digests, index["links"], archive.stat().st_size)


def relink(mount: Path, stack: Sequence[UnpackedLayer]) -> None:
    """Recreate hard links in the upper directory. In a lower one, a write to one name would not reach the others.

    This copies the files, so a start takes longer when there are many. `stack` is newest first.
    """
    groups = [
        [path for path in paths if not any(path in later.file_digests for later in stack[:depth])]
        for depth, layer in enumerate(stack)
        for _, paths in layer.links
    ]
    root = mount.resolve()
    for paths in groups:
        files = [file for path in paths if (file := root / path).is_file() and file.resolve() == file]
        if len(files) > 1:
            for file in files[1:]:
                parent = file.parent.stat()
                file.unlink()
                os.link(files[0], file)
                os.utime(file.parent, ns=(parent.st_atime_ns, parent.st_mtime_ns))
