"""A node's container roots: each an overlay of an image, shared layers and a private upper directory.

Starting a copy is one mount, whatever its layers hold. Capturing reads a root from outside and never restarts it.
"""

import itertools
import os
import shutil
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.runtimes.overlay import archives, syscalls
from llenvs_ray.runtimes.overlay.changes import Index, compare, index

HOSTNAME = "sandbox"
"""The same in every container, so that a copy or a replay cannot tell itself from the original."""
MAX_OWN_LAYERS = 128
"""The kernel stacks 500 layers at most. Past this many, a container's layers are stored again as one."""
_CLOCK_TICK_NS = 10_000_000


@dataclass
class _Root:
    inherited: tuple[str, ...]
    own: tuple[str, ...] = ()
    seen: Index = field(default_factory=dict)


class Roots:
    """Works in the current directory, because a mount's options must fit in one page. Safe across threads."""

    def __init__(self, rootless: bool) -> None:
        self._options = "volatile," + ("userxattr" if rootless else "redirect_dir=on") + ",index=off,metacopy=off"
        self._xattr_prefix = "user.overlay." if rootless else "trusted.overlay."
        self._roots: dict[str, _Root] = {}
        self._shared: dict[str, Path] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._numbers = itertools.count()
        # A hosts file inside the overlay is captured like any other file. The runtime's own is a mount, and is not.
        Path("hosts/etc").mkdir(parents=True)
        Path("hosts/etc/hosts").write_text(f"127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{HOSTNAME}\n")
        Path("hosts/etc").chmod(0o755)
        Path("hosts/etc/hosts").chmod(0o644)

    def check(self) -> None:
        """Raise `OSError` unless this kernel, user and filesystem can do all that layers need."""
        empty = self.shared("empty", lambda folder: (folder / "root").mkdir())
        os.setxattr(empty, f"{self._xattr_prefix}opaque", b"y")
        os.mknod(empty / "whiteout", stat.S_IFCHR, 0)
        self.mount("check", empty, (), None)
        self.release("check")

    def shared(self, key: str, fill: Callable[[Path], None]) -> Path:
        """A directory that all containers share. The first caller's `fill(folder)` creates it as `folder/root`."""
        with self._locks[key]:
            if key not in self._shared:
                folder = Path(f"{next(self._numbers):x}")
                folder.mkdir()
                fill(folder)
                self._shared[key] = folder / "root"
        return self._shared[key]

    def mount(self, name: str, image: Path, layers: Iterable[str], blobs: Blobs | None) -> Path:
        self._roots[name] = root = _Root(tuple(layers))
        stack = [self._layer(layer, blobs) for layer in reversed(root.inherited) if blobs]
        home = Path("containers", name)
        for part in ("upper", "work", "root"):
            (home / part).mkdir(parents=True)
        top = [*stack, image][0]
        os.chown(home / "upper", top.stat().st_uid, top.stat().st_gid)
        os.chmod(home / "upper", top.stat().st_mode)
        os.utime(home / "upper", ns=(top.stat().st_atime_ns, top.stat().st_mtime_ns))
        lower = ":".join(map(str, [*stack, "hosts", image]))
        options = f"lowerdir={lower},upperdir={home}/upper,workdir={home}/work,{self._options}"
        syscalls.mount_overlay(home / "root", options)
        return (home / "root").absolute()

    def capture(self, name: str, blobs: Blobs, mapped: Iterable[str]) -> tuple[str, ...]:
        """Store what changed since the last capture, and return all the root's layers.

        A write through a shared memory map need not touch a file's times, so `mapped` files count as changed next time.
        """
        root, home = self._roots[name], Path("containers", name)
        own, seen = (root.own, root.seen) if len(root.own) < MAX_OWN_LAYERS else ((), {})
        now = index(home / "upper", self._xattr_prefix)
        changes = compare(seen, now, home / "root")
        if changes.written:
            sockets = [path for path in changes.written if path in now and now[path].kind == stat.S_IFSOCK]
            own = (*own, archives.pack_layer(home / "root", changes, blobs, sockets))
        # File times move in ticks. A later write within the newest one's tick would look like no change.
        newest = max(entry.changed_ns for entry in now.values())
        time.sleep(min(max(newest + _CLOCK_TICK_NS - time.time_ns(), 0), _CLOCK_TICK_NS) / 1e9)
        root.own, root.seen = own, now | {path: now[path]._replace(changed_ns=0) for path in mapped if path in now}
        return root.inherited + own

    def names(self) -> list[str]:
        return [home.name for home in Path("containers").glob("*")]

    def release(self, name: str) -> None:
        self._roots.pop(name, None)
        home = Path("containers", name)
        syscalls.unmount(home / "root")
        syscalls.unmount(home / "net")
        shutil.rmtree(home, ignore_errors=True)

    def _layer(self, name: str, blobs: Blobs) -> Path:
        return self.shared(name, lambda folder: archives.unpack_layer(blobs.verified(name), folder, self._xattr_prefix))
