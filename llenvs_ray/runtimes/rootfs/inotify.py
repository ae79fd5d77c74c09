"""Tells whether anything has happened in a set of directories, by inotify.

The limits on instances and watches count for the whole user, which includes the commands in the containers. So a node
daemon has one instance, and takes at most a quarter of the watches.
"""

import ctypes
import os
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVE, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _QUEUE_OVERFLOW = 0x400, 0x800, 0x4000
_ONLY_DIRECTORY, _DONT_FOLLOW, _ONE_SHOT = 0x1000000, 0x2000000, 0x80000000
_CHANGES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVE | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF
_MASK = ctypes.c_uint32(_CHANGES | _ONLY_DIRECTORY | _DONT_FOLLOW | _ONE_SHOT)
"""A watch ends with its first event, so that a busy writer neither fills the queue nor is slowed down."""
_EVENT = struct.Struct("iIII")
_LIMITS = Path("/proc/sys/fs/inotify/max_user_watches"), Path("/proc/sys/user/max_inotify_watches")


@dataclass(eq=False)
class WatchGroup:
    """Directories that are watched together. A watch needs no removal: it ends with its directory or its mount."""

    is_quiet: bool = False
    is_refused: bool = False
    """Whether a watch could not be added, because of a limit for example."""


class Inotify:
    """This class is thread-safe."""

    def __init__(self, most_watches: int | None = None) -> None:
        self._most_watches = _users_limit() // 4 if most_watches is None else most_watches
        self._descriptor, self._lock = -1, threading.Lock()
        self._groups: dict[int, WatchGroup] = {}

    def restart(self, group: WatchGroup) -> None:
        """Forget what has happened so far. Each of the group's directories must then be given to `watch` again."""
        with self._lock:
            self._read_events()
            group.is_quiet, group.is_refused = True, False

    def watch(self, group: WatchGroup, folder: str) -> None:
        with self._lock:
            if group.is_refused:
                return
            if self._descriptor < 0:
                self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if (number := _libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _MASK)) < 0:
                group.is_quiet = False
                if not isinstance(OSError(ctypes.get_errno(), ""), FileNotFoundError | NotADirectoryError):
                    self._refuse(group)
                return
            if (owner := self._groups.setdefault(number, group)) is not group:  # A symbolic link has led elsewhere.
                owner.is_quiet = group.is_quiet = False
            if len(self._groups) > self._most_watches:
                self._refuse(group)

    def is_quiet(self, group: WatchGroup) -> bool:
        """Return whether all of the group's directories were watched since its restart, and nothing happened there."""
        with self._lock:
            self._read_events()
            return group.is_quiet

    def _refuse(self, group: WatchGroup) -> None:
        """Give the group's watches back, because a part of them proves nothing."""
        group.is_quiet, group.is_refused = False, True
        for number in [number for number, owner in self._groups.items() if owner is group]:
            if self._groups.pop(number, None):
                _libc.inotify_rm_watch(self._descriptor, number)
                self._read_events()  # Each removal queues an event.

    def _read_events(self) -> None:
        with suppress(BlockingIOError):
            while self._descriptor >= 0:
                events, offset = os.read(self._descriptor, 2**16), 0
                while offset < len(events):
                    number, mask, _, name_length = _EVENT.unpack_from(events, offset)
                    offset += _EVENT.size + name_length
                    if mask & _QUEUE_OVERFLOW:
                        self._start_over()
                    elif group := self._groups.pop(number, None):
                        group.is_quiet = False

    def _start_over(self) -> None:
        """Events were lost, so any group may have changed, and any watch may have ended."""
        for group in self._groups.values():
            group.is_quiet = False
        self._groups.clear()
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)


def _users_limit() -> int:
    return min((int(file.read_text()) for file in _LIMITS if file.exists()), default=0)
