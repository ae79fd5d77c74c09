"""A node's free memory, and the kills of the kernel's out-of-memory (OOM) killer. For cgroups v1 and v2."""

import os
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path

from llenvs_ray.node.disk import ResourceLevel
from llenvs_ray.runtimes.procfs import cgroup_of, count_in, memory_limit, memory_used, number_in, text_of

_NEAR, _REAL_PART = 0.98, 0.1
_MACHINE_COUNTER = Path("/proc/vmstat")


class MemoryCgroup:
    """The memory cgroup of one container. Without root, this is often a cgroup that the whole job shares."""

    def __init__(self, pid: int, limit_mb: int | None) -> None:
        own = _cgroup_of_process(os.getpid())
        self._folder = folder = cgroup_of(pid, "memory") if pid else own
        self._own_limit = limit_mb * 2**20 if folder and limit_mb and memory_limit(folder) == limit_mb * 2**20 else None
        counters = [folder / "memory.events", folder / "memory.oom_control"] if folder else []
        self._counter = next(filter(os.path.exists, counters), _MACHINE_COUNTER)  # The root of cgroups v2 has none.
        self._kills = self._count_kills()
        self.limited_by = _limited_from(folder if folder == own else folder.parent) if folder else ()
        """The cgroups whose memory limits this container shares with others."""

    def has_new_kills(self) -> bool:
        before, self._kills = self._kills, max(self._count_kills(), self._kills)
        return self._kills > before

    def has_hit_own_limit(self) -> bool:
        if not (self._folder and self._own_limit):
            return False
        peak = number_in(self._folder / "memory.max_usage_in_bytes")
        return peak >= _NEAR * self._own_limit or count_in(text_of(self._folder / "memory.events"), "oom ") > 0

    def is_filled_by(self, file_bytes: int) -> bool:
        """Whether that many bytes in a tmpfs are charged to the container, and take a real part of its own limit."""
        charged = count_in(text_of(self._folder / "memory.stat"), "shmem ") if self._folder else 0
        return bool(self._own_limit and min(charged, file_bytes) > _REAL_PART * self._own_limit)

    def _count_kills(self) -> int:
        return count_in(text_of(self._counter), "oom_kill ")


def kills_on_machine() -> int:
    """Return the OOM kills of all cgroups together. While this number stays the same, no cgroup needs reading."""
    return count_in(text_of(_MACHINE_COUNTER), "oom_kill ")


def memory_level(cgroups: Iterable[Path]) -> ResourceLevel:
    """Return the level of the machine or of a cgroup, whichever has least free. The file cache counts as free."""
    info = text_of("/proc/meminfo")
    levels = [ResourceLevel(1024 * count_in(info, "MemAvailable:"), 1024 * count_in(info, "MemTotal:"))]
    for folder in cgroups:
        if limit := memory_limit(folder):
            levels.append(ResourceLevel(max(limit - memory_used(folder), 0), limit))
    return min(levels)


@cache
def _cgroup_of_process(pid: int) -> Path | None:
    return cgroup_of(pid, "memory")


@lru_cache(64)
def _limited_from(folder: Path) -> tuple[Path, ...]:
    return tuple(each for each in (folder, *folder.parents) if memory_limit(each))
