"""Finds the files that a container's processes can change without an inotify event, or without a new change time."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

type OpenFiles = frozenset[tuple[int, int, int]]
"""The device, the inode and the change time of each file."""

_NOT_IN_ROOT = (b"/dev/", b"/proc/", b"/sys/", b"/memfd:", b"/SYSV", b"/[aio]")


def mapped_files(pid: int) -> set[str]:
    """Return the paths of the files that the processes can write through memory. `pid` is the first process."""
    paths = set()
    for process in _processes(pid):
        with suppress(OSError):
            paths |= {"." + os.fsdecode(path) for _, path in _shared_maps(process)}
    return paths


def open_files(pid: int, mount: Path) -> OpenFiles | None:
    """Return the regular files that the processes hold open. A process can map one and write to it at any time.

    Returns None if a file may change without changing this result, as one that is mapped for writing does.
    """
    root = mount.absolute()
    own_folder, own_root = os.fsencode(f"{root.parent}/"), os.fsencode(f"{root}/")
    files, processes = set(), _processes(pid)
    for process in processes:
        try:
            if any(b"w" in rights and _is_in_root(path) for rights, path in _shared_maps(process)):
                return None
            # A process whose first thread has ended shows its descriptors and maps only under its other threads.
            if not (descriptors := os.listdir(process / "fd")) and len(os.listdir(process / "task")) > 1:
                return None
            for descriptor in descriptors:
                with suppress(FileNotFoundError):
                    path = os.readlink(link := os.fsencode(f"{process}/fd/{descriptor}"))
                    # During a dump CRIU is one of the processes, and writes its log beside the root.
                    if _is_in_root(path) and (path.startswith(own_root) or not path.startswith(own_folder)):
                        status = os.stat(link)
                        if stat.S_ISREG(status.st_mode) and status.st_nlink:
                            files.add((status.st_dev, status.st_ino, status.st_ctime_ns))
        except (FileNotFoundError, ProcessLookupError):  # The process has ended.
            continue
        except OSError:
            return None
    return frozenset(files) if processes else None


def _processes(pid: int) -> list[Path]:
    return list(Path(f"/proc/{pid}/root/proc").glob("[0-9]*"))


def _shared_maps(process: Path) -> Iterator[tuple[bytes, bytes]]:
    for line in (process / "maps").read_bytes().splitlines():
        if len(row := line.split(maxsplit=5)) == 6 and row[1].endswith(b"s"):
            yield row[1], row[5]


def _is_in_root(path: bytes) -> bool:
    return path.startswith(b"/") and not path.startswith(_NOT_IN_ROOT)
