"""An OCI spec template for a node without Podman. It follows Podman's defaults, but has no seccomp filter or limits."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from llenvs_ray.core.ids import digest
from llenvs_ray.runtimes.base import ContainerSpec
from llenvs_ray.runtimes.daemon.client import DaemonClient
from llenvs_ray.runtimes.images.sif_files import CPUS
from llenvs_ray.runtimes.launchers import user_network
from llenvs_ray.runtimes.launchers.defaults import CAPABILITIES, DEFAULT_PATH, MASKED_PATHS, READ_ONLY_PATHS
from llenvs_ray.runtimes.launchers.spec_templates import SPEC

_RESOLVER_SETTINGS = Path("/etc/resolv.conf")
_APT_SETTINGS = "/dev/.apt.conf"
"""Where root is the only user, this keeps apt from checking that it has become another."""


async def default_template(daemon: DaemonClient, spec: ContainerSpec) -> Path:
    has_own_network = spec.network and not spec.host_network
    oci_spec = _oci_spec(spec, one_user=daemon.settings.one_user)
    template = daemon.scratch / "templates" / digest(oci_spec, has_own_network)
    if not template.exists():
        template.parent.mkdir(exist_ok=True)
        (binds := (draft := Path(tempfile.mkdtemp(dir=template.parent))) / "binds").mkdir()
        own = _RESOLVER_SETTINGS.read_text() if _RESOLVER_SETTINGS.exists() else ""
        files = {
            "hostname": f"{spec.hostname}\n",
            "resolv.conf": f"nameserver {user_network.RESOLVER}\n" if has_own_network else own,
            "apt.conf": 'APT::Sandbox::User "root";\n',
        }
        for name, text in files.items():
            (binds / name).write_text(text)
            (binds / name).chmod(0o644)
        (draft / SPEC).write_text(json.dumps(oci_spec))
        with suppress(OSError):  # Another worker was quicker.
            draft.rename(template)
    return template


def _oci_spec(spec: ContainerSpec, *, one_user: bool) -> dict[str, Any]:
    env = {"PATH": DEFAULT_PATH, "TERM": "xterm", "HOSTNAME": spec.hostname} | spec.image.env | spec.env
    plain, tty_group = ["nosuid", "noexec", "nodev"], ["gid=5"] * (not one_user)
    mounts = [
        ("/proc", "proc", "proc", plain) if spec.own_pids else ("/proc", "bind", "/proc", ["rbind"]),
        ("/dev", "tmpfs", "tmpfs", ["nosuid", "strictatime", "mode=755", "size=65536k"]),
        ("/dev/pts", "devpts", "devpts", ["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", *tty_group]),
        ("/dev/mqueue", "mqueue", "mqueue", plain),
        ("/dev/shm", "tmpfs", "shm", ["nosuid", "nodev", "mode=1777", "size=65536k"]),
        ("/etc/hostname", "bind", "binds/hostname", ["bind"]),
        ("/etc/resolv.conf", "bind", "binds/resolv.conf", ["bind"]),
        (CPUS, "bind", CPUS, ["rbind", "ro"]),
    ]
    if one_user:
        mounts.append((_APT_SETTINGS, "bind", "binds/apt.conf", ["bind"]))
        env["APT_CONFIG"] = _APT_SETTINGS
    namespaces = ["mount", "ipc", "uts", *["pid"] * spec.own_pids, *["network"] * (not spec.host_network)]
    return {
        "hostname": spec.hostname,
        "process": {
            "user": {"username": spec.image.user or "0"},
            "env": [f"{name}={value}" for name, value in env.items()],
            "cwd": spec.image.workdir,
            "capabilities": {"bounding": [f"CAP_{name}" for name in CAPABILITIES]},
        },
        "mounts": [dict(zip(("destination", "type", "source", "options"), mount, strict=True)) for mount in mounts],
        "linux": {
            "namespaces": [{"type": kind} for kind in namespaces],
            "maskedPaths": MASKED_PATHS,
            "readonlyPaths": READ_ONLY_PATHS,
        },
    }
