"""Finds open or mapped files that a copy's processes could not use as the original's do. This needs root."""

import ctypes
import mmap
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_MAPPING = re.compile(rb"^([0-9a-f]+)-[0-9a-f]+ r... ([0-9a-f]+) \S+ \d+ +(/.*)$", re.MULTILINE)
_PRESENT_FILE_PAGE, _FRAME = 1 << 63 | 1 << 61, (1 << 55) - 1  # Bits of an entry of /proc/PID/pagemap.
_SQLITE_HEADER, _SQLITE_JOURNAL_BYTE, _SQLITE_WAL = b"SQLite format 3\0", 18, b"\2"
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def why_no_copy(processes: Iterable[Path], upper: Path) -> str | None:
    """Return why a dump would not restore faithfully, or None.

    `processes` are the container's folders in /proc, and `upper` is the upper directory of its overlay.
    """
    for process in processes:
        with suppress(OSError):  # The process has ended.
            if path := _stale_mapping(process, upper):
                return f"a process still has the bytes that {path} had when it was mapped, and a copy would not"
            if path := _writable_database(process):
                return f"a process has {path} open, and SQLite would refuse to write to the copy's new inode"
    return None


def _stale_mapping(process: Path, upper: Path) -> str | None:
    """Return a file whose read-only mapping still shows the lower layer, after a write copied the file up."""
    for address, offset, name in _MAPPING.findall((process / "maps").read_bytes()):
        with suppress(OSError, ValueError):  # The file is not in the upper directory, or ends before that offset.
            os.getxattr(file := f"{upper}{os.fsdecode(name)}", "trusted.overlay.origin", follow_symlinks=False)
            if os.path.realpath(file) == file and not _maps_same_page(process, int(address, 16), file, int(offset, 16)):
                return os.fsdecode(name)
    return None


def _maps_same_page(process: Path, address: int, file: str, offset: int) -> bool:
    """Return whether the process maps the file's current page. A private copy tells nothing, and so counts too."""
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        with mmap.mmap(descriptor, 1, access=mmap.ACCESS_COPY, offset=offset) as own:
            ours = _frame(Path("/proc/self"), ctypes.addressof(ctypes.c_char.from_buffer(own)))
            return _frame(process, address) in (ours, None)
    finally:
        os.close(descriptor)


def _frame(process: Path, address: int) -> int | None:
    """Return the physical page behind a mapped address of a file. Reading the address first faults the page in."""
    with open(process / "mem", "rb", 0) as memory, open(process / "pagemap", "rb", 0) as pages:
        os.pread(memory.fileno(), 1, address)
        entry = memoryview(os.pread(pages.fileno(), 8, address // mmap.PAGESIZE * 8)).cast("Q")[0]
    return entry & _FRAME if entry & _PRESENT_FILE_PAGE == _PRESENT_FILE_PAGE else None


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
