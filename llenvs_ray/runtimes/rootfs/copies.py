"""Root filesystems that are whole copies of their image, for nodes where no overlay can be mounted."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.runtimes.programs import output_of
from llenvs_ray.runtimes.rootfs import layers
from llenvs_ray.runtimes.rootfs.cache import DirectoryCache
from llenvs_ray.runtimes.rootfs.changes import overlay_xattr_prefix
from llenvs_ray.runtimes.rootfs.inotify import Inotify
from llenvs_ray.runtimes.rootfs.root import CONTAINERS, HOSTS_LAYER, ContainerRoot
from llenvs_ray.runtimes.rootfs.upper import UpperDirectory


class CopiedRootFilesystem:
    """Reads and writes the same layers as an overlay. A start copies the image, and a save looks at every file."""

    def __init__(self, rootless: bool, cache: DirectoryCache) -> None:
        self._xattr_prefix, self._cache, self._inotify = overlay_xattr_prefix(rootless), cache, Inotify()

    def create(self, name: str, image: Path, inherited: Sequence[str], blobs: BlobStore | None) -> ContainerRoot:
        (path := CONTAINERS / name / "root").parent.mkdir(parents=True)
        output_of(["cp", "-a", "--reflink=auto", str(image), str(path)])
        output_of(["cp", "-a", "--remove-destination", f"{HOSTS_LAYER}/etc/hosts", f"{path}/etc/hosts"])
        stack = [layers.apply(self._local_blobs(name, layer, blobs), path) for layer in inherited if blobs]
        upper = UpperDirectory(path, path, self._xattr_prefix, self._inotify)
        root = ContainerRoot(path, upper, image, tuple(inherited), stack[::-1], layers.pack)
        root.mark_whole_copy_as_captured()
        return root

    def _local_blobs(self, holder: str, layer: str, blobs: BlobStore) -> list[Path]:
        return self._cache.hold(holder, layer, partial(_fetch, layer, blobs), layers.archive_of(layer, blobs))


def _fetch(layer: str, blobs: BlobStore, folder: Path) -> tuple[list[Path], int]:
    files = [Path(shutil.copy(blobs.verified(name), folder)) for name in layer.split("+")]
    return files, sum(file.stat().st_size for file in files)
