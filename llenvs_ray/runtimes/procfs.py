"""Reads a container's processes and cgroups from outside, which works whatever the processes have done."""

import asyncio
import os
import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from llenvs_ray.core.blame import StopCause
from llenvs_ray.core.errors import LlenvsError
from llenvs_ray.runtimes import programs
from llenvs_ray.runtimes.base import HostHandle

_CGROUPS = Path("/sys/fs/cgroup")
_CHANNEL_NAME = "llenvs-ray"
_STAT = re.compile(r"\d+ \((?P<name>.*)\) (?P<state>\S) \d+ (?P<group>\d+) ", re.DOTALL)
_BLOCK_BYTES, _NO_LIMIT = 512, 2**60
_CROWD, _CROWDED_POLLS, _NEARLY_ALL = 500, 5, 0.9
_STATS_SECONDS, _POLLS_PER_COMMAND = 10, 8
_LISTING_SECONDS = 0.25


async def stopped(host_handle: HostHandle | None) -> StopCause | None:
    """Return how the container is kept from answering, if it is: frozen, overcrowded, or with a stopped channel."""
    stats: list[str] = []
    if host_handle and (pid := host_handle.pid):
        if (first := _STAT.match(text_of(f"/proc/{pid}/stat"))) and (first["state"] == "T" or _is_frozen(pid)):
            return "container"
        if _is_crowded(pid):
            return "crowded_out"
        stats = [text_of(f"{folder}/stat") for folder in _processes(pid)]
    elif host_handle and host_handle.stats_command:
        with suppress(LlenvsError):
            stats = (
                await asyncio.to_thread(programs.run, host_handle.stats_command, _STATS_SECONDS)
            ).stdout.splitlines()
    found = list(filter(None, map(_STAT.match, stats)))
    groups = {each["group"] for each in found if each["name"] == _CHANNEL_NAME}
    return "channel" if any(each["state"] == "T" and each["group"] in groups for each in found) else None


class StopWatcher:
    """Tells whether waiting for a container is futile. The engine asks once a second while it waits."""

    def __init__(self, host_handle: HostHandle | None) -> None:
        self._host_handle, self._polls, self._polls_stopped = host_handle, 0, 0

    async def stays_stopped(self) -> bool:
        """A single sighting is not enough, because the channel stops a command's processes before it kills them."""
        self._polls += 1
        is_costly = self._host_handle and self._host_handle.stats_command
        if is_costly and not self._polls_stopped and self._polls % _POLLS_PER_COMMAND:
            return False
        found = await stopped(self._host_handle)
        self._polls_stopped = self._polls_stopped + 1 if found else 0
        return self._polls_stopped >= (_CROWDED_POLLS if found == "crowded_out" else 2)


def memory_held(first_pid: int) -> int:
    """Return the bytes of memory that a container's processes hold, without the file cache."""
    statuses = (text_of(f"{folder}/status") for folder in _processes(first_pid))
    return 1024 * sum(count_in(status, "RssAnon:") + count_in(status, "RssShmem:") for status in statuses)


def deleted_bytes(first_pid: int) -> int:
    """Return the size of the deleted files that a container's processes hold open, which no folder lists."""
    sizes = {}
    for folder in _processes(first_pid):
        with suppress(OSError):
            for name in os.listdir(f"{folder}/fd"):
                with suppress(OSError):
                    if not (found := os.stat(f"{folder}/fd/{name}")).st_nlink:
                        sizes[found.st_dev, found.st_ino] = found.st_blocks * _BLOCK_BYTES
    return sum(sizes.values())


def cgroup_of(pid: int, controller: str) -> Path | None:
    """Return the folder of a process's cgroup, under cgroups v1 or v2."""
    paths: dict[str, str] = {}
    for line in text_of(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
    if controller in paths:
        return _CGROUPS / controller / paths[controller]
    return _CGROUPS / paths[""] if "" in paths else None


def text_of(path: Path | str) -> str:
    """Return a kernel file's content, or an empty string once its process or cgroup is gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def count_in(text: str, name: str) -> int:
    """Return the number on the line that starts with `name`, or 0."""
    _, found, rest = f"\n{text}".partition(f"\n{name}")
    return int(rest.split(maxsplit=1)[0]) if found else 0


def number_in(file: Path) -> int:
    """Return the number that a cgroup's file holds, or 0 if the file is missing or says `max`."""
    return int(text) if (text := text_of(file).strip()).isdigit() else 0


def memory_limit(cgroup: Path) -> int | None:
    limit = number_in(cgroup / "memory.max") or number_in(cgroup / "memory.limit_in_bytes")
    return limit if 0 < limit < _NO_LIMIT else None


def memory_used(cgroup: Path) -> int:
    """Return a cgroup's memory use without the file cache, which the kernel frees when it must."""
    stat, is_v1 = text_of(cgroup / "memory.stat"), cgroup.is_relative_to(_CGROUPS / "memory")
    cache = sum(count_in(stat, f"{'total_' * is_v1}{kind}active_file ") for kind in ("", "in"))
    return number_in(cgroup / ("memory.usage_in_bytes" if is_v1 else "memory.current")) - cache


def _is_crowded(pid: int) -> bool:
    """Whether hundreds of processes hold nearly all the memory or processes that the container may have."""
    if (count := len(_processes(pid))) < _CROWD:
        return False
    pids, memory = cgroup_of(pid, "pids"), cgroup_of(pid, "memory")
    if pids and 0 < _NEARLY_ALL * number_in(pids / "pids.max") <= count:
        return True
    is_own = memory != cgroup_of(os.getpid(), "memory")
    return bool(memory and is_own and (limit := memory_limit(memory)) and memory_used(memory) >= _NEARLY_ALL * limit)


def _is_frozen(pid: int) -> bool:
    if not (folder := cgroup_of(pid, "freezer")):
        return False
    return text_of(folder / "freezer.state") == "FROZEN\n" or count_in(text_of(folder / "cgroup.events"), "frozen ") > 0


def _processes(first_pid: int) -> list[str]:
    """Return the folder in a /proc of each of a container's processes."""
    proc = f"/proc/{first_pid}/root/proc"
    with suppress(OSError):
        try:
            return [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit()]
        except PermissionError:  # A root on fuse-overlayfs is closed to all outside the node daemon's user namespace.
            by_namespace = _processes_by_namespace(time.monotonic() // _LISTING_SECONDS)
            return by_namespace.get(os.readlink(f"/proc/{first_pid}/ns/pid"), [])
    return []


@lru_cache(1)
def _processes_by_namespace(moment: float) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            found.setdefault(os.readlink(f"/proc/{pid}/ns/pid"), []).append(f"/proc/{pid}")
    return found
