"""Finds out how NERSC's podman-hpc is configured. It has a store on each node, and squashed images that all share."""

import getpass
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llenvs_ray.core.errors import MachineError, RuntimeCallError
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS
from llenvs_ray.runtimes.podman.command import PodmanCommand
from llenvs_ray.runtimes.podman.limits import unenforced
from llenvs_ray.runtimes.programs import ENV, output_of, which

_PATHS = ("graph_root", "run_root", "config_home")


@dataclass(frozen=True)
class HpcInstallation:
    podman: PodmanCommand
    builder: PodmanCommand
    """Podman without the squashed images, whose layers are empty folders that a pull or a build would reuse."""
    squash_dir: Path
    podman_bin: str


@cache
def discover() -> HpcInstallation:
    if not which("podman-hpc"):
        raise MachineError("podman-hpc is not installed, or not on PATH. Load its module, or use another runtime.")
    if not (which("squashfuse_ll") or which("squashfuse")):
        raise MachineError("squashfuse is not installed, and podman-hpc's images cannot be mounted without it.")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise MachineError("podman-hpc mounts its images through /dev/fuse, which this user cannot open.")
    # With PMI_FD set, as under srun, podman-hpc would add an option that only `run` takes.
    program = ["env", "-u", "PMI_FD", f"USER={getpass.getuser()}"]
    try:
        report = output_of([*program, "podman-hpc", "infohpc"], SHORT_SECONDS)
    except RuntimeCallError as error:
        raise MachineError(f"podman-hpc does not work here: {error}") from None
    found = dict(re.findall(r"^(\w+) \(.*?\): (.*)$", report, re.MULTILINE))
    # podman-hpc derives these paths from the user's id, which is 0 inside the daemon's namespace.
    program += [f"PODMANHPC_{name.upper()}={found[name]}" for name in _PATHS]
    squash_dir = Path(ENV.get("SQUASH_DIR") or f"{ENV.get('SCRATCH', '/tmp')}/storage")
    # podman-hpc asks for cgroupfs, under which a container with limits does not start without root.
    manager = ["--cgroup-manager=systemd"] if os.geteuid() and "pids" not in unenforced() else []
    builder = PodmanCommand((*program, "podman-hpc"), ["--storage-driver=overlay", *manager])
    # podman-hpc itself passes the store of squashed images only to `run` and `images`.
    podman = PodmanCommand(builder.program, [*builder.options, f"--storage-opt=additionalimagestore={squash_dir}"])
    return HpcInstallation(podman, builder, squash_dir, found["podman_bin"])
