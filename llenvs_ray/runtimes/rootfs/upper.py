"""Keeps the index of an upper directory up to date. A large directory is walked only if it may have changed.

It is known to be unchanged if inotify reports nothing, and the files that processes hold open are as they were. After
any event the whole directory is walked, because an event does not name every changed path: a step can link to a file,
write through the new name, and remove that name again.
"""

from itertools import islice
from pathlib import Path

from llenvs_ray.runtimes.rootfs import changes, writers
from llenvs_ray.runtimes.rootfs.inotify import Inotify, WatchGroup

WATCHED_FROM_ENTRIES = 500
"""A smaller directory is always walked, which takes about as long as a look at the processes."""
_WALKS_AFTER_REFUSAL = 16


class UpperDirectory:
    def __init__(self, path: Path, mount: Path, xattr_prefix: str, inotify: Inotify) -> None:
        """`path` is the folder in which every change to `mount` shows. For a whole copy, it is `mount` itself."""
        self._path, self._mount, self._xattr_prefix, self._inotify = path, mount, xattr_prefix, inotify
        self._group = WatchGroup()
        self._index: changes.UpperIndex = {}
        self._open_files: writers.OpenFiles | None = None
        self._unwatched_walks_left = 0

    @property
    def behind_fuse(self) -> Path | None:
        """The directory itself, if fuse-overlayfs serves the mount."""
        return None if self._xattr_prefix else self._path

    def walk(self) -> changes.UpperIndex:
        return changes.index(self._path, self._xattr_prefix)

    def index(self, pid: int | None) -> changes.UpperIndex:
        """Return the present index, which is the same object as the last one if nothing has changed.

        `pid` is the container's first process, 0 if that is unknown, or None if no process holds a file open.
        """
        if (now := self._index_if_small() or self._index_of_large(pid)) is not self._index and now != self._index:
            self._index = now
        return self._index

    def _index_if_small(self) -> changes.UpperIndex | None:
        if len(self._index) >= WATCHED_FROM_ENTRIES:
            return None
        self._open_files = None
        start = dict(islice(changes.entries(self._path, self._xattr_prefix), WATCHED_FROM_ENTRIES))
        return start if len(start) < WATCHED_FROM_ENTRIES else None

    def _index_of_large(self, pid: int | None) -> changes.UpperIndex:
        if self._unwatched_walks_left:
            self._unwatched_walks_left -= 1
            return self.walk()
        # The processes come first, so that a file which one of them closes meanwhile shows as an event.
        open_files = frozenset() if pid is None else writers.open_files(pid, self._mount)
        if open_files is not None and open_files == self._open_files and self._inotify.is_quiet(self._group):
            return self._index
        self._open_files = None  # A walk that fails leaves directories unwatched.
        self._inotify.restart(self._group)
        now = dict(changes.entries(self._path, self._xattr_prefix, self._watch))
        self._open_files = open_files
        self._unwatched_walks_left = _WALKS_AFTER_REFUSAL if self._group.is_refused else 0
        return now

    def _watch(self, folder: str) -> None:
        """Before Linux 6.5 only the mount reports writes. Only the upper directory reports what is copied up."""
        self._inotify.watch(self._group, f"{self._path}/{folder}")
        if self._mount != self._path:
            self._inotify.watch(self._group, f"{self._mount}/{folder}")
