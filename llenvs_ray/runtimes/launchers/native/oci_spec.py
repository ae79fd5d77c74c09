"""Reads an OCI spec into the plan that a container is started from. This runs in the node daemon."""

import json
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.launchers.native.starting import ContainerPlan
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.linux.confinement import Confinement, User
from llenvs_ray.runtimes.linux.filesystems import Device, Mount, MountPlan
from llenvs_ray.runtimes.linux.seccomp import compile_filter

_CAPABILITY_NAMES = """
CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE
NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN
SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE
MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE"""
"""In the order of the kernel's numbers."""
_NAMESPACES = {
    "mount": os.CLONE_NEWNS,
    "pid": os.CLONE_NEWPID,
    "ipc": os.CLONE_NEWIPC,
    "uts": os.CLONE_NEWUTS,
    "cgroup": kernel.CLONE_NEWCGROUP,
    "network": 0,  # The network is made ahead.
}
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_DEFAULT_OPTIONS = {"bind", "rbind", "private", "rprivate", "rw", "suid", "dev", "exec", "relatime", "tmpcopyup"}


class Template(NamedTuple):
    plan: ContainerPlan
    """Its mounts still have the kind `cgroup`, and sources that are relative to the template's folder."""
    has_own_network: bool
    resources: Mapping[str, Any] | None
    """The spec's limits, or None if the container gets no cgroups."""


@lru_cache(256)
def read_template(spec_file: Path, rootless: bool) -> Template:
    """Raises `RuntimeCallError` for a spec that asks for more than this launcher does."""
    spec = json.loads(spec_file.read_bytes())
    process, linux, user = spec["process"], spec["linux"], spec["process"]["user"]
    _refuse_unsupported(spec)
    kinds = [namespace["type"] for namespace in linux["namespaces"]]
    devices = [Device(f"/dev/{name}", stat.S_IFCHR | 0o666, os.makedev(*ids)) for name, ids in _DEVICES.items()]
    mounts = [_mount(mount) for mount in spec["mounts"]]
    if rootless:  # Only the node's own root may make device files.
        mounts, devices = [*mounts, *(Mount(device.path, "bind", device.path) for device in devices)], []
    plan = ContainerPlan(
        namespaces=sum(_NAMESPACES[kind] for kind in kinds),
        hostname=spec["hostname"],
        sysctls=linux.get("sysctl") or {},
        files=MountPlan(mounts, devices, linux.get("maskedPaths") or (), linux.get("readonlyPaths") or ()),
        confinement=_confinement(spec),
        user=user.get("username") or User(user["uid"], user["gid"], user.get("additionalGids") or ()),
        ambient=_mask(process["capabilities"].get("ambient") or ()),
        workdir=process["cwd"],
    )
    resources = linux.get("resources")
    has_limits = resources and resources.keys() - {"devices"}
    return Template(plan, "network" in kinds, resources if has_limits or not rootless else None)


def read_confinement(_: object, spec_file: Path) -> Confinement:
    """A daemon request, for a container that Podman runs."""
    return _confinement(json.loads(spec_file.read_bytes()))


def _confinement(spec: dict[str, Any]) -> Confinement:
    process, seccomp = spec["process"], spec["linux"].get("seccomp")
    return Confinement(
        env=dict(pair.partition("=")[::2] for pair in process["env"]),
        capabilities=_mask(process["capabilities"]["bounding"]),
        rlimits={limit["type"]: (limit["soft"], limit["hard"]) for limit in process.get("rlimits") or ()},
        seccomp=compile_filter(json.dumps(seccomp)) if seccomp else b"",
        apparmor=process.get("apparmorProfile", ""),
        no_new_privileges=process.get("noNewPrivileges", False),
        umask=process["user"].get("umask", 0o22),
    )


def _refuse_unsupported(spec: dict[str, Any]) -> None:
    """A site's containers.conf can ask for these. To ignore one would make a container unlike Podman's own."""
    linux = spec["linux"]
    found = {
        "hooks": any((spec.get("hooks") or {}).values()),
        "devices": linux.get("devices"),
        "a read-only root": spec.get("root", {}).get("readonly"),
        "an SELinux label": spec["process"].get("selinuxLabel"),
        "a namespace that is shared or mapped": any(
            each["type"] not in _NAMESPACES or (each.get("path") and each["type"] != "network")
            for each in linux["namespaces"]
        ),
    }
    if wanted := [name for name, is_wanted in found.items() if is_wanted]:
        raise RuntimeCallError(f"Podman's settings ask for {' and '.join(wanted)}, which only Podman itself can give.")


def _mount(mount: dict[str, Any]) -> Mount:
    options: Sequence[str] = mount.get("options") or ()
    kind = "rbind" if "rbind" in options else "bind" if "bind" in options else mount["type"]
    own = tuple(option for option in options if option not in kernel.MOUNT_FLAGS and option not in _DEFAULT_OPTIONS)
    flags = sum(kernel.MOUNT_FLAGS.get(option, 0) for option in set(options))
    return Mount(mount["destination"], kind, mount["source"], flags, own)


def _mask(capabilities: Iterable[str]) -> int:
    names = _CAPABILITY_NAMES.split()
    return sum(1 << names.index(name.removeprefix("CAP_")) for name in set(capabilities))
