"""Directories that a node's containers share: unpacked layers, unpacked dumps and images."""

import itertools
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llenvs_ray.runtimes import syscalls

MAX_IDLE_MOUNTS = 256
"""A mounted image takes no room on the disk, so the cache limits the number of those that no container uses."""
MAX_UNUSED = 4096
_UNUSED_SHARE_OF_DISK = 1 / 3
"""Directories that were filled ahead of need may never be used, so their number and their share of the free disk are
limited too."""
_BYTES_PER_INODE = 4096


@dataclass
class _Item:
    folder: Path
    holders: set[str] = field(default_factory=set)
    filling: threading.Lock = field(default_factory=threading.Lock)
    filled: tuple[Any, int] | None = None
    temporary_source: Path | None = None


class DirectoryCache:
    """A thread-safe cache that evicts the least recently used directories that no container holds, past `limit` bytes.

    A directory that was unpacked from a file in the scratch folder, as a fork's layer is, is also evicted once that
    file is removed.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._items: dict[str, _Item] = {}
        self._unused: dict[str, int] = {}
        """The size of each directory that was filled ahead of need, and that no container has held yet."""
        self._unused_limit = math.inf
        self._lock = threading.Lock()
        self._numbers = itertools.count()

    def hold[T](self, holder: str, key: str, fill: Callable[[Path], tuple[T, int]], source: Path | None = None) -> T:
        """Return the value for `key`, and keep its directory until `holder` is released.

        On a miss, `fill(folder)` unpacks `source` and returns the value and the bytes that it takes. A size of 0 means
        that the folder is a mount point, or stays empty.
        """
        with self._lock:
            item = self._items.pop(key, None) or _Item(Path(f"{next(self._numbers):x}"))
            self._items[key] = item
            item.holders.add(holder)
            self._unused.pop(key, None)
        with item.filling:
            if item.filled is None:
                _remove(item.folder)  # An earlier fill may have failed halfway.
                item.folder.mkdir()
                item.filled = fill(item.folder)
                item.temporary_source = _if_temporary(source)
                with self._lock:
                    self._used += item.filled[1]
                if self._used > self._limit:
                    self._evict()
        value: T = item.filled[0]
        return value

    @contextmanager
    def reserved(self, size: int) -> Iterator[Path | None]:
        """Make room for `size` bytes, and give an empty folder to fill ahead of need. Gives None if there is no room.

        The folder is removed at the end of the block, unless it was given to `keep`.
        """
        if not (folder := self._reserve(size)):
            yield None
            return
        try:
            if self._used > self._limit or self._is_crowded():
                self._evict()
            folder.mkdir()
            yield folder
        finally:
            with self._lock:
                if is_left_over := bool(self._items.pop(key := _reservation_key(folder), None)):
                    self._used -= self._unused.pop(key)
            if is_left_over:
                _remove(folder)

    def keep(self, folder: Path, key: str, value: object, source: Path) -> None:
        """Make a reserved folder the directory for `key`, unless there is one. It holds what `source` unpacks to."""
        temporary_source = _if_temporary(source)
        with self._lock:
            if key not in self._items:
                del self._items[_reservation_key(folder)]
                self._unused[key] = size = self._unused.pop(_reservation_key(folder))
                self._items[key] = _Item(folder, filled=(value, size), temporary_source=temporary_source)

    def release(self, holders: set[str]) -> None:
        with self._lock:
            for item in self._items.values():
                item.holders -= holders
        self._evict()

    def discard(self, key: str) -> bool:
        """Remove the directory for `key`, if there is one. Return False if a container holds it, so that it stays."""
        with self._lock:
            if not (item := self._items.get(key)) or item.holders:
                return not item
            self._used -= item.filled[1] if item.filled else 0
            del self._items[key]
        _remove(item.folder)
        return True

    def _reserve(self, size: int) -> Path | None:
        free = _free_bytes()
        with self._lock:
            self._unused_limit = (free + sum(self._unused.values())) * _UNUSED_SHARE_OF_DISK
            held = (item.filled[1] for item in self._items.values() if item.filled and item.holders)
            if size > self._unused_limit or (self._used + size > self._limit and sum(held) + size > self._limit):
                return None
            key = _reservation_key(folder := Path(f"{next(self._numbers):x}"))
            self._items[key], self._unused[key] = _Item(folder, {key}, filled=(None, size)), size
            self._used += size
            return folder

    def _is_crowded(self) -> bool:
        with self._lock:
            return self._has_surplus_unused(sum(self._unused.values()))

    def _has_surplus_unused(self, unused_bytes: int) -> bool:
        return len(self._unused) > MAX_UNUSED or unused_bytes > self._unused_limit

    def _evict(self) -> None:
        evicted = []
        with self._lock:
            idle = {key: item for key, item in self._items.items() if not item.holders and not item.filling.locked()}
            mounts = [key for key, item in idle.items() if item.filled and not item.filled[1]]
            surplus_mounts = set(mounts[:-MAX_IDLE_MOUNTS])
            unused_bytes = sum(self._unused.values())
            for key, item in idle.items():
                size = item.filled[1] if item.filled else 0
                is_orphaned = item.temporary_source and not item.temporary_source.exists()
                is_surplus = key in surplus_mounts or (key in self._unused and self._has_surplus_unused(unused_bytes))
                if not item.filled or is_surplus or (size and self._used > self._limit) or is_orphaned:
                    unused_bytes -= self._unused.pop(key, 0)
                    self._used -= size
                    evicted.append(self._items.pop(key).folder)
        for folder in evicted:
            _remove(folder)


def _reservation_key(folder: Path) -> str:
    return f"reserved {folder}"


def _if_temporary(source: Path | None) -> Path | None:
    return source if source and source.parent.resolve().is_relative_to(Path.cwd()) else None


def _free_bytes() -> int:
    """Return the free room of the scratch disk. Small files can use up its inodes first, if it counts them."""
    disk = os.statvfs(".")
    free = disk.f_bavail * disk.f_frsize
    return min(free, disk.f_favail * _BYTES_PER_INODE) if disk.f_files else free


def _remove(folder: Path) -> None:
    syscalls.unmount(folder)
    with suppress(OSError):
        if not folder.is_mount():  # The files of a mounted image belong to Podman's store.
            shutil.rmtree(folder, ignore_errors=True)
