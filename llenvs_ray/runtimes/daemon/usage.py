"""Measures each container's use of the scratch disk. This runs in the daemon, which can read every user's files."""

import os
from contextlib import suppress
from pathlib import Path

_BLOCK_BYTES = 512


def disk_usage(containers: Path) -> dict[str, tuple[int, int]]:
    """Return the bytes and the inodes of each folder in `containers`, without what is mounted below it."""
    with suppress(FileNotFoundError):
        device = containers.stat().st_dev
        return {folder.name: _usage(folder, device) for folder in containers.iterdir()}
    return {}


def _usage(top: Path, device: int) -> tuple[int, int]:
    size = inodes = 0
    folders = [str(top)]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:  # Files come and go during the walk.
            for entry in entries:
                with suppress(OSError):
                    if (found := entry.stat(follow_symlinks=False)).st_dev == device:
                        size, inodes = size + found.st_blocks * _BLOCK_BYTES, inodes + 1
                        folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
    return size, inodes
