"""A container's cgroups, under v1 or v2. They lie where Podman puts them when it does not leave that to systemd."""

import os
import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.deadlines import STALL_SECONDS, reap_orphans
from llenvs_ray.runtimes.launchers.native import devices
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.linux.filesystems import Mount
from llenvs_ray.runtimes.linux.namespaces import members_file
from llenvs_ray.runtimes.procfs import count_in, text_of

_TOP = "/sys/fs/cgroup"
_PARENT, _PREFIX = "libpod_parent", "libpod-"
_V1_CONTROLLERS = {"cpu", "cpuacct", "memory", "pids", "freezer", "devices"}
"""In the other hierarchies, such as cpuset, a container stays in the node daemon's cgroup."""
_FREEZERS = {"freezer.state": ("FROZEN", "THAWED"), "cgroup.freeze": ("1", "0")}
_REMOVAL_TRIES, _REMOVAL_PAUSE, _FREEZING_PAUSE = 50, 0.1, 0.001


class Cgroups:
    def __init__(self, name: str, parent: str, resources: Mapping[str, Any] | None) -> None:
        """`parent` is the v2 cgroup under which this user may make others. Without `resources`, none is made."""
        self._resources, own = resources or {}, f"{_PARENT}/{_PREFIX}{name}"
        self.folders: dict[str, str] = {}
        """The container's own cgroups by hierarchy, such as `cpu,cpuacct`. That of v2 has the empty name."""
        if resources is not None and _is_v2():
            self.folders = {"": f"{parent}/{own}"}
        elif resources is not None:
            used = (each for each in _daemons_cgroups() if _V1_CONTROLLERS.intersection(each.split(",")))
            self.folders = {hierarchy: f"{_TOP}/{hierarchy}/{own}" for hierarchy in used}

    def create(self) -> list[str]:
        """Make the cgroups with their limits, and return the files through which a process joins them."""
        for hierarchy, folder in self.folders.items():
            if not hierarchy:
                _enable_controllers(os.path.dirname(folder))
            os.makedirs(folder, exist_ok=True)
        for controller, name, value in _limits(self._resources) if self.folders else ():
            is_optional = "swap" in name or "memsw" in name  # A kernel need not account for swap.
            with suppress(*[FileNotFoundError] * is_optional):
                kernel.write_file(f"{self._folder(controller)}/{name}", str(value))
        if rules := self._resources.get("devices"):
            devices.restrict(self._folder("devices"), rules, is_v1=not _is_v2())
        return [members_file(folder, is_v1=bool(hierarchy)) for hierarchy, folder in self.folders.items()]

    def shown(self, wanted: Mount, *, has_namespace: bool) -> list[Mount]:
        """Return the mounts that stand for a spec's mount of the kind `cgroup`."""
        if _is_v2() and has_namespace:
            return [wanted._replace(kind="cgroup2", source="cgroup2")]
        folders = _daemons_cgroups() | self.folders
        if _is_v2():
            return [wanted._replace(kind="bind", source=folders[""])]
        mounts = [Mount(wanted.target, "tmpfs", "tmpfs", wanted.flags & ~kernel.MOUNT_FLAGS["ro"], ["mode=755"])]
        for hierarchy, folder in folders.items():
            mounts.append(Mount(f"{wanted.target}/{hierarchy}", "bind", folder, wanted.flags))
            aliases = hierarchy.split(",") if "," in hierarchy else ()
            mounts += [Mount(f"{wanted.target}/{alias}", "link", hierarchy) for alias in aliases]
        return mounts

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Keep the processes from running, if the container has a cgroup that can."""
        if not (folder := self._folder("freezer")):
            yield
            return
        name = "cgroup.freeze" if _is_v2() else "freezer.state"
        try:
            for _ in range(int(STALL_SECONDS / _FREEZING_PAUSE)):
                kernel.write_file(f"{folder}/{name}", _FREEZERS[name][0])
                if text_of(f"{folder}/{name}") == "FROZEN\n" or count_in(text_of(f"{folder}/cgroup.events"), "frozen "):
                    break
                time.sleep(_FREEZING_PAUSE)
            else:
                raise RuntimeCallError("The container's processes do not stop.")
            yield
        finally:
            self.thaw()

    def thaw(self) -> None:
        _thaw([folder] if (folder := self._folder("freezer")) else [])

    def ran_out_of_memory(self) -> bool:
        counters = "memory.events" if _is_v2() else "memory.oom_control"
        return bool(self.folders) and count_in(text_of(f"{self._folder('memory')}/{counters}"), "oom_kill ") > 0

    def remove(self) -> None:
        _remove(self.folders.values())

    def _folder(self, controller: str) -> str:
        return next((folder for name, folder in self.folders.items() if not name or controller in name.split(",")), "")


def thaw_leftovers(session: str) -> None:
    _thaw(_of_session(session))


def remove_leftovers(session: str) -> None:
    _remove(_of_session(session))


def _of_session(session: str) -> list[str]:
    places = ("", "*/", "user.slice/*/user@*.service/")
    return [str(path) for place in places for path in Path(_TOP).glob(f"{place}{_PARENT}/{_PREFIX}{session}-*")]


def _limits(resources: Mapping[str, Any]) -> Iterator[tuple[str, str, object]]:
    """Yield each limit's controller, file and value."""
    if pids := resources.get("pids"):
        yield "pids", "pids.max", pids["limit"] if pids["limit"] > 0 else "max"
    if (cpu := resources.get("cpu") or {}).get("quota"):
        if _is_v2():
            yield "cpu", "cpu.max", f"{cpu['quota']} {cpu['period']}"
        else:
            yield from (("cpu", f"cpu.cfs_{name}_us", cpu[name]) for name in ("period", "quota"))
    if limit := (memory := resources.get("memory") or {}).get("limit"):
        with_swap = memory.get("swap") or limit
        yield "memory", "memory.max" if _is_v2() else "memory.limit_in_bytes", limit
        if _is_v2():
            yield "memory", "memory.swap.max", with_swap - limit
        else:
            yield "memory", "memory.memsw.limit_in_bytes", with_swap


def _enable_controllers(parent: str) -> None:
    """In v2, a cgroup has only the controllers that each of its ancestors passes down."""
    os.makedirs(parent, exist_ok=True)
    for folder in (os.path.dirname(parent), parent):
        offered, passed = (
            set(text_of(f"{folder}/cgroup.{name}").split()) for name in ("controllers", "subtree_control")
        )
        for controller in (offered - passed) & {"cpu", "memory", "pids"}:
            kernel.write_file(f"{folder}/cgroup.subtree_control", f"+{controller}")


def _thaw(folders: Iterable[str]) -> None:
    """In cgroups v1, a frozen process does not even die of SIGKILL."""
    for folder in folders:
        for name, (_, thawed) in _FREEZERS.items():
            with suppress(OSError):
                kernel.write_file(f"{folder}/{name}", thawed)


def _remove(folders: Iterable[str]) -> None:
    """Remove cgroups, with the processes in them."""
    killed = set()
    for tries in range(_REMOVAL_TRIES):
        if not (folders := [folder for folder in folders if not _remove_if_empty(folder)]):
            break
        # A container runtime inside the container makes cgroups below these, and those must go first.
        folders = list(dict.fromkeys(below for folder in folders for below, _, _ in os.walk(folder, topdown=False)))
        _thaw(folders)
        for pid in {int(pid) for folder in folders for pid in text_of(f"{folder}/cgroup.procs").split()}:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)
        time.sleep(_REMOVAL_PAUSE * bool(tries))
    if killed:
        reap_orphans(list(killed))


def _remove_if_empty(folder: str) -> bool:
    with suppress(OSError):
        os.rmdir(folder)
    return not os.path.exists(folder)


@cache
def _is_v2() -> bool:
    return os.path.exists(f"{_TOP}/cgroup.controllers")


@cache
def _daemons_cgroups() -> dict[str, str]:
    """Return this process's cgroups, by the name of their hierarchy's folder."""
    folders = {}
    for line in text_of("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        top = os.path.realpath(f"{_TOP}/{controllers.removeprefix('name=').partition(',')[0]}")
        if bool(controllers) != _is_v2() and os.path.isdir(top):
            # Inside another container, the top of a hierarchy can be this process's own cgroup.
            folders[os.path.basename(top) if controllers else ""] = top + path if os.path.isdir(top + path) else top
    return folders
