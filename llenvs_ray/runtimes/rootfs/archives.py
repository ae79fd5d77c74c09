"""The stored form of a layer's files or of a dump, which is a tar archive. GNU tar unpacks it.

An archive's first member is `header.json`, with the format version. Its files are under `root/`, without their times.
"""

import json
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.deadlines import StalledError, raise_if_unwanted, seconds_for
from llenvs_ray.runtimes.programs import ENV, run
from llenvs_ray.runtimes.rootfs import tar_format
from llenvs_ray.runtimes.rootfs.file_copies import SourceFile, read_files, statuses_of

FORMAT_VERSION = 1
TAR = (
    "tar",
    "--numeric-owner",
    "--xattrs",
    "--xattrs-include=*",
    "--xattrs-exclude=*.overlay.*",
    "--xattrs-exclude=security.selinux",
)


def pack(files: Iterable[SourceFile], header: dict[str, Any], blobs: BlobStore) -> str:
    """Store the files as an archive, and return its blob's name."""

    def chunks() -> Iterator[bytes]:
        yield tar_format.text_member("header.json", json.dumps({"format_version": FORMAT_VERSION, **header}).encode())
        for file in files:
            for chunk in tar_format.file_member("root", file):
                raise_if_unwanted("Storing a snapshot")
                yield chunk
        yield tar_format.END

    return blobs.put(chunks(), ".tar")


def pack_folder(root: Path, header: dict[str, Any], blobs: BlobStore) -> str:
    paths = [".", *(f"./{path.relative_to(root)}" for path in root.rglob("*"))]
    return pack(read_files(statuses_of(root, paths), lambda _: root), header, blobs)


def check_version(content: dict[str, Any], file: Path) -> None:
    if content.get("format_version") != FORMAT_VERSION:
        raise SnapshotError(f"{file.name} has format {content.get('format_version')}; upgrade llenvs-ray to read it")


def unpack_folder(name: str, blobs: BlobStore, folder: Path) -> tuple[Path, int]:
    return (folder / "root").absolute(), unpack(blobs.verified(name), folder)


def unpack(archive: Path, folder: Path) -> int:
    """Extract an archive into `folder`, and return the archive's size."""
    with tarfile.open(archive, "r|") as members:
        first = members.next()
        content = members.extractfile(first) if first else None
        check_version(json.load(content) if content else {}, archive)
    options = ("--same-owner", "--same-permissions", "--delay-directory-restore", "--touch", "--blocking-factor=128")
    command = [*TAR, "-x", *options, "-C", str(folder), "-f", str(archive)]
    try:
        done = run(command, seconds_for(archive.stat().st_size), env=_environment())
    except StalledError as error:
        raise SnapshotError(f"cannot unpack {archive.name}: {error}") from error
    if done.returncode:
        raise SnapshotError(f"cannot unpack {archive.name}: {done.stderr[:500].strip()}")
    return archive.stat().st_size


def _environment() -> dict[str, str]:
    """A user's own TAR_OPTIONS could leave files out of a layer, and a locale could change the bytes of their names."""
    return ENV | {"TAR_OPTIONS": "", "LC_ALL": "C"}
