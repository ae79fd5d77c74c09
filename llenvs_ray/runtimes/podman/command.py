"""Podman's command line, for the few things that its API does not offer or does worse."""

import os
import resource
import shutil
import sys
from pathlib import Path

SEARCH_PATH = os.pathsep.join(
    [f"{sys.prefix}/criu/bin", f"{sys.prefix}/gvisor/bin", os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]
)
"""Set-up puts a private CRIU and runsc in the virtual environment when it must. Podman and runc find CRIU by name."""

ENV = {**os.environ, "PATH": SEARCH_PATH}
"""Taken on import, because HOME points elsewhere while Ray starts, and rootless Podman needs the real one."""


def which(program: str) -> str | None:
    return shutil.which(program, path=SEARCH_PATH)


def podman(*arguments: str) -> list[str]:
    # crun refuses hybrid cgroups, and dumps of a frozen container are made with runc.
    return ["podman", "--log-level=error", *(["--runtime=runc"] if which("runc") else []), *arguments]


def ulimits() -> dict[str, int]:
    """Podman's defaults can exceed the caller's hard limits, and then no container starts."""
    pid_max = int(Path("/proc/sys/kernel/pid_max").read_text())  # Podman lowers its own limit to this.
    wanted = {"nofile": (resource.RLIMIT_NOFILE, 2**20), "nproc": (resource.RLIMIT_NPROC, pid_max)}
    hard = {name: (resource.getrlimit(kind)[1], most) for name, (kind, most) in wanted.items()}
    return {name: most if limit == resource.RLIM_INFINITY else min(limit, most) for name, (limit, most) in hard.items()}
