"""The layers that a node has as lower directories. It gets one by unpacking it, or as a by-product of packing it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.runtimes.rootfs import layers
from llenvs_ray.runtimes.rootfs.cache import DirectoryCache
from llenvs_ray.runtimes.rootfs.changes import FileChanges
from llenvs_ray.runtimes.rootfs.file_copies import TreeWriter, statuses_of

_DISK_BLOCK_BYTES = 4096


@dataclass
class _CachedLayer:
    layer: layers.UnpackedLayer
    blob_stamps: list[tuple[int, int, int]] | None = None
    """For a layer that was packed here and has not been used yet: the stamps of its blobs as they were stored."""


class LayerCache:
    def __init__(self, cache: DirectoryCache, xattr_prefix: str) -> None:
        self._cache, self._xattr_prefix = cache, xattr_prefix

    def hold(self, holder: str, name: str, blobs: BlobStore) -> layers.UnpackedLayer:
        """Return a layer, which stays until `holder` is released.

        Its first use on a node raises `SnapshotError` if its blobs are damaged, whichever node packed it. Other nodes
        and later runs depend on the blobs, so the cache must not hide that.
        """
        cached = self._cache.hold(holder, name, partial(self._unpack, name, blobs), layers.archive_of(name, blobs))
        if stamps := cached.blob_stamps:
            if stamps != _stamps(name, blobs):
                for blob in name.split("+"):
                    blobs.verified(blob)
            cached.blob_stamps = None
        return cached.layer

    def pack(
        self, root: Path, changes: FileChanges, known_digests: Mapping[str, str], blobs: BlobStore
    ) -> layers.PackedLayer:
        """Store a layer and, if the cache has room, write its lower directory from the same reads.

        The files are copied and not linked, because their container goes on writing to them in place.
        """
        statuses = statuses_of(root, changes.written)
        size = sum(
            status.st_blocks * 512 // max(status.st_nlink, 1) + _DISK_BLOCK_BYTES for status in statuses.values()
        )
        with self._cache.reserved(size) as folder:
            writer = TreeWriter(folder / "root") if folder else None
            packed = layers.pack(root, changes, known_digests, blobs, statuses, writer)
            if folder and writer:
                for path in changes.replaced:
                    writer.make_opaque(path, self._xattr_prefix)
                for path in changes.removed:
                    writer.add_whiteout(path)
                with suppress(OSError):  # The layer is stored, so its first use can still unpack it.
                    writer.finish()
                    layer = layers.UnpackedLayer(writer.root, packed.file_digests, packed.links, packed.size)
                    cached = _CachedLayer(layer, _stamps(packed.name, blobs))
                    self._cache.keep(folder, packed.name, cached, layers.archive_of(packed.name, blobs))
        return packed

    def _unpack(self, name: str, blobs: BlobStore, folder: Path) -> tuple[_CachedLayer, int]:
        layer = layers.unpack(name, blobs, folder, self._xattr_prefix)
        return _CachedLayer(layer), layer.size + _DISK_BLOCK_BYTES * len(layer.file_digests)


def _stamps(name: str, blobs: BlobStore) -> list[tuple[int, int, int]]:
    """Return the inode, the size and the change time of each of a layer's blobs, or nothing if one is missing."""
    with suppress(OSError):
        statuses = [os.stat(blobs.folder / blob) for blob in name.split("+")]
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]
    return []
