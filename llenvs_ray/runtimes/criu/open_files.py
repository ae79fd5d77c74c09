"""Finds open or mapped files that a copy's processes could not use as the original's do."""

import ctypes
import mmap
import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llenvs_ray.runtimes.criu import fields, images
from llenvs_ray.runtimes.criu.mount_points import MountedFolders, locate

_MAPPING = re.compile(rb"^([0-9a-f]+)-[0-9a-f]+ r... ([0-9a-f]+) \S+ \d+ +(/.*)$", re.MULTILINE)
_SHARED_MEMORY = re.compile(rb"^(\S+) ...s (\w+) \S+ (\d+) +(/(?:memfd:.*|dev/zero) \(deleted\))$", re.MULTILINE)
# Bits of an entry of /proc/PID/pagemap.
_PRESENT_FILE_PAGE, _MAPPED_ONCE, _FRAME = 1 << 63 | 1 << 61, 1 << 56, (1 << 55) - 1
_SQLITE_HEADER, _SQLITE_JOURNAL_BYTE, _SQLITE_WAL = b"SQLite format 3\0", 18, b"\2"
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def why_no_copy(dump: Path, inside: Path, uppers: MountedFolders) -> str | None:
    """Return why a dump would not restore faithfully, or None.

    `inside` leads to the container's root directory, and `uppers` are the upper directories of its overlays.
    """
    if any(inside.glob("dev/mqueue/*")):
        return "a POSIX message queue is in use"
    if path := _lost_socket(dump, inside):
        return f"CRIU takes the socket {path} for deleted, and nobody could connect to it in a copy"
    processes = list(inside.glob("proc/[0-9]*"))
    if path := _detached_memory(processes):
        return f"a process maps the shared memory {path} in a way that CRIU cannot follow without root"
    for process in processes:
        with suppress(OSError):  # The process has ended.
            if path := _stale_mapping(process, uppers):
                return f"a process still has the bytes that {path} had when it was mapped, and a copy would not"
            if path := _writable_database(process):
                return f"a process has {path} open, and SQLite would refuse to write to the copy's new inode"
    return None


def _lost_socket(dump: Path, inside: Path) -> str | None:
    """Return a socket whose file exists, although no socket of the dump is bound to it."""
    is_bound: dict[str, bool] = {}
    for entry in images.entries(dump / "files.img"):
        socket = images.decode(images.data(entry, fields.FILE_UNIX_SOCKET))
        path = os.fsdecode(images.data(socket, fields.SOCKET_NAME).partition(b"\0")[0])
        if path.startswith("/") and images.number(socket, fields.SOCKET_STATE) != fields.STATE_CONNECTED:
            is_bound[path] = is_bound.get(path, False) or not images.number(socket, fields.SOCKET_IS_DELETED)
    return next((path for path in is_bound if not is_bound[path] and _has_socket_file(inside, path)), None)


def _has_socket_file(inside: Path, path: str) -> bool:
    """A link on the way would lead to the node's own files from here, so it counts as a file that may be there."""
    places = [inside / part.relative_to("/") for part in (Path(path), *Path(path).parents[:-1])]
    return any(place.is_symlink() for place in places[1:]) or places[0].is_socket()


def _detached_memory(processes: Sequence[Path]) -> str | None:
    """Without root, CRIU reads shared memory through a mapping, and does not learn which file that is of.

    So it misreads a mapping that starts in the middle, and parts a memfd's mapping from its descriptors.
    """
    mapped: set[bytes] = set()
    for process in processes:
        offsets: dict[tuple[bytes, bytes], int] = {}
        with suppress(OSError):  # The process has ended.
            for addresses, offset, inode, name in _SHARED_MEMORY.findall((process / "maps").read_bytes()):
                if os.access(f"{process}/map_files/{addresses.decode().lstrip('0')}", os.F_OK):
                    return None
                offsets.setdefault((inode, name), int(offset, 16))
        if misread := [name for (_, name), offset in offsets.items() if offset]:
            return os.fsdecode(misread[0])
        mapped.update(name for _, name in offsets)
    for link in (link for process in processes if mapped for link in process.glob("fd/*")):
        with suppress(OSError):
            if os.fsencode(target := os.readlink(link)) in mapped:
                return target
    return None


def _stale_mapping(process: Path, uppers: MountedFolders) -> str | None:
    """Return a file whose read-only mapping still shows the lower layer, after a write copied the file up."""
    for address, offset, name in _MAPPING.findall((process / "maps").read_bytes()):
        with suppress(OSError, ValueError):  # The file is not in the upper directory, or ends before that offset.
            marks = os.listxattr(file := str(locate(uppers, os.fsdecode(name))), follow_symlinks=False)
            is_copied_up = any(mark.endswith(".overlay.origin") for mark in marks) and os.path.realpath(file) == file
            if is_copied_up and not _maps_same_page(process, int(address, 16), file, int(offset, 16)):
                return os.fsdecode(name)
    return None


def _maps_same_page(process: Path, address: int, file: str, offset: int) -> bool:
    """Return whether the process maps the file's current page. A private copy tells nothing, and so counts too."""
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        with mmap.mmap(descriptor, 1, access=mmap.ACCESS_COPY, offset=offset) as own:
            ours = Path("/proc/self"), ctypes.addressof(ctypes.c_char.from_buffer(own))
            _page(*ours)  # Both must have the page mapped before either entry is read.
            (their_entry, their_bytes), (our_entry, our_bytes) = _page(process, address), _page(*ours)
    finally:
        os.close(descriptor)
    if their_entry & _PRESENT_FILE_PAGE != _PRESENT_FILE_PAGE:
        return True
    if our_entry & _FRAME:
        return our_entry & _FRAME == their_entry & _FRAME
    # Only root learns which physical page it is. But a page that both map has equal bytes, and is mapped twice.
    return our_bytes == their_bytes and not (our_entry | their_entry) & _MAPPED_ONCE


def _page(process: Path, address: int) -> tuple[int, bytes]:
    """Return a page's entry in the page map, and its bytes. Reading those first faults the page in."""
    with open(process / "mem", "rb", 0) as memory, open(process / "pagemap", "rb", 0) as pages:
        content = os.pread(memory.fileno(), mmap.PAGESIZE, address)
        return memoryview(os.pread(pages.fileno(), 8, address // mmap.PAGESIZE * 8)).cast("Q")[0], content


def _writable_database(process: Path) -> str | None:
    """Return an SQLite database that the process has open for writing, unless it is in WAL mode.

    Before SQLite starts a rollback journal it checks the file's inode number, which differs in a copy.
    """
    for link in (process / "fd").iterdir():
        with suppress(OSError):
            is_read_write = link.lstat().st_mode & 0o600 == 0o600
            if is_read_write and stat.S_ISREG((status := link.stat()).st_mode) and status.st_nlink:
                with link.open("rb") as file:
                    path, start = os.readlink(link), file.read(_SQLITE_JOURNAL_BYTE + 1)
                is_new = not start and path.endswith(_SQLITE_SUFFIXES)
                if is_new or (start.startswith(_SQLITE_HEADER) and not start.endswith(_SQLITE_WAL)):
                    return path
    return None
