"""Looks at the host's containers and processes without going through the engine."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from support.files import write_files

IS_ROOT = os.geteuid() == 0
_CAPABILITIES, _SYS_RESOURCE = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 1 << 24
DUMPS_OTHER_USERS = not IS_ROOT or bool(int(_CAPABILITIES, 16) & _SYS_RESOURCE)
"""CRIU needs that capability to read another user's limits. An ordinary user has it in the container's namespace."""
_CGROUP_DEPTHS = ("", "*/", "user.slice/*/*/")


def own_store(folder):
    """Variables that give Podman an empty store."""
    settings = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/graph"\nrunroot = "{folder}/run"\n'
    return {"CONTAINERS_STORAGE_CONF": str(write_files(folder, {"storage.conf": settings}) / "storage.conf")}


def podman(*arguments):
    done = subprocess.run(["podman", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def containers(pid, *flags):
    """The names of the containers that this process's sessions run. The flags are those of `podman ps`."""
    names, prefix = list(first_processes(pid)), f"llenvs-ray-{pid}-"
    # `podman ps` is costly, and each container that Podman runs has a conmon process that names it.
    if flags or processes_naming(f" -n {prefix}"):
        names += podman("ps", *flags, f"--filter=name=^{prefix}", "--format={{.Names}}").split()
    return names


def first_processes(pid):
    """Maps each running container that the native launcher started for this process to its first process's id."""
    found = {}
    for file in Path("/tmp").glob(f"llenvs-ray-{pid}-*/scratch/containers/*/pid"):
        with suppress(OSError, ValueError):
            if (
                f"containers/{file.parent.name}/"
                in Path(f"/proc/{(first := int(file.read_text()))}/mountinfo").read_text()
            ):
                found[file.parent.name] = first
    return found


def remove_from_outside(name):
    if first := first_processes("*").get(name):
        with suppress(ProcessLookupError):
            os.kill(first, signal.SIGKILL)
    else:
        subprocess.run(["podman", "rm", "--force", "--time=0", name], capture_output=True)


def processes_naming(text):
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            command = path.read_bytes().replace(b"\0", b" ").decode(errors="replace")
        except OSError:
            continue
        if text in command:
            found[int(path.parent.name)] = command
    return found


def leftovers(pid):
    """Every container, cgroup, mount, process and folder that carries the name of this process's sessions."""
    mark = f"llenvs-ray-{pid}-"
    mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if mark in line]
    parents = {"/tmp", "/var/tmp", os.environ.get("TMPDIR", "/tmp")}
    folders = [path for parent in parents for path in Path(parent).glob(f"{mark}*")]
    has_podman = bool(shutil.which("podman"))
    volumes = [name for name in podman("volume", "ls", "--quiet").split() if mark in name] if has_podman else []
    cgroups = [
        path for depth in _CGROUP_DEPTHS for path in Path("/sys/fs/cgroup").glob(f"{depth}libpod_parent/*{mark}*")
    ]
    return [
        *containers(pid, *["--all"] * has_podman),
        *cgroups,
        *volumes,
        *mounts,
        *processes_naming(mark).values(),
        *folders,
    ]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def compose_leftovers():
    """The containers, volumes and images that podman-compose has made."""
    label = "--filter=label=com.docker.compose.project"
    listing = podman("images", "--format={{.Repository}}", "--filter=reference=*_main")
    images = {name for name in listing.split() if name.endswith("_main")}
    return podman("ps", "--all", "--quiet", label), podman("volume", "ls", "--quiet", label), images
