"""What the kernel says about a container's processes. It is read from outside, so it works whatever they have done."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llenvs_ray.core.blame import Stopped

_CGROUPS = Path("/sys/fs/cgroup")
_CHANNEL_NAME = "llenvs-ray"
_STAT = re.compile(r"\d+ \((?P<name>.*)\) (?P<state>\S) \d+ (?P<group>\d+) ", re.DOTALL)
_BLOCK_BYTES = 512


def stopped(first_pid: int) -> Stopped | None:
    """Whether the container was stopped as a whole, or a process that serves its channel was."""
    if not first_pid:
        return None
    if (first := _STAT.match(text_of(f"/proc/{first_pid}/stat"))) and (first["state"] == "T" or _is_frozen(first_pid)):
        return "container"
    found = [match for folder in _processes(first_pid) if (match := _STAT.match(text_of(f"{folder}/stat")))]
    groups = {each["group"] for each in found if each["name"] == _CHANNEL_NAME}
    return "channel" if any(each["state"] == "T" and each["group"] in groups for each in found) else None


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
