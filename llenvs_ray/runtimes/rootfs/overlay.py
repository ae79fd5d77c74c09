"""Root filesystems as overlay mounts of an image, shared layers and a private upper directory.

Starting a copy costs one mount, however much its layers hold.
"""

import os
import shutil
import stat
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.rootfs import copy_up, layers
from llenvs_ray.runtimes.rootfs.cache import DirectoryCache
from llenvs_ray.runtimes.rootfs.changes import overlay_xattr_prefix
from llenvs_ray.runtimes.rootfs.root import CONTAINERS, HOSTS_LAYER, ContainerRoot


class OverlayRootFilesystem:
    """All paths are relative to the daemon's working directory, because a mount's options must fit in one page."""

    def __init__(self, rootless: bool, cache: DirectoryCache) -> None:
        self._options = "volatile," + ("userxattr" if rootless else "redirect_dir=on") + ",index=off,metacopy=off"
        self._xattr_prefix = overlay_xattr_prefix(rootless)
        self._cache, self._rootless = cache, rootless

    def check(self) -> None:
        """Raise `OSError` unless this kernel, user and filesystem can do all that layers need."""
        (empty := Path("empty")).mkdir()
        os.setxattr(empty, f"{self._xattr_prefix}opaque", b"y")
        os.mknod(empty / "whiteout", stat.S_IFCHR, 0)
        syscalls.unmount(self.create("check", empty, (), None).path)
        shutil.rmtree(CONTAINERS / "check", ignore_errors=True)

    def create(self, name: str, image: Path, inherited: Sequence[str], blobs: BlobStore | None) -> ContainerRoot:
        # The kernel refuses a directory that is stacked twice. The newer of two equal layers hides all of the older.
        newest_first = list(dict.fromkeys(reversed(inherited)))
        stack = [self._unpacked(name, layer, blobs) for layer in newest_first if blobs]
        folder = CONTAINERS / name
        upper, work, mount = folder / "upper", folder / "work", folder / "root"
        for part in (upper, work, mount):
            part.mkdir(parents=True)
        top = (stack[0].root if stack else image).stat()
        os.chown(upper, top.st_uid, top.st_gid)
        os.chmod(upper, top.st_mode)
        os.utime(upper, ns=(top.st_atime_ns, top.st_mtime_ns))
        lower = ":".join(map(str, [*(layer.root for layer in stack), HOSTS_LAYER, image]))
        syscalls.mount_overlay(mount, f"lowerdir={lower},upperdir={upper},workdir={work},{self._options}")
        root = ContainerRoot(mount, upper, self._xattr_prefix, image, tuple(reversed(newest_first)), stack)
        if stack:
            opaque_xattr = f"{self._xattr_prefix}opaque" if self._rootless else None
            copy_up.copy_up_shallow_files(mount, stack, image, opaque_xattr)
            layers.relink(mount, stack)
            root.mark_as_captured()
        return root

    def _unpacked(self, holder: str, layer: str, blobs: BlobStore) -> layers.UnpackedLayer:
        unpack = partial(layers.unpack, layer, blobs, xattr_prefix=self._xattr_prefix)
        return self._cache.hold(holder, layer, unpack, layers.archive_of(layer, blobs))
