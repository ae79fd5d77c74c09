"""The free space on a node's scratch disk, in bytes and in inodes."""

import asyncio
import os
from pathlib import Path
from typing import Literal, NamedTuple

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.base import Runtime

type NodeResource = Literal["bytes", "inodes", "memory"]

RESERVE: dict[NodeResource, int] = {"bytes": 16 * 2**20, "inodes": 100, "memory": 0}
"""The node is short of a resource when less than this is free. Memory is only short when a process is OOM-killed."""
_POLLS_BEFORE_MEASURING, _POLL_SECONDS = 50, 0.2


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


def is_full(folder: Path) -> bool:
    return any(level.free < RESERVE[resource] for resource, level in disk_levels(folder).items())


async def await_room(runtime: Runtime) -> None:
    """Wait until the disk is not full. Raise `MachineError` if removing all containers would not free enough."""
    while True:
        for _ in range(_POLLS_BEFORE_MEASURING):
            if not is_full(runtime.scratch):
                return
            await asyncio.sleep(_POLL_SECONDS)
        usage, levels = (await runtime.disk_usage()).values(), disk_levels(runtime.scratch)
        held = {"bytes": sum(size for size, _ in usage), "inodes": sum(inodes for _, inodes in usage)}
        if any(level.free + held[resource] < RESERVE[resource] for resource, level in levels.items()):
            advice = "Stored rows are intact. Make room or set LLENVS_RAY_SCRATCH, and run the job again."
            raise MachineError(f"The disk of {runtime.scratch.resolve().parent} is full. {advice}")
