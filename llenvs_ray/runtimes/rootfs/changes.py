"""Finds what changed in a mounted overlay between two moments.

The upper directory only says where to look. A layer holds plain files, and none of the overlay attributes that differ
between kernels and users.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple

from llenvs_ray.runtimes.rootfs.opaque import OPAQUE_FILE, without_marks


class UpperEntry(NamedTuple):
    kind: int
    inode: int
    changed_ns: int
    modified_ns: int
    """It shows a write to a new copy's file that comes too soon after the copying to move `changed_ns`."""
    overlay_marks: tuple[bytes, ...] = ()
    """A directory's `opaque` and `redirect` attributes, which mean that it hides the lower one at its path."""


WHITEOUT = UpperEntry(-1, 0, 0, 0)
type UpperIndex = dict[str, UpperEntry]
"""The entries of an upper directory by path, parents first. Paths start with `.`."""


@dataclass
class FileChanges:
    written: set[str] = field(default_factory=set)
    """Paths to store, with all their parents."""
    removed: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    """Directories that hide what earlier layers have at their path."""
    inodes: dict[str, int] = field(default_factory=dict)
    """The upper directory's inode for each written path. Without root, the mount hides which names are linked."""
    sources: dict[str, Path] = field(default_factory=dict)
    """The tree to read a written file from, if that is not the mount."""


def overlay_xattr_prefix(rootless: bool) -> str:
    return "user.overlay." if rootless else "trusted.overlay."


def index(upper: PurePath, xattr_prefix: str) -> UpperIndex:
    return dict(entries(upper, xattr_prefix))


def entries(
    upper: PurePath, xattr_prefix: str, before_listing: Callable[[str], None] = lambda folder: None
) -> Iterator[tuple[str, UpperEntry]]:
    """Walk an upper directory. This runs after most steps, so it does as little for each file as it can."""
    marks = (f"{xattr_prefix}opaque", f"{xattr_prefix}redirect")
    pending, new = ["."], tuple.__new__
    while pending:
        before_listing(folder := pending.pop())
        try:
            descriptor = os.open(f"{upper}/{folder}", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):  # A running process has removed or replaced it.
            continue
        try:
            status, names = os.fstat(descriptor), os.listdir(descriptor)
            hidden: Collection[str] = ()
            if xattr_prefix:
                found = (name for name in sorted(os.listxattr(descriptor)) if name in marks)
                overlay_marks = tuple(os.getxattr(descriptor, name) for name in found)
            else:
                overlay_marks = (b"y",) * (OPAQUE_FILE in names)
                names, hidden = without_marks(names)
            yield folder, UpperEntry(stat.S_IFDIR, status.st_ino, status.st_ctime_ns, status.st_mtime_ns, overlay_marks)
            yield from ((f"{folder}/{name}", WHITEOUT) for name in hidden)
            for name in names:
                try:
                    status = os.lstat(name, dir_fd=descriptor)
                except FileNotFoundError:
                    continue
                if (kind := stat.S_IFMT(status.st_mode)) == stat.S_IFDIR:
                    pending.append(f"{folder}/{name}")
                elif kind == stat.S_IFCHR and status.st_rdev == 0:
                    yield f"{folder}/{name}", WHITEOUT
                else:
                    fields = kind, status.st_ino, status.st_ctime_ns, status.st_mtime_ns, ()
                    yield f"{folder}/{name}", new(UpperEntry, fields)
        finally:
            os.close(descriptor)


def compare(before: UpperIndex, after: UpperIndex, mount: PurePath) -> FileChanges:
    changes = FileChanges()
    whole: set[str] = set()
    for path, entry in after.items():
        old = before.get(path)
        if whole and path.rpartition("/")[0] in whole:
            whole.add(path)
        elif entry == old:
            continue
        elif entry == WHITEOUT:
            changes.removed.append(path)
        elif entry.kind == stat.S_IFDIR and _is_another_directory(old, entry):
            whole.add(path)
            changes.replaced.append(path)
            changes.written.update(_walk(mount, path))
        else:
            changes.written.add(path)
    for path in before.keys() - after.keys():
        parent = path.rpartition("/")[0]
        if parent in after and after[parent].kind == stat.S_IFDIR and parent not in whole:
            changes.removed.append(path)

    # Hard links only stay linked within one layer.
    inodes = {after[path].inode for path in changes.written if path in after}
    changes.inodes = {path: entry.inode for path, entry in after.items() if entry.inode in inodes}
    changes.written.update(changes.inodes)
    for path in [*changes.written, *changes.removed]:
        while (path := path.rpartition("/")[0]) and path not in changes.written:
            changes.written.add(path)
    return changes


def merged(present: Collection[str], upper: UpperIndex, mount: PurePath, bases: Sequence[PurePath]) -> FileChanges:
    """Return all that a root has changed since `bases`, its lowest directories, as the changes of one layer.

    `present` are the paths that a layer or a step wrote, and that still exist.
    """
    changes = FileChanges(set(present), inodes={path: upper[path].inode for path in present if path in upper})
    pending = [(".", list(bases))]
    while pending:
        folder, beneath = pending.pop()
        names = set(os.listdir(mount / folder))
        for name in {name for base in beneath for name in os.listdir(base / folder)}:
            if name not in names:
                changes.removed.append(f"{folder}/{name}")
            elif (path := f"{folder}/{name}") in changes.written and _is_directory(mount / path):
                pending.append((path, [base for base in beneath if _is_directory(base / path)]))
    return changes


def _is_directory(path: PurePath) -> bool:
    return not os.path.islink(path) and os.path.isdir(path)


def _is_another_directory(old: UpperEntry | None, new: UpperEntry) -> bool:
    if old is None:
        return bool(new.overlay_marks)
    return (old.kind, old.inode, old.overlay_marks) != (new.kind, new.inode, new.overlay_marks)


def _walk(root: PurePath, top: str) -> Iterator[str]:
    pending = [top]
    while pending:
        path = pending.pop()
        with suppress(FileNotFoundError, NotADirectoryError):  # A running process has removed or replaced it.
            status = os.lstat(f"{root}/{path}")
            yield path
            if stat.S_ISDIR(status.st_mode):
                pending += [f"{path}/{name}" for name in os.listdir(f"{root}/{path}")]
