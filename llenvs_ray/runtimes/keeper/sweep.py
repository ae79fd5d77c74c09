"""Removing what a session made, and nothing else. Without root, this runs in the keeper's user namespace."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llenvs_ray.runtimes.apptainer.launches import end_processes
from llenvs_ray.runtimes.deadlines import LONG_SECONDS, SHORT_SECONDS, STALL_SECONDS, StalledError
from llenvs_ray.runtimes.gvisor.sandboxes import end_sandboxes
from llenvs_ray.runtimes.overlay import syscalls
from llenvs_ray.runtimes.podman.command import Podman
from llenvs_ray.runtimes.programs import run
from llenvs_ray.runtimes.runc.command import delete_all, end_calls
from llenvs_ray.runtimes.sessions import LABEL, SOCKETS


def remove_containers(podman: Podman, session: str, prefix: str) -> None:
    """With their volumes."""
    for listing, removal in (
        (("ps", "--all", "--format={{.Names}}"), ("rm", "--force", "--ignore", "--time=0")),
        (("volume", "ls", "--format={{.Name}}"), ("volume", "rm", "--force")),
    ):
        command = podman(*listing, f"--filter=label={LABEL}={session}")
        found = run(command, STALL_SECONDS).stdout.split()
        if names := [name for name in found if name.startswith(prefix)]:
            run(podman(*removal, *names), SHORT_SECONDS + len(names))


def end_monitors(is_removed: Callable[[str], bool]) -> None:
    """End the conmon processes of removed containers. After an exec through the API, one lingers for five minutes."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):
            if Path(f"/proc/{pid}/comm").read_bytes() == b"conmon\n":
                argv = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
                if argv == [""] or is_removed(argv[argv.index("-n") + 1]):
                    if argv != [""]:
                        os.kill(int(pid), signal.SIGKILL)
                    os.waitpid(int(pid), 0)  # Where the keeper has adopted it.


def remove_session(session: str, podman: Podman | None, scratch: Path | None) -> None:
    if podman:
        end_calls(session)
        delete_all(session)
        with suppress(StalledError):  # The next run finds them by their label.
            remove_containers(podman, session, session)
    else:
        end_processes(session)
    end_sandboxes(session)
    end_monitors(lambda name: name.startswith(session))
    folders = [scratch, SOCKETS / session] if scratch else [SOCKETS / session]
    for mount in (mount for folder in folders for mount in syscalls.mounts_under(folder)):
        syscalls.unmount(mount)
    run(["rm", "-rf", "--one-file-system", "--", *map(str, folders)], LONG_SECONDS)
