"""Directories that a node's containers share: unpacked layers, unpacked dumps and images."""

import itertools
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llenvs_ray.runtimes import syscalls

MAX_IDLE_MOUNTS = 256
"""A mounted image takes no room on the disk, so the cache limits the number of those that no container uses."""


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
        with item.filling:
            if item.filled is None:
                _remove(item.folder)  # An earlier fill may have failed halfway.
                item.folder.mkdir()
                item.filled = fill(item.folder)
                if source and source.parent.resolve().is_relative_to(Path.cwd()):
                    item.temporary_source = source
                with self._lock:
                    self._used += item.filled[1]
                if self._used > self._limit:
                    self._evict()
        value: T = item.filled[0]
        return value

    def release(self, holders: set[str]) -> None:
        with self._lock:
            for item in self._items.values():
                item.holders -= holders
        self._evict()

    def _evict(self) -> None:
        evicted = []
        with self._lock:
            idle = {key: item for key, item in self._items.items() if not item.holders and not item.filling.locked()}
            mounts = [key for key, item in idle.items() if item.filled and not item.filled[1]]
            surplus_mounts = set(mounts[:-MAX_IDLE_MOUNTS])
            for key, item in idle.items():
                size = item.filled[1] if item.filled else 0
                is_orphaned = item.temporary_source and not item.temporary_source.exists()
                if not item.filled or key in surplus_mounts or (size and self._used > self._limit) or is_orphaned:
                    self._used -= size
                    evicted.append(self._items.pop(key).folder)
        for folder in evicted:
            _remove(folder)


def _remove(folder: Path) -> None:
    syscalls.unmount(folder)
    with suppress(OSError):
        if not folder.is_mount():  # The files of a mounted image belong to Podman's store.
            shutil.rmtree(folder, ignore_errors=True)
