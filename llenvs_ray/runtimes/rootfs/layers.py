"""Stores and unpacks layers. A layer is one step's changes to the files.

A layer is two blobs. The archive has no times, so equal steps of different trajectories share it. The index has the
times, and what tar cannot express: removed paths, replaced directories and socket files.
"""

import json
import os
import shutil
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.rootfs import archives, contents
from llenvs_ray.runtimes.rootfs.changes import FileChanges
from llenvs_ray.runtimes.rootfs.file_copies import SourceFile, TreeWriter, read_files, statuses_of
from llenvs_ray.runtimes.rootfs.opaque import make_opaque


@dataclass(frozen=True)
class UnpackedLayer:
    root: Path
    """A lower directory for an overlay."""
    file_digests: dict[str, str]
    links: list[tuple[int, list[str]]]
    """For each file with several hard links: its size and its paths."""
    size: int
    """The bytes of its archive."""


@dataclass(frozen=True)
class PackedLayer:
    """A layer that was just stored. Its other fields are those of `UnpackedLayer`."""

    name: str
    """The names of its two blobs, joined by `+`."""
    file_digests: dict[str, str]
    links: list[tuple[int, list[str]]]
    size: int


def archive_of(name: str, blobs: BlobStore) -> Path:
    return blobs.folder / name.partition("+")[0]


def pack(
    root: Path,
    changes: FileChanges,
    known_digests: Mapping[str, str],
    blobs: BlobStore,
    statuses: Mapping[str, os.stat_result] | None = None,
    writer: TreeWriter | None = None,
) -> PackedLayer:
    """Store the changes as a layer. The same read of a file gives its digest, unless known, and a copy to `writer`.

    `statuses` are those of the written paths, if the caller has them already.
    """
    files: dict[str, tuple[int, str]] = {}
    sockets: dict[str, tuple[int, int, int]] = {}
    links: dict[str, tuple[int, list[str]]] = {}

    def root_of(path: str) -> Path:
        return changes.sources.get(path, root)

    def recorded(sources: Iterable[SourceFile]) -> Iterator[SourceFile]:
        for file in sources:
            path, status = file.path, file.status
            get_digest = None if path in known_digests else contents.digest_while_read(root_of(path), file)
            yield file
            modified = files[file.first_name][0] if file.first_name else status.st_mtime_ns
            files[path] = modified, get_digest() if get_digest else known_digests[path]
            if stat.S_ISSOCK(status.st_mode):
                sockets[path] = status.st_mode, status.st_uid, status.st_gid
            elif file.first_name and stat.S_ISREG(status.st_mode):
                links.setdefault(file.first_name, (status.st_size, [file.first_name]))[1].append(path)

    with (
        closing(read_files(statuses or statuses_of(root, changes.written), root_of, changes.inodes)) as read,
        closing(writer.copying(read) if writer else read) as copied,
    ):
        archive = archives.pack(recorded(copied), {}, blobs)
    index = {
        "format_version": archives.FORMAT_VERSION,
        "files": files,
        "removed": sorted(changes.removed),
        "replaced": sorted(changes.replaced),
        "sockets": sockets,
        "links": (groups := [links[path] for path in sorted(links)]),
    }
    name = f"{archive}+{blobs.put([json.dumps(index).encode()], '.json')}"
    file_digests = {path: digest for path, (_, digest) in files.items()}
    return PackedLayer(name, file_digests, groups, archive_of(name, blobs).stat().st_size)


def unpack(name: str, blobs: BlobStore, folder: Path, xattr_prefix: str) -> UnpackedLayer:
    """Unpack a layer as an overlay's lower directory."""
    archive, index_file = map(blobs.verified, name.split("+"))
    index, root = _read_index(index_file), folder / "root"

    # Whiteouts and opaque directories are made first, while no symbolic link exists that could redirect a path.
    def place(path: str) -> Path:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        return root / path

    for path in index["replaced"]:
        place(path).mkdir(exist_ok=True)
        make_opaque(place(path), xattr_prefix)
    for path in index["removed"]:
        os.mknod(place(path), stat.S_IFCHR, 0)
    return _fill(root, archive, index)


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
            with folder_times_kept(root, files):
                for file in files[1:]:
                    file.unlink()
                    os.link(files[0], file)


@contextmanager
def folder_times_kept(root: Path, files: Iterable[Path]) -> Iterator[None]:
    """Undo the block's effect on the times of the files' directories. Under fuse-overlayfs, even a copy-up has one."""
    before = {folder: folder.stat() for file in files for folder in file.parents if folder.is_relative_to(root)}
    yield
    for folder, status in before.items():
        os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
