"""CPU, memory and process limits, as far as this user's cgroups can enforce them."""

import os
from functools import cache
from pathlib import Path

from llenvs_ray.runtimes.base import ContainerSpec

MAX_PROCESSES = 4096
_CPU_PERIOD_US = 100_000
_CONTROLLERS = frozenset({"cpu", "memory", "pids"})


@cache
def unenforced() -> frozenset[str]:
    """The controllers that Podman cannot use. It refuses a container that asks for one of them."""
    uid, root = os.geteuid(), Path("/sys/fs/cgroup")
    if uid == 0 and not (root / "cgroup.controllers").exists():
        return frozenset(name for name in _CONTROLLERS if not (root / name).exists())
    # An ordinary user has those that systemd delegates, which it only does with cgroups v2.
    listing = (root / f"user.slice/user-{uid}.slice/user@{uid}.service" if uid else root) / "cgroup.controllers"
    return _CONTROLLERS - set(listing.read_text().split() if listing.exists() else ())


def resource_limits(spec: ContainerSpec) -> dict[str, dict[str, int]]:
    limits = {"pids": {"limit": MAX_PROCESSES}}
    if spec.cpus:
        limits["cpu"] = {"quota": round(spec.cpus * _CPU_PERIOD_US), "period": _CPU_PERIOD_US}
    if spec.memory_mb:
        limits["memory"] = {"limit": spec.memory_mb * 2**20, "swap": spec.memory_mb * 2**20}
    return {name: limit for name, limit in limits.items() if name not in unenforced()}
