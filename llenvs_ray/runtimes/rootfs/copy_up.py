"""Copies inherited files into a new copy's upper directory, so that they behave as they do in the original.

Everything that a container wrote is in its upper directory. In its copy the same files are in lower directories, which
shows in two ways. A read-only mapping of a lower file never sees later writes. And without root, a lower directory
cannot be renamed. Copying up takes time, so it is limited to the files that are known to be open, and a small budget of
others.
"""

import os
import shutil
import stat
import tempfile
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from llenvs_ray.runtimes.deadlines import SHORT_SECONDS
from llenvs_ray.runtimes.programs import output_of
from llenvs_ray.runtimes.rootfs.layers import UnpackedLayer

MOST_ENTRIES, MOST_BYTES = 64, 4 * 2**20
_LARGE_TREE_ENTRIES = 1000
_LARGE_PROGRAM_BYTES = 2**20
_INSTALLED = frozenset({"./usr", "./logs", "./var/cache", "./var/log", "./var/lib/apt", "./var/lib/dpkg"})
"""Package managers and the engine write here, and their many files would use up the budget."""


def copy_up_open_files(mount: Path, stack: Sequence[UnpackedLayer], paths: Iterable[str]) -> None:
    """Copy up those of `paths` that are inherited files, whatever their size.

    Large programs and libraries are skipped, because an update replaces them and does not write to them while they run.
    """
    root = mount.resolve()
    for path in paths:
        file = root / path
        if any(path in layer.file_digests for layer in stack) and file.resolve() == file and file.is_file():
            with file.open("rb") as content:
                is_program = content.read(4) == b"\x7fELF"
            if not (is_program and file.stat().st_size > _LARGE_PROGRAM_BYTES):
                _copy_up(file)


def copy_up_shallow_files(mount: Path, stack: Sequence[UnpackedLayer], image: Path, opaque_xattr: str | None) -> None:
    """Copy up the inherited entries that are nearest to the top of the tree, until the budget is used.

    `opaque_xattr` names the attribute that marks a layer's replaced directories. If it is given, directories that
    commands made are copied up too.
    """
    changed = set[str]().union(*(layer.file_digests for layer in stack)) - _INSTALLED
    ordered, pending, trees = sorted(changed), deque(["."]), []
    entries, bytes_left = MOST_ENTRIES, MOST_BYTES
    while pending and entries:
        folder = pending.popleft()
        for name in sorted(os.listdir(mount / folder)):
            if (path := f"{folder}/{name}") not in changed or not entries:
                continue
            status = os.lstat(mount / path)
            if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= bytes_left:
                _copy_up(mount / path)
                entries, bytes_left = entries - 1, bytes_left - status.st_size
            elif stat.S_ISDIR(status.st_mode):
                count = 1 + bisect_left(ordered, f"{path}0") - bisect_left(ordered, f"{path}/")  # "0" follows "/".
                is_new = _is_new_directory(path, stack, image, opaque_xattr)
                if opaque_xattr and is_new and count <= entries and (size := _size(mount / path)) <= bytes_left:
                    trees.append(path)
                    entries, bytes_left = entries - count, bytes_left - size
                elif not is_new or count < _LARGE_TREE_ENTRIES:
                    pending.append(path)
    if trees:
        _recreate(mount, trees)


@contextmanager
def keeping_times(folder: Path) -> Iterator[None]:
    before = folder.stat()
    yield
    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def _copy_up(file: Path) -> None:
    os.close(os.open(file, os.O_WRONLY))


def _is_new_directory(path: str, stack: Sequence[UnpackedLayer], image: Path, opaque_xattr: str | None) -> bool:
    """Return whether a command made this directory, as opposed to changing one that the image has."""
    for layer in stack if opaque_xattr else ():
        with suppress(OSError):
            if path in layer.file_digests and os.getxattr(layer.root / path, opaque_xattr or ""):
                return True
    return not (image / path).is_dir()


def _size(tree: Path) -> int:
    return sum((folder / name).lstat().st_size for folder, _, names in tree.walk() for name in names)


def _recreate(mount: Path, trees: list[str]) -> None:
    """Replace each directory with a copy, which lies in the upper directory alone and so can be renamed."""
    with keeping_times(mount), tempfile.TemporaryDirectory(dir=mount) as aside:
        copy = ["env", "-C", str(mount), "cp", "-a", "--parents", "--", *trees, os.path.basename(aside)]
        output_of(copy, SHORT_SECONDS)
        for tree in trees:
            with keeping_times((mount / tree).parent):
                shutil.rmtree(mount / tree)
                os.rename(Path(aside, tree), mount / tree)
