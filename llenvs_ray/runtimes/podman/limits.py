"""CPU, memory and process limits, as far as this user's cgroups can enforce them."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

from llenvs_ray.runtimes.base import ContainerSpec

MAX_PROCESSES = 4096
_CPU_PERIOD_US = 100_000
_CGROUPS = Path("/sys/fs/cgroup")
_CONTROLLERS = frozenset({"cpu", "memory", "pids"})
_REFUSALS = (  # The files and counters in which cgroups v2 and v1 record that a limit was hit.
    ("pids", "pids.events", "max"),
    ("pids", "pids/pids.events", "max"),
    ("memory", "memory.events", "oom_kill"),
    ("memory", "memory/memory.oom_control", "oom_kill"),
)


def delegated_cgroup() -> str:
    """Return the folder under which this user may make cgroups v2, if there is one."""
    uid = os.geteuid()
    return f"{_CGROUPS}/user.slice/user-{uid}.slice/user@{uid}.service" if uid else str(_CGROUPS)


@cache
def unenforced() -> frozenset[str]:
    """Return the cgroup controllers that Podman cannot use. It refuses a container that asks for one of them."""
    uid, root = os.geteuid(), _CGROUPS
    if uid == 0 and not (root / "cgroup.controllers").exists():
        return frozenset(name for name in _CONTROLLERS if not (root / name).exists())
    # An ordinary user has the controllers that systemd delegates, which needs cgroups v2 and the session's D-Bus.
    if uid and not os.path.exists(Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{uid}", "bus")):
        return _CONTROLLERS
    listing = Path(delegated_cgroup(), "cgroup.controllers")
    return _CONTROLLERS - set(listing.read_text().split() if listing.exists() else ())


def resource_limits(spec: ContainerSpec) -> dict[str, dict[str, int]]:
    limits = {"pids": {"limit": MAX_PROCESSES}}
    if spec.cpus:
        limits["cpu"] = {"quota": round(spec.cpus * _CPU_PERIOD_US), "period": _CPU_PERIOD_US}
    if spec.memory_mb:
        limits["memory"] = {"limit": spec.memory_mb * 2**20, "swap": spec.memory_mb * 2**20}
    return {name: limit for name, limit in limits.items() if name not in unenforced()}


def has_hit_limits(pid: int, limited: Collection[str]) -> bool:
    """Whether a running container has been refused a process, or has lost one for want of memory."""
    for controller, name, counter in _REFUSALS:
        with suppress(OSError):
            counts = Path(f"/proc/{pid}/root/sys/fs/cgroup", name).read_text()
            if controller in limited and re.search(rf"^{counter} [1-9]", counts, re.MULTILINE):
                return True
    return False
