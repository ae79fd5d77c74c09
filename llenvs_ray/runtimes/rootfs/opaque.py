"""Marks a directory of an overlay as opaque, which hides what lower layers have at its path.

The kernel reads an extended attribute, whose name starts with `xattr_prefix`. Where the filesystem has none, that
prefix is empty, and fuse-overlayfs reads a file in the directory.
"""

import os
import stat
from contextlib import suppress
from pathlib import PurePath

WHITEOUT_PREFIX = ".wh."
"""Under fuse-overlayfs, names that start with this are its own."""
OPAQUE_FILE = ".wh..wh..opq"


def make_opaque(folder: PurePath | str, xattr_prefix: str) -> None:
    if xattr_prefix:
        os.setxattr(folder, f"{xattr_prefix}opaque", b"y")
    else:
        os.mknod(f"{folder}/{OPAQUE_FILE}", stat.S_IFREG | 0o600)


def is_opaque(folder: PurePath, xattr_prefix: str) -> bool:
    with suppress(OSError):
        return bool(os.getxattr(folder, f"{xattr_prefix}opaque") if xattr_prefix else os.lstat(folder / OPAQUE_FILE))
    return False


def without_marks(names: list[str]) -> tuple[list[str], set[str]]:
    """Split the names in a directory of fuse-overlayfs into those of real files, and those that a mark has removed."""
    real = [name for name in names if not name.startswith(WHITEOUT_PREFIX)]
    marked = {name.removeprefix(WHITEOUT_PREFIX) for name in names if name not in (OPAQUE_FILE, ".wh..opq")}
    return real, marked.difference(real)
