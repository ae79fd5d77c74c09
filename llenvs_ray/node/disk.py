"""The free space on a node's scratch disk, in bytes and in inodes."""

import asyncio
import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.base import Runtime

type NodeResource = Literal["bytes", "inodes", "memory"]

RESERVE: dict[NodeResource, int] = {"bytes": 16 * 2**20, "inodes": 100, "memory": 0}
"""The node is short of a resource when less than this is free. Memory is only short when a process is OOM-killed."""
_POLLS_BEFORE_MEASURING, _POLL_SECONDS = 50, 0.2
_READING_SECONDS = 0.002


class ResourceLevel(NamedTuple):
    free: int
    capacity: int


def disk_levels(folder: Path) -> dict[NodeResource, ResourceLevel]:
    """Return no levels once the folder is gone. Leave out a resource that the filesystem does not limit."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return {}
    levels: dict[NodeResource, ResourceLevel] = {}
    if disk.f_blocks:
        levels["bytes"] = ResourceLevel(disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)
    if disk.f_files:
        levels["inodes"] = ResourceLevel(disk.f_favail, disk.f_files)
    return levels


def recent_disk_levels(folder: Path) -> dict[NodeResource, ResourceLevel]:
    """Like `disk_levels`, but up to 2 ms old. The routine checks of all of a worker's rollouts share one reading."""
    return _disk_levels_at(folder, time.monotonic() // _READING_SECONDS)


@lru_cache(8)
def _disk_levels_at(folder: Path, moment: float) -> dict[NodeResource, ResourceLevel]:
    return disk_levels(folder)


def is_full(folder: Path) -> bool:
    return lacks_room(disk_levels(folder))


def lacks_room(levels: dict[NodeResource, ResourceLevel]) -> bool:
    return any(level.free < RESERVE[resource] for resource, level in levels.items())


async def await_room(runtime: Runtime) -> None:
    """Wait until the disk is not full. Raise `MachineError` if removing all containers would not free enough."""
    while True:
        for _ in range(_POLLS_BEFORE_MEASURING):
            if not lacks_room(recent_disk_levels(runtime.scratch)):
                return
            await asyncio.sleep(_POLL_SECONDS)
        usage, levels = (await runtime.disk_usage()).values(), disk_levels(runtime.scratch)
        held = {"bytes": sum(size for size, _ in usage), "inodes": sum(inodes for _, inodes in usage)}
        if any(level.free + held[resource] < RESERVE[resource] for resource, level in levels.items()):
            advice = "Stored rows are intact. Make room or set LLENVS_RAY_SCRATCH, and run the job again."
            raise MachineError(f"The disk of {runtime.scratch.resolve().parent} is full. {advice}")
