"""Root filesystems as overlay mounts of an image, shared layers and a private upper directory.

Starting a copy costs one mount, however much its layers hold.
"""

import os
import shutil
import stat
import threading
from collections.abc import Sequence
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.lru import LruCache
from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.rootfs import copy_up, layers
from llenvs_ray.runtimes.rootfs.cache import DirectoryCache
from llenvs_ray.runtimes.rootfs.inotify import Inotify
from llenvs_ray.runtimes.rootfs.layer_cache import LayerCache
from llenvs_ray.runtimes.rootfs.mounters import Mounter
from llenvs_ray.runtimes.rootfs.opaque import make_opaque
from llenvs_ray.runtimes.rootfs.root import CONTAINERS, HOSTS_LAYER, ContainerRoot
from llenvs_ray.runtimes.rootfs.upper import UpperDirectory

_CACHED_PLANS = 1024


class OverlayRootFilesystem:
    """All paths are relative to the daemon's working directory, because a mount's options must fit in one page."""

    def __init__(self, mounter: Mounter, cache: DirectoryCache) -> None:
        self._mounter, self._xattr_prefix = mounter, mounter.xattr_prefix
        self._layers, self._inotify = LayerCache(cache, self._xattr_prefix), Inotify()
        self._plans, self._planning = LruCache[str, copy_up.CopyUpPlan](_CACHED_PLANS), threading.Lock()

    def check(self) -> None:
        """Raise `OSError` unless this kernel, user and filesystem can do all that layers need."""
        (empty := Path("empty")).mkdir(exist_ok=True)
        make_opaque(empty, self._xattr_prefix)
        os.mknod(empty / "whiteout", stat.S_IFCHR, 0)
        try:
            self.create("check", empty, (), None)
        finally:
            syscalls.unmount(CONTAINERS / "check/root")
            shutil.rmtree(CONTAINERS / "check", ignore_errors=True)

    def create(self, name: str, image: Path, inherited: Sequence[str], blobs: BlobStore | None) -> ContainerRoot:
        # The kernel refuses a directory that is stacked twice. The newer of two equal layers hides all of the older.
        newest_first = list(dict.fromkeys(reversed(inherited)))
        stack = [self._layers.hold(name, layer, blobs) for layer in newest_first if blobs]
        folder = CONTAINERS / name
        upper, work, mount = folder / "upper", folder / "work", folder / "root"
        work.mkdir(parents=True)
        mount.mkdir()
        lower = ":".join(map(str, [*(layer.root for layer in stack), HOSTS_LAYER, image]))
        plan = self._plan(mount, lower, stack, image) if stack else None
        if plan:
            copy_up.make_upper(upper, plan, stack, self._xattr_prefix)
        else:
            _make_empty_upper(upper, image.stat())
        self._mounter.mount(mount, lower, (upper, work))
        watched = UpperDirectory(upper, mount, self._xattr_prefix, self._inotify)
        root = ContainerRoot(mount, watched, image, tuple(reversed(newest_first)), stack, self._layers.pack)
        if plan:
            # The kernel marks a merged directory at its first look-up, which would later count as a change.
            for path in plan.merged_folders:
                os.lstat(f"{mount}/{path}")
            layers.relink(mount, stack)
            root.mark_as_captured()
        return root

    def _plan(self, mount: Path, lower: str, stack: Sequence[layers.UnpackedLayer], image: Path) -> copy_up.CopyUpPlan:
        """Planning looks at every inherited path, so it is done once for each stack, on a read-only mount of it."""

        def plan() -> copy_up.CopyUpPlan:
            self._mounter.mount(mount, lower)
            try:
                with_trees = not self._mounter.renames_lower_folders
                return copy_up.plan_shallow_files(mount, stack, image, self._xattr_prefix, with_trees=with_trees)
            finally:
                syscalls.unmount(mount)

        with self._planning:  # The cache never gives one folder's name to other files, so `lower` identifies the stack.
            return self._plans.get_or_create(lower, plan)


def _make_empty_upper(upper: Path, top: os.stat_result) -> None:
    upper.mkdir()
    os.chown(upper, top.st_uid, top.st_gid)
    os.chmod(upper, top.st_mode)
    os.utime(upper, ns=(top.st_atime_ns, top.st_mtime_ns))
