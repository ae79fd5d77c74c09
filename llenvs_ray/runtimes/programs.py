"""Finds and runs the container programs, such as Podman, runc and CRIU."""

import os
import platform
import resource
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.deadlines import LONG_SECONDS, SHORT_SECONDS, watched
from llenvs_ray.runtimes.quotas import raise_if_at_a_limit

TOOLS_FOLDER = os.path.abspath(os.environ.get("LLENVS_RAY_TOOLS") or Path.home() / ".cache/llenvs-ray-tools")
"""Where `llenvs-ray setup` installs CRIU and runsc. The default is beside the default image store."""

NODE_TOOLS = Path(TOOLS_FOLDER, platform.machine())
"""The part of the tools folder for this node's kind of processor. Nodes of several kinds can share a home folder."""

SEARCH_PATH = os.pathsep.join(
    [
        str(NODE_TOOLS / "bin"),
        os.environ.get("PATH", os.defpath),
        *("/usr/sbin", "/sbin", f"{sys.prefix}/bin", f"{sys.prefix}/apptainer/bin"),
    ]
)
"""The tools come first, because a system's own CRIU is often too old. Podman and runc find CRIU by name."""

ENV = {**os.environ, "PATH": SEARCH_PATH, "LLENVS_RAY_TOOLS": TOOLS_FOLDER}
"""The environment for those programs.

It is copied on import, because HOME points elsewhere while Ray starts, and rootless Podman needs the real one.
"""


def which(program: str) -> str | None:
    return shutil.which(program, path=SEARCH_PATH)


def which_or_apptainers(program: str) -> str | None:
    """Like `which`, but also look among the helper programs that Apptainer is installed with."""
    if (found := which(program)) or not (apptainer := which("apptainer")):
        return found
    return shutil.which(program, path=Path(apptainer).resolve().parents[1] / "libexec/apptainer/bin")


def run(
    command: Sequence[str], seconds: float = SHORT_SECONDS, *, text: str | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Run a program with `text` as its input, and collect its output. Raises `StalledError` after `seconds`."""
    stdin = subprocess.DEVNULL if text is None else subprocess.PIPE
    options = {"env": ENV, "stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with (
        subprocess.Popen(command, encoding="utf-8", errors="replace", start_new_session=True, **options) as process,
        watched(process, f"`{' '.join(command[:2])}`", seconds),
    ):
        stdout, stderr = process.communicate(text)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def output_of(command: Sequence[str], seconds: float = LONG_SECONDS, /, **variables: str) -> str:
    """Return a program's output. If it fails, raise `RuntimeCallError` with the end of its standard error."""
    return checked(run(command, seconds, env=ENV | variables))


def checked(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode:
        raise_if_at_a_limit(done.stderr)
        raise RuntimeCallError(done.stderr.strip()[-600:] or f"{done.args[0]} exited with status {done.returncode}")
    return done.stdout


def ulimits() -> dict[str, int]:
    """Return limits within the caller's hard limits. Podman's defaults can exceed those, and then nothing starts."""
    pid_max = int(Path("/proc/sys/kernel/pid_max").read_text())  # Podman lowers its own limit to this.
    wanted = {"nofile": (resource.RLIMIT_NOFILE, 2**20), "nproc": (resource.RLIMIT_NPROC, pid_max)}
    hard = {name: (resource.getrlimit(kind)[1], most) for name, (kind, most) in wanted.items()}
    return {name: most if limit == resource.RLIM_INFINITY else min(limit, most) for name, (limit, most) in hard.items()}
