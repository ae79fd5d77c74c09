"""A node's container roots: each an overlay of an image, shared layers and a private upper directory.

Starting a copy is one mount, whatever its layers hold. Capturing reads a root from outside and never restarts it.
"""

import os
import shutil
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.sketch import sketch_of
from llenvs_ray.runtimes.overlay import contents, layers, lifting, syscalls
from llenvs_ray.runtimes.overlay.cache import Cache
from llenvs_ray.runtimes.overlay.changes import WHITEOUT, Index, compare, index, merged

HOSTNAME = "sandbox"
"""The same in every container, so that a copy or a replay cannot tell itself from the original."""
MAX_LAYERS = 128
"""The kernel stacks 500 layers at most. Past this many, a container's layers are merged into one."""

_MOST_WASTE, _SMALL_BYTES = 3, 64 * 2**20
"""Layers are also merged once they are three times the size of the files that still show, unless they are small."""

_TAR_HEADER_BYTES = 2048

type DigestedRoot = tuple[str, str, str, dict[str, str] | None]
"""The fields of a `Survey`, as they travel from the keeper."""
_CLOCK_TICK_NS = 10_000_000


def write_hosts() -> None:
    """A hosts file inside a root is captured like any other file. The runtime's own is a mount, and is not."""
    Path("hosts/etc").mkdir(parents=True)
    Path("hosts/etc/hosts").write_text(f"127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{HOSTNAME}\n")
    Path("hosts/etc").chmod(0o755)
    Path("hosts/etc/hosts").chmod(0o644)


@dataclass
class RootRecord:
    image: Path
    stored: tuple[str, ...]
    """The names of the stored layers that give its files as they were last captured, oldest first."""
    stack: list[layers.Layer]
    """Those that it was started on, newest first."""
    stored_bytes: int = field(init=False)
    """The size of the layers in `stored`."""
    merge_at_bytes: int = _SMALL_BYTES
    captured: Index = field(default_factory=dict)
    surveyed: Index = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    """Of what is in the upper directory, as of the last survey."""
    present: dict[str, str] = field(default_factory=dict)
    """The descriptions of all that differs from the image, as of the last survey."""
    digest: str = ""
    sketch: str = ""
    generation: int = 0

    def __post_init__(self) -> None:
        self.stored_bytes = sum(layer.size for layer in self.stack)


class Roots:
    """Works in the current directory, because a mount's options must fit in one page. Safe across threads."""

    watched = "upper"
    """The folder of a container's in which every change shows."""

    def __init__(self, rootless: bool, cache: Cache) -> None:
        self._options = "volatile," + ("userxattr" if rootless else "redirect_dir=on") + ",index=off,metacopy=off"
        self._xattr_prefix = "user.overlay." if rootless else "trusted.overlay."
        self._cache, self._rootless = cache, rootless
        self._roots: dict[str, RootRecord] = {}

    def check(self) -> None:
        """Raise `OSError` unless this kernel, user and filesystem can do all that layers need."""
        (empty := Path("empty")).mkdir()
        os.setxattr(empty, f"{self._xattr_prefix}opaque", b"y")
        os.mknod(empty / "whiteout", stat.S_IFCHR, 0)
        self.mount("check", empty, (), None)
        self.release("check")

    def mount(self, name: str, image: Path, inherited: Sequence[str], blobs: BlobStore | None) -> Path:
        # The kernel refuses a directory that is stacked twice. The newer of two equal layers hides all of the older.
        newest_first = list(dict.fromkeys(reversed(inherited)))
        stack = [self._unpacked(name, layer, blobs) for layer in newest_first if blobs]
        self._roots[name] = root = RootRecord(image, tuple(reversed(newest_first)), stack)
        home = Path("containers", name)
        for part in ("upper", "work", "root"):
            (home / part).mkdir(parents=True)
        top = (stack[0].root if stack else image).stat()
        os.chown(home / "upper", top.st_uid, top.st_gid)
        os.chmod(home / "upper", top.st_mode)
        os.utime(home / "upper", ns=(top.st_atime_ns, top.st_mtime_ns))
        lower = ":".join(map(str, [*(layer.root for layer in stack), "hosts", image]))
        options = f"lowerdir={lower},upperdir={home}/upper,workdir={home}/work,{self._options}"
        syscalls.mount_overlay(home / "root", options)
        if stack:
            lifting.lift_some(home / "root", stack, image, f"{self._xattr_prefix}opaque" if self._rootless else None)
            layers.relink(home / "root", stack)
            root.captured = index(home / "upper", self._xattr_prefix)
        return (home / "root").absolute()

    def lift(self, name: str, paths: Iterable[str]) -> None:
        """Before anything runs on a new root, move those of `paths` that its layers hold into its upper directory."""
        root, home = self._roots[name], Path("containers", name)
        lifting.lift_held(home / "root", root.stack, paths)
        root.captured = index(home / "upper", self._xattr_prefix)

    def take_back(self, name: str, path: str) -> None:
        """Remove a link that the runtime put in a new copy's root, if it did, and give its directory its time back."""
        root, home, parent = self._roots[name], Path("containers", name), os.path.dirname(path)
        if path not in root.captured and path in index(home / self.watched, self._xattr_prefix):
            (home / "root" / path).unlink()
            before = next(layer.root / parent for layer in root.stack if parent in layer.descriptions).stat()
            os.utime(home / "root" / parent, ns=(before.st_atime_ns, before.st_mtime_ns))

    def digest_files(self, name: str, pid: int | None, listing: bool = False) -> DigestedRoot:
        """A digest and a sketch of the files, and a stamp that changes whenever anything about them does.

        A write through a shared memory map need not touch a file's times, so the files that the container of process
        `pid` has mapped count as changed next time.
        """
        root, mount = self._roots[name], Path("containers", name, "root")
        if (now := self._index(name, root.surveyed)) is not root.surveyed:
            # CRIU works in /tmp, so that counts as written whether or not there was a dump.
            written = compare(root.surveyed, now, mount).written | {"./tmp"}
            root.descriptions |= {path: contents.describe(f"{mount}/{path}") for path in written}
            changed: dict[str, str] = {}
            for layer in reversed(root.stack):
                changed |= layer.descriptions
            root.digest, root.present = contents.digest_of(str(mount), changed | root.descriptions)
            root.sketch = sketch_of(root.present)
            root.generation += 1
        suspects = [path for path in (_mapped_files(pid) if pid else ()) if now.get(path, WHITEOUT) != WHITEOUT]
        marked = {path: now[path]._replace(changed_ns=root.generation) for path in suspects}
        root.surveyed = now | marked if marked else now
        return f"overlay:{root.digest}", str(root.generation), root.sketch, root.present if listing else None

    def capture(self, name: str, blobs: BlobStore) -> tuple[str, ...]:
        """Store what changed between the last capture and the last survey, and return all the root's layers."""
        root, mount = self._roots[name], Path("containers", name, "root")
        if root.surveyed is not root.captured and root.surveyed != root.captured:
            if is_merged := _should_merge(root, mount):
                changes = merged(root.present, root.surveyed, mount, (Path("hosts"), root.image))
            else:
                changes = compare(root.captured, root.surveyed, mount)
            if changes.written:
                layer = layers.pack(mount, changes, root.present, blobs)
                if is_merged:
                    root.stored, root.stored_bytes = (), 0
                root.stored += (layer,)
                root.stored_bytes += layers.archive_of(layer, blobs).stat().st_size
            root.captured = root.surveyed
        return root.stored

    def names(self) -> list[str]:
        return [home.name for home in Path("containers").glob("*")]

    def release(self, name: str) -> None:
        self._roots.pop(name, None)
        home = Path("containers", name)
        syscalls.unmount(home / "root")
        syscalls.unmount(home / "net")
        shutil.rmtree(home, ignore_errors=True)

    def _unpacked(self, holder: str, layer: str, blobs: BlobStore) -> layers.Layer:
        unpack = partial(layers.unpack, layer, blobs, xattr_prefix=self._xattr_prefix)
        return self._cache.hold(holder, layer, unpack, layers.archive_of(layer, blobs))

    def _index(self, name: str, known: Index) -> Index:
        """`known` itself, if it still holds."""
        if (now := index(Path("containers", name, self.watched), self._xattr_prefix)) == known:
            return known
        # File times move in ticks. A later write within the newest one's tick would look like no change.
        newest = max(entry.changed_ns for entry in now.values())
        time.sleep(min(max(newest + _CLOCK_TICK_NS - time.time_ns(), 0), _CLOCK_TICK_NS) / 1e9)
        return now


def _should_merge(root: RootRecord, mount: Path) -> bool:
    """Measuring the files takes a look at each, so it is only done once the layers have outgrown the last measure."""
    if root.stored_bytes > root.merge_at_bytes:
        shown = 0
        for path in root.present:
            with suppress(OSError):  # A running process can take it away.
                shown += os.lstat(f"{mount}/{path}").st_blocks * 512 + _TAR_HEADER_BYTES
        root.merge_at_bytes = max(_MOST_WASTE * shown, _SMALL_BYTES)
    return root.stored_bytes > root.merge_at_bytes or len(root.stored) >= MAX_LAYERS


def _mapped_files(pid: int) -> set[str]:
    """The files that the container's processes can write through memory."""
    paths = set()
    for maps in Path(f"/proc/{pid}/root/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            rows = [line.split(maxsplit=5) for line in maps.read_bytes().splitlines()]
            paths |= {"." + os.fsdecode(row[5]) for row in rows if len(row) == 6 and row[1].endswith(b"s")}
    return paths
