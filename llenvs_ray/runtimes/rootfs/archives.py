"""The stored form of a layer's files or of a dump, written and read by GNU tar.

An archive's first member is `header.json`, with the format version. Its files are under `root/`, without their times.
"""

import json
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, StalledError, seconds_for, watched
from llenvs_ray.runtimes.programs import ENV, run

FORMAT_VERSION = 1
TAR = (
    "tar",
    "--numeric-owner",
    "--xattrs",
    "--xattrs-include=*",
    "--xattrs-exclude=*.overlay.*",
    "--xattrs-exclude=security.selinux",
)


def pack(root: Path, paths: Iterable[str], header: dict[str, Any], blobs: BlobStore) -> str:
    """Store `paths`, which start with `.`, from a directory that is itself named `root`."""
    (root.parent / "header.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **header}))
    members = ["header.json", *sorted(root.name + path[1:] for path in paths)]
    with tempfile.TemporaryFile(dir=root.parent) as listing:
        listing.write(b"\0".join(map(os.fsencode, members)))
        listing.seek(0)
        options = ("--format=posix", "--pax-option=delete=atime,delete=ctime", "--sparse", "--blocking-factor=128")
        command = [*TAR, "-c", *options, "--mtime=@0", "-C", str(root.parent), "--no-recursion", "--null", "-T", "-"]
        return blobs.put(_output(command, listing.fileno(), root.parent), ".tar")


def pack_folder(root: Path, header: dict[str, Any], blobs: BlobStore) -> str:
    return pack(root, [".", *(f"./{path.relative_to(root)}" for path in root.rglob("*"))], header, blobs)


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
    """Clear TAR_OPTIONS, because a user's own options could leave files out of a layer."""
    return ENV | {"TAR_OPTIONS": ""}


def _output(command: list[str], stdin: int, scratch: Path) -> Iterator[bytes]:
    with tempfile.TemporaryFile("w+", errors="replace", dir=scratch) as messages:
        chunks = 0
        with (
            subprocess.Popen(
                command, env=_environment(), stdin=stdin, stdout=subprocess.PIPE, stderr=messages, process_group=0
            ) as tar,
            watched(tar, "tar", SHORT_SECONDS, lambda: chunks),
        ):
            assert tar.stdout is not None
            while chunk := tar.stdout.read(2**20):
                chunks += 1
                yield chunk
            tar.wait()
        # Status 1 says that a file changed while it was read, which the caller has ruled out or marked.
        if tar.returncode not in (0, 1):
            messages.seek(0)
            raise SnapshotError(f"cannot store the changed files: {messages.read(500).strip()}")
