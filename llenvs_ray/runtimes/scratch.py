"""Where a node's working files go, and what they cost it if that place is in memory, as on a diskless node."""

import os
from functools import cache
from pathlib import Path

from llenvs_ray.core.allocation import Resources, allocated_resources
from llenvs_ray.core.files import nearest_existing
from llenvs_ray.runtimes.deadlines import STALL_SECONDS, StalledError
from llenvs_ray.runtimes.programs import run

_SHARED_FILESYSTEMS = ("nfs", "lustre", "gpfs", "fhgfs", "ceph", "panfs", "cifs", "smb2", "fuseblk", "fuse")
_CACHE_SHARE_OF_MEMORY = 1 / 4


def scratch_parent() -> Path:
    """Avoid /tmp, which is often held in memory, because layers can be large. Ignore a TMPDIR that nodes share."""
    temporary = os.environ.get("TMPDIR")
    if not (folder := os.environ.get("LLENVS_RAY_SCRATCH")):
        folder = temporary if temporary and _filesystem_of(temporary) not in _SHARED_FILESYSTEMS else "/var/tmp"
    return Path(folder).resolve()


def is_in_memory(folder: Path) -> bool:
    return _filesystem_of(str(nearest_existing(folder))) in ("tmpfs", "ramfs")


def cache_limit(wanted_bytes: int) -> int:
    """Return how much a node's cache of unpacked images and snapshots may hold."""
    return min(wanted_bytes, int(_cache_memory_mb() * 2**20)) if is_in_memory(scratch_parent()) else wanted_bytes


def offered_resources() -> Resources:
    """Return what this process's allocation leaves for rollouts, once a cache in memory has its share."""
    allocated = allocated_resources()
    return Resources(allocated.cpus, allocated.memory_mb - _cache_memory_mb() * is_in_memory(scratch_parent()))


def _cache_memory_mb() -> float:
    return allocated_resources().memory_mb * _CACHE_SHARE_OF_MEMORY


@cache
def _filesystem_of(folder: str) -> str:
    try:
        return run(["stat", "--file-system", "--format=%T", folder], STALL_SECONDS).stdout.strip()
    except StalledError:  # Only a network filesystem stalls on `stat`.
        return "nfs"
