"""Removes what a session made, and nothing else. For an ordinary user, this runs in the daemon's user namespace."""

import os
import pkgutil
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.daemon.supervisor import Supervisor
from llenvs_ray.runtimes.deadlines import LONG_SECONDS, SHORT_SECONDS, STALL_SECONDS, StalledError
from llenvs_ray.runtimes.podman.command import PodmanCommand
from llenvs_ray.runtimes.programs import run
from llenvs_ray.runtimes.sessions import LABEL, SOCKETS

SUPERVISORS_FILE = "supervisors"
"""A file in the session's folder that names each `Supervisor` class that the session has used."""
_ASSUMED_SUPERVISORS = (
    "llenvs_ray.runtimes.launchers.native.supervisor:NativeSupervisor",
    "llenvs_ray.runtimes.launchers.gvisor.launcher:GvisorSupervisor",
)
"""The classes that clean up after a session without that file, such as one that an earlier release left."""


def record_supervisor_type(session: str, kind: type[Supervisor[Any]]) -> None:
    """Note the class before it starts anything, so that its leftovers are removed even if the daemon is killed."""
    with (SOCKETS / session / SUPERVISORS_FILE).open("a") as file:
        file.write(f"{kind.__module__}:{kind.__qualname__}\n")


def supervisor_types(session: str) -> list[type[Supervisor[Any]]]:
    names: tuple[str, ...] = _ASSUMED_SUPERVISORS
    kinds = []
    with suppress(OSError), (SOCKETS / session / SUPERVISORS_FILE).open() as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():  # Another user must not choose what this process imports.
            names = tuple(file.read().split())
    for name in names:
        with suppress(ImportError, AttributeError, ValueError):  # The class belongs to another installation.
            kinds.append(pkgutil.resolve_name(name))
    return kinds


def remove_containers(podman: PodmanCommand, session: str, prefix: str) -> None:
    """Remove the session's Podman containers and volumes whose names start with `prefix`."""
    for listing, removal in (
        (("ps", "--all", "--format={{.Names}}"), ("rm", "--force", "--ignore", "--time=0")),
        (("volume", "ls", "--format={{.Name}}"), ("volume", "rm", "--force")),
    ):
        command = podman(*listing, f"--filter=label={LABEL}={session}")
        found = run(command, STALL_SECONDS).stdout.split()
        if names := [name for name in found if name.startswith(prefix)]:
            run(podman(*removal, *names), SHORT_SECONDS + len(names))


def end_conmons(is_removed: Callable[[str], bool]) -> None:
    """End the conmon processes of removed containers. After an exec through the API, one lingers for five minutes."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):
            if Path(f"/proc/{pid}/comm").read_bytes() == b"conmon\n":
                argv = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
                if argv == [""] or is_removed(argv[argv.index("-n") + 1]):
                    if argv != [""]:
                        os.kill(int(pid), signal.SIGKILL)
                    os.waitpid(int(pid), 0)  # This reaps the process if the daemon has adopted it.


def remove_session(session: str, podman: PodmanCommand | None, scratch: Path | None) -> None:
    for kind in supervisor_types(session):
        kind.kill_leftovers(session)
        kind.delete_leftovers(session)
    if podman:
        with suppress(StalledError):  # The next run finds these containers by their label.
            remove_containers(podman, session, session)
    end_conmons(lambda name: name.startswith(session))
    folders = [scratch, SOCKETS / session] if scratch else [SOCKETS / session]
    for mount in (mount for folder in folders for mount in syscalls.mounts_under(folder)):
        syscalls.unmount(mount)
    run(["rm", "-rf", "--one-file-system", "--", *map(str, folders)], LONG_SECONDS)
