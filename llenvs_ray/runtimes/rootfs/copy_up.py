"""Copies inherited files into a new copy's upper directory, so that they behave as they do in the original.

Everything that a container wrote is in its upper directory. In its copy the same files are in lower directories, which
shows in two ways. A read-only mapping of a lower file never sees later writes. And without root, a lower directory
cannot be renamed. Copying up takes time, so it is limited to the files that are known to be open, and a small budget of
others.
"""

import os
import stat
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llenvs_ray.runtimes.rootfs.file_copies import TreeWriter, read_files
from llenvs_ray.runtimes.rootfs.layers import UnpackedLayer, folder_times_kept
from llenvs_ray.runtimes.rootfs.opaque import is_opaque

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
                with folder_times_kept(root, [file]):
                    _copy_up(file)


@dataclass
class CopyUpPlan:
    """What every copy of one stack of layers gets in its upper directory."""

    depths: dict[str, int] = field(default_factory=dict)
    """For each path, parents first: the place in the stack of the layer that has it."""
    merged_folders: list[str] = field(default_factory=list)
    """Directories that are copied only as the parents of other entries."""
    trees: list[str] = field(default_factory=list)
    """Directories that are copied whole. Each then lies in the upper directory alone, and so can be renamed."""


def plan_shallow_files(
    mount: Path, stack: Sequence[UnpackedLayer], image: Path, xattr_prefix: str, *, with_trees: bool
) -> CopyUpPlan:
    """Choose the inherited entries that are nearest to the top of the tree, until the budget is used.

    `with_trees` also chooses the directories that commands made.
    """
    changed = set[str]().union(*(layer.file_digests for layer in stack)) - _INSTALLED
    ordered, pending, chosen, trees = sorted(changed), deque(["."]), set[str](), []
    entries, bytes_left = MOST_ENTRIES, MOST_BYTES
    while pending and entries:
        folder = pending.popleft()
        for name in sorted(os.listdir(mount / folder)):
            if (path := f"{folder}/{name}") not in changed or not entries:
                continue
            status = os.lstat(mount / path)
            if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= bytes_left:
                chosen.add(path)
                entries, bytes_left = entries - 1, bytes_left - status.st_size
            elif stat.S_ISDIR(status.st_mode):
                below = ordered[bisect_left(ordered, f"{path}/") : bisect_left(ordered, f"{path}0")]  # "0" follows "/".
                count = 1 + len(below)
                is_new = _is_new_directory(path, stack if with_trees else (), image, xattr_prefix)
                tree = _sizes_in(mount, path) if with_trees and is_new and count <= entries else None
                if tree and tree.keys() <= changed and sum(tree.values()) <= bytes_left:
                    trees.append(path)
                    chosen.update(tree)
                    entries, bytes_left = entries - count, bytes_left - sum(tree.values())
                elif not is_new or count < _LARGE_TREE_ENTRIES:
                    pending.append(path)
    parents = {path[:end] for path in chosen for end, letter in enumerate(path) if letter == "/"} - chosen
    depths = {
        path: next(depth for depth, layer in enumerate(stack) if path in layer.file_digests)
        for path in sorted({".", *parents, *chosen})
    }
    return CopyUpPlan(depths, sorted(parents), trees)


def make_upper(upper: Path, plan: CopyUpPlan, stack: Sequence[UnpackedLayer], xattr_prefix: str) -> None:
    """Make the upper directory of an overlay that is not mounted yet. That is quicker than the kernel's own copy-up."""
    roots = {path: stack[depth].root for path, depth in plan.depths.items()}
    statuses, writer = {path: os.lstat(f"{root}/{path}") for path, root in roots.items()}, TreeWriter(upper)
    for file in writer.copying(read_files(statuses, roots.__getitem__, flags=os.O_NOATIME)):
        deque(file.read(), maxlen=0)
    for tree in plan.trees:
        writer.make_opaque(tree, xattr_prefix)
    writer.finish()


def _copy_up(file: Path) -> None:
    os.close(os.open(file, os.O_WRONLY))


def _is_new_directory(path: str, stack: Sequence[UnpackedLayer], image: Path, xattr_prefix: str) -> bool:
    """Return whether a command made this directory, as opposed to changing one that the image has."""
    is_replaced = any(path in layer.file_digests and is_opaque(layer.root / path, xattr_prefix) for layer in stack)
    return is_replaced or not (image / path).is_dir()


def _sizes_in(mount: Path, tree: str) -> dict[str, int]:
    """Return the size of each entry of a tree. A directory counts as empty."""
    sizes = {}
    for folder, _, names in (mount / tree).walk():
        sizes[path := f"./{folder.relative_to(mount)}"] = 0
        sizes |= {f"{path}/{name}": (folder / name).lstat().st_size for name in names}
    return sizes
