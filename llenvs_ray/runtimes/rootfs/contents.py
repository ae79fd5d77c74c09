"""Digests of a root's files. They ignore times, and do not depend on how the files are spread over layers."""

import errno
import hashlib
import os
import stat
from collections.abc import Mapping
from contextlib import suppress

_BLOCK = 2**20
_ZEROS = bytes(_BLOCK)


def file_digest(path: str) -> str:
    """Return a short digest of one file's kind, mode, owner, extended attributes and content."""
    checksum = hashlib.sha256()
    with suppress(OSError):  # A running process can remove the file.
        status = os.lstat(path)
        names = [n for n in os.listxattr(path, follow_symlinks=False) if ".overlay." not in n and "selinux" not in n]
        attributes = [(name, os.getxattr(path, name, follow_symlinks=False)) for name in sorted(names)]
        checksum.update(ascii((status.st_mode, status.st_uid, status.st_gid, status.st_rdev, attributes)).encode())
        if stat.S_ISDIR(status.st_mode):
            checksum.update(ascii(sorted(os.listdir(path))).encode())
        elif stat.S_ISLNK(status.st_mode):
            checksum.update(os.fsencode(os.readlink(path)))
        elif stat.S_ISREG(status.st_mode):
            checksum.update(b"%d" % status.st_size)
            _add_content(path, checksum)
    return checksum.hexdigest()[:24]


def tree_digest(mount: str, changed: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Return the digest of a whole root, and the entries of `changed` that still exist.

    `changed` has a digest for every path that a layer or a step ever wrote.
    """
    checksum, pending, present = hashlib.sha256(), ["."], {".": changed.get(".", "")}
    while pending:
        folder = pending.pop()
        with suppress(OSError), os.scandir(f"{mount}/{folder}") as listing:
            entries = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing)
            paths = [(path, is_dir) for name, is_dir in entries if (path := f"{folder}/{name}") in changed]
            pending += [path for path, is_dir in paths if is_dir]
            present.update(digested := [(path, changed[path]) for path, _ in paths])
            checksum.update(ascii([changed.get(folder), *digested]).encode())
    return checksum.hexdigest()[:32], present


def _add_content(path: str, checksum: "hashlib._Hash") -> None:
    """Skip blocks of zeros, so that a sparse file is quick to digest and the place of its holes does not matter."""
    descriptor, offset = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), 0
    try:
        while block := os.pread(descriptor, _BLOCK, offset):
            if offset == 0 and path.endswith(".pyc"):  # A .pyc header holds the time of its source file.
                block = block[:8] + block[12:]
            if _ZEROS.startswith(block):
                offset = os.lseek(descriptor, offset + _BLOCK, os.SEEK_DATA) // _BLOCK * _BLOCK
            else:
                checksum.update(b"%d:" % offset)
                checksum.update(block)
                offset += _BLOCK
    except OSError as error:
        if error.errno != errno.ENXIO:  # Nothing but a hole is left.
            raise
    finally:
        os.close(descriptor)
