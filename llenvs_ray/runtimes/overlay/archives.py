"""The stored form of a layer or a memory image, written and read by GNU tar.

An archive's first member is `header.json`, with the format version. Its files are under `root/`. A layer's header also
lists what tar cannot say: removed paths, replaced directories and socket files.
"""

import json
import os
import stat
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.overlay.changes import Changes

FORMAT_VERSION = 1
_TAR = (
    "tar",
    "--numeric-owner",
    "--xattrs",
    "--xattrs-include=*",
    "--xattrs-exclude=*.overlay.*",
    "--xattrs-exclude=security.selinux",
)


def pack_layer(root: Path, changes: Changes, blobs: Blobs, sockets: Iterable[str]) -> str:
    owners = {path: os.lstat(root / path) for path in sockets}
    header = {
        "removed": sorted(changes.removed),
        "replaced": sorted(changes.replaced),
        "sockets": {path: (s.st_mode, s.st_uid, s.st_gid, s.st_mtime_ns) for path, s in owners.items()},
    }
    return pack(root, changes.written - owners.keys(), header, blobs)


def unpack_layer(archive: Path, folder: Path, xattr_prefix: str) -> None:
    """Make `folder/root` a lower directory of an overlay."""
    header = read_header(archive)

    # These come first: no symbolic link exists yet to lead them astray, and tar then sets their parents' times.
    def place(path: str) -> Path:
        if os.path.isabs(path) or ".." in path.split("/"):
            raise SnapshotError(f"layer {archive.name} names a path outside the container")
        target = folder / "root" / path
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    for path in header["replaced"]:
        place(path).mkdir(exist_ok=True)
        os.setxattr(place(path), f"{xattr_prefix}opaque", b"y")
    for path in header["removed"]:
        os.mknod(place(path), stat.S_IFCHR, 0)
    for path, (mode, uid, gid, modified) in header["sockets"].items():
        os.mknod(place(path), stat.S_IFSOCK)
        os.chown(place(path), uid, gid)
        os.chmod(place(path), stat.S_IMODE(mode))
        os.utime(place(path), ns=(modified, modified))
    unpack(archive, folder)


def pack(root: Path, paths: Iterable[str], header: dict[str, Any], blobs: Blobs) -> str:
    """Store `paths`, which start with `.`, from a directory that is itself named `root`."""
    (root.parent / "header.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **header}))
    members = ["header.json", *sorted(root.name + path[1:] for path in paths)]
    with tempfile.TemporaryFile(dir=root.parent) as listing:
        listing.write(b"\0".join(map(os.fsencode, members)))
        listing.seek(0)
        options = ("--format=posix", "--pax-option=delete=atime,delete=ctime", "--sparse", "--blocking-factor=128")
        command = [*_TAR, "-c", *options, "-C", str(root.parent), "--no-recursion", "--null", "-T", "-"]
        return blobs.put(_output(command, listing.fileno(), root.parent), ".tar")


def read_header(archive: Path) -> dict[str, Any]:
    with tarfile.open(archive, "r|") as members:
        first = members.next()
        content = members.extractfile(first) if first else None
        header: dict[str, Any] = json.load(content) if content else {}
    if header.get("format_version") != FORMAT_VERSION:
        raise SnapshotError(f"{archive.name} has format {header.get('format_version')}; upgrade llenvs-ray to read it")
    return header


def unpack(archive: Path, folder: Path) -> None:
    options = ("--same-owner", "--same-permissions", "--delay-directory-restore", "--blocking-factor=128")
    command = [*_TAR, "-x", *options, "-C", str(folder), "-f", str(archive)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SnapshotError(f"cannot unpack {archive.name}: {done.stderr[:500].strip()}")


def _output(command: list[str], stdin: int, scratch: Path) -> Iterator[bytes]:
    with tempfile.TemporaryFile("w+", errors="replace", dir=scratch) as messages:
        with subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=messages) as tar:
            assert tar.stdout is not None
            while chunk := tar.stdout.read(2**20):
                yield chunk
        # Status 1 says that a file changed while it was read, which the caller has ruled out or marked.
        if tar.returncode not in (0, 1):
            messages.seek(0)
            raise SnapshotError(f"cannot store the changed files: {messages.read(500).strip()}")
