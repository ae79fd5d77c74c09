"""What the kernel says about a container's processes. It is read from outside, so it works whatever they have done."""

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llenvs_ray.core.blame import Stopped
from llenvs_ray.core.errors import LlenvsError
from llenvs_ray.runtimes import programs
from llenvs_ray.runtimes.base import OnHost

_CGROUPS = Path("/sys/fs/cgroup")
_CHANNEL_NAME = "llenvs-ray"
_STAT = re.compile(r"\d+ \((?P<name>.*)\) (?P<state>\S) \d+ (?P<group>\d+) ", re.DOTALL)
_BLOCK_BYTES = 512
_STATS_SECONDS, _LOOKS_PER_COMMAND = 10, 8


async def stopped(on_host: OnHost | None) -> Stopped | None:
    """Whether the container was stopped as a whole, or a process that serves its channel was."""
    stats: list[str] = []
    if on_host and (pid := on_host.pid):
        if (first := _STAT.match(text_of(f"/proc/{pid}/stat"))) and (first["state"] == "T" or _is_frozen(pid)):
            return "container"
        stats = [text_of(f"{folder}/stat") for folder in _processes(pid)]
    elif on_host and on_host.stats_command:
        with suppress(LlenvsError):
            stats = (await asyncio.to_thread(programs.run, on_host.stats_command, _STATS_SECONDS)).stdout.splitlines()
    found = list(filter(None, map(_STAT.match, stats)))
    groups = {each["group"] for each in found if each["name"] == _CHANNEL_NAME}
    return "channel" if any(each["state"] == "T" and each["group"] in groups for each in found) else None


class StopWatcher:
    """Looks, once a second while the engine waits for a container, whether that wait is in vain."""

    def __init__(self, on_host: OnHost | None) -> None:
        self._on_host, self._looks, self._was_stopped = on_host, 0, False

    async def stays_stopped(self) -> bool:
        """Once is not enough, because the channel itself stops a command's processes before it kills them."""
        self._looks += 1
        is_costly = self._on_host and self._on_host.stats_command
        if is_costly and not self._was_stopped and self._looks % _LOOKS_PER_COMMAND:
            return False
        before, self._was_stopped = self._was_stopped, bool(await stopped(self._on_host))
        return before and self._was_stopped


def memory_held(first_pid: int) -> int:
    """The bytes that its processes hold, without the file cache."""
    statuses = (text_of(f"{folder}/status") for folder in _processes(first_pid))
    return 1024 * sum(count_in(status, "RssAnon:") + count_in(status, "RssShmem:") for status in statuses)


def deleted_bytes(first_pid: int) -> int:
    """The size of the deleted files that its processes hold open, which no folder lists."""
    sizes = {}
    for folder in _processes(first_pid):
        with suppress(OSError):
            for name in os.listdir(f"{folder}/fd"):
                with suppress(OSError):
                    if not (found := os.stat(f"{folder}/fd/{name}")).st_nlink:
                        sizes[found.st_dev, found.st_ino] = found.st_blocks * _BLOCK_BYTES
    return sum(sizes.values())


def cgroup_of(pid: int, controller: str) -> Path | None:
    """The folder of a process's cgroup, under cgroups v1 or v2."""
    paths: dict[str, str] = {}
    for line in text_of(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
    if controller in paths:
        return _CGROUPS / controller / paths[controller]
    return _CGROUPS / paths[""] if "" in paths else None


def text_of(path: Path | str) -> str:
    """A kernel file's content, which is empty once its process or cgroup is gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def count_in(text: str, name: str) -> int:
    """The number on the line that starts with `name`, or 0."""
    _, found, rest = f"\n{text}".partition(f"\n{name}")
    return int(rest.split(maxsplit=1)[0]) if found else 0


def _is_frozen(pid: int) -> bool:
    if not (folder := cgroup_of(pid, "freezer")):
        return False
    return text_of(folder / "freezer.state") == "FROZEN\n" or count_in(text_of(folder / "cgroup.events"), "frozen ") > 0


def _processes(first_pid: int) -> Iterator[str]:
    proc = f"/proc/{first_pid}/root/proc"
    with suppress(OSError):
        yield from (f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit())
