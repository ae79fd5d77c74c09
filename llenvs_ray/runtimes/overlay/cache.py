"""Directories that a node's containers share: unpacked layers and dumps, and images."""

import itertools
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class _Item:
    folder: Path
    holders: set[str] = field(default_factory=set)
    filling: threading.Lock = field(default_factory=threading.Lock)
    filled: tuple[Any, int] | None = None
    temporary_source: Path | None = None


class Cache:
    """Past `limit` bytes, those that no container stands on go, longest unused first. Safe across threads.

    One that was unpacked from a file in the scratch folder, as a fork's layer is, also goes once that file is removed.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._items: dict[str, _Item] = {}
        self._lock = threading.Lock()
        self._numbers = itertools.count()

    def hold[T](self, holder: str, key: str, fill: Callable[[Path], tuple[T, int]], source: Path | None = None) -> T:
        """The first caller's `fill(folder)` unpacks `source`, and gives the value and its size.

        What has no size is never evicted.
        """
        with self._lock:
            item = self._items.pop(key, None) or _Item(Path(f"{next(self._numbers):x}"))
            self._items[key] = item
            item.holders.add(holder)
        with item.filling:
            if item.filled is None:
                shutil.rmtree(item.folder, ignore_errors=True)  # Of a fill that failed.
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
        doomed = []
        with self._lock:
            for key, item in list(self._items.items()):
                if item.holders or not (item.filled and item.filled[1]):
                    continue
                if self._used > self._limit or (item.temporary_source and not item.temporary_source.exists()):
                    self._used -= item.filled[1]
                    doomed.append(self._items.pop(key).folder)
        for folder in doomed:
            shutil.rmtree(folder, ignore_errors=True)
