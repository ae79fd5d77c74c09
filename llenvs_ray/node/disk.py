"""The room on a node's scratch disk, in bytes and in inodes."""

import asyncio
import os
from pathlib import Path
from typing import Literal, NamedTuple

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.base import Runtime

type Resource = Literal["bytes", "inodes", "memory"]

RESERVE: dict[Resource, int] = {"bytes": 16 * 2**20, "inodes": 100, "memory": 0}
"""With less than this free, the node is short. Of memory it is short only when the kernel kills a process."""
_CLEARING_LOOKS, _LOOK_SECONDS = 50, 0.2


class Level(NamedTuple):
    free: int
    capacity: int


def disk_levels(folder: Path) -> dict[Resource, Level]:
    """Empty once the folder is gone. A filesystem with no limit reports a capacity of 0, and that is left out."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return {}
    levels: dict[Resource, Level] = {}
    if disk.f_blocks:
        levels["bytes"] = Level(disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)
    if disk.f_files:
        levels["inodes"] = Level(disk.f_favail, disk.f_files)
    return levels


def is_full(folder: Path) -> bool:
    return any(level.free < RESERVE[resource] for resource, level in disk_levels(folder).items())


async def await_room(runtime: Runtime) -> None:
    """Wait for as long as containers hold the room that is missing, because each of them ends in time."""
    while True:
        for _ in range(_CLEARING_LOOKS):
            if not is_full(runtime.scratch):
                return
            await asyncio.sleep(_LOOK_SECONDS)
        usage, levels = (await runtime.disk_usage()).values(), disk_levels(runtime.scratch)
        held = {"bytes": sum(size for size, _ in usage), "inodes": sum(inodes for _, inodes in usage)}
        if any(level.free + held[resource] < RESERVE[resource] for resource, level in levels.items()):
            advice = "Stored rows are intact. Make room or set LLENVS_RAY_SCRATCH, and run the job again."
            raise MachineError(f"The disk of {runtime.scratch.resolve().parent} is full. {advice}")
